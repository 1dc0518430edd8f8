"""Orbax's default chunk, one zstd frame of C-order elements, decoded straight into the caller's memory.

TensorStore decodes a chunk whole and copies it twice, which takes longer and as much memory as three chunks.
"""

from __future__ import annotations

import functools
import importlib.util

from ...dtypes import Array
from ...tensor import raw_bytes
from ...transfer import BLOCK
from .values import Span, fetch, length_of


@functools.cache
def is_available() -> bool:
    return importlib.util.find_spec("zstandard") is not None


class _Input:
    def __init__(self, span: Span) -> None:
        self.span, self.done, self.buffer = span, 0, memoryview(bytearray(BLOCK))

    def read(self, _: int) -> memoryview:
        part = self.buffer[: self.span.length - self.done]
        if part:
            self.span.file.read_into(self.span.offset + self.done, part)
        self.done += len(part)
        return part


class Frame:
    """Read from front to back. A fault is a `ValueError`."""

    def __init__(self, value: Span | bytes, nbytes: int) -> None:
        import zstandard

        stored = _Input(value) if isinstance(value, Span) and length_of(value) > BLOCK else fetch(value)
        self._reader = zstandard.ZstdDecompressor().stream_reader(stored)  # type: ignore[arg-type]
        self._error, self._left = zstandard.ZstdError, nbytes

    def read_into(self, out: Array) -> None:
        rest = raw_bytes(out)
        self._left -= len(rest)
        try:
            while rest and (count := self._reader.readinto(rest)):
                rest = rest[count:]
            if rest or (not self._left and self._reader.read(1)):
                raise ValueError("a chunk does not have the size of its shape")
        except self._error as error:
            raise ValueError(str(error)) from error
