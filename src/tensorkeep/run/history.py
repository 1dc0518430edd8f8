"""Reading a run: its steps with their metrics and sizes, and the paths that name one of them."""

from __future__ import annotations

import datetime
import errno
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import DamagedCheckpointError, NotFoundError, UsageError, some
from ..formats.native import manifest
from ..stores import Place, locate
from .folder import Folder
from .ownership import is_owned

_REFERENCE = re.compile(r"(.+)@(latest|best|\d+)")


@dataclass
class Step:
    #: How many training steps were complete when it was saved.
    step: int
    path: str
    date: datetime.datetime
    metrics: dict[str, float] = field(default_factory=dict)
    #: The run's `keep_best` when it was saved: a metric, 'min' or 'max', and how many to keep.
    keep_best: tuple[str, str, int] | None = None
    #: Why its record cannot be read, if it cannot.
    damage: str | None = None
    nbytes: int = 0
    #: The size of the files that no earlier step shares.
    new_bytes: int = 0
    best: bool = False
    latest: bool = False


def read_step(folder: Folder, number: int) -> Step:
    """A step without its sizes and marks."""
    place = folder.step(number)
    damage, record = None, dict[str, Any]()
    try:
        record = folder.record(number)
    except DamagedCheckpointError as error:
        damage = str(error)
    date = record.get("date")
    if date is None:
        found = place.info()
        date = datetime.datetime.fromtimestamp(found.modified if found else 0, datetime.UTC)
    return Step(number, str(place), date, record.get("metrics", {}), record.get("keep_best"), damage)


def read_steps(folder: Folder) -> list[Step]:
    steps = []
    for number in folder.newest_first():
        try:
            steps.append(read_step(folder, number))
        except NotFoundError:  # pruned a moment ago
            continue
    return steps[::-1]


def ranked(steps: Iterable[Step], metric: str, mode: str) -> list[Step]:
    """Best first, and of equals the earliest. NaN is never best."""
    scored = [step for step in steps if not math.isnan(step.metrics.get(metric, math.nan))]
    return sorted(scored, key=lambda step: step.metrics[metric] * (1 if mode == "min" else -1))


def criterion(steps: Sequence[Step]) -> tuple[str, str, int] | None:
    """What 'best' means in this run: the newest `keep_best` that it was trained with."""
    return next((step.keep_best for step in reversed(steps) if step.keep_best), None)


def open_folder(path: str | os.PathLike[str] | Place) -> Folder:
    place = locate(path)
    folder = Folder.find(place)
    if folder is None:
        raise NotFoundError(f"{place} is not a run: it has no steps. Check the path.", errno.ENOENT)
    return folder


def list_steps(path: str | os.PathLike[str] | Place) -> list[Step]:
    """A run's steps, oldest first. It takes no lock, so it works beside the trainer."""
    folder = open_folder(path)
    steps = read_steps(folder)
    seen: set[str] = set()
    for step in steps:
        for path_in_run in folder.files(step.step):
            size = found.size if (found := (folder.place / path_in_run).info()) else 0
            name = path_in_run.rpartition("/")[2]
            # A shared data file keeps its name, which no other file has.
            shared = folder.format == "native" and name in seen and name != manifest.NAME
            step.nbytes += size
            step.new_bytes += 0 if shared else size
            seen.add(name)
    if steps:
        steps[-1].latest = True
    if best := criterion(steps):
        for step in ranked(steps, *best[:2])[:1]:
            step.best = True
    return steps


def reference(place: Place) -> tuple[Folder, str] | None:
    """The run that a path means, and which of its steps. A name that exists is taken literally."""
    if (found := _REFERENCE.fullmatch(place.name)) and place.info() is None:
        base = place.parent / found[1]
        folder = Folder.find(base) if found[2].isdecimal() else Folder.find(base) or Folder(base)
        return None if folder is None else (folder, found[2])
    folder = Folder.find(place)
    return None if folder is None else (folder, "latest")


def pick(folder: Folder, which: str, place: Place) -> Place:
    """The step that a `reference` stands for."""
    if which.isdecimal() and folder.is_committed(int(which)):
        return folder.step(int(which))
    # A second look, because the trainer may prune every step of a listing before it is gone through.
    newest = next((number for _ in range(3) for number in folder.newest_first()), None)
    if newest is None:
        raise NotFoundError(f"{folder.place} has no saved step. Check the path.", errno.ENOENT)
    if which == "latest":
        return folder.step(newest)
    if which != "best":
        cause = f"{folder.place} has no step {int(which)}. Choose from {some(folder.newest_first(), 10)}."
        raise NotFoundError(cause, errno.ENOENT)
    steps = read_steps(folder)
    if damage := next((step.damage for step in steps if step.damage), None):
        raise DamagedCheckpointError(f"{place}: the best step cannot be told, so name one by number. {damage}")
    if (best := criterion(steps)) is None:
        raise UsageError(f"{folder.place} was trained without keep_best, so no step is best. Name one by number.")
    if not (scored := ranked(steps, *best[:2])):
        raise NotFoundError(f"No step of {folder.place} has a value for {best[0]!r}. Name one by number.", errno.ENOENT)
    return folder.step(scored[0].step)


def refuse_writing(place: Place) -> None:
    if found := reference(place):
        raise UsageError(f"{place} names a step of the run {found[0].place}, for reading. Use Run to add a step.")
    if is_owned(place):
        raise UsageError(f"{place} is the folder of a run that has no step yet. Use Run to add one.")
