"""Fast, verified, crash-safe checkpoints for PyTorch, JAX and NumPy, and a reader for everyone else's."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .api.loading import load, loads, restore
from .api.opening import VerifyReport, exists, open, verify
from .api.saving import SaveInfo, dumps, save
from .checkpoint import Checkpoint
from .errors import (
    AccessError,
    CheckpointError,
    CheckpointWarning,
    ConflictError,
    DamagedCheckpointError,
    MismatchError,
    MissingExtraError,
    MissingNameError,
    NotFoundError,
    StorageError,
    UnknownFormatError,
    UnsupportedError,
    UsageError,
)
from .frameworks import RestoreReport
from .tensor import Tensor

if TYPE_CHECKING:
    from . import federated
    from .api.background import save_async
    from .api.builder import Builder
    from .run.trainer import Run
    from .tools.average import average
    from .tools.convert import convert
    from .tools.diff import diff

# Imported on first use, which keeps `import tensorkeep` quick.
_LAZY = {
    "Builder": ".api.builder",
    "Run": ".run.trainer",
    "average": ".tools.average",
    "convert": ".tools.convert",
    "diff": ".tools.diff",
    "federated": ".federated",
    "save_async": ".api.background",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tensorkeep' has no attribute {name!r}")
    module = importlib.import_module(_LAZY[name], __name__)
    return module if name == "federated" else getattr(module, name)


__version__ = "0.1.0"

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
    "verify",
]
