"""Loading obstore, and waiting on several of its calls at once."""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from ...errors import need

T = TypeVar("T")
R = TypeVar("R")

#: Requests in flight for one transfer.
PARALLEL = 16
_EXTENSION = "obstore._obstore"

_loading = threading.Lock()
#: Whether obstore may have been started in a parent. If others loaded it first, there is no telling.
_inherited = hasattr(os, "fork") and _EXTENSION in sys.modules


def _after_fork() -> None:
    global _loading, _inherited
    _loading, _inherited = threading.Lock(), _EXTENSION in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def obstore() -> ModuleType:
    """The obstore that works in this process."""
    with _loading:
        return _load(os.getpid())


@functools.cache
def _load(process: int) -> ModuleType:
    module = need("obstore", "cloud", "Reading or writing a URL")
    return _private_copy() if _inherited else module


def _private_copy() -> ModuleType:
    """obstore starts its threads once, and a forked child inherits none of them, so each call would hang.

    The system takes a copy of the library's file for another library, which starts threads of its own.
    """

    def unregister() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "obstore"}

    code = Path(str(sys.modules[_EXTENSION].__file__)).read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "obstore.so")
        if sys.platform == "linux" and os.path.isdir("/proc/self/fd"):
            # Memory is preferred, as the temporary folder may forbid code. Its number must stay taken.
            path = f"/proc/self/fd/{os.memfd_create('obstore')}"
        Path(path).write_bytes(code)
        loader = importlib.machinery.ExtensionFileLoader(_EXTENSION, path)
        originals = unregister()
        try:
            extension = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(_EXTENSION, loader, origin=path))
            loader.exec_module(extension)
            sys.modules[_EXTENSION] = extension
            return importlib.import_module("obstore")
        finally:
            unregister()
            sys.modules.update(originals)


def settle(future: Future[R], function: Callable[[], R]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


def background(function: Callable[[], R]) -> Future[R]:
    """Unlike a pool's, these threads survive a fork and can start while the interpreter exits."""
    future: Future[R] = Future()
    threading.Thread(target=settle, args=(future, function), name="tensorkeep-store", daemon=True).start()
    return future


def each(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map`, with the waits overlapping. The first error stops the rest."""
    items = list(items)
    todo = list(enumerate(items))[::-1]
    results: dict[int, R] = {}

    def work() -> None:
        try:
            while True:
                try:
                    number, item = todo.pop()
                except IndexError:
                    return
                results[number] = function(item)
        finally:
            todo.clear()

    helpers: list[Future[None]] = []
    try:
        for _ in range(min(PARALLEL, len(items)) - 1):
            try:
                helpers.append(background(work))
            except RuntimeError:  # at the thread limit
                break
        work()
    finally:
        todo.clear()
        wait(helpers)
    for helper in helpers:
        helper.result()
    return [results[number] for number in range(len(items))]
