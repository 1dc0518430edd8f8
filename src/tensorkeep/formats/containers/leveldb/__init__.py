"""LevelDB folders, read without the library, which rewrites a database merely by opening it.

`CURRENT` names a manifest. That lists the live tables and says which logs hold writes that no table has yet.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain

from ....errors import ConflictError, DamagedCheckpointError, damaged
from ....stores import File, Place
from ....transfer import Stream
from ...attempt import attempt
from ...source import Source
from ..crc32c import Bytes
from ..table import TableWriter
from . import log, manifest, tables

HEAD = "CURRENT"
#: The names that LevelDB takes for its own in a database's folder.
OWN_NAMES = re.compile(r"(\d{6,20})\.(?:ldb|sst|log|dbtmp)|MANIFEST-(\d{6,20})|CURRENT|LOCK|LOG|LOG\.old")

_BLOCK_SIZE = 1 << 16
_PUT = 1


def _numbered(names: Iterable[str]) -> dict[str, int]:
    """The tables, logs and manifests among the names."""
    matches = filter(None, map(OWN_NAMES.fullmatch, names))
    return {found[0]: int(found[1] or found[2]) for found in matches if found.lastindex}


def is_leveldb(names: Collection[str]) -> bool:
    return HEAD in names and bool(_numbered(names))


def _current(folder: Source) -> str:
    with folder.open_member(HEAD) as file:
        found = re.fullmatch(rb"(?:\xef\xbb\xbf)?(MANIFEST-\d+)\s*", file.read(0, min(file.size, 64)))
    if not found:
        raise damaged(folder, f"its file {HEAD} does not name a manifest")
    return found[1].decode()


def _live(folder: Source, current: str) -> tuple[dict[str, int], list[str]]:
    """The tables, with their sizes, and the logs."""
    version = manifest.read(folder.open_member(current))
    names = set(folder.place.names())
    sizes = {
        f"{number:06}.sst" if f"{number:06}.sst" in names else f"{number:06}.ldb": size
        for number, size in version.tables.items()
    }
    # LevelDB makes a log before a manifest names it, so one that is missing has been lost.
    logs = {version.log} - {0}
    for name, number in _numbered(names).items():
        if name.endswith(".log") and (number >= version.log or number == version.previous_log):
            logs.add(number)
    return sizes, [f"{number:06}.log" for number in sorted(logs)]


def records(folder: Source) -> list[tuple[bytes, File, int, int]]:
    """Each live key, in order, with the range that its value fills. Every checksum has been verified."""
    current = _current(folder)
    try:
        return _records(folder, current)
    except DamagedCheckpointError:
        if _current(folder) != current:
            raise ConflictError(f"{folder} was changed while it was being read. Open it again.") from None
        raise


def _records(folder: Source, current: str) -> list[tuple[bytes, File, int, int]]:
    sizes, logs = _live(folder, current)
    parts: list[Iterator[log.Entry]] = [log.entries(folder.open_member(name)) for name in logs]
    for name, size in sizes.items():
        file = folder.open_member(name)
        if file.size != size:
            raise damaged(file.place, f"it has {file.size:,} bytes, but the manifest says {size:,}")
        parts.append(tables.entries(file))
    newest: dict[bytes, log.Entry] = {}
    for entry in chain(*parts):
        if entry.key not in newest or entry.sequence > newest[entry.key].sequence:
            newest[entry.key] = entry
    return [(key, *entry.value) for key, entry in sorted(newest.items()) if entry.value]


def _files_of(head: Place) -> set[str]:
    folder = Source(head.parent)
    try:
        current = _current(folder)
        sizes, logs = _live(folder, current)
        return {current, *sizes, *logs}
    finally:
        folder.close()


def write(folder: Place, records: Iterable[tuple[bytes, int, Iterable[Bytes]]]) -> None:
    """Replace a database with records, each a key, a value's size and its parts. The keys ascend.

    They go in a table, which counts only once `CURRENT` leads to it. A log would count at once.
    """
    with attempt(folder / HEAD, _files_of) as current:
        numbered = _numbered(folder.names())
        number = max(numbered.values(), default=1) + 1
        first = last = b""
        with Stream(current.create(f"{number:06}.ldb")) as out:
            table = TableWriter(out.write, block_size=_BLOCK_SIZE, shorten=False)
            for key, size, parts in records:
                last = key + (1 << 8 | _PUT).to_bytes(8, "little")
                first = first or last
                table.add_parts(last, size, parts)
            size = table.finish()
        name = f"MANIFEST-{number + 2:06}"
        edit = manifest.encode(number, size, first, last, log=number + 1, next_file=number + 3)
        for small, data in ((f"{number + 1:06}.log", b""), (name, log.encode(edit))):
            with current.create(small, len(data)) as writer:
                writer.write_at(0, memoryview(data))
        current.commit(f"{name}\n".encode())
        if folder.local_path:  # we hold the lock, so whatever else was there is a dead writer's
            folder.discard(list(numbered))
