"""Building new objects from a tree."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from operator import call
from typing import Any

from ..dtypes import Array, DType
from ..errors import UsageError
from ..tensor import Origin, Tensor
from ..transfer import is_small
from ..tree import MANY, SCALARS, Tagged, Tree, is_plain
from . import registry
from .adapter import Arrays, Later


class Builder:
    """Allocates arrays for stored tensors. `framework` and `device` are the user's wishes, or None."""

    def __init__(self, framework: str | None, device: Any, *, near: bool, owns_tree: bool) -> None:
        if framework is not None:
            registry.module(framework)
        self.framework, self.device = framework, device
        #: Whether an array with no device of its own goes to one like that it was saved from, or to the CPU.
        self.near = near
        #: Whether nobody else will see the tree, so that its plain data can be handed on without a copy.
        self.owns_tree = owns_tree
        self.copies: list[tuple[Tensor, Tensor]] = []
        #: Small tensors that become plain NumPy arrays need no targets. Whoever reads them puts the arrays here.
        self.small: dict[Any, Array | None] = {}
        self._arrays: dict[Hashable, Later] = {}
        self._chosen: dict[Hashable, tuple[Arrays, Any]] = {}

    def array(
        self,
        source: Tensor,
        arrays: Arrays,
        dtype: DType,
        device: Any,
        like: Any = None,
        view: Tensor | None = None,
    ) -> Later:
        """A new array. Asking again for the same gives the same one, so ties come back tied."""
        if device is None and self.device is not None:
            device = source.origin.device if self.device == "saved" else self.device
        key: Hashable = (id(source), arrays, dtype, device)
        if view is not None:  # and JAX's layout, or a DTensor's
            key = (key, view.origin, getattr(like, "sharding", None) or getattr(like, "_spec", None))
        if (later := self._arrays.get(key)) is None:
            target, later = arrays.allocate(source, dtype, device, like)
            self._arrays[key] = later
            self.copies.append((source, target))
        return later

    def _choose(self, origin: Origin, dtype: DType, framework: str | None, device: Any) -> tuple[Arrays, Any]:
        wanted = framework or self.framework
        name = wanted or (origin.framework if registry.is_installed(origin.framework) else "numpy")
        arrays: Arrays = registry.module(name).ARRAYS
        if not arrays.supports(dtype):  # strings, for one, exist only in NumPy
            return registry.module("numpy").ARRAYS, "cpu"
        if device is None and self.near:
            device = arrays.home(origin)
        elif device is None:
            device = origin.device if self.device == "saved" else self.device or "cpu"
        return arrays, device

    def _wants_numpy(self, framework: str | None, device: Any) -> bool:
        on_cpu = (device or self.device or "cpu") in ("cpu", "saved")
        return on_cpu and (framework or self.framework or "numpy") == "numpy"

    def check_device(self) -> None:
        """NumPy arrays may stay on the CPU beside others, but a device that nothing goes to is a mistake."""
        homeless = {str(d) for arrays, d in self._chosen.values() if arrays.framework == "numpy"} - {"cpu"}
        if homeless and all(arrays.framework == "numpy" for arrays, _ in self._chosen.values()):
            raise UsageError(
                f"These tensors load as NumPy arrays, which cannot be put on {min(homeless)!r}. "
                "Add framework='torch' or framework='jax', or leave out device=."
            )

    def build(self, node: Tree, framework: str | None = None, device: Any = None) -> Later:
        cls, small = type(node), self.small
        if isinstance(node, Tensor):
            if is_small(node) and self._wants_numpy(framework, device):
                small[node] = None
                return functools.partial(small.__getitem__, node)
            key = (node.origin, node.dtype, framework, device)
            arrays, device = self._chosen.get(key) or self._chosen.setdefault(key, self._choose(*key))
            return self.array(node, arrays, node.dtype, device)
        if cls in (dict, list, tuple):
            parts = node.values() if cls is dict else node
            if SCALARS.issuperset(map(type, parts)):
                return lambda: cls(node)
            if self.owns_tree and len(node) > MANY and is_plain(node):
                return lambda: node
            if cls is dict and self._wants_numpy(framework, device) and all(map(is_small, parts)):
                small.update(dict.fromkeys(parts))
                return lambda: dict(zip(node, map(small.__getitem__, parts)))
            laters = [self.build(part, framework, device) for part in parts]
            if cls is dict:
                return lambda: dict(zip(node, map(call, laters)))
            return lambda: cls(map(call, laters))
        if cls is Tagged:
            return self._tagged(node, framework, device)
        return (lambda: cls(node)) if cls in (set, bytearray) else lambda: node

    def _tagged(self, node: Tagged, framework: str | None, device: Any) -> Later:
        """A tag of a framework that is not wanted or not there leaves the plain data."""
        owner = node.kind.partition(".")[0]
        if owner not in registry.FRAMEWORKS:
            owner = "python"
        elif owner != "numpy" and not (
            (framework or self.framework or owner) == owner and registry.is_installed(owner)
        ):
            return self.build(node.value, framework, device)
        make = registry.module(owner).BUILDERS.get(node.kind)
        if make is None:
            return self.build(node.value, framework, device)
        if owner == "numpy" or node.kind == "bytes":
            framework, device = "numpy", "cpu"
        elif owner != "python":
            framework = owner
        value = self.build(node.value, framework, device)
        return functools.cache(lambda: make(value(), node.info))
