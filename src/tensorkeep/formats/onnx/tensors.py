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
from ...transfer import StoredTensor
from ...transfer.stored import check_shape
from ..containers import repeated
from ..containers.protobuf import Walker, header
from ..containers.repeated import Span
from .schema import FIELDS, RAW_DATA, TYPES, protos, text

_BULKY = frozenset({RAW_DATA, *FIELDS.values()})
_EXTERNAL = 1


class Reader:
    # The usual start of a tensor: its dims, its type, and the size of a short name.
    _HEAD = re.compile(rb"((?:\x08%b)*\x10[\x00-\x7f])\x42([\x00-\x7f])" % repeated.VARINT)

    def __init__(self, walker: Walker, open_member: Callable[[str], File]) -> None:
        self.walker, self.open_member = walker, functools.cache(open_member)
        self._known: dict[bytes, tuple[StoredTensor, bytes]] = {}

    def read(self, start: int, stop: int, name: str | None = None) -> tuple[str, Tensor]:
        """The tensor, with its own name unless it is given another.

        One that differs from an earlier one only in its name and raw values is not parsed, which costs much more.
        """
        data = self.walker.read(start, stop) if stop - start <= repeated.SMALL else b""
        if not (head := self._HEAD.match(data)):
            return _parse(self.walker, start, stop, self.open_member, name)
        named = head.end() + head[2][0]
        if known := self._known.get(head[1]):
            model, opening = known
            if data[named : len(data) - model.nbytes] == opening and len(data) > model.nbytes:
                name = text(data[head.end() : named]) if name is None else name
                return name, StoredTensor(model.dtype, model.shape, model.nbytes, model.file, stop - model.nbytes, name)
        name, tensor = _parse(self.walker, start, stop, self.open_member, name)
        opening = header(RAW_DATA, tensor.nbytes)
        is_usual = data.startswith(opening, named) and named + len(opening) + tensor.nbytes == len(data)
        if is_usual and type(tensor) is StoredTensor:
            self._known[head[1]] = tensor, opening
        return name, tensor


def _parse(
    walker: Walker, start: int, stop: int, open_member: Callable[[str], File], name: str | None
) -> tuple[str, Tensor]:
    file = walker.file
    proto, spans = repeated.skim(protos, "TensorProto", walker, start, stop, _BULKY)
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
        data = _external(proto, math.prod(units) * unit.itemsize, name, file, open_member) if is_external else data
        if data is None:
            raise repeated.miscounted(file, name, shape)
        stored = repeated.raw(data, unit, units, name)
    elif data is None or dtype == STRING:
        stored = repeated.parsed(protos, "TensorValues", field, Span(file, start, stop), unit, units, name)
    elif field in ("floats", "doubles"):
        stored = repeated.raw(data, unit, units, name)
    else:
        stored = repeated.Varints(data, unit, units, name)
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
