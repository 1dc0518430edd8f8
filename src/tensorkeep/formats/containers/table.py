"""The sorted table of LevelDB and TensorFlow: checksummed blocks of keys and values, an index block, a footer."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from ...errors import UnsupportedError, damaged, need, parsing
from ...stores import File
from . import crc32c, varint
from .crc32c import Bytes
from .protobuf import Walker

MAGIC = bytes.fromhex("57fb808b247547db")
FOOTER = 48
#: After each block: how it is compressed, and the masked CRC of the block and that byte.
TRAILER = struct.Struct("<BI")
PLAIN, SNAPPY = 0, 1
#: TensorFlow's. LevelDB's is 4096.
BLOCK_SIZE = 1 << 18

_RESTART_EVERY = 16
# Snappy cannot expand more than 22 times, nor do shared keys with the usual restarts more than 16.
_MOST_EXPANSION = 256


class Handle(NamedTuple):
    """Where a block lies, without its trailer."""

    offset: int
    size: int

    def encode(self) -> bytes:
        return varint.encode(self.offset) + varint.encode(self.size)


def is_table(file: File) -> bool:
    return file.size >= FOOTER and file.read(file.size - len(MAGIC)) == MAGIC


class Table:
    """A table whose index has been read. Any thread may read its blocks."""

    def __init__(self, file: File) -> None:
        self.file = file
        footer = file.read(max(0, file.size - FOOTER))
        if len(footer) < FOOTER or not footer.endswith(MAGIC):
            raise damaged(file.place, "it does not end as a table does, so it looks truncated")
        with parsing(file.place, "the table's index"):
            self.metaindex, at = _handle(footer, 0)
            index, _ = _handle(footer, at)
            entries = self.entries(index)
            #: For each block, a key that is at least its last and is below the next block's first.
            self.separators = [key for key, _ in entries]
            self.blocks = [_handle(value, 0)[0] for _, value in entries]
        end = 0
        for block in self.blocks:
            if block.offset < end:
                raise damaged(file.place, "the table's blocks overlap")
            end = block.offset + block.size + TRAILER.size
        file.require(0, end, "a block")

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        """Every key and value in order, holding one block at a time."""
        for block in self.blocks:
            yield from self.entries(block)

    def read_block(self, block: Handle) -> bytes:
        """A block's contents, checked and decompressed."""
        stored = self.file.read(block.offset, block.size + TRAILER.size)
        kind, crc = TRAILER.unpack_from(stored, block.size)
        self.check(block, crc32c.update(memoryview(stored)[: block.size + 1]), crc)
        if kind == PLAIN:
            return stored[: block.size]
        if kind != SNAPPY:
            raise UnsupportedError(
                f"{self.file.place} has a block with compression type {kind}, and only Snappy is known here. "
                "Write it again with Snappy or without compression."
            )
        cramjam = need("cramjam", "tf", "Reading a Snappy block")
        with parsing(self.file.place, f"the block at byte {block.offset:,}", cramjam.DecompressionError):
            if varint.decode(stored)[0] > _MOST_EXPANSION * block.size:
                raise ValueError("it claims to expand more than Snappy can")
            return bytes(cramjam.snappy.decompress_raw(memoryview(stored)[: block.size]))

    def check(self, block: Handle, crc: int, stored: int) -> None:
        if crc32c.mask(crc) != stored:
            where = f"bytes {block.offset:,} to {block.offset + block.size:,}"
            raise damaged(self.file.place, f"the block in {where} fails its checksum")

    def entries(self, block: Handle) -> list[tuple[bytes, bytes]]:
        data = self.read_block(block)
        with parsing(self.file.place, f"the block at byte {block.offset:,}"):
            return _entries(data)


def _handle(data: bytes, at: int) -> tuple[Handle, int]:
    offset, at = varint.decode(data, at)
    size, at = varint.decode(data, at)
    return Handle(offset, size), at


def _entries(data: bytes) -> list[tuple[bytes, bytes]]:
    end = len(data) - 4 - 4 * int.from_bytes(data[-4:], "little")
    entries, key, at, room = [], b"", 0, _MOST_EXPANSION * len(data)
    while at < end:
        shared, fresh, size = data[at : at + 3]
        if shared | fresh | size < 128:
            at += 3
        else:
            shared, at = varint.decode(data, at)
            fresh, at = varint.decode(data, at)
            size, at = varint.decode(data, at)
        room -= shared
        if shared > len(key) or room < 0:
            raise ValueError("a key shares more than there is")
        key = key[:shared] + data[at : (at := at + fresh)]
        entries.append((key, data[at : (at := at + size)]))
    if at != end:
        raise ValueError("an entry runs past its end")
    return entries


def walk(walker: Walker, at: int, stop: int) -> list[tuple[bytes, int, int]]:
    """The keys of a plain block that is too large to hold, each with the range of its value."""
    found, key, room = [], b"", _MOST_EXPANSION * (stop - at)
    end = stop - 4 - 4 * int.from_bytes(walker.file.read(stop - 4, 4), "little")
    while at < end:
        shared, at = walker.varint(at)
        fresh, at = walker.varint(at)
        size, at = walker.varint(at)
        room -= shared
        if shared > len(key) or at + fresh + size > end or room < 0:
            raise damaged(walker.file.place, "an entry of one of its blocks is malformed")
        key = key[:shared] + walker.read(at, at := at + fresh)
        found.append((key, at, at := at + size))
    if at != end:
        raise damaged(walker.file.place, "one of its blocks is malformed")
    return found


def _shared(a: bytes, b: bytes) -> int:
    """The length of the common prefix."""
    if len(a) != len(b):
        a, b = a[: len(b)], b[: len(a)]
    return len(a) - ((int.from_bytes(a) ^ int.from_bytes(b)).bit_length() + 7) // 8


def _separator(last: bytes, following: bytes | None) -> bytes:
    """The short key between two blocks that LevelDB's bytewise comparator picks."""
    at = len(last) - len(last.lstrip(b"\xff")) if following is None else _shared(last, following)
    if at < len(last) and (following is None or last[at] + 1 < following[at]):
        return last[:at] + bytes([last[at] + 1])
    return last


@functools.lru_cache(maxsize=4096)
def _lengths(*lengths: int) -> bytes:
    return b"".join(map(varint.encode, lengths))


class _Block:
    def __init__(self, restart_every: int) -> None:
        self.data, self.ending_size = bytearray(), 8
        self._restart_every, self._restarts, self._count, self._key = restart_every, [0], 0, b""

    def start_entry(self, key: bytes, size: int) -> None:
        shared = 0
        if self._count % self._restart_every:
            shared = _shared(self._key, key)
        elif self._count:
            self._restarts.append(len(self.data))
            self.ending_size += 4
        self.data += _lengths(shared, len(key) - shared, size) + key[shared:]
        self._count, self._key = self._count + 1, key

    def ending(self) -> bytes:
        return struct.pack(f"<{len(self._restarts) + 1}I", *self._restarts, len(self._restarts))


class TableWriter:
    """Writes what TensorFlow's builder would, through `write`. Keys must come in the order of the table's readers.

    With `shorten=False` the index holds each block's last key, which is right under any comparator.
    """

    def __init__(
        self,
        write: Callable[[Bytes], object],
        *,
        block_size: int = BLOCK_SIZE,
        snappy: bool = False,
        shorten: bool = True,
    ) -> None:
        self._write, self._block_size, self._snappy, self._shorten = write, block_size, snappy, shorten
        self._block, self._index = _Block(_RESTART_EVERY), _Block(1)
        self._offset, self._key = 0, b""
        self._unindexed: Handle | None = None

    def add(self, key: bytes, value: Bytes) -> None:
        if len(key) + len(value) >= 2 * self._block_size:
            self._close_block()
        if self._unindexed:
            self._index_block(key)
        self._key, block = key, self._block
        block.start_entry(key, len(value))
        block.data += value
        if len(block.data) + block.ending_size >= self._block_size:
            self._close_block()

    def add_parts(self, key: bytes, size: int, parts: Iterable[Bytes]) -> None:
        """Add a value of `size` bytes. Unless it is to be compressed, a large one is never held whole."""
        if len(key) + size < 2 * self._block_size or self._snappy:
            self.add(key, b"".join(parts))
            return
        self._close_block()
        if self._unindexed:
            self._index_block(key)
        self._key, block = key, _Block(_RESTART_EVERY)
        block.start_entry(key, size)
        self._unindexed = self._emit(chain([block.data], parts, [block.ending()]), PLAIN)

    def finish(self) -> int:
        """Write the index and the footer. Returns the size of the file."""
        self._close_block()
        if self._unindexed:
            self._index_block(None)
        handles = self._emit_block(_Block(1)).encode() + self._emit_block(self._index).encode()
        self._write(handles.ljust(FOOTER - len(MAGIC), b"\0") + MAGIC)
        return self._offset + FOOTER

    def _index_block(self, following: bytes | None) -> None:
        assert self._unindexed
        handle, self._unindexed = self._unindexed.encode(), None
        self._index.start_entry(_separator(self._key, following) if self._shorten else self._key, len(handle))
        self._index.data += handle

    def _close_block(self) -> None:
        if self._block.data:
            self._unindexed, self._block = self._emit_block(self._block), _Block(_RESTART_EVERY)

    def _emit_block(self, block: _Block) -> Handle:
        data = block.data + block.ending()
        if self._snappy:
            packed = memoryview(need("cramjam", "tf", "Writing a Snappy block").snappy.compress_raw(data))
            if len(packed) < len(data) - len(data) // 8:
                return self._emit([packed], SNAPPY)
        return self._emit([data], PLAIN)

    def _emit(self, parts: Iterable[Bytes], kind: int) -> Handle:
        crc = size = 0
        for part in parts:
            crc, size = crc32c.update(part, crc), size + len(part)
            self._write(part)
        self._write(TRAILER.pack(kind, crc32c.mask(crc32c.update(bytes([kind]), crc))))
        handle = Handle(self._offset, size)
        self._offset += size + TRAILER.size
        return handle
