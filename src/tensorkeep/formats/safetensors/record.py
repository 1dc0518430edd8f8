"""What safetensors has no place for: the tree, ties, origins and other dtypes, kept as one JSON string."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from ... import dtypes
from ...checkpoint import Checkpoint
from ...errors import damaged
from ...tensor import Origin, Tensor
from ...transfer import StoredTensor, scan
from ...tree import codec
from . import layout

KEY = "tensorkeep.tree"


class _Entry(msgspec.Struct, array_like=True, gc=False):
    key: str
    origin: int
    dtype: str
    shape: tuple[int, ...]


class _Record(msgspec.Struct):
    tree: Any
    metadata: Any
    extras: Any
    origins: list[Origin]
    tensors: list[_Entry]


def encode(checkpoint: Checkpoint) -> str:
    numbers = {id(tensor): number for number, tensor in enumerate(checkpoint.distinct.values())}
    origins: dict[Origin, int] = {}
    entries = [
        _Entry(layout.key_for(name), origins.setdefault(t.origin, len(origins)), dtypes.name(t.dtype), t.shape)
        for name, t in checkpoint.distinct.items()
    ]
    tree = codec.encode(checkpoint.tree, numbers)
    record = _Record(tree, codec.encode(checkpoint.metadata), codec.encode(checkpoint.extras), [*origins], entries)
    return msgspec.json.encode(record).decode()


def decode(text: str, stored: Mapping[str, StoredTensor], where: object) -> Checkpoint:
    record = msgspec.json.decode(text, type=_Record)
    tensors: list[Tensor] = []
    for entry in record.tensors:
        raw, dtype = stored[entry.key], dtypes.parse(entry.dtype)
        raw.origin = record.origins[entry.origin]
        if dtypes.is_string(dtype):
            tensors.append(layout.as_strings(raw, dtype, entry.shape, where, entry.key))
            continue
        if dtype is not raw.dtype or entry.shape != raw.shape:
            if Tensor(dtype, entry.shape).nbytes != raw.nbytes or min(entry.shape, default=0) < 0:
                raise damaged(where, f"the shape recorded for tensor {entry.key!r} does not fit its size")
            raw.dtype, raw.shape = dtype, entry.shape
        tensors.append(raw)
    tree = codec.decode(record.tree, tensors)
    checkpoint = Checkpoint(tree, codec.decode(record.metadata), extras=codec.decode(record.extras))
    if len(tensors) < len(stored):  # the second copies of ties, which only other readers use
        used = {entry.key for entry in record.tensors}
        checkpoint.audits.append(lambda: scan(tensor for key, tensor in stored.items() if key not in used))
    return checkpoint
