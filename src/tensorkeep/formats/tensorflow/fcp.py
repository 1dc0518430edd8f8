"""The wire format of federated compute: `FCv1`, then a name and a message for each tensor, then zeros."""

from __future__ import annotations

import functools

from ...checkpoint import Checkpoint
from ...errors import damaged
from ...stores import Place
from ...tensor import Shape, Tensor
from ...transfer import Stream
from ...transfer.stored import check_shape
from ..attempt import single_file
from ..containers import protobuf, varint
from ..containers.lookalikes import Lookalikes
from ..containers.protobuf import SMALL, Walker
from ..fitting import byte_strings
from ..source import Source
from . import protos, strings, writable
from .graph import from_content

SINGLE_FILE = True
_MAGIC = b"FCv1"
_END = bytes(4)
_TYPES = ("float32", "float64", "int32", "int64", "uint64", "string")
_CONTENT = 4
# Not TensorFlow's TensorProto, though the dtypes have the same numbers.
_PROTOS = protobuf.Schema("tf", Tensor="1 dtype int32, 2 shape Shape", Shape="1 sizes int64*")


def recognise(source: Source) -> bool:
    return source.head.startswith(_MAGIC)


def read(source: Source) -> Checkpoint:
    if not recognise(source):
        raise damaged(source, f"it does not start with {_MAGIC!r}")
    file, walker = source.file, Walker(source.file)
    tensors: dict[str, Tensor] = {}
    lookalikes = Lookalikes()
    length, at = walker.varint(len(_MAGIC))
    while length:
        name = protobuf.text(walker.read(at, at + length))
        size, start = walker.varint(at + length)
        if start + size > file.size:
            raise file.cut(start + size, f"tensor {name!r}")
        body = walker.read(start, start + size) if size <= SMALL else b""
        if (tensor := lookalikes.find(body, file, start, name)) is None:
            tensor = _read_tensor(walker, start, start + size, name)
            lookalikes.learn(body, start, tensor)
        tensors.setdefault(name, tensor)  # as the format's own parser does with a repeated name
        length, at = walker.varint(start + size)
    if file.size - at >= len(_END) or any(walker.read(at, file.size)):
        raise damaged(source, f"it has {file.size - at:,} bytes after the mark of its end")
    return Checkpoint(tensors)


def _read_tensor(walker: Walker, start: int, stop: int, name: str) -> Tensor:
    where = walker.file.place
    rest, contents = walker.split(start, stop, {_CONTENT})
    message = _PROTOS.parse("Tensor", rest, where)
    type = protos.type_of(message.dtype, where, name)
    shape = check_shape(where, name, type.dtype, message.shape.sizes)
    if contents:
        start, stop = contents[-1].start, contents[-1].stop
    return from_content(walker.file, start, stop - start if contents else 0, type, shape, name)


@functools.lru_cache(maxsize=1024)
def _head(type: int, shape: Shape, size: int) -> bytes:
    """All that lies between a tensor's name and its content."""
    sizes = protobuf.delimited(1, b"".join(map(varint.encode, shape))) if shape else b""
    head = protobuf.integer(1, type) + protobuf.delimited(2, sizes) + (protobuf.header(_CONTENT, size) if size else b"")
    return varint.encode(len(head) + size) + head


def write(checkpoint: Checkpoint, place: Place) -> None:
    records = []
    for entry in writable.entries(checkpoint, place, "fcp-v1", _TYPES):
        name, key, type, tensor, content = entry.name, entry.key, entry.type, entry.tensor, None
        if type is protos.STRING:
            items = byte_strings(tensor.read(), place, name)
            content = b"".join([varint.encode_array(strings.lengths_of(items)), *items])
        size = tensor.nbytes if content is None else len(content)
        head = _head(type.id, tensor.shape, size)
        if len(head) + size > protobuf.MAX_MESSAGE:
            raise writable.refuse(place, "fcp-v1", name, "has over 2 GiB", "Split it")
        records.append((varint.encode(len(key)) + key + head, tensor, content))
    with Stream(single_file(place)) as out:
        out.write(_MAGIC)
        for head, tensor, content in records:
            out.write(head)
            if content is None:
                out.write_tensor(tensor)
            else:
                out.write(content)
        out.write(_END)
