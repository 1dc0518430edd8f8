"""Tensors that are worked out from something else when they are read."""

from __future__ import annotations

import itertools
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from . import dtypes
from .dtypes import Array, DType
from .errors import UsageError, damaged
from .tensor import ArrayTensor, Box, Shape, Tensor, view_of


class ComputedTensor(Tensor):
    """`compute(start, count)` returns that run of elements, so the tensor streams at any size."""

    def __init__(self, dtype: DType, shape: Shape, compute: Callable[[int, int], Array]) -> None:
        super().__init__(dtype, shape)
        self.compute = compute

    def read_flat(self, start: int, out: Array) -> None:
        for at in range(0, len(out), self.chunk_size):
            part = out[at : at + self.chunk_size]
            part[...] = self.compute(start + at, len(part))


def mapped(tensor: Tensor, dtype: DType, function: Callable[[Array], Array]) -> Tensor:
    """Apply an elementwise function, such as a cast, as the values are read."""

    def compute(start: int, count: int) -> Array:
        values = np.empty(count, tensor.dtype)
        tensor.read_flat(start, values)
        return function(values)

    result = ComputedTensor(dtype, tensor.shape, compute)
    result.origin, result.checked = tensor.origin, tensor.checked
    return result


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    return tensor if tensor.dtype == dtype else mapped(tensor, dtype, lambda values: dtypes.cast(values, dtype))


class DecodedTensor(Tensor):
    """`decode()` returns all the elements: for encodings that cannot be entered midway."""

    prefers_whole = True

    def __init__(self, dtype: DType, shape: Shape, decode: Callable[[], Array]) -> None:
        super().__init__(dtype, shape)
        self.decode = decode
        self._lock = threading.Lock()
        self._held: Array | None = None
        self._unread = 0

    def read_flat(self, start: int, out: Array) -> None:
        # Chunked readers share one decoding, which is dropped once they have had all of it.
        with self._lock:
            if self._held is None:
                self._held, self._unread = self.decode().reshape(self.size), self.size
            values = self._held
            self._unread -= len(out)
            if self._unread <= 0:
                self._held = None
        out[...] = values[start : start + len(out)]

    def read_box(self, box: Box, out: Array) -> None:
        ArrayTensor(self.decode().reshape(self.shape)).read_box(box, out)


class Piece(NamedTuple):
    """A block of a larger tensor, with the index of its first element there."""

    corner: Shape
    tensor: Tensor


class PiecedTensor(Tensor):
    """A tensor stored as blocks. `where` names the file and the tensor in errors."""

    def __init__(self, dtype: DType, shape: Shape, pieces: Sequence[Piece], where: str) -> None:
        super().__init__(dtype, shape)
        self.pieces = [piece for piece in pieces if piece.tensor.size]
        self.checked = all(piece.tensor.checked for piece in pieces)
        self.where = where
        self._tiled = False

    def check(self) -> None:
        """Raise unless the pieces cover every element exactly once."""
        if not self._tiled and not tiles(self.shape, [(c, tensor.shape) for c, tensor in self.pieces]):
            raise damaged(self.where, f"its pieces do not cover the shape {list(self.shape)} exactly once")
        self._tiled = True

    def near(self, box: Box) -> Iterable[Piece]:
        """At least the pieces that meet `box`."""
        return self.pieces

    def overlaps(self, box: Box) -> Iterator[tuple[Tensor, Box, Box]]:
        """Each piece that meets `box`, with the shared part as a box of the piece and as a box of `box`."""
        self.check()
        for corner, tensor in self.near(box):
            inner, outer = [], []
            for side, first, length in zip(box, corner, tensor.shape):
                low, high = max(side.start, first), min(side.stop, first + length)
                if low >= high:
                    break
                inner.append(slice(low - first, high - first))
                outer.append(slice(low - side.start, high - side.start))
            else:
                yield tensor, tuple(inner), tuple(outer)

    def read_box(self, box: Box, out: Array) -> None:
        for tensor, inner, outer in self.overlaps(box):
            tensor.read_box(inner, view_of(out, outer))


class Sharded(Tensor):
    """The blocks that this process has of a tensor that is spread over devices.

    `holders` is the number of processes that each have blocks of their own, 1 or more if others are needed to make
    the tensor whole, and 0 if not. Where it has replicas, processes with the same `copy` make up one of them.
    """

    def __init__(self, dtype: DType, shape: Shape, pieces: Sequence[Piece], holders: int = 0, copy: int = 0) -> None:
        super().__init__(dtype, shape)
        self.pieces, self.holders, self.copy = pieces, holders, copy

    def read_box(self, box: Box, out: Array) -> None:
        raise UsageError("Parts of this tensor lie in other processes. Save it from all of them, and use the result.")


def tiles(shape: Shape, blocks: Sequence[tuple[Shape, Shape]]) -> bool:
    """Whether blocks, each a corner and a shape, cover `shape` with no gap and no overlap."""
    if any(len(corner) != len(shape) or len(sides) != len(shape) for corner, sides in blocks):
        return False
    if sum(math.prod(sides) for _, sides in blocks) != math.prod(shape):
        return False
    # Count each block's vertices with alternating signs. Those of a tiling cancel against the whole's.
    cut = [a for a, length in enumerate(shape) if any(c[a] or sides[a] != length for c, sides in blocks)]
    if len(cut) > 12:
        return False
    vertices: Counter[Shape] = Counter()
    signs = [(-1) ** sum(far) for far in itertools.product((0, 1), repeat=len(cut))]
    for weight, (corner, sides) in [(-1, ((0,) * len(shape), shape)), *((1, block) for block in blocks)]:
        for sign, vertex in zip(signs, itertools.product(*((corner[a], corner[a] + sides[a]) for a in cut))):
            vertices[vertex] += weight * sign
    return not math.prod(shape) or not any(vertices.values())


class Window(Tensor):
    """A box of another tensor."""

    def __init__(self, tensor: Tensor, box: Box) -> None:
        super().__init__(tensor.dtype, tuple(side.stop - side.start for side in box))
        self.tensor, self.box = tensor, box
        self.origin, self.checked = tensor.origin, tensor.checked

    def read_box(self, box: Box, out: Array) -> None:
        shifted = (slice(own.start + side.start, own.start + side.stop) for own, side in zip(self.box, box))
        self.tensor.read_box(tuple(shifted), out)
