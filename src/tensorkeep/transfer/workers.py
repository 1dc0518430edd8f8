"""Threads. They last only as long as a call, so there is no pool to break at `fork` or at exit."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

#: Enough to keep a fast disk's queue full. With up to three chunks each, they set the memory budget.
THREADS = 16
CORES = min(THREADS, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)

_this = threading.local()


def _in_worker() -> bool:
    return getattr(_this, "working", False)


class Task(Generic[R]):
    """One call on a thread of its own. Work that it starts in turn stays on that thread."""

    def __init__(self, function: Callable[[], R]) -> None:
        self._function = function
        self._error: BaseException | None = None
        self._done = threading.Event()
        try:
            threading.Thread(target=self._work, name="tensorkeep").start()
        except RuntimeError:  # at the thread limit, or while the interpreter exits
            self._work()

    def _work(self) -> None:
        was, _this.working = _in_worker(), True
        try:
            self._value = self._function()
        except BaseException as error:
            self._error = error
        finally:
            _this.working = was
            self._done.set()

    def wait(self) -> None:
        """Even Ctrl-C has to wait, because the task may be using memory that the caller would free."""
        try:
            self._done.wait()
        except BaseException:
            self._done.wait()
            raise

    def result(self) -> R:
        self.wait()
        if self._error is not None:
            raise self._error
        return self._value


def run(function: Callable[[T], object], items: Sequence[T], threads: int = THREADS) -> None:
    """Call `function` on each item, in parallel. The first error stops the rest and is raised."""
    if len(items) < 2 or threads < 2 or _in_worker():
        for item in items:
            function(item)
        return
    todo = deque(items)

    def work() -> None:
        try:
            while todo:
                try:
                    item = todo.popleft()
                except IndexError:
                    return
                function(item)
        finally:
            todo.clear()

    tasks: list[Task[None]] = []
    try:
        while todo and len(tasks) < threads:
            tasks.append(Task(work))
        for task in tasks:
            task._done.wait()
    finally:
        todo.clear()
        for task in tasks:
            task.wait()
    for task in tasks:
        task.result()


def ordered(function: Callable[[T], R], items: Iterable[T], ahead: int = CORES + 1) -> Iterator[R]:
    """Like `map`, with up to `ahead` results being worked out in parallel. Make each item worth a thread."""
    if ahead < 2 or _in_worker():
        yield from map(function, items)
        return
    tasks: deque[Task[R]] = deque()
    try:
        for item in items:
            tasks.append(Task(lambda item=item: function(item)))  # type: ignore[misc]
            if len(tasks) >= ahead:
                yield tasks.popleft().result()
        while tasks:
            yield tasks.popleft().result()
    finally:
        for task in tasks:
            task.wait()


def batches(items: Iterable[T], size: Callable[[T], int], most: int) -> list[list[T]]:
    """Group neighbours so that no group's total size passes `most`, unless one item does."""
    groups: list[list[T]] = []
    room = -1
    for item in items:
        needed = size(item)
        if needed > room:
            groups.append([])
            room = most
        groups[-1].append(item)
        room -= needed
    return groups
