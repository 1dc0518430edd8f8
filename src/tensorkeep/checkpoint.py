"""An open checkpoint: what every format reads into and writes from."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, Self

from . import tree as trees
from .errors import MissingNameError, some
from .tensor import Tensor
from .tree import Tree


class Checkpoint(Mapping[str, Tensor]):
    """A read-only mapping from names to lazy tensors. Close it, or use it in a `with` block."""

    # Identity, because comparing two as mappings would compare tensors that have not been read.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, tree: Tree, metadata: Mapping[str, Any] | None = None, *, extras: Tree = None) -> None:
        self.tree = tree
        self.metadata: dict[str, Any] = dict(metadata or {})
        #: Plain values kept apart from the user's tree, such as a run's metrics and random states.
        self.extras: dict[str, Any] = extras or {}
        self.format = ""
        self.path = ""
        #: Equal only for the same save, where the format has a way to tell. Ranks compare it.
        self.identity: object = None
        #: Whether its tree is part of a checkpoint that the caller holds open, and may read again.
        self.is_borrowed = False
        #: Checks of stored bytes that belong to no tensor, for `verify`. Each raises on damage.
        self.audits: list[Callable[[], object]] = []
        #: For formats that open files only as they are read: raises unless all are there, for `exists`.
        self.check_files: Callable[[], None] = lambda: None
        #: How many threads are worth reading with, given whether other ranks are reading too.
        self.threads: Callable[[bool], int] = lambda together: 8
        self.closers: list[Callable[[], object]] = []

    def with_tree(self, tree: Tree) -> Checkpoint:
        """The same checkpoint with other contents. Closing the result does not close this one."""
        other = Checkpoint(tree, self.metadata, extras=self.extras)
        other.format, other.path, other.audits = self.format, self.path, self.audits
        other.identity, other.check_files, other.threads = self.identity, self.check_files, self.threads
        other.is_borrowed = self.is_borrowed
        return other

    @cached_property
    def leaves(self) -> dict[str, Any]:
        """Tensors and plain values, by name."""
        return trees.leaves(self.tree)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return trees.tensors(self.tree)

    @cached_property
    def plain_values(self) -> dict[str, Any]:
        return {name: leaf for name, leaf in self.leaves.items() if not isinstance(leaf, Tensor)}

    @cached_property
    def distinct(self) -> dict[str, Tensor]:
        """The tensors with each tie once, under its first name."""
        if len(set(map(id, self.tensors.values()))) == len(self.tensors):
            return self.tensors
        first = {id(tensor): name for name, tensor in reversed(self.tensors.items())}
        return {name: tensor for name, tensor in self.tensors.items() if first[id(tensor)] == name}

    def __getitem__(self, name: str) -> Tensor:
        if name in self.tensors:
            return self.tensors[name]
        if name in self.leaves:
            raise MissingNameError(f"{self.path}: {name!r} is a plain value, not a tensor. See `.plain_values`.")
        close = difflib.get_close_matches(str(name), list(self.tensors)[:5000])
        hint = f"Did you mean {some(close)}?" if close else "Iterate over the checkpoint to see its names."
        raise MissingNameError(f"{self.path} has no tensor named {name!r}. {hint}")

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def close(self) -> None:
        while self.closers:
            self.closers.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _repr_html_(self) -> str:
        # Notebooks look for this name on the object, though display is a later layer.
        return str(importlib.import_module("tensorkeep.display").checkpoint_html(self))

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}: {self.format}, {len(self):,} tensors>"
