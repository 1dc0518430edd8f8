"""The key-value stores that torch.distributed and jax.distributed already run."""

from __future__ import annotations

import os
import sys
import weakref
from contextlib import suppress
from typing import Any

from ..api import ranks
from ..errors import UsageError
from .team import TIMEOUT, Team


class _TorchBoard:
    def __init__(self, store: Any) -> None:
        self._served = store  # on the rank that hosts the store, this keeps it up after the group is destroyed
        self._store = store
        with suppress(AttributeError, RuntimeError):  # a connection of our own, which training cannot hold up
            self._store = store.clone()

    def put(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        return self._store.get(key) if self.has(key) else None

    def has(self, key: str) -> bool:
        return bool(self._store.check([key]))

    def remove(self, key: str) -> None:
        self._store.delete_key(key)


class _JaxBoard:
    def __init__(self, client: Any) -> None:
        self._client = client

    def put(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(key, value, allow_overwrite=True)

    def get(self, key: str) -> bytes | None:
        try:
            return self._client.key_value_try_get_bytes(key)  # type: ignore[no-any-return]
        except RuntimeError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def remove(self, key: str) -> None:
        self._client.key_value_delete(key)


_boards: weakref.WeakKeyDictionary[Any, _TorchBoard] = weakref.WeakKeyDictionary()


def _torch_team(group: Any, timeout: float | None) -> Team | None:
    if group.size() == 1:
        return None
    if group not in _boards:
        _boards[group] = _TorchBoard(sys.modules["torch.distributed"].distributed_c10d._get_process_group_store(group))
    if timeout is None:
        timeout = TIMEOUT
        with suppress(AttributeError, LookupError, RuntimeError):  # not every backend tells
            timeout = min(TIMEOUT, group._get_backend(group._device_types[0]).options._timeout.total_seconds())
    return Team(_boards[group], group.rank(), group.size(), timeout)


def team_of(group: Any, timeout: float | None = None) -> Team | None:
    """The team that `group=` names, or None if that is this process alone."""
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError(f"timeout={timeout!r} must be a positive number of seconds.")
    if group is False or isinstance(group, Team):
        return group or None
    if group is not True:
        if not isinstance(group, getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ())):
            raise UsageError(
                f"group={group!r:.60} is not a process group that this rank belongs to. "
                "Pass one, or True for all ranks, or False for this rank alone."
            )
        return _torch_team(group, timeout)
    if (world := ranks.torch_world()) is not None:
        return _torch_team(world, timeout)
    if (state := ranks.jax_world()) is not None:
        return Team(_JaxBoard(state.client), state.process_id, state.num_processes, timeout or TIMEOUT)
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UsageError(
            f"group=True found no other ranks, though WORLD_SIZE is {os.environ['WORLD_SIZE']}. "
            "Call torch.distributed.init_process_group or jax.distributed.initialize first."
        )
    return None
