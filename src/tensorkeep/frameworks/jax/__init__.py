"""JAX arrays, typed keys, pytrees and Flax NNX objects."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import jax

from ...tree import SCALARS
from ..adapter import Adapter
from . import pytrees
from .arrays import ARRAYS, KEY

__all__ = ["ARRAYS", "BUILDERS", "adapter"]

BUILDERS: dict[str, Callable[[Any, Any], Any]] = {KEY: lambda data, impl: jax.random.wrap_key_data(data, impl=impl)}


def adapter(cls: type) -> Adapter | None:
    if issubclass(cls, jax.Array | jax.ShapeDtypeStruct | jax.core.Tracer):
        return ARRAYS
    return pytrees.adapter(cls)


def watch(state: Any) -> Callable[[Any], bool] | None:
    """For a state of only JAX arrays and numbers, a test of whether it still holds the arrays that it has now."""
    try:
        leaves = [leaf for leaf in jax.tree.leaves(state) if type(leaf) not in SCALARS]
    except (TypeError, ValueError):  # keys that JAX cannot sort
        return None
    if not leaves or not all(isinstance(leaf, jax.Array) for leaf in leaves):
        return None
    before = [weakref.ref(leaf) for leaf in leaves]
    return lambda now: {id(leaf()) for leaf in before} <= set(map(id, jax.tree.leaves(now)))
