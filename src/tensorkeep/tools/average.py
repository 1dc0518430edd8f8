"""The mean or sum of several checkpoints."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from .. import dtypes, transfer
from ..api.opening import Readable, StrPath
from ..api.saving import SaveInfo
from ..checkpoint import Checkpoint
from ..dtypes import Array, DType
from ..errors import MismatchError, UnsupportedError, UsageError, some
from ..stores import memory
from ..tensor import Tensor, empty
from ..transfer.buffers import collector_paused
from ..tree import naming
from . import casting
from .convert import Conversion
from .elementwise import Elementwise, join_small
from .trees import encodings, is_inexact, refilled
from .values import same_value


def average(
    sources: Iterable[Readable | bytes],
    target: StrPath,
    weights: Iterable[float] | None = None,
    to: str | None = None,
    *,
    sum: bool = False,
    last: str | Iterable[str] = (),
    dtype: Any = None,
    compress: bool = False,
    metadata: Mapping[str, Any] | None = None,
    **options: Any,
) -> SaveInfo:
    """Stream the mean of `sources`, or with `sum=True` their sum, into `target`. A source may be `bytes`.

    Floats are accumulated in wider precision and rounded once. Integers are summed exactly, and have a mean
    only if `dtype` gives them a float type. What has no mean comes from the last source: plain values and
    0-d counters as they are, arrays only if all sources agree or `last` names them. The result's `copied`
    lists those on which the sources differed. The other arguments are those of `convert`.

    >>> average(["runs/gpt@9000", "runs/gpt@9500", "runs/gpt@10000"], "soup.safetensors", select="model")
    """
    if isinstance(sources, str | bytes | Mapping) or not isinstance(sources, Iterable):
        raise UsageError(f"sources must be a list of checkpoints, not one {type(sources).__name__}.")
    conversion = Conversion(target, to, compress, metadata, **options)
    with collector_paused(), ExitStack() as stack:
        parts = []
        for number, source in enumerate(sources):
            in_memory = isinstance(source, bytes | bytearray | memoryview)
            parts.append(stack.enter_context(conversion.open(memory.scratch(source) if in_memory else source)))  # type: ignore[arg-type]
            if in_memory:
                parts[-1].path = f"sources[{number}]"
        result, copied = combine(parts, weights, sum=sum, last=last, dtype=dtype)
        return conversion.write(result, copied=copied)


def combine(
    parts: Sequence[Checkpoint], weights: Iterable[float] | None, *, sum: bool, last: str | Iterable[str], dtype: Any
) -> tuple[Checkpoint, list[str]]:
    """The lazy result of `average`, and the names that differ but come from the last source."""
    shares = _shares(parts, weights, sum)
    model = parts[-1]
    for part in parts[:-1]:
        _check_alike(part, model)
    wanted, spared, from_last = casting.choose(model, dtype), encodings(model.tree), naming.matcher(last)
    total, exact_sum = _Total(shares), _ExactSum(None)
    made: dict[tuple[int, ...], Tensor] = {}
    results, copied = [], []
    for name, leaf in model.leaves.items():
        column = [part.leaves[name] for part in parts]
        key = tuple(map(id, column))  # what is tied in every source stays tied
        if key not in made and not from_last(name) and id(leaf) not in spared:
            types = frozenset([each.dtype if isinstance(each, Tensor) else dtypes.STRING for each in column])
            if (result := _result_type(types, wanted.get(name), sum)) is not None:
                rule = total if is_inexact(result) or is_inexact(leaf.dtype) else exact_sum
                made[key] = Elementwise(rule, column, result, f"The {'sum' if sum else 'mean'} of tensor {name!r}")
        if key not in made and not all(same_value(other, leaf) for other in column[:-1]):
            if isinstance(leaf, Tensor) and leaf.shape and not from_last(name):
                raise _no_mean(name, leaf, id(leaf) not in spared)
            copied.append(name)
        if isinstance(leaf, Tensor):
            if key not in made:
                made[key] = casting.cast_tensor(leaf, wanted.get(name, leaf.dtype), f"{model.path}: tensor {name!r}")
            results.append(made[key])
    join_small(made.values())
    # The last source's metrics and random states do not describe the result.
    return Checkpoint(refilled(model.tree, iter(results)), model.metadata), copied


def _shares(parts: Sequence[Checkpoint], weights: Iterable[float] | None, sum: bool) -> list[float] | None:
    """Each source's weight in a mean, or None for a sum."""
    if not parts:
        raise UsageError("There is nothing to average. Give at least one source.")
    if weights is None:
        return None if sum else [1.0] * len(parts)
    if sum:
        raise UsageError("A sum takes no weights. Leave out one or the other.")
    try:
        shares = [float(np.asarray(weight).item()) for weight in weights]
    except (TypeError, ValueError):
        raise UsageError(f"weights must be a list of numbers, not {weights!r:.80}.") from None
    if len(shares) != len(parts):
        raise UsageError(f"There are {len(shares)} weights for {len(parts)} sources. Give one for each.")
    for share, part in zip(shares, parts):
        if not 0 < share < math.inf:
            raise UsageError(f"The weight of {part.path} is {share}. It must be positive and finite.")
    exponent = math.frexp(max(shares))[1] - 1
    return [math.ldexp(share, -exponent) for share in shares]  # exact, and huge weights cannot overflow


def _check_alike(part: Checkpoint, model: Checkpoint) -> None:
    remedy = "Make them agree with select=, exclude= or rename= (--select, --exclude, --rename)."
    for one, other in ((part, model), (model, part)):
        if extra := [name for name in one.leaves if name not in other.leaves]:
            raise MismatchError(f"{one.path} has {some(extra)}, which {other.path} lacks. {remedy}")
    for name in model.tensors | part.tensors:
        a, b = part.leaves[name], model.leaves[name]
        alike = getattr(a, "shape", ()) == getattr(b, "shape", ())
        if alike and isinstance(a, Tensor) and isinstance(b, Tensor):
            alike = a.dtype == b.dtype or (dtypes.is_float(a.dtype) and dtypes.is_float(b.dtype))
        if not alike:
            raise MismatchError(f"{name!r} is {a!r:.80} in {part.path} but {b!r:.80} in {model.path}. {remedy}")


def _no_mean(name: str, tensor: Tensor, is_quantity: bool) -> MismatchError:
    as_float = ", average it as floats with dtype={NAME: 'float32'} (--dtype NAME=float32)"
    return MismatchError(
        f"Tensor {name!r} differs between the sources, and its {dtypes.name(tensor.dtype)} values have no mean. "
        f"Take it from the last source with last= (--last){as_float * (is_quantity and dtypes.is_number(tensor.dtype))}"
        " or leave it out with exclude= (--exclude)."
    )


@functools.lru_cache(maxsize=64)
def _result_type(found: frozenset[DType], wanted: DType | None, sum: bool) -> DType | None:
    """None if tensors of these dtypes have no such sum or mean."""
    if not all(map(dtypes.is_number, found)):
        return None
    choices = (*found, np.dtype(np.float32), np.dtype(np.float64))
    if wanted is None:
        wanted = next(choice for choice in choices if all(dtypes.is_lossless(dtype, choice) for dtype in found))
    return wanted if any(map(is_inexact, (wanted, *found))) or (sum and dtypes.is_integer(wanted)) else None


class _Total:
    """Reads a block of one source at a time, so memory depends on neither their size nor their number."""

    def __init__(self, shares: list[float] | None) -> None:
        self.shares = shares

    def __call__(self, column: Sequence[Tensor], start: int, out: Array, where: str) -> None:
        types = frozenset(tensor.dtype for tensor in column)
        step = transfer.BLOCK // max(2, min(dtype.itemsize for dtype in types))
        stays_in_range = self.shares is not None and types == {out.dtype}
        with np.errstate(all="ignore"):
            for at in range(0, len(out), step):
                part = out[at : at + step]
                total = self.total((_read(tensor, start + at, len(part)) for tensor in column), types, where)
                if stays_in_range:
                    part[...] = total
                else:
                    casting.store(total, part, where)

    def total(self, blocks: Iterator[Array], types: frozenset[DType], where: str) -> Array:
        wide = _wider(types)
        terms = (
            values if share == 1 else np.multiply(values, share, dtype=wide)
            for values, share in zip(map(casting.widened, blocks), self.shares or itertools.repeat(1))
        )
        total = next(terms).astype(wide, copy=False)
        for term in terms:
            total += term
        if self.shares is not None:
            total /= np.add.reduce(self.shares, dtype=wide)
        return total


@functools.lru_cache(maxsize=64)
def _wider(types: frozenset[DType]) -> type[np.inexact[Any]]:
    width = max(dtype.itemsize for dtype in types)
    if any(dtype.kind == "c" for dtype in types):
        return np.complex128 if width < 16 else np.clongdouble
    return np.float64 if width < 8 else np.longdouble


class _ExactSum(_Total):
    """Adds the halves of 64-bit integers apart, so that nothing wraps round unseen."""

    def total(self, blocks: Iterator[Array], types: frozenset[DType], where: str) -> Array:
        wide = np.dtype(np.uint64 if np.dtype(np.uint64) in types else np.int64)
        high: Any = 0
        low: Any = 0
        for block in blocks:
            values = block.astype(wide)
            high += (values >> 32).view(np.int64)
            low += (values & 0xFFFFFFFF).view(np.int64)
        high += low >> 32
        if high.min() < np.iinfo(wide).min >> 32 or high.max() > np.iinfo(wide).max >> 32:
            raise UnsupportedError(
                f"{where} is beyond {wide}. Use floats, with dtype={{NAME: 'float64'}} (--dtype NAME=float64)."
            )
        total: Array = (high << 32) | (low & 0xFFFFFFFF)
        return total.view(wide)


def _read(tensor: Tensor, start: int, count: int) -> Array:
    values = empty((count,), tensor.dtype)
    tensor.read_flat(start, values)
    return values
