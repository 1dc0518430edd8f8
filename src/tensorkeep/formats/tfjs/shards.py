"""A group's bytes, which are cut into files at any point, even within a value."""

from __future__ import annotations

import itertools
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence

from ...stores import File, Place, Writer
from ...tensor import CHUNK


def _cut(starts: Sequence[int], offset: int, count: int) -> Iterator[tuple[int, int, slice]]:
    """For each shard that a range meets: its number, the offset in it, and its part of the range."""
    number, done = bisect_right(starts, offset) - 1, 0
    while done < count:
        end = min(count, starts[number + 1] - offset)
        yield number, offset + done - starts[number], slice(done, end)
        number, done = number + 1, end


class Joined(File):
    """Several files read as one."""

    def __init__(self, place: Place, files: Sequence[File]) -> None:
        self.place, self._files = place, files
        self._starts = [0, *itertools.accumulate(file.size for file in files)]
        self.size = self._starts[-1]

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset, len(out))
        for number, within, part in _cut(self._starts, offset, len(out)):
            self._files[number].read_into(within, out[part])

    def is_cached(self, offset: int, count: int) -> bool:
        parts = _cut(self._starts, offset, count)
        return all(self._files[number].is_cached(within, part.stop - part.start) for number, within, part in parts)

    def read_bulk(self, offset: int, count: int, scratch: memoryview) -> memoryview:
        parts = list(_cut(self._starts, offset, count))
        if len(parts) == 1:
            return self._files[parts[0][0]].read_bulk(parts[0][1], count, scratch)
        return super().read_bulk(offset, count, scratch)


class Split(Writer):
    """`size` bytes written as files of `most` each. `create(number, size)` makes one, which is finished once full."""

    def __init__(self, size: int, most: int, create: Callable[[int, int], Writer], seekable: bool) -> None:
        self._starts = [*range(0, size, most), size]
        self._create = create
        self._lock = threading.Lock()
        self._open: dict[int, Writer] = {}
        self._unwritten = [end - start for start, end in itertools.pairwise(self._starts)]
        # A stream writes whole chunks, so shards that divide one are each written in a single call.
        self.seekable = seekable or CHUNK % most == 0

    def write_at(self, offset: int, data: memoryview) -> None:
        for number, within, part in _cut(self._starts, offset, len(data)):
            with self._lock:
                if number not in self._open:
                    self._open[number] = self._create(number, self._unwritten[number])
            self._open[number].write_at(within, data[part])
            with self._lock:
                self._unwritten[number] -= part.stop - part.start
                is_full = not self._unwritten[number]
            if is_full:
                self._open[number].finish()
                del self._open[number]

    def finish(self) -> None:
        """Each file was finished with its last byte."""

    def abort(self) -> None:
        for writer in self._open.values():
            writer.abort()
