"""TensorFlow's first checkpoint format: one table, of metadata and then of each slice's values as a protobuf list."""

from __future__ import annotations

from ...source import Source
from .. import paths
from .reader import read
from .writer import write

__all__ = ["SINGLE_FILE", "read", "recognise", "write"]

SINGLE_FILE = True


def recognise(source: Source) -> bool:
    return bool(paths.v1_files(paths.latest(source)))
