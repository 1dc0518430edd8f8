"""From a database's records to tensors. A large tensor is several records, each with a run of its elements."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ... import lazy
from ...checkpoint import Checkpoint
from ...dtypes import STRING
from ...errors import damaged
from ...stores import File
from ...tensor import Tensor, from_array
from ...transfer.runs import Runs
from ..containers.lookalikes import Lookalikes
from ..containers.protobuf import SMALL, Walker, text
from . import schema
from .record import Chunk, Layers, parse, without_names


def read(records: Iterable[tuple[bytes, File, int, int]], where: object, *, checked: bool = False) -> Checkpoint:
    """`checked` says that the records have passed checksums."""
    #: By name, a finished tensor or the parts of a blob.
    tree: dict[str, Any] = {}
    notes: dict[str, dict[str, Any]] = {}
    walker, lookalikes, layers = None, Lookalikes(), Layers()
    for key, file, start, stop in records:
        if walker is None or walker.file is not file:
            walker = Walker(file)
        # The names inside the message count for nothing, as in Caffe2.
        name = text(key.partition(schema.SEPARATOR)[0])
        at, body, rest = without_names(walker.read(start, stop)) if 2 < stop - start <= SMALL else (0, b"", b"")
        if name not in tree and (tensor := lookalikes.find(body, file, start + at, name, rest)) is not None:
            tree[name], tensor.checked = tensor, checked
            continue
        part, note = (parse if stop - start <= SMALL else layers.parse)(walker, start, stop, name)
        if type(parts := tree.setdefault(name, [])) is not list:
            raise damaged(where, f"tensor {name!r} has a repeated chunk")
        parts.append(part)
        if note:
            notes[name] = note
        elif body and part.values.size == math.prod(part.shape):
            lookalikes.learn(body, start + at, _joined([part], name, where), rest)
    for name, value in tree.items():
        if type(value) is list:
            tree[name] = value = _whole(value, name, notes.get(name), where)
            if isinstance(value, Tensor):
                value.checked = checked
                if name in notes:
                    vars(value)[schema.NOTE] = notes[name]  # so that it survives renaming
    return Checkpoint(tree, {schema.NOTE + name: note for name, note in notes.items()})


def _whole(parts: list[Any], name: str, note: dict[str, Any] | None, where: object) -> Any:
    chunks = [part for part in parts if type(part) is Chunk]
    if len(chunks) == len(parts):
        tensor = _joined(chunks, name, where)
        return tensor.read().item() if note and note["type"] == schema.COUNTER else tensor
    assert note
    if chunks or sorted(part[:2] for part in parts) != [(index, len(parts)) for index in range(len(parts))]:
        raise damaged(where, f"blob {name!r} is there twice, or a part of it is missing")
    spans = [part[2] for part in sorted(parts, key=lambda part: part[0])]

    def contents() -> bytes:
        return b"".join(span.read() for span in spans)

    if note["type"] == schema.TEXT:
        return lazy.DecodedTensor(STRING, (), lambda: np.array(contents(), STRING))
    return contents()


def _joined(chunks: list[Chunk], name: str, where: object) -> Tensor:
    chunks.sort(key=lambda chunk: chunk.begin)
    first, end = chunks[0], 0
    for chunk in chunks:
        if (chunk.shape, chunk.values.dtype) != (first.shape, first.values.dtype):
            raise damaged(where, f"the chunks of tensor {name!r} disagree about its shape or dtype")
        if chunk.begin < end or (chunk is not first and not chunk.values.size):
            raise damaged(where, f"tensor {name!r} has a repeated chunk, at element {chunk.begin:,}")
        if chunk.begin > end:
            break
        end += chunk.values.size
    if end < math.prod(first.shape):
        raise damaged(where, f"tensor {name!r} is missing the chunk that starts at element {end:,}")
    if not end:
        tensor = from_array(np.empty(first.shape, first.values.dtype))
    elif len(chunks) > 1:
        tensor = Runs(first.values.dtype, first.shape, [chunk.values for chunk in chunks])
        if any(chunk.values.stored_as for chunk in chunks):
            tensor.stored_as = ("bfloat16", 2 * end)
    else:
        tensor = first.values
        tensor.shape = first.shape
    tensor.origin = first.origin
    return tensor
