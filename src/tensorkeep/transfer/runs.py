"""A tensor that is stored as consecutive runs of its elements."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence

from ..dtypes import Array, DType
from ..tensor import BufferTensor, Shape, Tensor
from . import workers


class Runs(Tensor):
    """The elements of `runs`, one after another in C order. Their sizes must add up to the shape's."""

    def __init__(self, dtype: DType, shape: Shape, runs: Sequence[Tensor]) -> None:
        super().__init__(dtype, shape)
        self.runs = runs
        self.starts = [0, *itertools.accumulate(run.size for run in runs)]

    def copies_into(self, out: memoryview) -> Iterator[tuple[Tensor, Tensor]]:
        """Each run, with the part of the whole tensor's bytes that it fills."""
        for run, start in zip(self.runs, self.starts):
            yield run, BufferTensor(self.dtype, run.shape, out[start * self.dtype.itemsize :][: run.nbytes])

    def read_flat(self, start: int, out: Array) -> None:
        def read(index: int) -> None:
            low, high = max(starts[index], start), min(starts[index + 1], start + len(out))
            self.runs[index].read_flat(low - starts[index], out[low - start : high - start])

        starts = self.starts
        indices = range(bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, start + len(out)))
        workers.run(read, indices, workers.THREADS if len(out) > self.chunk_size else 1)
