"""Comparing leaves that may come from different formats."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import dtypes, transfer
from ..tensor import Tensor
from ..tree import untagged


def plain(leaf: Any) -> Any:
    """A leaf as a Python value, where it is a scalar of any sort: formats without plain values store 0-d tensors."""
    leaf = untagged(leaf)
    if isinstance(leaf, Tensor) and not leaf.shape:
        leaf = leaf.read()[()]
    if isinstance(leaf, np.generic) and (dtypes.is_number(leaf.dtype) or leaf.dtype.kind in "SU"):
        return leaf.item()
    return leaf


def same_text(a: str | bytes, b: str | bytes) -> bool:
    """Text is the same as its UTF-8, since most formats have only byte strings."""
    a, b = (text.encode(errors="surrogatepass") if isinstance(text, str) else text for text in (a, b))
    return a == b


def same_value(a: Any, b: Any) -> bool:
    """Tensors are the same bit for bit. Plain values are the same if equal, and NaN is the same as NaN."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or transfer.equal(a, b)
    stored_as_tensor = isinstance(a, Tensor) or isinstance(b, Tensor)
    a, b = plain(a), plain(b)
    if stored_as_tensor and {type(a), type(b)} == {str, bytes}:
        return same_text(a, b)
    if type(a) is not type(b):
        return False
    if type(a) in (list, tuple):
        if len(a) == len(b) and list(map(type, a)) == list(map(type, b)) and a == b:
            return True
        return len(a) == len(b) and all(map(same_value, a, b))
    return bool(a == b or (a != a and b != b))
