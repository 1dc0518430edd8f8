"""Turning a state into a tree."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from ..errors import UnsupportedError
from ..tensor import Tensor
from ..tree import MAX_DEPTH, SCALARS, Tree, spell, tensors
from .adapter import below
from .registry import adapter_for

# Bytes take an adapter, which turns a long run of them into a tensor.
AS_THEY_ARE = SCALARS - {bytes}
_TEXT = frozenset({str})


def refuse(name: str, cause: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(f"Cannot save {repr(name) if name else 'the state'}: {cause}. {remedy}")


class Capture:
    """One pass over a state. The tree's tensors share the state's memory; all else is copied."""

    def __init__(self) -> None:
        #: By identity, so that a tie becomes one tensor.
        self.tensors: dict[Hashable, Tensor] = {}
        #: The objects met so far that others may need to know of, such as modules, each with its name.
        self.met: list[tuple[str, Any]] = []
        #: Run once the whole state has been met.
        self.finally_: list[Callable[[], None]] = []
        self._depth = 0

    def tree(self, state: Any) -> Tree:
        tree = self.node(state, "")
        while self.finally_:
            self.finally_.pop(0)()
        return tree

    def node(self, value: Any, name: str) -> Tree:
        return adapter_for(type(value)).capture(value, name, self)

    def plain(self, value: Any, name: str) -> Any:
        """For keys, set members and metadata, where an array has no place."""
        node = self.node(value, name)
        if tensors(node):
            raise refuse(name, "an array stands where only plain values can", "Use `.item()` or `.tolist()`.")
        return node

    def children(self, items: Mapping[Any, Any], name: str) -> dict[Any, Tree]:
        if AS_THEY_ARE.issuperset(map(type, items.values())) and _TEXT.issuperset(map(type, items)):
            return dict(items)
        self._depth += 1
        if self._depth > MAX_DEPTH:
            cause = f"it contains itself, or nests more than {MAX_DEPTH} levels deep"
            raise refuse(name[:80], cause, "Break the cycle or flatten it.")
        prefix, children = below(name), {}
        for key, value in items.items():
            if type(key) is not str:
                key = self.key(key, name)
            cls = type(value)
            if cls not in AS_THEY_ARE:
                value = adapter_for(cls).capture(value, prefix + (key if type(key) is str else spell(key)), self)
            children[key] = value
        if len(children) < len(items):
            raise refuse(name, "two of its keys have the same plain value", "Make them differ.")
        self._depth -= 1
        return children

    def key(self, key: Any, name: str) -> Hashable:
        if type(key) in SCALARS:
            return key  # type: ignore[no-any-return]
        plain = tuple(self.key(part, name) for part in key) if isinstance(key, tuple) else self.plain(key, name)
        if not isinstance(plain, Hashable):
            raise refuse(name, f"a {type(key).__name__} cannot be stored as a key", "Use a string or a tuple.")
        return plain
