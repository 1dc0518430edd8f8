"""GGUF, the format of llama.cpp, in one file or split into several."""

from __future__ import annotations

import re

from ... import dtypes
from ...checkpoint import Checkpoint
from ...errors import UnsupportedError, damaged
from ...tensor import Tensor
from ...transfer import stored_tensor
from ..source import Source
from .header import MAGIC, Entry, Header
from .quantized import Quantized

_PLAIN = {0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64", 30: "bfloat16"}


def recognise(source: Source) -> bool:
    return source.head.startswith(MAGIC)


def read(source: Source) -> Checkpoint:
    parts = _parts(source, Header(source.file))
    tensors: dict[str, Tensor] = {}
    for part in parts:
        end = 0
        for entry in sorted(part.entries, key=lambda entry: (entry.offset, 0 not in entry.shape)):
            if entry.name in tensors or entry.offset < end or entry.offset % part.alignment:
                raise damaged(part.file.place, f"tensor {entry.name!r} repeats, overlaps another or is not aligned")
            tensor = tensors[entry.name] = _tensor(part, entry)
            end = entry.offset + (tensor.stored_as[1] if tensor.stored_as else tensor.nbytes)
    metadata = parts[0].metadata
    if len(parts) > 1 and metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise damaged(source, f"its parts hold {len(tensors):,} tensors, which is not the number that it states")
    return Checkpoint({entry.name: tensors[entry.name] for part in parts for entry in part.entries}, metadata)


def _parts(source: Source, header: Header) -> list[Header]:
    """Every part of a split model, whichever was named. Only their names lead from one to the next."""
    count = header.metadata.get("split.count", 0)
    if count in (0, 1):  # merging leaves a count of 0
        return [header]
    name = re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5}).*)", source.place.name, re.DOTALL)
    if name is None or int(name[4]) != count:
        raise damaged(source, f"it is one of {count!r:.20} parts, but its name does not end as '-00001-of-0000N.gguf'")
    parts = []
    for number in range(count):
        own = number + 1 == int(name[2])
        part = header if own else Header(source.open_member(f"{name[1]}{number + 1:05}{name[3]}"))
        if (part.metadata.get("split.no"), part.metadata.get("split.count")) != (number, count):
            raise damaged(part.file.place, f"it is not part {number + 1} of {count}, as its name says")
        parts.append(part)
    return parts


def _tensor(part: Header, entry: Entry) -> Tensor:
    offset = part.data + entry.offset
    if entry.type in _PLAIN:
        dtype = dtypes.parse(_PLAIN[entry.type])
        dtype = dtype.newbyteorder(">") if part.order == ">" else dtype
        return stored_tensor(part.file, offset, dtype, entry.shape, entry.name)
    if part.order == ">":
        raise UnsupportedError(
            f"{part.file.place}: tensor {entry.name!r} is quantized and big-endian. "
            "Convert the file with `gguf-convert-endian` first."
        )
    return Quantized(part.file, offset, entry)
