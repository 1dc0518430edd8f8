"""Bytes at a place. All file I/O goes through here; `base` states what a store must do."""

from __future__ import annotations

import importlib
import os
import re

from ..errors import UsageError
from .base import File, Info, Place, Writer
from .local import LocalPlace

__all__ = ["File", "Info", "Place", "Writer", "locate"]

#: URL scheme to the module whose `locate(url)` returns the place.
_SCHEMES = {
    "memory": "tensorkeep.stores.memory",
}


def locate(path: str | os.PathLike[str] | Place) -> Place:
    """The place that a path or URL names."""
    if isinstance(path, Place):
        return path
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise UsageError(f"{path!r:.60} is not a path. Give a string, a Path or a URL, before the state.")
    text = os.fsdecode(path)
    url = re.match(r"([A-Za-z][A-Za-z0-9+.-]+)://", text)
    if url is None or url[1] == "file":
        return LocalPlace.at(text.removeprefix("file://") or ".")
    if url[1] not in _SCHEMES:
        raise UsageError(f"No store handles {url[0]} URLs. Use a local path or one of: {', '.join(_SCHEMES)}.")
    place: Place = importlib.import_module(_SCHEMES[url[1]]).locate(text)
    return place
