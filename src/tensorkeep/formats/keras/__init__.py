"""Keras: `.keras` archives, HDF5 files of weights or whole models, and sharded weights."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

import msgspec

from ...checkpoint import Checkpoint
from ...errors import UnsupportedError, damaged, parsing
from ...stores import File
from ...tree import leaves
from ..source import Source

_HDF5 = b"\x89HDF\r\n\x1a\n"
_ZIP = b"PK\3\4"
_WEIGHTS = "model.weights.h5"
_INDEX = ".weights.json"
_SIDE_FILES = ("metadata.json", "config.json")


class _Index(msgspec.Struct):
    #: From a group to the shard or shards that hold its datasets.
    weight_map: dict[str, str | list[str]]
    metadata: dict[str, Any] = {}


def _is_hdf5(head: bytes) -> bool:
    return any(head.startswith(_HDF5, at) for at in (0, 512, 1024, 2048))  # a user's block may come first


def _index_of(source: Source) -> Source:
    """`save_weights("x.weights.h5", max_shard_size=...)` writes x.weights.json and no file of that name."""
    if source.info is None and source.place.name.endswith(".weights.h5"):
        return source.at(source.place.parent / (source.place.name.removesuffix(".h5") + ".json"))
    return source


def recognise(source: Source) -> bool:
    source = _index_of(source)
    head = source.head
    if head.startswith(_ZIP):
        from ..containers import zip

        first = zip.first_name(head).decode(errors="replace")
        if first not in (*_SIDE_FILES, _WEIGHTS) and not first.startswith("assets/"):
            return False
        return _WEIGHTS in zip.read_members(source.file)
    is_index = b'"weight_map"' in head and b'.weights.h5"' in head
    return _is_hdf5(head) or is_index or (source.is_file and source.place.name.endswith(_INDEX))


def read(source: Source) -> Checkpoint:
    source = _index_of(source)
    if source.head.startswith(_ZIP) or (source.place.name.endswith(".keras") and not _is_hdf5(source.head)):
        return _read_archive(source)
    if not _is_hdf5(source.head) and (source.place.name.endswith(".json") or b'"weight_map"' in source.head):
        return _read_shards(source)
    return _read_hdf5(source, source.file)


def _read_hdf5(source: Source, file: File) -> Checkpoint:
    from .hdf5 import Hdf5  # `recognise` is shown every unknown file, and has no use for it

    opened = Hdf5(file, source.closers)
    metadata: dict[str, Any] = {name: text for name, text in opened.attributes.items() if text is not None}
    for name in [name for name in metadata if name.endswith("_config")]:
        with suppress(ValueError):
            metadata[name] = json.loads(metadata[name])  # Keras writes NaN and Infinity, which msgspec refuses
    return Checkpoint(opened.tree, metadata)


def _read_archive(source: Source) -> Checkpoint:
    from ..containers import zip

    members = zip.read_members(source.file)
    if _WEIGHTS not in members:
        if "model.weights.npz" in members:
            raise UnsupportedError(f"{source} keeps its weights as model.weights.npz. Unzip it and open that file.")
        raise damaged(source, f"the archive has no {_WEIGHTS}")
    side = {}
    for name in [name for name in _SIDE_FILES if name in members]:
        with parsing(source, f"its {name}"):
            side[name] = json.loads(members[name].content())
    checkpoint = _read_hdf5(source, members[_WEIGHTS])
    checkpoint.metadata.update(side.get("metadata.json", {}))
    if "config.json" in side:
        checkpoint.metadata["model_config"] = side["config.json"]
    if not checkpoint.tensors:  # then no read would check the structure that says so
        members[_WEIGHTS].verify()
    checkpoint.audits += [member.verify for member in members.values()]
    return checkpoint


def _read_shards(source: Source) -> Checkpoint:
    index: _Index = source.json(_Index)
    groups = {group: [names] if isinstance(names, str) else names for group, names in index.weight_map.items()}
    files = dict.fromkeys(name for names in groups.values() for name in names)
    shards = {name: leaves(_read_hdf5(source, source.open_member(name)).tree) for name in files}
    held = {(path.rpartition("/")[0], name) for name, tensors in shards.items() for path in tensors}
    for group, names in groups.items():
        if missing := [name for name in names if (group.strip("/"), name) not in held]:
            raise damaged(source, f"it puts {group!r} in {missing[0]!r}, which does not have it")
    tree: dict[str, Any] = {}
    for tensors in shards.values():
        for path, tensor in tensors.items():
            *above, last = path.split("/")
            branch = tree
            for key in above:
                branch = branch.setdefault(key, {})
                if not isinstance(branch, dict):
                    raise damaged(source, f"its shards disagree on whether {key!r} is a group")
            if branch.setdefault(last, tensor) is not tensor:
                raise damaged(source, f"tensor {path!r} is in two of its shards")
    return Checkpoint(tree, index.metadata)
