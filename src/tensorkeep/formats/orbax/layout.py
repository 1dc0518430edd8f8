"""Orbax's folders: a manager holds steps, a step holds items, and an item is most often a tree."""

from __future__ import annotations

import re

from ..source import Source

STRUCTURE = "_METADATA"
STEP = "_CHECKPOINT_METADATA"
COMMITTED = "commit_success.txt"
AGGREGATE = "checkpoint"
#: The item of a step that was given none by name.
DEFAULT = "default"
TEMPORARY = ".orbax-checkpoint-tmp"
_NUMBERED = re.compile(r"(?:checkpoint_|ckpt_|step_)?(\d+)", re.ASCII)
_MOST_TRIED = 8


def inside(folder: Source, name: str) -> Source:
    return folder.at(folder.place / name)


def has_aggregate(folder: Source) -> bool:
    if AGGREGATE not in folder.names:
        return False
    from .. import flax  # most folders that are asked about are not Orbax's

    return flax.is_map(inside(folder, AGGREGATE).head)


def is_tree(folder: Source) -> bool:
    return any(name in folder.names for name in (STRUCTURE, "manifest.ocdbt", "_sharding")) or has_aggregate(folder)


def is_step(folder: Source) -> bool:
    return STEP in folder.names or is_tree(folder) or (DEFAULT in folder.names and is_tree(inside(folder, DEFAULT)))


def is_finished(step: Source) -> bool:
    """Orbax commits by renaming the folder or, on an object store, by adding a file."""
    if TEMPORARY in step.place.name:
        return False
    if COMMITTED in step.names or STEP not in step.names:
        return True
    return inside(step, STEP).json(dict).get("commit_timestamp_nsecs", 0) is not None


def latest_steps(manager: Source) -> list[tuple[int, Source]]:
    """The last few steps of a manager's folder, the latest first."""
    numbered = sorted((int(found[1]), name) for name in manager.names if (found := _NUMBERED.fullmatch(name)))
    return [(number, inside(manager, name)) for number, name in reversed(numbered[-_MOST_TRIED:])]
