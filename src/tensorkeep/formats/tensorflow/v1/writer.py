"""Writing a V1 file, byte for byte as TensorFlow's `TensorSliceWriter` does for the same order of tensors."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from operator import itemgetter

import numpy as np

from .... import transfer
from ....checkpoint import Checkpoint
from ....dtypes import Array
from ....errors import ConflictError
from ....lazy import Window
from ....stores import Place
from ....tensor import CHUNK, Shape, Tensor, raw_bytes
from ....transfer import Stream, progress
from ...attempt import single_file
from ...containers import varint
from ...containers.crc32c import Bytes
from ...containers.protobuf import MAX_MESSAGE, delimited, header, integer
from ...containers.table import TableWriter
from ...fitting import byte_strings
from .. import protos, slices, writable
from ..protos import PROTOS
from ..v2.writer import remove as remove_bundle
from ..writable import Entry

# The types that TensorFlow can restore from V1, each with the most bytes that a value takes in a list.
_WIDTHS = {
    "bool": 1,
    "uint8": 2,
    "quint8": 2,
    "uint16": 3,
    "float16": 3,
    "float32": 4,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
    "string": 0,
    **dict.fromkeys(["int8", "int16", "int32", "int64", "qint8", "qint32"], varint.MOST),
}
#: Reading a tensor with more axes aborts TensorFlow.
_MOST_AXES = 8
_SMALL = 1 << 14
#: The most bytes in one slice's list, which has to fit a message along with its name.
MAX_LIST = MAX_MESSAGE - (1 << 20)


def write(checkpoint: Checkpoint, place: Place) -> None:
    metas, records = [], []
    for entry in writable.entries(checkpoint, place, "tf-v1", _WIDTHS):
        if len(entry.tensor.shape) > _MOST_AXES:
            raise writable.refuse(place, "tf-v1", entry.name, f"has over {_MOST_AXES} axes", "Use tf-v2")
        name = delimited(1, entry.key)
        meta, parts = _plan(entry.type, entry.tensor.shape, MAX_LIST)
        metas.append(delimited(1, name + meta))
        records += [(part.key(entry.key), name + extents, part, entry) for part, extents in parts]
    records.sort(key=itemgetter(0))
    with Stream(single_file(place)) as out:
        table = TableWriter(out.write)
        table.add(b"", delimited(1, b"".join(metas) + delimited(2, protos.VERSION)))
        for key, head, part, entry in records:
            size, values = _values(entry, _window(entry.tensor, part), place)
            head += header(3, size)
            head = header(2, len(head) + size) + head
            table.add_parts(key, len(head) + size, itertools.chain([head], values))
        table.finish()
    remove_bundle(place)  # which every reader would prefer


@functools.lru_cache(maxsize=1024)
def _plan(type: protos.Type, shape: Shape, limit: int) -> tuple[bytes, list[tuple[slices.Slice, bytes]]]:
    """A tensor's metadata without its name, and its slices, each with its field in a SavedSlice."""
    most = limit // _WIDTHS[type.name] if _WIDTHS[type.name] else math.inf
    cuts = [[(0, slices.WHOLE)] for _ in shape]
    for axis, side in enumerate(shape):
        count = math.prod(shape[axis:])
        if count > most and 0 not in shape:
            step = max(1, int(most) // (count // side))
            cuts[axis] = [(start, min(step, side - start)) for start in range(0, side, step)]
    parts = [(slices.of(extents, shape), slices.encode(extents)) for extents in itertools.product(*cuts)]
    meta = delimited(2, protos.encode_shape(shape)) + integer(3, type.id)
    meta += b"".join([delimited(4, encoded) for _, encoded in parts])
    return meta, [(part, delimited(2, encoded)) for part, encoded in parts]


def _window(tensor: Tensor, part: slices.Slice) -> Tensor:
    if part.shape == tensor.shape:
        return tensor
    return Window(tensor, tuple(slice(start, start + side) for start, side in zip(part.corner, part.shape)))


def _values(entry: Entry, tensor: Tensor, place: Place) -> tuple[int, Iterable[Bytes]]:
    """The size of a slice's TensorProto, and its bytes."""
    type = entry.type
    if type is protos.STRING:
        items = byte_strings(tensor.read(), place, entry.name)
        if sum(map(len, items)) + 6 * len(items) > MAX_LIST:
            raise writable.refuse(place, "tf-v1", entry.name, "has over 2 GiB of strings", "Use tf-v2")
        data = PROTOS.Tensor(strings=items).SerializeToString()
        return len(data), [data]
    if not tensor.nbytes:
        return 0, []
    if tensor.nbytes <= _SMALL and tensor.data is not None:
        progress.advance(tensor.nbytes)
        packed = tensor.data if type.is_raw else varint.encode_array(np.frombuffer(tensor.data, tensor.dtype))
        data = header(type.field, len(packed)) + packed
        return len(data), [data]
    parts: Iterable[Bytes]
    if type.is_raw:
        size, parts = tensor.nbytes, map(_raw, _chunks(tensor))
    elif tensor.nbytes <= CHUNK // 4:
        parts = [_encode(chunk) for chunk in _chunks(tensor)]
        size = sum(map(len, parts))
    else:  # the size comes first, and finding it costs far less than encoding
        size = sum(map(varint.encoded_size, _chunks(tensor)))
        parts = _exactly(size, transfer.ordered(_encode, _chunks(tensor)), entry.name)
    head = header(type.field, size)
    return len(head) + size, itertools.chain([head], parts)


def _chunks(tensor: Tensor) -> Iterator[Array]:
    """Small enough to stay in the CPU's cache, and not copied if they are in memory."""
    if tensor.data is None:
        return tensor.chunks(tensor.chunk_size // 4)
    values, step = np.frombuffer(tensor.data, tensor.dtype), tensor.chunk_size // 4
    return (values[at : at + step] for at in range(0, len(values), step))


def _raw(chunk: Array) -> Bytes:
    progress.advance(chunk.nbytes)
    return raw_bytes(chunk)


def _encode(chunk: Array) -> bytes:
    progress.advance(chunk.nbytes)
    return varint.encode_array(chunk)


def _exactly(size: int, parts: Iterable[bytes], name: str) -> Iterator[bytes]:
    for part in parts:
        size -= len(part)
        yield part
    if size:
        raise ConflictError(f"{name!r} changed while it was being saved. Use save_async, which copies it first.")
