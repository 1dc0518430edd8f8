"""Tensors whose elements lie in a file in another order than C's: views, and Fortran arrays."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from ...dtypes import Array
from ...lazy import DecodedTensor, mapped
from ...tensor import CHUNK, ArrayTensor, Box, Shape, Tensor, empty, flat_boxes

# A run of a transposed tensor is scattered over all its bytes, so streaming gathers this much in each pass.
_BAND = 64 << 20


def extent(shape: Shape, strides: Shape) -> int:
    """How many elements lie from the first to the last."""
    return 0 if 0 in shape else 1 + sum(step * (length - 1) for step, length in zip(strides, shape))


@functools.lru_cache(maxsize=1024)
def is_contiguous(shape: Shape, strides: Shape) -> bool:
    expected = 1
    for length, step in zip(reversed(shape), reversed(strides)):
        if length != 1 and step != expected:
            return 0 in shape
        expected *= length
    return True


def byteswapped(tensor: Tensor) -> Tensor:
    """The values of a tensor whose stored bytes are big-endian."""
    dtype = tensor.dtype
    if dtype.kind != "V" or dtype.itemsize == 1:
        return mapped(tensor, dtype, np.ndarray.byteswap)
    return mapped(tensor, dtype, lambda values: values.view("u2").byteswap().view(dtype))  # bfloat16, complex32


class Strided(Tensor):
    """A view of a 1-D tensor that has its `extent`. Strides count elements and are not negative."""

    prefers_whole = True

    def __init__(self, flat: Tensor, shape: Shape, strides: Shape) -> None:
        super().__init__(flat.dtype, shape)
        self.flat, self.checked, self.origin = flat, flat.checked, flat.origin
        self.strides = tuple(step if length > 1 else 0 for step, length in zip(strides, shape))
        self._band = max(1, _BAND // self.dtype.itemsize)
        self._bands: dict[int, Tensor] = {}

    def read_flat(self, start: int, out: Array) -> None:
        if len(out) == self.size:
            super().read_flat(start, out)
            return
        stop = start + len(out)
        for first in range(start - start % self._band, stop, self._band):
            count = min(self._band, self.size - first)
            band = DecodedTensor(self.dtype, (count,), functools.partial(self._gather, first, count))
            low, high = max(start, first), min(stop, first + count)
            self._bands.setdefault(first, band).read_flat(low - first, out[low - start : high - start])

    def _gather(self, start: int, count: int) -> Array:
        out = empty((count,), self.dtype)
        for box, part in flat_boxes(self.shape, start, out):
            self.read_box(box, part)
        return out

    def read_box(self, box: Box, out: Array) -> None:
        if not out.size:
            return
        width = self.dtype.itemsize
        for start, part in self._parts(sum(side.start * step for side, step in zip(box, self.strides)), out):
            stored = empty((extent(part.shape, self.strides),), self.dtype)
            self.flat.read_flat(start, stored)
            values: Array = np.ndarray(part.shape, self.dtype, stored, 0, [step * width for step in self.strides])
            ArrayTensor(values).read_box(tuple(slice(0, side) for side in part.shape), part)

    def _parts(self, start: int, out: Array) -> Iterator[tuple[int, Array]]:
        """Halve the box until each part's stored elements lie within a chunk."""
        if out.size == 1 or extent(out.shape, self.strides) * self.dtype.itemsize <= CHUNK:
            yield start, out
            return
        axis = max((axis for axis in range(out.ndim) if out.shape[axis] > 1), key=self.strides.__getitem__)
        half = out.shape[axis] // 2
        first, second = np.split(out, [half], axis)
        yield from self._parts(start, first)
        yield from self._parts(start + half * self.strides[axis], second)
