"""One saved tree: `_METADATA` gives its structure, and zarr arrays and side files its leaves."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import msgspec

from ...errors import UnsupportedError, damaged
from ...tensor import NUMPY, Origin
from ...transfer import workers
from ...tree import MAX_DEPTH, Tagged, Tree
from .. import flax
from ..source import Source
from .layout import AGGREGATE, STRUCTURE, has_aggregate
from .values import MANIFEST, Database, Files
from .zarr import ZarrTensor

_JAX = Origin("jax")
_SEQUENCE = 1
_EMPTY: dict[str, type] = {"None": type(None), "Dict": dict, "List": list, "Tuple": tuple, "NamedTuple": tuple}
_PLACEHOLDERS = ("PLACEHOLDER://", "AGGREGATED://")


class _Key(msgspec.Struct, gc=False):
    key: str | int
    key_type: int


class _Value(msgspec.Struct, gc=False):
    value_type: str
    skip_deserialize: bool = False


class _Leaf(msgspec.Struct, gc=False):
    key_metadata: list[_Key]
    value_metadata: _Value


class _Structure(msgspec.Struct):
    tree_metadata: dict[str, _Leaf]
    use_ocdbt: bool | None = None
    store_array_data_equal_to_fill_value: bool = False
    custom_metadata: Any = None


class _Items(dict[Any, Any]):
    """A list under construction."""


class Reader:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.structure: _Structure | None = self._json(STRUCTURE, _Structure) if STRUCTURE in source.names else None
        self._scalars: list[tuple[dict[Any, Any], Any]] = []

    def _json(self, name: str, schema: Any) -> Any:
        self.source.open_member(name).close()  # says what is wrong if it is missing or was not downloaded
        return self.source.at(self.source.member(name)).json(schema)

    @cached_property
    def values(self) -> Database | Files:
        merged = MANIFEST in self.source.names or (self.structure and self.structure.use_ocdbt)
        return Database(self.source) if merged else Files(self.source)

    @cached_property
    def strings(self) -> dict[str, Any]:
        return self._json("_strings.json", dict)  # type: ignore[no-any-return]

    @cached_property
    def aggregate(self) -> Tree:
        return flax.read_tree(self.source.open_member(AGGREGATE))

    @cached_property
    def key_types(self) -> dict[str, str]:
        """Which arrays are the data of typed random keys, and of what kind. Every process notes the same."""
        names = (self.source.place / "array_metadatas").names() if "array_metadatas" in self.source.names else []
        found = {}
        for name in [name for name in names if name.startswith("process_")][:1]:
            for entry in self._json(f"array_metadatas/{name}", dict[str, list[dict[str, Any]]])["array_metadatas"]:
                array = dict(entry["array_metadata"])
                if impl := dict(array.get("ext_metadata") or {}).get("random_key_impl"):
                    found[array["param_name"]] = str(impl)
        return found

    def tree(self) -> Tree:
        if self.structure is not None:
            return self._from_structure(self.structure)
        if has_aggregate(self.source):
            return self._from_aggregate(self.aggregate)
        raise damaged(self.source, f"its file {STRUCTURE!r} is missing")

    def _array(self, name: str, origin: Origin = NUMPY) -> Tree:
        complete = self.structure is not None and self.structure.store_array_data_equal_to_fill_value
        tensor = ZarrTensor(self.values.below(name), self.source, name, complete=complete)
        tensor.origin = origin
        is_key = origin is _JAX and tensor.dtype == "uint32" and name in self.key_types
        return Tagged("jax.key", tensor, self.key_types[name]) if is_key else tensor

    def _from_structure(self, structure: _Structure) -> Tree:
        top: dict[Any, Any] = {}
        for leaf in structure.tree_metadata.values():
            if len(leaf.key_metadata) > MAX_DEPTH:
                raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
            branch, key = top, None
            for step in leaf.key_metadata:
                # A partial save leaves the entry of an empty container that it then filled.
                if not branch.get(key):
                    branch[key] = _Items() if step.key_type == _SEQUENCE else {}
                branch, key = branch[key], int(step.key) if step.key_type == _SEQUENCE else step.key
                if not isinstance(branch, dict):
                    raise ValueError(f"{step.key!r} lies within a leaf")
            if key not in branch:
                branch[key] = self._leaf([str(step.key) for step in leaf.key_metadata], leaf.value_metadata)
                if leaf.value_metadata.value_type == "scalar" and isinstance(branch[key], ZarrTensor):
                    self._scalars.append((branch, key))
            elif leaf.value_metadata.value_type not in _EMPTY:
                raise ValueError(f"{key!r} is listed twice")
        workers.run(_read_scalar, self._scalars)
        return _finished(top.get(None, {}))

    def _leaf(self, path: list[str], value: _Value) -> Tree:
        kind, name = value.value_type, ".".join(path)
        if value.skip_deserialize and has_aggregate(self.source):  # older versions kept small leaves there
            node = self.aggregate
            for key in path:
                node = {str(k): v for k, v in (node.items() if isinstance(node, dict) else enumerate(node))}[key]
            return node
        if kind in _EMPTY:
            return _EMPTY[kind]()
        if kind == "string":
            node = self.strings
            for key in name.split("/"):  # the name is used as a JSON pointer
                node = node[key.replace("~1", "/").replace("~0", "~")]
            return node
        if kind in ("jax.Array", "np.ndarray", "scalar") or self.values.below(name):
            return self._array(name, _JAX if kind == "jax.Array" else NUMPY)
        raise UnsupportedError(
            f"{self.source}: {name!r} was saved by a custom type handler ({kind!r}), whose code is needed to read it. "
            "Restore it with Orbax, and save it again as arrays."
        )

    def _from_aggregate(self, node: Tree) -> Tree:
        """Before `_METADATA`, the tree was a Flax file in which a name stood for each large array."""
        if isinstance(node, str) and node.startswith(_PLACEHOLDERS):
            return self._array(node.partition("://")[2])
        if isinstance(node, dict):
            if node.get("driver") in ("zarr", "zarr3") and "kvstore" in node:
                # T5X stores a TensorStore spec. Only its path is used, and only within the folder.
                store = node["kvstore"]
                return self._array(str(store["path"] if isinstance(store, dict) else store))
            return {key: self._from_aggregate(child) for key, child in node.items()}
        return type(node)(map(self._from_aggregate, node)) if isinstance(node, list | tuple) else node


def _read_scalar(at: tuple[dict[Any, Any], Any]) -> None:
    branch, key = at
    if branch[key].shape:
        raise ValueError(f"the number {key!r} has a shape")
    branch[key] = branch[key].read().item()


def _finished(node: Tree) -> Tree:
    if not isinstance(node, dict):
        return node
    if isinstance(node, _Items) and sorted(node) == list(range(len(node))):
        return [_finished(node[index]) for index in range(len(node))]
    return {key: _finished(child) for key, child in node.items()}
