"""LevelDB's manifest: a log whose records are edits to the list of live files."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ....errors import damaged, parsing
from ....stores import File
from .. import varint
from . import log as logs

_COMPARATOR, _LOG, _NEXT_FILE, _LAST_SEQUENCE, _POINTER, _DELETED, _ADDED, _PREVIOUS_LOG = 1, 2, 3, 4, 5, 6, 7, 9
# What follows each tag: numbers and strings.
_FIELDS = {
    **dict.fromkeys([_LOG, _NEXT_FILE, _LAST_SEQUENCE, _PREVIOUS_LOG], "n"),
    _COMPARATOR: "s",
    _POINTER: "ns",  # level, key
    _DELETED: "nn",  # level, number
    _ADDED: "nnnss",  # level, number, size, first key, last key
}


class Version(NamedTuple):
    #: The size of each live table, by its number.
    tables: dict[int, int]
    log: int
    previous_log: int


def read(file: File) -> Version:
    tables: dict[tuple[int, int], int] = {}
    last: dict[int, Any] = {}
    with parsing(file.place, "the LevelDB manifest"):
        for record in logs.records(file):
            for tag, values in _fields(record.read()):
                last[tag] = values[0]
                if tag == _ADDED:
                    tables[values[0], values[1]] = values[2]
                elif tag == _DELETED:
                    tables.pop((values[0], values[1]), None)
    if not {_LOG, _NEXT_FILE, _LAST_SEQUENCE} <= last.keys():
        raise damaged(file.place, "it does not say which log is current, so it looks truncated")
    return Version({number: size for (_, number), size in tables.items()}, last[_LOG], last.get(_PREVIOUS_LOG, 0))


def _fields(edit: bytes) -> Iterator[tuple[int, list[Any]]]:
    at = 0
    while at < len(edit):
        tag, at = varint.decode(edit, at)
        if tag not in _FIELDS:
            raise ValueError(f"tag {tag} is unknown; RocksDB, which has more, is not read here")
        values: list[Any] = []
        for kind in _FIELDS[tag]:
            value, at = varint.decode(edit, at)
            values.append(value if kind == "n" else edit[at : (at := at + value)])
        if at > len(edit):
            raise ValueError("an edit is cut short")
        yield tag, values


def encode(table: int, size: int, first: bytes, last: bytes, *, log: int, next_file: int) -> bytes:
    """The edit that makes a database of one table, whose entries have the sequence number 1."""
    values: list[int | bytes] = [_COMPARATOR, b"leveldb.BytewiseComparator", _LOG, log]
    values += [_NEXT_FILE, next_file, _LAST_SEQUENCE, 1, _ADDED, 0, table, size, first, last]
    return b"".join(varint.encode(v) if isinstance(v, int) else varint.encode(len(v)) + v for v in values)
