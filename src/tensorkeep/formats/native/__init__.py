"""tensorkeep's own format: a manifest and immutable data files in a folder. See docs/native-format.md."""

from __future__ import annotations

from ...checkpoint import Checkpoint
from ...errors import UsageError
from ...tree import ranks
from ..source import Source
from . import manifest
from .reader import Reader
from .writer import is_data_file, is_manifest, remove, write, write_after

__all__ = ["is_data_file", "read", "recognise", "remove", "write", "write_after"]


def _head(source: Source) -> Source:
    return source.at(source.place / manifest.NAME) if source.is_folder else source


def recognise(source: Source) -> bool:
    head = _head(source)
    return head.place.name == manifest.NAME and head.is_file and is_manifest(head)


def read(source: Source, *, rank: int | None = None) -> Checkpoint:
    """With `rank`, a value that differed between the ranks that saved it is that rank's."""
    checkpoint = Reader(_head(source)).checkpoint()
    if rank is not None:
        view = ranks.View(rank)
        checkpoint.tree = view.of(checkpoint.tree)
        if view.lost:
            raise UsageError(f"{source} was saved by ranks among which there was no rank {rank!r}. Choose another.")
    return checkpoint
