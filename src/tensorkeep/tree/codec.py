"""A tree as JSON values. docs/native-format.md gives the spelling."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ..errors import UnsupportedError
from ..tensor import Tensor
from . import MANY, MAX_DEPTH, Tagged, Tree, levels, values

_EXACT_INTEGERS = 1 << 63
_NESTED = frozenset({dict, list})
_MARK = b'"$"'
# A tag is a level too, and so are the parts of a plain value.
_DEEPEST = 2 * MAX_DEPTH + 20


def encode(node: Tree, numbers: Mapping[int, int] | None = None) -> Any:
    """`numbers` gives, by its id, each tensor's place in a table that is kept beside the tree."""
    if numbers and isinstance(node, Tensor):
        return {"$": numbers[id(node)]}
    cls = type(node)
    if (
        (cls is str and is_text(node))
        or (cls is float and math.isfinite(node))
        or (cls is int and -_EXACT_INTEGERS <= node < _EXACT_INTEGERS)
        or cls is bool
        or node is None
    ):
        return node
    if cls in _NESTED and len(node) > MANY and _is_json(node):
        return node
    if cls is dict:
        if "$" not in node and {str}.issuperset(map(type, node)) and is_text("".join(node)):
            return {key: encode(child, numbers) for key, child in node.items()}
        return {"$": "dict", "value": [[encode(key), encode(child, numbers)] for key, child in node.items()]}
    if cls is list:
        return [encode(child, numbers) for child in node]
    if cls is tuple:
        return {"$": "tuple", "value": encode(list(node), numbers)}
    if cls is Tagged:
        return {"$": "tagged", "value": [node.kind, encode(node.value, numbers), encode(node.info)]}
    if codec := values.codec_for(cls):
        return {"$": codec.kind, "value": encode(codec.split(node))}
    raise UnsupportedError(f"A {cls.__name__} is not a plain value and cannot be stored here.")


def is_text(text: str) -> bool:
    return text.isascii() or text.encode(errors="ignore").decode() == text


def _is_json(node: Any) -> bool:
    """A check at C speed that spares long plain data, such as loss histories, the walk."""
    try:
        text = msgspec.json.encode(node)
        return _MARK not in text and bool(msgspec.json.decode(text) == node)
    except (TypeError, ValueError, OverflowError):
        return False


def decode(node: Any, tensors: Sequence[Tensor] = (), depth: int = 0) -> Tree:
    """The inverse of `encode`. Malformed data raises what `errors.parsing` expects."""
    if type(node) is dict:
        kind = node.get("$")
        if type(kind) is int:
            return tensors[kind]
    elif type(node) is not list or _NESTED.isdisjoint(map(type, node)):
        return node
    is_plain = len(node) > MANY and _MARK not in msgspec.json.encode(node)
    if depth + (sum(1 for _ in levels(node)) if is_plain else 0) > _DEEPEST:
        raise ValueError(f"it nests more than {MAX_DEPTH} levels deep")
    if is_plain:
        return node
    if type(node) is list:
        return [decode(child, tensors, depth + 1) for child in node]
    if kind is None:
        return {key: decode(child, tensors, depth + 1) for key, child in node.items()}
    parts = node["value"]
    if kind == "dict":
        return {decode(key, (), depth + 1): decode(child, tensors, depth + 1) for key, child in parts}
    if kind == "tagged":
        return Tagged(str(parts[0]), decode(parts[1], tensors, depth + 1), decode(parts[2], (), depth + 1))
    if kind == "tuple":
        return tuple(decode(parts, tensors, depth + (type(parts) is not list)))
    return values.BY_KIND[kind].join(decode(parts, (), depth + 1))
