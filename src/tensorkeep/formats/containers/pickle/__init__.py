"""Pickles as inert data. Nothing that a pickle names is imported or called.

`machine` runs a pickle's instructions to give the objects below, and `tree` gives those a meaning.
"""

from __future__ import annotations

from typing import Any


class Global:
    """A class or function, by its dotted name."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name


class Object:
    """A call that was not made, and what was then done to its result. `pairs` alternates keys and values."""

    __slots__ = ("args", "fields", "items", "name", "pairs", "state")

    def __init__(self, name: str, args: tuple[Any, ...] = ()) -> None:
        self.name, self.args = name, args
        self.state: Any = None
        self.items: list[Any] | None = None
        self.pairs: list[Any] | None = None
        self.fields: dict[str, Any] | None = None


def fields(raw: Any) -> dict[str, Any]:
    """What a pickled dict, or else an object's state, has under keys that are strings."""
    if type(raw) is not Object:
        return {}
    if raw.pairs is None and type(raw.state) is Object:
        raw = raw.state
    if raw.fields is None:  # kept, since any number of objects may share one large dict
        pairs = raw.pairs or ()
        raw.fields = {key: value for key, value in zip(pairs[::2], pairs[1::2]) if type(key) is str}
    return raw.fields  # type: ignore[no-any-return]
