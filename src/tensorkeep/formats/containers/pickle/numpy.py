"""NumPy's arrays, scalars and dtypes, as they are pickled.

They are rebuilt through public constructors, since `__setstate__` trusts offsets and flags from the file.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .... import dtypes
from ....dtypes import Array, DType
from ....tensor import NUMPY, Origin, from_array
from ....transfer.stored import check_shape
from ....tree import Tagged, Tree
from . import Global, Object, fields
from .values import as_bytes


def _dtype(trees: Any, raw: Any) -> DType:
    """Raises for anything but a pickled dtype. Unlike a plain value, the result may hold objects."""
    if type(raw) is Object and raw.name.endswith("._convert_to_stringdtype_kwargs"):
        return np.dtypes.StringDType()
    if type(raw) is not Object or raw.name != "numpy.dtype":
        raise ValueError("an array has no dtype")
    trees.spend(1)
    code, (_, order, subarray, names, members, itemsize, *more) = raw.args[0], raw.state
    if type(code) is Global:  # ml_dtypes
        return dtypes.parse(code.name.rpartition(".")[2])
    if type(code) is not str or not code.isalnum():
        raise ValueError("a dtype has an impossible code")
    if subarray is not None:
        return np.dtype((_dtype(trees, subarray[0]), tuple(map(int, subarray[1]))))
    if names is not None:
        found = fields(members)
        formats = [_dtype(trees, found[name][0]) for name in names if type(name) is str]
        offsets = [int(found[name][1]) for name in names]
        return np.dtype({"names": list(names), "formats": formats, "offsets": offsets, "itemsize": int(itemsize)})
    if code[0] in "Mm":
        unit, count = trees.node(more[2][1])[:2]
        code = f"{code}[{int(count)}{as_bytes(unit).decode()}]"
    return np.dtype(code).newbyteorder(">" if order == ">" else "=")


def _plain_dtype(trees: Any, raw: Object) -> Tree:
    dtype = _dtype(trees, raw)
    return dtype if dtypes.is_storable(dtypes.little_endian(dtype)) else str(dtype)


def _leaf(array: Array) -> Tree:
    if not dtypes.is_storable(dtypes.little_endian(array.dtype)):
        raise ValueError(f"an array has the dtype {array.dtype}, which cannot be named")
    return from_array(array, Origin(big_endian=True) if array.dtype.byteorder == ">" else NUMPY)


def _array(trees: Any, shape: Any, dtype: DType, fortran: Any, raw: Any) -> Tree:
    shape, data = check_shape(trees.where, "a pickled array", dtype, shape), trees.node(raw)
    if not (dtype.hasobject or dtypes.is_string(dtype)):
        data = as_bytes(data)
        flat = np.frombuffer(data, dtype) if dtype.itemsize else np.empty(0, dtype)
        return _leaf(flat.reshape(shape, order="F" if fortran else "C"))
    if type(data) is not list or len(data) != math.prod(shape):
        raise ValueError("an object array does not fit its shape")
    if {str, bytes}.issuperset(map(type, data)):
        return from_array(np.array(data, dtype if dtype.kind == "T" else object).reshape(shape))
    # Other objects make nested lists, and a 0-d array, as `np.save` makes of a dict, is the object itself.
    for length in reversed(shape[1:]):
        trees.spend(len(data) // length)
        data = [data[at : at + length] for at in range(0, len(data), length)]
    return data if shape else data[0]


def _reconstruct(trees: Any, raw: Object) -> Tree:
    if type(raw.state) is not tuple or len(raw.state) < 5:
        return trees.unknown(raw)
    _, shape, dtype, fortran, data = raw.state[:5]
    return _array(trees, shape, _dtype(trees, dtype), fortran, data)


def _masked(trees: Any, raw: Object) -> Tree:
    _, shape, dtype, fortran, _, mask, fill = raw.state
    mask = _array(trees, shape, np.ma.make_mask_descr(_dtype(trees, dtype)), fortran, mask)
    return Tagged("numpy.masked", {"data": _reconstruct(trees, raw), "mask": mask, "fill_value": trees.node(fill)})


def _from_buffer(trees: Any, raw: Object) -> Tree:
    data, dtype, shape, order, *axes = raw.args
    if order == "K" and axes:  # contiguous once its axes are permuted
        stored = _array(trees, shape, _dtype(trees, dtype), False, data)
        return _leaf(stored.read().transpose(trees.node(axes[0])))
    return _array(trees, shape, _dtype(trees, dtype), order == "F", data)


def _scalar(trees: Any, raw: Object) -> Tree:
    dtype, data = _dtype(trees, raw.args[0]), trees.node(raw.args[1])
    if dtype.hasobject:
        return data
    return np.frombuffer(as_bytes(data), dtype).reshape(())[()] if dtype.itemsize else dtype.type()


MAKERS: dict[str, Callable[[Any, Object], Tree]] = {
    "numpy.dtype": _plain_dtype,
    "numpy.ma.core._mareconstruct": _masked,
    **{
        f"numpy.{core}.{name}": maker
        for core in ("core", "_core")
        for name, maker in [
            ("multiarray._reconstruct", _reconstruct),
            ("multiarray.scalar", _scalar),
            ("numeric._frombuffer", _from_buffer),
        ]
    },
}
