"""Agreeing on when to save, when the reason is a clock or a signal that only one rank may have noticed.

A step costs no communication. Each rank has a thread that watches the board, and a rank that wants a save posts a
wish there. The threads then report how far their ranks have come, and the save is set for the step after the
furthest. No rank passes that step in the meantime, and none has to reach any step before the others can go on.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..errors import MissingRankError
from .team import Team


class Agreement:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._changed = threading.Condition()
        self._woken = threading.Event()
        #: Says which signal this rank has had, if any.
        self.signal: Callable[[], int | None] = lambda: None
        #: The signal for which every rank is to stop after this step.
        self.stop: int | None = None
        self._passed = 0
        self._wishing = self._deciding = self._due = self._signalled = self._closed = self._ended = False
        self._dates: list[tuple[int, int | None]] = []
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._watch, name="tensorkeep-agreement", daemon=True)
        self._thread.start()

    def due(self, step: int, wish: bool) -> bool:
        """The same answer on every rank, for the same steps. It stays true until `restart`."""
        with self._changed:
            if step > self._passed:
                if (wish and not (self._due or self._dates)) or (self.signal() and not self._signalled):
                    self._wishing = True
                    self._woken.set()
                self._changed.wait_for(lambda: self._ended or not (self._wishing or self._deciding))
                if self._ended and self._failure and (self._wishing or self._deciding):
                    raise self._failure
                if self._ended:  # a rank has left, so there will be no more saves to agree on
                    self.stop = self.signal()
                self._passed = step
                while self._dates and self._dates[0][0] <= step:
                    self._due, self.stop = True, self._dates.pop(0)[1] or self.stop
            return self._due

    def restart(self, step: int, resumed: bool = False) -> None:
        """Note that `step` has been saved or resumed."""
        with self._changed:
            self._due = False
            if resumed:
                self._passed = step
                self._dates = [(step + 1, stop) for _, stop in self._dates if stop]

    def close(self) -> None:
        self._closed = True
        self._woken.set()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _watch(self) -> None:
        team, count = self._team, 0
        try:
            while not (self._closed or team.is_disbanded()):
                key = f"{team.channel}/wish-{count}"
                if self._wishing or (self.signal() and not self._signalled):
                    team.board.put(key, b"1")
                elif not team.board.has(key):
                    self._woken.wait(2 * team.pause)
                    self._woken.clear()
                    continue
                self._decide()
                count += 1
                if team.rank == 0:
                    with suppress(RuntimeError):
                        team.board.remove(key)
        except Exception as error:
            self._failure = MissingRankError(f"The ranks can no longer agree on when to save: {error}")
            with suppress(RuntimeError):
                self._failure = None if team.is_disbanded() else self._failure
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _decide(self) -> None:
        with self._changed:
            self._deciding = True
            position = self._passed, self.signal()
        with self._team.call("agree on when to save") as call:
            step, stop = call.agree(lambda: position, _date)
        with self._changed:
            self._dates.append((step, stop))
            self._signalled = self._signalled or bool(stop)
            self._wishing = self._deciding = False
            self._changed.notify_all()


def _date(positions: list[Any]) -> tuple[int, int | None]:
    return max(step for step, _ in positions) + 1, next((signal for _, signal in positions if signal), None)
