"""Writing a state."""

from __future__ import annotations

import datetime
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import formats
from ..checkpoint import Checkpoint
from ..errors import UsageError
from ..formats import native
from ..frameworks import Capture
from ..run import history
from ..stores import Place, locate, memory
from ..transfer import background
from ..transfer.buffers import collector_paused
from ..tree import children, naming, untagged
from . import ranks
from .opening import StrPath

_NAMING = ("include", "exclude", "strip_prefix", "add_prefix", "rename")


@dataclass(frozen=True)
class SaveInfo:
    """What a save wrote. A format's own `details` can be read as attributes too."""

    path: str
    format: str
    tensors: int
    #: The size of the tensors' values, with ties counted once.
    nbytes: int
    seconds: float
    date: datetime.datetime
    details: Mapping[str, Any] = field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["details"][name]
        except KeyError:
            raise AttributeError(name) from None


class Destination:
    """Where and how to write, checked before any work is done."""

    def __init__(self, path: StrPath, format: str | None, compress: bool, options: Mapping[str, Any]) -> None:
        self.place: Place = locate(path)
        history.refuse_writing(self.place)
        self.options = {**options, "compress": True} if compress else dict(options)
        self._select = self.options.pop("select", None)
        self._naming = naming.Naming(**{key: self.options.pop(key) for key in _NAMING if key in self.options})
        self.format = formats.for_writing(self.place, format, self.options)

    def checkpoint(self, state: Any, metadata: Mapping[str, Any] | None, walk: Capture | None = None) -> Checkpoint:
        """The state as a checkpoint that shares its arrays' memory."""
        if metadata is None:
            metadata = state.metadata if isinstance(state, Checkpoint) else {}
        if not isinstance(metadata, Mapping):
            raise UsageError(f"metadata must be a dict, not a {type(metadata).__name__}.")
        tree = (walk or Capture()).tree(state)
        if self._select:
            tree = naming.select(tree, self._select, "The state")
        if (kept := self._naming.apply(tree, self.place)) is not tree and not untagged(kept) and children(tree):
            raise UsageError(f"{self.place}: include= and exclude= leave nothing to save. Check their spelling.")
        return Checkpoint(kept, Capture().plain(dict(metadata), "metadata"))

    def write(self, checkpoint: Checkpoint, earlier: Sequence[Place] = ()) -> SaveInfo:
        """`earlier` are a run's last steps, newest first, with which the native format shares files."""
        started = time.perf_counter()
        if self.format.name == "native":
            details = native.write_after(earlier, checkpoint, self.place, **self.options)
        else:
            details = formats.write(self.format, checkpoint, self.place, self.options)
        nbytes = sum(tensor.nbytes for tensor in checkpoint.distinct.values())
        return self.summary(len(checkpoint), nbytes, started, details)

    def summary(self, tensors: int, nbytes: int, started: float, details: Mapping[str, Any]) -> SaveInfo:
        seconds, now = time.perf_counter() - started, datetime.datetime.now(datetime.UTC)
        return SaveInfo(str(self.place), self.format.name, tensors, nbytes, seconds, now, details)

    def settle(self) -> None:
        """Wait for the saves that are on their way here, and raise the error of any that failed unheard."""
        background.settle(self.place.key)
        background.raise_failure()


def save(
    path: StrPath,
    state: Any,
    *,
    format: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    compress: bool = False,
    group: Any = None,
    timeout: float | None = None,
    **options: Any,
) -> SaveInfo:
    """Write `state` and return once it is on disk. After any failure, `path` holds the old checkpoint or the new.

    The format follows the extension, and is native without a known one. `options` are the naming options
    of `open` and those of the format's writer.

    The call is collective if the state has tensors that are sharded across processes, or if `group` is a process
    group or True. Ranks wait `timeout` seconds for each other to arrive.

    >>> save("final", {"model": model, "optimizer": optimizer, "step": 7})
    """
    destination = Destination(path, format, compress, options)
    if ranks.may_be_collective(group):
        from ..distributed import saving

        return saving.save(destination, state, metadata, group, timeout)
    destination.settle()
    with collector_paused():
        return destination.write(destination.checkpoint(state, metadata))


def dumps(state: Any, format: str = "safetensors", **options: Any) -> bytes:
    """`save`, to bytes, in a format that is a single file."""
    place = memory.scratch()
    if getattr(formats.named(format).module, "SINGLE_FILE", False):
        save(place, state, format=format, **options)
    if list(place.parent.names()) != [place.name] or (found := place.info()) is None or found.is_folder:
        raise UsageError(f"{format} is not written as one file here. Use save, or format='safetensors'.")
    return place.read()
