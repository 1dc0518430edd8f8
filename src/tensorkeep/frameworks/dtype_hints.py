"""The dtypes of a state's arrays, for files that record none."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from ..dtypes import DType
from ..tree import spell
from ..tree.naming import Naming
from .adapter import Arrays, Container, below
from .registry import adapter_for


class DtypesOf(Mapping[str, DType]):
    """Stored name to the dtype of the array that it would fill. The state is looked at only when asked."""

    def __init__(self, state: Any, options: Mapping[str, Any]) -> None:
        self._state = state
        self._select = below(options.get("select") or "")
        self._naming = Naming(
            **{key: options[key] for key in ("strip_prefix", "add_prefix", "rename") if key in options}
        )

    @cached_property
    def _found(self) -> dict[str, DType]:
        return dict(_walk(self._state, ""))

    def __getitem__(self, name: str) -> DType:
        (new,) = self._naming.apply({name.removeprefix(self._select): None}, "")
        return self._found[new]

    def __iter__(self) -> Iterator[str]:
        return iter(())  # it answers for names, and has no globs to list

    def __len__(self) -> int:
        return 0


def _walk(value: Any, name: str) -> Iterator[tuple[str, DType]]:
    adapter = adapter_for(type(value))
    if isinstance(adapter, Arrays):
        yield name, adapter.view(value, name)[0].dtype
    elif isinstance(adapter, Container):
        for key, child in adapter.items(value).items():
            yield from _walk(child, below(name) + spell(key))
    elif hasattr(value, "state_dict"):
        yield from _walk(value.state_dict(), name)
