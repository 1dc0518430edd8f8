"""The queue of saves that are written while the caller goes on. They land in the order they were made."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

#: Saves queue up until their copies take this much. A larger one waits to reuse the memory of the one before.
QUEUE_BYTES = 256 << 20
QUEUE_LENGTH = 16


class Pending(Future[T]):
    """A future that knows whether anyone has heard how it ended."""

    def __init__(self, key: str, nbytes: int) -> None:
        super().__init__()
        self.key, self.nbytes = key, nbytes
        self.heard = False
        self.set_running_or_notify_cancel()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.heard = True
        return error

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def wait(self) -> BaseException | None:
        """Like `exception`, for those who will not report it."""
        return super().exception()


# Those that are still running, and those that failed unheard.
_queue: list[Pending[Any]] = []
_guard = threading.Lock()


def _current() -> list[Pending[Any]]:
    with _guard:
        _queue[:] = [job for job in _queue if not job.done() or (job.wait() and not job.heard)]
        return list(_queue)


def raise_failure() -> None:
    """Raise the error of a save that failed with nobody listening."""
    for job in _current():
        if job.done():
            job.result()


def settle(key: str, *, below: bool = False) -> None:
    """Wait for the saves to a place, or to those below it, and raise the first error that is news."""
    for job in _current() if _queue else ():
        if (job.key.startswith((key + "/", key + os.sep)) if below else job.key == key) and not job.heard:
            job.result()


def make_room(nbytes: int) -> None:
    while running := [job for job in _current() if not job.done()]:
        if len(running) < QUEUE_LENGTH and nbytes + sum(job.nbytes for job in running) <= QUEUE_BYTES:
            return
        running[0].wait()


def submit(key: str, nbytes: int, write: Callable[[Callable[[], None]], T]) -> Pending[T]:
    """Run `write(take_turn)` on a thread. `take_turn()` returns once the saves before it have ended."""
    job: Pending[T] = Pending(key, nbytes)
    with _guard:
        earlier = list(_queue)
        _queue.append(job)
    work = [write]

    def take_turn() -> None:
        while earlier:
            earlier.pop().wait()

    def run() -> None:
        try:
            # Popped, so that whatever it holds, such as a run's lock, is let go before anyone wakes.
            result = work.pop()(take_turn)
        except BaseException as error:
            error.add_note("This save was running in the background.")
            traceback.clear_frames(error.__traceback__)
            job.set_exception(error)
        else:
            job.set_result(result)

    try:
        threading.Thread(target=run, name="tensorkeep-save", daemon=False).start()  # so exit waits for it
    except RuntimeError:
        run()
    return job


class _FailingExit:
    def __del__(self, exit: Callable[[int], object] = os._exit) -> None:
        exit(1)


@atexit.register
def _report_at_exit() -> None:
    for job in _current():
        if error := job.wait():
            print(f"tensorkeep: a background save failed: {error}", file=sys.stderr, flush=True)
            # An exit handler cannot set the exit status, and exiting here would skip the other handlers and
            # lose buffered files. `sys` is torn down last, so this object exits after all of that.
            vars(sys).setdefault("_tensorkeep_failing_exit", []).append(_FailingExit())


def _forget_in_child() -> None:
    global _guard
    _queue.clear()
    _guard = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
