"""One record's value: a BlobProto with a chunk of a tensor, or with other contents."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ... import lazy
from ...dtypes import BYTE, STRING, Array
from ...errors import UnsupportedError, damaged
from ...tensor import Origin, Shape, Tensor
from ...transfer.stored import StoredTensor, check_shape
from ..containers import repeated
from ..containers.protobuf import SMALL, Walker, delimited, header, text
from ..containers.repeated import Span, skim
from . import schema
from .schema import protos

_TENSOR, _CONTENT, _QTENSOR = 3, 4, 5
_IN_BLOB = frozenset({_TENSOR, _CONTENT, _QTENSOR})
_IN_TENSOR = frozenset({schema.BYTE_DATA, schema.RAW_DATA, *(type.number for type in schema.TYPES.values())})
_LONGEST_FRAME = 1024
_FLOAT32 = np.dtype(np.float32)


class Chunk(NamedTuple):
    begin: int
    values: Tensor
    #: Of the whole tensor.
    shape: Shape
    origin: Origin


def parse(walker: Walker, start: int, stop: int, name: str) -> tuple[Any, dict[str, Any] | None]:
    """A chunk of a tensor, or a part of other contents with its number and the count of parts."""
    blob, spans = skim(protos, "BlobProto", walker, start, stop, _IN_BLOB)
    kind = text(blob.type)
    is_tensor = kind in (schema.TENSOR, "TensorCPU")
    if not kind or None in spans.values() or (is_tensor and _TENSOR not in spans):
        raise damaged(walker.file.place, f"the record {name!r:.80} is not a Caffe2 blob")
    content = spans.get(_CONTENT) or Span(walker.file, start, start)
    if span := spans.get(_TENSOR):
        note = None if is_tensor else {"type": kind, "content": content.read().decode("latin-1")}
        return _chunk(walker, span, name), note
    if span := spans.get(_QTENSOR):
        return _quantized(walker, span, name, kind)
    return (blob.chunk, blob.chunks or 1, content), {"type": kind}


class Layers:
    """Parses large records. A model's layers repeat, so most differ from an earlier one only in name and values."""

    def __init__(self) -> None:
        #: By the sizes of a record and its name: how many bytes precede and follow the values, and the chunks by those.
        self._known: dict[tuple[int, int], tuple[int, int, dict[tuple[bytes, ...], Chunk]]] = {}

    def parse(self, walker: Walker, start: int, stop: int, name: str) -> tuple[Any, dict[str, Any] | None]:
        spelt = delimited(1, name.encode())[1:]

        def frame(before: int, after: int) -> tuple[bytes, ...]:
            return *walker.read(start, start + before).split(spelt, 1), *walker.read(stop - after, stop).split(spelt, 1)

        if known := self._known.get(sizes := (stop - start, len(spelt))):
            before, after, chunks = known
            if like := chunks.get(frame(before, after)):
                span = Span(walker.file, start + before, stop - after)
                return like._replace(values=repeated.raw(span, like.values.dtype, (like.values.size,), name)), None
        part, note = parse(walker, start, stop, name)
        # Fewer values than SMALL are found by a search, which may stop at other bytes that equal them.
        least = max(SMALL, stop - start - _LONGEST_FRAME)
        if not note and type(values := part.values) is StoredTensor and values.nbytes > least:
            cut = values.offset - start, stop - values.offset - values.nbytes
            if not known or known[:2] != cut:
                known = self._known[sizes] = *cut, {}
            known[2][frame(*cut)] = part
        return part, note


def _chunk(walker: Walker, span: Span, name: str) -> Chunk:
    place = walker.file.place
    proto, spans = skim(protos, "TensorProto", walker, span.start, span.stop, _IN_TENSOR)
    shape = check_shape(place, name, STRING, proto.dims)
    begin, end = (proto.segment.begin, proto.segment.end) if proto.HasField("segment") else (0, math.prod(shape))
    if not proto.HasField("data_type") or not 0 <= begin <= end <= math.prod(shape):
        raise damaged(place, f"a chunk of tensor {name!r} has no dtype or lies outside the shape {list(shape)}")
    count, code = (end - begin,), proto.data_type
    if code == 0 and not math.prod(shape):  # a tensor that was never filled
        code = schema.CODES[_FLOAT32]
    if code not in schema.TYPES or proto.data_format not in (0, schema.BFLOAT16_FORMAT):
        values = _unreadable(span, count, name, f"data type {code} in format {proto.data_format}")
        return Chunk(begin, values, shape, schema.origin(proto.device))
    dtype, number = schema.TYPES[code]
    if proto.data_format and dtype == _FLOAT32 and (data := spans.get(schema.RAW_DATA)):
        values = lazy.mapped(repeated.raw(data, np.dtype(np.uint16), count, name), dtype, _widen)
        values.stored_as = ("bfloat16", data.size)
    elif dtype.itemsize <= 2 and (data := spans.get(schema.BYTE_DATA)):
        values = repeated.raw(data, dtype, count, name)
    else:
        values = repeated.tensor(protos, "TensorValues", number, span, spans.get(number), dtype, count, name)
    return Chunk(begin, values, shape, schema.origin(proto.device))


def _widen(bits: Array) -> Array:
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)


def _unreadable(span: Span, shape: Shape, name: str, what: str) -> Tensor:
    """It fails only when it is read, so that it can be excluded."""
    if math.prod(shape) > span.size:
        raise repeated.miscounted(span.file, name, shape)

    def refuse() -> Array:
        raise UnsupportedError(
            f"{span.file.place}: tensor {name!r} has Caffe2's {what}, which is not known here. "
            "Leave it out with exclude= (--exclude)."
        )

    return lazy.DecodedTensor(BYTE, shape, refuse)


def _quantized(walker: Walker, span: Span, name: str, kind: str) -> tuple[Chunk, dict[str, Any]]:
    proto, spans = skim(protos, "QTensorProto", walker, span.start, span.stop, {6})
    shape = check_shape(walker.file.place, name, STRING, proto.dims)
    code = proto.data_type if proto.HasField("data_type") else 2
    if kind != schema.INT8 or code not in (2, 6):
        values = _unreadable(span, (span.size,), name, f"quantized type {kind!r}")
        return Chunk(0, values, values.shape, Origin()), {"type": kind}
    values = repeated.tensor(protos, "QTensorValues", 6, span, spans.get(6), schema.TYPES[code].dtype, shape, name)
    return Chunk(0, values, shape, Origin()), {"type": kind, "scale": proto.scale, "zero_point": int(proto.bias)}


def without_names(data: bytes) -> tuple[int, bytes, bytes]:
    """Cut a small record at the two places where it has a name, if it is a tensor's and in the usual order.

    Returns where the part between them starts, that part, and what follows. For other records that part is empty.
    """
    named = 2 + data[1]
    opening, inner = _opening(len(data) - named), data.rfind(b"\x3a" + data[1:named])
    if data[0] != 0x0A or named > 129 or inner < named or not opening or not data.startswith(opening, named):
        return 0, b"", b""
    start = named + len(opening)
    return start, data[start:inner], data[inner + named :]


@functools.cache
def _opening(size: int) -> bytes:
    """The type, and the start of a TensorProto that fills the rest of `size` bytes."""
    kind = delimited(2, schema.TENSOR.encode())
    openings = ((kind + header(_TENSOR, size - length), length) for length in range(len(kind) + 2, len(kind) + 4))
    return next((opening for opening, length in openings if len(opening) == length), b"")
