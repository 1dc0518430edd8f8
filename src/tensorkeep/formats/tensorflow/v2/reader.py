"""Reading a bundle."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from .... import lazy, transfer
from ....checkpoint import Checkpoint
from ....dtypes import Array, DType
from ....errors import NotFoundError, UnknownFormatError, damaged
from ....lazy import Piece
from ....stores import File
from ....tensor import Shape, Tensor, raw_bytes
from ...containers import crc32c, protobuf
from ...containers.table import Table
from ...source import Source
from .. import paths, protos, slices, strings
from ..protos import PROTOS

_MOST_SHARDS = 99_999
#: A type, its dtype, a shape and their size in bytes.
_Layout: TypeAlias = tuple[protos.Type, DType, Shape, int]


def read_header(items: Iterator[tuple[bytes, bytes]], where: object) -> Any:
    """Take the first of an index's items."""
    key, value = next(items, (None, b""))
    header = PROTOS.parse("BundleHeader", value, where)
    if key != b"" or not 0 < header.num_shards <= _MOST_SHARDS:
        raise damaged(where, "it is not the index of a TensorFlow bundle, having no header")
    protos.check_version(header.version, where)
    return header


def read(source: Source) -> Checkpoint:
    index = paths.bundle(source) or paths.bundle(paths.latest(source))
    if index is None:
        raise UnknownFormatError(f"{source} is not a TensorFlow V2 checkpoint. Give its prefix or its .index file.")
    with index.unchanged():
        return _Bundle(index).checkpoint()


class _Bundle:
    def __init__(self, index: Source) -> None:
        self.index, self.table = index, Table(index.file)
        header = read_header(items := self.table.items(), index)
        self.shards, self.order = header.num_shards, ">" if header.endianness else "<"
        values = dict(items)
        values.pop(b"", None)
        listed = b"".join([protobuf.header(1, len(value)) + value for value in values.values()])
        self.entries = dict(zip(values, PROTOS.parse("BundleEntries", listed, index).entry))
        self.files: dict[int, File] = {}
        self.crcs = _Crcs()
        self.layouts: dict[tuple[int, bytes], _Layout] = {}

    def checkpoint(self) -> Checkpoint:
        if self.shards > 1:  # at once, since each may be a round trip
            transfer.run(self.open_shard, sorted({entry.shard for entry in self.entries.values() if not entry.slices}))
        tensors, quantized, opaque = {}, {}, []
        for key, entry in self.entries.items():
            if not key[0]:  # a slice, which is found through its tensor
                continue
            name, kind = protobuf.text(key), (entry.dtype, entry.shape)
            if kind[0] in protos.OPAQUE_IDS:
                opaque.append(name)
                continue
            layout = self.layouts.get(kind) or self.layout(entry, name)
            tensors[name] = self.sliced(key, entry, name) if entry.slices else self.stored(entry, name, layout)
            if layout[0].name[0] == "q":
                quantized[name] = layout[0].name
        checkpoint = Checkpoint(tensors, protos.metadata(self.index, quantized, opaque))
        checkpoint.audits.append(partial(self.table.read_block, self.table.metaindex))
        return checkpoint

    def open_shard(self, shard: int) -> None:
        place = paths.data_file(paths.prefix_of(self.index.place), shard, self.shards)
        try:
            self.files[shard] = self.index.open(place)
        except NotFoundError:
            raise damaged(self.index, f"its file {place.name!r} is missing") from None

    def layout(self, entry: Any, name: str) -> _Layout:
        key = entry.dtype, entry.shape
        if (found := self.layouts.get(key)) is None:
            type = protos.type_of(entry.dtype, self.index, name)
            shape = protos.parse_shape(entry.shape, type.dtype, self.index, name)
            found = self.layouts[key] = type, type.dtype, shape, math.prod(shape) * type.dtype.itemsize
        return found

    def sliced(self, key: bytes, entry: Any, name: str) -> Tensor:
        type, dtype, shape, _ = self.layout(entry, name)
        pieces = []
        for data in entry.slices:
            part = slices.parse(data, shape, self.index, name)
            piece = self.entries.get(part.key(key))
            if piece is None or piece.slices or (layout := self.layout(piece, name))[:3] != (type, dtype, part.shape):
                raise damaged(self.index, f"the slice of tensor {name!r} at {list(part.corner)} is missing")
            pieces.append(Piece(part.corner, self.stored(piece, name, layout)))
        return slices.assemble(dtype, shape, pieces, self.index, name)

    def stored(self, entry: Any, name: str, layout: _Layout) -> Tensor:
        type, dtype, shape, nbytes = layout
        if (shard := entry.shard) not in self.files:
            self.open_shard(shard)
        file, offset, size, crc = self.files[shard], entry.offset, entry.size, entry.crc
        if not 0 <= offset <= offset + size <= file.size:
            raise file.cut(offset + size, f"tensor {name!r}")
        if type is protos.STRING:
            decode = partial(_read_strings, file, offset, size, crc32c.unmask(crc), self.order, name)
            tensor = strings.lazy(shape, size, decode, file.place, name)
            tensor.checked = True
            return tensor
        if size != nbytes:
            raise damaged(self.index, f"tensor {name!r} has {size:,} bytes, but its shape needs {nbytes:,}")
        if size <= transfer.BLOCK:
            tensor = transfer.StoredTensor(dtype, shape, size, file, offset, name, self.crcs, len(self.crcs.masked))
            self.crcs.masked.append(crc)
        else:
            raw = transfer.StoredTensor(dtype, shape, size, file, offset, name)
            tensor = transfer.Checked(raw, crc32c.update, crc32c.unmask(crc), file.place, name)
        return tensor if self.order == "<" or dtype.itemsize == 1 else lazy.mapped(tensor, dtype, np.ndarray.byteswap)


class _Crcs(transfer.Checks):
    """The masked CRCs of the tensors that are small enough to be one block each."""

    def __init__(self) -> None:
        self.masked: list[int] = []

    def match(self, block: int, data: memoryview) -> bool:
        return crc32c.mask(crc32c.update(data)) == self.masked[block]


def _read_strings(file: File, offset: int, size: int, expected: int, order: str, name: str, count: int) -> Array:
    data = file.read(offset, size)
    lengths, end = strings.read_lengths(data, count)
    # The sum is of the lengths as uint32s, not as they are stored. Four bytes after them hold it so far.
    crc = crc32c.update(raw_bytes(lengths.astype(f"{order}u4")))
    if crc32c.update(memoryview(data)[end:], crc) != expected:
        raise damaged(file.place, f"tensor {name!r} fails its checksum")
    return strings.cut(data, end + 4, lengths)
