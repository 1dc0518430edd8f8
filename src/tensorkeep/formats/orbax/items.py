"""The items of a step."""

from __future__ import annotations

from typing import Any

from ... import dtypes
from ...checkpoint import Checkpoint
from ...errors import damaged
from ...transfer import stored_tensor
from ...tree import Tree
from ..source import Source
from . import layout
from .layout import inside
from .pytree import Reader

_BOOKKEEPING = (layout.STEP, layout.COMMITTED, "orbax.checkpoint", "descriptor", "_DESCRIPTOR")
_DEEPEST = 4


def read_step(step: Source) -> Checkpoint:
    if not layout.is_finished(step):
        raise damaged(step, "Orbax did not finish saving it")
    record: dict[str, Any] = inside(step, layout.STEP).json(dict) if layout.STEP in step.names else {}
    metadata = dict(record.get("custom_metadata") or {})
    if record.get("metrics"):
        metadata["metrics"] = record["metrics"]
    handlers = record.get("item_handlers")
    if isinstance(handlers, dict):
        if missing := [name for name in handlers if name not in step.names]:
            raise damaged(step, f"its item {missing[0]!r} is missing")
        tree = {name: _item(inside(step, name), str(handler), metadata, 0) for name, handler in handlers.items()}
    else:
        tree = _item(step, str(handlers), metadata, 0)
    if not layout.is_tree(step) and isinstance(tree, dict) and tree.keys() - {"metrics"} == {layout.DEFAULT}:
        if "metrics" in tree:
            metadata["metrics"] = tree["metrics"]
        tree = tree[layout.DEFAULT]
    return Checkpoint(tree, metadata)


def _item(folder: Source, handler: str, metadata: dict[str, Any], depth: int) -> Tree:
    """A tree, or else the folder's files, so that what a handler of any kind wrote can be seen."""
    if layout.is_tree(folder) or handler.endswith((".StandardCheckpointHandler", ".PyTreeCheckpointHandler")):
        reader = Reader(folder)
        if reader.structure and isinstance(reader.structure.custom_metadata, dict):
            metadata.update(reader.structure.custom_metadata)
        return reader.tree()
    if depth > _DEEPEST:
        raise damaged(folder, f"its folders are nested more than {_DEEPEST} deep")
    entries = [inside(folder, name) for name in folder.names if name not in _BOOKKEEPING and name[0] != "."]
    if not entries and (handler.endswith(".JsonCheckpointHandler") or layout.STEP in folder.names):
        raise damaged(folder, "its files are missing")
    if len(entries) == 1 and entries[0].is_file and _is_json(entries[0], handler):
        return entries[0].json()
    items = {}
    for entry in entries:
        name = entry.place.name
        if entry.is_folder:
            items[name] = _item(entry, "", metadata, depth + 1)
        elif _is_json(entry, ""):
            items[name] = entry.json()
        else:
            items[name] = stored_tensor(entry.file, 0, dtypes.BYTE, [entry.file.size], name)
    return items


def _is_json(file: Source, handler: str) -> bool:
    name = file.place.name
    return handler.endswith(".JsonCheckpointHandler") or name in ("metadata", "metrics") or name.endswith(".json")
