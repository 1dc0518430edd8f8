"""Protobuf: message classes from short declarations, and a walk over fields that reads only what it must."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

import msgspec

from ...errors import damaged, need
from ...stores import File
from . import varint
from .crc32c import Bytes
from .cursor import Cursor

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
#: No implementation reads a larger message.
MAX_MESSAGE = (1 << 31) - 1
#: Up to this size the library parses a message sooner than Python can walk over its fields.
SMALL = 1 << 14

_WIDTHS = {FIXED64: 8, FIXED32: 4}
_FIELD = re.compile(r"(\d+) (\w+) (\w+)(\*p|\*|\?|)")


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


def text(name: bytes) -> str:
    """Names are declared as bytes, since their writers do not insist on UTF-8."""
    return name.decode("utf-8", "backslashreplace")


def integer(number: int, value: int) -> bytes:
    """A whole varint field."""
    return varint.encode(number << 3) + varint.encode(value)


@functools.lru_cache(maxsize=4096)
def header(number: int, size: int) -> bytes:
    """What precedes `size` bytes of a string, a message or a packed list, so that they can be streamed."""
    return varint.encode(number << 3 | BYTES) + varint.encode(size)


def delimited(number: int, payload: bytes) -> bytes:
    return header(number, len(payload)) + payload


class Field(msgspec.Struct, gc=False):
    number: int
    wire: int
    #: The unsigned value of a VARINT; otherwise the size of the payload.
    value: int
    #: Where the payload lies in the file.
    start: int
    stop: int


class Walker(Cursor):
    """Finds fields in a file through a window, skipping their payloads. It needs no library.

    It is for one thread. What is not a message raises `DamagedCheckpointError`.

    >>> walker = Walker(file)
    >>> for node in walker.fields(0, file.size):
    ...     rest, large = walker.split(node.start, node.stop, {4})
    """

    def __init__(self, file: File) -> None:
        super().__init__(file, "a field")

    def read(self, start: int, stop: int) -> bytes:
        base = self.start
        if not base <= start <= stop <= base + len(self.window):
            if not 0 <= stop - start <= SMALL:
                return self.file.read(start, stop - start)
            self.move(base := start, stop - start)
        return self.window[start - base : stop - base]

    def varint(self, at: int) -> tuple[int, int]:
        """The varint at a position in the file, and the position after it."""
        self._cover(at, varint.MOST)
        try:
            value, end = varint.decode(self.window, at - self.start)
        except (IndexError, ValueError):
            raise self._malformed(at) from None
        return value, self.start + end

    def _cover(self, at: int, count: int) -> None:
        """Have the window over a short range, or over what the file has of it."""
        end = self.start + len(self.window)
        if at < self.start or (at + count > end and end < self.file.size):
            self.move(at, 1)

    def fields(self, start: int, stop: int) -> Iterator[Field]:
        """The fields of the message in that range, in the order in which they are stored."""
        self.file.require(start, stop - start, "a protobuf message")
        at, window, base, last = start, b"", 0, -1
        while at < stop:
            if at > last:  # the caller may move the walker's window meanwhile, so this one is kept
                self._cover(at, 2 * varint.MOST)
                window, base, last = self.window, self.start, self.start + len(self.window) - 2 * varint.MOST
            try:
                # The usual tags and sizes are decoded here, since a call costs as much as all the rest.
                tag, first = window[at - base], at - base + 1
                if tag > 127:
                    tag, first = varint.decode(window, first - 1)
                if (wire := tag & 7) != BYTES:
                    value, end = (
                        varint.decode(window, first) if wire == VARINT else (_WIDTHS[wire], first + _WIDTHS[wire])
                    )
                else:
                    if (value := window[first]) < 128:
                        first += 1
                    elif window[first + 1] < 128:
                        value, first = value - 128 | window[first + 1] << 7, first + 2
                    else:
                        value, first = varint.decode(window, first)
                    end = first + value
            except (LookupError, ValueError):
                raise self._malformed(at) from None
            if (end := base + end) > stop or not 8 <= tag < 1 << 32:
                raise self._malformed(at)
            yield Field(tag >> 3, wire, value, base + first, end)
            at = end

    def split(
        self, start: int, stop: int, numbers: Collection[int], most: int | None = None
    ) -> tuple[bytes, list[Field]]:
        """A message without the fields of these numbers, for `Schema.parse`, and where those fields lie.

        Every field costs a step in Python, so give the library whole any message that is small. With `most`, what
        follows that many fields is kept as it is.
        """
        kept, found = [], []
        run = at = start
        for field in islice(self.fields(start, stop), most):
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
