"""DTensors, and so FSDP2 and tensor parallelism. Only local shards are touched: nothing here communicates."""

from __future__ import annotations

import functools
import itertools
import math
import sys
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.nn import Parameter

from ...dtypes import DType
from ...errors import UnsupportedError
from ...lazy import Piece, Sharded
from ...tensor import Shape, Tensor
from ...tree import Tree
from ..adapter import Arrays, Later
from ..capture import Capture, refuse
from ..plan import Plan
from .memory import FROM_NUMPY, use_huge_pages
from .tensors import ARRAYS, is_dense, materialize, origin

#: A block's corner in the whole tensor, and its box in the local one.
_Block = tuple[Shape, tuple[slice, ...]]
#: One dimension of the mesh that cuts an axis: its size, this rank's index on it, and a `_StridedShard`'s factor.
_Cut = tuple[int, int, int]


def _library() -> Any:
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(cls: type) -> bool:
    return issubclass(cls, getattr(_library(), "DTensor", ()))


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """A part of the indices in `runs`, as `torch.chunk` cuts them: the last parts may be short or empty."""
    step = -(-sum(map(len, runs)) // count)
    kept, low = [], step * index
    for run in runs:
        kept.append(run[max(low, 0) : max(low + step, 0)])
        low -= len(run)
    return [run for run in kept if run]


def _readings(length: int, cuts: Sequence[_Cut]) -> list[list[range]]:
    """The indices along an axis that a rank may have. Uneven strided shards have two meanings in torch."""
    runs = [range(length)]
    for count, index, factor in cuts:
        runs = [run for part in range(factor) for run in _chunk(_chunk(runs, factor, part), count, index)]
    for at, (_, _, factor) in enumerate(cuts):
        if factor > 1 and factor == math.prod(count for count, _, _ in cuts[at + 1 :]):
            # FSDP2 cuts last, from what tensor parallelism has left on the rank.
            later = _readings(length, [*cuts[:at], *cuts[at + 1 :], (*cuts[at][:2], 1)])
            return [*later, runs]
    return [runs]


@functools.lru_cache(maxsize=4096)
def _blocks(shape: Shape, local: Shape, cuts: tuple[tuple[int, _Cut], ...]) -> list[_Block] | None:
    """The blocks of a rank's shard, or None if it does not have the shape that its placements give it."""
    axes = []
    for axis, length in enumerate(shape):
        readings = _readings(length, [cut for along, cut in cuts if along == axis])
        if not math.prod(local) and not all(readings):
            return []
        runs = next((runs for runs in readings if local[axis : axis + 1] == (sum(map(len, runs)),)), None)
        if runs is None:
            return None
        starts = itertools.accumulate(map(len, runs), initial=0)
        axes.append([(run.start, slice(start, start + len(run))) for run, start in zip(runs, starts)])
    return [(tuple(s[0] for s in sides), tuple(s[1] for s in sides)) for sides in itertools.product(*axes)]


class _Layout:
    """What a mesh and placements mean for this rank."""

    def __init__(self, mesh: Any, placements: Sequence[Any]) -> None:
        coordinate, ranks = mesh.get_coordinate(), mesh.mesh
        self.member = coordinate is not None
        cutting = [at for at, each in enumerate(placements) if hasattr(each, "dim") and ranks.shape[at] > 1]
        self.partial = any(not each.is_replicate() and not hasattr(each, "dim") for each in placements)
        self.holders = math.prod(ranks.shape[at] for at in cutting) if cutting or not self.member else 0
        self.copy, self.cuts = sys.maxsize, tuple[tuple[int, _Cut], ...]()
        if self.member:
            self.copy = int(ranks[tuple(slice(None) if at in cutting else i for at, i in enumerate(coordinate))].min())
            self.cuts = tuple(
                (placements[at].dim, (ranks.shape[at], coordinate[at], int(getattr(placements[at], "split_factor", 1))))
                for at in cutting
            )


_layouts: weakref.WeakKeyDictionary[Any, dict[Any, _Layout]] = weakref.WeakKeyDictionary()


def _layout(mesh: Any, placements: Any) -> _Layout:
    known = _layouts.setdefault(mesh, {})
    return known.get(placements) or known.setdefault(placements, _Layout(mesh, placements))


def _local(value: Any) -> torch.Tensor:
    local = value._local_tensor
    return local.wait() if hasattr(local, "trigger_wait") else local


def _view(local: torch.Tensor, shape: Shape, layout: _Layout, name: str) -> tuple[Tensor, Hashable, bool]:
    def cannot(cause: str, remedy: str) -> UnsupportedError:
        return UnsupportedError(f"The DTensor {name!r} cannot be saved or restored: {cause}. {remedy}")

    if layout.partial:
        cause = "it has a Partial placement, so each rank has only a term of its values"
        raise cannot(cause, "Call `redistribute` to make it Replicate or Shard.")
    if not is_dense(local):
        raise cannot(f"its shards are of type {type(local).__name__}, not plain arrays", "Convert them.")
    tensor, identity, writable = ARRAYS.view(local, name)
    if not layout.holders:
        return tensor, identity, writable
    cuts = tuple((axis % len(shape), cut) for axis, cut in layout.cuts)
    blocks = _blocks(shape, tensor.shape, cuts) if layout.member else []
    if blocks is None:
        cause = f"its placements do not give this rank a shard of shape {list(local.shape)}"
        raise cannot(cause, "Cut it as `distribute_tensor` does.")
    parts = [tensor] if len(blocks) == 1 else [ARRAYS.view(local.detach()[box], name)[0] for _, box in blocks]
    pieces = [Piece(corner, part) for (corner, _), part in zip(blocks, parts)]
    return Sharded(tensor.dtype, shape, pieces, layout.holders, layout.copy), identity, writable


def _allocate(like: Any, shape: Shape, dtype: DType, name: str) -> tuple[Tensor, Any]:
    """A DTensor with the placements of `like`; replicated if it has another shape."""
    mesh, placements, sides = like.device_mesh, like.placements, _local(like).shape
    if shape != like.shape:
        placements = (_library().Replicate(),) * len(placements)
        sides = shape if _layout(mesh, placements).member else (0,)
    device = mesh.device_type if _local(like).is_meta else _local(like).device
    local = torch.empty(sides, dtype=FROM_NUMPY[dtype], device=device)
    if local.is_cpu:
        use_huge_pages(local)
    stride = torch.empty(shape, device="meta").stride()
    spec = type(like._spec)(mesh, placements, type(like._spec.tensor_meta)(torch.Size(shape), stride, local.dtype))
    # `from_local` would do, but it goes through autograd and takes ten times as long.
    value = _library().DTensor(local, spec, requires_grad=False)
    return _view(local, shape, _layout(mesh, placements), name)[0], value


def state_like(parameter: Any, source: Tensor, name: str, plan: Plan) -> Later:
    """New optimizer state, laid out as the optimizer itself would have made it."""
    target, value = _allocate(parameter, source.shape, source.dtype, name)
    plan.copies.append((source, target))
    return lambda: value


class _DTensors(Arrays):
    framework = "torch"

    def view(self, value: Any, name: str) -> tuple[Tensor, Hashable, bool]:
        spec, local = value._spec, _local(value)
        tensor, identity, writable = _view(local, tuple(spec.shape), _layout(spec.mesh, spec.placements), name)
        tensor.origin = origin(tensor.origin.device if type(tensor) is not Sharded else str(local.device))
        if isinstance(value, Parameter) or value.requires_grad:
            tensor.origin = origin(tensor.origin.device, isinstance(value, Parameter), value.requires_grad)
        # Ranks must agree on what is tied, and an empty shard has no address to tell by.
        return tensor, identity if type(tensor) is not Sharded else id(value), writable

    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        tensor, identity, _ = self.view(value, name)
        walk.met.append((name, value))  # keeps the id taken
        tensor = walk.tensors.setdefault(identity, tensor)
        blocks = [piece.tensor for piece in tensor.pieces] if type(tensor) is Sharded else [tensor]
        if _local(value).is_meta or Tensor in map(type, blocks):
            raise refuse(name, "it has a shape but no values yet", "Initialize or restore it first.")
        return tensor

    def plan(self, target: Any, stored: Tree, name: str, plan: Plan) -> Later | None:
        plan.met.append((name, target))
        later = super().plan(target, stored, name, plan)
        if later is None or plan.fresh or not target.is_meta:
            return later
        plan.actions.insert(0, (name, lambda: materialize(target, later)))
        return None

    def supports(self, dtype: DType) -> bool:
        return dtype in FROM_NUMPY

    def allocate(self, source: Tensor, dtype: DType, device: Any, like: Any) -> tuple[Tensor, Later]:
        target, value = _allocate(like, source.shape, dtype, "")
        if isinstance(like, Parameter):
            value = Parameter(value, like.requires_grad)
        elif like.requires_grad:
            value.requires_grad_()
        return target, lambda: value


SHARDED = _DTensors()
