"""LMDB 0.9 data files of 64-bit machines.

They are read through the store with every bound checked, because the library maps the file and dies of SIGBUS
on one that is cut short. They are written by the library.
"""

from __future__ import annotations

import os
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from types import ModuleType

from ...errors import CheckpointError, StorageError, UnsupportedError, damaged, need
from ...stores import File, Place
from ...tensor import CHUNK
from ...transfer import Stream

DATA = "data.mdb"
MAX_KEY = 511

_MAGIC = (0xBEEFC0DE).to_bytes(4, "little")
_PAGE = struct.Struct("<Q2xHH2x")  # number, flags, end of the node offsets
_META = struct.Struct("<16x4sI16xI48xH26xQQ8xQ")  # magic, version, page size, flags, entries, root, transaction
_NODE = struct.Struct("<IHH")  # size of the value or child page, flags, size of the key
_BRANCH, _LEAF = 1, 2
_OVERFLOW = 1
_NO_PAGE = (1 << 64) - 1
# A transaction's pages stay in memory until it is committed.
_TRANSACTION = 16 << 20


def is_lmdb(head: bytes) -> bool:
    """True also for the layouts that `records` refuses: those of 32-bit machines and of LMDB 1.0."""
    return _MAGIC in (head[12:16], head[16:20], head[24:28])


def records(file: File) -> Iterator[tuple[bytes, File, int, int]]:
    """Each key of the unnamed database, in order, with the range of the file that its value fills."""
    page_size, entries, root = _current_meta(file)
    todo = [] if root == _NO_PAGE else [root]
    seen: set[int] = set()
    last, found = b"", 0
    while todo:
        number = todo.pop()
        start = number * page_size
        file.require(start, page_size, f"page {number:,}")
        page = file.read(start, page_size)
        own_number, kind, lower = _PAGE.unpack_from(page)
        if number in seen or own_number != number or kind not in (_BRANCH, _LEAF) or not _PAGE.size < lower:
            raise damaged(file.place, f"page {number:,} is not a page of its tree")
        seen.add(number)
        places = struct.unpack_from(f"<{(lower - _PAGE.size) // 2}H", page, _PAGE.size)
        if kind == _BRANCH:
            todo += [int.from_bytes(page[at : at + 6], "little") for at in reversed(places)]
            continue
        for at in places:
            size, flags, key_size = _NODE.unpack_from(page, at)
            at += _NODE.size + key_size
            key = page[at - key_size : at]
            if flags > _OVERFLOW:
                raise _unsupported(file, "holds named databases")
            if key <= last or at + (8 if flags else size) > page_size:
                raise damaged(file.place, f"the record {key!r:.80} is out of place in page {number:,}")
            offset = int.from_bytes(page[at : at + 8], "little") * page_size + _PAGE.size if flags else start + at
            if offset + size > file.size:
                raise file.cut(offset + size, f"the record {key!r:.80}")
            last, found = key, found + 1
            yield key, file, offset, offset + size
    if found != entries:
        raise damaged(file.place, f"its tree has {found:,} records, but its header says {entries:,}")


def _current_meta(file: File) -> tuple[int, int, int]:
    """The page size, the count of records and the root page of the last transaction."""
    head = file.read(0, _META.size)
    first = _META.unpack(head)
    if is_lmdb(head) and first[:2] != (_MAGIC, 1):
        raise _unsupported(file, "is not in the layout of LMDB 0.9 on a 64-bit machine")
    page_size = first[2]
    if first[0] != _MAGIC or not 512 <= page_size <= 1 << 16:
        raise damaged(file.place, "its first page is not an LMDB header")
    second = _META.unpack(file.read(page_size, _META.size))
    if second[:3] != first[:3]:
        raise damaged(file.place, "its two header pages disagree")
    *_, flags, entries, root, _ = max(first, second, key=lambda meta: meta[-1])
    if flags:
        raise _unsupported(file, "has duplicate or specially ordered keys")
    return page_size, entries, root


def _unsupported(file: File, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{file.place} {what}, which is not read here. Copy its records to a plain database with mdb_dump and mdb_load."
    )


def write(folder: Place, records: Iterable[tuple[bytes, bytes]]) -> None:
    """Replace a database's data file in one step. The keys ascend."""
    lmdb = need("lmdb", "caffe2", "Writing LMDB")
    is_new = folder.info() is None
    folder.make_folder()
    try:
        # The library needs a local file. Beside the target there is room for one, which /tmp may lack.
        descriptor, path = tempfile.mkstemp(".mdb", ".tensorkeep-", folder.local_path)
        with ExitStack() as stack:
            stack.callback(_unlink, path)
            draft = stack.enter_context(os.fdopen(descriptor, "rb", buffering=0))
            _build(lmdb, path, records)
            with Stream((folder / DATA).replace(os.fstat(descriptor).st_size)) as out:
                buffer = memoryview(bytearray(CHUNK))
                while count := draft.readinto(buffer):
                    out.write(buffer[:count])
    except BaseException as error:
        if is_new:
            with suppress(StorageError):
                folder.remove()
        if isinstance(error, CheckpointError) or not isinstance(error, (OSError, lmdb.Error)):
            raise
        code = getattr(error, "errno", None)
        raise StorageError(f"Could not write {folder}: {error}. Check the disk and its free space.", code) from error


def _build(lmdb: ModuleType, path: str, records: Iterable[tuple[bytes, bytes]]) -> None:
    layout = {"lib_version": 0} if int(lmdb.__version__.partition(".")[0]) >= 3 else {}
    room = 1 << 20
    with lmdb.open(path, map_size=room, subdir=False, lock=False, sync=False, **layout) as database:
        _unlink(path)  # so that a killed save leaves nothing
        for batch in _transactions(records):
            # Pages are at least a third full, and a commit copies the path to the root.
            room += 3 * sum(len(key) + len(value) + 16 for key, value in batch) + (1 << 20)
            database.set_mapsize(room)
            with database.begin(write=True) as transaction:
                transaction.cursor().putmulti(batch, append=True)


def _transactions(records: Iterable[tuple[bytes, bytes]]) -> Iterator[list[tuple[bytes, bytes]]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += len(record[1])
        if size >= _TRANSACTION:
            yield batch
            batch, size = [], 0
    yield batch


def _unlink(path: str) -> None:
    with suppress(OSError):  # Windows refuses while the file is open
        os.unlink(path)
