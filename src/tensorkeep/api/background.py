"""Saving while the caller goes on."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from ..checkpoint import Checkpoint
from ..formats.native.writer import split
from ..frameworks import Capture, registry
from ..lazy import Piece, Sharded
from ..stores import Place
from ..tensor import Tensor
from ..transfer import background
from ..transfer.buffers import collector_paused
from ..transfer.staging import Stage
from ..tree import map_tensors
from . import ranks
from .opening import StrPath
from .saving import Destination, SaveInfo

T = TypeVar("T")


def save_async(
    path: StrPath,
    state: Any,
    *,
    format: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    compress: bool = False,
    group: Any = None,
    timeout: float | None = None,
    **options: Any,
) -> Future[SaveInfo]:
    """Like `save`, but returns as soon as the state is copied aside. The caller may then change it.

    A failure that nobody reads from the future is raised by the next save, or else fails the process at exit.
    """
    destination = Destination(path, format, compress, options)
    if ranks.may_be_collective(group):
        from ..distributed import saving

        return saving.save_async(destination, state, metadata, group, timeout)
    with collector_paused():
        return Snapshot(destination.place, destination.checkpoint(state, metadata)).write_later(destination.write)


def _blocks(tensors: Mapping[str, Tensor]) -> Mapping[Any, Tensor]:
    """The tensors, with what this process has of each sharded one in its place."""
    if Sharded not in map(type, tensors.values()):
        return tensors
    blocks = {}
    for name, tensor in tensors.items():
        for number, block in enumerate([p.tensor for p in tensor.pieces] if type(tensor) is Sharded else [tensor]):
            blocks[name, number], block.origin = block, tensor.origin
    return blocks


def _copy_of(tensor: Tensor, stage: Stage) -> Tensor:
    if type(tensor) is not Sharded:
        return stage.copies[id(tensor)]
    other = copy.copy(tensor)
    other.pieces = [Piece(corner, stage.copies[id(block)]) for corner, block in tensor.pieces]
    return other


class Snapshot:
    """A copy of a checkpoint that shares a state's memory.

    Given the `walk` that captured it, what only an optimizer's step changes is copied in the background.
    """

    def __init__(self, place: Place, live: Checkpoint, walk: Capture | None = None) -> None:
        self._place = place
        with collector_paused():
            blocks = _blocks(live.distinct)
            tensors = blocks.values()
            self._nbytes = sum(tensor.nbytes for tensor in tensors)
            background.make_room(self._nbytes)
            background.raise_failure()
            stage = self._stage = Stage([list(group.values()) for group in split(blocks)])
            self._copy = live.with_tree(map_tensors(live.tree, lambda tensor: _copy_of(tensor, stage)))
            fence = registry.module("torch").Fence(walk) if walk and registry.is_imported("torch") else None
            self._fence = fence
            self._late = [tensor for tensor in tensors if fence.guards(tensor)] if fence else []
            stage.capture(tensor for tensor in tensors if not (fence and fence.guards(tensor)))

    def write_later(self, write: Callable[[Checkpoint], T]) -> background.Pending[T]:
        """Call `write` with the copy, in the background and after the saves that came before."""

        def finish(take_turn: Callable[[], None]) -> T:
            try:
                if self._fence:
                    with self._fence.lifted_after(self._place):
                        self._stage.capture(self._late)
                        self._late.clear()
                take_turn()
                return write(self._copy)
            finally:
                self._stage.release()

        if self._fence:
            self._fence.close()
        return background.submit(self._place.key, self._nbytes, finish)
