"""Objects that are asked for their state and told it: those with a `state_dict`, and random generators."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ...tree import Tagged, Tree
from .. import matching
from ..adapter import Stateful
from ..capture import Capture
from ..plan import Plan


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


STATE_DICT = StateDict()
