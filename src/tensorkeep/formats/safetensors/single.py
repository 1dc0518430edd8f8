"""Reading one safetensors file."""

from __future__ import annotations

import math
from typing import NamedTuple

import msgspec

from ... import dtypes, transfer
from ...errors import UnsupportedError, damaged, parsing
from ...stores import File
from ...tensor import NUMPY, Origin
from ...transfer import StoredTensor
from ...transfer.stored import check_shape
from . import layout

_FRAMEWORKS = {"pt": Origin("torch"), "flax": Origin("jax")}


class Contents(NamedTuple):
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]
    #: The header's checksum, if tensorkeep wrote the file.
    seal: str | None


def read_file(file: File) -> Contents:
    text = layout.read_header(file)
    seal = layout.check_seal(file, text)
    with parsing(file.place, "the safetensors header", msgspec.DecodeError):
        raw = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(raw.pop(layout.METADATA, b"null")) or {}
        if not isinstance(metadata, dict):
            raise ValueError("its metadata is not an object")
        entries = msgspec.json.decode(b"[%b]" % b",".join(raw.values()), type=list[layout.Entry])
        digests = layout.read_sums(text) if seal else b""
    sums = transfer.Sums(lambda: digests) if seal else None
    origin = _FRAMEWORKS.get(str(metadata.get("format")), NUMPY)
    tensors = dict.fromkeys(raw)
    offset, block, start = 0, 0, 8 + len(text)
    for name, entry in sorted(zip(raw, entries), key=lambda item: item[1].data_offsets):
        if entry.dtype not in layout.DTYPES:
            raise UnsupportedError(
                f"{file.place}: tensor {name!r} has the dtype {entry.dtype!r}, which is not known here. "
                "Upgrade tensorkeep, or save it in another dtype."
            )
        dtype, shape = dtypes.parse(layout.DTYPES[entry.dtype]), entry.shape
        if entry.dtype == "F4" and shape:
            shape = (*shape[:-1], shape[-1] // 2)
        if len(shape) > 8 or min(shape, default=1) < 1:
            check_shape(file.place, name, dtype, shape)
        nbytes = math.prod(shape) * dtype.itemsize
        if entry.data_offsets != (offset, offset + nbytes):
            cause = f"lies at {list(entry.data_offsets)}, but its size and neighbours put it at"
            raise damaged(file.place, f"tensor {name!r} {cause} {[offset, offset + nbytes]}")
        if start + offset + nbytes > file.size:
            raise file.cut(start + offset + nbytes, f"tensor {name!r}")
        tensors[name] = StoredTensor(dtype, shape, nbytes, file, start + offset, name, sums, block, origin)
        offset += nbytes
        block -= -nbytes // transfer.BLOCK
    if start + offset != file.size:
        raise damaged(file.place, f"it has {file.size - start - offset:,} bytes after its last tensor")
    if not seal:  # a tool that rewrote the file may have copied our keys, which no longer describe it
        metadata = {key: value for key, value in metadata.items() if not key.startswith("tensorkeep.")}
    metadata.pop(layout.SEAL, None)
    metadata.pop(layout.SUMS, None)
    return Contents(tensors, metadata, seal)  # type: ignore[arg-type]
