"""The plain values of the standard library, as they are pickled.

Each function takes the object and its converted arguments. None passes on an argument that could ask for
much time or memory, as `bytes(10**12)` and `Fraction("1e999999999")` do.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from ....tree import SCALARS
from . import Object, fields


def as_bytes(value: Any, encoding: str | None = None) -> bytes:
    """Without an encoding, text is a Python 2 string."""
    if type(value) in (bytes, bytearray):
        return bytes(value)
    if type(value) is not str or encoding not in (None, "latin1", "latin-1"):
        raise TypeError(f"a {type(value).__name__} stands in place of bytes")
    return value.encode(encoding) if encoding else value.encode("utf-8", "surrogateescape")


def _of(cls: Callable[..., Any], *kinds: type) -> Callable[..., Any]:
    def make(_: Object, *args: Any) -> Any:
        if not set(kinds).issuperset(map(type, args)):
            raise TypeError
        return cls(*args)

    return make


def _clock(cls: Any) -> Callable[..., Any]:
    def make(_: Object, state: Any, *zone: Any) -> Any:
        value = cls(as_bytes(state), *zone)
        cls.fromisoformat(value.isoformat())  # the packed form is taken on trust
        return value

    return make


def _fraction(_: Object, *args: Any) -> Fraction:
    parts = args[0].split("/") if len(args) == 1 and type(args[0]) is str else args
    return Fraction(*map(int, parts))


def _decimal(_: Object, text: str) -> Decimal:
    if type(text) is not str or Decimal(text).is_snan():  # which cannot be hashed or compared
        raise ValueError
    return Decimal(text)


def _call(raw: Object, function: Any, args: Any) -> ZoneInfo:
    """The one method whose call is a plain value."""
    method = raw.args[0]
    if type(method) is not Object or [getattr(a, "name", a) for a in method.args] != ["zoneinfo.ZoneInfo", "_unpickle"]:
        raise TypeError
    return ZoneInfo(args[0])


_PATHS = {"Path": Path, "PosixPath": Path, "PurePosixPath": PurePosixPath}
_PATHS |= dict.fromkeys(["WindowsPath", "PureWindowsPath"], PureWindowsPath)

VALUES: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda _, text, encoding: as_bytes(text, encoding),
    "builtins.bytes": lambda _, value=b"", encoding=None: as_bytes(value, encoding),
    "builtins.bytearray": lambda _, value=b"", encoding=None: bytearray(as_bytes(value, encoding)),
    "builtins.complex": _of(complex, int, float),
    "builtins.range": _of(range, int),
    "builtins.xrange": _of(range, int),
    "builtins.slice": _of(slice, *SCALARS),
    "datetime.date": _clock(dt.date),
    "datetime.time": _clock(dt.time),
    "datetime.datetime": _clock(dt.datetime),
    "datetime.timedelta": _of(dt.timedelta, int),
    "datetime.timezone": _of(dt.timezone, dt.timedelta, str),
    "decimal.Decimal": _decimal,
    "fractions.Fraction": _fraction,
    "uuid.UUID": lambda raw: UUID(int=int.__index__(fields(raw)["int"])),
    "call": _call,
    **{f"{module}.{name}": _of(cls, str) for module in ("pathlib", "pathlib._local") for name, cls in _PATHS.items()},
}
