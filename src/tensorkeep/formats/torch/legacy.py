"""torch's files from before version 1.6: a run of pickles and storages, and before 0.1.10 a tar archive."""

from __future__ import annotations

import copy
import struct
import tarfile
from functools import partial
from typing import Any

from ...checkpoint import Checkpoint
from ...dtypes import DType
from ...errors import damaged, parsing
from ...stores import File
from ...tensor import Shape, Tensor
from ...transfer import stored_tensor
from ..containers.nearby import Nearby
from ..containers.pickle import Object
from ..containers.pickle.machine import load_at
from .objects import TorchTrees
from .storage import Storage

_MAGIC = 0x1950A86A20F9469CFC6C
_COUNT = 8


def is_stream(head: bytes) -> bool:
    """The magic number is itself pickled, in whichever protocol was asked for."""
    binary = head.startswith(b"\x80") and _MAGIC.to_bytes(10, "little") in head[:24]
    return binary or head.startswith(b"L%d" % _MAGIC)


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar" and any(head.startswith(b"sys_info\0", at) for at in (0, 1024))


def _view(file: File, base: int, offset: int, dtype: DType, shape: Shape, name: str) -> Tensor:
    return stored_tensor(file, base + offset, dtype, shape, name)


def _count_at(file: File, offset: int) -> int:
    return int.from_bytes(file.read(offset, _COUNT), "little")


def read_stream(file: File) -> Checkpoint:
    uses: dict[str, list[Storage]] = {}
    sizes: dict[str, tuple[int, int]] = {}

    def resolve(reference: Any) -> Any:
        if reference[0] == "module":  # a class, with its source code
            return reference[1]
        storage = Storage(*reference[1:5])
        if sizes.setdefault(storage.key, (storage.nbytes, storage.dtype.itemsize))[0] != storage.nbytes:
            raise ValueError(f"the storage {storage.key!r} has two sizes")
        if len(reference) > 5 and reference[5] is not None:
            storage.narrow(*reference[5][1:])
        uses.setdefault(storage.key, []).append(storage)
        return storage

    nearby = Nearby(file)
    with parsing(file.place, "its pickle"):
        at = 0
        for _ in range(3):  # the magic number, a version and facts about the machine
            at = load_at(nearby, at)[1]
        raw, length = load_at(nearby, at, resolve)
        keys, at = load_at(nearby, length)
        if type(keys) is not list or not {str}.issuperset(map(type, keys)) or sorted(keys) != sorted(uses):
            raise ValueError("it does not list the storages that it uses")
        counts = {}
        for key in keys:
            nbytes, width = sizes[key]
            file.require(at, _COUNT + nbytes, f"the storage {key!r}")
            counts[at] = nbytes // width
            for storage in uses[key]:
                storage.view = partial(_view, file, at + _COUNT)
            at += _COUNT + nbytes

        def check_counts() -> None:
            if any(_count_at(file, offset) != count for offset, count in counts.items()):
                raise damaged(file.place, "its storages do not have the sizes that its pickle gives")

        if at != file.size:  # something follows, so the file's size does not vouch for the offsets
            check_counts()
        checkpoint = Checkpoint(TorchTrees(file.place, length, file.size).node(raw))
    checkpoint.audits.append(check_counts)
    return checkpoint


def _tar_members(file: File) -> dict[str, int]:
    """Where each member's bytes start. There are four, each perhaps after an extended header."""
    starts: dict[str, int] = {}
    at = 0
    while len(starts) < 8 and at < file.size and any(header := file.read(at, 512)):
        info = tarfile.TarInfo.frombuf(header, "utf-8", "replace")
        file.require(at + 512, info.size, f"its member {info.name!r}")
        starts[info.name] = at + 512
        at += 512 + info.size + -info.size % 512
    return starts


def read_tar(file: File) -> Checkpoint:
    nearby = Nearby(file)
    objects: dict[int, Any] = {}
    with parsing(file.place, "the tar archive", tarfile.TarError):
        starts = _tar_members(nearby)
        number, at = load_at(nearby, starts["storages"])
        for _ in range(number):
            (key, device, cls), at = load_at(nearby, at)
            storage = objects[int(key)] = Storage(cls, key, device, _count_at(nearby, at))
            storage.view = partial(_view, file, at + _COUNT)
            at += _COUNT + storage.nbytes
        for key, whole, offset, count in load_at(nearby, at)[0]:
            objects[int(key)] = copy.copy(objects[int(whole)])
            objects[int(key)].narrow(offset, count)

        number, at = load_at(nearby, starts["tensors"])
        for _ in range(number):
            (key, whole, _), at = load_at(nearby, at)
            axes = struct.unpack("<I4x", nearby.read(at, 8))[0]
            data = nearby.read(at + 8, 16 * axes + 8)
            *sides, offset = struct.unpack(f"<{2 * axes + 1}q", data)
            # A tensor without axes was an empty one in those days.
            args = (objects[int(whole)], offset, tuple(sides[:axes]) or (0,), tuple(sides[axes:]) or (1,))
            objects[int(key)] = Object("torch._utils._rebuild_tensor", args)
            at += 8 + len(data)

        raw, end = load_at(nearby, starts["pickle"], lambda key: key[0] if type(key) is tuple else objects[int(key)])
        return Checkpoint(TorchTrees(file.place, end - starts["pickle"], file.size).node(raw))
