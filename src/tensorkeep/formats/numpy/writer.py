"""Writing files that `np.load` reads without `allow_pickle`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ... import dtypes
from ...checkpoint import Checkpoint
from ...dtypes import DType
from ...errors import UnsupportedError, some
from ...stores import Place
from ...tensor import Tensor, from_array
from ...transfer import Stream
from ...tree import untagged
from ..attempt import single_file
from ..containers.zip.writer import write_zip
from ..fitting import warn_of_losses
from . import npy

_EXCLUDE = "Leave it out with exclude= (--exclude)"


def write(checkpoint: Checkpoint, place: Place, *, compress: bool = False) -> None:
    arrays = {name: _as_array(leaf, name, place) for name, leaf in checkpoint.leaves.items()}
    is_archive = not place.name.lower().endswith(".npy")
    if not is_archive and (len(arrays) != 1 or compress):
        raise UnsupportedError(
            f"{place}: a .npy file holds one uncompressed array, and this state has {some(arrays) or 'none'}. "
            "Write a .npz file, or choose one with select= (--select)."
        )
    warn_of_losses(checkpoint, place, "a NumPy file")
    if is_archive:
        with write_zip(single_file(place)) as archive:
            for name, tensor in arrays.items():
                archive.add(name + ".npy", npy.header(tensor.dtype, tensor.shape), tensor, deflate=compress)
    else:
        [tensor] = arrays.values()
        header = npy.header(tensor.dtype, tensor.shape)
        with Stream(single_file(place, len(header) + tensor.nbytes)) as out:
            out.write(header)
            out.write_tensor(tensor)


@functools.lru_cache(maxsize=256)
def _survives(dtype: DType) -> bool:
    try:
        return bool(np.lib.format.descr_to_dtype(np.lib.format.dtype_to_descr(dtype)) == dtype)
    except TypeError:
        return False


def _as_array(leaf: Any, name: str, place: Place) -> Tensor:
    if "\0" in name or len(name) > 16_000:
        raise UnsupportedError(f"{place}: {name!r:.80} cannot name a zip member. Change it with rename= (--rename).")
    if not isinstance(leaf, Tensor):
        exact = _exactly(leaf if getattr(leaf, "info", None) is not None else untagged(leaf))
        if exact is None:
            raise UnsupportedError(f"{place}: {name!r} is {leaf!r:.60}, which no array holds exactly. {_EXCLUDE}.")
        leaf = from_array(exact)
    elif dtypes.is_string(leaf.dtype):
        exact = _exactly(leaf.read().reshape(-1).tolist()) if leaf.size else np.empty(0, "U1")
        if exact is None:
            raise UnsupportedError(f"{place}: the strings of {name!r} mix text and bytes or end in NUL. {_EXCLUDE}.")
        leaf = from_array(exact.reshape(leaf.shape))
    if not _survives(leaf.dtype):
        raise UnsupportedError(
            f"{place}: NumPy's files have no dtype for {name!r}, which is {dtypes.name(leaf.dtype)}. "
            f"{_EXCLUDE}, or cast it with --dtype float32."
        )
    return leaf  # type: ignore[no-any-return]


def _exactly(value: Any) -> Any:
    """A scalar, or a list of scalars of one type, as an array that gives the same back; or None."""
    if isinstance(value, np.generic):
        return np.asarray(value)
    items = list(value) if type(value) in (list, tuple) else [value]
    kinds = set(map(type, items))
    if len(kinds) > 1 or not kinds <= {bool, int, float, complex, str, bytes}:
        return None
    array = np.array(value)
    is_exact = kinds <= {float, complex} or (array.dtype.kind in "biuSU" and array.reshape(-1).tolist() == items)
    return array if is_exact else None
