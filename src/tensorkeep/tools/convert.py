"""Writing a checkpoint in another format."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from .. import formats
from ..api.opening import Readable, StrPath, open, retrying
from ..api.saving import Destination, SaveInfo
from ..checkpoint import Checkpoint
from ..stores import locate
from ..transfer.buffers import collector_paused
from .casting import cast

_READING = ("format", "select", "include", "exclude", "strip_prefix", "add_prefix", "rename", "dtypes")


class Conversion:
    """The options of a tool that reads and writes, dealt to its sources and to its target."""

    def __init__(self, target: StrPath, to: str | None, compress: bool, options: Mapping[str, Any]) -> None:
        writing = dict(options)
        self._reading = {name: writing.pop(name) for name in _READING if name in writing}
        writer = formats.for_writing(locate(target), to, {}).module.write
        if "step" in writing and "step" not in inspect.signature(writer).parameters:
            self._reading["step"] = writing.pop("step")
        self._destination = Destination(target, to, compress, writing)

    def open(self, source: Readable) -> Checkpoint:
        checkpoint = open(source, **self._reading)
        step = self._destination.options.get("step")
        if step is None or checkpoint.format != self._destination.format.name:
            return checkpoint
        checkpoint.close()  # both ends have steps, so the one that is written is the one to read
        return open(source, step=step, **self._reading)

    def write(self, checkpoint: Checkpoint, metadata: Mapping[str, Any] | None) -> SaveInfo:
        if metadata is not None:
            checkpoint.metadata = self._destination.checkpoint({}, metadata).metadata
        return self._destination.write(checkpoint)


def convert(
    source: Readable,
    target: StrPath,
    to: str | None = None,
    *,
    dtype: Any = None,
    compress: bool = False,
    metadata: Mapping[str, Any] | None = None,
    **options: Any,
) -> SaveInfo:
    """Stream `source` into `target`, in the format `to` or else that of its extension. They may be one path.

    `dtype` is a dtype for all tensors of its kind, a mapping from names or globs to dtypes, or a list of
    these. Floats are rounded, and a value that would overflow is an error. `options` are those of `open`
    and of the format's writer. After any failure, `target` is as it was.

    >>> convert("runs/gpt@best", "model.safetensors", select="model", dtype="bfloat16")
    """
    conversion = Conversion(target, to, compress, options)

    def write() -> SaveInfo:
        with collector_paused(), conversion.open(source) as checkpoint:
            return conversion.write(cast(checkpoint, dtype), metadata)

    return retrying(write)
