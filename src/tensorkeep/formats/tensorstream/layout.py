"""The names that reading and writing agree on."""

from __future__ import annotations

import operator
from typing import Any

from xxhash import xxh3_64_hexdigest

from ... import dtypes
from ...errors import UsageError

META = "model.meta"
GRAPH = "model.yaml"

#: Keys of the metadata.
STEP_KEY = "global_step"
GRAPH_KEY = "graph"

#: The dtypes that TensorStream can store, and its own names for them.
NAMES = {
    **{name: name for name in ("float32", "float64", "int32", "int64", "uint8", "uint32", "uint64")},
    "bool": "boolean",
}
#: What is stored for each of its names. It keeps float16 variables as float32, unrounded.
STORED = {
    **{theirs: dtypes.parse(ours) for ours, theirs in NAMES.items()},
    "float": dtypes.parse("float32"),
    "float16": dtypes.parse("float32"),
    "int": dtypes.parse("int32"),
    "string": dtypes.STRING,
}


def file_for(step: int | None) -> str:
    return "model-.ckpt" if step is None else f"model-{step}-.ckpt"


def checked_step(step: Any) -> int:
    """A step from the caller, which may be an integer of any framework."""
    try:
        return operator.index(step)
    except TypeError:
        raise UsageError(f"The step must be an integer, not {step!r:.60}. Give one with step=.") from None


def fingerprint(graph: str) -> str:
    return xxh3_64_hexdigest(graph.replace("\r\n", "\n").strip().encode())
