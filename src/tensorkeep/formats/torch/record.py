"""What torch's safe loader has no place for, kept as JSON in a member that torch ignores.

It holds the exact tree, the tensors' origins and the metadata. It counts only beside the pickle that it was
written with, so a tool that edits `data.pkl` is not overruled.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec
from xxhash import xxh3_128_hexdigest

from ... import dtypes
from ...checkpoint import Checkpoint
from ...errors import parsing
from ...tensor import Origin
from ...tree import codec
from ..containers.zip import Member

NAME = "tensorkeep.json"


class _Record(msgspec.Struct):
    pickle_xxh3: str
    tree: Any
    metadata: Any
    extras: Any
    origins: list[Origin]
    #: The origin, dtype and shape of each storage, in order.
    tensors: list[tuple[int, str, tuple[int, ...]]]


def encode(checkpoint: Checkpoint, pickled: bytes) -> bytes:
    tensors = checkpoint.distinct.values()
    origins: dict[Origin, int] = {}
    entries = [(origins.setdefault(t.origin, len(origins)), dtypes.name(t.dtype), t.shape) for t in tensors]
    tree = codec.encode(checkpoint.tree, {id(tensor): number for number, tensor in enumerate(tensors)})
    metadata, extras = codec.encode(checkpoint.metadata), codec.encode(checkpoint.extras)
    return msgspec.json.encode(_Record(xxh3_128_hexdigest(pickled), tree, metadata, extras, [*origins], entries))


def read(members: Mapping[str, Member], folder: str) -> Checkpoint | None:
    member = members.get(folder + NAME)
    if member is None:
        return None
    with parsing(member.place, f"its member {NAME!r}", msgspec.DecodeError):
        record = msgspec.json.decode(member.content(), type=_Record)
        if record.pickle_xxh3 != xxh3_128_hexdigest(members[folder + "data.pkl"].content()):
            return None
        tensors = []
        for number, (origin, name, shape) in enumerate(record.tensors):
            dtype = dtypes.parse(name)
            if dtypes.is_string(dtype):
                raise ValueError("it lists a tensor of strings")
            tensors.append(members[f"{folder}data/{number}"].tensor(0, dtype, shape, f"data/{number}"))
            tensors[-1].origin = record.origins[origin]
        tree = codec.decode(record.tree, tensors)
        return Checkpoint(tree, codec.decode(record.metadata), extras=codec.decode(record.extras))
