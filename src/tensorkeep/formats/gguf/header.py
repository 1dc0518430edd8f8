"""The header of one GGUF file, as specified in ggml's docs/gguf.md.

The gguf package's reader maps a local file and makes an array of every token, which takes seconds.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import numpy as np

from ...errors import UnsupportedError, damaged, parsing
from ...stores import File
from ..containers.cursor import Cursor

MAGIC = b"GGUF"
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd"))
#: Limits on one text, on the values of one array and on the nesting of arrays.
_LONGEST_TEXT, _LONGEST_ARRAY, _DEEPEST = 1 << 28, 1 << 24, 8
_MOST_AXES = 8


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: int
    #: From the start of the data.
    offset: int


class Header(Cursor):
    def __init__(self, file: File) -> None:
        super().__init__(file, "the header")
        if self.take(4) != MAGIC:
            raise damaged(file.place, "it does not start as a GGUF file does")
        raw = self.take(4)
        # Nothing marks a big-endian file but that its version reads as a huge number.
        self.order = "<" if raw[0] else ">"
        (version,) = struct.unpack(self.order + "I", raw)
        if version not in (1, 2, 3):
            raise UnsupportedError(
                f"{file.place} claims GGUF version {version}, and versions 1 to 3 are known here. "
                "Check that it was copied whole, or upgrade tensorkeep."
            )
        self._numbers = {type: struct.Struct(self.order + code) for type, code in _NUMBERS.items()}
        self._word, self._offset = self._numbers[4], self._numbers[10]
        self._length = self._word if version == 1 else self._offset
        with parsing(file.place, "the GGUF header"):
            tensors, pairs = self._count(), self._count()
            self.metadata = {self._name(): self._value(self.number(self._word), 0) for _ in range(pairs)}
            self.entries = [self._entry() for _ in range(tensors)]
            self.alignment = self.metadata.get("general.alignment", 32)
            if type(self.alignment) is not int or self.alignment < 1 or len(self.metadata) != pairs:
                raise ValueError("its alignment is not a positive number, or a key repeats")
        #: Where the data starts.
        self.data = self.position + -self.position % self.alignment
        self.window = b""

    def _count(self, most: int = _LONGEST_ARRAY) -> int:
        count: int = self.number(self._length)
        self.require(count)
        if count > most:
            raise ValueError(f"it has a count of {count:,}, past the limit of {most:,}")
        return count

    def _name(self) -> str:
        return self.take(self._count(1 << 16)).decode()

    def _text(self) -> str | bytes:
        length = self.number(self._length)
        if length > _LONGEST_TEXT:
            raise ValueError(f"it has a text of {length:,} bytes, past the limit of {_LONGEST_TEXT:,}")
        data = self.take(length)
        try:
            return data.decode()
        except UnicodeDecodeError:  # some vocabularies hold parts of characters
            return data

    def _value(self, type: int, depth: int) -> Any:
        if type == _STRING:
            return self._text()
        if type != _ARRAY:
            return self.number(self._numbers[type])
        if depth > _DEEPEST:
            raise ValueError(f"its arrays are nested more than {_DEEPEST} deep")
        inner, count = self.number(self._word), self._count()
        if inner == _STRING:
            return [self._text() for _ in range(count)]
        if inner == _ARRAY:
            return [self._value(inner, depth + 1) for _ in range(count)]
        layout = self._numbers[inner]
        return np.frombuffer(self.take(count * layout.size), layout.format).tolist()

    def _entry(self) -> Entry:
        name, rank = self._name(), self.number(self._word)
        if rank > _MOST_AXES:
            raise ValueError(f"tensor {name!r} has {rank:,} axes")
        # GGUF lists the fastest-varying dimension first; we list it last.
        shape = tuple([self.number(self._length) for _ in range(rank)][::-1])
        return Entry(name, shape, self.number(self._word), self.number(self._offset))
