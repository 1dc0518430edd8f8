"""Everything that changes a run's folder: adding steps, pruning them and setting them aside."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from ..api.saving import Destination, SaveInfo
from ..checkpoint import Checkpoint
from ..errors import CheckpointWarning, UsageError, damaged, some
from ..formats.native import manifest
from ..stores import Place
from ..transfer import background
from ..tree import Tagged, ranks
from . import history
from .folder import Folder
from .history import Step
from .ownership import Ownership
from .retention import Policy

T = TypeVar("T")


def earlier(folder: Folder, policy: Policy, numbers: list[int]) -> list[Place]:
    """The steps to compare with and to share files with, newest first."""
    # If only the newest is sure to stay, the one before last may become its only fallback.
    sharing = not policy or (policy.last or 1) > 1
    return [folder.step(number) for number in numbers[:-3:-1]] if sharing else []


def as_seen(record: dict[str, Any], rank: int, size: int) -> dict[str, Any]:
    """A step's record with one rank's random states. If another number of ranks saved it, `ranks` says how many."""
    states = record.get("random", {})
    saved_by = states.info if type(states) is Tagged else 1
    if states and saved_by != size:
        return record | {"random": {}, "ranks": saved_by}
    return record | {"random": ranks.View(rank, size).of(states)}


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
        self._clear_unfinished()
        self._steps: list[Step] = []
        if policy:
            self._steps = history.read_steps(folder)
            whole = [step.step for step in self._steps]
            for number in set(self.numbers).difference(whole):
                folder.sweep(number)
            self.numbers = whole
        self._warned = False
        self.release = self.ownership.release

    def _clear_unfinished(self) -> None:
        """A killed trainer leaves one step without a manifest, and its lock. Anything else may be worth repair."""
        folder, unfinished = self.folder, []
        while self.numbers and not folder.is_committed(self.numbers[-1]):
            unfinished.append(self.numbers.pop())
        stranded = [number for number in unfinished if folder.is_stranded(number)]
        if len(stranded) > 1 and not self.numbers:
            self.ownership.release()
            raise damaged(folder.place, f"its steps {some(sorted(stranded))} have data but no {manifest.NAME}")
        for number in unfinished:
            if number in stranded:
                target = folder.set_aside(number, "unfinished")
                message = f"Step {number} of {folder.place} has no {manifest.NAME}, and was moved to {target}."
                warnings.warn(message, CheckpointWarning, stacklevel=5)
            else:
                folder.sweep(number)

    def warn_of_unseen_metric(self, new: Step, stacklevel: int = 4) -> None:
        if self.policy.best and not self._warned:
            self._warned = True
            if unseen := self.policy.unseen_metric([new, *self._steps]):
                warnings.warn(f"{self.folder.place}: {unseen}", CheckpointWarning, stacklevel=stacklevel)

    def record(self, number: int) -> dict[str, Any] | None:
        """What was noted at a step, or None if its save never finished."""
        return as_seen(self.folder.record(number), 0, 1) if self.folder.is_committed(number) else None

    def add(self, step: Step, checkpoint: Checkpoint, record: Any, destination: Destination) -> SaveInfo:
        def save(whole: Checkpoint) -> SaveInfo:
            return destination.write(whole, earlier(self.folder, self.policy, self.numbers))

        return self.commit(step, lambda: self.folder.write(step.step, checkpoint, record, save))

    def commit(self, step: Step, write: Callable[[], T]) -> T:
        """Write a step, and only then remove those that it makes surplus."""
        self.ownership.check()
        result = write()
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
