"""Choosing the step's file, and finding out the dtypes that it does not record."""

from __future__ import annotations

import errno
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

import msgspec

from ... import dtypes
from ...checkpoint import Checkpoint
from ...dtypes import DType
from ...errors import CheckpointWarning, NotFoundError, StorageError, UsageError, damaged, parsing, some
from ...tensor import Shape, Tensor
from ...transfer.stored import check_shape
from ..source import Source
from . import document, layout, packing
from .document import Text
from .packing import Packed

_BOM = rb"(?:\xef\xbb\xbf)?"
_META = re.compile(_BOM + rb'\s*\{\s*(?:"gs"\s*:|\}\s*\Z)')
_START = re.compile(_BOM + rb"""(?:\s|---|\{|[#%].*+)*+["']?(?:variables|global_step|tensorkeep)["']?\s*:""")
_STEP_FILE = re.compile(r"model-(?:(-?\d{1,30})-)?\.ckpt")
_DAMAGE = "Copy it again or go back to an earlier checkpoint."


class _Meta(msgspec.Struct):
    gs: int | None = None


class _Variable(msgspec.Struct, gc=False):
    shape: Shape
    data: Any
    dtype: str | None = None


class _Own(msgspec.Struct):
    """What tensorkeep adds. TensorStream passes over it."""

    count: int
    #: The fingerprint of the graph that was saved with the variables.
    graph: str = ""
    metadata: str = "{}"


class _Document(msgspec.Struct):
    variables: dict[Any, _Variable]
    global_step: Any = None
    tensorkeep: _Own | None = None


def recognise(source: Source) -> bool:
    if source.is_folder:
        if layout.META in source.names and _META.match(source.at(source.place / layout.META).head):
            return True
        return any(_is_checkpoint(source.at(source.place / name)) for name in list(_steps(source).values())[:2])
    if source.info is None:
        with suppress(StorageError):
            return any(_is_checkpoint(source.at(source.folder / name)) for name in list(_steps(source).values())[:2])
    return _is_checkpoint(source) or (source.place.name == layout.META and bool(_META.match(source.head)))


def _is_checkpoint(source: Source) -> bool:
    return bool(_START.match(source.head)) and (b"variables" in source.head or b"tensorkeep:" in source.head)


def _steps(source: Source) -> dict[int | None, str]:
    """The files in a folder by step, or those that TensorStream 0.9.6 named by adding a step to this path."""
    pattern = _STEP_FILE if source.is_folder else re.compile(re.escape(source.place.name) + r"-(-?\d{1,30})")
    found = filter(None, map(pattern.fullmatch, source.names if source.is_folder else source.folder.names()))
    return {int(each[1]) if each[1] else None: each[0] for each in found}


def _choose(source: Source, step: int | None) -> Source:
    meta = source.at(source.place / layout.META) if source.is_folder else source
    if meta.is_file and meta.place.name == layout.META:  # with no listing, which a web server cannot give
        name = layout.file_for(meta.json(_Meta).gs if step is None else step)
        if (chosen := source.at(source.folder / name)).is_file:
            return chosen
        if step is None:
            raise damaged(meta, f"it names the file {name!r}, which is missing (step= picks another)")
        source = source.at(source.folder)
    elif source.is_file and step is None:
        return source
    steps = _steps(source)
    if step is None and len(steps) == 1:
        (step,) = steps
    elif source.is_file and step not in steps:
        return source  # it may be that step itself
    elif step is None or step not in steps:
        lacks = "says of no step that it is the latest" if step is None else f"has no step {step}"
        have = some(sorted(each for each in steps if each is not None), 20) or "none"
        raise NotFoundError(f"{source} {lacks}. Its steps are: {have}. Pick one with step=.", errno.ENOENT)
    return source.at(source.folder / steps[step])


def read(source: Source, *, step: int | None = None, graph: bool = True) -> Checkpoint:
    step = None if step is None else layout.checked_step(step)
    chosen = _choose(source, step)
    with parsing(chosen, "the checkpoint", msgspec.ValidationError, msgspec.DecodeError):
        content = msgspec.convert(document.read(chosen.file), _Document, strict=False)
        own = content.tensorkeep
        metadata = msgspec.json.decode(own.metadata, type=dict[str, Any]) if own else {}
        in_folder = _STEP_FILE.fullmatch(chosen.place.name)
        saved = in_folder[1] if in_folder else content.global_step
        if saved not in (None, "", "~", "null"):
            metadata[layout.STEP_KEY] = int(saved)
    if own and own.count != len(content.variables):
        raise damaged(chosen, f"it was saved with {own.count:,} variables and has {len(content.variables):,}")
    if chosen is source and step not in (None, metadata.get(layout.STEP_KEY)):
        raise NotFoundError(f"{source} is not step {step}. To pick a step, give the folder.", errno.ENOENT)

    text = _graph(chosen, own) if graph and in_folder else None
    if text is not None:
        metadata[layout.GRAPH_KEY] = text
    declared = cache(partial(document.declared_dtypes, text, chosen.folder / layout.GRAPH)) if text else dict
    tensors = {}
    for key, variable in content.variables.items():
        name = key.decode() if isinstance(key, bytes) else key
        tensors[name] = _tensor(chosen, name, variable, {} if variable.dtype else declared())
    return Checkpoint(tensors, metadata)


def _graph(source: Source, own: _Own | None) -> str | None:
    """All of a folder's steps share one model.yaml, so ours say which graph they were saved with."""
    if own and not own.graph:
        return None
    file = source.at(source.folder / layout.GRAPH)
    with parsing(file, "the text"):
        text = file.side_file().decode().replace("\r\n", "\n") if file.is_file else None
    if own and text is not None and layout.fingerprint(text) != own.graph:
        message = f"{file} is not the graph that was saved with {source.place.name}, so the metadata leaves it out."
        warnings.warn(message, CheckpointWarning, stacklevel=2)
        return None
    return text


def _tensor(source: Source, name: str, variable: _Variable, declared: Mapping[str, str]) -> Tensor:
    if not isinstance(variable.data, str | Text):
        raise damaged(source, f"the data of variable {name!r} is not base64")
    packed = Packed(variable.data, source, name)
    shape = check_shape(source, name, dtypes.STRING, variable.shape)
    if Tensor(dtypes.BYTE, shape).nbytes > packed.most_bytes:
        raise damaged(source, f"variable {name!r} has too little data for the shape {list(shape)}")
    # What the files say comes first: a target of another dtype must be cast to, not reinterpreted as.
    dtype: DType | None
    if variable.dtype:
        said, remedy = variable.dtype, _DAMAGE
    elif name in declared:
        said, remedy = declared[name], f"If {layout.GRAPH} is another model's, pass graph=False and dtypes=."
    elif (dtype := source.dtype_for(name)) is not None:
        said = layout.NAMES.get(dtypes.name(dtype), dtypes.name(dtype))
        remedy = "Give the dtype that it was saved in with dtypes=."
    else:
        message = (
            f"{source} does not record the dtype of {name!r}, and no {layout.GRAPH} declares it. Give it with "
            f"dtypes=, such as dtypes='float32' or dtypes={{{name!r}: 'float32'}}, or restore into arrays."
        )
        return packing.Untyped(shape, UsageError(message))
    if (dtype := layout.STORED.get(said)) is None:
        message = f"{source}: {name!r} cannot be {said!r}, which TensorStream does not store. {remedy}"
        return packing.Untyped(shape, UsageError(message))
    if dtypes.is_string(dtype):
        return packing.strings(packed, shape)
    tensor = packing.Variable(packed, dtype, shape, remedy)
    return tensor if tensor.nbytes <= packed.most_bytes else packing.Untyped(shape, tensor.misfit("too few"))
