"""NumPy's `.npy` files, and `.npz` archives of them."""

from __future__ import annotations

from ... import transfer
from ...checkpoint import Checkpoint
from ..containers import zip
from ..source import Source
from . import npy
from .writer import write

__all__ = ["SINGLE_FILE", "read", "recognise", "write"]

SINGLE_FILE = True
_EMPTY_ARCHIVE = b"PK\5\6" + bytes(18)


def recognise(source: Source) -> bool:
    head = source.head
    return head.startswith(npy.MAGIC) or zip.first_name(head).endswith(b".npy") or head == _EMPTY_ARCHIVE


def read(source: Source) -> Checkpoint:
    if not source.head.startswith(b"PK"):
        name = source.place.name.rpartition(".")[0] or source.place.name
        return Checkpoint({name: npy.read(source.file, source.head, name, source)})
    members = {path: member for path, member in zip.read_members(source.file).items() if not path.endswith("/")}
    tree, heads = {}, zip.first_bytes(list(members.values()), npy.USUAL_HEADER)
    for path, member in members.items():
        name = path if path.removesuffix(".npy") in members else path.removesuffix(".npy")
        is_array = path.endswith(".npy") or heads[member].startswith(npy.MAGIC)
        tree[name] = npy.read(member, heads[member], name, source) if is_array else member.content()
    checkpoint = Checkpoint(tree)
    checkpoint.audits.append(lambda: transfer.run(zip.Member.verify, list(members.values())))
    return checkpoint
