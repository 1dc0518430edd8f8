"""LevelDB's log: records cut into checksummed fragments that never cross a 32 KiB block."""

from __future__ import annotations

import bisect
import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

from ....errors import damaged
from ....stores import File
from ....tensor import CHUNK
from ....transfer import buffers
from .. import crc32c
from ..protobuf import Walker
from ..repeated import Span

_BLOCK = 1 << 15
_HEADER = struct.Struct("<IHB")  # masked CRC, size, kind
_BATCH = struct.Struct("<QI")  # the first entry's sequence number, count
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4


class Entry(NamedTuple):
    key: bytes
    sequence: int
    #: None for a deletion.
    value: Span | None


class _Joined(File):
    """The payloads of a log's fragments, end to end."""

    def __init__(self, file: File, offsets: list[int], sizes: list[int]) -> None:
        self.file, self.place, self.offsets = file, file.place, offsets
        self.starts = [0, *itertools.accumulate(sizes)]
        self.size = self.starts[-1]

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset, len(out))
        index, done = bisect.bisect(self.starts, offset) - 1, 0
        with buffers.scratch() as buffer:
            held, low = buffer.data[:0], 0
            while done < len(out):
                at = self.offsets[index] + offset + done - self.starts[index]
                count = min(self.starts[index + 1] - offset, len(out)) - done
                if at + count > low + len(held):
                    most = min(len(out) - done + (len(out) >> 10), CHUNK // 4, self.file.size - at)
                    held, low = buffer.data[:most], at
                    self.file.read_into(at, held)
                out[done : done + count] = held[at - low : at - low + count]
                index, done = index + 1, done + count


def _fragments(file: File) -> Iterator[tuple[int, int, int]]:
    """The kind, offset and size of each fragment's payload, once it has passed its checksum."""
    buffer = memoryview(bytearray(min(file.size, CHUNK // 4)))
    ended = False
    for base in range(0, file.size, CHUNK // 4):
        data = buffer[: file.size - base]
        file.read_into(base, data)
        at = 0
        while at < len(data):
            room = _BLOCK - at % _BLOCK
            if room < _HEADER.size:
                at += room
                continue
            file.require(base + at, _HEADER.size, "a record")
            crc, size, kind = _HEADER.unpack_from(data, at)
            if not (crc or size or kind or bytes(data[at:]).strip(b"\0")):  # old writers grew the file with zeros
                ended = True
                break
            first = at + _HEADER.size
            file.require(base + first, size, "a record")
            if ended or first + size > at + room or crc32c.mask(crc32c.update(data[first - 1 : first + size])) != crc:
                raise damaged(file.place, f"the record at byte {base + at:,} fails its checksum")
            yield kind, base + first, size
            at = first + size


def records(file: File) -> list[Span]:
    """Where LevelDB would drop a record that is cut short or damaged, and carry on, this raises."""
    offsets, sizes, ends, total, within = [], [], [0], 0, False
    for kind, offset, size in _fragments(file):
        if kind not in ((_MIDDLE, _LAST) if within else (_WHOLE, _FIRST)):
            raise damaged(file.place, f"the fragment at byte {offset:,} is out of place")
        offsets.append(offset)
        sizes.append(size)
        total, within = total + size, kind in (_FIRST, _MIDDLE)
        if not within:
            ends.append(total)
    if within:
        raise damaged(file.place, "it ends within a record, so it looks truncated")
    joined = _Joined(file, offsets, sizes)
    return [Span(joined, start, stop) for start, stop in itertools.pairwise(ends)]


def entries(file: File) -> Iterator[Entry]:
    """The writes in a log whose records are batches of them."""
    walker = None
    for joined, start, stop in records(file):
        walker = walker or Walker(joined)
        at = start + _BATCH.size
        first, count = _BATCH.unpack(walker.read(start, at))
        for sequence in range(first, first + count):
            is_put, at = walker.varint(at)
            size, at = walker.varint(at)
            key, value = walker.read(at, at := at + size), None
            if is_put:
                size, at = walker.varint(at)
                value = Span(joined, at, at := at + size)
            if is_put > 1 or at > stop:
                break
            yield Entry(key, sequence, value)
        else:
            if at == stop:
                continue
        raise damaged(file.place, "a batch of writes is malformed")


def encode(record: bytes) -> bytes:
    """A log of one record."""
    room = _BLOCK - _HEADER.size
    parts = [record[at : at + room] for at in range(0, len(record), room)]
    kinds = [_WHOLE] if len(parts) == 1 else [_FIRST, *[_MIDDLE] * (len(parts) - 2), _LAST]
    return b"".join(
        _HEADER.pack(crc32c.mask(crc32c.update(bytes([kind]) + part)), len(part), kind) + part
        for kind, part in zip(kinds, parts)
    )
