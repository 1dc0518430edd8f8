"""Reading local files: from the page cache what is there, and past it what is not."""

from __future__ import annotations

import errno
import os
import stat
import sys
import threading
import weakref
from contextlib import suppress

from ...errors import ConflictError, UsageError
from ..base import PAGE, File, Place
from . import system
from .system import reporting

# An open descriptor keeps a replaced file readable, but a process may hold only so many (256 on macOS).
# Windows cannot replace or remove a file that is open, so there a reader that held one would fail the next save.
_MOST_HELD = 0 if sys.platform == "win32" else 48
_held: weakref.WeakSet[_Handles] = weakref.WeakSet()


class _Handles:
    """The descriptors of one open file. They close when the last reader lets go of them."""

    def __init__(self, path: str) -> None:
        self.path = path
        # Without O_NONBLOCK, opening a named pipe would wait for ever.
        self.buffered = os.open(path, os.O_RDONLY | system.BINARY | getattr(os, "O_NONBLOCK", 0))
        weakref.finalize(self, os.close, self.buffered).atexit = False
        self.stat = os.fstat(self.buffered)
        if not stat.S_ISREG(self.stat.st_mode):
            raise OSError(errno.EISDIR if stat.S_ISDIR(self.stat.st_mode) else errno.EINVAL, "not a file")
        self._guard = threading.Lock()
        self._prepared = False
        self.direct: int | None = None
        self.residency: system.Residency | None = None

    def prepare_direct(self) -> None:
        with self._guard, suppress(OSError, ValueError):  # whatever is missing, buffered reads still work
            if not self._prepared and system.DIRECT:
                self._prepared = True
                direct = system.open_direct(self.path, os.O_RDONLY)
                if direct is not None:
                    weakref.finalize(self, os.close, direct).atexit = False
                    if os.path.samestat(os.fstat(direct), self.stat):  # the name may have moved on
                        self.residency = system.Residency(self.buffered, self.stat.st_size)
                        self.direct = direct


class LocalFile(File):
    def __init__(self, place: Place, path: str, size: int | None) -> None:
        self.place, self.path = place, path
        self._handles: _Handles | None = None
        self._identity: tuple[int, ...] | None = None
        self._closed = False
        if size is None:
            with reporting(self.place, "read"):
                size = self._reopen().stat.st_size
        self.size = size

    def _reopen(self) -> _Handles:
        if self._closed:
            raise UsageError(f"{self.place} is closed. Read tensors before their checkpoint is closed.")
        try:
            handles = _Handles(self.path)
        except FileNotFoundError:
            if self._identity is None:
                raise
            raise self._replaced() from None
        self._identity = self._identity or system.identity(handles.stat)
        if self._identity != system.identity(handles.stat):
            raise self._replaced()
        if len(_held) < _MOST_HELD:
            _held.add(handles)
            self._handles = handles
        return handles

    def _replaced(self) -> ConflictError:
        return ConflictError(f"{self.place} was changed while it was being read. Open it again.")

    def read_into(self, offset: int, out: memoryview) -> None:
        if offset < 0:
            raise self.cut(offset)
        with reporting(self.place, "read"):
            handles = self._handles or self._reopen()
            done = 0
            while done < len(out):
                count = system.read_at(handles.buffered, offset + done, out[done:])
                if not count:
                    raise self.cut(offset + len(out))
                done += count

    def is_cached(self, offset: int, count: int) -> bool:
        if self.size < system.DIRECT_FROM:
            return True
        with reporting(self.place, "read"):
            handles = self._handles or self._reopen()
            handles.prepare_direct()
            if handles.direct is None or handles.residency is None or offset + count > handles.stat.st_size:
                return True
            return handles.residency.is_cached(offset, count)

    def cache(self, offset: int, count: int) -> bool:
        if self._handles and self._handles.residency:
            self._handles.residency.fill(offset, count)
        return True

    def read_bulk(self, offset: int, count: int, scratch: memoryview) -> memoryview:
        skip = offset % PAGE
        with reporting(self.place, "read"):
            handles = self._handles or self._reopen()
            handles.prepare_direct()
            done = 0
            if (direct := handles.direct) is not None:
                try:
                    done = system.read_at(direct, offset - skip, scratch[: system.round_up(skip + count)])
                except OSError as error:
                    if error.errno not in system.UNSUPPORTED:
                        raise
                    handles.direct = None  # some file systems accept the flag and refuse the read
        done = max(done, skip)
        if done < skip + count:
            self.read_into(offset - skip + done, scratch[done : skip + count])
        return scratch[skip : skip + count]

    def close(self) -> None:
        self._closed, self._handles = True, None
