"""A run that several ranks train. Rank 0 owns the folder, and alone commits, prunes and sets aside."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ..api.saving import Destination, SaveInfo
from ..checkpoint import Checkpoint
from ..run.folder import Folder
from ..run.history import Step
from ..run.keeper import Keeper, as_seen, earlier
from ..run.retention import Policy
from ..stores import Place
from ..tree import Tagged, codec, ranks
from . import saving
from .agreement import Agreement
from .team import Team

T = TypeVar("T")


class SharedKeeper:
    """What a `Keeper` does, as collective calls."""

    def __init__(self, folder: Folder, policy: Policy, team: Team) -> None:
        self.folder, self.policy, self.team = folder, policy, team
        self._keeper: Keeper | None = None

        def own() -> tuple[list[int], str]:
            self._keeper = Keeper(folder, policy)
            return self._keeper.numbers, os.urandom(8).hex()

        numbers, token = self._by_leader("open", own)
        self.numbers: list[int] = list(numbers)
        # Channels of its own, so that nothing is taken for a call of an earlier run, or of the training script.
        channel = f"{team.channel}/{token}"
        self.team = dataclasses.replace(team, channel=channel, farewell=f"{channel}/farewell")
        self.agreement = Agreement(dataclasses.replace(self.team, channel=f"{channel}/due"))
        self.release = weakref.finalize(self, _release, self.team, self.agreement, self._keeper)

    def _by_leader(self, what: str, work: Callable[[], T]) -> T:
        saving.wait_for_background()
        with self.team.call(f"{what} {self.folder.place.key}") as call:
            return call.agree(lambda: None, lambda _: work())

    def warn_of_unseen_metric(self, new: Step) -> None:
        if self._keeper:
            self._keeper.warn_of_unseen_metric(new, stacklevel=5)

    def record(self, number: int) -> dict[str, Any] | None:
        """This rank's part of the record. Only rank 0 reads it, so all agree on whether the step is there."""
        saving.wait_for_background()
        size, answers = self.team.size, []
        with self.team.call(f"resume {self.folder.step(number).key}") as call:
            call.gather(lambda: None)
            if self._keeper:
                whole = self.folder.record(number) if self.folder.is_committed(number) else None
                answers = [None if whole is None else codec.encode(as_seen(whole, rank, size)) for rank in range(size)]
            return codec.decode(call.scatter(answers))  # type: ignore[no-any-return]

    def add(self, step: Step, checkpoint: Checkpoint, record: Any, destination: Destination) -> SaveInfo:
        def around(records: list[Any], commit: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
            assert self._keeper is not None
            names = dict.fromkeys(name for each in records for name in each["metrics"])
            step.metrics = {
                name: _mean([r["metrics"][name] for r in records if name in r["metrics"]]) for name in names
            }
            states = {ranks.key_of(rank): each["random"] for rank, each in enumerate(records)}
            joint = record | {"metrics": step.metrics, "random": Tagged(ranks.EACH, states, len(records))}
            return self._keeper.commit(step, lambda: commit({"run": joint})) | {"kept": self._keeper.numbers}

        checkpoint.extras = record
        before = earlier(self.folder, self.policy, self.numbers)
        info = saving.write(self.team, destination, lambda: checkpoint, before, around)
        self.numbers[:] = info.details.pop("kept")  # type: ignore[attr-defined]
        return info

    def set_aside(self, number: int, why: str) -> Place | str:
        keeper: Any = self._keeper
        target = self._by_leader(f"set aside step {number} of", lambda: str(keeper.set_aside(number, why)))
        self.numbers.remove(number)
        return target


def _mean(values: list[float]) -> float:
    """Exactly the value that all ranks logged, if they agree."""
    return values[0] if len(set(values)) == 1 else sum(values) / len(values)


def _release(team: Team, agreement: Agreement, keeper: Keeper | None) -> None:
    if keeper:
        keeper.release()
    team.disband()
    agreement.close()
