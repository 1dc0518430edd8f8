"""Noticing a loop that rebinds its whole state, so that the run goes on saving the one that it began with."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..frameworks import registry
from ..frameworks.adapter import Container
from ..tree import MAX_DEPTH


def watch(state: Any) -> Callable[[Any], bool] | None:
    """For a state of JAX or NumPy arrays, a test of whether the loop has left it behind."""
    if registry.is_imported("jax") and (test := registry.module("jax").watch(state)):
        return test  # type: ignore[no-any-return]
    before = [weakref.ref(array) for array in _arrays(state, set())]
    # NumPy's arrays can change in place, so that they are the same tells only if the loop has let go of the state.
    holders = sys.getrefcount(state)

    def is_stale(now: Any) -> bool:
        return sys.getrefcount(now) < holders and {id(ref()) for ref in before} <= set(map(id, _arrays(now, set())))

    return is_stale if before else None


def _arrays(value: Any, above: set[int]) -> Iterator[Any]:
    """A state that is cyclic or too deep is left for the save to refuse."""
    adapter = registry.adapter_for(type(value))
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(adapter, Container) and id(value) not in above and len(above) < MAX_DEPTH:
        inner = above | {id(value)}
        for child in adapter.items(value).values():
            yield from _arrays(child, inner)
