"""Finding out what a path holds, and opening it."""

from __future__ import annotations

import errno
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from ..checkpoint import Checkpoint
from ..errors import (
    CheckpointError,
    DamagedCheckpointError,
    NotFoundError,
    UnknownFormatError,
    damaged,
    parsing,
    some,
)
from ..stores import remembering
from . import BUILT_IN, Format, by_extension, check_options, downloads, folders, named, plugins
from .source import Source

# How files start. One that does and that no format recognises has lost the rest.
_SIGNATURES = {
    b"PK\x03\x04": "a zip archive (PyTorch, .npz or .keras)",
    b"\x93NUMPY": "a NumPy array",
    b"\x89HDF\r\n\x1a\n": "an HDF5 file",
    b"GGUF": "a GGUF file",
    b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19": "a PyTorch file",
}


class _DamagedOrUnknownError(DamagedCheckpointError, UnknownFormatError):
    """The name promises a checkpoint and the content does not show one. Either could be wrong."""


@remembering()
def read(source: Source, name: str | None, options: Mapping[str, Any]) -> Checkpoint:
    """Open a checkpoint in the named format, or in the one that its content shows."""
    try:
        format, found = _find(source, named(name) if name else None)
        check_options(format.module.read, 1, options, f"{source}: reading {format.name}")
        with parsing(found, f"the {format.name} checkpoint", msgspec.DecodeError):
            checkpoint: Checkpoint = format.module.read(found, **options)
    except BaseException as error:
        try:
            if isinstance(error, DamagedCheckpointError | UnknownFormatError) and (better := _blame(source, error)):
                raise better from error
        finally:
            source.close()
        raise
    checkpoint.format, checkpoint.path = format.name, str(source)
    checkpoint.threads = source.threads
    checkpoint.closers.append(source.close)
    return checkpoint


def _blame(source: Source, error: CheckpointError) -> CheckpointError | None:
    """A failed download of the file that a reader complains of, which readers need know nothing about."""
    for file in reversed(source.opened):
        if str(error).startswith(f"{file.place}:"):
            with suppress(CheckpointError):
                return downloads.explain(file, error)
    return downloads.blank(source.place, source.head) if source.is_file else None


def _candidates(source: Source) -> Iterator[Format]:
    """The likeliest first, since each costs an import."""
    yield from dict.fromkeys([BUILT_IN[0], *by_extension(source.place.name, None if source.is_file else BUILT_IN)])
    if not folders.holds_only_files_that_stand_alone(source):
        yield from BUILT_IN
        yield from plugins()


def recognise(source: Source, wanted: Format | None) -> Format | None:
    tried = set()
    for format in [wanted] if wanted else _candidates(source):
        if format not in tried:
            tried.add(format)
            with parsing(source, f"what looks like {format.name}", msgspec.DecodeError):
                if format.module.recognise(source):
                    return format
    return None


def _failed_download(source: Source) -> CheckpointError | None:
    if not source.is_file:
        return None
    return downloads.unfinished(source.place) or downloads.stand_in(source.place, source.head)


def _find(source: Source, wanted: Format | None) -> tuple[Format, Source]:
    if error := _failed_download(source):
        raise error
    if format := recognise(source, wanted):
        return format, source
    if source.is_folder and (found := _find_in_folder(source, wanted)):
        return found
    if wanted and (other := recognise(source, None) or _format_in_folder(source)):
        raise UnknownFormatError(
            f"{source} is in the {other.name} format, not {wanted.name}. "
            f"Leave out format= (--format), or make it {other.name!r}."
        )
    if source.info is None:
        remark = downloads.arriving(source.place)
        raise NotFoundError(f"{source} does not exist{remark}. Check the path.", errno.ENOENT)
    if source.is_folder:
        raise _nothing_in(source)
    # The reader of the expected format can say best what is wrong with the file.
    if wanted:
        return wanted, source
    expected = by_extension(source.place.name)
    if error := downloads.blank(source.place, source.head) or _cut_short(source):
        raise error
    if len(expected) == 1:
        return expected[0], source
    start = f"it starts with {source.head[:16]!r}. Check that it is the right file and that it was copied whole."
    if expected:
        names = ", ".join(format.name for format in expected)
        raise _DamagedOrUnknownError(f"{source}: it is truncated, damaged or in none of the formats {names}; {start}")
    raise UnknownFormatError(f"{source} is not a checkpoint in any known format: {start}")


def _cut_short(source: Source) -> CheckpointError | None:
    head, file = source.head, source.file
    for signature, what in _SIGNATURES.items():
        if head[: len(signature)] == signature[: len(head)]:
            if head.startswith(b"PK") and b"PK\x05\x06" in file.read(max(0, file.size - (1 << 16) - 22)):
                return None  # a zip archive with its end, which holds something else
            return damaged(source, f"it starts as {what} does but looks truncated, as by an unfinished download")
    return None


def _find_in_folder(source: Source, wanted: Format | None) -> tuple[Format, Source] | None:
    members = [source.at(source.place / name) for name in folders.named_as_checkpoints(source)]
    members = [member for member in members if member.is_file]
    if wanted is None and len(members) == 1:
        return _find(members[0], None)
    found, failed = _sort(members, wanted)
    if not members and not folders.pending(source):
        others = (source.at(source.place / name) for name in folders.otherwise_named(source))
        found = _sort([member for member in others if member.is_file], wanted)[0]
    # A clone may hold one framework's weights and only pointers to the others'.
    names = [member.place.name for _, member in found]
    failed = [member for member in failed if not any(folders.same_weights(member.place.name, n) for n in names)]
    if len(found) > 1 or (found and failed):
        listed = some(sorted([*names, *(member.place.name for member in failed)]), 20)
        raise UnknownFormatError(f"{source} holds several checkpoints: {listed}. Name the one that you want.")
    if found:
        return found[0]
    return _find(failed[0], wanted) if failed else None


def _sort(members: list[Source], wanted: Format | None) -> tuple[list[tuple[Format, Source]], list[Source]]:
    """The files that are recognised, and those that ought to have been."""
    found, failed = [], []
    for member in members:
        expected = by_extension(member.place.name, [wanted]) if wanted else by_extension(member.place.name)
        if not _failed_download(member) and (format := recognise(member, wanted)):
            found.append((format, member))
        elif expected and not (wanted and recognise(member, None)):
            # Anything may be called .bin or .pb, so those count only if there are signs of a checkpoint.
            signs = _failed_download(member) or downloads.blank(member.place, member.head) or _cut_short(member)
            if signs or not member.place.name.endswith((".bin", ".pb", ".index", ".json")):
                failed.append(member)
    return found, failed


def _format_in_folder(source: Source) -> Format | None:
    found = _find_in_folder(source, None) if source.is_folder else None
    return found[0] if found else None


def _nothing_in(source: Source) -> CheckpointError:
    if names := folders.pending(source):
        return DamagedCheckpointError(f"{source} holds an unfinished download: {some(names)}. Let it finish.")
    if shards := [name for name in source.names if folders.is_shard(name)]:
        return NotFoundError(
            f"{source} holds shards ({some(shards, 3)}) but not their index, as after a save or download that "
            "did not finish. Fetch the rest, or name the shards one by one.",
            errno.ENOENT,
        )
    below = [source.at(source.place / name) for name in folders.otherwise_named(source)]
    if inside := [each.place.name for each in below if each.is_folder and _has_checkpoint(each)]:
        return NotFoundError(
            f"{source} holds no checkpoint itself, but these folders in it do: {some(inside, 20)}. "
            "Name the one that you want.",
            errno.ENOENT,
        )
    holds = f"only {some(source.names)}" if source.names else "nothing"
    return NotFoundError(f"{source} holds no checkpoint, {holds}. Check the path.", errno.ENOENT)


def _has_checkpoint(folder: Source) -> bool:
    with suppress(CheckpointError):
        return bool(folders.named_as_checkpoints(folder) or recognise(folder, None))
    return False
