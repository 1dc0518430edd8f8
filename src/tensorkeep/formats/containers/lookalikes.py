"""A file of very many tensors has few kinds of them. Each kind is parsed once, which costs far more than a look."""

from __future__ import annotations

from ...stores import File
from ...tensor import Tensor
from ...transfer import StoredTensor

# Longer frames would fill memory, and more ways to cut records of one size would take long to try.
_LONGEST_FRAME = 512
_MOST_CUTS = 4


class Lookalikes:
    """Records that differ only in their names and their raw values.

    A record is given without its name: as the `body` that holds its values, which lies at `start` in the file, and
    a `context` of all its other bytes.
    """

    def __init__(self) -> None:
        #: By the size of a body, the latest ranges of it that held values, each with tensors by their other bytes.
        self._cuts: dict[int, list[tuple[int, int, dict[bytes, StoredTensor]]]] = {}

    def find(self, body: bytes, file: File, start: int, name: str, context: bytes = b"") -> Tensor | None:
        """The record's tensor, if one like it has been learnt."""
        for low, high, known in self._cuts.get(len(body), ()):
            if (like := known.get(context + body[:low] + body[high:])) is not None:
                return StoredTensor(like.dtype, like.shape, high - low, file, start + low, name, None, 0, like.origin)
        return None

    def learn(self, body: bytes, start: int, tensor: Tensor, context: bytes = b"") -> None:
        """Note what parsing a record gave."""
        if type(tensor) is not StoredTensor or not 0 < len(body) - tensor.nbytes <= _LONGEST_FRAME - len(context):
            return
        low, high = tensor.offset - start, tensor.offset - start + tensor.nbytes
        values, frame = body[low:high], body[:low] + body[high:]
        # The tensor may point at bytes that only equal its values, and a second name would override the first.
        if high > len(body) or not body.find(values) == low == body.rfind(values) or tensor.name.encode() in frame:
            return
        cuts = self._cuts.setdefault(len(body), [])
        if (cut := next((cut for cut in cuts if cut[:2] == (low, high)), None)) is None:
            cuts[:] = [cut := (low, high, {}), *cuts[: _MOST_CUTS - 1]]
        cut[2][context + frame] = tensor
