"""Page-aligned memory that is reused, because fresh pages cost more than the copy into them."""

from __future__ import annotations

import gc
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from ..dtypes import Array
from ..stores.base import PAGE
from ..tensor import CHUNK, LARGE, address
from .workers import THREADS

_WIPE_ON_FORK = 18  # Linux's MADV_WIPEONFORK, which the mmap module does not name
_HUGE_PAGE = 2 << 20
_spare: list[Array] = []


def allocate(nbytes: int) -> Array:
    if sys.platform != "linux":
        return np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)
    memory = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    # On whole huge pages, a direct read or write is one piece to the disk and not a thousand.
    skip = -address(memoryview(memory)) % _HUGE_PAGE
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE, skip, nbytes - nbytes % _HUGE_PAGE)
    # Were the pages shared with a forked data loader, each would be copied again at its next use.
    with suppress(OSError):
        memory.madvise(_WIPE_ON_FORK)
    return np.frombuffer(memory, np.uint8, nbytes, skip)


def take() -> Array:
    """A buffer for one chunk, with room to align it. Hand it back with `give_back`."""
    try:
        return _spare.pop()
    except IndexError:
        return allocate(CHUNK + 2 * PAGE)


def give_back(buffer: Array) -> None:
    if len(_spare) < THREADS:
        _spare.append(buffer)


@contextmanager
def scratch() -> Iterator[Array]:
    buffer = take()
    try:
        yield buffer
    finally:
        give_back(buffer)


def copy(target: memoryview, source: memoryview) -> None:
    if len(source) < LARGE:
        target[:] = source
    else:  # NumPy lets go of the GIL
        np.frombuffer(target, np.uint8)[:] = np.frombuffer(source, np.uint8)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Making an object per tensor would set off full collections, which take longer than the work."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
