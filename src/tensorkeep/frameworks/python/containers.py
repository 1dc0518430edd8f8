"""Mappings, sequences, named tuples, namespaces and dataclasses."""

from __future__ import annotations

import argparse
import copy
import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from ...tree import SCALARS, Tagged, Tree, untagged
from .. import matching
from ..adapter import Container, Later
from ..capture import AS_THEY_ARE, Capture
from ..plan import Plan

FACTORIES = {factory.__name__: factory for factory in (int, float, str, list, set, dict)}


class AnyMapping(Container):
    grows = True

    def __init__(self, cls: type) -> None:
        self.mutable = issubclass(cls, MutableMapping)
        self.shrinks = issubclass(cls, Counter | defaultdict)

    def items(self, value: Any) -> Mapping[Any, Any]:
        return value  # type: ignore[no-any-return]

    def node(self, value: Any, children: dict[Any, Tree]) -> Tree:
        if type(value) is OrderedDict:  # torch keeps the versions of a state_dict's modules in this attribute
            versions = getattr(value, "_metadata", None)
            return Tagged("OrderedDict", children, None if versions is None else Capture().plain(dict(versions), ""))
        if type(value) is defaultdict:
            factory = next((name for name, known in FACTORIES.items() if known is value.default_factory), None)
            return Tagged("defaultdict", children, factory)
        return Tagged("Counter", children) if type(value) is Counter else children

    def update(self, value: Any, items: dict[Any, Any]) -> None:
        kept = [key for key in value if key in items]
        in_order = kept == list(items)[: len(kept)]
        for key in [key for key in value if not in_order or key not in items]:
            del value[key]
        for key, child in items.items():
            value[key] = child

    def rebuilt(self, value: Any, items: dict[Any, Any]) -> Any:
        if type(value) in (dict, OrderedDict, Counter) or isinstance(value, defaultdict):
            return super().rebuilt(value, items)
        # A shallow copy of a user's class may share its contents with the original.
        with suppress(TypeError, ValueError):
            if (other := type(value)(items)).keys() == items.keys():
                return other
        self.update(other := copy.deepcopy(value), items)
        return other


class AnySequence(Container):
    grows = shrinks = True

    def __init__(self, cls: type) -> None:
        self.mutable = not issubclass(cls, tuple)

    def items(self, value: Any) -> Mapping[Any, Any]:
        return dict(enumerate(value))

    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        simple = AS_THEY_ARE.issuperset(map(type, value))
        parts = list(value if simple else walk.children(self.items(value), name).values())
        if isinstance(value, deque):
            return Tagged("deque", parts, value.maxlen)
        return tuple(parts) if isinstance(value, tuple) else parts

    def plan(self, target: Any, stored: Tree, name: str, plan: Plan) -> Later | None:
        node = untagged(stored)
        if type(node) is dict and all(type(key) is str and key.isdecimal() for key in node):
            stored = dict(sorted((int(key), child) for key, child in node.items()))  # from a format with no lists
        elif type(node) in (list, tuple) and SCALARS.issuperset(map(type, (*node, *target))):
            plan.report.restored.append(name)  # a long history needs no plan for each number
            if plan.fresh or not self.mutable or plan.is_contested(target, stored):
                return lambda: self.rebuilt(target, dict(enumerate(node)))
            plan.actions.append((name, lambda: self.update(target, dict(enumerate(node)))))
            return None
        return super().plan(target, stored, name, plan)

    def update(self, value: Any, items: dict[Any, Any]) -> None:
        value.clear()
        value.extend(items.values())

    def rebuilt(self, value: Any, items: dict[Any, Any]) -> Any:
        return super().rebuilt(value, items) if self.mutable else type(value)(items.values())


class NamedTuple(Container):
    mutable = False

    def items(self, value: Any) -> Mapping[Any, Any]:
        return dict(zip(value._fields, value))

    def plan(self, target: Any, stored: Tree, name: str, plan: Plan) -> Later | None:
        fields = matching.branch(stored) or {}
        if [str(key) for key in fields] == [str(index) for index in range(len(target))]:
            stored = dict(zip(target._fields, fields.values()))  # a pickle keeps only the positions
        return super().plan(target, stored, name, plan)

    def rebuilt(self, value: Any, items: dict[Any, Any]) -> Any:
        return value._replace(**items)


class Attributes(Container):
    """A namespace or a dataclass."""

    def __init__(self, cls: type) -> None:
        self.fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else None
        self.grows = self.fields is None
        self.mutable = self.fields is None or not cls.__dataclass_params__.frozen  # type: ignore[attr-defined]

    def items(self, value: Any) -> Mapping[Any, Any]:
        if self.fields is None:
            return dict(vars(value))
        # Public attributes that are no fields, such as those set by `__post_init__`, are state too.
        others = [
            name
            for name in getattr(value, "__dict__", ())
            if name[0] != "_" and not isinstance(getattr(type(value), name, None), cached_property)
        ]
        return {name: getattr(value, name) for name in (*self.fields, *others) if hasattr(value, name)}

    def has_room_for(self, key: Any) -> bool:
        return key in (self.fields or ())

    def node(self, value: Any, children: dict[Any, Tree]) -> Tree:
        standard = type(value) in (argparse.Namespace, SimpleNamespace)
        return Tagged(type(value).__name__, children) if standard else children

    def update(self, value: Any, items: dict[Any, Any]) -> None:
        for name, child in items.items():
            (setattr if self.mutable else object.__setattr__)(value, name, child)
