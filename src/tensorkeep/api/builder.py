"""Putting a checkpoint together in memory, a tensor at a time."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from ..errors import UnsupportedError, UsageError
from ..frameworks import Capture
from ..lazy import Window
from ..tensor import Tensor, from_array
from ..tree import untagged
from .saving import dumps


class Builder:
    """Collects tensors and returns the bytes of a single-file checkpoint, which `loads` reads. No file is made.

    `options` are those of `dumps`. An `add` that fails leaves the builder as it was.

    >>> builder = Builder("tf-v1")
    >>> builder.add("weights", np.ones(3, np.float32))
    >>> loads(builder.build())["weights"]
    array([1., 1., 1.], dtype=float32)
    """

    def __init__(self, format: str = "safetensors", **options: Any) -> None:
        self.format, self._options = format, options
        self._tensors: dict[str, Tensor] = {}
        self._accepted: set[tuple[Any, ...]] = set()
        dumps({"trial": np.zeros(1, np.float32)}, format, **options)  # refuses a wrong format or option now

    def add(self, name: str, array: Any) -> None:
        """Add a copy of any framework's array, or of the array that NumPy makes of a number or a list."""
        if not isinstance(name, str):
            raise UsageError(f"A tensor's name must be a str, not {name!r}.")
        if name in self._tensors:
            raise UsageError(f"{name!r} has been added already. Give each tensor a name of its own.")
        tensor = _as_tensor(array, name)
        # Only the writer knows what it can hold, so it is tried on a corner of the first tensor of each kind.
        # Options may treat each name differently.
        kind = (tensor.dtype, len(tensor.shape), len(name), re.sub(r"[A-Za-z0-9_./]", "", name))
        if self._options or kind not in self._accepted:
            corner = Window(tensor, tuple(slice(0, min(1, side)) for side in tensor.shape))
            dumps({name: corner}, self.format, **self._options)
            self._accepted.add(kind)
        self._tensors[name] = from_array(tensor.read(), tensor.origin)

    def build(self) -> bytes:
        """The checkpoint of what has been added so far, in that order."""
        return dumps(self._tensors, self.format, **self._options)


def _as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, np.generic | int | float | complex | str | bytes | list | tuple):
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise UnsupportedError(f"Cannot add {name!r}: {error} Give an array.") from error
        # NumPy's own string types would drop the zeros that a string ends with.
        value = np.array(value, object) if array.dtype.kind in "SU" else array
    tensor = untagged(Capture().tree({name: value})[name])
    if not isinstance(tensor, Tensor):
        raise UnsupportedError(f"Cannot add {name!r}: a {type(value).__name__} is not a dense array. Give one.")
    return tensor
