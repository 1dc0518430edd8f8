"""Copying a state aside, so that it can be written while training changes the original."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .. import dtypes
from ..dtypes import Array
from ..stores.base import PAGE
from ..tensor import CHUNK, LARGE, ArrayTensor, BufferTensor, Tensor
from . import buffers, workers
from .stored import Request, read_bytes

# The last arena is kept, so that the next save finds its pages ready.
_kept: list[Array] = []


class StagedTensor(BufferTensor):
    """A copy that lies at `position` in an arena."""

    def __init__(self, original: Tensor, arena: memoryview, position: int) -> None:
        self.dtype = original.dtype
        self.shape = original.shape
        self.nbytes = original.nbytes
        self.origin = original.origin
        self.data = arena[position : position + original.nbytes]
        self.arena = arena
        self.position = position
        self.sums: bytes | None = None

    def block_sums(self) -> bytes | None:
        return self.sums


class Stage:
    """Room for copies of tensors. Each group is laid out as one data file, which can then be written as is."""

    def __init__(self, groups: Sequence[Sequence[Tensor]]) -> None:
        self._arena = _arena(sum(tensor.nbytes for group in groups for tensor in group) + PAGE * len(groups))
        #: The copy of each original, by the original's id.
        self.copies: dict[int, Tensor] = {}
        memory, position = self._arena.data, 0
        for group in groups:
            position += -position % PAGE
            for tensor in group:
                if dtypes.is_string(tensor.dtype):
                    self.copies[id(tensor)] = ArrayTensor(tensor.read(), tensor.origin)
                else:
                    self.copies[id(tensor)] = StagedTensor(tensor, memory, position)
                    position += tensor.nbytes

    def capture(self, tensors: Iterable[Tensor]) -> None:
        """Copy the values that these originals have now."""
        requests: list[Request] = []
        for tensor in tensors:
            if (out := self.copies[id(tensor)].data) is None:
                continue
            if tensor.data is not None and tensor.nbytes < LARGE:
                out[:] = tensor.data
            else:
                tensor.pin(self._arena)
                # Few, long copies: past a size, memcpy stops reading its target first, and is far faster.
                step = max(8 * CHUNK, len(self._arena) // (2 * workers.CORES) // CHUNK * CHUNK)
                requests += [(tensor, at, out[at : at + step]) for at in range(0, len(out), step)]
        batches = workers.batches(requests, lambda request: len(request[2]), CHUNK)
        workers.run(read_bytes, batches, workers.CORES)

    def release(self) -> None:
        """Offer the memory to the next stage. The copies must not be read after this."""
        self.copies.clear()
        _kept.append(self._arena)
        del _kept[:-1]  # each step is atomic, so an arena that has just been taken is never put back


def _arena(nbytes: int) -> Array:
    try:
        arena = _kept.pop()
        if len(arena) >= nbytes:
            return arena
        del arena
    except IndexError:
        pass
    # Some slack, which costs nothing until it is touched, lets a slowly growing state keep its arena.
    return buffers.allocate(nbytes + nbytes // 16 + PAGE)
