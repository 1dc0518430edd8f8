"""A GraphDef, whose tensors are the values of its `Const` nodes. Nothing in the graph is run."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import transfer
from ...checkpoint import Checkpoint
from ...dtypes import Array
from ...errors import UnsupportedError, damaged, parsing
from ...lazy import ComputedTensor, DecodedTensor
from ...stores import File
from ...tensor import Shape, Tensor
from ..containers import varint
from ..containers.lookalikes import Lookalikes
from ..containers.protobuf import BYTES, SMALL, Field, Walker, text
from ..containers.repeated import Span, locate
from ..source import Source
from . import protos, strings
from .protos import PROTOS

#: A few listed values may stand for a tensor of any shape. This is the most bytes that a graph may fill so.
MAX_FILL = 4 << 30
# Nodes up to this size are parsed whole.
_SMALL = 1 << 12
_NODE = re.compile(rb"\n[\x80-\xff]{0,4}[\1-\x7f]\n")
_OP = re.compile(rb"\x12[\1-\x7f]\w")


def recognise(source: Source) -> bool:
    """A graph has no magic number, but starts with a node: its name, and then the name of its operation."""
    match = _NODE.match(source.head)
    try:
        size, start = varint.decode(source.head, match.end() if match else len(source.head))
    except (IndexError, ValueError):
        return False
    named = re.fullmatch(rb"[\x21-\x7e]+", source.head[start : start + size])
    return bool(named and _OP.match(source.head, start + size))


def read(source: Source) -> Checkpoint:
    file, walker, lookalikes = source.file, Walker(source.file), Lookalikes()
    tensors, quantized, opaque, filled = {}, {}, [], 0
    for node in walker.fields(0, file.size):
        if node.number != 1 or node.wire != BYTES:
            continue
        data = walker.read(node.start, node.stop) if 2 < node.value <= SMALL else b"\0\0"
        named = 2 + data[1]
        name, body = text(data[2:named]), data[named:] if data[0] == 0x0A and data[1] < 128 else b""
        if name not in tensors and (tensor := lookalikes.find(body, file, node.start + named, name)) is not None:
            tensors[name] = tensor
            continue
        if not (found := _constant(walker, node)):
            continue
        name, value, content, parsed = found
        if name in tensors:
            raise damaged(source, f"it has two nodes named {name!r}")
        if value.dtype in protos.OPAQUE_IDS:
            opaque.append(name)
            continue
        type = protos.type_of(value.dtype, source, name)
        shape = protos.parse_shape(value.shape, type.dtype, source, name)
        if content is not None:
            tensors[name] = from_content(file, content.start, content.size, type, shape, name)
        else:
            if (count := math.prod(shape)) > node.value:
                filled += count * type.dtype.itemsize
            if filled > MAX_FILL:
                raise UnsupportedError(
                    f"{source}: with {name!r}, of shape {list(shape)}, its constants fill {filled:,} bytes from a few "
                    f"values, past the limit of {MAX_FILL:,} for that. Check that the file is not damaged."
                )
            tensors[name] = _from_message(parsed, node.value, type, shape, source, name)
        if type.name[0] == "q":
            quantized[name] = type.name
        else:
            lookalikes.learn(body, node.start + named, tensors[name])
    return Checkpoint(tensors, protos.metadata(source, quantized, opaque))


def _constant(walker: Walker, node: Field) -> tuple[str, Any, Span | None, Callable[[], Any]] | None:
    """A constant's name, a TensorProto with its dtype and shape, where its raw bytes lie, and a way to all of it."""
    file = walker.file
    if node.value <= _SMALL:
        parsed = PROTOS.parse("Node", walker.read(node.start, node.stop), file.place)
        if parsed.op != b"Const":
            return None
        # A constant without a value gives an empty message, whose dtype is refused.
        value = next((attr.value.tensor for attr in parsed.attr if attr.key == b"value"), None) or PROTOS.Tensor()
        content = locate(value.content, Span(file, node.start, node.stop), walker) if value.content else None
        return text(parsed.name), value, content, lambda: value
    rest, attrs = walker.split(node.start, node.stop, {5})
    parsed = PROTOS.parse("Node", rest, file.place)
    if parsed.op != b"Const":
        return None
    name = text(parsed.name)
    for attr in attrs:
        rest, values = walker.split(attr.start, attr.stop, {2})
        if values and PROTOS.parse("Attr", rest, file.place).key == b"value":
            for tensor in walker.split(values[-1].start, values[-1].stop, {8})[1]:
                return name, *_outline(walker, tensor), functools.partial(_parse_tensor, file, tensor)
    raise damaged(file.place, f"the constant {name!r} has no value")


def _outline(walker: Walker, tensor: Field) -> tuple[Any, Span | None]:
    outline = PROTOS.Tensor()
    content = None
    for field in walker.fields(tensor.start, tensor.stop):
        if field.number == 1:
            outline.dtype = min(field.value, 1 << 30)
        elif field.number == 2:
            outline.shape = walker.read(field.start, field.stop)
        elif field.number == 4 and field.wire == BYTES and field.value:
            content = Span(walker.file, field.start, field.stop)
        elif field.number > 4 and outline.dtype and outline.shape:
            break  # a list, which may have a field for each value
    return outline, content


def _parse_tensor(file: File, tensor: Field) -> Any:
    return PROTOS.parse("Tensor", file.read(tensor.start, tensor.value), file.place)


def from_content(file: File, start: int, size: int, type: protos.Type, shape: Shape, name: str) -> Tensor:
    """A tensor whose content, raw bytes or lengths and then strings, lies in that range."""
    if type is protos.STRING:
        return strings.lazy(shape, size, lambda count: strings.unpack(file.read(start, size), count), file.place, name)
    tensor = transfer.stored_tensor(file, start, type.dtype, shape, name)
    if tensor.nbytes != size:
        raise damaged(file.place, f"tensor {name!r} has {size:,} bytes, but its shape needs {tensor.nbytes:,}")
    return tensor


def _from_message(
    parsed: Callable[[], Any], size: int, type: protos.Type, shape: Shape, where: object, name: str
) -> Tensor:
    count, dtype = math.prod(shape), type.dtype

    def listed() -> Array:
        message = parsed()
        with parsing(where, f"tensor {name!r}"):
            if content := message.content:
                values = strings.unpack(content, count) if type is protos.STRING else np.frombuffer(content, dtype)
                return values.reshape(count)
            values = protos.listed_values(message, type)
            if len(values) > count:
                raise ValueError(f"it has {len(values):,} values, not {count:,}")
        return values if len(values) else np.array([b"" if type is protos.STRING else 0]).astype(dtype)

    def padded(start: int, length: int) -> Array:
        """A short list goes on with its last value."""
        values = listed()
        known = values[start : start + length]
        return known if len(known) == length else np.concatenate([known, values[-1:].repeat(length - len(known))])

    if size <= _SMALL:
        return ComputedTensor(dtype, shape, padded)
    return DecodedTensor(dtype, shape, lambda: padded(0, count))
