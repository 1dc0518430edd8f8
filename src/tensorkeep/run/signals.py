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


class Preemption:
    """Catches the signals from now until `stop_catching`."""

    def __init__(self) -> None:
        #: The first signal that came, if any did.
        self.received: int | None = None
        self._process = os.getpid()
        self._stopped = False
        self._previous: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            for number in _SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._note) or signal.SIG_DFL

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._process:
            self.received = self.received or number
        else:  # a forked worker, which inherited this handler and has no step to finish
            self.stop_catching()
            signal.raise_signal(number)

    def stop_catching(self) -> None:
        self._stopped = True
        for number in self._previous:
            if signal.getsignal(number) == self._note:
                with suppress(ValueError):  # collected on another thread
                    signal.signal(number, self._earlier(number))

    def _earlier(self, number: int) -> Any:
        """The handler before this one, past those of runs that have stopped meanwhile, which would swallow signals."""
        handler = self._previous.get(number)
        owner = getattr(handler, "__self__", None)
        return owner._earlier(number) if isinstance(owner, Preemption) and owner._stopped else handler

    def exit(self, number: int, error: BaseException | None, can_raise: bool) -> NoReturn:
        """Run the user's own handler, which may itself exit, and then end as the signal would have."""
        self.stop_catching()
        if error is not None:  # it will never reach the top
            traceback.print_exception(error)
        if callable(previous := self._earlier(number)):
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
