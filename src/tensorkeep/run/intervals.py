"""'Every so often', as a number of steps or a duration."""

from __future__ import annotations

import datetime
import numbers
import re
from typing import TypeAlias

from ..errors import UsageError

Interval: TypeAlias = int | str | datetime.timedelta

_UNITS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = r"(\d+(?:\.\d+)?) *(ms|sec|min|s|m|h|d) *"


def parse(value: Interval | None, option: str) -> int | datetime.timedelta | None:
    parsed: object = value
    if isinstance(value, str) and value.isdecimal():
        parsed = int(value)
    elif isinstance(value, str) and re.fullmatch(f"(?:{_PART})+", value):
        parsed = datetime.timedelta(seconds=sum(float(n) * _UNITS[unit] for n, unit in re.findall(_PART, value)))
    if parsed is None or (isinstance(parsed, datetime.timedelta) and parsed.total_seconds() > 0):
        return parsed
    if isinstance(parsed, numbers.Integral) and not isinstance(parsed, bool) and int(parsed) > 0:
        return int(parsed)
    raise UsageError(f"{option}={value!r} must be a positive number of steps, or a duration such as '30m' or '2h'.")
