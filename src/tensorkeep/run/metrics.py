"""Logged values, which become numbers only when a step is saved."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ..errors import UsageError


def hold(name: str, value: Any) -> Any:
    """A copy that stays on its device, so that nothing waits, and that keeps no autograd graph alive."""
    if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
        raise UsageError(
            f"The metric {name!r} must be one number, not {value!r:.60}. Reduce it, or put it in the state."
        )
    if hasattr(value, "detach"):
        return value.detach().clone()
    return value.copy() if hasattr(value, "copy") else value


def numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    held = {str(name): hold(name, value) for name, value in metrics.items()}
    return {name: float(value.item() if hasattr(value, "item") else value) for name, value in held.items()}
