"""Checkpoints, diffs and runs as lines for a terminal. rich would take longer to import than these take to print."""

from __future__ import annotations

import functools
import itertools
import math
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import click

from . import cells, words
from .outline import Node, describe, outline, shown
from .words import printable

if TYPE_CHECKING:
    from ..run.history import Step
    from ..tools.diff import Diff
    from ..tools.stats import Stats
    from ..tools.summary import Summary

#: Text that may be styled. One cell more than the table has columns is a note, which takes no part in the layout.
Row: TypeAlias = Sequence[str]

#: How many rows of one kind are shown, unless all are asked for.
MOST = 40
_BLOCKS = "▁▂▃▄▅▆▇█"
_COLOURS = {"changed": "yellow", "reshaped": "magenta", "renamed": "cyan", "removed": "red", "added": "green"}


def _dim(text: str) -> str:
    return text and click.style(text, dim=True)


def _bold(text: str) -> str:
    return click.style(text, bold=True)


def unstyled(lines: Iterable[str]) -> str:
    return click.unstyle("\n".join(lines))


@functools.lru_cache(maxsize=4096)
def _character_width(character: str) -> int:
    return 0 if unicodedata.combining(character) else 1 + (unicodedata.east_asian_width(character) in "WF")


def _width(cell: str) -> int:
    text = click.unstyle(cell) if "\x1b" in cell else cell
    return len(text) if text.isascii() else sum(map(_character_width, text))


def table(rows: Sequence[Row], aligned: str, header: Row = ()) -> Iterator[str]:
    """`aligned` has '<' or '>' for each column. A short row's last cell runs on, and empty columns are left out."""
    used = [list(map(_width, row[: len(aligned)] if len(row) >= len(aligned) else row[:-1])) for row in rows]
    widths = [min(max(column), 100) for column in itertools.zip_longest([0] * len(aligned), *used, fillvalue=0)]
    if header:
        used.insert(0, list(map(_width, header)))
        widths = [width and max(width, title) for width, title in zip(widths, used[0])]
        rows = [list(map(_dim, header)), *rows]
    for row, lengths in zip(rows, used):
        padded = [
            cell + " " * (width - length) if side == "<" else " " * (width - length) + cell
            for cell, length, side, width in zip(row, lengths, aligned, widths)
            if width
        ]
        yield "  ".join([*padded, *row[len(lengths) :]]).rstrip()


def _more(count: int) -> str:
    return _dim(f"… and {count:,} more (--all shows them)")


def heading(summary: Summary) -> Iterator[str]:
    totals = [words.counted(len(summary.tensors), "tensor"), f"{summary.parameters:,} parameters"]
    types = [printable(name) for name in summary.dtypes]
    if len(types) > 1:
        types = [f"{name} {words.size(nbytes)}" for name, nbytes in zip(types[:6], summary.dtypes.values())]
    yield f"{_bold(printable(summary.path))}  {_dim(summary.format)}"
    yield ", ".join([*totals, words.size(summary.nbytes)]) + (_dim(f" ({', '.join(types)})") if types else "")


def summary_lines(summary: Summary, everything: bool = False) -> Iterator[str]:
    yield from heading(summary)
    if rows := list(_tree_rows(outline(summary), None, everything)):
        yield ""
        yield from table(rows, "<<<>>", ("name", "dtype", "shape", "params", "size"))
    if summary.metadata:
        items = list(summary.metadata.items())
        listed = items if everything else items[:MOST]
        yield from ("", _dim("metadata"))
        yield from table([(printable(str(key))[:100], words.value(value)) for key, value in listed], "<<")
        yield from [_more(len(items) - MOST)] * (len(listed) < len(items))


def _tree_rows(node: Node, indent: str | None, everything: bool) -> Iterator[Row]:
    children = shown(node, fold=not everything)
    listed = children if everything or len(children) <= 2 * MOST else children[:MOST]
    for child in listed:
        is_last = child is children[-1]
        guide, below = ("", "") if indent is None else (indent + "├└"[is_last] + "─ ", indent + "│ "[is_last] + "  ")
        times = click.style(f" ×{child.repeats:,}", fg="magenta") if child.repeats > 1 else ""
        name = _dim(guide) + (_bold(child.label) if child.children else child.label) + times
        dtype, shape = describe(child)
        dtype = dtype and click.style(dtype, fg="cyan")
        if child.value is not None:
            yield name, click.style(f"= {child.value}", fg="green")
        elif child.entry and child.entry.tied_to is not None:
            yield name, dtype, shape, click.style(f"tied to {printable(child.entry.tied_to)}", fg="yellow")
        elif child.entry or child.nbytes:
            sizes = words.count(child.parameters * child.repeats), words.size(child.nbytes * child.repeats)
            yield name, dtype, shape, *sizes
        else:
            yield name, ""
        yield from _tree_rows(child, below, everything)
    if len(listed) < len(children):
        yield (("" if indent is None else _dim(indent + "└─ ")) + _more(len(children) - len(listed)),)


def _blocks(heights: Iterable[float]) -> str:
    return "".join([_BLOCKS[round(height * 7)] if height >= 0 else " " for height in heights])


def stats_lines(summary: Summary, found: Mapping[str, Stats]) -> Iterator[str]:
    yield from heading(summary)
    broken = sum(each.broken for each in found.values())
    said = f"NaN or infinity in {words.counted(broken, 'tensor')}." if broken else "No NaN or infinity."
    yield from (click.style(said, fg="red" if broken else "green"), "")
    rows = []
    for name, each in found.items():
        heights = [height or -1 for height in cells.bars(each.histogram, 16)] if each.histogram else []
        label = click.style(printable(name), fg="red") if each.broken else printable(name)
        trouble = click.style(cells.trouble(each), fg="red", bold=True) if each.broken else ""
        rows.append((label, trouble, *cells.stats(each), click.style(_blocks(heights), fg="cyan")))
    yield from table(rows, "<<>>>>><", ("name", "broken", *cells.STATS, "histogram"))


def diff_lines(diff: Diff, everything: bool = False) -> Iterator[str]:
    rows: list[Row] = []
    for kind, sign in cells.SIGNS.items():
        changes = diff.of_kind(kind)
        # Plain values are few and telling, so a long list of tensors does not push them out.
        for group in ([c for c in changes if c.is_tensor], [c for c in changes if not c.is_tensor]):
            listed = group if everything else group[:MOST]
            for change in listed:
                name = click.style(f"{sign} {printable(change.name)}", fg=_COLOURS[kind])
                rows.append((name, *cells.movement(change), _dim(cells.what(change))))
            rows += [("  " + _more(len(group) - MOST),)] * (len(listed) < len(group))
    if rows:
        yield from (f"{_bold(printable(diff.a))} → {_bold(printable(diff.b))}", "")
        yield from table(rows, "<>>>", ("  name", "relative", "largest", "elements"))
        yield ""
    yield cells.verdict(diff)


def sparkline(values: Sequence[float], width: int = 40) -> str:
    values = [values[index * (len(values) - 1) // (width - 1)] for index in range(width)] if values[width:] else values
    finite = [value for value in values if math.isfinite(value)] or [0]
    low, span = min(finite) / 2, max(finite) / 2 - min(finite) / 2
    return _blocks(-1 if not math.isfinite(value) else (value / 2 - low) / span if span else 0.5 for value in values)


def run_lines(path: str, steps: Sequence[Step], everything: bool = False) -> Iterator[str]:
    stored = words.size(sum(step.new_bytes for step in steps))
    yield f"{_bold(printable(path))}  {words.counted(len(steps), 'step')}, {stored} stored"
    if not steps:
        return
    metrics = cells.metric_names(steps)
    columns = metrics if everything else metrics[:5]
    listed = [step for index, step in enumerate(steps) if everything or index >= len(steps) - MOST or cells.marks(step)]
    colours = {"best": "green", "latest": "cyan", "damaged": "red"}
    rows: list[Row] = [
        (*cells.step(step, columns), *(click.style(mark, fg=colours[mark]) for mark in cells.marks(step)))
        for step in listed
    ]
    yield ""
    yield from table(rows, ">" * (4 + len(columns)), ("step", "age", "size", "new", *map(printable, columns)))
    yield from [_more(len(steps) - len(listed))] * (len(listed) < len(steps))
    trends = []
    for name in metrics:
        values = [step.metrics[name] for step in steps if name in step.metrics]
        span = f"{words.number(values[0], 4)} → {words.number(values[-1], 4)}"
        trends.append((printable(name), click.style(sparkline(values), fg="cyan"), _dim(span)))
    yield from ("", *table(trends, "<<")) if trends else ()
