"""Locks between processes that die with their holder."""

from __future__ import annotations

import errno
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ...errors import ConflictError
from . import system
from .system import reporting

_open: set[int] = set()
#: The thread that holds each lock.
_holders: dict[str, int] = {}


def _drop_in_child() -> None:
    # A forked data loader would otherwise keep its killed trainer's lock alive.
    _holders.clear()
    while _open:
        os.close(_open.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_in_child)


def _take(descriptor: int, wait: bool) -> None:
    """Raises BlockingIOError if the lock is held and `wait` is not set."""
    if sys.platform == "win32":
        import msvcrt

        while True:
            try:
                return msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            except PermissionError:
                if not wait:
                    raise BlockingIOError from None
                time.sleep(0.02)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _is_current(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def _close(descriptor: int) -> None:
    _open.discard(descriptor)
    with suppress(OSError):
        os.close(descriptor)


def _acquire(place: object, path: str, wait: bool) -> tuple[int, bool]:
    while True:
        descriptor = system.patiently(lambda: os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
        _open.add(descriptor)
        try:
            _take(descriptor, wait)
            # The last holder removes the file, so what was locked may no longer be what others open.
            if _is_current(descriptor, path):
                return descriptor, True
        except BaseException as error:
            if isinstance(error, OSError) and error.errno in (*system.UNSUPPORTED, errno.ENOLCK):
                return descriptor, False
            _close(descriptor)
            if isinstance(error, BlockingIOError):
                raise ConflictError(f"{place} is held by another writer. Wait for it to finish.") from None
            raise
        _close(descriptor)


@contextmanager
def hold(place: object, path: str, wait: bool) -> Iterator[bool]:
    # A signal handler that saves where it has interrupted a save would wait for itself.
    wait = wait and _holders.get(path) != threading.get_ident()
    with reporting(place, "write"):
        descriptor, exclusive = _acquire(place, path, wait)
    owner, _holders[path] = os.getpid(), threading.get_ident()
    try:
        yield exclusive
    finally:
        if os.getpid() == owner:
            _holders.pop(path, None)
            _release(descriptor, path)


def _release(descriptor: int, path: str) -> None:
    with suppress(OSError):
        if sys.platform == "win32":  # where an open file cannot be removed
            _close(descriptor)
            os.unlink(path)
        else:
            try:
                os.unlink(path)
            finally:
                _close(descriptor)
