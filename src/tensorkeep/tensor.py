"""A tensor whose values are fetched only when asked for, and the two kinds that live in memory."""

from __future__ import annotations

import ctypes
import itertools
import math
import mmap
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeAlias

import msgspec
import numpy as np

from . import dtypes
from .dtypes import Array, DType

Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[slice, ...]

#: How many bytes are handled at a time when a tensor is streamed.
CHUNK = 4 << 20
#: From this many bytes on, moving them costs more than the calls around it.
LARGE = 1 << 16
#: The dtypes that Python's buffer protocol can spell, which is the quickest way to an array's bytes.
COMMON = frozenset(map(np.dtype, "?bBhHiIlLqQefdFD"))


class Origin(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """What kind of array a tensor was saved from, so that it can come back as one."""

    framework: str = "numpy"
    device: str = "cpu"
    parameter: bool = False
    requires_grad: bool = False
    big_endian: bool = False
    #: JAX's mark of a value that came from a Python number, and yields to other dtypes.
    weak: bool = False
    #: A hint that the values will be the same in the next checkpoint.
    frozen: bool = False


NUMPY = Origin()


class Tensor:
    """A dtype, a shape and a way to get the values: `tensor.read()` or `tensor[2:4, :8]`.

    A subclass defines `read_flat` or `read_box`, whichever suits it; each is built on the other.
    Both may be called from several threads at once.
    """

    origin = NUMPY
    #: The C-order bytes, if they lie in one stretch of this process's memory.
    data: memoryview | None = None
    #: Whether reading verifies a stored checksum.
    checked = False
    #: Whether reading it in one go is much cheaper than in chunks.
    prefers_whole = False
    #: For a tensor that is decoded on reading: its stored type and size in bytes, such as ("Q4_0", 4608).
    stored_as: tuple[str, int] | None = None

    def __init__(self, dtype: DType, shape: Shape) -> None:
        self.dtype = dtype
        self.shape = shape
        self.nbytes = math.prod(shape) * dtype.itemsize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read_flat(self, start: int, out: Array) -> None:
        """Fill the contiguous 1-D array `out` with the elements from `start` on, in C order."""
        for box, part in flat_boxes(self.shape, start, out):
            self.read_box(box, part)

    def read_box(self, box: Box, out: Array) -> None:
        """Fill `out`, which may be strided, with `self[box]`. Every slice has a start, a stop and no step."""
        if not self.shape:
            self.read_flat(0, out.reshape(1))
            return
        if not out.size:
            return
        # Go down to the axis whose slabs are small enough to read whole and crop.
        slabs = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        most = self.chunk_size
        axis = next(axis for axis, slab in enumerate(slabs) if slab <= most)
        rows, first, last = most // slabs[axis], box[axis].start, box[axis].stop
        for outer in itertools.product(*(range(side.start, side.stop) for side in box[:axis])):
            base = sum(index * slab for index, slab in zip(outer, slabs))
            target = out[tuple(index - side.start for index, side in zip(outer, box))]
            if target.shape[1:] == self.shape[axis + 1 :] and target.flags.c_contiguous:
                self.read_flat(base + first * slabs[axis], target.reshape(-1))
                continue
            for row in range(first, last, rows):
                block = np.empty((min(rows, last - row), *self.shape[axis + 1 :]), self.dtype)
                self.read_flat(base + row * slabs[axis], block.reshape(-1))
                target[row - first : row - first + rows] = block[(slice(None), *box[axis + 1 :])]

    def write_flat(self, start: int, values: Array) -> None:
        """The inverse of `read_flat`, for the tensors that stand for a framework's arrays."""
        raise NotImplementedError

    def pin(self, buffer: Array) -> None:
        """Get ready to exchange values with a long-lived buffer. Only tensors on a device need to."""

    def block_sums(self) -> bytes | None:
        """The stored XXH3-128 of each block, if there are any. Equal sums mean equal bytes."""
        return None

    @property
    def chunk_size(self) -> int:
        """How many elements make up a chunk."""
        return max(1, CHUNK // max(1, self.dtype.itemsize))

    def read(self) -> Array:
        """The whole tensor, as a new, writable NumPy array."""
        out = empty(self.shape, self.dtype)
        if out.size:
            self.read_flat(0, out.reshape(-1))
        return out

    def chunks(self, count: int | None = None) -> Iterator[Array]:
        """The elements in C order, as 1-D arrays of `count` each, for streaming."""
        count = count or self.chunk_size
        for start in range(0, self.size, count):
            out = empty((min(count, self.size - start),), self.dtype)
            self.read_flat(start, out)
            yield out

    def __getitem__(self, index: Any) -> Any:
        """Index as in NumPy. Integers and slices read only the part that they cover."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(type(part) in (int, slice) or part is ... or isinstance(part, np.integer) for part in parts):
            return self.read()[index]
        np.broadcast_to(0, self.shape)[index]  # lets NumPy raise for an index that is out of range
        at = parts.index(...) if ... in parts else len(parts)
        before, after = parts[:at], parts[at + 1 :]
        parts = (*before, *[slice(None)] * (len(self.shape) - len(before) - len(after)), *after)
        box: list[slice] = []
        within: list[Any] = []
        for part, length in zip(parts, self.shape):
            picked = range(length)[part]
            if isinstance(picked, int):
                box.append(slice(picked, picked + 1))
                within.append(0)
            else:
                low, high = sorted((picked[0], picked[-1])) if picked else (0, -1)
                box.append(slice(low, high + 1))
                within.append(slice(None, None, picked.step))
        out = empty(box_shape(tuple(box)), self.dtype)
        if out.size:
            self.read_box(tuple(box), out)
        return out[tuple(within)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.read(), dtype)

    def __repr__(self) -> str:
        return f"<Tensor {dtypes.name(self.dtype)}{list(self.shape)}>"


class BufferTensor(Tensor):
    """Values in one stretch of memory. `owner` is whatever must stay alive for `data` to be valid."""

    data: memoryview

    def __init__(
        self, dtype: DType, shape: Shape, data: memoryview, origin: Origin = NUMPY, owner: object = None
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self.nbytes = len(data)
        self.data = data
        self.origin = origin
        self.owner = owner

    def _flat(self, start: int, count: int) -> Array:
        return np.frombuffer(self.data, self.dtype, count, start * self.dtype.itemsize)

    def read_flat(self, start: int, out: Array) -> None:
        if out.nbytes:
            out[...] = self._flat(start, len(out))

    def write_flat(self, start: int, values: Array) -> None:
        self._flat(start, len(values))[...] = values


class ArrayTensor(Tensor):
    """A NumPy array with any strides, byte order or element length."""

    def __init__(self, array: Array, origin: Origin = NUMPY) -> None:
        super().__init__(dtypes.little_endian(array.dtype), array.shape)
        self.array = array
        self.origin = origin

    def read_box(self, box: Box, out: Array) -> None:
        _assign(out, view_of(self.array, box))

    def write_flat(self, start: int, values: Array) -> None:
        for box, part in flat_boxes(self.shape, start, values):
            _assign(view_of(self.array, box), part)


def _assign(target: Array, source: Array) -> None:
    """`target[...] = source`. NumPy would walk a transpose against the grain, and miss the cache at each element."""
    along, across = (
        min((axis for axis in range(array.ndim) if array.shape[axis] > 1), key=lambda axis: abs(array.strides[axis]))
        if array.size > 1 << 14
        else 0
        for array in (target, source)
    )
    if along == across or min(target.shape[along], target.shape[across]) < 32 or target.dtype.hasobject:
        target[...] = source
        return
    # A strip is first copied as it lies, into rows of an odd length, which do not compete for cache sets.
    target, source = (np.moveaxis(array, (along, across), (0, -1)) for array in (target, source))
    rows = max(64, (1 << 18) // source[0].nbytes)
    strip = np.empty((rows, *source.shape[1:-1], source.shape[-1] + 17), source.dtype)[..., : source.shape[-1]]
    for start in range(0, len(source), rows):
        part = strip[: len(source) - start]
        part[...] = source[start : start + rows]
        target[start : start + rows] = part


def from_array(array: Array, origin: Origin = NUMPY) -> Tensor:
    """A tensor that shares the array's memory."""
    dtype = array.dtype
    if array.flags.c_contiguous and (dtype in COMMON or (dtype.byteorder != ">" and dtype.kind not in "OT")):
        return BufferTensor(dtype, array.shape, raw_bytes(array), origin)
    return ArrayTensor(array, origin)


def raw_bytes(array: Array) -> memoryview:
    """The memory of a contiguous array. Unlike `array.data`, this works for every fixed-width dtype."""
    if not array.nbytes:
        return memoryview(bytearray())
    return array.data.cast("B") if array.dtype in COMMON else np.frombuffer(array, dtypes.BYTE).data


def address(data: memoryview) -> int:
    """Where memory that is not empty starts."""
    if data.readonly:
        return int(np.frombuffer(data, dtypes.BYTE).ctypes.data)
    return ctypes.addressof(ctypes.c_char.from_buffer(data))


def empty(shape: Shape, dtype: DType) -> Array:
    """Like `np.empty`, but large arrays start on a cache line, which keeps the kernel's copies into them fast."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < LARGE or dtypes.is_string(dtype):
        return np.empty(shape, dtype)
    memory = np.empty(nbytes + 64, dtypes.BYTE)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)


def lasting(shape: Shape, dtype: DType) -> Array:
    """Like `empty`, for the arrays of a load, which are all allocated before any is filled.

    Linux joins untouched mappings that lie side by side, so huge pages can span them. `malloc` touches each, which
    leaves small pages at both its ends, and faulting those in takes longer than reading the file.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if sys.platform == "linux" and nbytes >= 1 << 19 and not dtypes.is_string(dtype):
        with suppress(OSError):  # NumPy can say better that there is no room
            memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
            memory.madvise(mmap.MADV_HUGEPAGE)
            return np.ndarray(shape, dtype, memory)
    return empty(shape, dtype)


def view_of(array: Array, box: Box) -> Array:
    """`array[box]`, but a view even of a 0-d array."""
    return array[box] if box else array


def box_shape(box: Box) -> Shape:
    return tuple(side.stop - side.start for side in box)


def flat_boxes(shape: Shape, start: int, flat: Array) -> Iterator[tuple[Box, Array]]:
    """Cut a C-order run of elements into boxes, each with the part of `flat` that it covers."""
    if not shape:
        yield (), flat.reshape(())
        return
    done = 0
    slabs = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while done < len(flat):
        at, left = start + done, len(flat) - done
        axis = next(axis for axis, slab in enumerate(slabs) if at % slab == 0 and slab <= left)
        corner = [at // slab % length for slab, length in zip(slabs, shape)]
        rows = min(left // slabs[axis], shape[axis] - corner[axis])
        sides = (*[1] * axis, rows, *shape[axis + 1 :])
        box = tuple(slice(low, low + side) for low, side in zip(corner, sides))
        yield box, flat[done : done + rows * slabs[axis]].reshape(sides)
        done += rows * slabs[axis]
