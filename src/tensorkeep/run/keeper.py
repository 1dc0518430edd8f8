"""Everything that changes a run's folder: adding steps, pruning them and setting them aside."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from ..checkpoint import Checkpoint
from ..errors import CheckpointWarning, UsageError
from ..formats.native import manifest
from ..stores import Place
from ..transfer import background
from . import history
from .folder import Folder
from .history import Step
from .ownership import Ownership
from .retention import Policy

T = TypeVar("T")


class Keeper:
    """The owner of a run. It looks at the folder once, so a save costs the same however long the run is."""

    def __init__(self, folder: Folder, policy: Policy) -> None:
        self.folder, self.policy = folder, policy
        place = folder.place
        background.settle(place.key, below=True)  # of an earlier `Run` in this process
        if (place / manifest.NAME).info() or ((found := place.info()) and not found.is_folder):
            raise UsageError(f"{place} is a checkpoint or a file, not a run. Choose another folder.")
        place.make_folder()
        self.ownership = Ownership(place)
        folder.create()
        #: The steps, ascending. Only the newest are known to be whole.
        self.numbers = folder.numbers()
        while self.numbers and not folder.is_committed(self.numbers[-1]):
            folder.sweep(self.numbers.pop())
        self._steps: list[Step] = []
        if policy:
            self._steps = history.read_steps(folder)
            whole = [step.step for step in self._steps]
            for number in set(self.numbers).difference(whole):
                folder.sweep(number)
            self.numbers = whole
        self._warned = False

    def warn_of_unseen_metric(self, new: Step) -> None:
        if self.policy.best and not self._warned:
            self._warned = True
            if unseen := self.policy.unseen_metric([new, *self._steps]):
                warnings.warn(f"{self.folder.place}: {unseen}", CheckpointWarning, stacklevel=4)

    def earlier(self) -> list[Place]:
        """The steps to compare with and to share files with, newest first."""
        # If only the newest is sure to stay, the one before last may become its only fallback.
        sharing = not self.policy or (self.policy.last or 1) > 1
        return [self.folder.step(number) for number in self.numbers[:-3:-1]] if sharing else []

    def add(self, step: Step, checkpoint: Checkpoint, record: Any, save: Callable[[Checkpoint], T]) -> T:
        """Commit a step, and only then remove those that it makes surplus."""
        self.ownership.check()
        result = self.folder.write(step.step, checkpoint, record, save)
        self.ownership.check()
        self.numbers.append(step.step)
        if self.policy:
            self._steps.append(step)
            for surplus in self.policy.surplus(self._steps):
                self._forget(surplus.step)
                self.folder.remove(surplus.step)
        return result

    def set_aside(self, number: int, why: str) -> Place:
        self.ownership.check()
        self._forget(number)
        return self.folder.set_aside(number, why)

    def _forget(self, number: int) -> None:
        self.numbers.remove(number)
        self._steps = [step for step in self._steps if step.step != number]
