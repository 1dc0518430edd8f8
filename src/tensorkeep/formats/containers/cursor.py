"""Parsing a file from front to back through a window, so that what is skipped is never read."""

from __future__ import annotations

import struct
from typing import Any

from ...stores import File

_FIRST_WINDOW = 1 << 14
_LARGEST_WINDOW = 1 << 18


class Cursor:
    """The position is `at` within `window`. Moving `at` on skips bytes, also past the window's end."""

    def __init__(self, file: File, what: str) -> None:
        self.file, self.what = file, what
        self.window, self.start, self.at = b"", 0, 0
        self._ahead = _FIRST_WINDOW

    @property
    def position(self) -> int:
        return self.start + self.at

    def require(self, count: int) -> None:
        """Raise unless the file has that many bytes left."""
        self.file.require(self.position, count, self.what)

    def load(self, count: int) -> None:
        """Bring the next `count` bytes into the window."""
        if self.at + count > len(self.window):
            self.move(self.position, count)

    def move(self, position: int, count: int) -> None:
        """Go to a position in the file, with a new window of at least `count` bytes."""
        self.file.require(position, count, self.what)
        # Reading on and on earns a larger window; a long skip shows that it would be wasted.
        dense = self.start < position < self.start + len(self.window) + _FIRST_WINDOW
        self._ahead = min(2 * self._ahead, _LARGEST_WINDOW) if dense else _FIRST_WINDOW
        self.start, self.at = position, 0
        self.window = self.file.read(position, min(max(count, self._ahead), self.file.size - position))

    def take(self, count: int) -> bytes:
        if self.at + count > len(self.window):
            self.load(count)
        self.at += count
        return self.window[self.at - count : self.at]

    def number(self, layout: struct.Struct) -> Any:
        if self.at + layout.size > len(self.window):
            self.load(layout.size)
        self.at += layout.size
        return layout.unpack_from(self.window, self.at - layout.size)[0]
