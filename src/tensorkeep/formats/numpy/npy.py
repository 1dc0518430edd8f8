"""One array, as `numpy.lib.format` specifies it: a magic string, a Python literal, and raw bytes or a pickle."""

from __future__ import annotations

import ast
import functools
import math
import re
import warnings
from typing import Any

import numpy as np

from ... import dtypes
from ...dtypes import DType
from ...errors import UnsupportedError, UsageError, damaged, parsing
from ...lazy import mapped
from ...stores import File
from ...tensor import Origin, Shape
from ...transfer import stored_tensor
from ...transfer.stored import check_shape
from ...tree import Tree
from ..containers import strided
from ..containers.pickle.machine import loads
from ..containers.pickle.tree import Trees
from ..containers.zip import Member
from ..source import Source

MAGIC = b"\x93NUMPY"
#: NumPy's own limit is 10,000, unless it is told to trust the file.
MAX_HEADER = 1 << 18
USUAL_HEADER = 128
_BIG_ENDIAN = Origin(big_endian=True)


@functools.lru_cache(maxsize=1024)
def header(dtype: DType, shape: Shape) -> bytes:
    text = repr({"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape})
    data = text.encode()
    version = 3 if not text.isascii() else 1 if len(data) < 65_000 else 2
    width = 2 if version == 1 else 4
    data += b" " * (-(8 + width + len(data) + 1) % 64) + b"\n"
    return MAGIC + bytes([version, 0]) + len(data).to_bytes(width, "little") + data


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> tuple[DType, Shape, bool]:
    with warnings.catch_warnings(action="ignore"):  # of odd escapes and old spellings of dtypes
        found = ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", text))  # Python 2 wrote (3L, 4L)
        shape, fortran = found["shape"], found["fortran_order"]
        if type(shape) is not tuple or not {int}.issuperset(map(type, shape)) or type(fortran) is not bool:
            raise ValueError("its shape or order is impossible")
        # ml_dtypes' float8_e5m2 calls itself '<f1', which NumPy cannot read back.
        descr: Any = "V1" if found["descr"] == "<f1" else found["descr"]
        dtype = np.lib.format.descr_to_dtype(descr)
    if dtype.shape:
        raise ValueError("its dtype has a shape")
    return dtype, shape, fortran


def read(file: File, head: bytes, name: str, source: Source) -> Tree:
    """The array that is the whole of a file or a zip member, which starts with `head`."""
    if len(head) < 12 or not head.startswith(MAGIC) or head[6] not in (1, 2, 3):
        raise damaged(file.place, f"array {name!r} starts with {head[:8]!r}, as no .npy file does")
    first = 10 if head[6] == 1 else 12
    start = first + int.from_bytes(head[8:first], "little")
    if start > MAX_HEADER:
        raise damaged(
            file.place, f"array {name!r} claims a header of {start:,} bytes, past the limit of {MAX_HEADER:,}"
        )
    text = head[first:start] if start <= len(head) else file.read(first, start - first)
    with parsing(file.place, f"array {name!r}", SyntaxError, MemoryError):
        stored, shape, fortran = _parse(text.decode("utf-8" if head[6] == 3 else "latin1"))
        if stored.hasobject:
            data = file.content()[start:] if isinstance(file, Member) else file.read(start)
            return Trees(file.place, len(data)).node(loads(data))

    dtype = _meant(stored, name, source) if stored.kind == "V" else dtypes.little_endian(stored)
    shape = check_shape(file.place, name, dtype, shape)
    if not dtype.itemsize and math.prod(shape) > MAX_HEADER:
        raise damaged(file.place, f"array {name!r} has a vast shape and no bytes")
    strides = tuple(math.prod(shape[:axis]) for axis in range(len(shape))) if fortran else ()
    fortran = fortran and dtype.itemsize > 0 and not strided.is_contiguous(shape, strides)
    flat = (math.prod(shape),) if fortran else shape
    if isinstance(file, Member):
        tensor = file.tensor(start, dtype, flat, name)
        if not tensor.nbytes:  # nothing else would check its header
            file.verify()
    else:
        tensor = stored_tensor(file, start, dtype, flat, name)
    if stored.byteorder == ">":
        tensor.origin = _BIG_ENDIAN
        tensor = mapped(tensor, dtype, np.ndarray.byteswap)
    return strided.Strided(tensor, shape, strides) if fortran else tensor


def _meant(dtype: DType, name: str, source: Source) -> DType:
    """NumPy writes bfloat16 and its like as bare bytes, so only `dtypes=` can say what they are."""
    if not dtypes.is_storable(dtype):
        raise UnsupportedError(f"{source}: array {name!r} has the dtype {dtype}. Save its fields as separate arrays.")
    hint = source.dtype_for(name) if dtype.names is None else None
    if hint is None:
        return dtype
    if hint.itemsize != dtype.itemsize or dtypes.is_string(hint):
        raise UsageError(
            f"{source}: array {name!r} has elements of {dtype.itemsize} bytes, so it is not {dtypes.name(hint)}. "
            "Name its own dtype in dtypes=."
        )
    return hint
