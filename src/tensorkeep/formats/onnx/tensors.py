"""One TensorProto, whose values are raw, in a field for their type, or in another file."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import dtypes, lazy
from ...dtypes import BYTE, STRING, Array, DType
from ...errors import UnsupportedError, damaged
from ...stores import File
from ...tensor import Shape, Tensor
from ...transfer.stored import check_shape
from ..containers import repeated
from ..containers.lookalikes import Lookalikes
from ..containers.protobuf import SMALL, Walker, text
from ..containers.repeated import Span
from .schema import FIELDS, RAW_DATA, TYPES, protos

_BULKY = frozenset({RAW_DATA, *FIELDS.values()})
_EXTERNAL = 1
# The usual start of a tensor: its dims and its type, and then the size of a short name.
_HEAD = re.compile(rb"(?:\x08[\x80-\xff]*+.)*+\x10[\x00-\x7f]\x42(?=[\x00-\x7f])", re.DOTALL)


class Reader:
    def __init__(self, walker: Walker, open_member: Callable[[str], File]) -> None:
        self.walker, self.open_member = walker, functools.cache(open_member)
        self._lookalikes = Lookalikes()

    def initializer(self, start: int, stop: int) -> tuple[str, Tensor]:
        """As `read`, for the tensors of which there may be very many."""
        data = self.walker.read(start, stop) if stop - start <= SMALL else b""
        if not (head := _HEAD.match(data)):
            return self.read(start, stop)
        at = len(context := head[0]) + 1
        end = at + data[at - 1]
        name, body = text(data[at:end]), data[end:]
        if (tensor := self._lookalikes.find(body, self.walker.file, start + end, name, context)) is None:
            name, tensor = self.read(start, stop)
            if getattr(tensor, "file", None) is self.walker.file:
                self._lookalikes.learn(body, start + end, tensor, context)
        return name, tensor

    def read(self, start: int, stop: int, name: str | None = None) -> tuple[str, Tensor]:
        """The tensor, with its own name unless it is given another."""
        file = self.walker.file
        proto, spans = repeated.skim(protos, "TensorProto", self.walker, start, stop, _BULKY)
        name = text(proto.name) if name is None else name
        if proto.data_type not in TYPES or proto.HasField("segment"):
            what = "is one segment of a larger one" if proto.data_type in TYPES else f"has data type {proto.data_type}"
            raise UnsupportedError(
                f"{file.place}: tensor {name!r} {what}, which is not read here. "
                "If the file is not damaged, upgrade tensorkeep."
            )
        spelling, field, bits = TYPES[proto.data_type]
        dtype = dtypes.parse(spelling)
        shape = check_shape(file.place, name, dtype, proto.dims)
        is_external = proto.data_location == _EXTERNAL
        is_raw = (is_external or RAW_DATA in spans) and dtype != STRING
        # What is stored: for narrow types, bytes that hold several elements, though only raw ones for 6 bits.
        packed = bits if is_raw or bits != 6 else 0
        unit, units = (BYTE, (-(-math.prod(shape) * packed // 8),)) if packed else (dtype, shape)
        data = spans.get(RAW_DATA if is_raw else FIELDS[field])
        if is_raw:
            if is_external:
                data = _external(proto, math.prod(units) * unit.itemsize, name, file, self.open_member)
            if data is None:
                raise repeated.miscounted(file, name, shape)
            stored = repeated.raw(data, unit, units, name)
        else:
            stored = repeated.tensor(
                protos, "TensorValues", FIELDS[field], Span(file, start, stop), data, unit, units, name
            )
        return name, _unpacked(stored, dtype, shape, packed) if packed else stored


def _external(proto: Any, nbytes: int, name: str, model: File, open_member: Callable[[str], File]) -> Span:
    entries = {entry.key: entry.value for entry in proto.external_data}
    offset, length = entries.get(b"offset") or b"0", entries.get(b"length") or b"%d" % nbytes
    if b"location" not in entries or not (offset.isdigit() and length.isdigit()):
        raise damaged(model.place, f"tensor {name!r} does not say properly where its external data lies")
    file = open_member(entries[b"location"].decode(errors="surrogateescape"))
    file.require(int(offset), int(length), f"tensor {name!r}")
    return Span(file, int(offset), int(offset) + int(length))


def _unpacked(stored: Tensor, dtype: DType, shape: Shape, bits: int) -> Tensor:
    """Elements of fewer than 8 bits, from a stream of them that starts at each byte's lowest bit."""
    # The smallest group of whole bytes and whole elements.
    width, count = bits // math.gcd(bits, 8), 8 // math.gcd(bits, 8)

    def compute(start: int, wanted: int) -> Array:
        first, last = start // count, -(-(start + wanted) // count)
        groups = np.zeros((last - first, width), BYTE)
        stored.read_flat(first * width, groups.reshape(-1)[: stored.size - first * width])
        values = np.empty((last - first, count), BYTE)
        for index in range(count):
            byte, shift = divmod(index * bits, 8)
            column = groups[:, byte] >> shift
            if shift + bits > 8:
                column |= groups[:, byte + 1] << 8 - shift
            np.bitwise_and(column, (1 << bits) - 1, out=values[:, index])
        return values.reshape(-1)[start % count :][:wanted].view(dtype)

    tensor = lazy.ComputedTensor(dtype, shape, compute)
    tensor.stored_as = (dtypes.name(dtype), stored.nbytes)
    return tensor
