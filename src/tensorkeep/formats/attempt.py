"""Replacing a checkpoint of several files: write new files, then switch the one that names them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from xxhash import xxh3_64_hexdigest

from ..errors import CheckpointError, ConflictError, NotFoundError, StorageError, UsageError
from ..stores import Place, Writer


class Attempt:
    """One try at a save. Put `id` in the name of each new file, so that it is swept if the try dies."""

    def __init__(self, head: Place, named_by: Callable[[Place], Collection[str]]) -> None:
        self.head, self.folder = head, head.parent
        self._named_by = named_by
        self._files: list[str] = []
        self._stale: set[str] = set()
        self._manifest: bytes | None = None
        self.id = self._signed(os.urandom(6).hex())

    def _signed(self, token: str) -> str:
        # The check digits tell our leftovers from a user's file of a similar name, and from another head's.
        return token + xxh3_64_hexdigest(os.fsencode(self.head.name + token))[:8]

    def _is_ours(self, name: str) -> bool:
        found = re.fullmatch(r".*-([0-9a-f]{20})(-[0-9of-]+)?\.(safetensors|bin|zst|ckpt)", name)
        return found is not None and found[1] == self._signed(found[1][:12])

    def create(self, name: str, size: int | None = None) -> Writer:
        writer = (self.folder / name).create(size)
        self._files.append(name)
        return writer

    def link(self, name: str, source: Place) -> None:
        (self.folder / name).link(source)
        self._files.append(name)

    def _current(self) -> set[str] | None:
        """The files of the checkpoint that is there now, or None if it is too damaged to say."""
        try:
            return set(self._named_by(self.head)) if self.head.info() else set()
        except NotFoundError:
            return set()
        except StorageError:
            raise
        except CheckpointError:
            return None

    def sweep(self) -> None:
        """Remove what dead attempts left. Only for the holder of the lock: no other writer is at work then."""
        ours = set(filter(self._is_ours, self.folder.names()))
        current = self._current() if ours else set()
        if current is None:
            self._stale = ours  # they may be all that is left of the old checkpoint, so they go last
        elif ours - current:
            self.folder.sync()  # the head that disowns them may not be durable yet
            self._remove(ours - current)

    def commit(self, manifest: bytes) -> None:
        """Replace the head, and then remove the files that only the old one named."""
        if missing := set(self._files).difference(self.folder.names()):
            raise ConflictError(f"{self.folder}: {min(missing)!r} was removed during the save. Save again.")
        self.folder.sync()
        old = self._current()
        self._manifest = manifest
        self.head.write(manifest)
        if not old:
            with suppress(PermissionError):  # an attempt that died may have made the folder
                self.folder.parent.sync()
        self._remove((self._stale | (old or set())) - set(self._files))

    def abandon(self) -> None:
        with suppress(CheckpointError):
            if self._manifest is None or self.head.info() is None or self.head.read() != self._manifest:
                self._remove(self._files)

    def _remove(self, names: Collection[str]) -> None:
        for name in names:
            if not re.search(r"[/\\]", name) and name not in ("", ".", ".."):
                with suppress(StorageError):  # the next save sweeps it
                    (self.folder / name).remove()


@contextmanager
def attempt(head: Place, named_by: Callable[[Place], Collection[str]]) -> Iterator[Attempt]:
    """Hold `head` for one save. `named_by(head)` lists the files beside it that make up its checkpoint."""
    folder = head.parent
    before = folder.info()
    if before is not None and not before.is_folder:
        raise UsageError(f"{folder} is a file, and this checkpoint is a folder. Remove it or choose another path.")
    folder.make_folder()
    try:
        with head.lock() as exclusive:
            current = Attempt(head, named_by)
            try:
                if exclusive:
                    current.sweep()
                yield current
            except BaseException:
                current.abandon()
                raise
    except BaseException:
        if before is None:
            with suppress(StorageError):
                folder.remove()
        raise


def single_file(place: Place, size: int | None = None) -> Writer:
    """Replace a checkpoint of one file."""
    found = place.info()
    if found is not None and found.is_folder:
        raise UsageError(f"{place} is a folder, and this checkpoint is a file. Remove it or choose another path.")
    place.parent.make_folder()
    return place.replace(size)
