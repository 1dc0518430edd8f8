"""Replacing a checkpoint of several files: write new files, then switch the one that names them.

Where the store has locks, saves take turns. On an object store they race: each notes the head when it begins and
commits only over that one, so the first to commit wins, and no save that was under way by then can commit after it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from xxhash import xxh3_64_hexdigest

from ..errors import CheckpointError, ConflictError, NotFoundError, StorageError, UsageError
from ..stores import Info, Place, Writer, remembering


class Attempt:
    """One try at a save. Put `id` in the name of each new file, so that it is swept if the try dies."""

    def __init__(self, head: Place, named_by: Callable[[Place], Collection[str]], base: Info | None = None) -> None:
        self.head, self.folder = head, head.parent
        self._named_by = named_by
        self._files: list[str] = []
        self._stale: set[str] = set()
        self._manifest: bytes | None = None
        #: The head that this save may replace, on a store that can swap.
        self._base = base
        self._linked: set[str] = set()
        self.id = self._signed(os.urandom(6).hex())

    def _signed(self, token: str) -> str:
        # The check digits tell our leftovers from a user's file of a similar name, and from another head's.
        return token + xxh3_64_hexdigest(os.fsencode(self.head.name + token))[:8]

    def _is_ours(self, name: str) -> bool:
        found = re.fullmatch(r".*-([0-9a-f]{20})(-[0-9of-]+)?\.(safetensors|bin|pb|ckpt)", name)
        return found is not None and found[1] == self._signed(found[1][:12])

    def create(self, name: str, size: int | None = None) -> Writer:
        place = self.folder / name
        # An object store takes a request to claim a name, and nobody competes for one with the id in it.
        writer = place.replace(size) if place.can_swap and self.id in name else place.create_like(self.head, size)
        self._files.append(name)
        return writer

    def link(self, name: str, source: Place) -> None:
        (self.folder / name).link(source)
        self._linked.add(name)
        self._files.append(name)

    def adopt(self, names: Iterable[str]) -> None:
        """Take charge of files that other processes wrote for this attempt."""
        self._files += names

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
        if ours and self.head.guard:
            self.head.guard()  # after the listing, which therefore shows nothing of a newer holder's
        current = self._current() if ours else set()
        if current is None:
            self._stale = ours  # they may be all that is left of the old checkpoint, so they go last
        elif ours - current:
            self.folder.sync()  # the head that disowns them may not be durable yet
            self._remove(ours - current)

    def commit(self, manifest: bytes) -> None:
        """Replace the head, and then remove the files that only the old one named."""
        names = set(self.folder.names())
        if missing := set(self._files) - names:
            raise ConflictError(
                f"{self.folder}: {min(missing)!r} was removed during the save, as happens when another save to the "
                "same path ends first. Save again."
            )
        old = self._swap(manifest, names) if self.head.can_swap else self._replace(manifest)
        self._remove(old - set(self._files))

    def _replace(self, manifest: bytes) -> set[str]:
        self.folder.sync()
        old = self._current()
        self._manifest = manifest
        self.head.write(manifest)
        if not old:
            with suppress(PermissionError):  # an attempt that died may have made the folder
                self.folder.parent.sync()
        return self._stale | (old or set())

    def _swap(self, manifest: bytes, names: set[str]) -> set[str]:
        """`names` were listed before the swap, so their writers began before it, and it makes their commits fail."""
        ours = set(filter(self._is_ours, names))
        others = names - ours - {self.head.name, *self._files}
        old = (self._current() if self._base and others else None) or set()
        self._manifest = manifest
        new = self.head.swap(manifest, self._base)
        if self._is_base(new):  # the very same bytes, which S3 takes for the same version
            return set()
        return old | {name for name in ours if self.id not in name}

    def _is_base(self, head: Info | None) -> bool:
        return (head and head.identity) == (self._base and self._base.identity)

    def abandon(self) -> None:
        """Remove the new files, unless the commit took effect after all, or still might."""
        with suppress(CheckpointError):
            if self._manifest is None:  # a rival may have linked the same file, under the same name
                self._remove(set(self._files) - self._linked if self.head.can_swap else self._files)
            elif not self.head.can_swap:
                if self.head.info() is None or self.head.read() != self._manifest:
                    self._remove(self._files)
            elif (head := self.head.info()) and not self._is_base(head) and (named := self._current()) is not None:
                self._remove(set(self._files) - named)

    def _remove(self, names: Collection[str]) -> None:
        # Whatever cannot be removed now, the next save sweeps.
        self.folder.discard([name for name in names if not re.search(r"[/\\]|^\.{0,2}$", name)])


@contextmanager
def attempt(
    head: Place, named_by: Callable[[Place], Collection[str]], check: Callable[[Place], None] | None = None
) -> Iterator[Attempt]:
    """Hold `head` for one save. `named_by(head)` lists the files beside it that make up its checkpoint.

    `check(head)` raises if what is there must not be replaced.
    """
    folder = head.parent
    with remembering():
        before = folder.info()
        base = head.info() if before and head.can_swap else None
        if before and check:
            check(head)
    if before is not None and not before.is_folder:
        raise UsageError(f"{folder} is a file, and this checkpoint is a folder. Remove it or choose another path.")
    folder.make_folder()
    try:
        with head.lock() as exclusive:
            current = Attempt(head, named_by, base)
            try:
                if exclusive or (before and head.guard):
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
