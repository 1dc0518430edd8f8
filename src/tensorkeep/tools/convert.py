"""Writing a checkpoint in another format."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from .. import formats
from ..api.opening import Readable, StrPath, open, retrying
from ..api.saving import Destination, SaveInfo
from ..checkpoint import Checkpoint
from ..errors import MissingNameError
from ..stores import locate
from ..transfer import background
from ..transfer.buffers import collector_paused
from .casting import cast
from .trees import refuse_nothing

_READING = ("format", "select", "include", "exclude", "strip_prefix", "add_prefix", "rename", "dtypes", "rank")


class Conversion:
    """The options of a tool that reads and writes, dealt to its sources and to its target."""

    def __init__(
        self,
        target: StrPath,
        /,
        to: str | None = None,
        compress: bool = False,
        metadata: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._reading = {name: options.pop(name) for name in _READING if name in options}
        writer = formats.for_writing(locate(target), to, {}).module.write
        if "step" in options and "step" not in inspect.signature(writer).parameters:
            self._reading["step"] = options.pop("step")
        self._destination = Destination(target, to, compress, options)
        self._metadata = None if metadata is None else self._destination.checkpoint({}, metadata).metadata

    def open(self, source: Readable) -> Checkpoint:
        checkpoint = open(source, **self._reading)
        step = self._destination.options.get("step")
        if step is not None and checkpoint.format == self._destination.format.name:
            checkpoint.close()  # both ends have steps, so the one that is written is the one to read
            checkpoint = open(source, step=step, **self._reading)
        try:
            refuse_nothing(self._reading, checkpoint)
        except MissingNameError:
            checkpoint.close()
            raise
        # A run's metrics and random states belong in a copy of a step, but not in an export of one part.
        is_whole = not (self._reading.get("select") or self._reading.get("include"))
        checkpoint.extras = {key: value for key, value in checkpoint.extras.items() if key == "run" and is_whole}
        return checkpoint

    def write(self, checkpoint: Checkpoint, **details: Any) -> SaveInfo:
        if self._metadata is not None:
            checkpoint.metadata = self._metadata
        background.settle(self._destination.place.key)
        info = self._destination.write(checkpoint)
        return dataclasses.replace(info, details={**info.details, **details})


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
    conversion = Conversion(target, to, compress, metadata, **options)

    def write() -> SaveInfo:
        with collector_paused(), conversion.open(source) as checkpoint:
            return conversion.write(cast(checkpoint, dtype))

    return retrying(write)
