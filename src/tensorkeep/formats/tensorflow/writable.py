"""What a writer is given: flat names, each with a tensor of a type that its format holds."""

from __future__ import annotations

import functools
from collections.abc import Collection

import msgspec

from ... import dtypes
from ...checkpoint import Checkpoint
from ...dtypes import DType
from ...errors import UnsupportedError
from ...tensor import Tensor
from .. import fitting
from . import protos


class Entry(msgspec.Struct, gc=False):
    name: str
    key: bytes
    type: protos.Type
    tensor: Tensor


def refuse(where: object, format: str, name: str, cause: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(
        f"{where}: {format} cannot hold {name!r}, which {cause}. {remedy}, or leave it out with exclude= (--exclude)."
    )


@functools.cache
def _type_for(dtype: DType) -> protos.Type:
    return protos.STRING if fitting.is_text(dtype) else protos.BY_NAME[dtypes.name(dtype)]


def entries(checkpoint: Checkpoint, where: object, format: str, holds: Collection[str]) -> list[Entry]:
    """Every leaf in order. `holds` names the format's types."""
    quantized = checkpoint.metadata.get(protos.QUANTIZED)
    plain = [name for name in holds if name != "string" and name[0] != "q"]
    found = []
    for name, tensor in fitting.tensors_of(checkpoint, where, format, plain).items():
        # The empty name is the header's, and a name that starts with NUL would be taken for a slice.
        if not name or name[0] == "\0":
            raise refuse(where, format, name, "is not a possible name", "Change it with rename= (--rename)")
        type = _type_for(tensor.dtype)
        if isinstance(quantized, dict) and quantized.get(name) == f"q{type.name}" and quantized[name] in holds:
            type = protos.BY_NAME[quantized[name]]
        found.append(Entry(name, name.encode(), type, tensor))
    # The note of quantized types is kept if the format has each of them.
    has_types = isinstance(quantized, dict) and all(str(type) in holds for type in quantized.values())
    fitting.warn_of_losses(checkpoint, where, format, [protos.QUANTIZED] * has_types)
    return found
