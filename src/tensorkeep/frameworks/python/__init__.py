"""Python's own values and containers, and users' classes: the adapter for each type, and the builder for each tag."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import os
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

from ...checkpoint import Checkpoint
from ...tensor import Tensor
from ...tree import SCALARS, values
from ..adapter import Adapter
from .containers import FACTORIES, AnyMapping, AnySequence, Attributes, NamedTuple
from .leaves import Bytes, Derived, Lazy, Scalar, Set, Unknown
from .stateful import STATE_DICT, Generator


def adapter(cls: type) -> Adapter:
    if cls in (bytes, bytearray):
        return Bytes()
    if issubclass(cls, set | frozenset):
        return Set()
    if cls in (bool, int, float, complex, str):
        return Scalar()
    if cls in SCALARS or values.codec_for(cls):
        return Adapter()
    if issubclass(cls, Tensor | Checkpoint):
        return Lazy()
    if callable(getattr(cls, "state_dict", None)):
        return STATE_DICT
    if issubclass(cls, enum.Enum):
        return Derived(lambda member: member.value)
    if dataclasses.is_dataclass(cls) or issubclass(cls, argparse.Namespace | SimpleNamespace):
        return Attributes(cls)
    if issubclass(cls, Mapping):
        return AnyMapping(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return NamedTuple()
    if issubclass(cls, list | tuple | deque):
        return AnySequence(cls)
    if cls is random.Random:
        return Generator("Random", lambda value: ("Random", value.getstate()), random.Random.setstate)
    if issubclass(cls, PurePath):
        return Derived(lambda path: Path(os.fspath(path)))
    for base, plain in ((str, str.__str__), (int, int.__int__), (float, float.__float__), (bytes, bytes)):
        if issubclass(cls, base):
            return Derived(plain)
    return Unknown()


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
    "defaultdict": lambda items, factory: defaultdict(FACTORIES.get(factory), items),
    "Counter": lambda items, _: Counter(items),
    "deque": deque,
    "Namespace": _namespace(argparse.Namespace),
    "SimpleNamespace": _namespace(SimpleNamespace),
    "bytes": lambda array, mutable: bytearray(array.data) if mutable else array.tobytes(),
    "Random": _random,
}
