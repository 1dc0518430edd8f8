"""JAX arrays, typed keys, pytrees and Flax NNX objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from ..adapter import Adapter
from . import pytrees
from .arrays import ARRAYS, KEY

__all__ = ["ARRAYS", "BUILDERS", "adapter"]

BUILDERS: dict[str, Callable[[Any, Any], Any]] = {KEY: lambda data, impl: jax.random.wrap_key_data(data, impl=impl)}


def adapter(cls: type) -> Adapter | None:
    if issubclass(cls, jax.Array | jax.ShapeDtypeStruct | jax.core.Tracer):
        return ARRAYS
    return pytrees.adapter(cls)
