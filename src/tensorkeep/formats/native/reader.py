"""Opening a native checkpoint."""

from __future__ import annotations

import math
from functools import partial
from operator import attrgetter

import msgspec

from ... import dtypes
from ...checkpoint import Checkpoint
from ...dtypes import DType
from ...errors import CheckpointError, ConflictError, NotFoundError, UsageError, damaged, parsing
from ...stores import File
from ...tensor import Shape, Tensor
from ...transfer import StoredTensor, Sums
from ...transfer.stored import check_shape
from ...tree import codec
from ..safetensors import layout
from ..source import Source
from . import manifest
from .compression import ExpandedFile
from .manifest import DataFile, Entry, Manifest, Piece
from .tiling import Tiled, Tiling

# Up to this many local data files are opened at once, so that a later save cannot take them away.
_OPENED_AT_ONCE = 32
_CORNER, _SHAPE = attrgetter("corner"), attrgetter("shape")


def open_data(file: File, record: DataFile) -> File:
    """A data file as the safetensors file that it is, or was before it was compressed."""
    return file if record.compression is None else ExpandedFile(file, record.compression)


class Reader:
    """One manifest and the files that it names."""

    def __init__(self, head: Source) -> None:
        self.head = head
        data = manifest.verified(head)
        with parsing(head, "the manifest", msgspec.DecodeError):
            self.manifest = msgspec.json.decode(data, type=Manifest)
        count = len(self.manifest.files)
        eager = head.place.local_path is not None and count <= _OPENED_AT_ONCE
        self.files = [self._open(number, eager) for number in range(count)]
        self._places = [
            (self.files[number], record.start, Sums(partial(self._read_sums, number)))
            for number, record in enumerate(self.manifest.files)
        ]
        self._kinds: dict[tuple[str, Shape], tuple[DType, int | None]] = {}
        self._tilings: dict[object, Tiling] = {}
        head.closers.append(self._places.clear)  # ends a reference cycle, so the manifest is freed at once

    def _open(self, number: int, eager: bool) -> File:
        record = self.manifest.files[number]
        try:
            file = self.head.open(self.head.member(record.name), None if eager else record.size)
        except NotFoundError:
            raise self._missing(number) from None
        self._check_size(number, file.size)
        return open_data(file, record)

    def _names_in(self, number: int, beyond: int = 0) -> list[str]:
        start = self.manifest.files[number].start
        found = [
            (piece.offset, entry.name)
            for entry in self.manifest.tensors
            for piece in entry.pieces
            if piece.file == number and start + piece.offset + piece.nbytes > beyond
        ]
        return [name for _, name in sorted(found)] or [""]

    def _missing(self, number: int) -> CheckpointError:
        try:
            replaced = self.head.place.read() != self.head.file.read()
        except (NotFoundError, ConflictError):
            replaced = True
        if replaced:
            return ConflictError(f"{self.head.folder} was replaced or removed while it was being read. Try again.")
        place = self.head.member(self.manifest.files[number].name)
        return damaged(place, f"the file, which holds tensor {self._names_in(number)[0]!r}, is missing")

    def _check_size(self, number: int, size: int) -> None:
        record = self.manifest.files[number]
        if size != record.size:
            cause = f"it has {size:,} bytes where {record.size:,} were written"
            if size < record.size:
                cause += f", so it is truncated, from tensor {self._names_in(number, size)[0]!r} on"
            raise damaged(self.head.member(record.name), cause)

    def check_files(self) -> None:
        """Raise unless every data file is there, at its full size."""
        for number, file in enumerate(self.files):
            if (found := file.place.info()) is None:
                raise self._missing(number)
            self._check_size(number, found.size)

    def _read_sums(self, number: int) -> bytes:
        file, record = self.files[number], self.manifest.files[number]
        if record.start > layout.MAX_HEADER:
            raise damaged(file.place, f"its header is recorded as {record.start:,} bytes, past the limit")
        try:
            header = file.read(0, record.start)
        except NotFoundError:
            raise self._missing(number) from None
        text = header[8:]
        if int.from_bytes(header[:8], "little") != len(text) or layout.check_seal(file, text) != record.seal:
            raise damaged(file.place, "its header is not the one that the manifest records")
        with parsing(file.place, "the header"):
            return layout.read_sums(text)

    def _piece(self, entry: Entry, piece: Piece) -> Tensor:
        shape = entry.shape if piece.shape is None else piece.shape
        dtype, expected = self._kinds.get((entry.dtype, shape)) or self._kind(entry, shape)
        file, start, sums = self._places[piece.file]
        nbytes, offset, origin = piece.nbytes, start + piece.offset, self.manifest.origins[entry.origin]
        if not start <= offset <= file.size - nbytes:
            raise file.cut(offset + nbytes, f"tensor {entry.name!r}")
        if nbytes == expected:
            return StoredTensor(dtype, shape, nbytes, file, offset, entry.name, sums, piece.block, origin)
        if not dtypes.is_string(dtype):
            raise damaged(self.head, f"the shape of tensor {entry.name!r} does not fit its size")
        raw = StoredTensor(dtypes.BYTE, (nbytes,), nbytes, file, offset, entry.name, sums, piece.block, origin)
        return layout.as_strings(raw, dtype, shape, file.place, entry.name)

    def _later_piece(self, entry: Entry, number: int) -> Tensor:
        if not self._places:
            raise UsageError(f"{self.head.folder} is closed. Read tensors before their checkpoint is closed.")
        return self._piece(entry, entry.pieces[number])

    def _kind(self, entry: Entry, shape: Shape) -> tuple[DType, int | None]:
        """The dtype, and the size if it fixes one. Checked once for all the tensors that are alike."""
        dtype = dtypes.parse(entry.dtype)
        nbytes = math.prod(check_shape(self.head, entry.name, dtype, shape)) * dtype.itemsize
        return self._kinds.setdefault((entry.dtype, shape), (dtype, None if dtypes.is_string(dtype) else nbytes))

    def tensor(self, entry: Entry) -> Tensor:
        if len(entry.pieces) == 1 and entry.pieces[0].shape is None:
            return self._piece(entry, entry.pieces[0])
        where, dtype = f"{self.head}: tensor {entry.name!r}", self._kind(entry, entry.shape)[0]
        key = entry.shape, tuple(map(_CORNER, entry.pieces)), tuple(map(_SHAPE, entry.pieces))
        if (tiling := self._tilings.get(key)) is None:
            tiling = self._tilings[key] = Tiling(*key, where)
        tensor = Tiled(dtype, entry.shape, tiling, partial(self._later_piece, entry), where)
        tensor.origin = self.manifest.origins[entry.origin]
        return tensor

    def checkpoint(self) -> Checkpoint:
        found = self.manifest
        tree = codec.decode(found.tree, [self.tensor(entry) for entry in found.tensors])
        checkpoint = Checkpoint(tree, codec.decode(found.metadata), extras=codec.decode(found.extras))
        checkpoint.identity = found.tensorkeep
        checkpoint.check_files = self.check_files
        checkpoint.audits += [sums.digests for _, _, sums in self._places]
        return checkpoint
