"""CUDA tensors: copied on side streams, through pinned memory, in order with the caller's stream."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ...dtypes import Array
from ...tensor import Origin
from ...transfer.workers import Task
from .memory import CopiedTensor

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
_pinned: set[int] = set()
_guard = threading.Lock()


def _unpin(address: int, process: int) -> None:
    _pinned.discard(address)
    if os.getpid() == process:
        torch.cuda.cudart().cudaHostUnregister(address)


class CudaTensor(CopiedTensor):
    def __init__(self, value: torch.Tensor, origin: Origin) -> None:
        super().__init__(value, origin)
        # Worker threads do not see the caller's current stream, so its position is noted here.
        self.ready = torch.cuda.current_stream(value.device).record_event()

    def pin(self, buffer: Array) -> None:
        address = buffer.ctypes.data

        def register() -> None:
            with torch.cuda.device(self.value.device):
                if int(torch.cuda.cudart().cudaHostRegister(address, buffer.nbytes, _PORTABLE)) == 0:
                    weakref.finalize(buffer, _unpin, address, os.getpid()).atexit = False

        with _guard:
            if address not in _pinned:
                _pinned.add(address)
                # If pinning is refused, copies still work. The refusal would stay behind as the thread's last
                # error, though, and fail its next kernel, so a thread of its own takes the risk.
                Task(register).result()

    @contextmanager
    def _side_stream(self) -> Iterator[None]:
        stream = torch.cuda.Stream(self.value.device)  # from torch's pool, so this is cheap
        stream.wait_event(self.ready)
        with torch.cuda.device(self.value.device), torch.cuda.stream(stream):
            yield
        stream.synchronize()  # a copy into a strided tensor ends with a kernel

    def read_flat(self, start: int, out: Array) -> None:
        with self._side_stream():
            super().read_flat(start, out)

    def write_flat(self, start: int, values: Array) -> None:
        with self._side_stream():
            super().write_flat(start, values)
