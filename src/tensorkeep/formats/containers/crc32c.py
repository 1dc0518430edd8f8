"""CRC-32C, and the masked form in which LevelDB and TensorFlow store it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

from ...errors import need

Bytes: TypeAlias = bytes | bytearray | memoryview

_DELTA = 0xA282EAD8
_BITS = 0xFFFFFFFF


@functools.cache
def _function() -> Callable[[Bytes, int], int]:
    # Unlike google-crc32c, fastcrc lets go of the GIL for writable buffers too.
    return need("fastcrc", "tf", "Checking a CRC-32C").crc32.iscsi  # type: ignore[no-any-return]


def update(data: Bytes, value: int = 0) -> int:
    """The checksum of `data`, continuing from `value` as `zlib.crc32` does."""
    return _function()(data, value)


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + _DELTA) & _BITS


def unmask(stored: int) -> int:
    rotated = (stored - _DELTA) & _BITS
    return (rotated >> 17 | rotated << 15) & _BITS
