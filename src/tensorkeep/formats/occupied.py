"""Keeping a checkpoint that is a folder out of a folder that holds another."""

from __future__ import annotations

from ..errors import UsageError
from ..stores import Place, remembering
from . import detect
from .source import Source


@remembering()
def refuse_other_format(folder: Place, format: str) -> None:
    """With two checkpoints in a folder, opening it after the save could give the old one."""
    with Source(folder) as source:
        there = detect.recognise(source, None) if source.is_folder and source.names else None
    if there is not None and there.name != format:
        raise UsageError(
            f"{folder} holds a checkpoint in the {there.name} format, which saving as {format} would not replace. "
            "Remove it or choose another folder."
        )
