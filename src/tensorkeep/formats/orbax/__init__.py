"""Orbax checkpoints: a tree, a step with several items, or a manager's folder of steps."""

from __future__ import annotations

from ...checkpoint import Checkpoint
from ...errors import damaged
from ..source import Source
from . import layout

_INDEXES = (layout.STRUCTURE, layout.STEP, "manifest.ocdbt")


def _folder(source: Source) -> Source:
    """A file that describes a checkpoint stands for its folder."""
    if source.is_file:
        name, head = source.place.name, source.head
        parent = source.at(source.place.parent)
        if name in _INDEXES:
            return parent
        # Alone, the file would give the arrays' names as if they were their values.
        if name == layout.AGGREGATE and layout.has_aggregate(parent):
            refers = b"PLACEHOLDER://" in head or b"kvstore" in head
            return parent if refers or any(index in parent.names for index in _INDEXES) else source
    return source


def recognise(source: Source) -> bool:
    folder = _folder(source)
    return layout.is_step(folder) or any(layout.is_step(step) for _, step in layout.latest_steps(folder))


def read(source: Source) -> Checkpoint:
    from .items import read_step  # every folder is shown to `recognise`, which has no use for the readers

    folder = _folder(source)
    if layout.is_step(folder):
        return read_step(folder)
    for number, step in layout.latest_steps(folder):
        if layout.is_step(step) and layout.is_finished(step):
            checkpoint = read_step(step)
            checkpoint.metadata.setdefault("step", number)
            return checkpoint
    raise damaged(source, "it holds no step that Orbax finished saving")
