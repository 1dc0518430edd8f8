"""The pictures on a page, in plain HTML and SVG."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from . import cells, words
from .markup import Html, tag
from .outline import Node, describe, shown

if TYPE_CHECKING:
    from ..tools.stats import Histogram

_MAP = (1080, 440)
_HUES = (215, 172, 265, 32, 340, 195, 135, 12, 290, 48)


class _Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float


def _squarified(sizes: Sequence[float], box: _Box) -> Iterator[_Box]:
    """Tile the box with the sizes, largest first, in strips that keep each tile near to a square."""
    x, y, width, height = box
    scale = width * height / sum(sizes)
    areas, start = [size * scale for size in sizes], 0
    while start < len(areas):
        side, stop, total, worst = max(min(width, height), 1e-9), start, 0.0, math.inf
        while stop < len(areas):
            square = ((total + areas[stop]) / side) ** 2
            if (ratio := max(areas[start] / square, square / areas[stop])) > worst:
                break
            total, worst, stop = total + areas[stop], ratio, stop + 1
        depth, along = total / side, 0.0
        for area in areas[start:stop]:
            length = area / depth
            yield _Box(x, y + along, depth, length) if width >= height else _Box(x + along, y, length, depth)
            along += length
        x, y, width, height = (
            (x + depth, y, width - depth, height) if width >= height else (x, y + depth, width, height - depth)
        )
        start = stop


def size_map(root: Node) -> Html:
    """Every tensor's area is its size. The same part of each layer has the same colour."""
    return tag("div.map", _tiles(root, "", _Box(0, 0, *_MAP), {}, 0))


def _tiles(node: Node, prefix: str, box: _Box, hues: dict[str, int], frames: int) -> Iterator[Html]:
    children = shown(node, fold=False)
    if own := node.nbytes - sum(child.nbytes for child in children):  # a tensor with others under its name
        children.append(Node("", node.entry, nbytes=own))
    children.sort(key=lambda child: -child.nbytes)
    least = max(1, node.nbytes * 120 / (box.width * box.height))  # anything smaller could not be seen
    large = [child for child in children if child.nbytes >= least][:400]
    rest = node.nbytes - sum(child.nbytes for child in large)
    others = [Node(f"/{len(children) - len(large):,} more", nbytes=rest)] if rest >= least else []
    if not large + others:
        return
    for child, tile in zip(large + others, _squarified([child.nbytes for child in large + others], box)):
        name = prefix + child.key
        if child.children and min(tile.width, tile.height) > 14:
            # A frame takes room from its contents, so only the outer groups of several large parts get one.
            is_group = len(large) > 1 and max(part.nbytes for part in child.children) < 0.95 * child.nbytes
            framed = is_group and frames < 2 and tile.width > 70 and tile.height > 60
            if framed:
                yield tag(
                    "div.group", child.label, style=_placed(tile), title=f"{name[1:]}: {words.size(child.nbytes)}"
                )
            inside = _Box(tile.x + 3, tile.y + 18, tile.width - 6, tile.height - 21) if framed else tile
            yield from _tiles(child, name, inside, hues, frames + framed)
            continue
        hue = hues.setdefault(re.sub(r"\d+", "", name), _HUES[len(hues) % len(_HUES)])
        label = [name[1:] if tile.width > 7 * len(name) else _short(name), tag("small", words.size(child.nbytes))]
        yield tag(
            "div.tile",
            label if tile.width > 44 and tile.height > 32 else None,
            style=f"{_placed(tile)};--hue:{hue}",
            title=" ".join([f"{name[1:]}:", *describe(child), words.size(child.nbytes)]),
        )


def _short(name: str) -> str:
    """The last part of a name that tells it from others."""
    parts = re.split(r"[/.]", name)
    return parts[-2] if len(parts) > 2 and parts[-1] in ("weight", "kernel") else parts[-1]


def _placed(box: _Box) -> str:
    sides = zip(("left", "top", "width", "height"), box, _MAP * 2)
    return ";".join(f"{side}:{100 * value / whole:.2f}%" for side, value, whole in sides)


def histogram(found: Histogram) -> Html:
    # The square root keeps thin tails in sight, which is where trouble shows.
    steps = "".join(f"V{24 - (height and max(1, 24 * height**0.5)):.0f}h4" for height in cells.bars(found, 32))
    return tag("svg.histogram", tag("path", d=f"M0 24{steps}V24z"), viewBox="0 0 128 24", role="img")


def bar(share: float) -> Html:
    return tag("span.bar", tag("i", style=f"width:{100 * min(1, max(0, share)):.1f}%"))


def curve(points: Sequence[tuple[int, float]], best: int | None) -> Html:
    """A metric over steps, with the best step ringed."""
    points = [point for point in points if math.isfinite(point[1])]
    if not points:
        return tag("p.note", "No finite value.")
    first, last = points[0][0], points[-1][0]
    low, high = min(value for _, value in points), max(value for _, value in points)

    def x(step: int) -> str:
        return f"{56 + 274 * ((step - first) / (last - first) if last > first else 0.5):.1f}"

    def y(value: float) -> str:
        return f"{122 - 110 * ((value / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else 0.5):.1f}"

    parts = []
    for value in {low, low / 2 + high / 2, high}:
        parts.append(tag("path.grid", d=f"M56 {y(value)}H330"))
        parts.append(tag("text", words.number(value), x=50, y=y(value), dy=3.5, text_anchor="end"))
    for step, anchor in {first: "start", last: "end"}.items():
        parts.append(tag("text", f"{step:,}", x=x(step), y=141, text_anchor=anchor))
    parts.append(tag("polyline.line", points=" ".join(f"{x(step)},{y(value)}" for step, value in points)))
    for step, value in points:
        if step == best or len(points) <= 60:
            title = tag("title", f"step {step:,}: {words.number(value, 6)}")
            parts.append(tag("circle.ring" if step == best else "circle", title, cx=x(step), cy=y(value), r=2.4))
    return tag("svg.curve", parts, viewBox="0 0 340 148", role="img")


def heat_map(steps: Sequence[int], columns: Sequence[Mapping[str, float]]) -> Html:
    """`columns[i]` has each layer's change from `steps[i]` to the next. Colours follow its logarithm."""
    moved = sorted(value for column in columns for value in column.values() if 0 < value < math.inf) or [1.0]
    low, high = moved[len(moved) // 100], moved[-1 - len(moved) // 100]  # one outlier must not wash out the rest

    def cell(layer: str, index: int) -> Html:
        value = columns[index].get(layer)
        said = "not compared" if value is None else words.percent(value) if value else "unchanged"
        title = f"{layer}, step {steps[index]:,} to {steps[index + 1]:,}: {said}"
        if not value or value == math.inf:
            return tag("i.absent" if value is None else "i.unbounded" if value else "i", title=title)
        heat = (math.log(value) - math.log(low)) / (math.log(high) - math.log(low)) if high > 1.001 * low else 0.5
        return tag("i.hot", title=title, style=f"--heat:{min(1, max(0, heat)):.2f}")

    layers = list(dict.fromkeys(layer for column in columns for layer in column))[:400]
    rows = [[tag("span", layer), *(cell(layer, index) for index in range(len(columns)))] for layer in layers]
    every = -(-len(columns) // 10)
    ticks = [tag("b", f"{step:,}" if index % every == 0 else "") for index, step in enumerate(steps[1:])]
    keys = [tag("i"), "unchanged", tag("i.unbounded"), "from zero, or to NaN or infinity"]
    legend = tag("p.legend", words.percent(low, 2), tag("i.ramp"), words.percent(high, 2), keys)
    return tag("div", tag("div.heat", rows, tag("span"), ticks, style=f"--columns:{len(columns)}"), legend)
