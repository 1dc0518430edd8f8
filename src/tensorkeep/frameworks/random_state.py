"""The global random generators of Python and of each framework in use."""

from __future__ import annotations

import random
from typing import Any

from . import registry


def get() -> dict[str, Any]:
    states: dict[str, Any] = {"python": random.getstate()}
    for name in filter(registry.is_imported, registry.FRAMEWORKS):
        if hasattr(framework := registry.module(name), "random_state"):
            states[name] = framework.random_state()
    return states


def put(states: dict[str, Any]) -> None:
    for name, state in states.items():
        if name == "python":
            random.setstate(state)
        elif registry.is_installed(name):
            registry.module(name).set_random_state(state)
