"""Writing a bundle over another, so that at every moment one of them is whole.

An index names its data files only by their count, so a new bundle with the same count would overwrite the old one's.
It is first committed with one more shard, an empty one, and then given the expected names and committed again.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np

from ....checkpoint import Checkpoint
from ....errors import CheckpointError, DamagedCheckpointError, NotFoundError, StorageError, UsageError
from ....stores import Place
from ....tensor import Shape, raw_bytes
from ....transfer import Stream
from ....transfer.workers import batches
from ...attempt import single_file
from ...containers import crc32c, protobuf, varint
from ...containers.table import Table, TableWriter
from ...fitting import byte_strings, parse_size
from .. import paths, protos, strings, writable
from ..writable import Entry
from .reader import read_header


def write(checkpoint: Checkpoint, place: Place, *, max_shard_size: int | str | None = None) -> dict[str, Any]:
    prefix = paths.prefix_of(place) if place.name.endswith(".index") else place
    entries = sorted(writable.entries(checkpoint, prefix, "tf-v2", protos.BY_NAME), key=attrgetter("key"))
    groups = [entries]
    if max_shard_size is not None and entries:
        groups = batches(entries, lambda entry: entry.tensor.nbytes, parse_size(max_shard_size))
    if (found := prefix.info()) is not None and found.is_folder:
        raise UsageError(f"{prefix} is a folder, and tf-v2 needs a prefix for its files, such as {prefix / 'model'}.")
    prefix.parent.make_folder()
    with paths.index_of(prefix).lock():
        old = _data_files(prefix)
        files = _named(prefix, len(groups))
        first = _named(prefix, len(groups) + 1) if old == files else files
        records: list[tuple[bytes, bytes]] = []
        written: list[Place] = []
        try:
            for shard, file in enumerate(first):
                with Stream(single_file(file)) as out:
                    records += _write_shard(out, shard, groups[shard] if shard < len(groups) else [], prefix)
                written.append(file)
            _write_index(prefix, len(first), records)
        except BaseException:
            with suppress(CheckpointError):
                if _data_files(prefix) != first:  # a commit that reported failure may still have happened
                    _remove(written)
            raise
        if found is not None and place == prefix:  # it replaces a checkpoint of one file
            prefix.remove()
            prefix.parent.sync()
        _remove(old)
        if first != files:
            files = _rename(prefix, first, files, records)
    return {"files": [str(file) for file in (paths.index_of(prefix), *files)]}


def _rename(prefix: Place, first: list[Place], files: list[Place], records: list[tuple[bytes, bytes]]) -> list[Place]:
    try:
        for file, written in zip(files, first):
            file.link(written)
        prefix.parent.sync()
    except StorageError:  # without hard links it stays as it is, which is a whole bundle too
        _remove(files)
        return first
    _write_index(prefix, len(files), records)
    _remove(first)
    return files


def remove(prefix: Place) -> None:
    """Remove the bundle with this prefix, if there is one."""
    if files := _data_files(prefix):
        paths.index_of(prefix).remove()
        prefix.parent.sync()
        _remove(files)


def _named(prefix: Place, shards: int) -> list[Place]:
    return [paths.data_file(prefix, shard, shards) for shard in range(shards)]


def _data_files(prefix: Place) -> list[Place]:
    """Those of the bundle that is there now, if its index can be read."""
    try:
        with paths.index_of(prefix).open() as file:
            return _named(prefix, read_header(Table(file).items(), file.place).num_shards)
    except (NotFoundError, DamagedCheckpointError):
        return []


def _remove(files: Iterable[Place]) -> None:
    for file in files:
        with suppress(StorageError):  # nothing names it any more
            file.remove()


@functools.lru_cache(maxsize=4096)
def _describe(type: int, shape: Shape, shard: int, size: int) -> tuple[bytes, bytes]:
    """What precedes an entry's offset, and what lies between that and the value of its checksum."""
    head = protobuf.integer(1, type) + protobuf.delimited(2, protos.encode_shape(shape))
    return head + protobuf.integer(3, shard) * (shard > 0), protobuf.integer(5, size) * (size > 0) + b"\x35"


def _write_shard(out: Stream, shard: int, entries: Sequence[Entry], where: Place) -> list[tuple[bytes, bytes]]:
    """Returns the key and the BundleEntryProto of each tensor."""
    records, offset = [], 0
    for entry, size, crc in _write_values(out, entries, where):
        head, tail = _describe(entry.type.id, entry.tensor.shape, shard, size)
        if offset:
            head += b"\x20" + varint.encode(offset)
        records.append((entry.key, head + tail + crc32c.mask(crc).to_bytes(4, "little")))
        offset += size
    return records


def _write_values(out: Stream, entries: Sequence[Entry], where: Place) -> Iterator[tuple[Entry, int, int]]:
    """Yields each entry with the size and the CRC of what was written for it."""
    for is_text, group in groupby(entries, lambda entry: entry.type is protos.STRING):
        if is_text:
            for entry in group:
                start, crc = out.tell(), _write_strings(out, byte_strings(entry.tensor.read(), where, entry.name))
                yield entry, out.tell() - start, crc
        else:
            raw = list(group)
            tensors = [entry.tensor for entry in raw]
            yield from zip(raw, map(attrgetter("nbytes"), tensors), out.write_tensors(tensors, crc32c.update))


def _write_strings(out: Stream, items: list[bytes]) -> int:
    lengths = strings.lengths_of(items)
    crc = crc32c.update(raw_bytes(lengths.astype(np.uint32)))
    out.write(varint.encode_array(lengths))
    for part in (crc32c.mask(crc).to_bytes(4, "little"), b"".join(items)):
        crc = crc32c.update(part, crc)
        out.write(part)
    return crc


def _write_index(prefix: Place, shards: int, records: list[tuple[bytes, bytes]]) -> None:
    with Stream(single_file(paths.index_of(prefix))) as out:
        table = TableWriter(out.write)
        table.add(b"", protobuf.integer(1, shards) + protobuf.delimited(3, protos.VERSION))
        for key, value in records:
            table.add(key, value)
        table.finish()
