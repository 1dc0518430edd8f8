"""What the tools need to know of a tree beyond its names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .. import dtypes
from ..checkpoint import Checkpoint
from ..errors import MissingNameError
from ..tensor import Tensor
from ..tree import Tagged, Tree, children, map_tensors, tensors, untagged, with_children

# Objects whose tensors encode something else. Arithmetic on those would give nonsense.
_RANDOM = ("jax.key", "torch.Generator", "numpy.Generator", "numpy.BitGenerator", "numpy.RandomState")
_ENCODED = ("bytes", "torch.quantized", *_RANDOM)
# Arrays whose floats are their values, and whose other tensors say where those lie.
_INDEXED = ("torch.sparse", "numpy.masked")


def encodings(node: Tree) -> set[int]:
    """The ids of the tensors that are not quantities: random keys, sparse indices, long bytes."""
    if type(node) is Tagged:
        if node.kind in _ENCODED:
            return set(map(id, tensors(node).values()))
        if node.kind in _INDEXED:
            return {id(tensor) for tensor in tensors(node).values() if not is_inexact(tensor.dtype)}
        return encodings(node.value)
    below = (children(node) or {}).values()
    return set().union(*(encodings(child) for child in below if type(child) in (dict, list, tuple, Tagged)))


def refuse_nothing(reading: Mapping[str, Any], *checkpoints: Checkpoint) -> None:
    """After a mistyped pattern, an empty checkpoint would replace a good one, or any two would pass as equal."""
    filters = [f"{name}={reading[name]!r} (--{name})" for name in ("include", "exclude") if reading.get(name)]
    roots = [untagged(checkpoint.tree) for checkpoint in checkpoints]
    if filters and all(type(root) in (dict, list, tuple) and not root for root in roots):
        raise MissingNameError(
            f"Nothing is left of {' or '.join(checkpoint.path for checkpoint in checkpoints)} after "
            f"{' and '.join(filters)}. Compare the patterns with the names that `tensorkeep inspect` shows."
        )


def is_inexact(dtype: dtypes.DType) -> bool:
    return dtype.kind == "c" or dtypes.is_float(dtype)


def refilled(node: Tree, new: Iterator[Tensor]) -> Tree:
    """The tree with other tensors, given in the order of their names. Unlike `map_tensors`, it can undo a tie."""
    if below := children(node):
        return with_children(node, {key: refilled(child, new) for key, child in below.items()})
    return map_tensors(node, lambda _: next(new))
