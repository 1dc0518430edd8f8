"""Bytes at a place. All file I/O goes through here; `base` states what a store must do."""

from __future__ import annotations

import functools
import importlib
import os
import re
from collections.abc import Callable
from typing import cast

from ..errors import UsageError
from .base import File, Info, Place, Writer
from .local import LocalPlace
from .recall import remembering

__all__ = ["File", "Info", "Place", "Writer", "locate", "remembering"]

_Locator = Callable[[str], Place]

#: URL scheme to the module whose `locate(url)` returns the place.
_SCHEMES = {
    "memory": "tensorkeep.stores.memory",
    "s3": "tensorkeep.stores.cloud.providers",
    "gs": "tensorkeep.stores.cloud.providers",
    "az": "tensorkeep.stores.cloud.providers",
    "http": "tensorkeep.stores.cloud.web",
    "https": "tensorkeep.stores.cloud.web",
    "hf": "tensorkeep.stores.cloud.hub",
}


@functools.cache
def _locator(scheme: str) -> _Locator:
    """Other packages add a store with an entry point in the group `tensorkeep.stores`, named for its scheme."""
    if scheme in _SCHEMES:
        return cast(_Locator, importlib.import_module(_SCHEMES[scheme]).locate)
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    plugins = entry_points(group="tensorkeep.stores")
    if scheme not in plugins.names:
        known = ", ".join([*_SCHEMES, *sorted(plugins.names)])
        raise UsageError(f"No store handles {scheme}:// URLs. Use a local path or one of: {known}.")
    return cast(_Locator, plugins[scheme].load())


def locate(path: str | os.PathLike[str] | Place) -> Place:
    """The place that a path or URL names."""
    if isinstance(path, Place):
        return path
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise UsageError(f"{path!r:.60} is not a path. Give a string, a Path or a URL, before the state.")
    text = os.fsdecode(path)
    url = re.match(r"([A-Za-z][A-Za-z0-9+.-]+):(//|[/\\])", text)
    if url and url[2] == "//" and url[1] != "file":
        return _locator(url[1].lower())(url[1].lower() + text[len(url[1]) :])
    if url and url[1] in _SCHEMES:  # it would be saved to a local folder named 's3:'
        raise UsageError(f"This {url[1]}:// URL has lost a slash, as happens in a Path. Give it as a string.")
    return LocalPlace.at(text.removeprefix("file://") or ".")
