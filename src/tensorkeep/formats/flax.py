"""Flax's MessagePack files, as `flax.serialization.to_bytes` writes them.

An array is an extension value that holds another MessagePack value: its shape, dtype and bytes. The msgpack
library would copy them all into memory, so the file is walked here and each array stays where it lies.
"""

from __future__ import annotations

import math
import re
import struct
from typing import Any

import msgspec

from .. import dtypes
from ..checkpoint import Checkpoint
from ..dtypes import DType
from ..errors import CheckpointError, UnsupportedError, damaged, parsing
from ..stores import File
from ..tensor import Shape, Tensor
from ..transfer import StoredTensor
from ..transfer.runs import Runs
from ..transfer.stored import check_shape
from ..tree import MAX_DEPTH, Tree
from .containers.cursor import Cursor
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

# All that comes before an array's bytes: the extension's length and type, then a shape, a dtype and a length.
_ARRAY_HEAD = re.compile(
    rb"(?:[\xd4-\xd8]|\xc7.|\xc8..|\xc9....)([\x01\x03])\x93"
    rb"((?:[\x90-\x9f]|\xdc..)(?:[\x00-\x7f\xe0-\xff]|[\xcc\xd0].|[\xcd\xd1]..|[\xce\xd2]....|[\xcf\xd3].{8})*+"
    rb"(?:[\xa0-\xbf]|\xd9.)[ -~]*+)(?:\xc4(.)|\xc5(..)|\xc6(....))",
    re.DOTALL,
)
_LONGEST_HEAD = 1024
_SHAPE_AND_DTYPE = msgspec.msgpack.Decoder(tuple[Shape, str])
_MAP_WITH_NAMES = rb"([\x81-\x8f]|\xde..|\xdf....)[\xa0-\xbf\xd9]"


def is_map(head: bytes) -> bool:
    return re.match(_MAP_WITH_NAMES, head, re.DOTALL) is not None


def recognise(source: Source) -> bool:
    head = source.head
    if not (head and (0x81 <= head[0] <= 0x8F or head[0] in b"\xc7\xc8\xc9\xd7\xd8\xde\xdf")):
        return False
    if _ARRAY_HEAD.search(head):
        return True
    try:  # it may hold no arrays, or only after a long configuration
        return is_map(head) and read_tree(source.file) is not None
    except CheckpointError:
        return False


def read(source: Source) -> Checkpoint:
    return Checkpoint(read_tree(source.file))


def read_tree(file: File) -> Tree:
    walk = _Walk(file, "a value")
    with parsing(file.place, "the MessagePack data", msgspec.DecodeError):
        tree = walk.value("", 0)
    if walk.position != file.size:
        raise damaged(file.place, f"it has {file.size - walk.position:,} bytes after its MessagePack value")
    return tree


class _Walk(Cursor):
    def __init__(self, file: File, what: str) -> None:
        super().__init__(file, what)
        # By an array's head: its dtype, shape and bytes, and whether it is a scalar. Most arrays repeat one.
        self.kinds: dict[bytes, tuple[DType, Shape, int, bool]] = {}

    def header(self, code: int) -> tuple[str, int]:
        """The kind and length of a value that is not a number or constant."""
        if 0x80 <= code < 0xC0:
            return ("text", code & 31) if code >= 0xA0 else ("list" if code >= 0x90 else "map", code & 15)
        if 0xD4 <= code <= 0xD8:
            return "extension", 1 << (code - 0xD4)
        kind, layout = _SIZED[code]
        return kind, self.number(layout)

    def value(self, name: str, depth: int) -> Tree:
        if self.at + _LONGEST_HEAD > len(self.window):
            self.load(max(1, min(_LONGEST_HEAD, self.file.size - self.position)))
        window, at = self.window, self.at
        code = window[at]
        if 0xA0 <= code < 0xC0 and (end := at + code - 0x9F) <= len(window):
            self.at = end
            return window[at + 1 : end].decode()
        if head := _ARRAY_HEAD.match(window, at):
            dtype, shape, nbytes, is_scalar = self.kinds.get(head[0]) or self.describe(head, name)
            offset = self.start + head.end()
            if offset + nbytes > self.file.size:
                raise self.file.cut(offset + nbytes, f"tensor {name!r}")
            self.at = head.end() + nbytes
            tensor = StoredTensor(dtype, shape, nbytes, self.file, offset, name)
            return tensor.read().reshape(())[()] if is_scalar else tensor
        self.at += 1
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
        if len(items) != length or not {StoredTensor, Runs}.isdisjoint(map(type, items)):
            raise ValueError(f"the keys of {name!r} repeat or are arrays")
        return _joined(items, self.file, name) if _CHUNKED in items else items

    def extension(self, length: int, name: str, depth: int) -> Tree:
        code = self.number(_BYTE)
        end = self.start + self.at + length
        if end > self.file.size:
            raise self.file.cut(end, f"tensor {name!r}")
        if code in (_ARRAY, _SCALAR):
            raise ValueError(f"tensor {name!r} is not a shape, a dtype and bytes")
        if code not in (_COMPLEX, _TUPLE):  # tuples are Orbax's addition
            raise UnsupportedError(
                f"{self.file.place}: {name!r} has the MessagePack extension type {code}, which Flax does not write. "
                "Check that it is a Flax file and that it was copied whole."
            )
        parts = self.value(name, depth)
        if self.position != end:
            raise ValueError(f"{name!r} has the wrong length")
        return complex(*parts) if code == _COMPLEX else tuple(parts)

    def describe(self, head: re.Match[bytes], name: str) -> tuple[DType, Shape, int, bool]:
        lengths, spelling = _SHAPE_AND_DTYPE.decode(b"\x92" + head[2])
        dtype = dtypes.parse(spelling)
        shape = check_shape(self.file.place, name, dtype, lengths)
        nbytes = math.prod(shape) * dtype.itemsize
        self.at += 1
        length = self.header(head[0][0])[1]
        fits = int.from_bytes(head[3] or head[4] or head[5]) == nbytes == length - (head.end() - head.end(1))
        if not fits or dtypes.is_string(dtype) or dtype.byteorder == ">":
            raise ValueError(f"tensor {name!r} does not have the {nbytes:,} bytes of its dtype and shape")
        return self.kinds.setdefault(head[0], (dtype, shape, nbytes, head[1][0] == _SCALAR))


def _joined(items: dict[Any, Any], file: File, name: str) -> Tensor:
    """MessagePack values end at 2 GiB, so Flax cuts a larger array into flat chunks."""
    lengths, runs = ([items[key][str(at)] for at in range(len(items[key]))] for key in ("shape", "chunks"))
    if not all(isinstance(run, Tensor) and run.dtype == runs[0].dtype for run in runs):
        raise ValueError(f"the chunks of {name!r} are not arrays of one dtype")
    tensor = Runs(runs[0].dtype, check_shape(file.place, name, runs[0].dtype, lengths), runs)
    if tensor.starts[-1] != tensor.size:
        raise ValueError(f"the chunks of {name!r} do not add up to its shape")
    return tensor
