"""Protobuf's varints, singly and by the array. Malformed input raises ValueError or IndexError: see `parsing`."""

from __future__ import annotations

import functools

import numpy as np

from ...dtypes import BYTE, Array, DType
from .crc32c import Bytes

#: The most bytes that one takes, which is also what every negative number takes.
MOST = 10
_UINT64 = np.dtype(np.uint64)
_BITS = (1 << 64) - 1
_ONE_BYTE = [bytes([value]) for value in range(128)]
# Arrays are worked on in runs that stay in the CPU's cache.
_RUN = 1 << 16
# Up to this many cost less one by one than NumPy's calls do.
_FEW = 64


def encode(value: int) -> bytes:
    if 0 <= value < 128:
        return _ONE_BYTE[value]
    value &= _BITS
    out = []
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    out.append(value)
    return bytes(out)


def decode(data: Bytes, at: int = 0) -> tuple[int, int]:
    """The unsigned value at `at`, and the position after it."""
    value = data[at]
    if value < 128:
        return value, at + 1
    if (byte := data[at + 1]) < 128:
        return value - 128 | byte << 7, at + 2
    value &= 127
    for count in range(1, MOST):
        byte = data[at + count]
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value & _BITS, at + count + 1
    raise ValueError("a varint is longer than ten bytes")


def signed(value: int) -> int:
    """What a decoded value means in an int32 or int64 field."""
    return value - (value >> 63 << 64)


def count(data: Bytes) -> int:
    """How many varints end within `data`."""
    return int(np.count_nonzero(np.frombuffer(data, BYTE) < 128))


def span(data: Bytes, count: int) -> int:
    """How many bytes the first `count` varints take."""
    return int(np.flatnonzero(np.frombuffer(data, BYTE)[: MOST * count] < 128)[count - 1]) + 1 if count else 0


def whole(data: Bytes) -> int:
    """How many bytes are left once a varint that is cut off at the end is dropped."""
    end = len(data)
    while end and data[end - 1] > 127:
        end -= 1
        if len(data) - end >= MOST:
            raise ValueError("a varint is longer than ten bytes")
    return end


def decode_array(data: Bytes, dtype: DType = _UINT64) -> Array:
    """Packed varints as a new array. Each is cut to the width of `dtype`, whose bits it then is (float16 too)."""
    stored = np.frombuffer(data, BYTE)
    if len(stored) and stored[-1] > 127:
        raise ValueError("the last varint is cut off")
    out = np.empty(count(data), bool if dtype.kind == "b" else f"u{dtype.itemsize}")
    if len(out) == len(stored):
        out[...] = stored
        return out.view(dtype)
    at = done = 0
    while at < len(stored):
        run = stored[at : at + 4 * _RUN]
        run = run[: whole(run.data)]
        values = _decode_narrow(run) if dtype.itemsize <= 2 else _decode_run(run, dtype.itemsize)
        out[done : done + len(values)] = values
        at, done = at + len(run), done + len(values)
    return out.view(dtype)


def _every(pattern: int, period: int, width: int) -> int:
    """A word of `width` bytes with `pattern` in each `period` bytes."""
    return int.from_bytes(pattern.to_bytes(period, "little") * (width // period), "little")


@functools.cache
def _steps(width: int) -> list[tuple[int, int]]:
    """Closing the gaps between 7-bit groups pairwise: the mask of each pair's lower half, and the gap above it."""
    return [(_every((1 << 7 * gap) - 1, 2 * gap, width), gap) for gap in (1, 2, 4) if gap < width]


def _decode_narrow(run: Array) -> Array:
    """The low 16 bits, several times sooner than by words: decode at every byte, then pick the starts."""
    stored = np.concatenate([np.zeros(1, BYTE), run, np.zeros(2, BYTE)])
    wide, more = stored.astype(np.uint16) & 127, stored > 127
    values = wide[3:] << 7
    values *= more[2:-1]
    values |= wide[2:-1]
    values <<= 7
    values *= more[1:-2]
    values |= wide[1:-2]
    return values.take(np.flatnonzero(~more[:-3]))


def _decode_run(run: Array, itemsize: int) -> Array:
    padded = np.concatenate([np.zeros(1, BYTE), run, np.zeros(MOST, BYTE)])
    starts = np.flatnonzero(padded[: len(run)] < 128)
    # Take a whole word at each start, and clear what lies past the first byte without a high bit.
    words = np.ndarray(len(run), "<u8", padded, 1, (1,)).take(starts)
    ends = ~words & _every(128, 1, 8)
    words &= (ends ^ (ends - 1)) & _every(127, 1, 8)
    for lower, gap in _steps(8):
        low = words & lower
        words ^= low
        words >>= gap
        words |= low
    if itemsize == 8 and not ends.all():
        long = np.flatnonzero(ends == 0)
        ninth, tenth = (padded[starts[long] + at].astype(np.uint64) for at in (9, 10))
        words[long] |= (ninth & 127) << 56 | (tenth & ninth >> 7) << 63
    return words


def _unsigned(values: Array) -> Array:
    if values.dtype.kind == "i":
        return values.astype(np.int64, copy=False).view(np.uint64)
    return values.view(f"u{values.itemsize}")


def encoded_size(values: Array) -> int:
    """`len(encode_array(values))`, for much less work."""
    total = len(values)
    if values.dtype.kind == "i":
        total += (MOST - 1) * int(np.count_nonzero(values < 0))
    else:
        values = _unsigned(values)
    for bits in range(7, int(values.max(initial=0)).bit_length(), 7):
        total += int(np.count_nonzero(values >= 1 << bits))
    return total


def encode_array(values: Array) -> bytes:
    """A 1-D array as packed varints. What is not an integer is taken as its bits (float16, bool)."""
    if len(values) <= _FEW:
        return b"".join(map(encode, _unsigned(values).tolist()))
    return b"".join([_encode_run(_unsigned(values[at : at + _RUN])).data for at in range(0, len(values), _RUN)])


def _encode_run(values: Array) -> Array:
    length = -(-int(values.max()).bit_length() // 7)
    if length < 2:
        return values.astype(BYTE)
    # A row of bytes for each value, of which those that follow a high bit are kept.
    width = 2 if length == 2 else 4 if length <= 4 else 8
    words = values.astype(f"u{width}") & (1 << 7 * width) - 1
    for lower, gap in reversed(_steps(width)):
        low = words & lower
        words ^= low
        words <<= gap
        words |= low
    more = (words + _every(127, 1, width)) >> 8 & _every(128, 1, width)
    for _, gap in _steps(width):
        more |= more >> 8 * gap
    if length <= 8:
        rows = (words | more).view(BYTE)
    else:
        top = (values >> 56).astype(np.uint16)
        wide = np.empty(len(values), [("low", "<u8"), ("high", "<u2")])
        wide["low"] = words | more | (top != 0) * np.uint64(_every(128, 1, 8))
        wide["high"] = top | top >> 7 << 8
        rows, width = wide.view(BYTE), MOST
    keep = np.empty(len(rows), bool)
    np.greater(rows[:-1], 127, out=keep[1:])
    keep[::width] = True
    return np.compress(keep, rows)
