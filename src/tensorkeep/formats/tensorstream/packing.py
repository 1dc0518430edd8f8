"""A variable's data, the base64 of a zlib stream, to and from tensors of any size in bounded memory."""

from __future__ import annotations

import binascii
import threading
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ... import dtypes, transfer
from ...dtypes import Array, DType
from ...errors import CheckpointError, DamagedCheckpointError, damaged, parsing
from ...lazy import DecodedTensor
from ...tensor import CHUNK, Shape, Tensor, raw_bytes
from ..source import MAX_SIDE_FILE
from . import document
from .document import Text

# A multiple of 4, so that each block of base64 decodes by itself.
_BLOCK = 256 << 10
#: Deflate expands at most 1032-fold, and a character of base64 holds 3/4 of a byte.
_MOST_PER_CHARACTER = 774


class _Mark(NamedTuple):
    """A point from which inflating can go on."""

    produced: int
    consumed: int
    inflater: Any


class Packed(NamedTuple):
    data: str | Text
    where: object
    name: str

    @property
    def length(self) -> int:
        return len(self.data) if isinstance(self.data, str) else self.data.length

    @property
    def most_bytes(self) -> int:
        return self.length * _MOST_PER_CHARACTER

    def pieces(self, since: _Mark | None = None, marks: list[_Mark] | None = None) -> Iterator[bytes]:
        """The inflated bytes. zlib checks their Adler-32 before it gives the last."""
        produced, consumed = since[:2] if since else (0, 0)
        inflater = since.inflater.copy() if since else zlib.decompressobj()
        with parsing(self.where, f"the data of variable {self.name!r}", zlib.error, msgspec.ValidationError):
            while not inflater.eof:
                if marks is not None and (not marks or produced - marks[-1].produced >= CHUNK // 2):
                    marks.append(_Mark(produced, consumed, inflater.copy()))
                block = inflater.unconsumed_tail
                if not block and consumed < self.length:
                    block, consumed = self._decoded(consumed)
                piece = inflater.decompress(block, CHUNK // 4)
                if not piece and not block and not inflater.eof:
                    raise EOFError("it ends early")
                produced += len(piece)
                yield piece

    def _decoded(self, start: int) -> tuple[bytes, int]:
        if isinstance(self.data, str):
            return binascii.a2b_base64(self.data), self.length
        count = min(_BLOCK, self.length - start)
        text = self.data.file.read(self.data.offset + start, count).decode("ascii")
        return msgspec.convert(text, bytes), start + count  # three times as fast as binascii, but takes no spaces


class Variable(Tensor):
    """`remedy` is what to say if the data's size shows that the dtype is wrong."""

    checked = True
    prefers_whole = True

    def __init__(self, packed: Packed, dtype: DType, shape: Shape, remedy: str) -> None:
        super().__init__(dtype, shape)
        self.packed, self.remedy = packed, remedy
        self._lock = threading.Lock()
        self._marks: list[_Mark] = []
        if not self.size:  # nothing would ever read it, and so find that the shape is wrong
            next(self._verified())

    def misfit(self, found: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(
            f"{self.packed.where}: variable {self.packed.name!r} has {found} bytes, but "
            f"{dtypes.name(self.dtype)}{list(self.shape)} takes {self.nbytes:,}. {self.remedy}"
        )

    def _verified(self, marks: list[_Mark] | None = None) -> Iterator[bytes]:
        """All the bytes, with the last held back until the checksum and the size have passed."""
        total, held = 0, b""
        for piece in self.packed.pieces(None, marks):
            total += len(piece)
            if total > self.nbytes:
                raise self.misfit(f"at least {total:,}")
            if piece:
                yield held
                held = piece
        if total < self.nbytes:
            raise self.misfit(f"{total:,}")
        yield held

    def chunks(self, count: int | None = None) -> Iterator[Array]:
        count, pieces, rest = count or self.chunk_size, self._verified(), memoryview(b"")
        for start in range(0, self.size, count):
            out = np.empty(min(count, self.size - start), self.dtype)
            rest = _fill(raw_bytes(out), rest, pieces)
            yield out

    def read_flat(self, start: int, out: Array) -> None:
        if len(out) == self.size:
            _fill(raw_bytes(out), memoryview(b""), self._verified())
            return
        with self._lock:  # a part can be trusted only after the whole, and that pass notes where to resume
            if not self._marks:
                marks: list[_Mark] = []
                for _ in self._verified(marks):
                    pass
                self._marks = marks
        offset = start * self.dtype.itemsize
        mark = self._marks[bisect_right(self._marks, offset, key=lambda each: each.produced) - 1]
        pieces = self.packed.pieces(mark)
        rest = _fill(memoryview(bytearray(offset - mark.produced)), memoryview(b""), pieces)
        _fill(raw_bytes(out), rest, pieces)


def _fill(out: memoryview, rest: memoryview, pieces: Iterator[bytes]) -> memoryview:
    """Fill `out` from `rest` and then from `pieces`, and return what is left of the last one."""
    while len(rest) < len(out):
        out[: len(rest)] = rest
        out, rest = out[len(rest) :], memoryview(next(pieces))
    out[:] = rest[: len(out)]
    return rest[len(out) :]


class Untyped(Tensor):
    """A variable whose dtype is not known. It is an error only when used, so the others can still be read."""

    def __init__(self, shape: Shape, error: CheckpointError) -> None:
        self.shape, self._error = shape, error

    def __getattr__(self, name: str) -> Any:
        raise type(self._error)(*self._error.args) if name in ("dtype", "nbytes") else AttributeError(name)

    def __repr__(self) -> str:
        return f"<Tensor of unknown dtype {list(self.shape)}>"


def strings(packed: Packed, shape: Shape) -> Tensor:
    """A variable of strings, whose bytes are a YAML list."""

    def decode() -> Array:
        text = bytearray()
        for piece in packed.pieces():
            text += piece
            if len(text) > MAX_SIDE_FILE:
                raise damaged(packed.where, f"variable {packed.name!r} passes the limit of {MAX_SIDE_FILE:,} bytes")
        items = document.parse(bytes(text), packed.where, aliases=True)
        if not isinstance(items, list) or len(items) != tensor.size or {*map(type, items)} - {str, bytes}:
            raise damaged(packed.where, f"variable {packed.name!r} is not a list of {tensor.size:,} strings")
        return np.array([item.encode() if isinstance(item, str) else item for item in items], dtypes.STRING)

    tensor = DecodedTensor(dtypes.STRING, shape, decode)
    tensor.checked = True
    if not tensor.size:
        decode()
    return tensor


def pack(chunks: Iterable[memoryview], nbytes: int, level: int) -> Iterator[bytes]:
    """The base64 of a zlib stream of the chunks, in pieces."""
    if nbytes <= CHUNK:
        yield binascii.b2a_base64(zlib.compress(b"".join(chunks), level), newline=False)
        return
    rest = b""
    for piece in _deflated(chunks, level):
        data = memoryview(rest + piece)
        whole = len(data) - len(data) % 3
        yield binascii.b2a_base64(data[:whole], newline=False)
        rest = bytes(data[whole:])
    yield binascii.b2a_base64(rest, newline=False)


def _deflated(chunks: Iterable[memoryview], level: int) -> Iterator[bytes]:
    """As in pigz, chunks are deflated apart and in parallel, and ending each on a byte lets them be joined."""
    checksum = zlib.adler32(b"")
    yield b"\x78\x9c"
    for chunk, blocks in transfer.ordered(partial(_deflate, level), chunks):
        checksum = zlib.adler32(chunk, checksum)
        yield blocks
    yield zlib.compress(b"", wbits=-zlib.MAX_WBITS) + checksum.to_bytes(4, "big")


def _deflate(level: int, chunk: memoryview) -> tuple[memoryview, bytes]:
    deflater = zlib.compressobj(level, wbits=-zlib.MAX_WBITS)
    return chunk, deflater.compress(chunk) + deflater.flush(zlib.Z_SYNC_FLUSH)
