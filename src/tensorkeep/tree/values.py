"""The plain values that a tree may hold, and how each is spelt with JSON's types."""

from __future__ import annotations

import base64
import datetime as dt
import struct
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np

from .. import dtypes


class Codec(NamedTuple):
    """Takes a value apart into simpler plain values, and puts it together again."""

    kind: str
    split: Callable[[Any], Any]
    join: Callable[[Any], Any]


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _clock(value: dt.time | dt.datetime) -> list[Any]:
    zone = value.tzinfo
    if zone is not None and not (type(zone) is ZoneInfo and zone.key):
        zone = dt.timezone(value.utcoffset() or dt.timedelta())
    return [value.replace(tzinfo=None).isoformat(), zone, value.fold]


def _from_clock(cls: type[dt.time] | type[dt.datetime]) -> Callable[[Any], Any]:
    return lambda parts: cls.fromisoformat(parts[0]).replace(tzinfo=parts[1], fold=parts[2])


def _from_numpy(parts: list[Any]) -> Any:
    dtype = dtypes.parse(parts[0])
    return np.frombuffer(parts[1], dtype).reshape(())[()] if dtype.itemsize else dtype.type()


_PATH = Codec("Path", str, Path)
_NUMPY_SCALAR = Codec("numpy.scalar", lambda v: [dtypes.name(v.dtype), v.tobytes()], _from_numpy)
_NUMPY_DTYPE = Codec("numpy.dtype", lambda v: v.str if v.byteorder == ">" else dtypes.name(v), dtypes.parse)

# int, float and str are here for the values that JSON cannot carry: huge, not finite, or with lone surrogates.
_CODECS: dict[type, Codec] = {
    int: Codec("int", hex, lambda text: int(text, 16)),
    float: Codec(
        "float",
        lambda v: struct.pack(">d", v).hex(),
        lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
    ),
    str: Codec("str", lambda v: v.encode(errors="surrogatepass"), lambda b: str(b, errors="surrogatepass")),
    bytes: Codec("bytes", _base64, base64.b64decode),
    bytearray: Codec("bytearray", _base64, lambda text: bytearray(base64.b64decode(text))),
    complex: Codec("complex", lambda v: [v.real, v.imag], lambda parts: complex(*parts)),
    set: Codec("set", list, set),
    frozenset: Codec("frozenset", list, frozenset),
    range: Codec("range", lambda v: [v.start, v.stop, v.step], lambda parts: range(*parts)),
    slice: Codec("slice", lambda v: [v.start, v.stop, v.step], lambda parts: slice(*parts)),
    PosixPath: _PATH,
    WindowsPath: _PATH,
    PurePosixPath: Codec("PurePosixPath", str, PurePosixPath),
    PureWindowsPath: Codec("PureWindowsPath", str, PureWindowsPath),
    dt.datetime: Codec("datetime", _clock, _from_clock(dt.datetime)),
    dt.time: Codec("time", _clock, _from_clock(dt.time)),
    dt.date: Codec("date", dt.date.isoformat, dt.date.fromisoformat),
    dt.timedelta: Codec("timedelta", lambda v: [v.days, v.seconds, v.microseconds], lambda p: dt.timedelta(*p)),
    dt.timezone: Codec("timezone", lambda v: v.utcoffset(None), dt.timezone),
    ZoneInfo: Codec("ZoneInfo", lambda v: v.key, ZoneInfo),
    Decimal: Codec("Decimal", str, Decimal),
    Fraction: Codec("Fraction", lambda v: [v.numerator, v.denominator], lambda p: Fraction(p[0], p[1])),
    UUID: Codec("UUID", str, UUID),
}
BY_KIND = {codec.kind: codec for codec in (*_CODECS.values(), _NUMPY_SCALAR, _NUMPY_DTYPE)}


def codec_for(cls: type) -> Codec | None:
    if issubclass(cls, np.generic):
        return _NUMPY_SCALAR
    return _NUMPY_DTYPE if issubclass(cls, np.dtype) else _CODECS.get(cls)
