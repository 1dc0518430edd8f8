"""Reusing an earlier step's data files for the tensors that have not changed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from ... import transfer
from ...errors import CheckpointError
from ...stores import Place
from ...tensor import Tensor
from ...transfer import StoredTensor
from ..attempt import Attempt
from ..safetensors import layout
from ..safetensors.single import read_file
from ..source import Source
from . import manifest
from .manifest import DataFile
from .reader import open_data

# Below this size a tensor is often equal by chance, as a counter is, and would spoil a large file when it moves.
_LARGE = 1 << 16


class Written(NamedTuple):
    """A data file of the new checkpoint, and each of its tensors' offset and first block."""

    record: DataFile
    places: Mapping[str, tuple[int, int]]


class _Step:
    """An earlier step. Whatever cannot be read of it is simply not shared."""

    def __init__(self, place: Place, tag: str) -> None:
        self.source = Source(place)
        self.files: list[tuple[DataFile, dict[str, StoredTensor]]] = []
        with suppress(CheckpointError):
            for record in manifest.summary(place / manifest.NAME).files:
                if record.name.rpartition("-")[0].endswith(tag):
                    contents = read_file(open_data(self.source.open(self.source.member(record.name)), record))
                    if contents.seal == record.seal:
                        self.files.append((record, contents.tensors))

    def close(self) -> None:
        self.source.close()


def share(
    current: Attempt, tensors: Mapping[str, Tensor], earlier: Sequence[Place], tag: str = ""
) -> tuple[list[Written], Sequence[Mapping[str, Tensor]]]:
    """Link what can be linked, and sort the rest into sets that are likely to stay unchanged together.

    `earlier` is the step before, and then the one before that if there is one. Files come only from the
    second, so that two copies alternate. `tag` ends the stems of the file names that are this writer's.
    """
    sums = dict(zip(tensors, transfer.sums_of_each(list(tensors.values()))))
    names = {layout.key_for(name): name for name in tensors}

    def is_unchanged(key: str, stored: Tensor) -> bool:
        name = names.get(key)
        return name is not None and stored.block_sums() == sums[name] and layout.describes(stored, tensors[name])

    with closing(_Step(earlier[0], tag)) as previous:
        in_use = {record.name for record, _ in previous.files}
        stable = {names[k] for _, held in previous.files for k, stored in held.items() if is_unchanged(k, stored)}
    linked: list[Written] = []
    rest = dict(tensors)
    for place in earlier[1:] if in_use else ():
        with closing(_Step(place, tag)) as older:
            for record, held in older.files:
                if record.name in in_use or not all(is_unchanged(key, stored) for key, stored in held.items()):
                    continue
                with suppress(CheckpointError):  # damaged, or the file system has no links
                    transfer.scan(held.values())
                    current.link(record.name, place / record.name)
                    places = {names[key]: (t.offset - record.start, t.block) for key, t in held.items()}
                    linked.append(Written(record, places))
                    for name in places:
                        del rest[name]
    return linked, _by_prospect(rest, stable, sum(tensor.nbytes for tensor in tensors.values()))


def _by_prospect(tensors: Mapping[str, Tensor], stable: set[str], total: int) -> list[dict[str, Tensor]]:
    kinds = {
        name: "changing" if name not in stable else "frozen" if t.origin.frozen else str(t.nbytes >= _LARGE)
        for name, t in tensors.items()
    }
    sizes = dict.fromkeys(kinds.values(), 0)
    for name, kind in kinds.items():
        sizes[kind] += tensors[name].nbytes
    sets: dict[str, dict[str, Tensor]] = {}
    for name, kind in kinds.items():  # too little is not worth a file
        sets.setdefault(kind if 100 * sizes[kind] >= total else "changing", {})[name] = tensors[name]
    return list(sets.values())
