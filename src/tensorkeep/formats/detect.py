"""Finding out what a path holds, and opening it."""

from __future__ import annotations

import errno
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from ..checkpoint import Checkpoint
from ..errors import NotFoundError, UnknownFormatError, parsing, some
from . import BUILT_IN, Format, by_extension, check_options, named, plugins
from .source import Source


def read(source: Source, name: str | None, options: Mapping[str, Any]) -> Checkpoint:
    """Open a checkpoint in the named format, or in the one that its content shows."""
    try:
        format, found = _find(source, name)
        check_options(format.module.read, 1, options, f"{source}: reading {format.name}")
        with parsing(found, f"the {format.name} checkpoint", msgspec.DecodeError):
            checkpoint: Checkpoint = format.module.read(found, **options)
    except BaseException:
        source.close()
        raise
    checkpoint.format, checkpoint.path = format.name, str(source)
    checkpoint.closers.append(source.close)
    return checkpoint


def _candidates(source: Source, name: str | None) -> Iterator[Format]:
    if name:
        yield named(name)
        return
    yield from dict.fromkeys([BUILT_IN[0], *by_extension(source.place.name), *BUILT_IN])
    yield from plugins()


def _recognise(source: Source, name: str | None) -> Format | None:
    for format in _candidates(source, name):
        if _is_built(format) and format.module.recognise(source):
            return format
    return None


def _is_built(format: Format) -> bool:
    try:
        return importlib.util.find_spec(format.module_name, __package__) is not None
    except ModuleNotFoundError:
        return False


def _find(source: Source, name: str | None) -> tuple[Format, Source]:
    if format := _recognise(source, name):
        return format, source
    if source.info is None:
        raise NotFoundError(f"{source} does not exist. Check the path.", errno.ENOENT)
    if source.is_folder:
        return _find_in_folder(source, name)
    # The reader of the expected format can say best what is wrong with the file.
    expected = [named(name)] if name else by_extension(source.place.name)
    if len(expected) == 1:
        return expected[0], source
    raise UnknownFormatError(
        f"{source} is not a checkpoint in any known format: it starts with {source.head[:16]!r}. "
        "Check that it is the right file and that it was copied whole."
    )


def _find_in_folder(source: Source, name: str | None) -> tuple[Format, Source]:
    names = [entry for entry in source.names if by_extension(entry) and not entry.startswith(".")]
    # Shards are reached through their index.
    stems = tuple(entry.partition(".")[0] + "-" for entry in names if entry.endswith(".index.json"))
    members = [source.at(source.place / entry) for entry in names if not entry.startswith(stems)]
    found = [(format, member) for member in members if (format := _recognise(member, name))]
    if len(found) == 1:
        return found[0]
    if found:
        raise UnknownFormatError(
            f"{source} holds several checkpoints: {some((member.place.name for _, member in found), 10)}. "
            "Name the one that you want."
        )
    holds = f"only {some(source.names)}" if source.names else "nothing"
    raise NotFoundError(f"{source} holds no checkpoint, {holds}. Check the path.", errno.ENOENT)
