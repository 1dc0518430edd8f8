"""Flax's MessagePack files, as `flax.serialization.to_bytes` writes them.

An array is an extension value that holds another MessagePack value: its shape, dtype and bytes. The msgpack
library would copy them all into memory, so the file is walked here and each array stays where it lies.
"""

from __future__ import annotations

import math
import re
import struct
from typing import Any

from .. import dtypes
from ..checkpoint import Checkpoint
from ..dtypes import DType
from ..errors import CheckpointError, UnsupportedError, damaged, parsing
from ..stores import File
from ..tensor import Shape, Tensor
from ..transfer import StoredTensor
from ..transfer.stored import check_shape
from ..tree import MAX_DEPTH, Tree
from .containers.cursor import Cursor
from .containers.runs import Runs
from .source import Source

_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4
_CHUNKED = "__msgpack_chunked_array__"

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = {0xCA + at: struct.Struct(">" + code) for at, code in enumerate("fdBHIQbhiq")}
# The types that a length follows, with the layout of the length.
_SIZED = {
    first + at: (kind, struct.Struct(">" + code))
    for kind, first, codes in [
        ("bytes", 0xC4, "BHI"),
        ("extension", 0xC7, "BHI"),
        ("text", 0xD9, "BHI"),
        ("list", 0xDC, "HI"),
        ("map", 0xDE, "HI"),
    ]
    for at, code in enumerate(codes)
}
_BYTE = struct.Struct("B")

_MAP_WITH_NAMES = rb"([\x81-\x8f]|\xde..|\xdf....)[\xa0-\xbf\xd9]"
_AN_ARRAY = rb"\x01\x93[\x90-\x9f].{0,80}?[\xa4-\xb4](b?float|u?int|bool|complex)\w*[\xc4-\xc6]"


def is_map(head: bytes) -> bool:
    return re.match(_MAP_WITH_NAMES, head, re.DOTALL) is not None


def recognise(source: Source) -> bool:
    head = source.head
    if not (head and (0x81 <= head[0] <= 0x8F or head[0] in b"\xc7\xc8\xc9\xd7\xd8\xde\xdf")):
        return False
    if re.search(_AN_ARRAY, head, re.DOTALL):
        return True
    try:  # it may hold no arrays, or only after a long configuration
        return is_map(head) and read_tree(source.file) is not None
    except CheckpointError:
        return False


def read(source: Source) -> Checkpoint:
    return Checkpoint(read_tree(source.file))


def read_tree(file: File) -> Tree:
    walk = _Walk(file, "a value")
    with parsing(file.place, "the MessagePack data"):
        tree = walk.value("", 0)
    if walk.position != file.size:
        raise damaged(file.place, f"it has {file.size - walk.position:,} bytes after its MessagePack value")
    return tree


class _Walk(Cursor):
    def __init__(self, file: File, what: str) -> None:
        super().__init__(file, what)
        # By an array's whole length: its description's bytes and what they say. Most arrays repeat one.
        self.seen: dict[int, tuple[bytes, DType, Shape]] = {}

    def header(self, code: int) -> tuple[str, int]:
        """The kind and length of a value that is not a number or constant."""
        if 0x80 <= code < 0xC0:
            return ("text", code & 31) if code >= 0xA0 else ("list" if code >= 0x90 else "map", code & 15)
        if 0xD4 <= code <= 0xD8:
            return "extension", 1 << (code - 0xD4)
        kind, layout = _SIZED[code]
        return kind, self.number(layout)

    def value(self, name: str, depth: int) -> Tree:
        if self.at >= len(self.window):
            self.load(1)
        code = self.window[self.at]
        self.at += 1
        if 0xA0 <= code < 0xC0:
            return self.take(code & 31).decode()
        if code < 0x80 or code >= 0xE0:
            return code if code < 0x80 else code - 256
        if code in _NUMBERS:
            return self.number(_NUMBERS[code])
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        kind, length = self.header(code)
        if kind == "extension":
            return self.extension(length, name, depth + 1)
        if kind in ("text", "bytes"):
            return self.take(length).decode() if kind == "text" else self.take(length)
        self.require(length)
        prefix = name + "/" if name else ""
        if kind == "list":
            return [self.value(f"{prefix}{index}", depth + 1) for index in range(length)]
        items = {}
        for _ in range(length):
            key = self.value(name, depth + 1)
            items[key] = self.value(f"{prefix}{key}", depth + 1)
        if len(items) != length or any(isinstance(key, Tensor) for key in items):
            raise ValueError(f"the keys of {name!r} repeat or are arrays")
        return _joined(items, self.file, name) if _CHUNKED in items else items

    def extension(self, length: int, name: str, depth: int) -> Tree:
        code = self.number(_BYTE)
        end = self.start + self.at + length
        if end > self.file.size:
            raise self.file.cut(end, f"tensor {name!r}")
        if code in (_ARRAY, _SCALAR):
            tensor = self.array(length, name, depth)
            return tensor if code == _ARRAY else tensor.read().reshape(())[()]
        if code not in (_COMPLEX, _TUPLE):  # tuples are Orbax's addition
            raise UnsupportedError(
                f"{self.file.place}: {name!r} has the MessagePack extension type {code}, which Flax does not write. "
                "Check that it is a Flax file and that it was copied whole."
            )
        parts = self.value(name, depth)
        if self.position != end:
            raise ValueError(f"{name!r} has the wrong length")
        return complex(*parts) if code == _COMPLEX else tuple(parts)

    def array(self, length: int, name: str, depth: int) -> Tensor:
        known = self.seen.get(length)
        if known is None or not self.window.startswith(known[0], self.at):
            known = self.seen[length] = self.description(length, name, depth)
        text, dtype, shape = known
        offset = self.start + self.at + len(text)
        self.at += length
        return StoredTensor(dtype, shape, length - len(text), self.file, offset, name)

    def description(self, length: int, name: str, depth: int) -> tuple[bytes, DType, Shape]:
        """Parse what comes before an array's bytes, without moving on."""
        self.load(min(length, 1024))
        start, at = self.start, self.at
        if self.header(self.number(_BYTE)) != ("list", 3):
            raise ValueError(f"tensor {name!r} is not a shape, a dtype and bytes")
        lengths, spelling = self.value(name, depth), self.value(name, depth)
        if not isinstance(spelling, str):
            raise ValueError(f"tensor {name!r} has no dtype")
        dtype = dtypes.parse(spelling)
        shape = check_shape(self.file.place, name, dtype, lengths)
        nbytes = math.prod(shape) * dtype.itemsize
        fits = self.header(self.number(_BYTE)) == ("bytes", nbytes) and self.at - at + nbytes == length
        if not fits or start != self.start or dtypes.is_string(dtype) or dtype.byteorder == ">":
            raise ValueError(f"tensor {name!r} does not have the {nbytes:,} bytes of its dtype and shape")
        text, self.at = self.window[at : self.at], at
        return text, dtype, shape


def _joined(items: dict[Any, Any], file: File, name: str) -> Tensor:
    """MessagePack values end at 2 GiB, so Flax cuts a larger array into flat chunks."""
    lengths, runs = ([items[key][str(at)] for at in range(len(items[key]))] for key in ("shape", "chunks"))
    if not all(isinstance(run, Tensor) and run.dtype == runs[0].dtype for run in runs):
        raise ValueError(f"the chunks of {name!r} are not arrays of one dtype")
    tensor = Runs(runs[0].dtype, check_shape(file.place, name, runs[0].dtype, lengths), runs)
    if tensor.starts[-1] != tensor.size:
        raise ValueError(f"the chunks of {name!r} do not add up to its shape")
    return tensor
