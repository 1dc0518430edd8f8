"""The zip archives of torch 1.6 and later: a folder with `data.pkl`, and a member in `data/` for each storage."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

from ... import transfer
from ...checkpoint import Checkpoint
from ...errors import UnknownFormatError, damaged, parsing, some
from ...stores import File
from ...tree import Tree, untagged
from ..containers.pickle import Object, fields
from ..containers.pickle.machine import loads
from ..containers.zip import Member, read_members
from . import record
from .objects import TorchTrees
from .storage import Storage

_SCRIPT_CLASS = re.compile(r"^class (\w+)\(Module\):\n +__parameters__ = \[(.*)\]\n(?: +__buffers__ = \[(.*)\])?", re.M)


def folder_of(members: Mapping[str, Member]) -> str | None:
    pickles = (name for name in members if name.endswith("/data.pkl") and name.count("/") == 1)
    return next((name.removesuffix("data.pkl") for name in pickles), None)


def read(file: File, start: int = 0, size: int | None = None) -> Checkpoint:
    """The archive that is the file, or a range of it."""
    members = read_members(file, start, size)
    folder = folder_of(members)
    if folder is None:
        raise UnknownFormatError(
            f"{file.place} is a zip archive of {some(members)}, with no data.pkl, so torch.save did not write it. "
            "If it has a checkpoint inside, unpack it first."
        )
    main = members[folder + "data.pkl"]
    if not any(member.crc for member in members.values()):  # torch.serialization.set_crc32_options(False)
        for member in members.values():
            member.crc = None
    for name, member in members.items():
        if not name.startswith((folder + "data/", folder + "code/")):  # misnamed, `byteorder` would be ignored
            _ = member.start
    with parsing(file.place, "its pickle"):
        checkpoint = record.read(members, folder)
        if checkpoint is None:  # one without tensors is false too
            checkpoint = Checkpoint(_read_tree(members, folder, main))
    checkpoint.audits.append(lambda: transfer.run(Member.verify, list(members.values())))
    return checkpoint


def _read_tree(members: Mapping[str, Member], folder: str, main: Member) -> Tree:
    def load(member: Member, storages: str) -> Any:
        def storage(reference: Any) -> Storage:
            result = Storage(*reference[1:5])
            data = members.get(storages + result.key)
            if data is None or data.size < result.nbytes:
                raise damaged(main.place, f"its storage {result.key!r} is missing or too short")
            result.key, result.view = data.name[len(folder) :], data.tensor
            return result

        return loads(member.content(), storage)

    order = members.get(folder + "byteorder")
    big_endian = order is not None and order.content() == b"big"
    sizes = main.size, sum(member.size for member in members.values())
    constants = members.get(folder + "constants.pkl")
    if constants is None:
        tree = TorchTrees(main.place, *sizes, big_endian).node(load(main, folder + "data/"))
    else:
        trees = _ScriptTrees(main.place, *sizes, big_endian)
        trees.code = {name[len(folder) :]: member for name, member in members.items()}
        tree = trees.node(load(main, folder + "data/"))
        if not untagged(tree):  # freezing turns a module's weights into constants of its code
            values = trees.node(load(constants, folder + "constants/"))
            tree = {f"CONSTANTS.c{number}": value for number, value in enumerate(values)}
    return tree


class _ScriptTrees(TorchTrees):
    """TorchScript pickles a module's attributes all alike. Only its source says which are weights."""

    code: Mapping[str, Member]

    @functools.cached_property
    def _classes(self) -> dict[str, list[str]]:
        found = {}
        for path, member in self.code.items():
            if path.startswith("code/") and path.endswith(".py"):
                module = path.removeprefix("code/").removesuffix(".py").replace("/", ".")
                for name, *lists in _SCRIPT_CLASS.findall(member.content().decode()):
                    found[f"{module}.{name}"] = re.findall(r'"([^"]*)"', "".join(lists))
        return found

    def unknown(self, raw: Object) -> Tree:
        if raw.name not in self._classes or type(raw.state) is not Object:
            return super().unknown(raw)
        state = fields(raw.state)
        own = {name: state[name] for name in self._classes[raw.name] if name in state}
        objects = {k: v for k, v in state.items() if type(v) is Object and v.name.startswith("__torch__.")}
        return self.module(own | objects)
