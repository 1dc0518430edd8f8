"""The parts of a tree that differ between the ranks that saved it, and the tree as one rank sees it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from . import Tagged, Tree, spell, untagged

#: A dict from `key_of(rank)` to that rank's own value. Its info is the number of ranks.
EACH = "ranks.each"
#: A dict with keys that only some ranks had. Its info is the number of ranks, and pairs of ranks and their keys.
SPLIT = "ranks.split"

_BRANCHES = frozenset({dict, list, tuple, Tagged})
_NOTHING: Any = object()


def key_of(rank: int) -> str:
    return f"rank-{rank}"


def vary(node: Tree) -> bool:
    """Whether anything in the tree depends on the rank."""
    if type(node) is Tagged:
        return node.kind in (EACH, SPLIT) or vary(node.value)
    if type(node) not in _BRANCHES:
        return False
    parts = node.values() if type(node) is dict else node
    return not _BRANCHES.isdisjoint(map(type, parts)) and any(map(vary, parts))


@dataclass
class View:
    """Picks the values of rank `rank` of `size`. With no size, the rank was chosen, and fits any checkpoint."""

    rank: int
    size: int | None = None
    #: Whether to leave out the keys that only other ranks had.
    own_keys: bool = False
    #: The values that have no counterpart for this rank and were left out, each with the reason.
    lost: dict[str, str] = field(default_factory=dict)
    #: The ids of the new branches that lack one of those.
    incomplete: set[int] = field(default_factory=set)

    def of(self, tree: Tree) -> Tree:
        seen = self._seen(tree, "")
        return {} if seen is _NOTHING else seen

    def _seen(self, node: Tree, name: str) -> Tree:
        if not vary(node):
            return node
        before = len(self.lost)
        if type(node) is not Tagged:
            items = node.items() if type(node) is dict else enumerate(node)
            seen = {key: self._seen(child, f"{name}/{spell(key)}" if name else spell(key)) for key, child in items}
            result: Tree = {key: child for key, child in seen.items() if child is not _NOTHING}
            if type(node) is not dict and len(result) == len(node):
                result = type(node)(result.values())
        elif node.kind == EACH:
            return self._own(untagged(node), node.info, name)
        elif node.kind == SPLIT:
            size, holders = node.info
            hiding = self.own_keys and size == self.size
            hidden = {key for ranks, keys in holders if hiding and self.rank not in ranks for key in keys}
            return self._seen({key: child for key, child in untagged(node).items() if key not in hidden}, name)
        elif (value := self._seen(node.value, name)) is _NOTHING:
            return value
        else:
            result = Tagged(node.kind, value, node.info)
        if len(self.lost) > before:
            self.incomplete.add(id(result))
        return result

    def _own(self, values: Mapping[str, Tree], size: int, name: str) -> Tree:
        key = key_of(self.rank)
        if self.size is None and 0 <= self.rank < size:  # another pipeline stage's values have their own first rank
            return values.get(key, next(iter(values.values())))
        if self.size == size and key in values:
            return values[key]
        cause = f"rank {self.rank} had none" if self.size in (size, None) else f"this is one of {self.size}"
        self.lost[name] = f"it differed between the {size} ranks that saved it, and {cause}"
        return _NOTHING
