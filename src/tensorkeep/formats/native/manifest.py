"""checkpoint.json, as docs/native-format.md specifies it."""

from __future__ import annotations

from typing import Any

import msgspec
from xxhash import xxh3_128_hexdigest

from ...errors import UnsupportedError, damaged, parsing
from ...stores import Place
from ...tensor import Origin
from ..source import MAX_SIDE_FILE, Source

NAME = "checkpoint.json"
VERSION = 1
MAGIC = b'{"tensorkeep":"'
_BODY = len(MAGIC) + 32


class Compression(msgspec.Struct):
    #: The size of the data file before it was compressed, to which `start` and all offsets refer.
    size: int
    #: Where the table of frames starts, and its checksum.
    table: int
    checksum: str


class DataFile(msgspec.Struct, omit_defaults=True):
    name: str
    size: int
    #: Where the tensors start.
    start: int
    #: The checksum of the header, which holds those of the blocks.
    seal: str
    compression: Compression | None = None


class Piece(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """Where a block of a tensor is. Without `corner` and `shape` it is the whole tensor."""

    file: int
    offset: int
    nbytes: int
    block: int
    corner: tuple[int, ...] | None = None
    shape: tuple[int, ...] | None = None


class Entry(msgspec.Struct, array_like=True, gc=False):
    name: str
    dtype: str
    shape: tuple[int, ...]
    origin: int
    pieces: list[Piece]


class Manifest(msgspec.Struct, kw_only=True):
    tensorkeep: str = "0" * 32
    version: int = VERSION
    metadata: Any
    extras: Any
    files: list[DataFile]
    origins: list[Origin]
    tree: Any
    tensors: list[Entry]


class Summary(msgspec.Struct):
    """The small fields, which decode quickly however many tensors there are."""

    version: int
    extras: Any
    files: list[DataFile]


class _Version(msgspec.Struct):
    version: int


def encode(manifest: Manifest, where: object) -> bytes:
    body = msgspec.json.encode(manifest)[_BODY:]
    if len(body) + _BODY > MAX_SIDE_FILE:
        raise UnsupportedError(
            f"{where}: the manifest takes {len(body):,} bytes, past the limit of {MAX_SIDE_FILE:,}. "
            "Store large plain values as arrays, or save a state of very many shards as several checkpoints."
        )
    return MAGIC + xxh3_128_hexdigest(body).encode() + body


def _is_whole(data: bytes) -> bool:
    return data.startswith(MAGIC + xxh3_128_hexdigest(memoryview(data)[_BODY:]).encode())


def verified(source: Source) -> bytes:
    """The manifest's bytes, once they have passed their checksum."""
    data = source.side_file()
    with parsing(source, "the manifest", msgspec.DecodeError):
        if not _is_whole(data):
            # An editor may have laid it out anew. Spelt our way again, it must still pass.
            respaced = len(msgspec.json.format(data, indent=-1)) != len(data)
            if not (respaced and _is_whole(data := msgspec.json.encode(msgspec.json.decode(data)))):
                raise damaged(source, "it fails its checksum")
        if not data.startswith(b'","version":%d,' % VERSION, _BODY):
            version = msgspec.json.decode(data, type=_Version).version
            raise UnsupportedError(
                f"{source} is in version {version} of the native format, and this tensorkeep reads version "
                f"{VERSION}. Upgrade tensorkeep."
            )
    return data


def summary(place: Place) -> Summary:
    with Source(place) as source, parsing(place, "the manifest", msgspec.DecodeError):
        return msgspec.json.decode(verified(source), type=Summary)
