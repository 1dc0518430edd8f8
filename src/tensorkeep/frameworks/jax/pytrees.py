"""Classes that are registered as pytrees, and Flax NNX objects."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import jax

from ...tree import Tree
from ..adapter import Adapter, Container, Later, Stateful
from ..capture import Capture
from ..plan import Plan


def _one_level(value: Any) -> tuple[list[tuple[Any, Any]], Any]:
    seen = iter([False])  # only the first node asked about, which is `value`, is opened
    return jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda _: next(seen, True))  # type: ignore[no-any-return]


def _key(entry: Any) -> Any:
    return next((getattr(entry, field) for field in ("name", "key", "idx") if hasattr(entry, field)), str(entry))


class _Pytree(Container):
    """Its static fields, such as a TrainState's `apply_fn`, are code: they come from the state that is restored."""

    mutable = False

    def items(self, value: Any) -> Mapping[Any, Any]:
        return {_key(path[0]): child for path, child in _one_level(value)[0]}

    def rebuilt(self, value: Any, items: dict[Any, Any]) -> Any:
        return _one_level(value)[1].unflatten(items.values())


class _MutablePytree(_Pytree):
    """An ordinary dataclass that is registered, and can be filled in place."""

    mutable = True

    def update(self, value: Any, items: dict[Any, Any]) -> None:
        new = self.rebuilt(value, items)  # its keys need not be the names of its fields
        for field in dataclasses.fields(value):
            setattr(value, field.name, getattr(new, field.name))


class _Variable(Adapter):
    """An NNX variable stands for its value, and adds nothing to names."""

    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        return walk.node(value.get_raw_value(), name)

    def plan(self, target: Any, stored: Tree, name: str, plan: Plan) -> Later | None:
        if type(stored) is dict and list(stored) == ["value"] and not isinstance(target.get_raw_value(), Mapping):
            stored = stored["value"]  # Orbax names the variable's one child
        later = plan.visit(target.get_raw_value(), stored, name)
        if later is None:
            return None
        variable = copy.copy(target) if plan.fresh else target
        plan.actions.append((name, lambda: variable.set_raw_value(later())))
        return (lambda: variable) if plan.fresh else None

    def holds_state(self, value: Any) -> bool:
        return True


class _Graph(Stateful):
    """An NNX module, optimizer or set of random streams."""

    piecemeal = True

    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        return walk.node(sys.modules["flax.nnx"].state(value), name)

    def fill(self, target: Any, stored: Tree, name: str, plan: Plan) -> None:
        nnx = sys.modules["flax.nnx"]
        with plan.mode(fresh=True):
            state = plan.visit(nnx.state(target), stored, name)
        if state is not None:
            plan.actions.append((name, lambda: nnx.update(target, state())))


def _is_registered(cls: type) -> bool:
    # Every type in a state comes by here, so a JAX too old for us, merely imported, must not break saving.
    if hasattr(jax.tree_util, "is_tree_node"):
        return bool(jax.tree_util.is_tree_node(cls))
    return cls in jax._src.tree_util._registry


def adapter(cls: type) -> Adapter | None:
    if nnx := sys.modules.get("flax.nnx"):
        if issubclass(cls, nnx.Variable):
            return _Variable()
        if issubclass(cls, nnx.Pytree):
            return _Graph()
    # Python's own containers, and mappings such as FrozenDict, keep their order and key types without JAX.
    if issubclass(cls, Mapping | list | tuple) or cls is type(None) or not _is_registered(cls):
        return None
    parameters = getattr(cls, "__dataclass_params__", None)
    return _MutablePytree() if parameters and not parameters.frozen else _Pytree()
