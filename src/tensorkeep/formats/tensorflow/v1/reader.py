"""Reading V1 files. Opening reads their metadata; a slice is looked up when it is first read."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ....checkpoint import Checkpoint
from ....dtypes import Array, DType
from ....errors import UnknownFormatError, damaged, parsing
from ....lazy import DecodedTensor, Piece
from ....tensor import Shape, Tensor
from ...containers import protobuf
from ...containers.table import Handle, Table
from ...source import Source
from .. import paths, protos, slices
from ..protos import PROTOS
from . import streamed
from .recent import Recent

# An element takes a byte at least, and Snappy shrinks that 22 times at most.
_MOST_EXPANSION = 32
_SMALL = 1 << 17


def read(source: Source) -> Checkpoint:
    source = paths.latest(source)
    files = [source] if source.is_file else paths.v1_files(source)
    if not files:
        raise UnknownFormatError(f"{source} is not a TensorFlow V1 checkpoint. Give its file or its shards' pattern.")
    if not source.is_file:
        paths.check_shards(source, files)
    shards = [_Shard(file) for file in files]
    found: dict[str, tuple[protos.Type, Shape, list[Piece]]] = {}
    for shard in shards:
        for name, type, shape, pieces in shard.tensors():
            if (known := found.setdefault(name, (type, shape, [])))[:2] != (type, shape):
                raise damaged(source, f"tensor {name!r} is there with two shapes or dtypes")
            known[2].extend(pieces)
    tensors = {
        name: slices.assemble(type.dtype, shape, pieces, source, name) for name, (type, shape, pieces) in found.items()
    }
    quantized = {name: type.name for name, (type, _, _) in found.items() if type.name[0] == "q"}
    checkpoint = Checkpoint(tensors, protos.metadata(source, quantized))
    checkpoint.audits += [partial(shard.table.read_block, shard.table.metaindex) for shard in shards]
    return checkpoint


def _read_block(table: Table, block: Handle) -> tuple[dict[bytes, bytes], int]:
    entries = dict(table.entries(block))
    return entries, sum(map(len, entries.values())) + 256 * len(entries)


class _Shard:
    def __init__(self, source: Source) -> None:
        self.where, self.table = source.place, Table(source.file)
        self.blocks = Recent(partial(_read_block, self.table))
        source.closers.append(self.blocks.clear)

    def block_of(self, key: bytes) -> Handle:
        return self.table.blocks[min(bisect.bisect_left(self.table.separators, key), len(self.table.blocks) - 1)]

    def tensors(self) -> Iterator[tuple[str, protos.Type, Shape, list[Piece]]]:
        data = self.blocks[self.block_of(b"")].get(b"") if self.table.blocks else None
        saved = PROTOS.parse("SavedTensorSlices", data or b"", self.where)
        if not saved.HasField("meta"):
            raise damaged(self.where, "it is a table without the metadata of a TensorFlow V1 checkpoint")
        protos.check_version(saved.meta.versions, self.where)
        layouts: dict[tuple[Any, ...], tuple[protos.Type, DType, Shape, list[slices.Slice]]] = {}
        for meta in saved.meta.tensor:
            name = protobuf.text(raw_name := meta.name)
            if (layout := layouts.get(alike := (meta.dtype, meta.shape, *meta.slices))) is None:
                type = protos.type_of(meta.dtype, self.where, name)
                shape = protos.parse_shape(meta.shape, type.dtype, self.where, name)
                parts = [slices.parse(data, shape, self.where, name) for data in meta.slices]
                layout = layouts[alike] = type, type.dtype, shape, parts
            type, dtype, shape, parts = layout
            pieces = [Piece(part.corner, self.piece(part.key(raw_name), type, dtype, part, name)) for part in parts]
            yield name, type, shape, pieces

    def piece(self, key: bytes, type: protos.Type, dtype: DType, part: slices.Slice, name: str) -> Tensor:
        count = math.prod(part.shape)
        tensor = _Listed(dtype, part.shape, count, self, key, type, name)
        if tensor.nbytes < _SMALL:
            return tensor
        block = self.block_of(key)
        if count > _MOST_EXPANSION * block.size:
            raise damaged(self.where, f"tensor {name!r} has the shape {list(part.shape)}, which its block cannot hold")
        decoded = DecodedTensor(dtype, part.shape, tensor.values)
        decoded.checked = True
        if type is protos.STRING:
            return decoded
        return streamed.Slice(self.table, block, key, type, name, decoded)


class _Listed(Tensor):
    """A slice that is read by reading all of its block."""

    checked = True
    prefers_whole = True

    def __init__(
        self, dtype: DType, shape: Shape, count: int, shard: _Shard, key: bytes, type: protos.Type, name: str
    ) -> None:
        self.dtype, self.shape, self.nbytes = dtype, shape, count * dtype.itemsize
        self.count, self.shard, self.key, self.type, self.name = count, shard, key, type, name

    def read_flat(self, start: int, out: Array) -> None:
        out[...] = self.values()[start : start + len(out)]

    def values(self) -> Array:
        shard, type = self.shard, self.type
        data = shard.blocks[shard.block_of(self.key)].get(self.key, b"")
        start = len(data) - self.nbytes
        if type.is_raw and start > 0 and data.endswith(protobuf.header(type.field, self.nbytes), 0, start):
            return np.frombuffer(data, self.dtype, self.count, start)
        with parsing(shard.where, f"tensor {self.name!r}"):
            values = protos.listed_values(PROTOS.parse("SavedTensorSlices", data, shard.where).data.data, type)
        if len(values) != self.count:
            raise damaged(shard.where, f"tensor {self.name!r} has {len(values):,} values, not {self.count:,}")
        return values
