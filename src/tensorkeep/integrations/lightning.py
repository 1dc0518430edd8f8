"""Lightning's checkpoints through tensorkeep: `Trainer(plugins=[TensorkeepIO()])`."""

from __future__ import annotations

from typing import Any

from ..api.loading import load
from ..api.opening import StrPath
from ..api.saving import save
from ..errors import need
from ..formats import native
from ..stores import locate

_CheckpointIO: Any = need("lightning.pytorch.plugins", "lightning", "The Lightning plug-in").CheckpointIO


class TensorkeepIO(_CheckpointIO):  # type: ignore[misc]
    """Writes each `.ckpt` as a native checkpoint, and reads those as well as the ones that torch.save wrote.

    `options` are those of `tensorkeep.save`; `format="safetensors"` makes each checkpoint a single file.
    """

    def __init__(self, format: str = "native", **options: Any) -> None:
        self.options = {"format": format, **options}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: StrPath, storage_options: Any = None) -> None:
        save(path, checkpoint, **(self.options | (storage_options or {})))

    def load_checkpoint(self, path: StrPath, map_location: Any = None, weights_only: bool | None = None) -> Any:
        # Lightning's default is a function that keeps tensors on the CPU, which is ours too.
        return load(path, device=None if callable(map_location) else map_location)

    def remove_checkpoint(self, path: StrPath) -> None:
        place = locate(path)
        found = place.info()
        if found is not None and found.is_folder:
            native.remove(place)
        else:
            place.remove()
