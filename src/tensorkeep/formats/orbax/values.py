"""The keyed values that hold a tree's arrays: entries of an OCDBT database, or one file each.

TensorStore decodes the database's nodes, but from memory. It is never given a path or a spec, so every store
works, by ranges, and nothing in a file can lead out of the folder.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import unquote

from ...errors import damaged, need, parsing
from ...stores import File
from ..source import Source

MANIFEST = "manifest.ocdbt"
# Orbax writes nodes of at most 100 MB.
_LARGEST_NODE = 1 << 30


def tensorstore() -> ModuleType:
    return need("tensorstore", "orbax", "Reading an Orbax checkpoint")


class Span(NamedTuple):
    """A value that lies in a file. Smaller ones are `bytes` from a node, and were under its checksum."""

    file: File
    offset: int
    length: int


def length_of(value: Span | bytes) -> int:
    return len(value) if isinstance(value, bytes) else value.length


def fetch(value: Span | bytes) -> bytes:
    return value if isinstance(value, bytes) else value.file.read(value.offset, value.length)


class Files:
    def __init__(self, source: Source) -> None:
        self.source = source

    def below(self, name: str) -> dict[str, Span | bytes]:
        """The values of one array, by the rest of their keys."""
        return dict(self._walk(name, "", 0))

    def _walk(self, name: str, prefix: str, depth: int) -> Iterator[tuple[str, Span]]:
        folder = self.source.member(f"{name}/{prefix}")
        for entry in folder.names():
            if (info := (folder / entry).info()) is None:
                continue
            if not info.is_folder:
                yield prefix + entry, Span(self.source.open_member(f"{name}/{prefix}{entry}"), 0, info.size)
            elif depth < 32 and (entry == "c" or entry.isdecimal()):  # zarr 3 nests chunks, a level an axis
                yield from self._walk(name, f"{prefix}{entry}/", depth + 1)


class Database:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._files: dict[str, File] = {}
        self._visited: set[str] = set()
        values: dict[str, Span | bytes] = {}
        manifest = self._file(MANIFEST)
        version = self._decode(Span(manifest, 0, manifest.size), MANIFEST, None)["versions"][-1]
        if "location" in version["root"]:
            self._collect(version["root"]["location"], b"", values)
        # An array's name may hold slashes, and so may its chunks' keys.
        described = (key.rpartition("/") for key in values)
        self._arrays: dict[str, dict[str, Span | bytes]] = {
            name: {} for name, _, last in described if last in (".zarray", "zarr.json")
        }
        for key, value in values.items():
            name = key.rpartition("/")[0]
            while name and name not in self._arrays:
                name = name.rpartition("/")[0]
            self._arrays.get(name, {})[key[len(name) + 1 :]] = value

    def below(self, name: str) -> dict[str, Span | bytes]:
        return self._arrays.get(name, {})

    def _file(self, relative: str) -> File:
        if relative not in self._files:
            self._files[relative] = self.source.open_member(relative)
        return self._files[relative]

    def _span(self, location: str, what: str) -> Span:
        _, base, path, offset, length = location.split(":")
        span = Span(self._file(unquote(base + path)), int(offset), int(length))
        span.file.require(span.offset, span.length, what)
        return span

    def _decode(self, span: Span, key: str, location: str | None) -> Any:
        if span.length > _LARGEST_NODE:
            raise damaged(span.file.place, f"an index node has {span.length:,} bytes, past {_LARGEST_NODE:,}")
        ts = tensorstore()
        memory = ts.KvStore.open("memory://").result()
        memory[key] = fetch(span)
        with parsing(span.file.place, "the OCDBT index"):
            return ts.ocdbt.dump(memory, location).result()

    def _collect(self, location: str, prefix: bytes, values: dict[str, Span | bytes]) -> None:
        if location in self._visited:
            raise damaged(self.source, "its OCDBT index has a node twice")
        self._visited.add(location)
        span = self._span(location, "an index node")
        base = location.split(":")[1]  # the paths in a node are relative to it
        node = self._decode(span, unquote(base) + "node", f"btreenode:{base}:node:0:{span.length}")
        for entry in node["entries"]:
            if node["height"]:
                self._collect(entry["location"], prefix + entry["subtree_common_prefix"], values)
                continue
            key = (prefix + entry["key"]).decode()
            inline = entry.get("inline_value")
            values[key] = self._span(entry["indirect_value"], repr(key)) if inline is None else inline
