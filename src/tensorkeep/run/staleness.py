"""Noticing a loop that rebinds its whole state, so that the run goes on saving the one that it began with."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from .. import transfer
from ..errors import UnsupportedError
from ..frameworks import Capture, registry
from ..frameworks.adapter import Container
from ..tree import Tree, map_tensors


def watch(state: Any) -> Callable[[Any], bool] | None:
    """For a state of only JAX arrays, or only NumPy's, a test of whether the loop has left it behind."""
    if registry.is_imported("jax") and (test := registry.module("jax").watch(state)):
        return test  # type: ignore[no-any-return]
    try:
        if set(_adapters(state)) != {registry.module("numpy").ARRAYS}:
            return None
        before = _summed(state)
    except (UnsupportedError, RecursionError):  # the save will say what is wrong
        return None
    # Values alone would also accuse a loop that has merely not changed them yet.
    holders = sys.getrefcount(state)
    return lambda now: sys.getrefcount(now) < holders and _summed(now) == before


def _adapters(value: Any) -> Iterator[object]:
    """The adapter of each leaf that is more than plain data."""
    adapter = registry.adapter_for(type(value))
    if isinstance(adapter, Container):
        for child in adapter.items(value).values():
            yield from _adapters(child)
    elif adapter.holds_state(value):
        yield adapter


def _summed(state: Any) -> Tree:
    """NumPy's arrays change in place, so only their values can tell."""
    walk = Capture()
    tree = walk.tree(state)
    tensors = [tensor for tensor in walk.tensors.values() if not tensor.dtype.hasobject]
    sums = dict(zip(tensors, transfer.sums_of_each(tensors)))
    return map_tensors(tree, lambda tensor: sums.get(tensor, tensor))
