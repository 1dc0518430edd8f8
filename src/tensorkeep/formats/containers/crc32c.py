"""CRC-32C, and the masked form in which LevelDB and TensorFlow store it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

from ...errors import need

Bytes: TypeAlias = bytes | bytearray | memoryview

_POLYNOMIAL = 0x82F63B78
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


def rewind(data: Bytes, value: int) -> int:
    """The inverse of `update`: what the checksum was before `data`. It goes bit by bit, so keep `data` short."""
    state = value ^ _BITS
    for byte in reversed(data):
        for _ in range(8):
            state = (state ^ _POLYNOMIAL) << 1 | 1 if state >> 31 else state << 1
        state ^= byte
    return state ^ _BITS
