"""Opening and checking checkpoints. The reading options are implemented here, once."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from .. import transfer
from ..checkpoint import Checkpoint
from ..errors import (
    ConflictError,
    DamagedCheckpointError,
    MissingNameError,
    NotFoundError,
    UnknownFormatError,
    UsageError,
)
from ..formats import detect, named
from ..formats.source import Source
from ..run import history
from ..stores import Place, locate, remembering
from ..transfer import background
from ..transfer.buffers import collector_paused
from ..tree import naming

StrPath: TypeAlias = str | os.PathLike[str] | Place
Readable: TypeAlias = StrPath | Checkpoint | Sequence[StrPath | Checkpoint]
T = TypeVar("T")

_TRIES = 5


def open(
    path: Readable,
    *,
    format: str | None = None,
    select: str | None = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    strip_prefix: str = "",
    add_prefix: str = "",
    rename: Mapping[Any, str] | None = None,
    dtypes: Any = None,
    **options: Any,
) -> Checkpoint:
    """Open a checkpoint without reading its tensors. Every call that reads takes these options.

    >>> with open("final", select="model", exclude="head.*") as checkpoint:
    ...     rows = checkpoint["embed.weight"][:10]
    """
    paths = list(path) if isinstance(path, list | tuple) else [path]
    if not paths:
        raise UsageError("The list of paths is empty. Give at least one.")
    names = naming.Naming(include, exclude, strip_prefix, add_prefix, rename)
    parts: list[Checkpoint] = []
    try:
        with collector_paused():
            parts += _open_parts(paths, format, dtypes, options)
            trees = [(part.path, names.apply(tree, part.path)) for part, tree in _selected(parts, select)]
            result = parts[0].with_tree(trees[0][1] if len(parts) == 1 else naming.merge(trees))
    except BaseException:
        for part in parts:
            part.close()
        raise
    result.is_borrowed = any(isinstance(path, Checkpoint) for path in paths)
    result.closers = [part.close for part in parts]
    if len(parts) > 1:
        result.path = ", ".join(part.path for part in parts)
        result.metadata = {key: value for part in reversed(parts) for key, value in part.metadata.items()}
        result.audits = [audit for part in parts for audit in (part.check_files, *part.audits)]
    return result


def _open_parts(paths: list[Any], format: str | None, dtypes: Any, options: Mapping[str, Any]) -> Iterable[Checkpoint]:
    def part(path: Any) -> Checkpoint:
        if isinstance(path, Checkpoint):
            return path.with_tree(path.tree)  # the caller closes its own
        return retrying(lambda: _open_one(locate(path), format, dtypes, options))

    *others, last = paths
    final = part(last)
    try:
        # The last path's format may take the others as files of its own checkpoint, as TF.js does a topology.
        if others and not any(isinstance(path, Checkpoint) for path in paths):
            claim = getattr(named(final.format).module, "claim", None)
            if claim and claim(final, [Source(locate(path), dtypes, final.closers) for path in others]):
                others = []
        yield from map(part, others)
    except BaseException:
        final.close()
        raise
    yield final


def _open_one(place: Place, format: str | None, dtypes: Any, options: Mapping[str, Any]) -> Checkpoint:
    background.settle(place.key)
    background.wait_below(place.key.rpartition("@")[0] if "@" in place.name else place.key)
    with remembering():
        if (found := history.reference(place)) is None:
            return detect.read(Source(place, dtypes), format, options)
    step = history.pick(*found, place)
    try:
        return detect.read(Source(step, dtypes), format or found[0].format, options)
    except NotFoundError as error:
        raise ConflictError(f"{step} was pruned while it was being opened. Try again.") from error


def _selected(parts: list[Checkpoint], select: str | None) -> list[tuple[Checkpoint, Any]]:
    found, errors = [], []
    for part in parts:
        try:
            found.append((part, naming.select(part.tree, select, part.path) if select else part.tree))
        except MissingNameError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    return found


def retrying(read: Callable[[], T]) -> T:
    """Start again if a save replaces the checkpoint in mid-read."""
    for _ in range(_TRIES - 1):
        try:
            return read()
        except ConflictError:
            continue
    return read()


def exists(path: Readable, **options: Any) -> bool:
    """Whether a whole checkpoint is at `path`: its index reads and its files are all there. See `verify` too."""

    def check() -> None:
        with open(path, **options) as checkpoint:
            checkpoint.check_files()

    try:
        retrying(check)
    except (NotFoundError, DamagedCheckpointError, UnknownFormatError, MissingNameError):
        return False
    return True


@dataclass(frozen=True)
class VerifyReport:
    """How much was read, and how much of that had a checksum to pass."""

    path: str
    format: str
    tensors: int
    nbytes: int
    checked_bytes: int

    @property
    def complete(self) -> bool:
        """Whether every tensor was under a checksum."""
        return self.checked_bytes == self.nbytes

    def __str__(self) -> str:
        read = f"{self.tensors:,} tensors, {self.nbytes:,} bytes"
        if self.complete:
            return f"{self.path} is intact: {read}, all matching their checksums."
        checked = f"checksums on only {self.checked_bytes:,} bytes" if self.checked_bytes else "no checksums"
        return f"{self.path} is well formed and readable ({read}), but with {checked} a changed value would not show."


def verify(path: Readable, **options: Any) -> VerifyReport:
    """Read every byte and check it. Damage raises an error that names the file and the tensor."""

    def check() -> VerifyReport:
        with collector_paused(), open(path, **options) as checkpoint:
            tensors = checkpoint.distinct.values()
            checkpoint.check_files()
            transfer.scan(tensors, checkpoint.threads(False))
            for audit in checkpoint.audits:
                audit()
            nbytes = sum(tensor.nbytes for tensor in tensors)
            checked = sum(tensor.nbytes for tensor in tensors if tensor.checked)
            return VerifyReport(checkpoint.path, checkpoint.format, len(checkpoint), nbytes, checked)

    return retrying(check)
