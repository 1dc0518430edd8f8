"""Reaching the memory of torch tensors."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from typing import Any

import torch

from ... import dtypes
from ...dtypes import Array, DType
from ...errors import UnsupportedError
from ...tensor import Box, Origin, Tensor, flat_boxes


def _all_dtypes() -> dict[torch.dtype, DType]:
    found = {}
    for dtype in vars(torch).values():
        if type(dtype) is torch.dtype:
            try:
                found[dtype] = dtypes.of(dtype)
            except UnsupportedError:  # the quantized ones
                continue
    return found


TO_NUMPY = _all_dtypes()
FROM_NUMPY = {ours: theirs for theirs, ours in TO_NUMPY.items()}

# `tensor.numpy()` is ten times slower than slicing this view of the address space, lacks many dtypes, and
# forbids resizing the storage ever after, which FSDP needs. Whoever holds a slice must hold its tensor.
_ADDRESS_SPACE = memoryview((ctypes.c_ubyte * (sys.maxsize - 1)).from_address(1)).cast("B")


def span(address: int, nbytes: int) -> memoryview:
    return _ADDRESS_SPACE[address - 1 : address - 1 + nbytes] if address else _ADDRESS_SPACE[:0]


@functools.cache
def _madvise() -> Any:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return madvise


def use_huge_pages(value: torch.Tensor) -> None:
    """As NumPy does for its arrays: faulting in small pages takes longer than reading the file."""
    if sys.platform == "linux" and value.nbytes >= 4 << 20:
        skip = -value.data_ptr() % mmap.PAGESIZE
        _madvise()(value.data_ptr() + skip, value.nbytes - skip, mmap.MADV_HUGEPAGE)


class CopiedTensor(Tensor):
    """A tensor that only torch can read and write: one on a device, or a lazy conjugate or negation."""

    def __init__(self, value: torch.Tensor, origin: Origin) -> None:
        super().__init__(TO_NUMPY[value.dtype], tuple(value.shape))
        self.value, self.origin = value.detach(), origin

    def _pairs(self, start: int, flat: Array) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Parts of the tensor, each with the host memory for it."""
        host = torch.frombuffer(span(flat.ctypes.data, flat.nbytes), dtype=torch.uint8).view(self.value.dtype)
        if self.value.is_contiguous():
            return [(self.value.view(-1)[start : start + len(flat)], host)]
        boxes: list[tuple[Box, Array]] = list(flat_boxes(self.shape, start, flat))
        parts = host.split([part.size for _, part in boxes])
        return [(self.value[box], part.view(like.shape)) for (box, like), part in zip(boxes, parts)]

    def read_flat(self, start: int, out: Array) -> None:
        for ours, host in self._pairs(start, out):
            host.copy_(ours)

    def write_flat(self, start: int, values: Array) -> None:
        with torch.inference_mode(self.value.is_inference()):
            for ours, host in self._pairs(start, values):
                ours.copy_(host)
