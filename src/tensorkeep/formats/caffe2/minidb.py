"""Caffe2's own database: records of two lengths, a key and a value, with no magic, index or checksum."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ...errors import damaged
from ...stores import File, Place
from ...transfer import Stream
from ..attempt import single_file
from ..containers import varint
from ..containers.crc32c import Bytes
from ..containers.protobuf import Walker

_LENGTHS = struct.Struct("<ii")


def is_minidb(head: bytes) -> bool:
    """Whether the first value starts as a blob does, with a name and a type."""
    with suppress(IndexError, ValueError, struct.error):
        key_size, size = _LENGTHS.unpack_from(head)
        at = _LENGTHS.size + key_size
        if key_size > 0 and size > 0 and head[at] == 0x0A:
            name_size, at = varint.decode(head, at + 1)
            return name_size < size and head[at + name_size] == 0x12
    return False


def records(file: File) -> Iterator[tuple[bytes, File, int, int]]:
    """Each key, with the range of the file that its value fills."""
    if not file.size:
        raise damaged(file.place, "the file is empty")
    walker, at = Walker(file), 0
    while at < file.size:
        key_size, size = _LENGTHS.unpack(walker.read(at, at := at + _LENGTHS.size))
        if key_size <= 0 or size <= 0:
            raise damaged(file.place, f"there is no minidb record at byte {at - _LENGTHS.size:,}")
        start = at + key_size
        if start + size > file.size:
            raise file.cut(start + size, "a record")
        yield walker.read(at, start), file, start, (at := start + size)


def write(place: Place, records: Iterable[tuple[bytes, int, Iterable[Bytes]]]) -> None:
    with Stream(single_file(place)) as out:
        for key, size, parts in records:
            out.write(_LENGTHS.pack(len(key), size) + key)
            for part in parts:
                out.write(part)
