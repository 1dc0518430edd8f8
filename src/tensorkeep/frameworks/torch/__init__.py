"""PyTorch's tensors, modules, optimizers and plain values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...tree import Tagged, Tree
from ..adapter import Adapter
from ..capture import Capture
from ..python.stateful import Generator, StateDict
from . import composite, sharded
from .modules import Modules
from .optimizers import Optimizers
from .overlap import Fence, wait_for_copies
from .tensors import ARRAYS, note_written

__all__ = ["ARRAYS", "BUILDERS", "Fence", "adapter", "note_written", "wait_for_copies"]


class _Value(Adapter):
    def __init__(self, kind: str, plain: Callable[[Any], Any]) -> None:
        self.kind, self.plain = kind, plain

    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        return Tagged(self.kind, self.plain(value))


class _Loader(StateDict):
    def load(self, target: Any, state: Any) -> None:
        target.load_state_dict(state)
        # The loader would make its iterator at the first batch, drawing a seed that the saved run had drawn
        # long before. Asking for its state has it do so now, before the random generators are restored.
        target.state_dict()


def _state_bytes(state: torch.Tensor) -> bytes:
    return bytes(state.numpy())


def _state_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def adapter(cls: type) -> Adapter | None:
    if issubclass(cls, torch.Tensor):
        return sharded.SHARDED if sharded.is_dtensor(cls) else ARRAYS
    if issubclass(cls, torch.nn.Module):
        return Modules()
    if issubclass(cls, torch.optim.Optimizer):
        return Optimizers()
    if issubclass(cls, torch.utils.data.DataLoader) and hasattr(cls, "state_dict"):
        return _Loader()
    if cls is torch.Generator:
        return Generator(
            "torch.Generator",
            lambda generator: (generator.device.type, _state_bytes(generator.get_state())),
            lambda generator, data: generator.set_state(_state_tensor(data)),
        )
    if cls in (torch.dtype, torch.device):
        return _Value(f"torch.{cls.__name__}", lambda value: str(value).removeprefix("torch."))
    return _Value("torch.Size", tuple) if cls is torch.Size else None


_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if type(dtype) is torch.dtype}

BUILDERS: dict[str, Callable[[Any, Any], Any]] = {
    "torch.dtype": lambda name, _: _DTYPES.get(name, name),
    "torch.device": lambda name, _: torch.device(name),
    "torch.Size": lambda sides, _: torch.Size(sides),
    "torch.Generator": lambda device, data: torch.Generator(device).set_state(_state_tensor(data)),
    "torch.sparse": composite.build_sparse,
    "torch.quantized": composite.build_quantized,
}


def random_state() -> Any:
    generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return {"cpu": _state_bytes(torch.get_rng_state()), "cuda": [_state_bytes(g.get_state()) for g in generators]}


def set_random_state(state: Any) -> None:
    torch.set_rng_state(_state_tensor(state["cpu"]))
    if state["cuda"] and torch.cuda.is_available():
        torch.cuda.init()  # which carries out any `manual_seed` that was put off until now
        for generator, data in zip(torch.cuda.default_generators, state["cuda"]):
            generator.set_state(_state_tensor(data))
