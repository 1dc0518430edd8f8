"""Element types. They are NumPy dtypes throughout, little-endian, extended by ml_dtypes."""

from __future__ import annotations

import ast
import functools
from typing import Any, TypeAlias

import numpy as np

from .errors import UnsupportedError

Array: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]

#: Strings of any length: an object array whose elements are `bytes` or `str`.
STRING: DType = np.dtype(object)
BYTE: DType = np.dtype(np.uint8)

# Types that NumPy may not know, with their widths. Each is a record of one field, so its bits pass untouched.
_OPAQUE = {
    "complex32": 4,
    "float4_e2m1fn_x2": 1,
    "bits16": 2,
    **dict.fromkeys(["bits8", "bits4x2", "bits2x4", "bits1x8"], 1),
    **{f"{sign}int{bits}": 1 for sign in ("", "u") for bits in range(1, 8)},
}


@functools.lru_cache(maxsize=256)
def name(dtype: DType) -> str:
    """The spelling that `parse` reads back: 'bfloat16', 'string', '<U5'."""
    if dtype.kind == "O":
        return "string"
    if dtype.kind == "T":
        return "StringDType"
    if dtype.names is not None:
        if len(dtype.names) == 1 and dtype.names[0] in _OPAQUE and dtype == parse(dtype.names[0]):
            return dtype.names[0]
        return repr(np.lib.format.dtype_to_descr(dtype))
    return dtype.str if dtype.kind in "SU" or dtype.type is np.void else dtype.name


@functools.lru_cache(maxsize=256)
def parse(spelling: str) -> DType:
    if spelling == "string":
        return STRING
    if spelling == "StringDType":
        return np.dtypes.StringDType()
    if spelling in np.sctypeDict and spelling not in ("O", "object", "object_"):
        return np.dtype(spelling)
    import ml_dtypes  # only now, since some of its releases are slow to import

    extended = getattr(ml_dtypes, spelling, None)
    if isinstance(extended, type) and issubclass(extended, np.generic):
        return np.dtype(extended)
    if spelling in _OPAQUE:
        return np.dtype([(spelling, f"u{_OPAQUE[spelling]}")])
    try:
        record = spelling.startswith("[")
        dtype = np.lib.format.descr_to_dtype(ast.literal_eval(spelling)) if record else np.dtype(spelling)
        if not dtype.hasobject and not dtype.shape:
            return dtype
    except (TypeError, ValueError, SyntaxError):
        pass
    raise UnsupportedError(f"{spelling!r} is not a dtype known here. Use a name such as 'float32' or 'bfloat16'.")


def of(value: Any) -> DType:
    """The dtype that a user means by a name, a NumPy or JAX type, or a torch dtype."""
    if isinstance(value, str) or type(value).__module__ == "torch":
        return parse(str(value).removeprefix("torch."))
    try:
        return little_endian(np.dtype(value))
    except TypeError:
        return parse(repr(value))


def little_endian(dtype: DType) -> DType:
    return dtype.newbyteorder("=") if dtype.byteorder == ">" else dtype


@functools.lru_cache(maxsize=256)
def is_storable(dtype: DType) -> bool:
    """Whether the name says everything. It does not for records of objects or a string's missing value."""
    try:
        return parse(name(little_endian(dtype))) == little_endian(dtype)
    except (UnsupportedError, ValueError):
        return False


def is_string(dtype: DType) -> bool:
    """Whether elements vary in length, so that the tensor has no raw bytes."""
    return dtype.kind in "OT"


def is_float(dtype: DType) -> bool:
    return name(dtype).startswith(("float", "bfloat")) and dtype.names is None


def is_integer(dtype: DType) -> bool:
    return name(dtype).startswith(("int", "uint")) and dtype.names is None


def is_number(dtype: DType) -> bool:
    return dtype.kind in "bc" or is_float(dtype) or is_integer(dtype)


@functools.lru_cache(maxsize=256)
def is_lossless(source: DType, target: DType) -> bool:
    """Whether every value of `source` is also a value of `target`."""
    if source == target or (source.kind in "SUT" and target == STRING):
        return True
    if source.names is not None or target.names is not None:
        return False
    if is_integer(source) and target.kind in "fc" and source.itemsize > 2:
        # NumPy calls int64 to float64 safe, though it rounds.
        return bool(np.finfo(target).nmant + 1 >= 8 * source.itemsize)
    if (is_float(source) or is_integer(source)) and (is_float(target) or is_integer(target)):
        if source.itemsize > 2:
            return bool(np.can_cast(source, target))
        # Few enough values to try them all, which settles every pair of the small formats.
        with np.errstate(all="ignore"):
            values = np.arange(256**source.itemsize, dtype=f"u{source.itemsize}").view(source).astype(float)
            return np.array_equal(values, values.astype(target).astype(float), equal_nan=True)
    same_family = source.kind == target.kind or (source.kind in "biuf" and target.kind in "iufc")
    return same_family and source.kind not in "mMV" and bool(np.can_cast(source, target))


def cast(array: Array, dtype: DType) -> Array:
    if array.dtype != dtype and not np.can_cast(array.dtype, dtype, "unsafe"):
        array = array.astype(np.float64)  # ml_dtypes lacks direct casts between some of its types
    return array.astype(dtype, copy=False)
