"""Caffe2: a key-value database of serialized blobs (minidb, LMDB or LevelDB), or a net of fill operators."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ...checkpoint import Checkpoint
from ...errors import UnknownFormatError, UnsupportedError, UsageError, some
from ...stores import Place
from ..containers import leveldb, lmdb
from ..source import Source
from . import blobs, minidb, net
from .encoding import DEFAULT_CHUNK, Plan

SINGLE_FILE = True
_DB_TYPES = ("minidb", "lmdb", "leveldb")


def _kind(source: Source) -> str | None:
    if source.is_folder:
        return "lmdb" if lmdb.DATA in source.names else "leveldb" if leveldb.is_leveldb(source.names) else None
    if minidb.is_minidb(source.head):
        return "minidb"
    return "lmdb" if lmdb.is_lmdb(source.head) else "netdef" if net.is_init_net(source.head) else None


def recognise(source: Source) -> bool:
    return _kind(source) is not None


def _db_type(db_type: str) -> str:
    if str(db_type).lower() not in _DB_TYPES:
        raise UsageError(f"There is no db_type {db_type!r}. Choose from {some(_DB_TYPES)}.")
    return db_type.lower()


def read(source: Source, *, db_type: str | None = None) -> Checkpoint:
    """`db_type` is not needed. If it is given, the database has to be of that type."""
    kind = _kind(source) or ("netdef" if source.place.name.endswith(".pb") else "minidb")
    if db_type is not None and _db_type(db_type) != kind:
        raise UnknownFormatError(f"{source} is not a database of type {db_type!r}. Leave out db_type.")
    if kind == "netdef":
        return net.read(source.file)
    if kind == "leveldb":
        return blobs.read(leveldb.records(source), source, checked=True)
    if kind == "lmdb":
        return blobs.read(lmdb.records(source.open_member(lmdb.DATA) if source.is_folder else source.file), source)
    return blobs.read(minidb.records(source.file), source)


def write(
    checkpoint: Checkpoint,
    place: Place,
    *,
    db_type: str | None = None,
    chunk_size: int | Mapping[str, int] = DEFAULT_CHUNK,
    bfloat16: bool | str | Iterable[str] = False,
) -> None:
    ending = place.name.lower().rpartition(".")[2]
    if db_type is None and ending == "pb":
        raise UnsupportedError(f"{place}: a Caffe2 net can be read but not written. Save to a .minidb instead.")
    kind = _db_type(db_type) if db_type is not None else ending if ending in _DB_TYPES else "minidb"
    plan = Plan(checkpoint, place, chunk_size, bfloat16)
    if kind == "minidb":
        minidb.write(place, plan.records())
        return
    _check_folder(place, kind)
    plan.sort()
    if kind == "leveldb":
        leveldb.write(place, plan.records())
        return
    if long := [chunk.name for chunk in plan.chunks if len(chunk.key) > lmdb.MAX_KEY]:
        raise UnsupportedError(
            f"{place}: the name {long[0]!r} is past LMDB's limit of {lmdb.MAX_KEY} bytes for a key. "
            "Shorten it with rename= (--rename), or choose another db_type."
        )
    lmdb.write(place, ((key, b"".join(parts)) for key, _, parts in plan.records()))


def _check_folder(place: Place, kind: str) -> None:
    """A database beside another checkpoint would leave it open which of them is read."""
    if (found := place.info()) is not None and not found.is_folder:
        raise UsageError(f"{place} is a file, and this checkpoint is a folder. Remove it or choose another path.")
    there = _kind(Source(place)) if found else None
    names = [name for name in place.names() if not name.startswith(".")]
    # What a first save leaves if it is killed.
    leftovers = kind == "leveldb" and all(map(leveldb.OWN_NAMES.fullmatch, names))
    if names and there != kind and not leftovers:
        raise UsageError(f"{place} holds {some(names)}, which is no {kind} database. Choose an empty or new folder.")
