"""How sizes, counts, numbers and stored values are spelt, the same in a terminal and on a page."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence
from typing import Any

from ..tree import untagged


def printable(text: str) -> str:
    """Text from a file, with control characters spelt out so that it cannot drive the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _scaled(amount: float, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if amount < 999.5:
            return f"{amount:.3g}{unit}"
        amount /= 1000
    return f"{amount:.3g}{units[-1]}"


def size(nbytes: int) -> str:
    return _scaled(nbytes, (" B", " kB", " MB", " GB", " TB", " PB"))


def count(number: int) -> str:
    return _scaled(number, ("", "K", "M", "B", "T"))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return ""
    return str(int(value)) if isinstance(value, int) and abs(value) < 10**9 else f"{value:.{digits}g}"


def percent(share: float | None, digits: int = 3) -> str:
    if share is None or not math.isfinite(share):
        return number(share)
    if 0.99 < share < 1:  # nearly all is not all
        return f"{math.floor(share * 1000) / 10}%"
    if 0 < share < 1e-6:
        return f"{share:.1e}"
    return f"{float(f'{share * 100:.{digits}g}'):g}%" if share < 9.995 else f"{share:.3g}×"


def shape(lengths: Sequence[int]) -> str:
    return str(list(lengths))


def age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return f"{max(0, seconds):.0f} s ago"


class _Brief(reprlib.Repr):
    def repr_Tagged(self, node: Any, level: int) -> str:
        return self.repr1(untagged(node), level)

    def repr_int(self, x: int, level: int) -> str:
        return super().repr_int(x, level) if x.bit_length() < 4096 else f"<an integer of {x.bit_length():,} bits>"


_BRIEF = _Brief()
_BRIEF.maxstring = _BRIEF.maxother = 72
_BRIEF.maxlevel = 3


def value(stored: Any, most: int = 72) -> str:
    """A plain value of any size, in one short line."""
    text = printable(_BRIEF.repr(stored))
    return text if len(text) <= most else text[: most - 1] + "…"
