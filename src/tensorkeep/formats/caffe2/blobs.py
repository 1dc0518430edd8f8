"""From a database's records to tensors. A large tensor is several records, each with a run of its elements."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ... import lazy, transfer
from ...checkpoint import Checkpoint
from ...dtypes import BYTE, STRING, Array
from ...errors import UnsupportedError, damaged
from ...stores import File
from ...tensor import Origin, Shape, Tensor, from_array
from ...transfer.stored import check_shape
from ..containers import repeated
from ..containers.protobuf import Walker
from ..containers.repeated import Span, skim
from . import schema
from .schema import protos

_TENSOR, _CONTENT, _QTENSOR = 3, 4, 5
_IN_BLOB = frozenset({_TENSOR, _CONTENT, _QTENSOR})
_IN_TENSOR = frozenset({schema.BYTE_DATA, schema.RAW_DATA, *(type.number for type in schema.TYPES.values())})
_FLOAT32 = np.dtype(np.float32)


class _Chunk(NamedTuple):
    begin: int
    values: Tensor
    #: Of the whole tensor.
    shape: Shape
    origin: Origin


class _Chunked(Tensor):
    """Runs of elements, end to end."""

    def __init__(self, chunks: list[_Chunk]) -> None:
        super().__init__(chunks[0].values.dtype, chunks[0].shape)
        self.parts = [chunk.values for chunk in chunks]
        self.begins = [chunk.begin for chunk in chunks]
        if any(part.stored_as for part in self.parts):
            self.stored_as = ("bfloat16", 2 * self.size)

    def read_flat(self, start: int, out: Array) -> None:
        def read(index: int) -> None:
            begin, part = self.begins[index], self.parts[index]
            low, high = max(begin, start), min(begin + part.size, start + len(out))
            part.read_flat(low - begin, out[low - start : high - start])

        indices = range(bisect.bisect(self.begins, start) - 1, bisect.bisect_left(self.begins, start + len(out)))
        transfer.run(read, indices, transfer.workers.THREADS if len(out) > self.chunk_size else 1)


def read(records: Iterable[tuple[bytes, File, int, int]], where: object, *, checked: bool = False) -> Checkpoint:
    """`checked` says that the records have passed checksums."""
    found: dict[str, list[Any]] = {}
    notes: dict[str, dict[str, Any]] = {}
    walker = None
    for key, file, start, stop in records:
        if walker is None or walker.file is not file:
            walker = Walker(file)
        # The names inside the message count for nothing, as in Caffe2.
        name = schema.text(key.partition(schema.SEPARATOR)[0])
        part, note = _part(walker, start, stop, name)
        found.setdefault(name, []).append(part)
        if note:
            notes[name] = note
    tree: dict[str, Any] = {}
    for name, parts in found.items():
        tree[name] = value = _whole(parts, name, notes.get(name), where)
        if isinstance(value, Tensor):
            value.checked = checked
            if name in notes:
                vars(value)[schema.NOTE] = notes[name]  # so that it survives renaming
    return Checkpoint(tree, {schema.NOTE + name: note for name, note in notes.items()})


def _part(walker: Walker, start: int, stop: int, name: str) -> tuple[Any, dict[str, Any] | None]:
    """A chunk of a tensor, or a part of other contents with its number and the count of parts."""
    blob, spans = skim(protos, "BlobProto", walker, start, stop, _IN_BLOB)
    kind = schema.text(blob.type)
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


def _chunk(walker: Walker, span: Span, name: str) -> _Chunk:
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
        return _Chunk(begin, values, shape, schema.origin(proto.device))
    dtype, field, number = schema.TYPES[code]
    if proto.data_format and dtype == _FLOAT32 and (data := spans.get(schema.RAW_DATA)):
        values = lazy.mapped(repeated.raw(data, np.dtype(np.uint16), count, name), dtype, _widen)
        values.stored_as = ("bfloat16", data.size)
    elif dtype.itemsize <= 2 and (data := spans.get(schema.BYTE_DATA)):
        values = repeated.raw(data, dtype, count, name)
    elif dtype == STRING or not (data := spans.get(number)):
        values = repeated.parsed(protos, "TensorValues", field, span, dtype, count, name)
    elif field in ("floats", "doubles"):
        values = repeated.raw(data, dtype, count, name)
    else:
        values = repeated.Varints(data, dtype, count, name)
    return _Chunk(begin, values, shape, schema.origin(proto.device))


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


def _quantized(walker: Walker, span: Span, name: str, kind: str) -> tuple[_Chunk, dict[str, Any]]:
    proto, spans = skim(protos, "QTensorProto", walker, span.start, span.stop, {6})
    shape = check_shape(walker.file.place, name, STRING, proto.dims)
    code = proto.data_type if proto.HasField("data_type") else 2
    if kind != schema.INT8 or code not in (2, 6):
        values = _unreadable(span, (span.size,), name, f"quantized type {kind!r}")
        return _Chunk(0, values, values.shape, Origin()), {"type": kind}
    dtype = schema.TYPES[code].dtype
    if data := spans.get(6):
        values = repeated.Varints(data, dtype, shape, name)
    else:
        values = repeated.parsed(protos, "QTensorValues", "data", span, dtype, shape, name)
    return _Chunk(0, values, shape, Origin()), {"type": kind, "scale": proto.scale, "zero_point": int(proto.bias)}


def _whole(parts: list[Any], name: str, note: dict[str, Any] | None, where: object) -> Any:
    chunks = [part for part in parts if type(part) is _Chunk]
    if len(chunks) == len(parts):
        tensor = _joined(chunks, name, where)
        return tensor.read().item() if note and note["type"] == schema.COUNTER else tensor
    assert note
    if chunks or sorted(part[:2] for part in parts) != [(index, len(parts)) for index in range(len(parts))]:
        raise damaged(where, f"blob {name!r} is there twice, or a part of it is missing")
    spans = [part[2] for part in sorted(parts, key=lambda part: part[0])]

    def contents() -> bytes:
        return b"".join(span.read() for span in spans)

    if note["type"] == schema.TEXT:
        return lazy.DecodedTensor(STRING, (), lambda: np.array(contents(), STRING))
    return contents()


def _joined(chunks: list[_Chunk], name: str, where: object) -> Tensor:
    chunks.sort(key=lambda chunk: chunk.begin)
    first, end = chunks[0], 0
    for chunk in chunks:
        if (chunk.shape, chunk.values.dtype) != (first.shape, first.values.dtype):
            raise damaged(where, f"the chunks of tensor {name!r} disagree about its shape or dtype")
        if chunk.begin < end or (chunk is not first and not chunk.values.size):
            raise damaged(where, f"tensor {name!r} has a repeated chunk, at element {chunk.begin:,}")
        if chunk.begin > end:
            break
        end += chunk.values.size
    if end < math.prod(first.shape):
        raise damaged(where, f"tensor {name!r} is missing the chunk that starts at element {end:,}")
    if not end:
        tensor = from_array(np.empty(first.shape, first.values.dtype))
    elif len(chunks) > 1:
        tensor = _Chunked(chunks)
    else:
        tensor = first.values
        tensor.shape = first.shape
    tensor.origin = first.origin
    return tensor
