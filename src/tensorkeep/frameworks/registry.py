"""Which framework handles a type, an origin or a tag. A framework is imported only when it is needed."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from ..errors import UsageError, need

if TYPE_CHECKING:
    from .adapter import Adapter

#: Each is the name of a library and of our module for it. Earlier ones get the first pick of a type.
FRAMEWORKS = ("torch", "jax", "numpy")


@functools.cache
def module(framework: str) -> ModuleType:
    if framework not in (*FRAMEWORKS, "python"):
        raise UsageError(f"There is no framework {framework!r}. Choose from: {', '.join(FRAMEWORKS)}.")
    if framework != "python":
        need(framework, framework, f"framework={framework!r}")
    return importlib.import_module(f"{__package__}.{framework}")


@functools.cache
def is_installed(framework: str) -> bool:
    if framework in sys.modules:
        return sys.modules[framework] is not None and framework in FRAMEWORKS
    try:
        return framework in FRAMEWORKS and importlib.util.find_spec(framework) is not None
    except ImportError:
        return False


def is_imported(framework: str) -> bool:
    return sys.modules.get(framework) is not None


def in_use() -> list[ModuleType]:
    """No object can belong to a library that has not been imported."""
    return [module(framework) for framework in FRAMEWORKS if is_imported(framework)]


def _find_adapter(cls: type) -> Adapter:
    frameworks = [*in_use(), module("python")]
    adapter: Adapter = next(filter(None, (framework.adapter(cls) for framework in frameworks)))
    return adapter


adapter_for: Callable[[type], Adapter] = functools.lru_cache(maxsize=1024)(_find_adapter)
