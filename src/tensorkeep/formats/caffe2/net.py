"""`init_net.pb`: a net whose operators each fill a blob from their arguments."""

from __future__ import annotations

import math
import re
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from ... import lazy
from ...checkpoint import Checkpoint
from ...dtypes import BYTE, STRING, Array, DType
from ...errors import CheckpointWarning, UnknownFormatError, UnsupportedError, damaged, some
from ...stores import File
from ...tensor import NUMPY, Shape, Tensor
from ...transfer.stored import check_shape
from ..containers import repeated, varint
from ..containers.protobuf import BYTES, FIXED32, VARINT, Field, Walker, text
from ..containers.repeated import Span
from . import schema
from .schema import protos

#: The most elements that a net's `ConstantFill` operators, which take no room in the file, may make in all.
MAX_CONSTANT = 1 << 28

_OPERATOR, _NET_DEVICE, _ARGUMENT = 2, 5, 5
_NAME, _BYTES, _FLOATS, _INTS, _STRINGS = 1, 4, 5, 6, 7
_FILLS = {
    "GivenTensorFill": 1,
    "GivenTensorIntFill": 2,
    "GivenTensorStringFill": 4,
    "GivenTensorBoolFill": 5,
    "GivenTensorByteStringToUInt8Fill": 6,
    "GivenTensorInt16Fill": 9,
    "GivenTensorInt64Fill": 10,
    "GivenTensorDoubleFill": 13,
    "Int8GivenIntTensorFill": 2,
    "Int8GivenTensorFill": 6,
    "ConstantFill": 1,
}
_TYPE_NAMES = {b"float": 1, b"int32": 2, b"string": 4, b"bool": 5, b"uint8": 6, b"int8": 7, b"uint16": 8}
_TYPE_NAMES |= {b"int16": 9, b"int64": 10, b"float16": 12, b"double": 13}
_TAGGED_FLOAT = np.dtype([("tag", "u1"), ("value", "<f4")])


def is_init_net(head: bytes) -> bool:
    """Whether the first operator is a fill."""
    with suppress(IndexError, ValueError):
        at = 0
        if head[0] == 0x0A:  # the net's name
            at = sum(varint.decode(head, 1))
        if head[at] == 0x12:
            at = varint.decode(head, at + 1)[1]
            while head[at] in (0x0A, 0x12, 0x1A):  # inputs, outputs and a name
                at = sum(varint.decode(head, at + 1))
            return head[at] == 0x22 and re.fullmatch(rb"\w+Fill", head[at + 2 : at + 2 + head[at + 1]]) is not None
    return False


class _Operator:
    def __init__(self, walker: Walker, field: Field) -> None:
        self.walker, self.file = walker, walker.file
        rest, arguments = walker.split(field.start, field.stop, {_ARGUMENT})
        self.proto = protos.parse("OperatorDef", rest, self.file.place)
        self.type = text(self.proto.type)
        self.outputs = [text(output) for output in self.proto.output]
        self.arguments = dict(map(self._named, arguments))

    def _named(self, argument: Field) -> tuple[bytes, Span]:
        """An argument's name, and the range of its other fields."""
        first = next(self.walker.fields(argument.start, argument.stop), None)
        if first is not None and first.number == _NAME:
            return self.walker.read(first.start, first.stop), Span(self.file, first.stop, argument.stop)
        span = Span(self.file, argument.start, argument.stop)
        return protos.parse("Argument", span.read(), self.file.place).name, span

    def argument(self, name: bytes) -> Any:
        span = self.arguments.get(name)
        return protos.parse("Argument", self.walker.read(span.start, span.stop) if span else b"", self.file.place)

    def dtype(self) -> DType | None:
        code = _FILLS[self.type]
        if self.type in ("GivenTensorFill", "ConstantFill") and b"dtype" in self.arguments:
            given = self.argument(b"dtype")
            code = _TYPE_NAMES.get(given.s.lower(), given.i)
        elif self.type == "ConstantFill" and self.argument(b"value").HasField("i"):
            code = 10
        return schema.TYPES[code].dtype if code in schema.TYPES else None

    def tensor(self) -> Tensor | None:
        """None unless the operator's arguments say what it makes."""
        if self.type not in _FILLS or self.proto.input or len(self.outputs) != 1 or (dtype := self.dtype()) is None:
            return None
        name = self.outputs[0]
        shape = check_shape(self.file.place, name, STRING, self.argument(b"shape").ints)
        if self.type != "ConstantFill":
            return self._given(dtype, shape, name)
        given = self.argument(b"value")
        value = np.array([given.s], STRING) if dtype == STRING else np.array([given.i or given.f]).astype(dtype)
        return lazy.ComputedTensor(dtype, shape, lambda start, count: value)

    def _given(self, dtype: DType, shape: Shape, name: str) -> Tensor:
        span = self.arguments.get(b"values") or Span(self.file, 0, 0)
        first = next(self.walker.fields(span.start, span.stop), None)
        layout = first and (first.number, first.wire)
        if dtype == BYTE:
            if first and first.number in (_BYTES, _STRINGS) and first.wire == BYTES:
                span = Span(self.file, first.start, first.stop)
            return repeated.raw(span, dtype, shape, name)
        if dtype.kind == "f" and layout == (_FLOATS, FIXED32) and span.size == 5 * math.prod(shape):
            return lazy.mapped(repeated.raw(span, _TAGGED_FLOAT, shape, name), dtype, self._floats)
        if dtype.kind in "ib" and layout == (_INTS, VARINT):
            return repeated.Varints(span, dtype, shape, name, tag=_INTS << 3 | VARINT)
        field = _STRINGS if dtype == STRING else _FLOATS if dtype.kind == "f" else _INTS
        return repeated.tensor(protos, "Argument", field, span, None, dtype, shape, name)

    def _floats(self, run: Array) -> Array:
        if (run["tag"] != _FLOATS << 3 | FIXED32).any():
            raise damaged(self.file.place, f"the values of tensor {self.outputs[0]!r} are malformed")
        return run["value"]


def read(file: File) -> Checkpoint:
    walker = Walker(file)
    fields = list(walker.fields(0, file.size))
    default = NUMPY
    for field in fields:
        if (field.number, field.wire) == (_NET_DEVICE, BYTES):
            default = schema.origin(protos.parse("DeviceOption", walker.read(field.start, field.stop), file.place))
    tensors: dict[str, Tensor] = {}
    notes: dict[str, dict[str, Any]] = {}
    constant = 0
    for operator in (_Operator(walker, f) for f in fields if (f.number, f.wire) == (_OPERATOR, BYTES)):
        for name in operator.outputs:  # the last operator to write a blob decides
            tensors.pop(name, None)
            notes.pop(name, None)
        if (tensor := operator.tensor()) is None:
            notes |= {name: {"computed_by": operator.type} for name in operator.outputs}
            continue
        name = operator.outputs[0]
        tensors[name] = tensor
        tensor.origin = schema.origin(operator.proto.device) if operator.proto.HasField("device") else default
        constant += tensor.size if operator.type == "ConstantFill" else 0
        if operator.type.startswith("Int8"):
            scale = operator.argument(b"Y_scale").f if b"Y_scale" in operator.arguments else 1.0
            notes[name] = {"type": schema.INT8, "scale": scale, "zero_point": operator.argument(b"Y_zero_point").i}
            vars(tensor)[schema.NOTE] = notes[name]
    _check(file, tensors, [name for name in notes if name not in tensors], constant)
    return Checkpoint(tensors, {schema.NOTE + name: note for name, note in notes.items()})


def _check(file: File, tensors: dict[str, Tensor], computed: list[str], constant: int) -> None:
    if not tensors:
        raise UnknownFormatError(
            f"{file.place} is not a Caffe2 net that holds weights. If it is a predict_net.pb, open its init_net.pb."
        )
    if constant > MAX_CONSTANT:
        raise UnsupportedError(
            f"{file.place} fills {constant:,} elements with constants, past the limit of {MAX_CONSTANT:,}. "
            "Check that the file is not damaged."
        )
    if computed:
        message = f"{file.place} stores no values for {some(computed)}, which get theirs only when the net is run."
        warnings.warn(message, CheckpointWarning, stacklevel=2)
