"""The kinds of object in a state: plain values, arrays, containers, and objects that hold their own state."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from ..dtypes import DType
from ..tensor import Origin, Tensor
from ..tree import Tree, spell, tensors
from . import matching
from .registry import adapter_for

if TYPE_CHECKING:
    from .capture import Capture
    from .plan import Plan

#: Gives an object once the plan's tensors have been read.
Later: TypeAlias = Callable[[], Any]


def below(name: str) -> str:
    """What the names of an object's children start with."""
    return name + "/" if name else ""


class Adapter:
    """Saves and restores the objects of some type. This base serves plain values, which are replaced."""

    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        """The tree for `value`. It may share arrays' memory, but nothing else that can change."""
        return value

    def plan(self, target: Any, stored: Tree, name: str, plan: Plan) -> Later | None:
        """Arrange for `target` to take the stored state. Returns its replacement, unless it is filled in place."""
        return plan.build(stored, name)

    def holds_state(self, value: Any) -> bool:
        """Whether it is, or contains, more than plain data."""
        return False


class Arrays(Adapter):
    """A framework's arrays."""

    framework: str

    def view(self, value: Any, name: str) -> tuple[Tensor, Hashable, bool]:
        """A tensor over the array's memory, a key that its ties share, and whether it can be written."""
        raise NotImplementedError

    def supports(self, dtype: DType) -> bool:
        return True

    def home(self, origin: Origin) -> Any:
        """The device for an array that is restored where the state has none to go by."""
        return "cpu"

    def allocate(self, source: Tensor, dtype: DType, device: Any, like: Any) -> tuple[Tensor, Later]:
        """A tensor to read `source` into, and then the array. `like` is the array that it replaces, or None."""
        raise NotImplementedError

    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        tensor, identity, _ = self.view(value, name)
        return walk.tensors.setdefault(identity, tensor)

    def plan(self, target: Any, stored: Tree, name: str, plan: Plan) -> Later | None:
        return plan.array(self, target, self.view(target, name), stored, name)

    def holds_state(self, value: Any) -> bool:
        return True


class Container(Adapter):
    """An object that holds others by key."""

    mutable = True
    #: Whether its keys are data, so that it gains those that were stored.
    grows = False
    #: Whether it also loses those that were not.
    shrinks = False

    def items(self, value: Any) -> Mapping[Any, Any]:
        raise NotImplementedError

    def has_room_for(self, key: Any) -> bool:
        """Whether a key that the object lacks is one that it is meant to have."""
        return False

    def node(self, value: Any, children: dict[Any, Tree]) -> Tree:
        return children

    def update(self, value: Any, items: dict[Any, Any]) -> None:
        """Make `items` the whole contents."""
        raise NotImplementedError

    def rebuilt(self, value: Any, items: dict[Any, Any]) -> Any:
        """A new object like `value` with these contents."""
        other = copy.copy(value)
        self.update(other, items)
        return other

    def holds_state(self, value: Any) -> bool:
        return any(adapter_for(type(child)).holds_state(child) for child in self.items(value).values())

    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        return self.node(value, walk.children(self.items(value), name))

    def plan(self, target: Any, stored: Tree, name: str, plan: Plan) -> Later | None:
        items, branch = self.items(target), matching.branch(stored)
        if branch is None:
            if name and not self.holds_state(target):
                return plan.build(stored, name)
            return plan.unlike(name, stored, target)
        if self.mutable and plan.is_contested(target, stored) and not self.holds_state(target):
            return plan.build(stored, name)
        # Below the root, a container that is empty or holds only plain data takes the stored shape.
        elastic = self.grows and (
            plan.loose or (bool(name) and (not items or not (self.holds_state(target) or tensors(stored))))
        )
        found, spare = matching.pair(items, branch, exact=elastic)
        prefix, changes, dropped = below(name), {}, set()
        for key, child in items.items():
            child_name = prefix + (key if type(key) is str else spell(key))
            if key in found:
                later = adapter_for(type(child)).plan(child, found[key], child_name, plan)
            elif elastic and (self.shrinks or plan.loose) and not adapter_for(type(child)).holds_state(child):
                later = None
                dropped.add(key)
            else:
                later = plan.absent(child, child_name)
            if later is not None:
                changes[key] = later
        if spare:
            gained = {key: node for key, node in spare.items() if elastic or self.has_room_for(key)}
            known = matching.known_keys(items) if gained else {}
            changes |= {known.get(key, key): plan.build(node, prefix + spell(key)) for key, node in gained.items()}
            plan.unexpected({key: node for key, node in spare.items() if key not in gained}, prefix)
        if name and not items and not branch:
            plan.report.restored.append(name)

        def contents() -> dict[Any, Any]:
            kept = {key: child for key, child in items.items() if key not in dropped}
            kept |= {key: later() for key, later in changes.items()}
            if not elastic:
                return kept
            live = {matching.plain_key(key): key for key in kept}
            return {live[key]: kept.pop(live[key]) for key in branch if key in live} | kept

        if plan.fresh or (not self.mutable and (changes or dropped)):
            return lambda: self.rebuilt(target, contents())
        if changes or dropped:
            plan.actions.append((name, lambda: self.update(target, contents())))
        return None


class Stateful(Adapter):
    """An object that keeps its identity and is told its state."""

    #: Whether it can take some of its state and keep the rest.
    piecemeal = False

    def fill(self, target: Any, stored: Tree, name: str, plan: Plan) -> None:
        raise NotImplementedError

    def plan(self, target: Any, stored: Tree, name: str, plan: Plan) -> Later | None:
        if plan.loose:  # its owner's `load_state_dict` expects a state here, not an object
            return plan.build(stored, name)
        if id(stored) in plan.incomplete and not self.piecemeal:
            plan.mismatch(name, "it is restored whole or not at all, and a part of it differed between ranks")
            return None
        if not plan.fresh:
            self.fill(target, stored, name, plan)
            return None
        twin = plan.twin(target)
        with plan.mode(fresh=False):
            self.fill(twin, stored, name, plan)
        return lambda: twin

    def holds_state(self, value: Any) -> bool:
        return True


def fills_in_place(value: Any) -> bool:
    """Whether restoring it can leave the object as the one to use."""
    adapter = adapter_for(type(value))
    if isinstance(adapter, Container):
        return adapter.mutable or all(map(fills_in_place, adapter.items(value).values()))
    return adapter.framework != "jax" if isinstance(adapter, Arrays) else isinstance(adapter, Stateful)
