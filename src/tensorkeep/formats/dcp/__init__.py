"""`torch.distributed.checkpoint`: a pickled `.metadata` that says where in the ranks' files each shard lies."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

from ...checkpoint import Checkpoint
from ...errors import damaged, parsing
from ...lazy import Piece, PiecedTensor
from ...tensor import Origin, Shape, Tensor
from ...transfer.stored import check_shape
from ...tree import MAX_DEPTH, Tree
from ..containers.pickle import Object, fields
from ..containers.pickle.machine import loads
from ..source import Source
from ..torch.objects import dtype_of, integers
from .items import Files, Location, Shard

_METADATA = re.compile(r"(?:__(\d+))?\.metadata")
_MARK = b"checkpoint.metadata"
_TORCH = Origin("torch")
# A list may have gaps, where it held empty dicts. One with more reads as a dict.
_MOST_GAPS = 1000
_MOST_GAPS_IN_ALL = 1_000_000


def recognise(source: Source) -> bool:
    if source.is_folder:
        return any(name.endswith(".distcp") for name in source.names)
    if source.head.startswith(b"\x80"):
        return b"torch.distributed." in source.head[:64] and _MARK in source.head[:96]
    return source.is_file and source.place.name.endswith(".distcp")


class _Metadata:
    def __init__(self, source: Source) -> None:
        with parsing(source, "its pickle"):
            found = fields(loads(source.side_file()))
            self.entries = fields(found["state_dict_metadata"])
            self.paths = fields(found.get("planner_data"))
            if type(found["storage_data"]) is not Object:
                raise ValueError("it does not say where its data lies")
            pairs = found["storage_data"].pairs or []
            self.locations: dict[tuple[str, Shape | None], Location] = {}
            for index, info in zip(map(fields, pairs[::2]), pairs[1::2]):
                if type(index["fqn"]) is not str:
                    raise ValueError("a name is not a string")
                corner = None if index.get("offset") is None else integers(index["offset"])
                self.locations[index["fqn"], corner] = Location.parse(fields(info))


def _metadata_files(source: Source) -> list[Source]:
    """The one file, or each rank's if they saved without collectives. The rank that was asked for is first."""
    if source.head.startswith(b"\x80") and not source.place.name.startswith("__"):
        return [source]
    names = source.names or source.folder.names()
    ranks = {name: int(found[1] or -1) for name in names if (found := _METADATA.fullmatch(name))}
    if not ranks:
        raise damaged(
            source.folder, "it has no '.metadata', so the save did not finish or hidden files were not copied"
        )
    chosen = sorted(ranks, key=lambda name: (name != source.place.name, ranks[name]))
    chosen = chosen[:1] if chosen[0] == ".metadata" else [name for name in chosen if name != ".metadata"]
    return [source.at(source.folder / name) for name in chosen]


def read(source: Source) -> Checkpoint:
    parts = [_Metadata(each) for each in _metadata_files(source)]
    files = Files(source, [location for part in parts for location in part.locations.values()])
    root = _Branch()
    for name in dict.fromkeys(name for part in parts for name in part.entries):
        part, *others = (each for each in parts if name in each.entries)
        if "chunks" in fields(part.entries[name]):
            node = _tensor(name, [part, *others], files)
        elif (name, None) in part.locations:
            node = files.load(part.locations[name, None], name)
        else:
            raise damaged(source, f"it does not say where {name!r} lies")
        root.put(part.paths.get(name, (name,)), node)
    return Checkpoint(root.build(itertools.count(1)))


def _tensor(name: str, parts: list[_Metadata], files: Files) -> Tensor:
    entry = fields(parts[0].entries[name])
    properties = entry["properties"]
    state = properties.state if type(properties) is Object else None
    dtype = dtype_of(state[0] if type(state) is tuple else fields(properties)["dtype"])
    shape = check_shape(files.source, name, dtype, integers(entry["size"]))
    shards: dict[Shape, Shard] = {}
    for part in parts:
        chunks = fields(part.entries[name])["chunks"]
        files.count(len(chunks))
        for chunk in map(fields, chunks):
            corner, sides = integers(chunk["offsets"]), integers(chunk["sizes"])
            if 0 in sides or corner in shards:
                continue
            if (name, corner) not in part.locations:
                raise damaged(files.source, f"it does not say where the shard of {name!r} at {list(corner)} lies")
            shards[corner] = Shard(dtype, sides, files, part.locations[name, corner], name)
    tensor: Tensor
    if len(shards) == 1 and (only := shards.get((0,) * len(shape))) and only.shape == shape:
        tensor = only
    else:
        pieces = [Piece(*each) for each in shards.items()]
        tensor = PiecedTensor(dtype, shape, pieces, f"{files.source}: tensor {name!r}")
        tensor.check()
        tensor.prefers_whole = True  # so that each shard is read and checked in one pass
        for shard in shards.values():
            shard.whole = tensor
    tensor.origin = _TORCH
    return tensor


class _Branch(dict[Any, Any]):
    """The nesting that the planner flattened. An integer in a path is a position in a list."""

    def put(self, path: Any, node: Tree) -> None:
        if type(path) is not tuple or not 0 < len(path) <= MAX_DEPTH or not {str, int}.issuperset(map(type, path)):
            raise ValueError("a path is impossible")
        branch = self
        for key in path[:-1]:
            branch = branch.setdefault(key, _Branch())
            if type(branch) is not _Branch:
                break
        if type(branch) is not _Branch or path[-1] in branch:
            raise ValueError(f"two values lie at {path!r:.200}")
        branch[path[-1]] = node

    def build(self, gaps: Iterator[int]) -> Tree:
        """`gaps` counts those of the whole tree, since they take memory and no room in the file."""
        items = {key: child.build(gaps) if type(child) is _Branch else child for key, child in self.items()}
        if set(map(type, items)) == {int} and min(items) >= 0 and max(items) < len(items) + _MOST_GAPS:
            if max(itertools.islice(gaps, max(items) + 1 - len(items)), default=0) > _MOST_GAPS_IN_ALL:
                raise ValueError(f"its lists have more gaps than the limit of {_MOST_GAPS_IN_ALL:,}")
            return [items.get(index) for index in range(max(items) + 1)]
        return items
