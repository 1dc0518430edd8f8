"""Joining the ranks' trees into one, which holds once what they agree on and keeps each rank's own apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

from ..tensor import Tensor
from ..tree import SCALARS, Tagged, Tree, codec, ranks, tensors, untagged

#: A node, and the ranks that have it.
Variant: TypeAlias = tuple[Sequence[int], Tree]

_OPTIMIZER = "torch.optimizer"


class Merger:
    """Equal tensors must be one object. `numbers` gives each tensor's place in the manifest, by its id."""

    def __init__(self, size: int, numbers: Mapping[int, int] | None = None) -> None:
        self.size, self.numbers = size, numbers

    def merge(self, variants: Sequence[Variant], root: bool = True) -> Tree:
        first = variants[0][1]
        if all(node is first for _, node in variants):
            return first
        cls, nodes = type(first), [node for _, node in variants]
        if cls in (dict, list, tuple, Tagged) and all(type(node) is cls for node in nodes):
            # Where there are tensors, ranks hold parts of one whole. Plain data is a rank's own, unless its
            # keys are the same everywhere.
            if cls is dict and (root or all(node.keys() == first.keys() for node in nodes) or _hold_tensors(nodes)):
                return self._dicts(variants)
            if cls is Tagged and (merged := self._tagged(variants, root)) is not None:
                return merged
            if cls in (list, tuple) and all(len(node) == len(first) for node in nodes) and _hold_tensors(nodes[:1]):
                columns = ([(who, node[at]) for who, node in variants] for at in range(len(first)))
                return cls(self.merge(column, False) for column in columns)
        if self._equal(nodes):
            return first
        each = sorted((rank, at) for at, (who, _) in enumerate(variants) for rank in who)
        return Tagged(ranks.EACH, {ranks.key_of(rank): nodes[at] for rank, at in each}, self.size)

    def _equal(self, nodes: Sequence[Tree]) -> bool:
        """In type and in every bit, unlike `==`."""
        first = nodes[0]
        if type(first) in SCALARS and type(first) is not float:
            return all(type(node) is type(first) and node == first for node in nodes)
        spellings = (msgspec.json.encode(codec.encode(node, self.numbers)) for node in nodes)
        return all(map(next(spellings).__eq__, spellings))

    def _dicts(self, variants: Sequence[Variant]) -> Tree:
        columns: dict[Any, list[Variant]] = {}
        for who, node in variants:
            for key, child in node.items():
                columns.setdefault(key, []).append((who, child))
        holders: dict[tuple[int, ...], list[Any]] = {}
        for key, column in columns.items():
            if len(column) < len(variants):
                holders.setdefault(tuple(rank for who, _ in column for rank in who), []).append(key)
        merged = {key: self.merge(column, False) for key, column in columns.items()}
        split = [[sorted(who), keys] for who, keys in holders.items()]
        return Tagged(ranks.SPLIT, merged, [self.size, split]) if holders else merged

    def _tagged(self, variants: Sequence[Variant], root: bool) -> Tree | None:
        nodes = [node for _, node in variants]
        kind, info = nodes[0].kind, nodes[0].info
        if any(node.kind != kind for node in nodes):
            return None
        if kind == _OPTIMIZER and any(node.info != info for node in nodes):
            return self._optimizers(variants)
        if not (root or kind in (_OPTIMIZER, "Namespace", "SimpleNamespace") or _hold_tensors(nodes)):
            return None
        if kind == "OrderedDict":  # the versions of a model's modules
            infos = [node.info for node in nodes if node.info is not None]
            info = {key: value for each in infos for key, value in each.items()} if infos else None
        elif not self._equal([node.info for node in nodes]):
            return None
        elif kind != _OPTIMIZER and "." in kind and not self._equal(nodes):
            return None  # the parts of a sparse tensor or a key belong together
        return Tagged(kind, self.merge([(who, node.value) for who, node in variants], root), info)

    def _optimizers(self, variants: Sequence[Variant]) -> Tree | None:
        """Pipeline stages each number their parameters from 0. Join them by name, as one optimizer of them all."""
        if not all(node.info is not None and len(set(node.info)) == len(node.info) for _, node in variants):
            return None
        groups: dict[bytes, tuple[dict[str, Any], list[str]]] = {}
        home: dict[str, bytes] = {}
        for _, node in variants:
            names = iter(node.info)
            for position, group in enumerate(node.value["param_groups"]):
                settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
                spelt = msgspec.json.encode([position, codec.encode(settings, self.numbers)])
                members = groups.setdefault(spelt, (settings, []))[1]
                for _, name in zip(group["params"], names):
                    if name not in home:
                        members.append(name)
                    if home.setdefault(name, spelt) != spelt:
                        return None
        order = {name: at for at, name in enumerate(name for _, members in groups.values() for name in members)}
        joined = [settings | {"params": [order[name] for name in members]} for settings, members in groups.values()]
        renumbered = []
        for who, node in variants:
            own = (number for group in node.value["param_groups"] for number in group["params"])
            new = {number: order[name] for number, name in zip(own, node.info)}
            state = {new.get(key, key): entry for key, entry in untagged(node.value["state"]).items()}
            renumbered.append((who, node.value | {"state": state, "param_groups": joined}))
        return Tagged(_OPTIMIZER, self.merge(renumbered), list(order))


def plain(node: Tree) -> Tree:
    """Merged plain data without the record of ranks, for metadata, which is shown but never restored."""
    if type(node) is Tagged and node.kind in (ranks.EACH, ranks.SPLIT):
        node = node.value
    return {key: plain(child) for key, child in node.items()} if type(node) is dict else node


def _hold_tensors(nodes: Sequence[Tree]) -> bool:
    return any(isinstance(node, Tensor) or tensors(node) for node in nodes)
