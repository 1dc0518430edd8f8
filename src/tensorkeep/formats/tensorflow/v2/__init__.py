"""TensorFlow's tensor bundle: `prefix.index`, a table of entries, and their bytes in `prefix.data-*`."""

from __future__ import annotations

from ...source import Source
from .. import paths
from .reader import read
from .writer import write

__all__ = ["read", "recognise", "write"]


def recognise(source: Source) -> bool:
    return (paths.bundle(source) or paths.bundle(paths.latest(source))) is not None
