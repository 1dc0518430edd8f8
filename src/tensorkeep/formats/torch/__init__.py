"""What `torch.save` and `torch.jit.save` write, in every generation, and Hugging Face's shards of it."""

from __future__ import annotations

import re

from ...checkpoint import Checkpoint
from ...errors import CheckpointError, damaged
from ...tree import untagged
from ..containers import zip
from ..safetensors.shards import SUFFIX, Index
from ..source import Source
from . import archive, legacy
from .writer import write

__all__ = ["SINGLE_FILE", "read", "recognise", "write"]

SINGLE_FILE = True
_FIRST_MEMBER = re.compile(rb"[^/]*/(data\.pkl|data/\d+)")
_SHARD = re.compile(rb'\.(bin|pt|pth)"')


def _is_index(source: Source) -> bool:
    if source.is_file and source.place.name.endswith(".bin" + SUFFIX):
        return True
    is_json = source.head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    return is_json and b'"weight_map"' in source.head and bool(_SHARD.search(source.head))


def recognise(source: Source) -> bool:
    first = zip.first_name(source.head)
    if b"/" not in first:
        return legacy.is_stream(source.head) or legacy.is_tar(source.head) or _is_index(source)
    try:
        return bool(_FIRST_MEMBER.fullmatch(first)) or archive.folder_of(zip.read_members(source.file)) is not None
    except CheckpointError:
        return False


def read(source: Source) -> Checkpoint:
    return _read_shards(source) if _is_index(source) else _read_file(source)


def _read_file(source: Source) -> Checkpoint:
    if source.head.startswith(zip.MAGIC):
        checkpoint = archive.read(source.file)
    elif legacy.is_tar(source.head):
        checkpoint = legacy.read_tar(source.file)
    elif legacy.is_stream(source.head):
        checkpoint = legacy.read_stream(source.file)
    else:
        raise damaged(source, f"it starts with {source.head[:16]!r}, as no file from torch.save does")
    for name, tensor in checkpoint.distinct.items():
        if hasattr(tensor, "name"):  # for errors, in place of its storage's number
            tensor.name = name
    return checkpoint


def _read_shards(source: Source) -> Checkpoint:
    index: Index = source.json(Index)
    shards, audits = {}, []
    for name in dict.fromkeys(index.weight_map.values()):
        member = source.at(source.member(name))
        if not member.is_file:
            raise damaged(source, f"its file {name!r} is missing")
        shard = _read_file(member)
        shards[name] = untagged(shard.tree)
        audits += shard.audits
        if type(shards[name]) is not dict:
            raise damaged(source, f"its file {name!r} holds no state_dict")
    state = {}
    for key, name in index.weight_map.items():
        if key not in shards[name]:
            raise damaged(source, f"it puts tensor {key!r} in {name!r}, which does not have it")
        state[key] = shards[name][key]
    for items in shards.values():  # as in transformers, a tensor that the index leaves out still counts
        state.update({key: node for key, node in items.items() if key not in state})
    checkpoint = Checkpoint(state, index.metadata)
    checkpoint.audits += audits
    return checkpoint
