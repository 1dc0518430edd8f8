"""Restoring among several ranks, or from a checkpoint that several ranks saved."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from ..api import ranks as world
from ..api.loading import Reading
from ..checkpoint import Checkpoint
from ..errors import ConflictError, parsing
from ..frameworks import Capture
from ..lazy import Sharded
from ..tree import ranks
from .engines import team_of
from .saving import wait_for_background
from .team import Team


def plan_as(reading: Reading, checkpoint: Checkpoint, rank: int, size: int, own_keys: bool) -> None:
    """Plan with the values of one rank, and report those that it has no counterpart for."""
    view = ranks.View(rank, size, own_keys)
    with parsing(checkpoint.path, "the record of which rank had what", AttributeError):
        seen = checkpoint.with_tree(view.of(checkpoint.tree))
    reading.prepare(seen, view.incomplete, among_ranks=size > 1)
    report = reading.plan.report
    lost = view.lost
    if reading.fresh and reading.state is not None:  # `like` need not ask for everything
        asked = {*report.missing, *report.restored, *report.mismatched}
        above = {parent for name in asked for parent in _lineage(name)}
        lost = {name: why for name, why in lost.items() if name in above or not asked.isdisjoint(_lineage(name))}
    report.missing[:] = [name for name in report.missing if lost.keys().isdisjoint(_lineage(name))]
    report.mismatched |= {name: f"{why}; rank=0 takes the first rank's" for name, why in lost.items()}


def _lineage(name: str) -> list[str]:
    return ["", *(name[:at] for at, letter in enumerate(name) if letter == "/"), name]


def _fits(reading: Reading) -> bool:
    return not (reading.plan.report.missing or reading.plan.report.unexpected or reading.plan.report.mismatched)


def _is_sharded(state: Any) -> bool:
    walk = Capture()
    with suppress(Exception):  # it need not be fit to be saved
        walk.tree(state)
    return Sharded in map(type, walk.tensors.values())


def read(reading: Reading, opener: Callable[[], Checkpoint], group: Any, timeout: float | None) -> Any:
    """Each rank opens the checkpoint and reads its own part. Together they check that it is one and the same."""
    team = None if group is None else team_of(group, timeout)
    rank, size = (team.rank, team.size) if team else world.position() if group is None else (0, 1)
    with ExitStack() as stack:
        failure: Exception | None = None
        try:
            checkpoint = stack.enter_context(opener())
            if reading.state is None and group is None:  # a plain `load` shows what every rank saved
                reading.prepare(checkpoint)
            else:
                plan_as(reading, checkpoint, rank, size, own_keys=True)
        except Exception as error:
            failure = error
        if group is None and size > 1:
            # What is spread over processes shows in the plan, unless that has gone wrong.
            fits = failure is None and _fits(reading)
            sharded = failure is None and any(type(to) is Sharded and to.holders for _, to in reading.plan.copies)
            team = team_of(sharded or (not fits and _is_sharded(reading.state)), timeout)
        if team is not None:
            return _together(team, reading, failure or checkpoint)
        if failure is not None:
            raise failure
        if reading.plan.report.missing and ranks.vary(checkpoint.tree):
            plan_as(reading, checkpoint, rank, size, own_keys=False)
        reading.check()
        return reading.finish()


def _together(team: Team, reading: Reading, checkpoint: Checkpoint | Exception) -> Any:
    def opened() -> Checkpoint:
        if isinstance(checkpoint, Exception):
            raise checkpoint
        return checkpoint

    def replan() -> list[str]:
        plan_as(reading, opened(), team.rank, team.size, own_keys=False)
        return reading.plan.report.unexpected

    result = []
    wait_for_background()
    with team.call("restore") as call:
        if not call.agree(lambda: (opened().path, opened().identity, _fits(reading)), _all_fit):
            # The work is divided in another way now, so a name is unexpected only if no rank has a use for it.
            reading.plan.report.unexpected[:] = call.agree(replan, _common)
        call.agree(reading.check)
        call.agree(lambda: result.append(reading.finish(together=True)))
    return result[0]


def _all_fit(answers: list[Any]) -> bool:
    seen: dict[str, Any] = {}
    for path, identity, _ in answers:
        if seen.setdefault(path, identity) != identity:
            raise ConflictError(f"The ranks see different checkpoints at {path}, which may just have been replaced.")
    return all(fits for _, _, fits in answers)


def _common(lists: list[list[str]]) -> list[str]:
    everywhere = set(lists[0]).intersection(*lists[1:])
    return [name for name in lists[0] if name in everywhere]
