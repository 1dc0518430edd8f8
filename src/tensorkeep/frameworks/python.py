"""Python's own values and containers, users' classes, and anything with a `state_dict`."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import enum
import os
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np

from .. import dtypes
from ..checkpoint import Checkpoint
from ..tensor import BufferTensor, Tensor
from ..tree import SCALARS, Tagged, Tree, untagged, values
from . import matching
from .adapter import Adapter, Container, Later, Stateful
from .capture import AS_THEY_ARE, Capture, refuse
from .plan import Plan

# Longer bytes go to a data file, where they cost no base64.
_INLINE_BYTES = 1 << 16
_FACTORIES = {factory.__name__: factory for factory in (int, float, str, list, set, dict)}


class Scalar(Adapter):
    """Formats with no plain values keep them as 0-d tensors, which a plain target takes back as plain values."""

    def plan(self, target: Any, stored: Tree, name: str, plan: Plan) -> Later | None:
        later = plan.build(stored, name)
        if not isinstance(stored, Tensor) or stored.shape or stored.origin.framework != "numpy":
            return later
        return lambda: _plain_like(target, later()) if isinstance(later(), np.ndarray) else later()


def _plain_like(target: Any, array: Any) -> Any:
    if isinstance(target, np.generic):
        return array[()]
    value = array.item()
    return value.decode(errors="surrogateescape") if isinstance(target, str) and isinstance(value, bytes) else value


class _Bytes(Scalar):
    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        if len(value) <= _INLINE_BYTES:
            return copy.copy(value)
        tensor = BufferTensor(dtypes.BYTE, (len(value),), memoryview(bytes(value)))
        return Tagged("bytes", tensor, type(value) is bytearray)


class _Derived(Adapter):
    """An enum, or a subclass of a plain type: stored as the plain value, and made again from it."""

    def __init__(self, plain: Callable[[Any], Any]) -> None:
        self.plain = plain

    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        return walk.plain(self.plain(value), name)

    def plan(self, target: Any, stored: Tree, name: str, plan: Plan) -> Later | None:
        if stored is None:
            return plan.build(stored, name)
        if type(stored) is Tagged and type(stored.value) is tuple and len(stored.value) == 1:
            stored = stored.value[0]  # a pickle keeps the argument that the class was called with
        try:
            value = type(target)(stored)
        except (ValueError, TypeError):
            plan.mismatch(name, f"the stored {stored!r:.60} is no {type(target).__name__}")
            return None
        plan.report.restored.append(name)
        return lambda: value


class _Set(Adapter):
    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        members = (walk.key(member, name) for member in value)
        return set(members) if isinstance(value, set) else frozenset(members)

    def plan(self, target: Any, stored: Tree, name: str, plan: Plan) -> Later | None:
        if not isinstance(stored, set | frozenset):
            return plan.build(stored, name)
        plan.report.restored.append(name)
        known = {matching.plain_key(member): member for member in target}
        members = [known.get(member, member) for member in stored]
        if plan.fresh or not isinstance(target, set) or plan.is_contested(target, stored):
            return lambda: type(target)(members)
        plan.actions += [(name, target.clear), (name, lambda: target.update(members))]
        return None


class _Mapping(Container):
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
            factory = next((name for name, known in _FACTORIES.items() if known is value.default_factory), None)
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


class _Sequence(Container):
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


class _NamedTuple(Container):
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


class _Attributes(Container):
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


class StateDict(Stateful):
    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        return walk.node(value.state_dict(), name)

    def fill(self, target: Any, stored: Tree, name: str, plan: Plan) -> None:
        if not hasattr(target, "load_state_dict"):
            plan.mismatch(name, f"a {type(target).__name__} has state_dict but no load_state_dict")
            return
        current, keys = target.state_dict(), matching.branch(stored)
        if isinstance(current, Mapping) and current and _is_of_another_class(current, keys or {}):
            plan.mismatch(name, f"what is stored there is not the state of a {type(target).__name__}")
            return
        with plan.mode(fresh=True, loose=True):
            state = plan.visit(current, stored, name)
        if state is not None:
            plan.actions.append((name, lambda: self.load(target, state())))

    def load(self, target: Any, state: Any) -> None:
        target.load_state_dict(state)


def _is_of_another_class(current: Mapping[Any, Any], stored: Mapping[Any, Tree]) -> bool:
    """A new version may add a setting or drop one. Each side having numbers that the other lacks is more than that."""
    found, spare = matching.pair(current, stored)
    lacking = {key: value for key, value in current.items() if key not in found}
    return not found or all(
        any(type(value) in (int, float) and str(key)[:1].isalpha() for key, value in side.items())
        for side in (lacking, spare)
    )


class Generator(Stateful):
    """A source of random numbers. Its state is a single leaf: a description, with the numbers as info."""

    def __init__(self, kind: str, get: Callable[[Any], tuple[str, Any]], put: Callable[[Any, Any], object]) -> None:
        self.kind, self.get, self.put = kind, get, put

    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        return Tagged(self.kind, *self.get(value))

    def fill(self, target: Any, stored: Tree, name: str, plan: Plan) -> None:
        if type(stored) is not Tagged or (stored.kind, stored.value) != (self.kind, self.get(target)[0]):
            plan.unlike(name, stored, target)
            return
        plan.report.restored.append(name)
        plan.actions.append((name, lambda: self.put(target, stored.info)))


class _Lazy(Adapter):
    """Tensors and checkpoints that tensorkeep opened can be saved again."""

    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        return value.tree if isinstance(value, Checkpoint) else value


class _Unknown(Adapter):
    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        cause = f"a {type(value).__module__}.{type(value).__qualname__} could be stored only by pickling"
        raise refuse(name, cause, "Leave it out, turn it into plain data, or give it a state_dict method.")

    def plan(self, target: Any, stored: Tree, name: str, plan: Plan) -> Later | None:
        return plan.unlike(name, stored, target)


STATE_DICT = StateDict()


def adapter(cls: type) -> Adapter:
    if cls in (bytes, bytearray):
        return _Bytes()
    if issubclass(cls, set | frozenset):
        return _Set()
    if cls in (bool, int, float, complex, str):
        return Scalar()
    if cls in SCALARS or values.codec_for(cls):
        return Adapter()
    if issubclass(cls, Tensor | Checkpoint):
        return _Lazy()
    if callable(getattr(cls, "state_dict", None)):
        return STATE_DICT
    if issubclass(cls, enum.Enum):
        return _Derived(lambda member: member.value)
    if dataclasses.is_dataclass(cls) or issubclass(cls, argparse.Namespace | SimpleNamespace):
        return _Attributes(cls)
    if issubclass(cls, Mapping):
        return _Mapping(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _NamedTuple()
    if issubclass(cls, list | tuple | deque):
        return _Sequence(cls)
    if cls is random.Random:
        return Generator("Random", lambda value: ("Random", value.getstate()), random.Random.setstate)
    if issubclass(cls, PurePath):
        return _Derived(lambda path: Path(os.fspath(path)))
    for base, plain in ((str, str.__str__), (int, int.__int__), (float, float.__float__), (bytes, bytes)):
        if issubclass(cls, base):
            return _Derived(plain)
    return _Unknown()


def _ordered_dict(items: dict[Any, Any], versions: Any) -> Any:
    result = OrderedDict(items)
    if versions is not None:
        result._metadata = OrderedDict(versions)  # type: ignore[attr-defined]
    return result


def _namespace(cls: type) -> Callable[[dict[str, Any], Any], Any]:
    def build(items: dict[str, Any], _: Any) -> Any:
        namespace = cls()
        vars(namespace).update(items)
        return namespace

    return build


def _random(_: Any, state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


BUILDERS: dict[str, Callable[[Any, Any], Any]] = {
    "OrderedDict": _ordered_dict,
    "defaultdict": lambda items, factory: defaultdict(_FACTORIES.get(factory), items),
    "Counter": lambda items, _: Counter(items),
    "deque": deque,
    "Namespace": _namespace(argparse.Namespace),
    "SimpleNamespace": _namespace(SimpleNamespace),
    "bytes": lambda array, mutable: bytearray(array.data) if mutable else array.tobytes(),
    "Random": _random,
}
