"""What the page of a checkpoint, a diff or a run shows. `most` bounds the rows of each table."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import cells, charts, words
from .markup import Content, Html, join, table, tag
from .outline import Node, describe, outline, shown

if TYPE_CHECKING:
    from ..run.history import Step
    from ..tools.diff import Change, Diff
    from ..tools.stats import Stats
    from ..tools.summary import Summary


def _header(kind: str, title: Content, facts: Mapping[str, str]) -> Html:
    listed = (tag("div", tag("b", value), label) for label, value in facts.items())
    return tag("header", tag("p.kind", kind), tag("h1", title), tag("div.facts", listed))


def _section(title: str, note: str, *contents: Content) -> Html:
    return tag("section", tag("h2", title, tag("small", note)), *contents)


def _more(items: Sequence[Any], most: int) -> Html | None:
    return tag("p.note", f"… and {len(items) - most:,} more.") if len(items) > most else None


def checkpoint(summary: Summary, stats: Mapping[str, Stats] | None = None, most: int = 2000) -> Html:
    root = outline(summary)
    facts = {
        "parameters": words.count(summary.parameters),
        "size": words.size(summary.nbytes),
        "tensors": f"{len(summary.tensors):,}",
        "dtypes" if len(summary.dtypes) > 1 else "dtype": ", ".join(list(summary.dtypes)[:4]) or "none",
    }
    parts = [_header(f"{summary.format} checkpoint", summary.path, facts)]
    broken = {name: found for name, found in (stats or {}).items() if found.broken}
    if broken:
        title = f"NaN or infinity in {words.counted(len(broken), 'tensor')}"
        parts.append(tag("div.alarm", _section(title, "", _stats_table(summary, broken, most))))
    if summary.nbytes:
        parts.append(_section("Sizes", "area is bytes", charts.size_map(root)))
    parts.append(
        _section("Contents", "repeated layers are folded", tag("div.tree", _tree(root, 0, root.nbytes, [most])))
    )
    if sound := {name: found for name, found in (stats or {}).items() if not found.broken}:
        note = "histograms span each tensor's range, on a square-root scale"
        parts.append(_section("Values", note, _stats_table(summary, sound, most)))
    if items := list(summary.metadata.items()):
        rows = [(str(key), words.value(value, 400)) for key, value in items[:most]]
        parts.append(_section("Metadata", "", table(("key", "value"), ("name", "name.wide"), rows), _more(items, most)))
    return join(parts)


def _tree(node: Node, depth: int, total: int, budget: list[int]) -> Iterator[Html]:
    children = shown(node, fold=True)
    for index, child in enumerate(children):
        if depth and (budget[0] <= 0 or index >= 200) or index >= 1000:  # noqa: RUF021
            yield tag("p.note", f"… and {len(children) - index:,} more.", style=f"--depth:{depth}")
            return
        budget[0] -= 1
        name = tag("span.name", child.label, tag("em", f"×{child.repeats:,}") if child.repeats > 1 else None)
        dtype, shape = describe(child)
        nbytes = child.nbytes * child.repeats
        rest: Content = [tag("span.dtype", dtype), tag("span", shape)]
        if child.value is not None:
            rest = tag("span.value", child.value)
        elif child.entry and child.entry.tied_to is not None:
            rest = [rest, tag("span.tie", f"tied to {child.entry.tied_to}", title=child.entry.tied_to)]
        elif child.entry or nbytes:
            sizes = words.count(child.parameters * child.repeats), words.size(nbytes)
            rest = [rest, [tag("span.number", text) for text in sizes], charts.bar(nbytes / (total or 1))]
        row = tag("summary.row" if child.children else "div.row", name, rest, style=f"--depth:{depth}")
        if child.children:
            is_open = len(child.children) <= 24 or len(shown(child, fold=True)) <= 8
            row = tag("details", row, _tree(child, depth + 1, total, budget), open="" if is_open else None)
        yield row


def _stats_table(summary: Summary, stats: Mapping[str, Stats], most: int) -> Html:
    items = list(stats.items())
    rows = [
        (
            [name, tag("span.badge.damaged", cells.trouble(found)) if found.broken else None],
            words.shape(summary.tensors[name].shape),
            *cells.stats(found),
            found.histogram and charts.histogram(found.histogram),
        )
        for name, found in items[:most]
    ]
    kinds = ("name.wide", "faint", *["number"] * 5, "")
    return join(table(("name", "shape", *cells.STATS, "histogram"), kinds, rows), _more(items, most))


def diff(found: Diff, most: int = 2000) -> Html:
    groups = {kind: changes for kind in cells.SIGNS if (changes := found.of_kind(kind))}
    facts = {kind: f"{len(changes):,}" for kind, changes in groups.items()} | {"the same": f"{found.same:,}"}
    parts = [_header("difference", [found.a, tag("span.faint", " → "), found.b], facts)]
    moved = [change for change in groups.get("changed", []) if change.is_tensor]
    # What changed in kind is short and easily missed, so it comes before the long list of what moved.
    listed = [change for change in found.changes if change.kind != "changed" or not change.is_tensor]
    if listed:
        rows = [(tag(f"span.badge.{c.kind}", c.kind), c.name, cells.what(c)) for c in listed[:most]]
        parts.append(
            _section(
                "Names and plain values",
                "",
                table(("", "name", ""), ("", "name", "faint.wide"), rows),
                _more(listed, most),
            )
        )
    if moved:
        note = "by relative change, ‖after − before‖ / ‖before‖; bars are logarithmic"
        parts.append(_section("Changed tensors", note, _moved_table(moved[:most]), _more(moved, most)))
    return join(parts, None if found else tag("section", cells.verdict(found)))


def _moved_table(changes: Sequence[Change]) -> Html:
    logs = [math.log10(change.relative) for change in changes if 0 < (change.relative or 0) < math.inf]  # type: ignore[arg-type]
    low, high = min(logs, default=0) - 0.5, max(logs, default=0)
    rows = [
        (
            change.name,
            cells.what(change),
            charts.bar((math.log10(change.relative) - low) / (high - low) if change.relative else 0),
            *cells.movement(change),
        )
        for change in changes
    ]
    header = ("name", "", "", "relative", "largest", "elements")
    return table(header, ("name.wide", "faint", "", "number", "number", "number"), rows)


def run(path: str, steps: Sequence[Step], heat: Html | None = None, most: int = 2000) -> Html:
    best = next((step.step for step in steps if step.best), None)
    facts = {"steps saved": f"{len(steps):,}", "stored": words.size(sum(step.new_bytes for step in steps))}
    facts |= {"latest": f"{steps[-1].step:,}"} if steps else {}
    facts |= {} if best is None else {"best": f"{best:,}"}
    parts = [_header("training run", path, facts)]
    if metrics := cells.metric_names(steps)[:48]:
        series = {name: [(step.step, step.metrics[name]) for step in steps if name in step.metrics] for name in metrics}
        figures = (
            tag("figure", tag("figcaption", name), charts.curve(points, best)) for name, points in series.items()
        )
        parts.append(
            _section("Metrics", "" if best is None else "the best step is ringed", tag("div.figures", figures))
        )
    if heat:
        parts.append(_section("Change by layer", "‖after − before‖ / ‖before‖ since the step to the left", heat))
    rows = []
    for step in steps[::-1][:most]:
        number, _, *rest = cells.step(step, metrics)
        badges = [tag(f"span.badge.{mark}", mark, title=step.damage) for mark in cells.marks(step)]
        rows.append((number, badges, f"{step.date:%Y-%m-%d %H:%M:%S %Z}", *rest))
    kinds = ("number", "", "faint.wide", *["number"] * (2 + len(metrics)))
    listing = table(("step", "", "saved", "size", "new", *metrics), kinds, rows)
    return join(parts, _section("Steps", "newest first", listing, _more(steps, most)))
