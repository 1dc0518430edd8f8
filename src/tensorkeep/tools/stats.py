"""Statistics of each tensor's values, in one pass."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .. import dtypes
from ..api.opening import Readable, open, retrying
from ..dtypes import Array
from ..transfer.buffers import collector_paused
from .casting import widened
from .measuring import dot, measure

_MOST_BINS = 64


class Histogram(NamedTuple):
    """`counts[i]` values lie from `start + i * width` up to, but not including, the next such edge."""

    start: float
    width: float
    counts: list[int]


@dataclass(frozen=True, slots=True)
class Stats:
    """The range, mean, deviation and histogram are those of the finite values, and None without any."""

    size: int
    zeros: int
    nans: int
    infinities: int
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    histogram: Histogram | None = None

    @property
    def broken(self) -> bool:
        return bool(self.nans or self.infinities)


def stats(path: Readable, **options: Any) -> dict[str, Stats]:
    """Statistics of each tensor of numbers, by name, with those that hold NaN or infinity first.

    Complex values count by their magnitude. `options` are those of `open`.

    >>> broken = [name for name, found in stats("runs/gpt@latest").items() if found.broken]
    """

    def read() -> dict[str, Stats]:
        with collector_paused(), open(path, **options) as checkpoint:
            tensors = [t for t in checkpoint.distinct.values() if t.size and dtypes.is_number(t.dtype)]
            parts = measure([(tensor,) for tensor in tensors], _measure, _merge)
            by_id = {id(tensor): _finish(part) for tensor, part in zip(tensors, parts)}
            found = [(name, by_id[id(tensor)]) for name, tensor in checkpoint.items() if id(tensor) in by_id]
            return dict(sorted(found, key=lambda item: (not item[1].nans, not item[1].infinities)))

    return retrying(read)


class _Finite(NamedTuple):
    """Bins are 2**scale wide and start at multiples of that, so any two histograms merge exactly."""

    size: int
    min: float
    max: float
    mean: float
    std: float
    scale: int
    first: int
    counts: Array


class _Part(NamedTuple):
    zeros: int
    nans: int
    infinities: int
    finite: _Finite | None


def _bin(value: float, scale: int) -> int:
    """floor(value / 2**scale), exactly."""
    top, bottom = float(value).as_integer_ratio()
    return (top << max(0, -scale)) // (bottom << max(0, scale))


def _scale(low: float, high: float, least: int) -> int:
    """The finest bins that cover the range."""
    scale = max(least, math.frexp(max(-low, high))[1] - 50 if low or high else least)
    if high > low:
        scale = max(scale, math.frexp(high / 2 - low / 2)[1] - _MOST_BINS.bit_length())
    while _bin(high, scale) - _bin(low, scale) >= _MOST_BINS:
        scale += 1
    return scale


def _measure(values: Array) -> _Part:
    values = np.abs(values.astype(np.complex128)) if values.dtype.kind == "c" else widened(values)
    if values.itemsize > 8:
        values = values.astype(np.float64)
    low, high = values.min().item(), values.max().item()
    nans = infinities = 0
    if not (math.isfinite(low) and math.isfinite(high)):
        nans, infinities = int(np.count_nonzero(np.isnan(values))), int(np.count_nonzero(np.isinf(values)))
        values = values[np.isfinite(values)]
        if not len(values):
            return _Part(0, nans, infinities, None)
        low, high = values.min().item(), values.max().item()
    zeros = int(np.count_nonzero(values == 0)) if low <= 0 <= high else 0
    scale = _scale(low, high, -1022 if values.dtype.kind == "f" else 0)
    first, size = _bin(low, scale), len(values)
    # In units of a bin, where no sum can overflow.
    scaled = values.astype(np.float64)
    scaled *= 2.0**-scale
    bins = np.floor(scaled).astype(np.intp)
    bins -= first
    mean = float(scaled.sum()) / size
    scaled -= mean
    mean, std = (float(low), 0.0) if low == high else (mean * 2.0**scale, math.sqrt(dot(scaled) / size) * 2.0**scale)
    return _Part(zeros, nans, infinities, _Finite(size, low, high, mean, std, scale, first, np.bincount(bins)))


def _merge(a: _Part, b: _Part) -> _Part:
    finite = _merge_finite(a.finite, b.finite) if a.finite and b.finite else a.finite or b.finite
    return _Part(a.zeros + b.zeros, a.nans + b.nans, a.infinities + b.infinities, finite)


def _merge_finite(a: _Finite, b: _Finite) -> _Finite:
    size, low, high = a.size + b.size, min(a.min, b.min), max(a.max, b.max)
    p, q = a.size / size, b.size / size
    half_gap = b.mean / 2 - a.mean / 2
    std = math.hypot(a.std * math.sqrt(p), b.std * math.sqrt(q), half_gap * (2 * math.sqrt(p * q)))
    scale = _scale(low, high, max(a.scale, b.scale))
    first = _bin(low, scale)
    counts = np.zeros(_bin(high, scale) - first + 1, np.int64)
    for part in (a, b):
        bins = np.arange(part.first, part.first + len(part.counts)) >> min(63, scale - part.scale)
        np.add.at(counts, bins - first, part.counts)
    return _Finite(size, low, high, a.mean + half_gap * q + half_gap * q, std, scale, first, counts)


def _finish(part: _Part) -> Stats:
    if (found := part.finite) is None:
        return Stats(part.nans + part.infinities, 0, part.nans, part.infinities)
    width = 2.0**found.scale
    histogram = Histogram(found.first * width, width, found.counts.tolist())
    size = found.size + part.nans + part.infinities
    return Stats(size, part.zeros, part.nans, part.infinities, found.min, found.max, found.mean, found.std, histogram)
