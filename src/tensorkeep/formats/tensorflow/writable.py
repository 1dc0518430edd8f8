"""What a writer is given: flat names, each with a tensor of a type that its format holds."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from ... import dtypes
from ...checkpoint import Checkpoint
from ...dtypes import DType
from ...errors import UnsupportedError
from ...tensor import Tensor, from_array
from . import protos

_PLAIN = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128, str: object, bytes: object}


class Entry(NamedTuple):
    name: str
    key: bytes
    type: protos.Type
    tensor: Tensor


def refuse(where: object, format: str, name: str, cause: str, remedy: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"{where}: {format} cannot hold {name!r}, which {cause}. "
        f"{remedy + ', or leave' if remedy else 'Leave'} it out with exclude= (--exclude)."
    )


def _scalar(value: Any) -> Tensor | None:
    if isinstance(value, np.generic):
        return from_array(np.asarray(value))
    if type(value) not in _PLAIN or (type(value) is int and not -(1 << 63) <= value < 1 << 63):
        return None
    return from_array(np.array(value, _PLAIN[type(value)]))


def entries(checkpoint: Checkpoint, where: object, format: str, holds: Collection[str]) -> list[Entry]:
    """Every leaf in order, with numbers and strings as scalars. `holds` names the format's types."""
    quantized = checkpoint.metadata.get(protos.QUANTIZED)
    types: dict[DType, protos.Type] = {}
    found = []
    for name, leaf in checkpoint.leaves.items():
        tensor = leaf if isinstance(leaf, Tensor) else _scalar(leaf)
        if tensor is None:
            raise refuse(where, format, name, f"is a plain {type(leaf).__name__}", "Make it an array")
        # The empty name is the header's, and a name that starts with NUL would be taken for a slice.
        if not name or name[0] == "\0":
            raise refuse(where, format, name, "is not a possible name", "Change it with rename= (--rename)")
        if (kind := types.get(tensor.dtype)) is None:
            spelling = "string" if tensor.dtype.kind in "OSUT" else dtypes.name(tensor.dtype)
            if spelling not in holds:
                raise refuse(where, format, name, f"has the dtype {spelling}", "Cast it (--dtype)")
            kind = types[tensor.dtype] = protos.BY_NAME[spelling]
        if isinstance(quantized, dict) and quantized.get(name) == f"q{kind.name}" and quantized[name] in holds:
            kind = protos.BY_NAME[quantized[name]]
        found.append(Entry(name, name.encode(), kind, tensor))
    return found
