"""What a rank tells rank 0 during a save: what it has, and then where it has put its share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import msgspec
from xxhash import xxh3_128_digest

from .. import lazy, transfer
from ..checkpoint import Checkpoint
from ..formats.native import manifest, writer
from ..formats.safetensors import layout
from ..tensor import Origin, Shape, Tensor

#: The corner and the shape of a block of a tensor.
Box: TypeAlias = tuple[Shape, Shape]


class Outline(msgspec.Struct):
    """What is usually the same on many ranks, and is then decoded once."""

    tensors: list[tuple[str, str, Shape, int]]
    origins: list[Origin]


class Offer(msgspec.Struct):
    outline: bytes
    tree: bytes
    metadata: bytes
    extras: bytes
    #: The distinct parts that this rank has of its tensors: which whole copy each belongs to, and its blocks.
    parts: list[tuple[int, tuple[Box, ...]]]
    #: For each tensor, its place in `parts`.
    held: list[int]
    #: For each block, a checksum of its bytes; empty if no other rank can have that block.
    sums: list[bytes]


class Report(msgspec.Struct):
    files: list[manifest.DataFile]
    #: For each block of the rank's task: its file, offset, size and first checksum.
    places: list[tuple[int, int, int, int]]

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)


def blocks_of(checkpoint: Checkpoint) -> Mapping[str, Tensor]:
    """The blocks that this rank has, in the order of its offer, each by its name in a data file."""
    blocks: dict[str, Tensor] = {}
    for name, tensor in checkpoint.distinct.items():
        if type(tensor) is not lazy.Sharded:
            blocks[name] = tensor
            continue
        for corner, block in tensor.pieces:
            key = f"{name}@{','.join(map(str, corner))}"
            while key in checkpoint.distinct:
                key += "~"
            blocks[key], block.origin = block, tensor.origin
    return layout.as_bytes(blocks)


def offer(checkpoint: Checkpoint, blocks: Iterable[Tensor], rank: int, size: int) -> bytes:
    described = writer.describe(checkpoint)
    parts: dict[tuple[int, tuple[Box, ...]], int] = {}
    held, unique = [], []
    for tensor in checkpoint.distinct.values():
        if type(tensor) is lazy.Sharded:
            part = tensor.copy, tuple((corner, block.shape) for corner, block in tensor.pieces)
            unique += [tensor.holders == size] * len(tensor.pieces)
        else:
            part = ~rank, (((0,) * len(tensor.shape), tensor.shape),)
            unique.append(False)
        held.append(parts.setdefault(part, len(parts)))
    # Only content can tell a replica from a tensor that has the same name on every rank and its own values.
    sums = iter(transfer.sums_of_each([block for block, alone in zip(blocks, unique) if not alone]))
    outline = Outline([(e.name, e.dtype, e.shape, e.origin) for e in described.tensors], described.origins)
    spelt = map(msgspec.json.encode, (outline, described.tree, described.metadata, described.extras))
    digests = [b"" if alone else xxh3_128_digest(next(sums)) for alone in unique]
    return msgspec.msgpack.encode(Offer(*spelt, list(parts), held, digests))  # type: ignore[call-arg,arg-type]
