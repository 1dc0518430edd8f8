"""The file object that h5py reads from, which also stops the damage that HDF5 would hang or crash on.

HDF5 checks most of its structures, but trusts the lengths of strings. Keras keeps strings in attributes.
"""

from __future__ import annotations

import io
import re
from typing import Any

from ...errors import damaged
from ...stores import File
from ...transfer import BLOCK

FILE_ATTRIBUTES = ("keras_version", "backend", "model_config", "training_config")
_HEAP = b"GCOL\x01"
# The start of a version 1 attribute message, up to its name: the sizes of its name, type and space.
_ATTRIBUTE = re.compile(rb"\x01.(..)(..)(..)(%b|dtype)\0" % "|".join(FILE_ATTRIBUTES).encode(), re.DOTALL)
_VARIABLE_LENGTH = 9


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _padded(length: int) -> int:
    return length + -length % 8


class Feed(io.RawIOBase):
    """h5py never learns the file's path, so nothing in the file can name a neighbour of it."""

    def __init__(self, file: File) -> None:
        self.file, self.at = file, 0
        #: How many bytes the file uses for a length.
        self.width = 8
        #: Whether what is read is structure, and not yet the values of datasets.
        self.indexing = True

    def tell(self) -> int:
        return self.at

    def seek(self, offset: int, whence: int = 0) -> int:
        self.at = offset + (0, self.at, self.file.size)[whence]
        return self.at

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        count = max(0, min(len(out), self.file.size - self.at))
        for done in range(0, count, BLOCK):  # small enough to stay on this thread, which holds h5py's lock
            data = self.file.read(self.at + done, min(BLOCK, count - done))
            out[done : done + len(data)] = data
            if not done and data.startswith(_HEAP):
                self._check_heap()
            elif self.indexing:
                self._check_attributes(data)
        self.at += count
        return count

    def _check_heap(self) -> None:
        """HDF5 loops for ever, or reads out of bounds, on a heap of strings whose lengths are wrong."""
        data = self.file.read(self.at, _number(self.file.read(self.at + 8, self.width)))
        at = 16
        while at + 16 <= len(data):
            length = _number(data[at + 8 : at + 8 + self.width])
            # Object 0 is the free space, whose length counts its own header.
            step = 16 + _padded(length) if _number(data[at : at + 2]) else length
            if step < 16 or at + step > len(data):
                raise damaged(self.file.place, f"its heap of strings at byte {self.at:,} is malformed")
            at += step

    def _check_attributes(self, data: bytes) -> None:
        """HDF5 fills as much memory as a string's length says before it looks for the string."""
        for found in _ATTRIBUTE.finditer(data):
            name, kind, space = (_padded(_number(size)) for size in found.groups()[:3])
            at = found.start(4) + name
            if _number(data[at : at + 1]) & 15 == _VARIABLE_LENGTH:
                width = _number(data[at + 12 : at + 16])  # of one character; 0 if the read ends before it
                if width > 1 or _number(data[at + kind + space :][:4]) > self.file.size:
                    raise damaged(self.file.place, f"its attribute {found[4].decode()!r} is malformed")
