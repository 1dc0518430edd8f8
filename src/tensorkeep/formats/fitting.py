"""Fitting a checkpoint to another format: named tensors of a few dtypes, JSON beside them, shards of a size."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from .. import dtypes
from ..checkpoint import Checkpoint
from ..dtypes import Array, DType
from ..errors import CheckpointWarning, UnsupportedError, UsageError, some
from ..tensor import Tensor, from_array
from ..tree import BRANCHES, ROOT_NAME, Tagged, Tree, children, spell

# The dtypes that may stand for each plain value, best first.
_STAND_INS = {bool: ("bool",), int: ("int64", "int32"), float: ("float64", "float32"), complex: ("complex64",)}


def tensors_of(
    checkpoint: Checkpoint,
    where: object,
    format: str,
    held: Sequence[str],
    is_encoded: Callable[[str, DType], bool] = lambda name, dtype: False,
) -> dict[str, Tensor]:
    """Every leaf as a tensor whose dtype is `held` or that the writer encodes itself. Text counts as held."""
    allowed = set(map(dtypes.parse, held))
    result = {}
    for name, leaf in checkpoint.leaves.items():
        tensor = leaf if isinstance(leaf, Tensor) else _stand_in(leaf, held)
        if tensor is None:
            raise UnsupportedError(
                f"{where}: {format} holds only tensors, and none of its dtypes holds {name!r} = {leaf!r:.60} exactly. "
                "Leave it out with exclude= (--exclude), or make it an array."
            )
        if tensor.dtype not in allowed and not is_text(tensor.dtype) and not is_encoded(name, tensor.dtype):
            raise UnsupportedError(
                f"{where}: {name!r} is {dtypes.name(tensor.dtype)}, and {format} holds only {', '.join(held)} and "
                "strings. Cast it (dtype= or --dtype when converting), or leave it out with exclude= (--exclude)."
            )
        result[name] = tensor
    return result


def _stand_in(value: Any, held: Sequence[str]) -> Tensor | None:
    if isinstance(value, str | bytes):
        return from_array(np.array(value, dtypes.STRING))
    if isinstance(value, np.generic):
        return from_array(np.asarray(value))
    for name in _STAND_INS.get(type(value), ()):
        if name in held:
            try:
                with np.errstate(over="ignore"):
                    array = np.array(value, name)
            except OverflowError:
                continue
            if array.item() == value or (isinstance(value, float) and np.isnan(value)):
                return from_array(array)
    return None


def warn_of_losses(checkpoint: Checkpoint, where: object, format: str, kept: Collection[str] | None = ()) -> None:
    """Say what a format of named tensors leaves out. `kept` are the metadata's keys that it holds, or None for all."""
    # Hugging Face's `format` only names the framework that wrote the file.
    keys = () if kept is None else checkpoint.metadata.keys() - {"format", *kept}
    lost = [f"the metadata {some(key for key in checkpoint.metadata if key in keys)}"] if keys else []
    if sparse := list(_sparse(checkpoint.tree, "")):
        lost.append(f"the shape and layout of the sparse {some(sparse)} (only indices and values are written)")
    if lost:
        message = f"{where}: {format} has no place for {', or '.join(lost)}. To keep everything, use safetensors."
        warnings.warn(message, CheckpointWarning, stacklevel=2)


def _sparse(node: Tree, prefix: str) -> Iterator[str]:
    if type(node) is Tagged and node.kind == "torch.sparse":
        yield prefix[:-1] or ROOT_NAME
        return
    for key, child in (children(node) or {}).items():
        if type(child) in BRANCHES:
            yield from _sparse(child, f"{prefix}{spell(key)}/")


def is_text(dtype: DType) -> bool:
    return dtype.kind in "OTSU"


def byte_strings(values: Array, where: object, name: str) -> list[bytes]:
    """The elements of an array of text, with `str` encoded as UTF-8."""
    try:
        return [item.encode() if isinstance(item, str) else item for item in values.reshape(-1).tolist()]
    except UnicodeEncodeError:
        raise UnsupportedError(f"{where}: {name!r} holds text that is not valid Unicode. Encode it to bytes.") from None


def metadata_json(value: Any, where: object, key: str) -> bytes:
    """One entry of the metadata as compact JSON. msgspec would turn NaN into null and bytes into text."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_item).encode()
    except (TypeError, ValueError) as error:
        raise UnsupportedError(
            f"{where}: this format keeps metadata as JSON, which cannot hold {key!r} ({error}). "
            "Pass metadata= without it (-o metadata={} on the command line)."
        ) from None


def _item(value: Any) -> Any:
    if isinstance(value, np.bool | np.integer | np.float16 | np.float32):
        return value.item()
    raise TypeError(f"it contains a {type(value).__name__}")


def parse_size(size: int | str) -> int:
    """A count of bytes, or text such as '5GB' or '500MiB'."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if found is None or float(found[1]) <= 0:
        raise UsageError(f"{size!r} is not a size. Give a number of bytes, or text such as '5GB' or '500MiB'.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))
