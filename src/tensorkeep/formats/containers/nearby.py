"""Serving small reads from a few cached blocks, so that thousands of small records cost few requests."""

from __future__ import annotations

import functools

from ...stores import File
from ...transfer import workers

REACH = 1 << 17


class Nearby(File):
    def __init__(self, file: File) -> None:
        self.file, self.place, self.size = file, file.place, file.size
        blocks = 4 if file.place.local_path else 2 * workers.THREADS
        self._block = functools.lru_cache(blocks)(lambda at: file.read(at, min(REACH, file.size - at)))

    def read_into(self, offset: int, out: memoryview) -> None:
        self.file.read_into(offset, out)

    def read(self, offset: int = 0, count: int | None = None) -> bytes:
        if count is None or not 0 <= count <= REACH or not 0 <= offset <= self.size - count:
            return self.file.read(offset, count)
        within = offset % REACH
        data = self._block(offset - within)[within : within + count]
        return data if len(data) == count else data + self._block(offset - within + REACH)[: count - len(data)]
