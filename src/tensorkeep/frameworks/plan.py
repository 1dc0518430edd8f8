"""Working out how a stored tree fills or builds a state, before anything is read or changed."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import dtypes
from ..errors import CheckpointError, MismatchError, UsageError
from ..tensor import Tensor, from_array
from ..tree import Tree, leaves, spell, untagged
from .adapter import Arrays, Container, Later
from .building import Builder
from .registry import adapter_for, in_use


@dataclass
class RestoreReport:
    """The names that were restored, and with `strict=False` those that were skipped."""

    restored: list[str] = field(default_factory=list)
    #: In the state but not in the checkpoint.
    missing: list[str] = field(default_factory=list)
    #: In the checkpoint but not in the state.
    unexpected: list[str] = field(default_factory=list)
    #: In both but not alike, each with the reason.
    mismatched: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        skipped = f"missing={self.missing}, unexpected={self.unexpected}, mismatched={self.mismatched}"
        return f"RestoreReport({len(self.restored):,} restored, {skipped})"


def describe(value: Any) -> str:
    value = untagged(value)
    if isinstance(value, Tensor):
        return f"{dtypes.name(value.dtype)}{list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


class Plan:
    """Call `prepare`, check `report`, read `copies`, and then call `apply`."""

    def __init__(self, builder: Builder, *, fresh: bool = False, cast: bool = False) -> None:
        self.builder = builder
        #: Whether to build new objects, leaving the state as it is.
        self.fresh = fresh
        #: Whether the state only suggests classes and devices, as an object's current `state_dict` does.
        self.loose = False
        self.cast = cast
        #: The ids of the stored branches that lack a value, because it belongs to other ranks.
        self.incomplete: Collection[int] = ()
        #: Whether other ranks restore what this one has no place for.
        self.among_ranks = False
        self.report = RestoreReport()
        #: Each stored tensor with the tensor to read it into.
        self.copies = builder.copies
        #: Stored tensors, with their names, that must be equal because they fill the same memory.
        self.must_agree: list[tuple[str, Tensor, str, Tensor]] = []
        #: What to do once the tensors are read, each with the name of the object that it changes.
        self.actions: list[tuple[str, Callable[[], object]]] = []
        #: As in `Capture`.
        self.met: list[tuple[str, Any]] = []
        self.finally_: list[Callable[[], None]] = []
        #: The arrays that are overwritten in place.
        self.written: list[Any] = []
        self._filled: dict[Hashable, tuple[str, Tensor, Later | None]] = {}
        self._absent: list[tuple[str, Hashable]] = []
        self._twins: dict[int, Any] = {}
        self._containers: dict[int, Tree] = {}

    def prepare(self, state: Any, tree: Tree) -> Later | None:
        """Returns what gives the new root, unless the root is filled in place."""
        for framework in in_use():
            if hasattr(framework, "wait_for_copies"):
                framework.wait_for_copies()
        later = self.visit(state, tree, "")
        while self.finally_:
            self.finally_.pop(0)()
        # Files such as Hugging Face's keep only one name of a tie.
        self.report.missing += [name for name, identity in self._absent if identity not in self._filled]
        return later

    def apply(self) -> None:
        for framework in in_use():
            if self.written and hasattr(framework, "note_written"):
                framework.note_written(self.written)
        actions, self.actions = self.actions, []  # some refer to the plan, and a cycle would hold the arrays
        for name, action in actions:
            try:
                action()
            except CheckpointError:
                raise
            except Exception as error:
                raise MismatchError(
                    f"{name or 'The state'!r} refused what was stored for it ({type(error).__name__}: {error}). "
                    "Check that it is set up as it was when saved."
                ) from error

    def visit(self, target: Any, stored: Tree, name: str) -> Later | None:
        return adapter_for(type(target)).plan(target, stored, name, self)

    @contextmanager
    def mode(self, *, fresh: bool, loose: bool = False) -> Iterator[None]:
        before = self.fresh, self.loose
        self.fresh, self.loose = fresh, loose
        yield
        self.fresh, self.loose = before

    def is_contested(self, target: Any, stored: Tree) -> bool:
        """Whether another name fills this same object differently, as after `dict.fromkeys(names, [])`."""
        first = stored if self.fresh else self._containers.setdefault(id(target), stored)
        return first is not stored and bool(first != stored)

    def twin(self, target: Any) -> Any:
        """A deep copy. All share one memo, so the twin of an optimizer trains the twin of its model."""
        try:
            return copy.deepcopy(target, self._twins)
        except Exception as error:  # as a model under FSDP does
            raise UsageError(
                f"A {type(target).__name__} in `like` cannot be copied ({error}). Use restore to fill it in place."
            ) from error

    def build(self, stored: Tree, name: str, framework: str | None = None, device: Any = None) -> Later:
        """Restore a subtree as new objects."""
        self.report.restored.append(name)
        return self.builder.build(stored, framework, device)

    def mismatch(self, name: str, reason: str) -> None:
        self.report.mismatched[name] = reason

    def unlike(self, name: str, stored: Tree, target: Any) -> Later | None:
        if self.loose:
            return self.build(stored, name)
        self.mismatch(name, f"the checkpoint has {describe(stored)}, the state {describe(target)}")
        return None

    def unexpected(self, spare: Mapping[Any, Tree], prefix: str) -> None:
        self.report.unexpected += [prefix + name for name in leaves({spell(k): v for k, v in spare.items()})]

    def absent(self, target: Any, name: str) -> Later | None:
        """Note that nothing is stored for `target`."""
        adapter = adapter_for(type(target))
        if isinstance(adapter, Arrays):
            view, identity, writable = adapter.view(target, name)
            self._absent.append((name, identity))
            if self.fresh or not writable:
                return lambda: later() if (later := self._filled.get(identity, (0, 0, None))[2]) else target
        elif isinstance(adapter, Container):
            for key, child in adapter.items(target).items():
                if self.absent(child, f"{name}/{spell(key)}") and self.fresh:
                    self.report.missing.append(self._absent.pop()[0])
        elif target is not None:
            self.report.missing.append(name)
        return None

    def claim(self, identity: Hashable, name: str, source: Tensor) -> None:
        """Note that an array's owner fills it, so that its ties are not missing."""
        self._filled.setdefault(identity, (name, source, lambda: None))

    def fitting(self, stored: Tree, view: Tensor, name: str) -> Tensor | None:
        """The stored tensor if it can fill `view`. If not, the reason is noted."""
        node = untagged(stored)
        source = node if isinstance(node, Tensor) else _number_as_tensor(node, view)
        if source is None or source.shape != view.shape:
            self.mismatch(name, f"the checkpoint has {describe(stored)}, the state {describe(view)}")
        elif dtypes.is_lossless(source.dtype, view.dtype) or (
            self.cast and dtypes.is_number(source.dtype) and dtypes.is_number(view.dtype)
        ):
            return source
        else:
            types = f"{dtypes.name(source.dtype)} to {dtypes.name(view.dtype)}"
            self.mismatch(name, f"casting {types} would lose information; cast=True allows it between numbers")
        return None

    def array(
        self, arrays: Arrays, target: Any, seen: tuple[Tensor, Hashable, bool], stored: Any, name: str
    ) -> Later | None:
        """Plan for one array. `seen` is what `arrays.view` gave for it."""
        view, identity, writable = seen
        source = stored
        if not (isinstance(stored, Tensor) and stored.shape == view.shape and stored.dtype is view.dtype):
            # An object with its own `load_state_dict` may have grown, as a replay buffer does.
            node = untagged(stored)
            if self.loose and (not view.size or not isinstance(node, Tensor) or node.shape[1:] == view.shape[1:]):
                device = view.origin.device if view.origin.framework == arrays.framework else None
                return self.build(stored, name, arrays.framework, device)
            if (source := self.fitting(stored, view, name)) is None:
                return None
        self.report.restored.append(name)
        if self.fresh or not writable:
            dtype = source.dtype if self.loose and arrays.supports(source.dtype) else view.dtype
            later = self.builder.array(source, arrays, dtype, None, target, view)
            first = self._filled.setdefault(identity, (name, source, later))
            if first[1] is not source and view.origin.device == "meta" and not self.fresh:  # it stays one object
                self.must_agree.append((first[0], first[1], name, source))
            return later
        first = self._filled.setdefault(identity, entry := (name, source, None))
        if first is entry or first[2] is not None:
            self.copies.append((source, view))
            self.written.append(target)
        elif first[1] is not source:
            self.must_agree.append((first[0], first[1], name, source))
        return None


def _number_as_tensor(value: Any, view: Tensor) -> Tensor | None:
    """A plain number as a 0-d tensor, in the dtype of `view` if that holds it exactly."""
    if not isinstance(value, int | float | complex | np.number | np.bool):
        return None
    array = np.asarray(value)
    if array.dtype == dtypes.STRING:
        return None
    if dtypes.is_number(view.dtype) and array.dtype.kind != "c":
        with np.errstate(all="ignore"):
            narrowed = array.astype(view.dtype)
        array = narrowed if narrowed.item() == array.item() else array
    return from_array(array)
