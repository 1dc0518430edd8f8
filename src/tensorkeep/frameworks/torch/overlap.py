"""Letting parameters and optimizer state be copied during the next forward and backward pass."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...errors import ConflictError
from ...lazy import Sharded
from ...tensor import Tensor
from ..capture import Capture
from ..registry import adapter_for

_closed: list[threading.Event] = []


def wait_for_copies(*_: object) -> None:
    for lifted in list(_closed):
        lifted.wait()


@functools.cache
def _install() -> None:
    # One hook for all optimizers, kept for good: removing it from another thread could break a running step.
    register_optimizer_step_pre_hook(torch.compiler.disable(wait_for_copies))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_closed.clear)


class Fence:
    """Holds back every optimizer's step until the tensors that steps change have been copied."""

    def __init__(self, walk: Capture) -> None:
        optimizers = [met for _, met in walk.met if isinstance(met, Optimizer)]
        values = [value for each in optimizers for entry in each.state.values() for value in _values(entry)]
        if optimizers:  # without one there is no telling when parameters change
            values += [p for _, met in walk.met if isinstance(met, torch.nn.Module) for p in met.parameters()]
        self._watched = {
            id(block): (value, value._version)
            for value in values
            if _is_worth_waiting_for(value) and (tensor := walk.tensors.get(_identity(value))) is not None
            for block in ([piece.tensor for piece in tensor.pieces] if type(tensor) is Sharded else [tensor])
        }
        self._lifted = threading.Event()

    def guards(self, tensor: Tensor) -> bool:
        return id(tensor) in self._watched

    def close(self) -> None:
        _install()
        _closed.append(self._lifted)

    @contextmanager
    def lifted_after(self, where: object) -> Iterator[None]:
        """Lift the fence when the block has made its copies, and raise if anything changed under them."""
        try:
            yield
            changed = [value for value, version in self._watched.values() if value._version != version]
        finally:
            self._watched.clear()
            self._lifted.set()
            _closed.remove(self._lifted)
        if changed:
            raise ConflictError(
                f"{where} was not saved: {len(changed):,} parameters or optimizer tensors, the first of shape "
                f"{list(changed[0].shape)}, changed outside an optimizer's step while they were being copied. "
                "Use overlap=False with this training loop."
            )


def _is_worth_waiting_for(value: torch.Tensor) -> bool:
    """Not on the CPU: an operation there is counted only when it ends, so a change under way would go unseen."""
    return not (value.is_cpu or value.is_inference())


def _identity(value: torch.Tensor) -> object:
    return adapter_for(type(value)).view(value, "")[1]  # type: ignore[attr-defined]


def _values(entry: object) -> list[torch.Tensor]:
    return [value for value in entry.values() if isinstance(value, torch.Tensor)] if isinstance(entry, dict) else []
