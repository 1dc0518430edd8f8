"""What a checkpoint holds, from its index alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .. import dtypes
from ..checkpoint import Checkpoint
from ..tensor import Shape


@dataclass(slots=True)
class Entry:
    dtype: str
    shape: Shape
    parameters: int
    #: For a tensor that is decoded on reading, its size in the file.
    nbytes: int
    #: The type in the file, such as 'Q4_0', where it is not `dtype`.
    stored_as: str | None
    #: The first name of a tie.
    tied_to: str | None


@dataclass(frozen=True)
class Summary:
    """Totals count a tie once."""

    path: str
    format: str
    parameters: int
    nbytes: int
    #: Bytes by stored type, largest first.
    dtypes: dict[str, int]
    metadata: dict[str, Any]
    tensors: dict[str, Entry]
    values: dict[str, Any]


def summarize(checkpoint: Checkpoint) -> Summary:
    first: dict[int, str] = {}
    entries: dict[str, Entry] = {}
    by_type: dict[str, int] = {}
    parameters = 0
    for name, tensor in checkpoint.tensors.items():
        stored_as, nbytes = tensor.stored_as or (None, tensor.nbytes)
        entry = Entry(dtypes.name(tensor.dtype), tensor.shape, tensor.size, nbytes, stored_as, first.get(id(tensor)))
        entries[name] = entry
        if entry.tied_to is None:
            first[id(tensor)] = name
            parameters += entry.parameters
            by_type[stored_as or entry.dtype] = by_type.get(stored_as or entry.dtype, 0) + nbytes
    by_type = dict(sorted(by_type.items(), key=lambda item: -item[1]))
    path, total = checkpoint.path, sum(by_type.values())
    return Summary(
        path, checkpoint.format, parameters, total, by_type, checkpoint.metadata, entries, checkpoint.plain_values
    )
