"""A disk that fails on demand and knows what a power cut would leave."""

import copy
import errno
import itertools
import os
import shutil
import stat
import threading
from pathlib import Path

CALLS = ("open", "pwritev", "ftruncate", "fsync", "replace", "rename", "link", "unlink", "mkdir", "rmdir", "listdir")


class Killed(BaseException):
    """The process has died: this call and all later ones do nothing."""


class Disk:
    """Stands between the local store and the system calls, under `root`. Call number `fail_at` fails."""

    def __init__(self, patch, root, fail_at=None, error=None):
        self.root, self.fail_at, self.error = Path(root), fail_at, error or OSError(errno.ENOSPC, "No space left")
        self.calls, self.failed = 0, None
        self._guard = threading.RLock()
        self._inside = False
        self._held = []
        self.contents, self.folders = {}, {}
        for path in (self.root, *self.root.rglob("*")):
            self._make_durable(path)
        for name in CALLS:
            patch.setattr(os, name, self._wrap(name, getattr(os, name)))

    def _wrap(self, name, real):
        def call(*arguments, **options):
            with self._guard:
                if self._inside:
                    return real(*arguments, **options)
                self.calls += 1
                if self.calls == self.fail_at or (self.failed and isinstance(self.error, Killed)):
                    self.failed = self.failed or name
                    raise copy.copy(self.error)
                result = real(*arguments, **options)
                if name == "fsync":
                    self._make_durable(Path(f"/proc/self/fd/{arguments[0]}"))
                return result

        return call

    def _make_durable(self, path):
        self._inside = True
        try:
            if path.is_dir():
                self.folders[self._inode(path)] = {child.name: self._inode(child) for child in path.iterdir()}
            else:
                self.contents[self._inode(path)] = path.read_bytes()
        finally:
            self._inside = False

    def _inode(self, path):
        self._held.append(os.open(path, os.O_PATH))  # so that the number is not given to another file
        found = os.stat(path)
        return found.st_ino, stat.S_ISDIR(found.st_mode)

    def after_power_cut(self, target):
        """Each state that the disk could be in: only synced data, and of the unsynced names none, all or one."""
        durable = self._names(self._inode(self.root), self.folders)
        now = {path.relative_to(self.root): self._inode(path) for path in sorted(self.root.rglob("*"))}
        changes = [name for name in sorted(durable | now) if durable.get(name) != now.get(name)]
        for names in (durable, now, *(durable | {name: now.get(name)} for name in changes)):
            shutil.rmtree(target, ignore_errors=True)
            target.mkdir()
            for name, inode in sorted(names.items()):
                if inode and (target / name).parent.is_dir():
                    (target / name).mkdir() if inode[1] else (target / name).write_bytes(self.contents.get(inode, b""))
            yield target

    def _names(self, inode, folders, prefix=Path()):
        names = {}
        for name, child in folders.get(inode, {}).items():
            names |= {prefix / name: child} | self._names(child, folders, prefix / name)
        return names

    def close(self):
        while self._held:
            os.close(self._held.pop())


def every_failure(monkeypatch, root, prepare, action, error=None):
    """Run `action` with its first system call failing, then its second, and so on, and at last with none.

    Yields the disk and what was raised, after each run.
    """
    for number in itertools.count(1):
        shutil.rmtree(root, ignore_errors=True)
        root.mkdir()
        prepare()
        raised = None
        with monkeypatch.context() as patch:
            disk = Disk(patch, root, number, error)
            try:
                action()
            except (Exception, Killed) as caught:
                raised = caught
        yield disk, raised
        disk.close()
        if not disk.failed:
            return
