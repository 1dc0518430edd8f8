"""What differs between two checkpoints."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from .. import dtypes, transfer
from ..api.opening import Readable, open, retrying
from ..checkpoint import Checkpoint
from ..errors import MissingNameError, UsageError
from ..formats.fitting import is_text
from ..tensor import Shape, Tensor
from ..transfer.buffers import collector_paused
from .movement import Movement, Tolerance, between, known_equal, movements
from .trees import refuse_nothing
from .values import plain, same_text, same_value

#: In the order in which they are listed.
KINDS = ("changed", "reshaped", "renamed", "removed", "added")


@dataclass(frozen=True, slots=True)
class Spec:
    """What stands for a tensor in a `Change`, which outlives the files."""

    dtype: str
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True, slots=True)
class Change:
    name: str
    kind: str
    #: A tensor's `Spec`, or a plain value. None on the side that lacks the name.
    before: Any = None
    after: Any = None
    #: The old name of a renamed tensor.
    was: str | None = None
    #: How many elements differ.
    differing: int | None = None
    #: max |after - before|, and ‖after - before‖ / ‖before‖. Infinite where a NaN or an infinity came or went.
    largest: float | None = None
    relative: float | None = None

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.before, Spec) or isinstance(self.after, Spec)


@dataclass(frozen=True, repr=False)
class Diff:
    """True if anything differs. Changed names come first, those that moved most at the top."""

    a: str
    b: str
    changes: list[Change]
    #: How many names hold the same in both.
    same: int

    def __bool__(self) -> bool:
        return bool(self.changes)

    def of_kind(self, kind: str) -> list[Change]:
        return [change for change in self.changes if change.kind == kind]

    def __repr__(self) -> str:
        from ..display.text import diff_lines, unstyled

        return unstyled(diff_lines(self))

    def _repr_html_(self) -> str:
        from ..display import markup, pages

        return markup.fragment(pages.diff(self, most=50))


class _Pair(NamedTuple):
    name: str
    old: Any
    new: Any


def diff(a: Readable, b: Readable, *, rtol: float = 0, atol: float = 0, **options: Any) -> Diff:
    """Compare two checkpoints in any formats, by name and bit for bit. `options` are those of `open`, for both.

    With a tolerance, numbers of any dtypes are the same where `|b - a| <= atol + rtol * |a|`. Tensors whose
    stored checksums agree are not read.

    >>> for change in diff("runs/gpt@best", "final").changes:
    ...     print(change.kind, change.name, change.relative)
    """
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        raise UsageError(f"rtol={rtol} and atol={atol} must be finite and not negative.")

    def read() -> Diff:
        with collector_paused(), open_pair(a, b, options) as (old, new):
            pairs = [_Pair(name, leaf, new.leaves[name]) for name, leaf in old.leaves.items() if name in new.leaves]
            changes = _compare(pairs, Tolerance(rtol, atol) if rtol or atol else None)
            same = len(pairs) - len(changes)
            changes += _unpaired(old, new)
            changes.sort(key=lambda change: (KINDS.index(change.kind), _rank(change)))
            return Diff(old.path, new.path, changes, same)

    return retrying(read)


@contextmanager
def open_pair(a: Readable, b: Readable, options: Mapping[str, Any]) -> Iterator[tuple[Checkpoint, Checkpoint]]:
    """Open both sides. One that lacks the subtree of `select` is taken whole, as an export of that subtree would be."""
    with ExitStack() as stack:
        sides, lacking = [], None
        for path in (a, b):
            try:
                sides.append(stack.enter_context(open(path, **options)))
            except MissingNameError as error:
                if lacking:
                    raise lacking from None
                lacking = error
                whole = {name: value for name, value in options.items() if name != "select"}
                sides.append(stack.enter_context(open(path, **whole)))
        refuse_nothing(options, *sides)
        yield sides[0], sides[1]


def _rank(change: Change) -> tuple[bool, float, float]:
    # A step count that doubled is no news beside weights that moved by a tenth.
    return not change.is_tensor, -(change.relative or 0), -(change.largest or 0)


def _shown(leaf: Any) -> Any:
    return Spec(dtypes.name(leaf.dtype), leaf.shape) if isinstance(leaf, Tensor) else leaf


def _changed(pair: _Pair, moved: Movement | None = None, *, numbers: bool = True) -> Change:
    sizes = (moved.largest, moved.relative) if moved and numbers else (None, None)
    return Change(pair.name, "changed", _shown(pair.old), _shown(pair.new), None, moved and moved.differing, *sizes)


def _compare(pairs: list[_Pair], tolerance: Tolerance | None) -> list[Change]:
    changes: list[Change] = []
    to_read: dict[tuple[int, int], list[_Pair]] = defaultdict(list)  # a tie is read once
    for pair in pairs:
        name, old, new = pair
        if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
            changes += _compare_values(_Pair(name, plain(old), plain(new)), tolerance, same_value(old, new))
        elif old.shape != new.shape:
            changes.append(Change(name, "reshaped", _shown(old), _shown(new)))
        elif old.dtype != new.dtype and is_text(old.dtype) and is_text(new.dtype):
            # Each format has a dtype of its own for the same strings.
            differing = sum(not same_text(x, y) for x, y in zip(old.read().flat, new.read().flat))
            changes += [Change(name, "changed", _shown(old), _shown(new), differing=differing)] * bool(differing)
        elif old.dtype != new.dtype and not (dtypes.is_number(old.dtype) and dtypes.is_number(new.dtype)):
            changes.append(_changed(pair))
        elif not (old.size and old.dtype.itemsize):
            changes += [_changed(pair)] * (old.dtype != new.dtype and not tolerance)
        elif not known_equal(old, new):
            to_read[id(old), id(new)].append(pair)
    for tied, moved in zip(to_read.values(), movements([tied[0][1:] for tied in to_read.values()], tolerance)):
        _, old, new = tied[0]
        if moved.differing or (old.dtype != new.dtype and not tolerance):
            changes += [_changed(pair, moved, numbers=dtypes.is_number(old.dtype)) for pair in tied]
    return changes


def _compare_values(pair: _Pair, tolerance: Tolerance | None, same: bool) -> list[Change]:
    if same:
        return []
    if not all(type(value) is float or (type(value) is int and abs(value) < 1 << 63) for value in pair[1:]):
        return [_changed(pair)]
    with np.errstate(all="ignore"):
        moved = between(np.array([pair.old]), np.array([pair.new]), tolerance)
    return [_changed(pair, moved)] if moved.differing or not tolerance else []


def _unpaired(old: Checkpoint, new: Checkpoint) -> list[Change]:
    removed = {name: leaf for name, leaf in old.leaves.items() if name not in new.leaves}
    added = {name: leaf for name, leaf in new.leaves.items() if name not in old.leaves}
    candidates: dict[Hashable, deque[str]] = defaultdict(deque)
    # Equal tensors, such as fresh biases, are paired in the order of their names.
    for name, content in sorted(_contents(removed, added).items()):
        candidates[content].append(name)
    changes = []
    for name, content in sorted(_contents(added, removed).items()):
        if candidates[content]:
            was = candidates[content].popleft()
            changes.append(Change(name, "renamed", _shown(removed.pop(was)), _shown(added.pop(name)), was))
    changes += [Change(name, "removed", before=_shown(leaf)) for name, leaf in removed.items()]
    return changes + [Change(name, "added", after=_shown(leaf)) for name, leaf in added.items()]


def _contents(leaves: dict[str, Any], others: dict[str, Any]) -> dict[str, Hashable]:
    """A fingerprint of each tensor whose dtype and shape occur among `others`."""
    specs = {(leaf.dtype, leaf.shape) for leaf in others.values() if isinstance(leaf, Tensor)}
    tensors = {name: t for name, t in leaves.items() if isinstance(t, Tensor) and (t.dtype, t.shape) in specs}
    sums = {name: _hash_of_strings(t) if dtypes.is_string(t.dtype) else t.block_sums() for name, t in tensors.items()}
    unknown = [name for name in tensors if sums[name] is None]
    sums |= zip(unknown, transfer.sums_of_each([tensors[name] for name in unknown]))
    return {name: (tensor.dtype, tensor.shape, sums[name]) for name, tensor in tensors.items()}


def _hash_of_strings(tensor: Tensor) -> bytes:
    return b"".join(xxh3_128_digest(ascii(chunk.tolist()).encode()) for chunk in tensor.chunks())
