"""Protobuf's repeated fields as lazy tensors, for the formats that keep their values inside messages."""

from __future__ import annotations

import bisect
import math
import threading
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from ... import transfer
from ...dtypes import STRING, Array, DType
from ...errors import DamagedCheckpointError, damaged, parsing
from ...lazy import DecodedTensor
from ...stores import File
from ...tensor import Shape, Tensor
from ...transfer import buffers, workers
from . import varint
from .protobuf import BYTES, FIXED32, SMALL, Schema, Walker

_MOST_WALKED = 256
_RUN = 1 << 18
# Fewer integers than this are converted sooner one by one.
_FEW = 4096
#: By the library's numbers for the types of fields.
_FLOATS = {1: "<f8", 2: "<f4"}


class Span(NamedTuple):
    """A range of a file."""

    file: File
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def read(self) -> bytes:
        return self.file.read(self.start, self.size)


def skim(
    schema: Schema, name: str, walker: Walker, start: int, stop: int, bulky: Collection[int]
) -> tuple[Any, dict[int, Span | None]]:
    """Parse a message's small fields, and find those numbered in `bulky`, which it declares as `bytes*`.

    A bulky field that is there maps to where its payload lies, or to None if it is not in one piece.
    """
    file = walker.file
    spans: dict[int, Span | None] = {}
    if stop - start > SMALL:
        data, found = walker.split(start, stop, bulky, _MOST_WALKED)
        for field in found:
            whole = field.wire == BYTES and field.number not in spans
            spans[field.number] = Span(file, field.start, field.stop) if whole else None
    else:
        data = walker.read(start, stop)
    message = schema.parse(name, data, file.place)
    for descriptor, pieces in message.ListFields():
        if (number := descriptor.number) in bulky:
            whole = len(pieces) == 1 and number not in spans
            spans[number] = locate(pieces[0], Span(file, start, stop), walker) if whole else None
    return message, spans


def locate(payload: bytes, message: Span, walker: Walker) -> Span:
    """Where a payload that the library gave lies in its message. Equal bytes elsewhere serve as well."""
    at = message.start + walker.read(message.start, message.stop).find(payload)
    return Span(walker.file, at, at + len(payload))


def miscounted(file: File, name: str, shape: Shape) -> DamagedCheckpointError:
    return damaged(file.place, f"tensor {name!r} does not hold the {math.prod(shape):,} values that it should")


def raw(span: Span, dtype: DType, shape: Shape, name: str) -> Tensor:
    """Little-endian values that fill the span."""
    if span.size != math.prod(shape) * dtype.itemsize:
        raise miscounted(span.file, name, shape)
    return transfer.StoredTensor(dtype, shape, span.size, span.file, span.start, name)


class Varints(Tensor):
    """Varints that fill the span, each holding an element's bits. With `tag`, that varint precedes each."""

    def __init__(self, span: Span, dtype: DType, shape: Shape, name: str, tag: int | None = None) -> None:
        super().__init__(dtype, shape)
        self.span, self.name, self.tag = span, name, tag
        self._stride = 1 if tag is None else 2
        if not self._stride * self.size <= span.size <= (varint.MOST + self._stride - 1) * self.size:
            raise miscounted(span.file, name, shape)
        self._lock = threading.Lock()
        #: Where each run that has been counted starts, and how many varints come before it; then the same of the rest.
        self._offsets, self._counts = [span.start], [0]

    def runs(self, until: float = math.inf) -> Iterator[memoryview]:
        """Count and yield the runs that are still to be counted, until that many varints are known."""
        file, _, stop = self.span
        with self._lock, buffers.scratch() as buffer, parsing(file.place, f"tensor {self.name!r}"):
            while self._counts[-1] < until and (at := self._offsets[-1]) < stop:
                file.read_into(at, run := buffer.data[: min(_RUN, stop - at)])
                if not (run := run[: varint.whole(run)]):
                    raise ValueError("its last value is cut off")
                self._counts.append(self._counts[-1] + varint.count(run))
                self._offsets.append(at + len(run))
                yield run

    def read_flat(self, start: int, out: Array) -> None:
        file, offsets, counts, stride = self.span.file, self._offsets, self._counts, self._stride
        first, last, total = start * stride, (start + len(out)) * stride, self.size * stride
        for _ in self.runs(last if last < total else math.inf):
            pass
        if not last <= counts[-1] <= total or (offsets[-1] == self.span.stop and counts[-1] < total):
            raise miscounted(file, self.name, self.shape)

        def decode(run: int) -> None:
            low, high = max(first, counts[run]), min(last, counts[run + 1])
            with parsing(file.place, f"tensor {self.name!r}"):
                values = varint.decode_array(file.read(offsets[run], offsets[run + 1] - offsets[run]), self.dtype)
                values = values[low - counts[run] : high - counts[run]]
                if self.tag is not None:
                    if (values[low % 2 :: 2] != np.array(self.tag).astype(self.dtype)).any():
                        raise ValueError("another field lies among its values")
                    values = values[1 - low % 2 :: 2]
                out[low // stride - start : high // stride - start] = values

        transfer.run(decode, range(bisect.bisect(counts, first) - 1, bisect.bisect_left(counts, last)), workers.CORES)


def listed(message: Any, number: int, dtype: DType) -> Array:
    """The values in a field of a parsed message, however many. A field of numbers must be declared as packed.

    The numbers of an integer field are the elements' bits. Those of a float field may be complex numbers' halves.
    """
    field = message.DESCRIPTOR.fields_by_number[number]
    values = getattr(message, field.name)
    if dtype == STRING or not values:
        return np.fromiter(values, dtype, len(values))
    if field.type == field.TYPE_BYTES:
        return np.frombuffer(values, dtype)
    if field.type not in _FLOATS and len(values) < _FEW:
        numbers = np.array(values[:], np.uint64 if field.type == field.TYPE_UINT64 else np.int64)
        return numbers.astype(bool if dtype.kind == "b" else f"u{dtype.itemsize}").view(dtype)
    # Writing the list out again packs it, and keeps every bit of a NaN.
    data = message.SerializeToString()
    tag = at = size = 0
    while tag != number << 3 | BYTES:
        tag, at = varint.decode(data, at + size)
        size, at = varint.decode(data, at) if tag & 7 != FIXED32 else (0, at + 4)
        size *= tag & 7 == BYTES
    packed = memoryview(data)[at : at + size]
    if field.type not in _FLOATS:
        return varint.decode_array(packed, dtype)
    return np.frombuffer(packed, dtype if dtype.kind == "c" else _FLOATS[field.type]).astype(dtype, copy=False)


def tensor(
    schema: Schema, kind: str, number: int, message: Span, packed: Span | None, dtype: DType, shape: Shape, name: str
) -> Tensor:
    """A field in any encoding, which the message `kind` declares. `packed` is its payload, if that is in one piece.

    If not, the library reads it from the whole message.
    """
    if packed and dtype != STRING:
        is_raw = getattr(schema, kind).DESCRIPTOR.fields_by_number[number].type in _FLOATS
        return raw(packed, dtype, shape, name) if is_raw else Varints(packed, dtype, shape, name)
    if math.prod(shape) > message.size:
        raise miscounted(message.file, name, shape)

    def decode() -> Array:
        with parsing(message.file.place, f"tensor {name!r}"):
            values = listed(schema.parse(kind, message.read(), message.file.place), number, dtype)
        if len(values) != math.prod(shape):
            raise miscounted(message.file, name, shape)
        return values

    if not math.prod(shape):  # it will never be read
        decode()
    return DecodedTensor(dtype, shape, decode)
