"""Protobuf's repeated fields as lazy tensors, for the formats that keep their values inside messages."""

from __future__ import annotations

import bisect
import math
import threading
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ... import transfer
from ...dtypes import STRING, Array, DType
from ...errors import DamagedCheckpointError, damaged, parsing
from ...lazy import DecodedTensor
from ...stores import File
from ...tensor import Shape, Tensor
from . import varint
from .protobuf import BYTES, Schema, Walker

#: Up to this size the library parses a message sooner than Python can walk over its fields.
SMALL = 1 << 14
#: A varint, in a regular expression.
VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_MOST_WALKED = 256
_RUN = 1 << 18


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
    if stop - start > SMALL and not any(islice(walker.fields(start, stop), _MOST_WALKED, None)):
        rest, found = walker.split(start, stop, bulky)
        for field in found:
            whole = field.wire == BYTES and field.number not in spans
            spans[field.number] = Span(file, field.start, field.stop) if whole else None
        return schema.parse(name, rest, file.place), spans
    data = walker.read(start, stop)
    message = schema.parse(name, data, file.place)
    for descriptor, pieces in message.ListFields():
        if descriptor.number in bulky:
            spans[descriptor.number] = None
            if len(pieces) == 1:
                payload = pieces[0]
                at = start + data.find(payload)  # equal bytes elsewhere would serve as well
                spans[descriptor.number] = Span(file, at, at + len(payload))
    return message, spans


def miscounted(file: File, name: str, shape: Shape) -> DamagedCheckpointError:
    return damaged(file.place, f"tensor {name!r} does not hold the {math.prod(shape):,} values that it should")


def raw(span: Span, dtype: DType, shape: Shape, name: str) -> Tensor:
    """Little-endian values that fill the span."""
    if span.size != math.prod(shape) * dtype.itemsize:
        raise miscounted(span.file, name, shape)
    return transfer.StoredTensor(dtype, shape, span.size, span.file, span.start, name)


def _from_bits(values: Array, dtype: DType) -> Array:
    return values.astype(bool if dtype.kind == "b" else f"u{dtype.itemsize}", copy=False).view(dtype)


class Varints(Tensor):
    """Varints that fill the span, each holding an element's bits. With `tag`, that varint precedes each."""

    def __init__(self, span: Span, dtype: DType, shape: Shape, name: str, tag: int | None = None) -> None:
        super().__init__(dtype, shape)
        self.span, self.name, self.tag = span, name, tag
        self._stride = 1 if tag is None else 2
        if not self._stride * self.size <= span.size <= (varint.MOST + self._stride - 1) * self.size:
            raise miscounted(span.file, name, shape)
        self._lock = threading.Lock()
        #: For each run that has been counted: how many varints come before it, and where it starts.
        self._marks = [(0, span.start)]

    def _runs(self, at: int) -> Iterator[bytes]:
        while at < self.span.stop:
            data = self.span.file.read(at, min(_RUN, self.span.stop - at))
            data = data[: varint.whole(data)]
            if not data:
                raise ValueError("its last value is cut off")
            yield data
            at += len(data)

    def _seek(self, index: int) -> tuple[int, int]:
        with self._lock:
            before, at = self._marks[-1]
            for data in self._runs(at) if before < index else ():
                before, at = before + varint.count(data), at + len(data)
                self._marks.append((before, at))
                if before >= index:
                    break
            return self._marks[bisect.bisect(self._marks, (index, math.inf)) - 1]

    def read_flat(self, start: int, out: Array) -> None:
        stride = self._stride
        first, last, total = start * stride, (start + len(out)) * stride, self.size * stride
        with parsing(self.span.file.place, f"tensor {self.name!r}"):
            index, at = self._seek(first)
            done = 0
            for data in self._runs(at):
                values = varint.decode_array(data, self.dtype)
                skip = max(0, first - index)
                wanted = values[skip : last - index]
                if self.tag is not None:
                    parity = (index + skip) % 2
                    if (wanted[parity::2] != np.array(self.tag).astype(self.dtype)).any():
                        raise ValueError("another field lies among its values")
                    wanted = wanted[1 - parity :: 2]
                out[done : done + len(wanted)] = wanted
                index, done = index + len(values), done + len(wanted)
                if index > total or (index >= last and last < total):
                    break
        if done < len(out) or index > total:
            raise miscounted(self.span.file, self.name, self.shape)


def parsed(schema: Schema, message: str, field: str, span: Span, dtype: DType, shape: Shape, name: str) -> Tensor:
    """A field in any encoding, which the library reads from the whole message in `span`.

    The numbers of an integer field are the elements' bits. Those of a float field may be complex numbers' halves.
    """
    if math.prod(shape) > span.size:
        raise miscounted(span.file, name, shape)

    def decode() -> Array:
        parent = schema.parse(message, span.read(), span.file.place)
        stored, declared = getattr(parent, field), parent.DESCRIPTOR.fields_by_name[field]
        if declared.type == declared.TYPE_BYTES:
            values = np.fromiter(stored, STRING, len(stored))
        elif declared.type in (declared.TYPE_FLOAT, declared.TYPE_DOUBLE):
            values = np.array(stored, np.float32 if declared.type == declared.TYPE_FLOAT else np.float64)
            values = values.view(dtype) if dtype.kind == "c" and len(values) % 2 == 0 else values.astype(dtype)
        else:
            values = np.array(stored, np.uint64 if declared.type == declared.TYPE_UINT64 else np.int64)
            values = _from_bits(values, dtype)
        if len(values) != math.prod(shape) or (dtype.kind == "c" and len(stored) % 2):
            raise miscounted(span.file, name, shape)
        return values

    if not math.prod(shape):  # it will never be read
        decode()
    return DecodedTensor(dtype, shape, decode)
