"""What a format is given to read from."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, Self

import msgspec

from .. import dtypes
from ..dtypes import DType
from ..errors import (
    CheckpointError,
    ConflictError,
    DamagedCheckpointError,
    NotFoundError,
    UnsupportedError,
    damaged,
    parsing,
)
from ..stores import File, Info, Place, recall
from ..transfer.workers import CORES, THREADS
from ..tree.naming import matcher
from . import downloads
from .downloads import HEAD

#: The most that is read of a manifest, index or other side file.
MAX_SIDE_FILE = 1 << 30
_SAMPLE = 1 << 20


class Source:
    """A path that may be a file, a folder or only a prefix, and the files that were opened on its behalf."""

    def __init__(self, place: Place, hints: Any = None, closers: list[Callable[[], object]] | None = None) -> None:
        self.place = place
        self.hints = hints
        #: Called when the checkpoint is closed, or when opening it fails.
        self.closers = [] if closers is None else closers
        #: Every file opened so far, for finding the one to blame when reading fails.
        self.opened: list[File] = []

    def __str__(self) -> str:
        return str(self.place)

    def at(self, place: Place) -> Source:
        """Another path that belongs to the same checkpoint."""
        other = Source(place, self.hints, self.closers)
        other.opened = self.opened
        return other

    @cached_property
    def info(self) -> Info | None:
        return self.place.info()

    @property
    def is_file(self) -> bool:
        return self.info is not None and not self.info.is_folder

    @property
    def is_folder(self) -> bool:
        return self.info is not None and self.info.is_folder

    @property
    def folder(self) -> Place:
        """The path if it is a folder, and otherwise the folder that it lies in."""
        return self.place if self.is_folder else self.place.parent

    @cached_property
    def names(self) -> Sequence[str]:
        """What the folder holds; nothing if the path is not a folder."""
        return self.place.names() if self.is_folder else []

    @cached_property
    def file(self) -> File:
        return self.open(self.place)

    @cached_property
    def head(self) -> bytes:
        """The file's first bytes; none if the path is not a file."""
        return self.file.read(0, min(HEAD, self.file.size)) if self.is_file else b""

    def open(self, place: Place, size: int | None = None) -> File:
        file = place.open(size)
        self.closers.append(file.close)
        self.opened.append(file)
        return file

    def member(self, relative: str) -> Place:
        """The place that a file's contents name, which must lie within the folder."""
        parts = [part for part in re.split(r"[/\\]", relative) if part not in ("", ".")]
        if not parts or ".." in parts or "\0" in relative or re.match(r"[/\\]|[A-Za-z]:", relative):
            raise DamagedCheckpointError(
                f"{self} refers to {relative!r}, which is not a path within its folder. "
                "Move that file into the folder and correct the reference."
            )
        place = self.folder
        for part in parts:
            place = place / part
        return place

    def open_member(self, relative: str) -> File:
        """Open a file that the checkpoint needs, so that its absence is damage, as is a failed download of it."""
        place = self.member(relative)
        try:
            file = self.open(place)
        except NotFoundError:
            raise damaged(self, f"its file {relative!r} is missing{downloads.arriving(place)}") from None
        # Now, because in a file of raw data nothing else would show it.
        head = file.read(0, min(HEAD, file.size)) if 0 < file.size <= downloads.LARGEST_STAND_IN else None
        if error := downloads.unfinished(place) or (head and downloads.stand_in(place, head)):
            raise error
        return file

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """For opening the files that this one names. Saves reuse such names, so they are its own only if it stays."""
        before = self.info
        try:
            yield
        except DamagedCheckpointError:
            self._require(before)
            raise
        self._require(before)

    def _require(self, before: Info | None) -> None:
        recall.forget()
        if before is None or (now := self.place.info()) is None or now.identity != before.identity:
            raise ConflictError(f"{self} was replaced while it was being read. Open it again.")

    def side_file(self) -> bytes:
        """All of a text file, without the byte order mark that some editors add."""
        if self.file.size > MAX_SIDE_FILE:
            raise UnsupportedError(
                f"{self} has {self.file.size:,} bytes, past the limit of {MAX_SIDE_FILE:,} for a manifest. "
                "Check that it is the right file."
            )
        return self.file.read().removeprefix(codecs.BOM_UTF8)

    def json(self, schema: Any = Any) -> Any:
        text = self.side_file()
        with parsing(self, "the JSON", msgspec.DecodeError):
            try:
                return msgspec.json.decode(text, type=schema)
            except msgspec.DecodeError:
                if b"NaN" not in text and b"Infinity" not in text:
                    raise
            import json  # which writes those two for a loss that diverged, and so must read them

            return msgspec.convert(json.loads(text), schema)

    def dtype_for(self, name: str) -> DType | None:
        """What `dtypes=` says of a tensor: it is one dtype for all, or a mapping from names or globs."""
        if not isinstance(self.hints, Mapping):
            return None if self.hints is None else dtypes.of(self.hints)
        if name in self.hints:
            return dtypes.of(self.hints[name])
        globs = (glob for glob in self.hints if re.search(r"[*?\[]", glob))
        return next((dtypes.of(self.hints[glob]) for glob in globs if matcher(glob)(name)), None)

    def threads(self, together: bool) -> int:
        """How many are worth reading the opened files with. `together` says that other ranks are reading too."""
        files = sorted(self.opened, key=lambda file: -file.size)[:4]
        if not all(file.place.local_path for file in files):
            return THREADS
        with suppress(CheckpointError):  # a read will say it better
            samples = ((file, at) for file in files for at in range(0, file.size, max(_SAMPLE, file.size // 8)))
            if all(file.is_cached(at, min(_SAMPLE, file.size - at)) for file, at in samples):
                return CORES  # with nothing to wait for, more only push each other's blocks out of the CPU's cache
        return THREADS // 2 if together else THREADS  # ranks share a disk

    def close(self) -> None:
        while self.closers:
            self.closers.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
