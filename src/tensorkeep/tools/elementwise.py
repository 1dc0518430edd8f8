"""Tensors worked out, element by element, from others of their shape. Small ones are worked out together."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from ..dtypes import Array, DType
from ..errors import UnsupportedError
from ..tensor import Tensor, raw_bytes
from ..transfer import workers
from ..transfer.stored import read_bytes

#: Given sources, a position in them, an array to fill from there on, and the words that start an error.
Rule: TypeAlias = Callable[[Sequence[Tensor], int, Array, str], None]

_SMALL, _BATCH = 1 << 13, 1 << 16  # elements
#: How many batches may wait for the rest of their tensors to be read, whatever order that happens in.
_MOST_HELD = 64


class Elementwise(Tensor):
    batch: _Batch | None = None
    offset = 0

    def __init__(self, rule: Rule, sources: Sequence[Tensor], dtype: DType, where: str) -> None:
        super().__init__(dtype, sources[0].shape)
        self.rule, self.sources, self.where, self.origin = rule, sources, where, sources[-1].origin

    def read_flat(self, start: int, out: Array) -> None:
        if self.batch and (values := self.batch.take(len(out))) is not None:
            out[...] = values[self.offset + start : self.offset + start + len(out)]
        else:
            self.rule(self.sources, start, out, self.where)


def join_small(tensors: Iterable[Tensor]) -> None:
    """Have neighbours of one kind share their reads and NumPy calls, which cost more than their values do."""
    kinds: defaultdict[Hashable, list[Elementwise]] = defaultdict(list)
    for tensor in tensors:
        if type(tensor) is Elementwise and tensor.size <= _SMALL:
            # A safetensors file takes each alignment in turn, and a batch of several would wait for the last.
            alignment = math.gcd(tensor.nbytes, 64)
            kinds[tensor.rule, tensor.dtype, alignment, *[source.dtype for source in tensor.sources]].append(tensor)
    room = threading.Semaphore(_MOST_HELD)
    for alike in kinds.values():
        for members in workers.batches(alike, lambda member: member.size, _BATCH):
            batch = _Batch(members, room)
            for member in members:
                member.batch, member.offset = batch, batch.size
                batch.size += member.size


class _Batch:
    """Its tensors' values, end to end, from the first read of one until all have been read."""

    def __init__(self, members: Sequence[Elementwise], room: threading.Semaphore) -> None:
        self._rule, self._dtype, self._room = members[0].rule, members[0].dtype, room
        self._sources = [_Joined(parts) for parts in zip(*(member.sources for member in members))]
        self._lock = threading.Lock()
        self._values: Array | None = None
        self._refused = False
        self.size = self._taken = 0

    def take(self, count: int) -> Array | None:
        """For a read of `count` elements. None if the tensor has to work them out alone."""
        with self._lock:
            if not (self._taken or self._refused) and self._room.acquire(blocking=False):
                try:
                    self._rule(self._sources, 0, values := np.empty(self.size, self._dtype), "")
                    self._values = values
                except UnsupportedError:  # alone, the tensor that is to blame gives its name
                    self._refused = True
                finally:
                    if self._values is None:
                        self._room.release()
            held, self._taken = self._values, self._taken + count
            if self._taken >= self.size:
                self._values, self._taken = None, 0
                if held is not None:
                    self._room.release()
            return held


class _Joined(Tensor):
    """Small tensors of one dtype, end to end."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        dtype = parts[0].dtype
        super().__init__(dtype, (sum(part.nbytes for part in parts) // dtype.itemsize,))
        self.parts = parts

    def read_flat(self, start: int, out: Array) -> None:
        data, at = raw_bytes(values := np.empty(self.shape, self.dtype)), 0
        read_bytes([(part, 0, data[at : (at := at + part.nbytes)]) for part in self.parts])
        out[...] = values[start : start + len(out)]
