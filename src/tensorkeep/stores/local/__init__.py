"""Files on this machine, or on a file system that it mounts."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import AbstractContextManager, suppress

import xxhash

from ...errors import UsageError
from ..base import File, Info, Place, Writer
from . import locks, system
from .reader import LocalFile
from .system import reporting
from .writer import LocalWriter


class LocalPlace(Place):
    local_path: str

    def __init__(self, absolute: str, shown: str) -> None:
        self.key = self.local_path = absolute
        self.shown = shown

    @classmethod
    def at(cls, path: str) -> LocalPlace:
        """Fixed now, so that a later `chdir` cannot redirect a background save."""
        if "\0" in path:
            raise UsageError(f"{path!r} is not a possible path: it has a NUL in it. Remove that.")
        # Links on the way are followed, so that two spellings of a place are equal. A link at the end is the place.
        full = os.path.expanduser(path)
        folder, name = os.path.split(full.rstrip("/" + os.sep) or full)
        if name in ("", ".", ".."):
            return cls(os.path.realpath(full), path)
        return cls(os.path.join(os.path.realpath(folder or "."), name), path)

    def __str__(self) -> str:
        return self.shown

    @property
    def is_link(self) -> bool:
        return os.path.islink(self.local_path)

    @property
    def name(self) -> str:
        return os.path.basename(self.local_path)

    @property
    def parent(self) -> LocalPlace:
        return LocalPlace(os.path.dirname(self.local_path), os.path.normpath(os.path.join(self.shown, "..")))

    def __truediv__(self, name: str) -> LocalPlace:
        shown = name if self.shown == "." else os.path.join(self.shown, name)
        return LocalPlace(os.path.join(self.local_path, name), shown)

    def info(self) -> Info | None:
        with reporting(self, "look at"):
            try:
                found = os.stat(self.local_path)
            except ValueError:  # a NUL in the name
                return None
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                    return None
                raise
        return Info(stat.S_ISDIR(found.st_mode), found.st_size, found.st_mtime, system.identity(found))

    def names(self) -> list[str]:
        with reporting(self, "list"), suppress(FileNotFoundError, NotADirectoryError):
            return sorted(os.listdir(self.local_path))
        return []

    def open(self, size: int | None = None) -> File:
        return LocalFile(self, self.local_path, size)

    def create(self, size: int | None = None) -> Writer:
        return LocalWriter(self, self.local_path, size)

    def create_like(self, model: Place, size: int | None = None) -> Writer:
        return LocalWriter(self, self.local_path, size, inherit_mode=model.local_path)

    def replace(self, size: int | None = None) -> Writer:
        return _Replacement(self, size)

    def link(self, source: Place) -> None:
        assert isinstance(source, LocalPlace)
        with reporting(self, "link"):
            os.link(source.local_path, self.local_path)

    def move(self, target: Place) -> None:
        assert isinstance(target, LocalPlace)
        with reporting(self, "move"):
            system.patiently(lambda: os.rename(self.local_path, target.local_path))
        for folder in {target.parent, self.parent}:
            folder.sync()

    def remove(self) -> None:
        with reporting(self, "remove"), suppress(FileNotFoundError):
            if not stat.S_ISDIR(os.lstat(self.local_path).st_mode):
                os.unlink(self.local_path)
                return
            try:
                os.rmdir(self.local_path)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise

    def make_folder(self) -> None:
        if os.path.isdir(self.local_path):
            return
        if self.parent != self:
            self.parent.make_folder()
        with reporting(self, "create the folder"):
            try:
                os.mkdir(self.local_path)
            except FileExistsError:
                if not os.path.isdir(self.local_path):
                    raise
        self.parent.sync()

    def sync(self) -> None:
        with reporting(self, "sync"):
            system.sync_folder(self.local_path)

    def lock(self, *, wait: bool = True) -> AbstractContextManager[bool]:
        return locks.hold(self, self._lock_path, wait)

    @property
    def _lock_path(self) -> str:
        return os.path.join(self.parent.local_path, self.helper_prefix + "lock")

    @property
    def has_lock_file(self) -> bool:
        return os.path.exists(self._lock_path)

    @property
    def helper_prefix(self) -> str:
        """Starts the names of this place's lock and temporary files. A hash keeps them short enough."""
        return f".tensorkeep-{xxhash.xxh3_64_hexdigest(os.fsencode(self.name))}."


class _Replacement(LocalWriter):
    """Writes beside the target and renames over it."""

    def __init__(self, target: LocalPlace, size: int | None) -> None:
        self.target = target
        prefix, folder = target.helper_prefix, target.parent
        # Not the target's own lock, which a caller that writes several files may hold already.
        self.lock = locks.hold(target, (folder / f"{prefix}tmp-lock").local_path, wait=True)
        exclusive = self.lock.__enter__()
        try:
            if exclusive:  # so any other temporary file of this target is a dead writer's
                for name in folder.names():
                    if name.startswith(prefix) and name.endswith(".tmp"):
                        (folder / name).remove()
            temporary = folder / f"{prefix}{os.urandom(8).hex()}.tmp"
            super().__init__(target, temporary.local_path, size, inherit_mode=target.local_path)
        except BaseException:
            self._unlock()
            raise

    def _unlock(self) -> None:
        self.lock.__exit__(None, None, None)

    def finish(self) -> None:
        super().finish()
        with reporting(self.target, "replace"):
            system.patiently(lambda: os.replace(self.path, self.target.local_path))
        self.target.parent.sync()
        self._unlock()

    def abort(self) -> None:
        try:
            super().abort()
        finally:
            self._unlock()
