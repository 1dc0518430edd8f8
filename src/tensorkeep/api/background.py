"""Saving while the caller goes on."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from ..checkpoint import Checkpoint
from ..formats.native.writer import split
from ..frameworks import Capture, registry
from ..transfer import background
from ..transfer.buffers import collector_paused
from ..transfer.staging import Stage
from ..tree import map_tensors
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
    **options: Any,
) -> Future[SaveInfo]:
    """Like `save`, but returns as soon as the state is copied aside. The caller may then change it.

    A failure that nobody reads from the future is raised by the next save, or else fails the process at exit.
    """
    destination = Destination(path, format, compress, options)
    return Snapshot(destination, state, metadata).write_later(destination.write)


class Snapshot:
    """A copy of a state. With `overlap`, what only an optimizer's step changes is copied in the background."""

    def __init__(
        self, destination: Destination, state: Any, metadata: Mapping[str, Any] | None, overlap: bool = False
    ) -> None:
        self._place = destination.place
        with collector_paused():
            walk = Capture()
            live = destination.checkpoint(state, metadata, walk)
            tensors = live.distinct.values()
            self._nbytes = sum(tensor.nbytes for tensor in tensors)
            background.make_room(self._nbytes)
            background.raise_failure()
            stage = self._stage = Stage([list(group.values()) for group in split(live.distinct)])
            self._copy = live.with_tree(map_tensors(live.tree, lambda tensor: stage.copies[id(tensor)]))
            fence = registry.module("torch").Fence(walk) if overlap and registry.is_imported("torch") else None
            self._fence = fence
            self._late = [tensor for tensor in tensors if fence.guards(tensor)] if fence else []
            stage.capture(tensor for tensor in tensors if not (fence and fence.guards(tensor)))

    def write_later(self, write: Callable[[Checkpoint], T]) -> Future[T]:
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
