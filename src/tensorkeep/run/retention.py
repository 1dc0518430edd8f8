"""Which steps of a run to keep."""

from __future__ import annotations

import datetime
import os
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from ..api.opening import verify
from ..errors import DamagedCheckpointError, UsageError, some
from . import history, intervals
from .history import Step
from .intervals import Interval
from .ownership import Ownership


class Policy:
    """A step stays if any rule keeps it. With no rule, all stay."""

    def __init__(self, keep_last: int | None, keep_best: Sequence[Any] | None, keep_every: Interval | None) -> None:
        if keep_last is not None and (type(keep_last) is not int or keep_last < 1):
            raise UsageError(f"keep_last={keep_last!r} must be a whole number of at least 1.")
        self.last = keep_last
        self.every = intervals.parse(keep_every, "keep_every")
        self.best: tuple[str, str, int] | None = None
        match keep_best:
            case None:
                pass
            case (str(metric), "min" | "max" as mode):
                self.best = (metric, mode, 1)
            case (str(metric), "min" | "max" as mode, int(count)) if count > 0:
                self.best = (metric, mode, count)
            case _:
                raise UsageError(f"keep_best={keep_best!r} must look like ('loss', 'min') or ('accuracy', 'max', 3).")

    def __bool__(self) -> bool:
        return bool(self.last or self.best or self.every)

    def unseen_metric(self, steps: Sequence[Step]) -> str | None:
        """Says so if no step has the `keep_best` metric, which may be misspelt."""
        if self.best is None or any(self.best[0] in step.metrics for step in steps):
            return None
        known = some(dict.fromkeys(name for step in steps for name in step.metrics)) or "none"
        return (
            f"No saved step has the keep_best metric {self.best[0]!r} (they have: {known}), so nothing is pruned. "
            "Check its spelling, and log it in steps that are saved."
        )

    def surplus(self, steps: Sequence[Step]) -> list[Step]:
        """Of `steps`, oldest first, those to remove. One that cannot be read is neither removed nor relied on."""
        steps = [step for step in steps if not step.damage]
        if not self or self.unseen_metric(steps):
            return []
        kept = steps[-(self.last or 1) :]
        if self.best:
            kept += history.ranked(steps, *self.best[:2])[: self.best[2]]
        if isinstance(self.every, datetime.timedelta):
            anchor = None
            for step in steps:
                if anchor is None or step.date - anchor.date >= self.every:
                    kept.append(anchor := step)
        elif self.every:
            kept += [step for step in steps if step.step % self.every == 0]
        numbers = {step.step for step in kept}
        return [step for step in steps if step.step not in numbers]


def prune(
    path: str | os.PathLike[str],
    *,
    keep_last: int | None = None,
    keep_best: Sequence[Any] | None = None,
    keep_every: Interval | None = None,
    dry_run: bool = False,
) -> list[Step]:
    """Remove the steps that no rule keeps, and return them. The newest step that verifies always stays."""
    policy = Policy(keep_last, keep_best, keep_every)
    folder = history.open_folder(path)
    if not policy:
        raise UsageError(f"{folder.place}: say what to keep, with keep_last, keep_best or keep_every.")
    with nullcontext() if dry_run else Ownership(folder.place, take_over=False):
        steps = history.list_steps(path)
        if unseen := policy.unseen_metric(steps):
            raise UsageError(f"{folder.place}: {unseen}")
        for step in reversed(steps):
            try:
                verify(folder.step(step.step))
                break
            except DamagedCheckpointError as error:
                step.damage = str(error)
        surplus = policy.surplus(steps)
        for step in () if dry_run else surplus:
            folder.remove(step.step)
    return surplus
