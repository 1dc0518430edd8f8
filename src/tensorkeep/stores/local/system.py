"""What differs between operating systems, and their errors in our words."""

from __future__ import annotations

import ctypes
import errno
import functools
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ...errors import AccessError, CheckpointError, NotFoundError, StorageError
from ...tensor import address
from ..base import PAGE

R = TypeVar("R")

BINARY: int = getattr(os, "O_BINARY", 0)
DIRECT: int = getattr(os, "O_DIRECT", 0)
#: Below this many bytes, direct I/O costs more than the page cache does.
DIRECT_FROM = 1 << 20
_SAMPLE_PAGES = 32
_POPULATE_READ = 22  # Linux's MADV_POPULATE_READ, which the mmap module does not name
UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)

_REMEDIES = {
    errno.ENOSPC: "Free some space and try again.",
    errno.EDQUOT: "Free some of your quota and try again.",
    errno.ENOENT: "Check the path.",
    errno.EACCES: "Check its permissions.",
    errno.EPERM: "Check its permissions.",
    errno.EROFS: "Choose a place that can be written.",
    errno.EEXIST: "Move what is there, or choose another path.",
    errno.EISDIR: "Move the folder, or choose another path.",
    errno.EMFILE: "Close some checkpoints or raise `ulimit -n`.",
}


class reporting:
    """Turns the system's errors within a block into ours. A class, because it is entered for every read."""

    def __init__(self, place: object, doing: str) -> None:
        self.place, self.doing = place, doing

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, OSError) and not isinstance(error, CheckpointError):
            remedy = _REMEDIES.get(error.errno or 0, "Check the disk and try again.")
            kind = {FileNotFoundError: NotFoundError, PermissionError: AccessError}.get(type(error), StorageError)
            cause = error.strerror or error
            raise kind(f"Could not {self.doing} {self.place}: {cause}. {remedy}", error.errno) from error


def identity(found: os.stat_result) -> tuple[int, ...]:
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns


def patiently(call: Callable[[], R]) -> R:
    """Windows refuses to open or rename a file for the moment in which another process reads or removes it."""
    for _ in range(50 if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            return call()
        time.sleep(0.02)
    return call()


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # fsync alone leaves the data in the drive's cache
            return
        except OSError as error:
            if error.errno not in (*UNSUPPORTED, errno.ENOTTY):
                raise
    os.fsync(descriptor)


def sync_folder(path: str) -> None:
    if sys.platform == "win32":  # folders cannot be opened there; NTFS journals their changes
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:  # some network file systems have no such call for folders
            raise
    finally:
        os.close(descriptor)


def open_direct(path: str, flags: int) -> int | None:
    """A descriptor that bypasses the page cache, or None where the file system has none."""
    try:
        return os.open(path, flags | DIRECT) if DIRECT else None
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return None


_SEEKING = threading.Lock()


def read_at(descriptor: int, offset: int, out: memoryview) -> int:
    if sys.platform != "win32" and hasattr(os, "preadv"):
        return os.preadv(descriptor, [out[: 1 << 30]], offset)
    with _SEEKING, open(descriptor, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        return file.readinto(out[: 1 << 30]) or 0


def write_at(descriptor: int, offset: int, parts: list[memoryview]) -> None:
    """Write all of it, though the system may take less at a time."""
    while parts:
        if hasattr(os, "pwritev"):
            done = os.pwritev(descriptor, parts, offset)
        else:
            with _SEEKING:
                os.lseek(descriptor, offset, os.SEEK_SET)
                done = os.write(descriptor, parts[0])
        offset += done
        while parts and done >= len(parts[0]):
            done -= len(parts.pop(0))
        if done:
            parts[0] = parts[0][done:]


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    # It returns at once, so getting the GIL back would take longer than the call.
    libc.mincore = ctypes.PyDLL(None).mincore  # type: ignore[attr-defined]
    libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)
    libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    libc.fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
    return libc


def reserve(descriptor: int, size: int) -> None:
    """Allocate the file up front, so that direct writes run side by side and a full disk shows at once."""
    # Not os.posix_fallocate, which writes to every block where the file system lacks the call.
    if sys.platform == "linux" and _libc().fallocate(descriptor, 0, 0, size):
        code = ctypes.get_errno()
        if code not in (*UNSUPPORTED, errno.EINTR):
            raise OSError(code, os.strerror(code))


class Residency:
    """Which parts of a file are in the page cache. Only the kernel touches the mapping, so it raises no SIGBUS."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.mapping = mmap.mmap(descriptor, size, access=mmap.ACCESS_READ)
        self.start = address(memoryview(self.mapping))
        if sys.platform == "linux":
            _libc().madvise(self.start, size, mmap.MADV_HUGEPAGE)

    def fill(self, offset: int, count: int) -> None:
        """Load a range in huge pages, twice as fast as reading it does. What fails here is left to the read."""
        if sys.platform == "linux":
            within = offset % mmap.PAGESIZE
            for advice in (_POPULATE_READ, mmap.MADV_DONTNEED):  # the second unmaps the pages, and they stay cached
                _libc().madvise(self.start + offset - within, count + within, advice)

    def is_cached(self, offset: int, count: int) -> bool:
        """Judged by pages in the middle: asking about them all would take a twentieth as long as reading them."""
        pages = min(_SAMPLE_PAGES, max(1, count // mmap.PAGESIZE))
        first = max(0, offset + (count - pages * mmap.PAGESIZE) // 2)
        flags = ctypes.create_string_buffer(pages)
        if _libc().mincore(self.start + first - first % mmap.PAGESIZE, pages * mmap.PAGESIZE, flags):
            return True
        return flags.raw.count(0) * 4 <= len(flags)


def round_up(count: int) -> int:
    return count + -count % PAGE
