"""Tensors that many ranks wrote. With a million pieces, only those that are read can afford an object."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ...dtypes import DType
from ...errors import damaged, parsing
from ...lazy import Piece, PiecedTensor, tiles
from ...tensor import Box, Shape, Tensor


class Tiling:
    """A way to cut a shape into blocks. It is checked once for all the tensors that are cut alike."""

    def __init__(self, shape: Shape, corners: Sequence[Shape | None], shapes: Sequence[Shape | None], where: str):
        self.corners = [corner or () for corner in corners]
        sides = [each or () for each in shapes]
        inside = all(0 <= n <= most for each in (*self.corners, *sides) for n, most in zip(each, shape))
        if not (inside and tiles(shape, list(zip(self.corners, sides)))):
            raise damaged(where, f"its pieces do not cover the shape {list(shape)} exactly once")
        self._lows = np.array(self.corners, np.int64).reshape(len(sides), len(shape))
        self._highs = self._lows + np.array(sides, np.int64).reshape(self._lows.shape)

    def meeting(self, box: Box) -> Iterable[int]:
        if len(self.corners) <= 4:
            return range(len(self.corners))
        starts, stops = [side.start for side in box], [side.stop for side in box]
        return np.flatnonzero(((self._lows < stops) & (self._highs > starts)).all(axis=1)).tolist()


class Tiled(PiecedTensor):
    def __init__(self, dtype: DType, shape: Shape, tiling: Tiling, make: Callable[[int], Tensor], where: str) -> None:
        super().__init__(dtype, shape, (), where)
        self._tiling, self._make, self._tiled = tiling, make, True

    def near(self, box: Box) -> Iterable[Piece]:
        with parsing(self.where, "a piece"):
            return [Piece(self._tiling.corners[number], self._make(number)) for number in self._tiling.meeting(box)]
