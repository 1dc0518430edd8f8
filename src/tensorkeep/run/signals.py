"""Putting off a scheduler's request to stop until the step is saved."""

from __future__ import annotations

import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

from ..transfer import background

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


def _owner(handler: object) -> Preemption | None:
    owner = getattr(handler, "__self__", None)
    return owner if isinstance(owner, Preemption) else None


class Preemption:
    """Catches the signals from now until `stop_catching`."""

    def __init__(self) -> None:
        #: The first signal that came, if any did.
        self.received: int | None = None
        self._process = os.getpid()
        self._deferred = False
        self._previous: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            for number in _SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._note) or signal.SIG_DFL

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._process:
            self.received = self.received or number
            if earlier := _owner(self._previous[number]):
                earlier._note(number, frame)
        else:  # a forked worker, which inherited this handler and has no step to finish
            self.stop_catching()
            signal.raise_signal(number)

    def defers(self) -> bool:
        """True once if a later run catches too, as in `zip(a.steps(), b.steps())`. That one saves next, and exits."""
        later = _owner(signal.getsignal(self.received or signal.SIGTERM)) not in (None, self)
        first, self._deferred = not self._deferred, True
        return later and first

    def stop_catching(self) -> None:
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._note:
                with suppress(ValueError):  # collected on another thread
                    signal.signal(number, previous)

    def exit(self, number: int, error: BaseException | None, can_raise: bool) -> NoReturn:
        """Run the user's own handler, which may itself exit, and then end as the signal would have."""
        self.stop_catching()
        if error is not None:  # it will never reach the top
            traceback.print_exception(error)
        previous = self._previous.get(number)
        while earlier := _owner(previous):
            previous = earlier._previous[number]
        if callable(previous):
            with suppress(*() if can_raise else (BaseException,)):
                previous(number, sys._getframe())
        background.report_failures()  # a signal's exit waits for nothing
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        with suppress(ValueError):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        raise SystemExit(128 + number)  # a container's first process is immune to default actions
