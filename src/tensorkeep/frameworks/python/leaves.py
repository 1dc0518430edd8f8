"""Plain values, and what else has no parts to restore one by one."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import dtypes
from ...checkpoint import Checkpoint
from ...tensor import BufferTensor, Tensor
from ...tree import Tagged, Tree
from .. import matching
from ..adapter import Adapter, Later
from ..capture import Capture, refuse
from ..plan import Plan

# Longer bytes go to a data file, where they cost no base64.
_INLINE_BYTES = 1 << 16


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


class Bytes(Scalar):
    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        if len(value) <= _INLINE_BYTES:
            return copy.copy(value)
        tensor = BufferTensor(dtypes.BYTE, (len(value),), memoryview(bytes(value)))
        return Tagged("bytes", tensor, type(value) is bytearray)


class Derived(Adapter):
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


class Set(Adapter):
    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        members = (walk.key(member, name) for member in value)
        return set(members) if isinstance(value, set) else frozenset(members)

    def plan(self, target: Any, stored: Tree, name: str, plan: Plan) -> Later | None:
        if not isinstance(stored, set | frozenset):
            return plan.build(stored, name)
        plan.report.restored.append(name)
        known = matching.known_keys(target)
        members = [known.get(member, member) for member in stored]
        if plan.fresh or not isinstance(target, set) or plan.is_contested(target, stored):
            return lambda: type(target)(members)
        plan.actions += [(name, target.clear), (name, lambda: target.update(members))]
        return None


class Lazy(Adapter):
    """Tensors and checkpoints that tensorkeep opened can be saved again."""

    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        return value.tree if isinstance(value, Checkpoint) else value


class Unknown(Adapter):
    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        cause = f"a {type(value).__module__}.{type(value).__qualname__} could be stored only by pickling"
        raise refuse(name, cause, "Leave it out, turn it into plain data, or give it a state_dict method.")

    def plan(self, target: Any, stored: Tree, name: str, plan: Plan) -> Later | None:
        return plan.unlike(name, stored, target)
