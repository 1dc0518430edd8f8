"""A checkpoint's names as a tree for people: split at dots and slashes, with repeated layers folded."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from ..tools.summary import Entry, Summary
from . import words

_BEFORE_SEPARATOR = re.compile(r"(?<=.)(?=[/.].)", re.DOTALL)
_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})([^0-9]*)", re.DOTALL)
_MOST_LEVELS = 24


@dataclass(slots=True)
class Node:
    #: With the separator that comes before it, so that the labels down to a node spell its name.
    key: str
    entry: Entry | None = None
    #: A plain value, as it is shown.
    value: str | None = None
    children: list[Node] = field(default_factory=list)
    parameters: int = 0
    nbytes: int = 0
    #: How many alike siblings it stands for. `parameters` and `nbytes` are those of one.
    repeats: int = 1
    #: Equal for nodes whose contents look the same.
    look: int = 0

    @property
    def label(self) -> str:
        return words.printable(self.key[1:] if self.key[:1] in "/." and len(self.key) > 1 else self.key)


def outline(summary: Summary) -> Node:
    root = Node("")
    nodes: dict[tuple[int, str], Node] = {}
    for name in (*summary.tensors, *summary.values):
        node = root
        for key in _BEFORE_SEPARATOR.split("/" + name, _MOST_LEVELS):
            if (below := nodes.get((id(node), key))) is None:
                below = nodes[id(node), key] = Node(key)
                node.children.append(below)
            node = below
        if name in summary.tensors:
            node.entry = summary.tensors[name]
        else:
            node.value = words.value(summary.values[name])
    _total(root, {})
    return root


def _total(node: Node, looks: dict[Hashable, int]) -> None:
    own: Hashable = node.value
    if entry := node.entry:
        own = (entry.dtype, entry.shape, entry.stored_as, entry.tied_to)
        if entry.tied_to is None:
            node.parameters, node.nbytes = entry.parameters, entry.nbytes
    for child in node.children:
        _total(child, looks)
        node.parameters += child.parameters
        node.nbytes += child.nbytes
    if node.children:
        own = (own, frozenset((child.key, child.look) for child in node.children))
    node.look = looks.setdefault(own, len(looks))


def shown(node: Node, fold: bool) -> list[Node]:
    """A node's children: numbered ones in order, alike ones as one if `fold`, and chains of only children joined."""
    return [_joined(child, fold) for child in _siblings(node, fold)]


def _joined(node: Node, fold: bool) -> Node:
    while node.entry is None and node.value is None and len(below := _siblings(node, fold)) == 1:
        node = replace(below[0], key=node.key + below[0].key, repeats=node.repeats * below[0].repeats)
    return node


def _siblings(node: Node, fold: bool) -> list[Node]:
    series: dict[str | tuple[str, str], list[tuple[int, str, Node]]] = {}
    for child in node.children:
        found = _NUMBERED.fullmatch(child.key)
        stem, digits = ((found[1], found[3]), found[2]) if found else (child.key, "0")
        series.setdefault(stem, []).append((int(digits), digits, child))
    result = []
    for stem, members in series.items():
        alike: dict[int, list[tuple[int, str, Node]]] = {}
        for member in sorted(members, key=lambda member: member[0]):
            alike.setdefault(member[2].look if fold else id(member), []).append(member)
        for group in alike.values():
            child = group[0][2]
            if len(group) > 1 and isinstance(stem, tuple):
                numbers = _ranges([member[:2] for member in group])
                child = replace(child, key=f"{stem[0]}{{{numbers}}}{stem[1]}", repeats=len(group))
            result.append(child)
    return result


def _ranges(numbers: list[tuple[int, str]]) -> str:
    """Such as '0..11', '1,3' or '2,14,…,62'."""
    steps = {b[0] - a[0] for a, b in itertools.pairwise(numbers)}
    texts = [text for _, text in numbers]
    if len(texts) > 2 and steps == {1}:
        return f"{texts[0]}..{texts[-1]}"
    return ",".join(texts if len(texts) <= 4 else [*texts[:2], "…", texts[-1]])


def describe(node: Node) -> tuple[str, str]:
    """A leaf's type and shape."""
    if (entry := node.entry) is None:
        return "", ""
    return words.printable(entry.stored_as or entry.dtype), words.shape(entry.shape)
