"""A tensor that is stored as consecutive runs of its elements."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

from ...dtypes import Array, DType
from ...tensor import Shape, Tensor


class Runs(Tensor):
    """The elements of `runs`, one after another in C order. Their sizes must add up to the shape's."""

    def __init__(self, dtype: DType, shape: Shape, runs: Sequence[Tensor]) -> None:
        super().__init__(dtype, shape)
        self.runs = runs
        self.starts = [0, *itertools.accumulate(run.size for run in runs)]

    def read_flat(self, start: int, out: Array) -> None:
        index = bisect.bisect_right(self.starts, start) - 1
        while len(out):
            count = min(len(out), self.starts[index + 1] - start)
            self.runs[index].read_flat(start - self.starts[index], out[:count])
            start, out, index = start + count, out[count:], index + 1
