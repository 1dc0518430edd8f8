"""Protobuf: message classes from short declarations, and a walk over fields that reads only what it must."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from ...errors import damaged, need
from ...stores import File
from . import varint
from .crc32c import Bytes

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
#: No implementation reads a larger message.
MAX_MESSAGE = (1 << 31) - 1

_FIELD = re.compile(r"(\d+) (\w+) (\w+)(\*p|\*|\?|)")
_WINDOW = 1 << 14


class Schema:
    """Message classes, built on first use in a pool of their own, where they clash with nobody's.

    A field is its number, name and type. After the type, `*` means repeated (packed in proto3 only), `*p` repeated
    and packed, and `?` that presence counts in proto3. Declare an enum as int32, and a map as its entries.

    >>> protos = Schema("tf", Shape="2 dim Dim*, 3 unknown_rank bool", Dim="1 size int64")
    >>> protos.Shape(dim=[{"size": 3}]).SerializeToString()
    >>> protos.parse("Shape", data, file.place).dim[0].size
    """

    def __init__(self, extra: str, syntax: str = "proto3", /, **messages: str) -> None:
        """`extra` is the one to install if protobuf is missing."""
        self._extra, self._syntax, self._messages = extra, syntax, messages
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or (name not in self._messages and name != "DecodeError"):
            raise AttributeError(name)
        with self._lock:
            if name not in vars(self):
                vars(self).update(self._build())
        return vars(self)[name]

    def parse(self, name: str, data: Bytes, where: object) -> Any:
        """A message of the named class. Malformed bytes are reported as damage to `where`."""
        try:
            return getattr(self, name).FromString(data)
        except (self.DecodeError, UnicodeDecodeError):
            raise damaged(where, f"a {name} message is malformed") from None

    def _build(self) -> dict[str, Any]:
        descriptors, pools, factory, message = (
            need(f"google.protobuf.{module}", self._extra, "This format")
            for module in ("descriptor_pb2", "descriptor_pool", "message_factory", "message")
        )
        file = descriptors.FileDescriptorProto(name="tensorkeep.proto", package="tensorkeep", syntax=self._syntax)
        for name, declaration in self._messages.items():
            declared = file.message_type.add(name=name)
            for text in filter(None, map(str.strip, declaration.split(","))):
                self._declare(declared, text)
        pool = pools.DescriptorPool()
        pool.AddSerializedFile(file.SerializeToString())
        found = {name: pool.FindMessageTypeByName(f"tensorkeep.{name}") for name in self._messages}
        return {"DecodeError": message.DecodeError} | {name: factory.GetMessageClass(found[name]) for name in found}

    def _declare(self, message: Any, text: str) -> None:
        match = _FIELD.fullmatch(text)
        assert match, f"{text!r} does not declare a field"
        number, name, kind, mark = match.groups()
        field = message.field.add(name=name, number=int(number))
        field.label = field.LABEL_REPEATED if "*" in mark else field.LABEL_OPTIONAL
        if kind in self._messages:
            field.type, field.type_name = field.TYPE_MESSAGE, f".tensorkeep.{kind}"
        else:
            field.type = getattr(field, f"TYPE_{kind.upper()}")
        if mark == "*p":
            field.options.packed = True
        elif mark == "?":
            field.oneof_index = len(message.oneof_decl)
            message.oneof_decl.add(name=f"has_{name}")


def integer(number: int, value: int) -> bytes:
    """A whole varint field."""
    return varint.encode(number << 3) + varint.encode(value)


@functools.lru_cache(maxsize=4096)
def header(number: int, size: int) -> bytes:
    """What precedes `size` bytes of a string, a message or a packed list, so that they can be streamed."""
    return varint.encode(number << 3 | BYTES) + varint.encode(size)


def delimited(number: int, payload: bytes) -> bytes:
    return header(number, len(payload)) + payload


class Field(NamedTuple):
    number: int
    wire: int
    #: The unsigned value of a VARINT; otherwise the size of the payload.
    value: int
    #: Where the payload lies in the file.
    start: int
    stop: int


class Walker:
    """Finds fields in a file through a small window, skipping their payloads. It needs no library.

    It is for one thread. What is not a message raises `DamagedCheckpointError`.

    >>> walker = Walker(file)
    >>> for node in walker.fields(0, file.size):
    ...     rest, large = walker.split(node.start, node.stop, {4})
    """

    def __init__(self, file: File, window: int = _WINDOW) -> None:
        self.file, self._size = file, window
        self._start, self._window = 0, b""

    def _cover(self, start: int, stop: int) -> int:
        """Move the window over a short range, or over what the file has of it. Returns where it starts there."""
        if start < self._start or min(stop, self.file.size) > self._start + len(self._window):
            self._start, self._window = start, self.file.read(start, min(self._size, self.file.size - start))
        return start - self._start

    def read(self, start: int, stop: int) -> bytes:
        if not 0 <= stop - start <= self._size or stop > self.file.size:
            return self.file.read(start, stop - start)
        at = self._cover(start, stop)
        return self._window[at : at + stop - start]

    def varint(self, at: int) -> tuple[int, int]:
        """The varint at a position in the file, and the position after it."""
        within = self._cover(at, at + varint.MOST)
        try:
            value, end = varint.decode(self._window, within)
        except (IndexError, ValueError):
            raise self._malformed(at) from None
        return value, self._start + end

    def fields(self, start: int, stop: int) -> Iterator[Field]:
        """The fields of the message in that range, in the order in which they are stored."""
        self.file.require(start, stop - start, "a protobuf message")
        at = start
        while at < stop:
            tag, first = self.varint(at)
            wire = tag & 7
            if wire == BYTES:
                value, first = self.varint(first)
                end = first + value
            elif wire == VARINT:
                value, end = self.varint(first)
            else:
                value = 8 if wire == FIXED64 else 4
                end = first + value
            if end > stop or not 0 < tag >> 3 < 1 << 29 or wire not in (VARINT, FIXED64, BYTES, FIXED32):
                raise self._malformed(at)
            yield Field(tag >> 3, wire, value, first, end)
            at = end

    def split(self, start: int, stop: int, numbers: Collection[int]) -> tuple[bytes, list[Field]]:
        """A message without the fields of these numbers, for `Schema.parse`, and where those fields lie.

        Every field costs a step in Python, so give the library whole any message that is small.
        """
        kept, found = [], []
        run = at = start
        for field in self.fields(start, stop):
            if field.number in numbers:
                if run < at:
                    kept.append(self.read(run, at))
                found.append(field)
                run = field.stop
            at = field.stop
        if run < stop:
            kept.append(self.read(run, stop))
        return b"".join(kept), found

    def _malformed(self, at: int) -> Exception:
        return damaged(self.file.place, f"the protobuf field at byte {at:,} is malformed or cut short")
