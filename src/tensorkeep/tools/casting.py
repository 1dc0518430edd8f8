"""Changing dtypes on request. Floats are rounded; any other change of value is an error."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from .. import dtypes
from ..checkpoint import Checkpoint
from ..dtypes import Array, DType
from ..errors import CheckpointWarning, MissingNameError, UnsupportedError, UsageError
from ..tensor import Tensor, empty
from ..tree import map_tensors, naming
from .elementwise import Elementwise, join_small
from .trees import encodings, is_inexact

#: Arithmetic takes this many elements at a time, so that its temporaries stay in the CPU's cache.
STRIDE = 1 << 17


def cast(checkpoint: Checkpoint, dtype: Any) -> Checkpoint:
    """The checkpoint with its tensors cast as they are read. `dtype` is that of `convert`."""
    if dtype is None:
        return checkpoint
    wanted = choose(checkpoint, dtype)
    casts = {
        id(tensor): cast_tensor(tensor, wanted[name], f"{checkpoint.path}: tensor {name!r}")
        for name, tensor in checkpoint.distinct.items()
        if name in wanted
    }
    join_small(casts.values())
    return checkpoint.with_tree(map_tensors(checkpoint.tree, lambda tensor: casts.get(id(tensor), tensor)))


def cast_tensor(tensor: Tensor, dtype: DType, where: str) -> Tensor:
    return tensor if tensor.dtype == dtype else Elementwise(_cast, (tensor,), dtype, where)


def choose(checkpoint: Checkpoint, dtype: Any) -> dict[str, DType]:
    """The dtype asked of each tensor. Globs come before bare dtypes, the first rule wins, and ties agree."""
    rules = list(dtype) if isinstance(dtype, list | tuple) else [] if dtype is None else [dtype]
    chosen: dict[int, DType] = {}
    for glob, value in (item for rule in rules if isinstance(rule, Mapping) for item in rule.items()):
        target, matches = _number_type(value), naming.matcher(glob)
        found = {name: tensor for name, tensor in checkpoint.tensors.items() if matches(name)}
        if not found:
            raise MissingNameError(f"{checkpoint.path}: the dtype pattern {glob!r} matches no tensor. Check the name.")
        for name, tensor in found.items():
            _check_kinds(tensor.dtype, chosen.setdefault(id(tensor), target), f"{checkpoint.path}: tensor {name!r}")
    spared = encodings(checkpoint.tree) if rules else set()
    for target in (_number_type(rule) for rule in rules if not isinstance(rule, Mapping)):
        covered = [id(t) for t in checkpoint.distinct.values() if _covers(target, t.dtype) and id(t) not in spared]
        if not covered:
            message = f"{checkpoint.path}: no tensor is of the kind that {dtypes.name(target)} applies to"
            warnings.warn(f"{message}. To cast across kinds, name the tensors.", CheckpointWarning, stacklevel=2)
        chosen = dict.fromkeys(covered, target) | chosen
    return {name: chosen[id(tensor)] for name, tensor in checkpoint.tensors.items() if id(tensor) in chosen}


def _number_type(value: Any) -> DType:
    dtype = dtypes.of(value)
    if not dtypes.is_number(dtype):
        raise UsageError(f"Tensors cannot be cast to {dtypes.name(dtype)}. Use a number type such as 'bfloat16'.")
    return dtype


@functools.lru_cache(maxsize=256)
def _covers(target: DType, source: DType) -> bool:
    if dtypes.is_integer(target):  # narrower ones are often masks and random states, which must keep their type
        return dtypes.is_integer(source) and source.itemsize >= target.itemsize
    return dtypes.is_float(source) if dtypes.is_float(target) else source.kind == target.kind


def _check_kinds(source: DType, target: DType, where: str) -> None:
    if not dtypes.is_number(source) or (source.kind == "c" and target.kind != "c"):
        raise UnsupportedError(
            f"{where} is {dtypes.name(source)}, which cannot be cast to {dtypes.name(target)}. "
            "Narrow the dtype pattern, or leave it out with exclude= (--exclude)."
        )


def _cast(sources: Sequence[Tensor], start: int, out: Array, where: str) -> None:
    (tensor,) = sources
    step = tensor.chunk_size
    values = empty((min(step, len(out)),), tensor.dtype)
    for at in range(0, len(out), step):
        part = out[at : at + step]
        tensor.read_flat(start + at, values[: len(part)])
        store(values[: len(part)], part, where)


def store(values: Array, out: Array, where: str) -> None:
    """`out[:] = values`, unless a value would be lost rather than rounded."""
    find_lost = _check_for(values.dtype, out.dtype)
    direct = np.can_cast(values.dtype, out.dtype, "unsafe")
    with np.errstate(all="ignore"):
        for at in range(0, len(out), STRIDE):
            old, new = values[at : at + STRIDE], out[at : at + STRIDE]
            new[...] = old if direct else dtypes.cast(old, out.dtype)
            if find_lost and (lost := find_lost(old, new)) is not None and lost.any():
                raise UnsupportedError(
                    f"{where} has the value {old[lost.argmax()]!s}, which {dtypes.name(out.dtype)} cannot hold. "
                    "Give it a wider type with dtype={NAME: DTYPE} (--dtype NAME=DTYPE), or exclude it."
                )


@functools.lru_cache(maxsize=256)
def _check_for(source: DType, target: DType) -> Callable[[Array, Array], Array | None] | None:
    if dtypes.is_lossless(source, target):
        return None
    if target.kind == "c":
        return lambda old, new: np.isfinite(old) & ~np.isfinite(new)
    return _out_of_range if is_inexact(target) else _changed


def widened(values: Array) -> Array:
    """Real values in a type that NumPy computes quickly with, and that holds them all."""
    return values.astype(np.float32) if values.dtype.kind not in "biu" and values.itemsize < 4 else values


@functools.lru_cache(maxsize=64)
def _limits(dtype: DType) -> tuple[float, float, float]:
    """The least and the greatest value, and the size from which a value no longer rounds to one of them."""
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call, unused-ignore]
    most = float(info.max)
    return float(info.min), most, most + 2.0 ** (math.frexp(most)[1] - 2 - int(info.nmant))


def _out_of_range(old: Array, new: Array) -> Array | None:
    least, most, beyond = _limits(new.dtype)
    old = widened(old)
    if least <= float(old.min()) and float(old.max()) <= most:
        return None
    new = widened(new)
    # Some small types have no infinity or NaN, and saturate instead.
    saturated = np.isfinite(old) & (np.abs(old.astype(np.float64)) > beyond)
    lost: Array = saturated | (np.isnan(old) != np.isnan(new)) | (np.isinf(old) != np.isinf(new))
    return lost


def _changed(old: Array, new: Array) -> Array:
    old, new = widened(old), widened(new)
    lost: Array = (old != new) | (new.astype(old.dtype) != old)
    if old.dtype.kind == "f" and new.dtype.kind in "iu":  # where casts saturate, 2**63 would pass for 2**63 - 1
        lost |= old >= float(np.iinfo(new.dtype).max + 1)
    return lost
