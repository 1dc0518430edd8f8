"""How much each layer moves along a series of checkpoints."""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from .. import dtypes
from ..api.opening import StrPath, open
from ..checkpoint import Checkpoint
from ..errors import ConflictError, DamagedCheckpointError, NotFoundError
from .movement import Movement, known_equal, movements

_MOST_LAYERS = 128
_OPTIMIZER = re.compile(r"(?:^|.*?[/.])opt(?:im|imizers?)?(?:_states?|_state_dict)?(?=[/.])", re.DOTALL)
_BLOCK = re.compile(r".*?\d(?=[/.])", re.DOTALL)


def drift(paths: Sequence[StrPath], **options: Any) -> list[dict[str, float]]:
    """For each checkpoint after the first, the relative change of each layer's floats since the one before.

    A pair with a damaged or vanished checkpoint has no layers.
    """
    columns = []
    for before, after in itertools.pairwise(paths):
        try:
            with open(before, **options) as old, open(after, **options) as new:
                columns.append(_between(old, new))
        except (DamagedCheckpointError, NotFoundError, ConflictError):
            columns.append({})
    return columns


def _between(old: Checkpoint, new: Checkpoint) -> dict[str, float]:
    names = [
        name
        for name, tensor in new.distinct.items()
        if name in old and tensor.size and old[name].shape == tensor.shape
        if dtypes.is_float(tensor.dtype) and dtypes.is_float(old[name].dtype)
    ]
    found = {}
    for layer, members in layers(names).items():
        pairs = [(old[name], new[name]) for name in members]
        moved = [] if all(known_equal(*pair) for pair in pairs) else movements(pairs)
        found[layer] = functools.reduce(Movement.merge, moved, Movement()).relative
    return found


def layers(names: Iterable[str]) -> dict[str, list[str]]:
    """Names by layer: an optimizer, a numbered block, or else the module that holds the tensor."""
    layer_of = {}
    for name in names:
        found = _OPTIMIZER.match(name) or _BLOCK.match(name)
        layer_of[name] = found[0] if found else name[: max(name.rfind("/"), name.rfind("."), 0)] or name
    families = {layer: re.sub(r"\d+", "*", layer) for layer in layer_of.values()}
    rows, joined = len(families), set()
    for family, size in Counter(families.values()).most_common():
        if rows > _MOST_LAYERS and size > 1:
            rows -= size - 1
            joined.add(family)
    grouped = defaultdict(list)
    for name, layer in layer_of.items():
        grouped[families[layer] if families[layer] in joined else layer].append(name)
    return grouped
