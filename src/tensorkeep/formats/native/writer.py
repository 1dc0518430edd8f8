"""Writing a native checkpoint."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress

from ... import dtypes
from ...checkpoint import Checkpoint
from ...errors import DamagedCheckpointError, NotFoundError, UsageError
from ...stores import Place
from ...tensor import Origin, Tensor
from ...transfer.workers import batches
from ...tree import codec
from ..attempt import Attempt, attempt
from ..safetensors import layout
from ..source import Source
from . import compression, manifest, planes, sharing
from .manifest import DataFile, Entry, Manifest, Piece
from .sharing import Written

#: A new data file is started at this size, or at this many tensors, which keeps its header within limits.
FILE_SIZE = 4 << 30
FILE_TENSORS = 100_000


def split(tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """Deal tensors to data files, each in file order. Frozen ones go apart, so that steps can share them."""
    frozen = {name: tensor for name, tensor in tensors.items() if tensor.origin.frozen}
    rest = {name: tensor for name, tensor in tensors.items() if name not in frozen} if frozen else tensors
    least = FILE_SIZE // FILE_TENSORS
    groups: list[Mapping[str, Tensor]] = []
    for part in filter(None, (rest, frozen)):
        if sum(tensor.nbytes for tensor in part.values()) + least * len(part) <= FILE_SIZE:
            groups.append(part)
        else:
            groups += map(dict, batches(part.items(), lambda item: item[1].nbytes + least, FILE_SIZE))
    return [layout.in_file_order(group) for group in groups]


def begin(place: Place) -> AbstractContextManager[Attempt]:
    return attempt(place / manifest.NAME, lambda old: [file.name for file in manifest.summary(old).files], _check)


def _check(place: Place) -> None:
    with Source(place) as head:
        if head.is_file and not is_manifest(head):
            raise UsageError(f"{head} was not written by tensorkeep. Move it, or save to another folder.")


def is_manifest(head: Source) -> bool:
    """Even a damaged one, which the data files beside it give away."""
    if any(map(is_data_file, head.folder.names())):
        return True
    return b'"tensorkeep"' in head.head[:64] or b'"version":1,"metadata"' in head.head[:128]


def is_data_file(name: str) -> bool:
    return re.fullmatch(r"data-[0-9a-f]{20}-[0-9-]+\.(safetensors|bin)", name) is not None


def write_tensors(
    current: Attempt, tensors: Mapping[str, Tensor], compress: bool, earlier: Sequence[Place], tag: str = ""
) -> list[Written]:
    """Put tensors in data files. `tag` keeps apart the file names of several writers in one attempt."""
    files, sets = sharing.share(current, tensors, earlier, tag) if earlier else ([], [tensors])
    for number, group in enumerate(group for part in sets for group in split(part)):
        file, stem = layout.Layout(group, {}, current.folder), f"data-{current.id}{tag}-{number:03}"
        if compress:
            size, how = compression.write(file, current.create(f"{stem}.bin"))
            record = DataFile(f"{stem}.bin", size, file.start, file.seal, how)
        else:
            file.write(current.create(f"{stem}.safetensors", file.size))
            record = DataFile(f"{stem}.safetensors", file.size, file.start, file.seal)
        files.append(Written(record, file.places))
    return files


def describe(checkpoint: Checkpoint) -> Manifest:
    """The manifest of a checkpoint, still without files or pieces."""
    numbers = dict(zip(map(id, checkpoint.distinct.values()), itertools.count()))
    origins: dict[Origin, int] = {}
    entries = [
        Entry(name, dtypes.name(tensor.dtype), tensor.shape, origins.setdefault(tensor.origin, len(origins)), [])
        for name, tensor in checkpoint.distinct.items()
    ]
    return Manifest(
        metadata=codec.encode(checkpoint.metadata),
        extras=codec.encode(checkpoint.extras),
        files=[],
        origins=list(origins),
        tree=codec.encode(checkpoint.tree, numbers),
        tensors=entries,
    )


def write(checkpoint: Checkpoint, place: Place, *, compress: bool = False) -> dict[str, int]:
    return write_after((), checkpoint, place, compress=compress)


def write_after(
    earlier: Sequence[Place], checkpoint: Checkpoint, place: Place, *, compress: bool = False
) -> dict[str, int]:
    """Write a step that follows the `earlier` ones, and share with them what has not changed."""
    if compress:
        planes.library()
    described = describe(checkpoint)
    tensors = layout.as_bytes(checkpoint.distinct)
    entries = {entry.name: entry for entry in described.tensors}
    with begin(place) as current:
        for number, (record, places) in enumerate(write_tensors(current, tensors, compress, earlier)):
            described.files.append(record)
            for name, (offset, block) in places.items():
                entries[name].pieces.append(Piece(number, offset, tensors[name].nbytes, block))
        current.commit(manifest.encode(described, place))
    return {"stored_bytes": sum(file.size for file in described.files)}


def remove(place: Place) -> None:
    """Remove a checkpoint, or the remains of one, and nothing else that lies in its folder."""
    head = place / manifest.NAME
    if place.is_link or place.info() is None:  # what a link leads to belongs to someone else
        place.remove()
        return
    named: set[str] = set()
    if head.can_swap:  # without a lock, only the files that the manifest names are known to be no live save's
        with suppress(NotFoundError, DamagedCheckpointError):
            named = {file.name for file in manifest.summary(head).files}.intersection(place.names())
    head.remove()
    place.sync()  # so that a crash cannot leave a manifest without its files
    place.discard(named)
    with begin(place):
        pass  # it sweeps the data files that no manifest names
    head.replace().abort()  # and this, a manifest that a killed save was writing
    place.remove()
