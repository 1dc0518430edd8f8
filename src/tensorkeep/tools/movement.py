"""How far the values of one tensor lie from those of another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from .. import dtypes
from ..dtypes import Array
from ..tensor import Tensor
from .casting import widened
from .measuring import dot, measure


class Tolerance(NamedTuple):
    rtol: float
    atol: float


class Movement(NamedTuple):
    #: How many elements differ: in any bit, or by more than the tolerance.
    differing: int = 0
    largest: float = 0.0
    #: The Euclidean norms of the difference and of the old values.
    distance: float = 0.0
    norm: float = 0.0

    @property
    def relative(self) -> float:
        return self.distance / self.norm if self.norm else math.inf if self.distance else 0.0

    def merge(self, other: Movement) -> Movement:
        distance, norm = math.hypot(self.distance, other.distance), math.hypot(self.norm, other.norm)
        return Movement(self.differing + other.differing, max(self.largest, other.largest), distance, norm)


def known_equal(a: Tensor, b: Tensor) -> bool:
    """Whether stored checksums show two tensors of one shape to be equal, without a read."""
    return a.dtype == b.dtype and (sums := a.block_sums()) is not None and sums == b.block_sums()


def movements(pairs: Sequence[tuple[Tensor, Tensor]], tolerance: Tolerance | None = None) -> list[Movement]:
    """Each pair has one shape, some elements, and either one dtype or two of numbers."""
    return measure(pairs, partial(between, tolerance=tolerance), Movement.merge)


def between(old: Array, new: Array, tolerance: Tolerance | None) -> Movement:
    if not dtypes.is_number(old.dtype):
        return Movement(_count_differing(old, new))
    differing = _count_differing(old, new) if old.dtype == new.dtype else None
    old, new = widened(old), widened(new)
    if tolerance is None and old.dtype == new.dtype == np.float32 and (found := _in_single(old, new, differing)):
        return found
    wide = _wide(old, new)
    a = old.astype(wide)
    if differing == 0:
        return Movement(norm=_norm(np.abs(a) if a.dtype.kind == "c" else a))
    b = new.astype(wide)
    gap = np.abs(b - a)
    largest = float(gap.max())
    if not math.isfinite(largest):  # NaN beside NaN has not moved; beside a number it has, without bound
        gap[np.isnan(gap)] = np.inf
        gap[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
        largest = float(gap.max())
    a = np.abs(a) if tolerance or a.dtype.kind == "c" else a
    if tolerance:
        differing = int(np.count_nonzero((gap > tolerance.atol + tolerance.rtol * a) | np.isinf(gap)))
    elif differing is None:
        differing = int(np.count_nonzero(gap))
    return Movement(differing, largest, _norm(gap) if largest < math.inf else largest, _norm(a))


def _in_single(old: Array, new: Array, differing: int | None) -> Movement | None:
    """Three times as fast as float64, and good to five digits. None if a square overflows, underflows or is NaN."""
    squares = float(old @ old)
    if not 1e-25 < squares < 1e35:
        return None
    if differing == 0:
        return Movement(norm=math.sqrt(squares))
    gap = new - old
    if not 1e-25 < (moved := float(gap @ gap)) < 1e35:
        return None
    differing = int(np.count_nonzero(gap != 0)) if differing is None else differing
    return Movement(differing, float(max(gap.max(), -gap.min())), math.sqrt(moved), math.sqrt(squares))


def _wide(old: Array, new: Array) -> type[np.generic]:
    if "c" in (old.dtype.kind, new.dtype.kind):
        return np.complex128
    exceeds_double = any(x.itemsize > 8 or (x.itemsize == 8 and x.dtype.kind in "iu") for x in (old, new))
    return np.longdouble if exceeds_double else np.float64


def _count_differing(old: Array, new: Array) -> int:
    if not dtypes.is_string(old.dtype):
        bits = f"u{old.itemsize}" if old.itemsize in (1, 2, 4, 8) else f"V{old.itemsize}"
        old, new = old.view(bits), new.view(bits)
    return int(np.count_nonzero(old != new))


def _norm(values: Array) -> float:
    """Of the finite values."""
    squares = dot(values)
    if 1e-290 < squares < 1e290:
        return math.sqrt(squares)
    values = values[np.isfinite(values)]
    scale = float(np.abs(values).max(initial=0))
    return scale and scale * math.sqrt(dot(values / scale))
