"""Reading very many small tensors into new arrays, where each call for each tensor counts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import TypeAlias

import numpy as np

from ..dtypes import Array
from ..stores import File
from ..tensor import CHUNK, LARGE, NUMPY, Tensor
from . import buffers, workers
from .stored import StoredTensor, fetch, neighbours, takes_bulk_read

_Span: TypeAlias = tuple[int, int, StoredTensor]
_Run: TypeAlias = tuple[File, int, int, Sequence[_Span]]


def is_small(tensor: object) -> bool:
    """Whether `read_small` gives the very array that was saved: a small, plain one of NumPy's."""
    return type(tensor) is StoredTensor and 0 < tensor.nbytes < LARGE and tensor.origin == NUMPY


def read_small(tensors: Iterable[StoredTensor], shared: bool, threads: int) -> dict[Tensor, Array]:
    """A new array for each. Threads fetch runs of neighbours, and this one cuts them up, since that needs the GIL."""
    spans: defaultdict[File, list[_Span]] = defaultdict(list)
    for tensor in tensors:
        spans[tensor.file].append((tensor.offset, tensor.offset + tensor.nbytes, tensor))
    todo: list[_Run] = []
    for file, listed in spans.items():
        todo += [(file, *run) for run in neighbours(sorted(listed, key=itemgetter(0)), CHUNK)]
    arrays: dict[Tensor, Array] = {}
    fetched = workers.ordered(lambda run: _fetch(run, shared), todo, min(len(todo), threads))
    for (_, start, _, found), (buffer, data) in zip(todo, fetched):
        for low, high, tensor in found:
            if (sums := tensor.sums) is not None and not sums.match(tensor.block, data[low - start : high - start]):
                raise tensor.failed(low, high)
            arrays[tensor] = np.ndarray(tensor.shape, tensor.dtype, data, low - start).copy()
        buffers.give_back(buffer)
    return arrays


def _fetch(run: _Run, shared: bool) -> tuple[Array, memoryview]:
    file, start, end, spans = run
    buffer = buffers.take()
    bulk = takes_bulk_read(file, start, end, shared)
    return buffer, fetch(file, start, end, spans, buffer.data[0 if bulk else start % 64 :], bulk)
