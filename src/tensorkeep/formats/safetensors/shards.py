"""Hugging Face shards: several safetensors files and an index that says which holds each name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec
from xxhash import xxh3_128_hexdigest

from ...checkpoint import Checkpoint
from ...errors import damaged
from ...stores import Place
from ...tensor import Tensor
from ...transfer import StoredTensor
from ...transfer.workers import THREADS, batches, ordered
from ..attempt import attempt
from ..source import Source
from . import layout, record
from .single import read_file

SUFFIX = ".index.json"


class Index(msgspec.Struct, kw_only=True):
    metadata: dict[str, Any] | None = None
    weight_map: dict[str, str]


def _seal(text: str, seals: list[str | None]) -> str:
    """Binds the index to the very shards that were written with it."""
    return xxh3_128_hexdigest((text + "".join(sorted(map(str, seals)))).encode())


def read(source: Source) -> Checkpoint:
    with source.unchanged():
        return _read(source, source.json(Index))


def _read(source: Source, index: Index) -> Checkpoint:
    names = list(dict.fromkeys(index.weight_map.values()))
    ahead = 1 if source.place.local_path else THREADS  # each header is a round trip or two on a remote store
    shards = dict(zip(names, ordered(lambda name: read_file(source.open_member(name)), names, ahead)))
    tensors: dict[str, StoredTensor] = {}
    for name, shard in index.weight_map.items():
        if name not in shards[shard].tensors:
            raise damaged(source, f"it puts tensor {name!r} in {shard!r}, which does not have it")
        tensors[name] = shards[shard].tensors[name]
    own = dict(index.metadata or {})
    text, seal = own.pop(record.KEY, None), own.pop(layout.SEAL, None)
    seals = [contents.seal for contents in shards.values()]
    if (text or seal) and all(seals):
        if not isinstance(text, str) or seal != _seal(text, seals):
            raise damaged(source, "it fails its checksum, or its shards come from different saves")
        return record.decode(text, tensors, source)
    metadata = {}
    for contents in shards.values():
        metadata.update(contents.metadata)
        # As in transformers, a tensor that the index leaves out still counts.
        tensors.update({name: tensor for name, tensor in contents.tensors.items() if name not in tensors})
    return Checkpoint(tensors, {**own, **metadata})


def files_of(index: Place) -> set[str]:
    with Source(index) as source:
        return {name for name in source.json(Index).weight_map.values() if name.endswith(".safetensors")}


def write(head: Place, tensors: Mapping[str, Tensor], metadata: dict[str, str], text: str, most: int) -> None:
    groups = batches(tensors.items(), lambda item: item[1].nbytes, most)
    shards = [layout.Layout(dict(group), metadata, head) for group in groups]
    stem = head.name.removesuffix(SUFFIX).removesuffix(".safetensors")
    numbers = [f"{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    with attempt(head, files_of) as current:
        names = [f"{stem}-{number}" for number in numbers]
        if not set(names).isdisjoint(current.folder.names()):  # the old shards stand until the commit
            names = [f"{stem}-{current.id}-{number}" for number in numbers]
        for name, shard in zip(names, shards):
            shard.write(current.create(name, shard.size))
        own = {
            "total_size": sum(tensor.nbytes for tensor in tensors.values()),
            layout.SEAL: _seal(text, [shard.seal for shard in shards]),
            record.KEY: text,
        }
        weight_map = {layout.key_for(key): name for name, group in zip(names, groups) for key, _ in group}
        current.commit(msgspec.json.format(msgspec.json.encode(Index(metadata=own, weight_map=weight_map))))
