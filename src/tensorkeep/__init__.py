"""Fast, verified, crash-safe checkpoints for PyTorch, JAX and NumPy, and a reader for everyone else's."""

from __future__ import annotations

import importlib
import threading  # noqa: F401 (a save from an exit handler can tell that it is one only if this came first)
from typing import TYPE_CHECKING, Any

from .errors import (
    AccessError,
    CheckpointError,
    CheckpointWarning,
    ConflictError,
    DamagedCheckpointError,
    MismatchError,
    MissingExtraError,
    MissingNameError,
    MissingRankError,
    NotFoundError,
    StorageError,
    UnknownFormatError,
    UnsupportedError,
    UsageError,
)

if TYPE_CHECKING:
    from . import federated
    from .api.background import save_async
    from .api.builder import Builder
    from .api.loading import load, loads, restore
    from .api.opening import VerifyReport, exists, open, verify
    from .api.saving import SaveInfo, dumps, save
    from .checkpoint import Checkpoint
    from .frameworks import RestoreReport
    from .run.trainer import Run
    from .tensor import Tensor
    from .tools.average import average
    from .tools.convert import convert
    from .tools.diff import diff
    from .tools.stats import stats

__version__ = "0.1.0"

# Each module is imported on first use, so that a program or command pays only for what it calls.
_MODULES = {
    ".api.background": ("save_async",),
    ".api.builder": ("Builder",),
    ".api.loading": ("load", "loads", "restore"),
    ".api.opening": ("VerifyReport", "exists", "open", "verify"),
    ".api.saving": ("SaveInfo", "dumps", "save"),
    ".checkpoint": ("Checkpoint",),
    ".frameworks": ("RestoreReport",),
    ".run.trainer": ("Run",),
    ".tensor": ("Tensor",),
    ".tools.average": ("average",),
    ".tools.convert": ("convert",),
    ".tools.diff": ("diff",),
    ".tools.stats": ("stats",),
}


def __getattr__(name: str) -> Any:
    if name == "federated":
        return importlib.import_module(".federated", __name__)
    for module, names in _MODULES.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(module, __name__), name))
    raise AttributeError(f"module 'tensorkeep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


__all__ = [
    "AccessError",
    "Builder",
    "Checkpoint",
    "CheckpointError",
    "CheckpointWarning",
    "ConflictError",
    "DamagedCheckpointError",
    "MismatchError",
    "MissingExtraError",
    "MissingNameError",
    "MissingRankError",
    "NotFoundError",
    "RestoreReport",
    "Run",
    "SaveInfo",
    "StorageError",
    "Tensor",
    "UnknownFormatError",
    "UnsupportedError",
    "UsageError",
    "VerifyReport",
    "average",
    "convert",
    "diff",
    "dumps",
    "exists",
    "federated",
    "load",
    "loads",
    "open",
    "restore",
    "save",
    "save_async",
    "stats",
    "verify",
]
