"""Weights stored as float16, or as integer codes of evenly spaced values. The arithmetic is in float64, as in JS."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ... import dtypes, transfer
from ...dtypes import Array, DType
from ...errors import UnsupportedError
from ...tensor import Tensor
from ...transfer import progress
from .manifest import Quantization

#: Each stored type, and the dtypes that it may stand for.
KINDS = {"uint8": ("float32", "int32"), "uint16": ("float32", "int32"), "float16": ("float32",)}
# Few enough elements that the wide intermediate values stay in the CPU's cache.
_BLOCK = 1 << 16


class Quantized(Tensor):
    def __init__(self, codes: Tensor, dtype: DType, how: Quantization) -> None:
        super().__init__(dtype, codes.shape)
        self.codes, self.how = codes, how
        self.stored_as = (how.dtype, codes.nbytes)

    def read_flat(self, start: int, out: Array) -> None:
        stored = self.codes.dtype
        bits, count = np.dtype(f"u{stored.itemsize}"), 256**stored.itemsize
        table = self._values(np.arange(count, dtype=bits).view(stored)) if len(out) > 2 * count else None
        for first in range(0, len(out), self.chunk_size):
            part = out[first : first + self.chunk_size]
            codes = np.empty(len(part), stored)
            self.codes.read_flat(start + first, codes)
            if table is None:
                part[...] = self._values(codes)
                continue
            for at in range(0, len(part), _BLOCK):  # no code is out of range, and "raise" would buffer `out`
                table.take(codes[at : at + _BLOCK].view(bits), out=part[at : at + _BLOCK], mode="wrap")

    def _values(self, codes: Array) -> Array:
        with np.errstate(all="ignore"):
            if self.how.dtype == "float16":
                return codes.astype(self.dtype)
            values: Array = codes * np.float64(self.how.scale) + np.float64(self.how.min)
            if self.dtype.kind == "i":  # Math.round sends ties up, and an Int32Array wraps
                whole = np.floor(values)
                values = (whole + (values - whole >= 0.5)).astype(np.int64)
            return values.astype(self.dtype)


def plan(tensor: Tensor, kind: str, where: object, name: str) -> Quantization:
    """How to store a tensor of floats as `kind`, which takes one pass over its values."""
    low, high = np.inf, -np.inf
    for chunk in tensor.chunks():
        chunk = chunk if chunk.itemsize > 2 else dtypes.cast(chunk, np.dtype(np.float32))
        least, most = chunk.min(), chunk.max()
        if not (np.isfinite(least) and np.isfinite(most)):
            if kind != "float16":
                raise _refusal(where, name, kind, "values that are not finite")
            finite = chunk[np.isfinite(chunk)]
            least, most = finite.min(initial=0), finite.max(initial=0)
        low, high = min(low, float(least)), max(high, float(most))
    if not tensor.size:
        low = high = 0.0
    with np.errstate(over="ignore"):
        if not np.isfinite(np.array([low, high], "float16" if kind == "float16" else "float32")).all():
            raise _refusal(where, name, kind, f"values from {low:g} to {high:g}")
    if kind == "float16":
        return Quantization(kind, original_dtype="float32")
    scale = (high - low) / np.iinfo(kind).max
    if not scale:
        return Quantization(kind, low, 1.0, "float32")
    # Shifted so that zero has a code of its own.
    return Quantization(kind, -round(-low / scale) * scale if low <= 0 <= high else low, scale, "float32")


def _refusal(where: object, name: str, kind: str, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{where}: {name!r} has {what}, which {kind} quantization cannot hold. "
        "Give quantize= a dict of name patterns that leaves it out."
    )


class Codes(Tensor):
    """What is stored for a tensor of floats. Reading it counts the bytes that it saves as progress."""

    def __init__(self, tensor: Tensor, how: Quantization) -> None:
        super().__init__(dtypes.parse(how.dtype), tensor.shape)
        self.tensor, self.how = tensor, how

    def read_flat(self, start: int, out: Array) -> None:
        self.tensor.read_flat(start, values := np.empty(len(out), self.tensor.dtype))
        out[...] = self._encode(values)

    def chunks(self, count: int | None = None) -> Iterator[Array]:
        chunks = self.tensor.chunks(count)
        return (
            transfer.ordered(self._encode, chunks) if self.size > self.tensor.chunk_size else map(self._encode, chunks)
        )

    def _encode(self, values: Array) -> Array:
        progress.advance(values.nbytes - len(values) * self.dtype.itemsize)
        if self.how.min is None or self.how.scale is None:
            return dtypes.cast(values, self.dtype)
        codes, most = np.empty(len(values), self.dtype), np.iinfo(self.dtype).max
        for at in range(0, len(values), _BLOCK):
            wide = values[at : at + _BLOCK].astype(np.float64)
            wide -= self.how.min
            wide /= self.how.scale
            codes[at : at + _BLOCK] = np.rint(wide, out=wide).clip(0, most, out=wide)
        return codes
