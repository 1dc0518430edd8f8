"""From a checkpoint to the records that Caffe2's Save operator would make of it."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import TypeAlias

import msgspec
import numpy as np

from ... import dtypes, transfer
from ...checkpoint import Checkpoint
from ...dtypes import STRING, Array, DType
from ...errors import UnsupportedError, UsageError
from ...tensor import CHUNK, Shape, Tensor, raw_bytes
from ...transfer import progress
from ...transfer.workers import batches
from ...tree.naming import matcher
from ..containers import varint
from ..containers.crc32c import Bytes
from ..containers.protobuf import MAX_MESSAGE, delimited, header, integer
from ..fitting import byte_strings, is_text, tensors_of, warn_of_losses
from . import schema
from .schema import protos

DEFAULT_CHUNK = 1_000_000

#: A key, the size of the value, and the value's parts.
Record: TypeAlias = tuple[bytes, int, Iterable[Bytes]]

_FLOAT32, _BFLOAT16 = dtypes.parse("float32"), dtypes.parse("bfloat16")
_IN_FIELDS, _IN_BFLOAT16 = integer(15, 0), integer(15, schema.BFLOAT16_FORMAT)
_HELD = [dtypes.name(dtype) for dtype in schema.CODES if dtype != STRING]


class _Note(msgspec.Struct, frozen=True):
    """A blob's type, and whatever it has besides its values."""

    type: str
    scale: float | None = None
    zero_point: int = 0
    #: For a blob that has a tensor too, in Latin-1.
    content: str | None = None

    def fits(self, tensor: Tensor) -> bool:
        """Whether the values are still such as this type of blob holds. After a cast they may not be."""
        if self.scale is not None:
            return tensor.dtype in (np.uint8, np.int32)
        if self.content is not None:
            return self.type != schema.COUNTER or (tensor.dtype == np.int64 and tensor.size == 1)
        return is_text(tensor.dtype) and not tensor.shape


_TENSOR, _TEXT = _Note(schema.TENSOR, content=""), _Note(schema.TEXT)


class Chunk(msgspec.Struct, gc=False):
    """What becomes one record."""

    key: bytes
    name: str
    tensor: Tensor
    begin: int
    end: int
    note: _Note
    bfloat16: bool = False


class Plan:
    """Making one refuses whatever Caffe2 cannot hold."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        where: object,
        chunk_size: int | Mapping[str, int],
        bfloat16: bool | str | Iterable[str],
    ) -> None:
        self.where = where
        self._chunk_size = _chunk_sizes(chunk_size)
        self._bfloat16 = (lambda _: bfloat16) if isinstance(bfloat16, int) else matcher(bfloat16)
        self.chunks: list[Chunk] = []
        leaves, metadata = checkpoint.leaves, checkpoint.metadata
        for name, tensor in tensors_of(checkpoint, where, "Caffe2", _HELD, lambda _, dtype: dtype == _BFLOAT16).items():
            note = _TEXT if leaves[name] is not tensor and isinstance(leaves[name], str | bytes) else None
            if noted := getattr(tensor, schema.NOTE, None) or (metadata and metadata.get(schema.NOTE + name)):
                with suppress(msgspec.ValidationError):  # then it is the user's own entry
                    note = msgspec.convert(noted, _Note)
            self._add(name, tensor, note)
        if not self.chunks:
            raise UnsupportedError(f"{where}: there is nothing to save, and an empty database looks like a failed one.")
        notes = [key for key in checkpoint.metadata if str(key).startswith(schema.NOTE)]
        warn_of_losses(checkpoint, where, "Caffe2", notes)

    def _add(self, name: str, tensor: Tensor, note: _Note | None) -> None:
        key, size = name.encode(), math.prod(tensor.shape)
        if not key or key.find(schema.SEPARATOR) >= 0:
            raise UnsupportedError(
                f"{self.where}: Caffe2 cannot read back the name {name!r}. Change it with rename= (--rename)."
            )
        halved = bool(self._bfloat16(name)) and tensor.dtype in (_FLOAT32, _BFLOAT16)
        if not halved and tensor.dtype == _BFLOAT16:
            raise UnsupportedError(
                f"{self.where}: {name!r} is bfloat16, which Caffe2 can store but loads as float32. If that will do, "
                "name it in bfloat16=. Otherwise cast it (--dtype) or leave it out with exclude= (--exclude)."
            )
        if note and note.fits(tensor):
            self.chunks.append(Chunk(key, name, tensor, 0, size, note))
            return
        step = self._chunk_size(name) or size or 1
        if (
            tensor.nbytes > MAX_MESSAGE
            and _is_raw(tensor.dtype)
            and min(step, size) * (2 if halved else tensor.dtype.itemsize) > MAX_MESSAGE
        ):
            raise self._too_large(name)
        key, begin = key + schema.SEPARATOR, 0
        while size - begin > step:
            self.chunks.append(
                Chunk(b"%b%d" % (key, begin // step), name, tensor, begin, begin + step, _TENSOR, halved)
            )
            begin += step
        self.chunks.append(Chunk(b"%b%d" % (key, begin // step), name, tensor, begin, size, _TENSOR, halved))

    def _too_large(self, name: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.where}: a chunk of {name!r} is past protobuf's limit of 2 GiB. Pass a smaller chunk_size=."
        )

    def sort(self) -> None:
        self.chunks.sort(key=lambda chunk: chunk.key)

    def records(self) -> Iterator[Record]:
        groups = batches(self.chunks, lambda c: (c.end - c.begin) * c.tensor.dtype.itemsize + 256, CHUNK)
        for group in transfer.ordered(lambda group: [self._record(chunk) for chunk in group], groups):
            yield from group

    def _record(self, chunk: Chunk) -> Record:
        key, name, tensor, begin, end, note, halved = msgspec.structs.astuple(chunk)
        inner = name.encode()
        inner = varint.encode(len(inner)) + inner
        before, after = b"\x0a" + inner + _type_field(note.type), b""
        if note.scale is not None:
            size, parts = _whole(delimited(5, _quantized(_values(tensor, begin, end), chunk)))
        elif note.content is None:
            size, parts = _whole(delimited(4, byte_strings(_values(tensor, 0, 1), self.where, name)[0]))
        else:
            size, parts = _payload(chunk, self.where)
            shape = (1,) if note.type == schema.COUNTER else tensor.shape
            head, opening, tail = _frame(tensor.dtype, shape, begin, end, size, tensor.origin.device, halved)
            tail = b"\x3a" + inner + tail
            # Fields go in the order of their numbers, as protobuf would write them.
            if halved and size:
                head, after = head + tail + opening, _IN_BFLOAT16
            else:
                head, after = head + opening, tail + _IN_FIELDS
            before += header(3, len(head) + size + len(after)) + head
            if note.content:
                after += delimited(4, note.content.encode("latin-1"))
        size += len(before) + len(after)
        if size > MAX_MESSAGE:
            raise self._too_large(name)
        progress.advance((end - begin) * tensor.dtype.itemsize)
        if size < 1 << 16:
            return key, size, (b"".join([before, *parts, after]),)
        return key, size, chain([before], parts, [after])


def _chunk_sizes(option: int | Mapping[str, int]) -> Callable[[str], int]:
    rules = option if isinstance(option, Mapping) else {"*": option}
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in rules.values()):
        raise UsageError(f"chunk_size={option!r}: give a count of elements, 0 for no chunks, or globs mapped to those.")
    tests = [(matcher(glob), int(size)) for glob, size in rules.items()]
    if not isinstance(option, Mapping):
        return lambda _: tests[0][1]
    return lambda name: next((size for test, size in tests if test(name)), DEFAULT_CHUNK)


def _is_raw(dtype: DType) -> bool:
    return dtype.kind == "f" or (dtype.itemsize <= 2 and not is_text(dtype))


def _whole(data: bytes) -> tuple[int, Iterable[Bytes]]:
    return len(data), (data,)


def _values(tensor: Tensor, begin: int, end: int) -> Array:
    if tensor.data is not None and tensor.nbytes:
        return np.frombuffer(tensor.data, tensor.dtype, end - begin, begin * tensor.dtype.itemsize)
    values = np.empty(end - begin, tensor.dtype)
    if end > begin:
        tensor.read_flat(begin, values)
    return values


def _payload(chunk: Chunk, where: object) -> tuple[int, Iterable[Bytes]]:
    """The size and parts of a chunk's values. Those of fixed width are read only as they are written."""
    tensor, begin, end, halved = chunk.tensor, chunk.begin, chunk.end, chunk.bfloat16
    if not _is_raw(tensor.dtype):
        values = _values(tensor, begin, end)
        if values.dtype.kind == "i":
            return _whole(varint.encode_array(values))
        return _whole(protos.TensorValues(strings=byte_strings(values, where, chunk.name)).SerializeToString())
    width = tensor.dtype.itemsize
    narrow = halved and tensor.dtype == _FLOAT32
    if tensor.data is not None and not narrow:
        return (end - begin) * width, (tensor.data[begin * width : end * width],)
    step = tensor.chunk_size
    runs = (_values(tensor, at, min(at + step, end)) for at in range(begin, end, step))
    parts = (raw_bytes(_narrow(run) if narrow else run) for run in runs)
    return (end - begin) * (2 if halved else width), list(parts) if end - begin <= step else parts


def _narrow(values: Array) -> Array:
    """Rounds ties away from zero as Caffe2 does. Unlike there, a NaN cannot become zero or infinity."""
    bits = values.view(np.uint32)
    rounded = bits + 0x8000
    rounded >>= 16
    if (nans := np.isnan(values)).any():
        rounded[nans] = bits[nans] >> 16 | 0x40
    return rounded.astype(np.uint16)


@functools.lru_cache(maxsize=16)
def _type_field(kind: str) -> bytes:
    return delimited(2, kind.encode())


@functools.lru_cache(maxsize=4096)
def _frame(
    dtype: DType, shape: Shape, begin: int, end: int, size: int, device: str, halved: bool
) -> tuple[bytes, bytes, bytes]:
    """A TensorProto's shape and type, what precedes its `size` bytes of values, and its device and segment."""
    code = schema.CODES[_FLOAT32 if halved else STRING if is_text(dtype) else dtype]
    stored = schema.TYPES[code]
    head = b"".join(integer(1, length) for length in shape) + integer(2, code)
    opening = b""
    if size and stored.dtype != STRING:
        # A varint for each narrow element, Caffe2's default, is larger and many times slower than `byte_data`.
        number = schema.RAW_DATA if halved else schema.BYTE_DATA if dtype.itemsize <= 2 else stored.number
        opening = header(number, size)
    cuda = re.fullmatch(r"cuda(?::(\d+))?", device)
    tail = delimited(8, integer(1, schema.CUDA) + integer(2, int(cuda[1] or 0)) if cuda else integer(1, 0))
    return head, opening, tail + delimited(11, integer(1, begin) + integer(2, end))


def _quantized(values: Array, chunk: Chunk) -> bytes:
    proto = protos.QTensorProto(
        dims=chunk.tensor.shape,
        precision=8 * values.itemsize,
        scale=chunk.note.scale,
        bias=chunk.note.zero_point,
        is_signed=values.dtype.kind == "i",
        data=[varint.encode_array(values)],
        name=chunk.name.encode(),
        data_type=schema.CODES[values.dtype],
    )
    return bytes(proto.SerializeToString())
