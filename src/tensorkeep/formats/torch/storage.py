"""Storages, the runs of bytes that torch's tensors are views of, and the names of their types."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ... import dtypes
from ...dtypes import DType
from ...tensor import Shape, Tensor
from ..containers.pickle import Global

#: The dtypes that have a class of storage. Later ones are given beside an untyped storage.
CLASSES = {
    "float64": "Double",
    "float32": "Float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "int64": "Long",
    "int32": "Int",
    "int16": "Short",
    "int8": "Char",
    "uint8": "Byte",
    "bool": "Bool",
    "complex128": "ComplexDouble",
    "complex64": "ComplexFloat",
}
#: The quantized classes, each with the integers that it holds.
QUANTIZED = {"QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32"}
_PACKED = ("QUInt4x2", "QUInt2x4")
DTYPES = frozenset(
    {*CLASSES, "uint16", "uint32", "uint64", "complex32", "float4_e2m1fn_x2"}
    | {f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")}
    | {"bits8", "bits16", "bits4x2", "bits2x4", "bits1x8"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)}
)
_HELD = {
    f"{cls}Storage": name
    for cls, name in [
        *zip(CLASSES.values(), CLASSES),
        *QUANTIZED.items(),
        *((c, "uint8") for c in (*_PACKED, "Untyped")),
    ]
}

#: Gives the raw tensor at a byte offset, of a dtype and shape and with a name for errors.
View = Callable[[int, DType, Shape, str], Tensor]


class Storage:
    """`view` is set by the container. Storages with one `key` are the same bytes; `start` is in bytes."""

    __slots__ = ("device", "dtype", "key", "kind", "nbytes", "start", "view")
    view: View

    def __init__(self, cls: Any, key: Any, device: Any, count: Any) -> None:
        kind = cls.name.rpartition(".")[2].lstrip("_") if type(cls) is Global else None
        if kind not in _HELD or type(key) not in (str, int) or type(device) is not str:
            raise ValueError(f"it has a storage of the unknown kind {kind!r}")
        if type(count) is not int or count < 0:
            raise ValueError("a storage has an impossible size")
        self.kind, self.key, self.device = kind.removesuffix("Storage"), str(key), device
        self.dtype = dtypes.parse(_HELD[kind])
        self.start, self.nbytes = 0, count * self.dtype.itemsize

    def narrow(self, offset: int, count: int) -> None:
        """Before version 0.4, a storage could be a part of another."""
        width = self.dtype.itemsize
        if (
            type(offset) is not int
            or type(count) is not int
            or not 0 <= offset <= offset + count <= self.nbytes // width
        ):
            raise ValueError("a part of a storage lies outside it")
        self.start, self.nbytes = offset * width, count * width
