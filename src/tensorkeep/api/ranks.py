"""Whether this process is one of several. It imports nothing to find out."""

from __future__ import annotations

import sys
from typing import Any


def torch_world() -> Any:
    """torch's default process group, if it has other ranks."""
    engine = sys.modules.get("torch.distributed")
    if engine is not None and engine.is_available() and engine.is_initialized() and engine.get_world_size() > 1:
        return engine.group.WORLD
    return None


def jax_world() -> Any:
    """The state of jax.distributed, if it has other processes. Asking `jax` itself would start its backends."""
    state: Any = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return state if state is not None and state.client is not None and state.num_processes > 1 else None


def position() -> tuple[int, int]:
    """This process's rank among all, and their number."""
    if (world := torch_world()) is not None:
        return world.rank(), world.size()
    state = jax_world()
    return (0, 1) if state is None else (state.process_id, state.num_processes)


def may_be_collective(group: Any) -> bool:
    return group is not None or position()[1] > 1
