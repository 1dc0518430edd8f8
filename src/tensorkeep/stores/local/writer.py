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

# Direct I/O takes whole pages, but a disk's own unit can be larger, and writes that share one are a fifth slower.
_UNIT = 16 * PAGE


class LocalWriter(Writer):
    """Only whole units go to the disk, so the ragged ends of a write wait for their neighbours.

    Whichever write completes a unit carries it along, and `finish` writes those that stay incomplete.
    """

    def __init__(self, place: Place, path: str, size: int | None, inherit_mode: str | None = None) -> None:
        self.place, self.path = place, path
        self._guard = threading.Lock()
        self._units: dict[int, tuple[memoryview, int]] = {}
        self._spare: list[memoryview] = []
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
        first = min(offset + -offset % _UNIT, end)
        last = max(end - end % _UNIT, first)
        head = self._add_to_unit(offset, data[: first - offset])
        tail = self._add_to_unit(last, data[last - offset :])
        middle = data[first - offset : last - offset]
        parts = [part for part in (head, middle, tail) if part]
        aligned = not middle or address(middle) % PAGE == 0
        self._write(offset - offset % _UNIT if head else first, parts, direct=aligned)
        self._spare += filter(None, (head, tail))

    def _add_to_unit(self, offset: int, data: memoryview) -> memoryview | None:
        """Returns the unit if this completes it."""
        if not data:
            return None
        within = offset % _UNIT
        with self._guard:
            unit, filled = self._units.pop(offset - within, (None, 0))
            unit = unit or (self._spare.pop() if self._spare else memoryview(mmap.mmap(-1, _UNIT)))
            unit[within : within + len(data)] = data
            if filled + len(data) == _UNIT:
                return unit
            self._units[offset - within] = (unit, filled + len(data))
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
        for offset, (unit, _) in self._units.items():
            self._write(offset, [unit[: system.round_up(self._end - offset)]], direct=True)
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
