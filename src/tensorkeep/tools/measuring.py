"""Reducing tensors to a few numbers each, in parallel and a chunk at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from .. import dtypes
from ..dtypes import Array
from ..tensor import CHUNK, Tensor, empty, raw_bytes
from ..transfer import progress, workers
from ..transfer.stored import read_bytes
from .casting import STRIDE

R = TypeVar("R")

# The arithmetic takes longer than the reading, so more threads would only contend for the GIL.
_THREADS = workers.CORES + 1


def measure(groups: Sequence[Sequence[Tensor]], function: Callable[..., R], merge: Callable[[R, R], R]) -> list[R]:
    """For each group of tensors of one size, which is not 0: `function` of their matching runs, merged in order."""
    found: list[dict[int, R]] = [{} for _ in groups]

    def reduce(number: int, start: int, arrays: Sequence[Array]) -> None:
        count = len(arrays[0])
        with np.errstate(all="ignore"):
            results = [function(*(array[at : at + STRIDE] for array in arrays)) for at in range(0, count, STRIDE)]
        found[number][start] = functools.reduce(merge, results)
        progress.advance(sum(tensor.nbytes * count // tensor.size for tensor in groups[number]))

    def in_one_pass(number: int) -> None:
        step = min(tensor.chunk_size for tensor in groups[number])
        for index, arrays in enumerate(zip(*(tensor.chunks(step) for tensor in groups[number]))):
            reduce(number, index * step, arrays)

    def in_one_read(runs: list[tuple[int, int, int]]) -> None:
        arrays = [[empty((count,), tensor.dtype) for tensor in groups[number]] for number, _, count in runs]
        read_bytes(
            (tensor, start * tensor.dtype.itemsize, raw_bytes(array))
            for (number, start, _), group in zip(runs, arrays)
            for tensor, array in zip(groups[number], group)
        )
        for (number, start, _), group in zip(runs, arrays):
            reduce(number, start, group)

    jobs: list[Callable[[], None]] = []
    runs: list[tuple[int, int, int]] = []
    for number, group in enumerate(groups):
        if any(tensor.prefers_whole or dtypes.is_string(tensor.dtype) for tensor in group):
            jobs.append(functools.partial(in_one_pass, number))
        else:
            size, step = group[0].size, min(tensor.chunk_size for tensor in group)
            runs += [(number, start, min(step, size - start)) for start in range(0, size, step)]
    batches = workers.batches(runs, lambda run: run[2] * max(t.dtype.itemsize for t in groups[run[0]]) + 1024, CHUNK)
    jobs += [functools.partial(in_one_read, batch) for batch in batches]
    # Small tensors cost only Python's time, which threads do not share out.
    small = sum(group[0].size for group in groups) < 4096 * len(groups)
    workers.run(lambda job: job(), jobs, 1 if small else _THREADS)
    return [functools.reduce(merge, (parts[start] for start in sorted(parts))) for parts in found]


def dot(values: Array) -> float:
    """The sum of squares. BLAS would start threads of its own."""
    return float(np.einsum("i,i->", values, values))
