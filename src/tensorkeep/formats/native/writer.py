"""Writing a native checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

from ... import dtypes
from ...checkpoint import Checkpoint
from ...errors import UsageError
from ...stores import Place
from ...tensor import Origin, Tensor
from ...transfer.workers import batches
from ...tree import codec
from ..attempt import Attempt, attempt
from ..safetensors import layout
from ..source import Source
from . import manifest
from .manifest import DataFile, Entry, Manifest, Piece

#: A new data file is started at this size, or at this many tensors, which keeps its header within limits.
FILE_SIZE = 4 << 30
FILE_TENSORS = 100_000


class Written(NamedTuple):
    """A data file of the new checkpoint, and each of its tensors' offset and first block."""

    record: DataFile
    places: Mapping[str, tuple[int, int]]


def split(tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """Deal tensors to data files, each in file order. Frozen ones go apart, so that steps can share them."""
    frozen = {name: tensor for name, tensor in tensors.items() if tensor.origin.frozen}
    rest = {name: tensor for name, tensor in tensors.items() if name not in frozen} if frozen else tensors
    least = FILE_SIZE // FILE_TENSORS
    return [
        layout.in_file_order(dict(group))
        for part in (rest, frozen)
        for group in batches(part.items(), lambda item: item[1].nbytes + least, FILE_SIZE)
    ]


def begin(place: Place) -> AbstractContextManager[Attempt]:
    head = Source(place / manifest.NAME)
    try:
        if head.is_file and not is_manifest(head):
            raise UsageError(f"{head} was not written by tensorkeep. Move it, or save to another folder.")
    finally:
        head.close()
    return attempt(head.place, lambda old: [file.name for file in manifest.summary(old).files])


def is_manifest(head: Source) -> bool:
    """Even a damaged one, which the data files beside it give away."""
    if b'"tensorkeep"' in head.head[:64] or b'"version":1,"metadata"' in head.head[:128]:
        return True
    return any(name.startswith("data-") and name.endswith(".safetensors") for name in head.folder.names())


def write_file(current: Attempt, number: int, tensors: Mapping[str, Tensor]) -> Written:
    name = f"data-{current.id}-{number:03}.safetensors"
    file = layout.Layout(tensors, {}, current.folder)
    file.write(current.create(name, file.size))
    return Written(DataFile(name, file.size, file.start, file.seal), file.places)


def describe(checkpoint: Checkpoint) -> Manifest:
    """The manifest of a checkpoint, still without files or pieces."""
    numbers = {id(tensor): number for number, tensor in enumerate(checkpoint.distinct.values())}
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


def write(checkpoint: Checkpoint, place: Place) -> None:
    described = describe(checkpoint)
    tensors = {name: layout.as_bytes(tensor, name) for name, tensor in checkpoint.distinct.items()}
    entries = {entry.name: entry for entry in described.tensors}
    with begin(place) as current:
        files = [write_file(current, number, group) for number, group in enumerate(split(tensors))]
        for number, (record, places) in enumerate(files):
            described.files.append(record)
            for name, (offset, block) in places.items():
                entries[name].pieces.append(Piece(number, offset, tensors[name].nbytes, block))
        current.commit(manifest.encode(described, place))
