"""The queue of saves that are written while the caller goes on. They land in the order they were made."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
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
_guard = threading.RLock()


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
    earlier, work = _current(), [write]

    def take_turn() -> None:
        while earlier:
            earlier.pop().wait()

    def run() -> None:
        try:
            claimed = [work.pop()]
        except IndexError:  # the other of the two threads has it
            return
        try:
            # Popped, so that whatever it holds, such as a run's lock, is let go before anyone wakes.
            result = claimed.pop()(take_turn)
        except BaseException as error:
            error.add_note("This save was running in the background.")
            traceback.clear_frames(error.__traceback__)
            job.set_exception(error)
        else:
            job.set_result(result)

    if not threading.main_thread().is_alive():  # the interpreter is exiting, and has stopped waiting for threads
        run()
        job.result()
        return job
    try:
        with _guard:
            earlier[:] = _queue
            _queue.append(job)
        threading.Thread(target=run, name="tensorkeep-save", daemon=False).start()
    except BaseException as error:  # no thread to be had, or Ctrl-C: a job that never ends would block all after it
        run()
        if not isinstance(error, RuntimeError):
            raise
    return job


def wait_below(key: str) -> None:
    """Wait for the saves into a folder, and leave their errors to whoever made them."""
    for job in _current() if _queue else ():
        if job.key.startswith((key + "/", key + os.sep)):
            job.wait()


class _FailingExit:
    def __del__(self, exit: Callable[[int], object] = os._exit) -> None:
        exit(1)


def report_failures() -> None:
    """Wait for every save, and print the errors that nobody has heard. For when the process is about to end."""
    for job in _current():
        if error := job.exception():
            print(f"tensorkeep: a background save failed: {error}", file=sys.stderr, flush=True)
            # An exit handler cannot set the exit status, and exiting here would skip the other handlers and
            # lose buffered files. `sys` is torn down last, so this object exits after all of that.
            vars(sys).setdefault("_tensorkeep_failing_exit", []).append(_FailingExit())


# As concurrent.futures does: unlike `atexit`, this also runs in the children of multiprocessing.
with suppress(RuntimeError):
    threading._register_atexit(report_failures)  # type: ignore[attr-defined]


def _forget_in_child() -> None:
    global _guard
    _queue.clear()
    _guard = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
