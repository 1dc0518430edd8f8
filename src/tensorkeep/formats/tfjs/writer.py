"""Writing a model. Its files get names that nothing has, and replacing the JSON commits them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

import msgspec

from ... import dtypes, transfer
from ...checkpoint import Checkpoint
from ...errors import UnsupportedError, UsageError, some
from ...stores import Place, Writer
from ...tensor import BufferTensor, Tensor
from ...tree.naming import matcher
from .. import fitting
from ..attempt import Attempt, attempt
from ..fitting import parse_size
from ..occupied import refuse_other_format
from ..source import Source
from . import manifest, quantization, strings
from .manifest import Group, Rest, Weight
from .shards import Split

_MOST_SHARDS = 100_000


def write(
    checkpoint: Checkpoint,
    place: Place,
    *,
    max_shard_size: int | str | None = None,
    quantize: str | Mapping[str, str] | None = None,
) -> dict[str, Any]:
    metadata = dict(checkpoint.metadata)
    marked = metadata.pop(manifest.GROUPS, {})
    binary = metadata.pop(manifest.TOPOLOGY) if isinstance(metadata.get(manifest.TOPOLOGY), bytes) else None
    if manifest.WEIGHTS in metadata or not isinstance(marked, dict) or {*map(type, marked.values())} - {str}:
        raise UnsupportedError(
            f"{place}: the metadata may not hold {manifest.WEIGHTS!r}, which is made from the tensors, and "
            f"its {manifest.GROUPS!r} must map names to text. Pass metadata= without them."
        )
    fields: dict[str, Any] = {
        str(key): msgspec.Raw(fitting.metadata_json(value, place, key)) for key, value in metadata.items()
    }
    most = None if max_shard_size is None else max(1, parse_size(max_shard_size))
    weights, tensors = _prepare(checkpoint, place, quantize, marked)
    size = sum(tensor.nbytes for tensor in tensors)
    if most and size > most * _MOST_SHARDS:
        raise UsageError(f"{place}: {size:,} bytes would take over {_MOST_SHARDS:,} shards. Raise max_shard_size.")

    head = _head(place, binary is not None)
    if head != place:
        refuse_other_format(place, "tfjs")
    fitting.warn_of_losses(checkpoint, place, "TF.js", kept=None)
    with attempt(head, partial(_files_of, keeping=binary)) as current:
        paths, writer = _shards(current, size, most)
        with transfer.Stream(writer) as out:
            out.write_tensors(tensors)
        group = Group(paths, weights)
        if binary is None:
            entries = list(fields.items())
            # Where TF.js puts it, so that a model that it saved is written back as it was.
            entries.insert(int(next(iter(fields), None) == manifest.TOPOLOGY), (manifest.WEIGHTS, [group]))
            current.commit(msgspec.json.encode(dict(entries)))
        else:
            group.rest = Rest(_write_topology(current, binary), fields)
            current.commit(msgspec.json.encode([group]))
    has_json = metadata.get(manifest.TOPOLOGY) is not None
    return {
        "paths": [str(head.parent / group.rest.topology), str(head)] if group.rest else [str(head)],
        "topology_type": "JSON" if binary is None else "GraphDef",
        "topology_bytes": _size_in_js(fields[manifest.TOPOLOGY]) if has_json else len(binary or b""),
        "weight_specs_bytes": (_size_in_js if quantize else len)(msgspec.json.encode(weights)),
        "weight_data_bytes": size,
    }


def _chooser(quantize: str | Mapping[str, str] | None) -> Callable[[str], str | None]:
    """A function from a name to its stored type, if it has one. The first pattern that matches decides."""
    rules = quantize if isinstance(quantize, Mapping) else {} if quantize is None else {"*": quantize}
    kinds = [(matcher(glob), kind if isinstance(kind, str) else dtypes.of(kind).name) for glob, kind in rules.items()]
    if unknown := [kind for _, kind in kinds if kind not in quantization.KINDS]:
        raise UsageError(f"TF.js has no quantization {some(unknown)}. Choose from: {', '.join(quantization.KINDS)}.")
    return lambda name: next((kind for matches, kind in kinds if matches(name)), None)


def _prepare(
    checkpoint: Checkpoint, place: Place, quantize: str | Mapping[str, str] | None, marked: Mapping[str, str]
) -> tuple[list[Weight], list[Tensor]]:
    """The manifest's entries and what to write for each. Whatever can be refused is refused here."""
    kind_of = _chooser(quantize)
    named = fitting.tensors_of(
        checkpoint, place, "TF.js", manifest.DTYPES, lambda name, dtype: dtypes.is_float(dtype) and bool(kind_of(name))
    )
    tensors = list(named.values())
    weights = [Weight(name, t.shape, dtypes.name(t.dtype), None, marked.get(name)) for name, t in named.items()]
    found = {tensor.dtype for tensor in tensors}
    encoded = {dtype for dtype in found if fitting.is_text(dtype) or (quantize and dtypes.is_float(dtype))}

    def encode(index: int) -> None:
        weight, tensor = weights[index], tensors[index]
        if fitting.is_text(tensor.dtype):
            data = strings.encode(fitting.byte_strings(tensor.read(), place, weight.name))
            weight.dtype, tensors[index] = "string", BufferTensor(dtypes.BYTE, (len(data),), memoryview(data))
        elif kind := kind_of(weight.name):
            weight.dtype, weight.quantization = "float32", quantization.plan(tensor, kind, place, weight.name)
            tensors[index] = quantization.Codes(tensor, weight.quantization)

    transfer.run(encode, [index for index, t in enumerate(tensors) if t.dtype in encoded], transfer.workers.CORES)
    return weights, tensors


def _head(place: Place, is_bare: bool) -> Place:
    found = place.info()
    if place.name.lower().endswith(".json") and not (found and found.is_folder):
        return place
    # Readers of the folder prefer a model.json, so one that is there has to be the file that is replaced.
    if is_bare and not (found and found.is_folder and (place / manifest.MODEL).info()):
        return place / manifest.BARE
    return place / manifest.MODEL


def _shards(current: Attempt, size: int, most: int | None) -> tuple[list[str], Writer]:
    """The usual names, unless one is taken: the old files must stand until the commit."""
    taken = set(current.folder.names())
    if most is None or not size:
        name = f"weights-{current.id}.bin" if "weights.bin" in taken else "weights.bin"
        return [name], current.create(name, size)
    count = -(-size // most)
    names: Sequence[str] = [f"group1-shard{number}of{count}.bin" for number in range(1, count + 1)]
    if not taken.isdisjoint(names):
        names = [f"group1-{current.id}-{number}of{count}.bin" for number in range(1, count + 1)]
    is_local = current.folder.local_path is not None
    return list(names), Split(size, most, lambda number, length: current.create(names[number], length), is_local)


def _write_topology(current: Attempt, data: bytes) -> str:
    name = manifest.BINARY_TOPOLOGY
    if _holds(current.folder / name, data):
        return name
    if (current.folder / name).info():
        name = name.replace(".pb", f"-{current.id}.pb")
    with current.create(name, len(data)) as writer:
        writer.write_at(0, memoryview(data))
    return name


def _holds(place: Place, data: bytes | None) -> bool:
    found = place.info()
    return bool(data is not None and found and not found.is_folder and found.size == len(data) and place.read() == data)


def _files_of(head: Place, keeping: bytes | None) -> set[str]:
    """The files that go with a model's JSON, less a binary topology that the new model shares."""
    source = Source(head)
    try:
        old = manifest.parse(source)
    finally:
        source.close()
    names = {path for group in old.groups for path in group.paths} | {old.topology or ""}
    if old.topology == manifest.BINARY_TOPOLOGY and _holds(head.parent / old.topology, keeping):
        names.remove(old.topology)
    # Whatever else a damaged manifest names may be someone's own file.
    return {name for name in names if re.search(r"(\.bin|\.pb|shard\d+(of\d+)?)$", name)}


def _size_in_js(text: bytes | msgspec.Raw) -> int:
    """The length that JSON.stringify gives, which is what TF.js reports: it spells 1.0 as 1 and 1e-07 as 1e-7."""

    def spelt(literal: str) -> msgspec.Raw:
        number = Decimal(literal).normalize() or Decimal(0)
        return msgspec.Raw(format(number, "f" if -7 < number.adjusted() < 21 else "e").encode())

    return len(msgspec.json.encode(msgspec.json.Decoder(float_hook=spelt).decode(text)))
