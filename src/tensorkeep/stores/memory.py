"""Files in this process's memory: `memory://name`, and the scratch space of `dumps` and `loads`."""

from __future__ import annotations

import errno
import posixpath
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..errors import ConflictError, NotFoundError, StorageError
from .base import File, Info, Place, Writer


@dataclass(eq=False)
class _Entry:
    data: bytes | bytearray | memoryview
    modified: float = field(default_factory=time.time)


@dataclass(eq=False)
class Volume:
    """A separate tree of files. As on an object store, a folder exists while it has files."""

    files: dict[str, _Entry] = field(default_factory=dict)
    locks: dict[str, threading.Lock] = field(default_factory=dict)


_SHARED = Volume()


def locate(url: str) -> Place:
    return MemoryPlace(_SHARED, url.removeprefix("memory://"))


def scratch(data: bytes | bytearray | memoryview | None = None) -> Place:
    """A place that nobody else can name, holding `data` if given."""
    place = MemoryPlace(Volume(), "bytes")
    if data is not None:
        place.volume.files[place.path] = _Entry(memoryview(data).cast("B"))
    return place


class MemoryPlace(Place):
    def __init__(self, volume: Volume, path: str) -> None:
        self.volume = volume
        self.path = posixpath.normpath("/" + path.lstrip("/"))
        self.key = f"memory://{id(volume)}{self.path}"

    def __str__(self) -> str:
        return f"memory:/{self.path}" if self.volume is _SHARED else f"<{self.path[1:]}>"

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Place:
        return MemoryPlace(self.volume, posixpath.dirname(self.path))

    def __truediv__(self, name: str) -> Place:
        return MemoryPlace(self.volume, f"{self.path}/{name}")

    def _below(self) -> list[str]:
        prefix = self.path.rstrip("/") + "/"
        return [path.removeprefix(prefix) for path in list(self.volume.files) if path.startswith(prefix)]

    def _entry(self) -> _Entry:
        if entry := self.volume.files.get(self.path):
            return entry
        raise NotFoundError(f"{self} does not exist. Check the path.", errno.ENOENT)

    def info(self) -> Info | None:
        if entry := self.volume.files.get(self.path):
            return Info(False, len(entry.data), entry.modified, entry)
        return Info(True, 0, 0.0, self.key) if self._below() else None

    def names(self) -> list[str]:
        return sorted({path.partition("/")[0] for path in self._below()})

    def open(self, size: int | None = None) -> File:
        return _MemoryFile(self, size)

    def create(self, size: int | None = None) -> Writer:
        if self.path in self.volume.files:
            raise StorageError(f"{self} already exists. Choose another name.", errno.EEXIST)
        return _MemoryWriter(self, size)

    def replace(self, size: int | None = None) -> Writer:
        return _MemoryWriter(self, size)

    def link(self, source: Place) -> None:
        assert isinstance(source, MemoryPlace)
        self.volume.files[self.path] = source._entry()

    def move(self, target: Place) -> None:
        for old, new in [(self / path, target / path) for path in self._below()] or [(self, target)]:
            new.link(old)
            old.remove()

    def remove(self) -> None:
        self.volume.files.pop(self.path, None)

    def make_folder(self) -> None:
        pass

    def sync(self) -> None:
        pass

    @contextmanager
    def lock(self, *, wait: bool = True) -> Iterator[bool]:
        lock = self.volume.locks.setdefault(self.path, threading.Lock())
        if not lock.acquire(wait):
            raise ConflictError(f"{self} is held by another writer. Wait for it to finish.")
        try:
            yield True
        finally:
            lock.release()


class _MemoryFile(File):
    def __init__(self, place: MemoryPlace, size: int | None) -> None:
        self.place, self._entry = place, place._entry
        self._data = memoryview(self._entry().data) if size is None else None
        self.size = size or 0 if self._data is None else len(self._data)

    def read_into(self, offset: int, out: memoryview) -> None:
        if self._data is None:
            self._data = memoryview(self._entry().data)
        if offset < 0 or offset + len(out) > len(self._data):
            raise self.cut(offset + len(out))
        out[:] = self._data[offset : offset + len(out)]

    def is_cached(self, offset: int, count: int) -> bool:
        return True


class _MemoryWriter(Writer):
    def __init__(self, place: MemoryPlace, size: int | None) -> None:
        self.place, self.data, self.guard = place, bytearray(size or 0), threading.Lock()

    def write_at(self, offset: int, data: memoryview) -> None:
        with self.guard:
            self.data += bytes(max(0, offset - len(self.data)))
            self.data[offset : offset + len(data)] = data

    def finish(self) -> None:
        self.place.volume.files[self.place.path] = _Entry(self.data)

    def abort(self) -> None:
        pass
