"""The contents of table cells that a terminal and a page share. Text from files comes out printable."""

from __future__ import annotations

import datetime
import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from . import words

if TYPE_CHECKING:
    from ..run.history import Step
    from ..tools.diff import Change, Diff
    from ..tools.stats import Histogram, Stats

STATS = ("min", "max", "mean", "std", "zeros")
SIGNS = {"changed": "~", "reshaped": "!", "renamed": ">", "removed": "-", "added": "+"}


def stats(found: Stats) -> list[str]:
    zeros = words.percent(found.zeros / found.size, 2) if found.zeros else ""
    return [*map(words.number, (found.min, found.max, found.mean, found.std)), zeros]


def trouble(found: Stats) -> str:
    return ", ".join(f"{count:,} {kind}" for count, kind in ((found.nans, "NaN"), (found.infinities, "inf")) if count)


def bars(histogram: Histogram, count: int) -> list[float]:
    """Heights from 0 to 1 of `count` even bars over the histogram's range."""
    if len(histogram.counts) == 1:
        return [float(index == count // 2) for index in range(count)]
    counts, bins = [*histogram.counts, 0], len(histogram.counts)
    before = [0, *itertools.accumulate(counts)]
    # How many values lie below each edge, times `count`, if those of a bin are spread evenly over it.
    below = [
        before[edge // count] * count + counts[edge // count] * (edge % count)
        for edge in range(0, bins * count + 1, bins)
    ]
    heights = list(map(operator.sub, below[1:], below))
    highest = max(heights)
    return [height / highest for height in heights]


def verdict(diff: Diff) -> str:
    if not diff:
        return f"No differences in {words.counted(diff.same, 'name')}."
    counts = Counter(change.kind for change in diff.changes)
    return ", ".join(f"{count:,} {kind}" for kind, count in (*counts.items(), ("the same", diff.same))) + "."


def what(change: Change) -> str:
    """What a name holds, or held and now holds."""
    before, after = words.value(change.before, 40), words.value(change.after, 40)
    if change.kind in ("added", "removed"):
        return after if change.kind == "added" else before
    if change.was is not None:
        return f"was {words.printable(change.was)}"
    return after if before == after else f"{before} → {after}"


def movement(change: Change) -> list[str]:
    """The relative and the largest change, and the share of the elements that differ."""
    shape = getattr(change.after, "shape", None) if change.is_tensor else None
    share = None if change.differing is None or shape is None else change.differing / math.prod(shape)
    return [words.percent(change.relative), words.number(change.largest), words.percent(share)]


def metric_names(steps: Sequence[Step]) -> list[str]:
    """The one that decides which step is best comes first."""
    names = dict.fromkeys(name for step in steps for name in step.metrics)
    deciding = next((step.keep_best[0] for step in reversed(steps) if step.keep_best), None)
    return sorted(names, key=lambda name: name != deciding)


def step(found: Step, metrics: Sequence[str]) -> list[str]:
    age = words.age((datetime.datetime.now(datetime.UTC) - found.date).total_seconds())
    values = [words.number(found.metrics.get(name), 5) for name in metrics]
    return [str(found.step), age, words.size(found.nbytes), words.size(found.new_bytes), *values]


def marks(found: Step) -> list[str]:
    return [mark for mark, on in (("best", found.best), ("latest", found.latest), ("damaged", found.damage)) if on]
