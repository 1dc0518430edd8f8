"""Lossless coding of a run of elements. A float's exponent is coded apart, since only it is predictable."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ...dtypes import Array
from ...errors import need

# The width of the floats, or 0, and then the stored length of each plane. A plane of its full length is raw.
_HEAD = struct.Struct("<B3I")
_SAMPLE = 4096
_SIGN_AND_MANTISSA = np.uint16(0x807F).view(np.int16)
_local = threading.local()


def library() -> Any:
    return need("zstandard", "compress", "A compressed checkpoint")


def _coders() -> tuple[Callable[[Any], bytes], Callable[[Any], bytes], Any]:
    if not hasattr(_local, "coders"):
        zstd = library()
        # Exponents have a skewed distribution but few repeats, so the search for repeats is turned right down.
        entropy = zstd.ZstdCompressionParameters(
            strategy=zstd.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17, write_content_size=False
        )
        _local.coders = (
            zstd.ZstdCompressor(compression_params=entropy).compress,
            zstd.ZstdCompressor(level=1, write_content_size=False).compress,
            zstd.ZstdDecompressor(),
        )
    return _local.coders  # type: ignore[no-any-return]


def _shrunk(plane: Array, compress: Callable[[Any], bytes]) -> bytes | memoryview:
    """A sample from the middle spares the work on noise, such as mantissas."""
    raw = plane.view(np.uint8).data
    sample = raw[len(raw) // 2 :][:_SAMPLE]
    if len(raw) > 4 * _SAMPLE and len(compress(sample)) > 0.97 * _SAMPLE:
        return raw
    coded = compress(raw)
    return coded if len(coded) < len(raw) else raw


def encode(data: memoryview, float_width: int) -> list[bytes | memoryview]:
    """`float_width` is 2, 4 or 8 for floats, and 0 for anything else."""
    entropy, general, _ = _coders()
    if not float_width:
        coded = _shrunk(np.frombuffer(data, np.uint8), general)
        return [_HEAD.pack(0, len(coded), 0, 0), coded]
    top: Array
    low: Array
    if float_width == 2:
        top, low = np.frombuffer(data, np.uint16), np.empty(0, np.uint8)
    elif float_width == 4:
        words = np.frombuffer(data, np.uint32)
        top, low = (words >> 16).astype(np.uint16), words.astype(np.uint16)
    else:
        halves = np.frombuffer(data, np.uint16).reshape(-1, 4)
        top, low = halves[:, 3].copy(), halves[:, :3].reshape(-1)
    exponent = (top >> 7).astype(np.uint8)
    rest = top.astype(np.uint8)
    rest &= 0x7F
    rest |= (top.view(np.int16) < 0).view(np.uint8) * np.uint8(0x80)
    parts = [_shrunk(plane, entropy) for plane in (exponent, rest, low)]
    return [_HEAD.pack(float_width, *map(len, parts)), *parts]


def decode(frame: memoryview, out: memoryview, work: Array) -> None:
    """Fill `out`, which has the length of what was encoded. `work` is three times as many bytes to spare."""
    width, *lengths = _HEAD.unpack_from(frame)
    count = len(out) // width if width else 0
    planes, at = [], _HEAD.size
    for length, full in zip(lengths, (count, count, len(out) - 2 * count) if width else (len(out),)):
        plane = np.frombuffer(frame[at : at + length], np.uint8)
        if length != full:
            coded, plane, work = plane, work[:full], work[full:]
            if _coders()[2].stream_reader(coded).readinto(plane) != full:
                raise ValueError("a block is shorter than recorded")
        planes.append(plane)
        at += length
    if not width:
        np.frombuffer(out, np.uint8)[:] = planes[0]
        return
    exponent, spare = work[: 4 * count].view(np.uint16).reshape(2, count)
    top = np.frombuffer(out, np.uint16) if width == 2 else spare
    np.multiply(planes[0], 128, out=exponent, dtype=np.uint16)
    # Widening as a signed number carries the sign to the top bit.
    np.bitwise_and(planes[1].view(np.int8), _SIGN_AND_MANTISSA, out=top.view(np.int16))
    top |= exponent
    if width == 4:
        words = np.multiply(top, 1 << 16, out=np.frombuffer(out, np.uint32), dtype=np.uint32)
        words |= planes[2].view(np.uint16)
    elif width == 8:
        halves = np.frombuffer(out, np.uint16).reshape(-1, 4)
        halves[:, 3], halves[:, :3] = top, planes[2].view(np.uint16).reshape(-1, 3)
