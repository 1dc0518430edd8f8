"""Zip archives, as PKWARE's APPNOTE specifies them, read by ranges.

`zipfile` cannot serve here: it reads a member only from its start, through one shared position.
"""

from __future__ import annotations

import functools
import struct

from ....errors import UnsupportedError, damaged, parsing
from ....stores import File
from ..nearby import Nearby
from .member import LOCAL, MAGIC, Member, first_bytes

__all__ = ["MAGIC", "Member", "first_bytes", "first_name", "read_members"]

ENTRY = struct.Struct("<4s4H4xIIIHHH8xI")
END = struct.Struct("<4s4HIIH")
END64 = struct.Struct("<4sQHHIIQQQQ")
LOCATOR = struct.Struct("<4sIQI")
#: Stands in a 32-bit field for a number that is in the zip64 record.
FULL = 0xFFFFFFFF
UTF8 = 0x800


def first_name(head: bytes) -> bytes:
    """The name of the first member, from a file's first bytes; empty if it is not a zip archive."""
    if not head.startswith(MAGIC) or len(head) < LOCAL.size:
        return b""
    return head[LOCAL.size : LOCAL.size + LOCAL.unpack_from(head)[-2]]


def read_members(file: File, start: int = 0, size: int | None = None) -> dict[str, Member]:
    """The members by name, of the archive that is the file or a range of it. Only the directory is read."""
    nearby = file if isinstance(file, Nearby) else Nearby(file)
    size = file.size - start if size is None else size
    file.require(start, size, "an archive")
    with parsing(file.place, "the zip directory"):
        count, length, offset = _find_directory(nearby, start, size)
        members = _parse_directory(nearby, nearby.read(start + offset, length), start)
        if len(members) != count and len(members) % 0x10000 != count:  # some writers let the count wrap
            raise ValueError(f"it lists {len(members):,} members in place of {count:,}")
    # Members that share bytes are how a small archive poses as a vast one.
    limit = start + offset
    for member in sorted(members, key=lambda member: -member.position):
        if member.position + LOCAL.size + member.stored_size > limit:
            raise damaged(file.place, f"its member {member.name!r} overlaps what follows it")
        member.limit, limit = limit, member.position
    named = {member.name: member for member in members}
    if len(named) < len(members):
        twice = next(member.name for member in members if named[member.name] is not member)
        raise damaged(file.place, f"it has two members named {twice!r}")
    return named


def _find_directory(file: File, start: int, size: int) -> tuple[int, int, int]:
    for reach in (0, 0xFFFF):  # a comment may follow the end record, but seldom does
        length = min(size, END64.size + LOCATOR.size + END.size + reach)
        tail = file.read(start + size - length, length)
        if (at := tail.rfind(b"PK\5\6", 0, length - END.size + 4)) >= 0:
            break
    else:
        raise damaged(file.place, "its zip directory is missing, so it looks truncated")
    end = size - length + at
    found = END.unpack_from(tail, at)[4:7]
    if end >= LOCATOR.size:
        magic, _, offset, _ = LOCATOR.unpack(file.read(start + end - LOCATOR.size, LOCATOR.size))
        if magic == b"PK\6\7":
            record = END64.unpack(file.read(start + offset, END64.size))
            if record[0] != b"PK\6\6":
                raise ValueError("its zip64 record is missing")
            found, end = record[7:], offset
    count, length, offset = found
    if offset + length > end:
        raise ValueError("it lies outside the archive")
    return count, length, offset


def _parse_directory(file: Nearby, data: bytes, start: int) -> list[Member]:
    members, at = [], 0
    while at < len(data):
        magic, _, _, flags, method, crc, stored, size, named, extra, comment, position = ENTRY.unpack_from(data, at)
        if magic != b"PK\1\2":
            raise ValueError(f"there is no entry at its byte {at:,}")
        at += ENTRY.size + named
        raw = data[at - named : at]
        name = raw.decode() if raw.isascii() else _decode(raw, flags)
        if FULL in (size, stored, position):
            wide = functools.partial(next, iter(_zip64_numbers(data[at : at + extra])), FULL)
            size, stored, position = (wide() if number == FULL else number for number in (size, stored, position))
        at += extra + comment
        if flags & 1 or method not in (0, 8):
            raise UnsupportedError(
                f"{file.place}: its member {name!r} is encrypted, or compressed by a method other than deflate. "
                "Unpack the archive and zip it again plainly."
            )
        if size > 1032 * stored if method else size != stored:  # deflate can do no better
            raise ValueError(f"{name!r} cannot have {size:,} bytes in the space of {stored:,}")
        members.append(Member(file, name, raw, start + position, stored, size, crc, method == 8))
    return members


def _decode(name: bytes, flags: int) -> str:
    try:
        return name.decode()  # many writers use UTF-8 without saying so
    except UnicodeDecodeError:
        return name.decode("utf-8" if flags & UTF8 else "cp437")


def _zip64_numbers(extra: bytes) -> tuple[int, ...]:
    at = 0
    while at + 4 <= len(extra):
        kind, length = struct.unpack_from("<HH", extra, at)
        if kind == 1:
            return struct.unpack_from(f"<{length // 8}Q", extra, at + 4)
        at += 4 + length
    return ()
