"""Writing local files, past the page cache where that is possible."""

from __future__ import annotations

import mmap
import os
import stat
import threading
from contextlib import suppress

from ...tensor import address
from ..base import PAGE, Place, Writer
from . import system
from .system import reporting


class LocalWriter(Writer):
    """Direct I/O takes only whole pages, so the ragged ends of a write wait for their neighbours.

    Whichever write completes a page carries it along, and `finish` writes those that stay incomplete.
    """

    def __init__(self, place: Place, path: str, size: int | None, inherit_mode: str | None = None) -> None:
        self.place, self.path = place, path
        self._guard = threading.Lock()
        self._pages: dict[int, tuple[memoryview, int]] = {}
        self._end = 0
        self._direct: int | None = None
        self._descriptors: list[int] = []
        mode = None
        with suppress(OSError):  # a private file must not become readable by being replaced
            mode = stat.S_IMODE(os.stat(inherit_mode).st_mode) if inherit_mode else None
        with reporting(place, "create"):
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | system.BINARY
            self._buffered = os.open(path, flags, 0o666 if mode is None else mode | stat.S_IWUSR)
        self._descriptors.append(self._buffered)
        try:
            with reporting(place, "write"):
                if size is None or size >= system.DIRECT_FROM:
                    self._direct = system.open_direct(path, os.O_WRONLY)
                if self._direct is not None:
                    self._descriptors.append(self._direct)
                    if size:
                        system.reserve(self._buffered, system.round_up(size))
        except BaseException:
            LocalWriter.abort(self)
            raise
        self._paged = self._direct is not None

    def write_at(self, offset: int, data: memoryview) -> None:
        if not data:
            return
        end = offset + len(data)
        with self._guard:
            self._end = max(self._end, end)
        if not self._paged:
            self._write(offset, [data], direct=False)
            return
        first = min(system.round_up(offset), end)
        last = max(end - end % PAGE, first)
        head = self._add_to_page(offset, data[: first - offset])
        tail = self._add_to_page(last, data[last - offset :])
        middle = data[first - offset : last - offset]
        parts = [part for part in (head, middle, tail) if part]
        aligned = not middle or address(middle) % PAGE == 0
        self._write(offset - offset % PAGE if head else first, parts, direct=aligned)

    def _add_to_page(self, offset: int, data: memoryview) -> memoryview | None:
        """Returns the page if this completes it."""
        if not data:
            return None
        within = offset % PAGE
        with self._guard:
            page, filled = self._pages.pop(offset - within, (None, 0))
            page = page or memoryview(mmap.mmap(-1, PAGE))
            page[within : within + len(data)] = data
            if filled + len(data) == PAGE:
                return page
            self._pages[offset - within] = (page, filled + len(data))
        return None

    def _write(self, offset: int, parts: list[memoryview], direct: bool) -> None:
        with reporting(self.place, "write"):
            if direct and (descriptor := self._direct) is not None:
                try:
                    system.write_at(descriptor, offset, list(parts))
                    return
                except OSError as error:
                    if error.errno not in system.UNSUPPORTED:
                        raise
                    self._direct = None  # some file systems accept the flag and refuse the write
            system.write_at(self._buffered, offset, parts)

    def finish(self) -> None:
        for offset, (page, _) in self._pages.items():
            self._write(offset, [page], direct=True)
        with reporting(self.place, "write"):
            if self._paged:
                os.ftruncate(self._buffered, self._end)
            system.sync(self._buffered)
            while self._descriptors:
                os.close(self._descriptors.pop())

    def abort(self) -> None:
        while self._descriptors:
            with suppress(OSError):
                os.close(self._descriptors.pop())
        with suppress(OSError):
            os.unlink(self.path)
