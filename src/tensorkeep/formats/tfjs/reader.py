"""Finding a model's JSON, and laying its weights over the shards."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ... import dtypes, transfer
from ...checkpoint import Checkpoint
from ...errors import DamagedCheckpointError, UnknownFormatError, UnsupportedError, damaged, some
from ...stores import File
from ...tensor import Shape, Tensor
from ...transfer.stored import StoredTensor, check_shape
from .. import by_extension, detect
from ..source import Source
from . import manifest, quantization, strings
from .manifest import Group, Weight
from .shards import Joined

_DTYPES = {name: dtypes.parse(name) for name in manifest.DTYPES}
_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*([\[{])")
_OBJECT_KEY = re.compile(rb'"(modelTopology|weightsManifest)"\s*:|"format"\s*:\s*"(graph|layers)-model"')
_GROUP_KEY = re.compile(rb'"paths"\s*:\s*\[|"weights"\s*:\s*\[\s*[{\]]')
#: How far into a JSON file, and into how many of a folder's, recognition looks.
_MOST_SEARCHED = 16 << 20
_MOST_CANDIDATES = 64


def recognise(source: Source) -> bool:
    if not source.is_folder:
        return _is_model(source, _MOST_SEARCHED)
    # A folder that holds other checkpoints too is not ours alone to claim.
    others = (name for name in source.names if by_extension(name) and not name.endswith((".json", ".bin", ".pb")))
    return not any(others) and bool(_models_in(source))


def _is_model(source: Source, most: int = 0) -> bool:
    start = _START.match(source.head)
    if start is None:
        return False
    if start[1] == b"[":
        return _GROUP_KEY.search(source.head) is not None
    if _OBJECT_KEY.search(source.head):
        return True
    return bool(most) and _OBJECT_KEY.search(source.file.read(0, min(most, source.file.size))) is not None


def _models_in(folder: Source) -> list[Source]:
    for name in (manifest.MODEL, manifest.BARE):
        if name in folder.names and _is_model(member := folder.at(folder.place / name), _MOST_SEARCHED):
            return [member]
    if any(name.endswith((".index.json", "pytorch_model.bin")) for name in folder.names):
        return []
    names = [name for name in folder.names if name.endswith(".json") and not name.startswith(".")]
    members = (folder.at(folder.place / name) for name in names[:_MOST_CANDIDATES])
    return [member for member in members if _is_model(member)]


def read(source: Source) -> Checkpoint:
    head, *others = _models_in(source) if source.is_folder else [source]
    if others:
        raise UnknownFormatError(
            f"{source} holds several models: {some((each.place.name for each in (head, *others)), 10)}. "
            "Name the one that you want."
        )
    groups, metadata, topology, is_bare = manifest.parse(head)
    if is_bare and not topology and manifest.BINARY_TOPOLOGY in source.names:
        topology = manifest.BINARY_TOPOLOGY
    with head.unchanged():
        files = _open_shards(head, groups)
        if topology:
            metadata = {manifest.TOPOLOGY: head.open_member(topology).read(), **metadata}
        tensors = _weights(head, groups, files)
    if marked := {weight.name: weight.group for group in groups for weight in group.weights if weight.group}:
        metadata[manifest.GROUPS] = marked
    return Checkpoint(tensors, metadata)


def claim(checkpoint: Checkpoint, others: Sequence[Source]) -> bool:
    """Take the first of two paths as the binary topology, unless it is a checkpoint with weights of its own."""
    if len(others) != 1 or not others[0].is_file or isinstance(checkpoint.metadata.get(manifest.TOPOLOGY), dict):
        return False
    (topology,) = others
    found = detect.recognise(topology, None)
    formats = [found] if found else by_extension(topology.place.name)
    if formats and "tf-graph" not in [format.name for format in formats]:
        return False
    checkpoint.metadata[manifest.TOPOLOGY] = topology.file.read()
    return True


def _open_shards(source: Source, groups: Sequence[Group]) -> dict[str, File]:
    files: dict[str, File] = {}

    def add(path: str) -> None:
        files[path] = source.open_member(path.lstrip("/"))  # TF.js joins even these to the folder

    paths = list(dict.fromkeys(path for group in groups for path in group.paths))
    transfer.run(add, paths, 1 if source.place.local_path else transfer.workers.THREADS)
    return files


def _weights(source: Source, groups: Sequence[Group], files: Mapping[str, File]) -> dict[str, Tensor]:
    """Each group starts at its own first file, so that spare bytes after one do not shift the next."""
    try:
        return {name: each for group in groups for name, each in _lay_out(source, group, files)[0].items()}
    except DamagedCheckpointError:
        # TF.js joins all the files, so a group may borrow from the one before. Only an exact fit shows that.
        whole = Group([path for group in groups for path in group.paths], [w for g in groups for w in g.weights])
        with suppress(DamagedCheckpointError):
            tensors, spare = _lay_out(source, whole, files)
            if not spare:
                return tensors
        raise


def _lay_out(source: Source, group: Group, files: Mapping[str, File]) -> tuple[dict[str, Tensor], int]:
    """The group's tensors, and the count of bytes left over."""
    if len(set(group.paths)) < len(group.paths):
        raise damaged(source, "a group of weights lists one file twice")
    shards = [files[path] for path in group.paths]
    file = shards[0] if len(shards) == 1 else Joined(source.place, shards)
    tensors: dict[str, Tensor] = {}
    plain: dict[tuple[str, Shape], Tensor] = {}  # one of each dtype and shape, as a model for the others
    offset = 0
    for weight in group.weights:
        name = weight.name
        if weight.quantization is None and (like := plain.get((weight.dtype, weight.shape))):
            tensor: Tensor = StoredTensor(like.dtype, like.shape, like.nbytes, file, offset, name)
            offset += like.nbytes
        else:
            tensor = _tensor(source, file, offset, weight)
            offset += tensor.stored_as[1] if tensor.stored_as else tensor.nbytes
            if type(tensor) is StoredTensor:
                plain[weight.dtype, weight.shape] = tensor
        if offset > file.size:
            raise damaged(
                source,
                f"tensor {name!r} ends at byte {offset:,}, but its files ({some(group.paths, 3)}) "
                f"have {file.size:,}, so one looks truncated",
            )
        tensors[name] = tensor
    return tensors, file.size - offset


def _tensor(source: Source, file: File, offset: int, weight: Weight) -> Tensor:
    name, how = weight.name, weight.quantization
    if weight.dtype == "string" and how is None:
        return strings.stored(file, offset, check_shape(source, name, dtypes.STRING, weight.shape), name)
    if weight.dtype not in (quantization.KINDS.get(how.dtype, ()) if how else _DTYPES):
        stored_as = f" stored as {how.dtype!r}" if how else ""
        raise UnsupportedError(
            f"{source}: tensor {name!r} is {weight.dtype!r}{stored_as}, which TF.js does not define. "
            "Convert the model again."
        )
    if how and how.dtype != "float16" and (how.min is None or how.scale is None):
        raise damaged(source, f"quantized tensor {name!r} lacks its min or its scale")
    dtype = _DTYPES[weight.dtype]
    shape, stored = check_shape(source, name, dtype, weight.shape), dtypes.parse(how.dtype) if how else dtype
    raw = StoredTensor(stored, shape, math.prod(shape) * stored.itemsize, file, offset, name)
    return quantization.Quantized(raw, dtype, how) if how else raw
