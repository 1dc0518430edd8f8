"""Dense torch tensors."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch.nn import Parameter

from ...dtypes import DType
from ...errors import UsageError
from ...tensor import NUMPY, ArrayTensor, BufferTensor, Origin, Shape, Tensor
from ...tree import Tagged, Tree, untagged
from ..adapter import Arrays, Later
from ..capture import Capture, refuse
from ..plan import Plan
from . import composite
from .cuda import CudaTensor
from .memory import FROM_NUMPY, TO_NUMPY, CopiedTensor, span, use_huge_pages

_PLAIN = frozenset({torch.Tensor, Parameter})
_STRIDED = torch.strided


@functools.cache
def origin(device: str, parameter: bool = False, requires_grad: bool = False, frozen: bool = False) -> Origin:
    return Origin("torch", device, parameter, requires_grad, frozen=frozen)


def is_dense(value: torch.Tensor) -> bool:
    """Whether it is one array of values. A subclass that takes over dispatch keeps them somewhere else."""
    cls = type(value)
    if cls not in _PLAIN and (
        cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or torch.nn.parameter.is_lazy(value)
    ):
        return False
    return value.layout is _STRIDED and value.dtype in TO_NUMPY and not value.is_nested


@functools.lru_cache(maxsize=4096)
def _facts(
    cls: Any, dtype: torch.dtype, shape: torch.Size, requires_grad: bool
) -> tuple[DType, Shape, int, Origin] | None:
    """What CPU tensors of one kind have in common; None if they need a closer look."""
    ours = TO_NUMPY.get(dtype)
    if cls not in _PLAIN or ours is None or dtype.is_complex or not shape.numel():
        return None
    return ours, tuple(shape), shape.numel() * ours.itemsize, origin("cpu", cls is Parameter, requires_grad)


class _Tensors(Arrays):
    framework = "torch"

    def view(self, value: torch.Tensor, name: str) -> tuple[Tensor, Hashable, bool]:
        # With many small tensors, the number of questions put to each decides the speed of a save.
        try:
            facts = _facts(value.__class__, value.dtype, value.shape, value.requires_grad)
            if facts and value.is_cpu and value.is_contiguous() and not value.is_neg() and (at := value.data_ptr()):
                dtype, shape, nbytes, source = facts
                return BufferTensor(dtype, shape, span(at, nbytes), source, value), (at, shape, dtype), True
        except (RuntimeError, TypeError, ValueError):  # sparse, nested and lazy tensors refuse some of them
            pass
        return self._unusual_view(value)

    def _unusual_view(self, value: torch.Tensor) -> tuple[Tensor, Hashable, bool]:
        if not is_dense(value):
            return Tensor(np.dtype(bool), ()), id(value), False
        dtype, shape, address = TO_NUMPY[value.dtype], tuple(value.shape), value.data_ptr()
        on_cpu, lazy = value.is_cpu, value.is_neg() or value.is_conj()
        source = origin(str(value.device), type(value) is Parameter, value.requires_grad)
        if on_cpu and address and not lazy and value.is_contiguous():
            tensor = BufferTensor(dtype, shape, span(address, value.nbytes), source, value)
            return tensor, (address, shape, dtype), True

        strides = value.stride()
        writable = not any(not step and length > 1 for step, length in zip(strides, shape))
        identity = (address, shape, dtype, strides, value.device, value.is_neg(), value.is_conj())
        other: Tensor
        if not value.numel() and not value.is_meta:
            other, identity = BufferTensor(dtype, shape, span(0, 0), source, value), id(value)  # type: ignore[assignment]
        elif not address:  # on the meta device, or its storage was freed
            other, identity, writable = Tensor(dtype, shape), id(value), False  # type: ignore[assignment]
            other.origin = source
        elif on_cpu and not lazy:
            extent = 1 + sum(step * (length - 1) for step, length in zip(strides, shape))
            steps = [step * dtype.itemsize for step in strides]
            other = ArrayTensor(np.ndarray(shape, dtype, span(address, extent * dtype.itemsize), 0, steps), source)
            other.owner = value  # type: ignore[attr-defined]
        else:
            other = (CudaTensor if value.is_cuda else CopiedTensor)(value, source)
        return other, identity, writable

    def capture(self, value: torch.Tensor, name: str, walk: Capture) -> Tree:
        tensor, identity, _ = self.view(value, name)
        if type(tensor) is not Tensor:
            return walk.tensors.setdefault(identity, tensor)
        if torch.nn.parameter.is_lazy(value) or is_dense(value):
            raise refuse(name, "it has a shape but no values yet", "Initialize or restore it first.")
        if composite.is_composite(value):
            return composite.capture(value, name, walk)
        cause = f"a {type(value).__name__} of {value.dtype} and {value.layout} is not an array of values"
        raise refuse(name, cause, "Convert it to an ordinary tensor.")

    def plan(self, target: torch.Tensor, stored: Tree, name: str, plan: Plan) -> Later | None:
        if plan.fresh and not plan.loose and _is_trained(target) and plan.builder.device is None:
            twin = plan.twin(target)  # the very one that the twin of its optimizer trains
            with plan.mode(fresh=False):
                return self.plan(twin, stored, name, plan) or (lambda: twin)
        seen = self.view(target, name)
        if (seen[2] or is_dense(target)) and not (type(stored) is Tagged and stored.kind.startswith("torch.")):
            later = plan.array(self, target, seen, stored, name)
            if later is None or plan.fresh or not target.is_meta:
                return later
            plan.actions.insert(0, (name, functools.partial(materialize, target, later)))
            return None
        if torch.nn.parameter.is_lazy(target) and isinstance(untagged(stored), Tensor):
            return plan.build(stored, name, "torch")
        if is_dense(target) or type(stored) is not Tagged or not composite.is_composite(target):
            return plan.unlike(name, stored, target)
        shape = stored.info["shape"] if stored.kind == "torch.sparse" else stored.value["values"].shape
        if tuple(shape) != target.shape:
            plan.mismatch(name, f"the checkpoint has the shape {list(shape)}, the state {list(target.shape)}")
            return None
        later = plan.build(stored, name, "torch", str(target.device))
        if plan.fresh or not (target.is_sparse and target.requires_grad):
            return later
        plan.actions.append((name, lambda: torch.no_grad()(target.copy_)(later())))  # an optimizer refers to it
        return None

    def home(self, origin: Origin) -> Any:
        return "cuda" if origin.device.startswith("cuda") and torch.cuda.is_available() else "cpu"

    def supports(self, dtype: DType) -> bool:
        return dtype in FROM_NUMPY

    def allocate(self, source: Tensor, dtype: DType, device: Any, like: Any) -> tuple[Tensor, Later]:
        device = device or ("cpu" if like.is_meta else like.device)
        try:
            value = torch.empty(size=source.shape, dtype=FROM_NUMPY[dtype], device=device)
        except (RuntimeError, AssertionError) as error:
            raise UsageError(
                f"Could not make a tensor of {source.nbytes:,} bytes on {str(device)!r}: {error}. "
                "Choose another device, or load less with select=."
            ) from error
        if value.is_cpu:
            use_huge_pages(value)
            target: Tensor = BufferTensor(dtype, source.shape, span(value.data_ptr(), value.nbytes), NUMPY, value)
        elif value.is_meta:
            raise UsageError("The meta device holds no values. Use tensorkeep.open to see shapes only.")
        else:
            target = self.view(value, "")[0]
        parameter = source.origin.parameter if like is None else isinstance(like, Parameter)
        requires_grad = source.origin.requires_grad if like is None else like.requires_grad
        if parameter:
            value = Parameter(value, requires_grad)
        elif requires_grad:
            value.requires_grad_()
        return target, lambda: value


def _is_trained(value: torch.Tensor) -> bool:
    return bool(value.requires_grad and value.is_leaf and not value.is_meta)


def materialize(target: torch.Tensor, later: Later) -> None:
    """Give a meta tensor values but keep the object, to which its ties and its optimizer refer."""
    if target.is_meta:
        value = later().detach()
        value = Parameter(value, target.requires_grad) if isinstance(target, Parameter) else value
        value.__class__, value.__dict__ = type(target), target.__dict__
        torch.utils.swap_tensors(target, value)


def note_written(arrays: list[Any]) -> None:
    """Tell autograd of writes that went past it, as an in-place operation would."""
    torch.autograd.graph.increment_version([array for array in arrays if isinstance(array, torch.Tensor)])


ARRAYS = _Tensors()
