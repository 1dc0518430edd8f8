"""Slices of a tensor, and the table keys under which both kinds of checkpoint keep them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...dtypes import DType
from ...errors import damaged
from ...lazy import Piece, PiecedTensor
from ...tensor import Shape, Tensor
from ..containers import protobuf
from .protos import PROTOS

#: The length that stands for all of an axis. Its key differs from that of the same length spelt out.
WHOLE = -1


class Slice(NamedTuple):
    corner: Shape
    shape: Shape
    #: What follows the name in its key.
    suffix: bytes

    def key(self, name: bytes) -> bytes:
        if 0 in name or 255 in name:
            name = b"\xff\0".join([part.replace(b"\0", b"\0\xff") for part in name.split(b"\xff")])
        return b"\0%b\0\1%b" % (name, self.suffix)


def _ordered(value: int) -> bytes:
    """A signed number in bytes that sort as it does."""
    size = max(value, ~value).bit_length() // 7 + 1
    return (value % (1 << 8 * size) ^ ((1 << size) - 1 << 7 * size)).to_bytes(size)


def of(extents: Sequence[tuple[int, int]], full: Shape) -> Slice:
    """The slice with this start and length on each axis."""
    rank = bytes([1, len(extents)]) if extents else b"\0"
    return Slice(
        tuple(start for start, _ in extents),
        tuple(side if length == WHOLE else length for (_, length), side in zip(extents, full)),
        rank + b"".join([_ordered(start) + _ordered(length) for start, length in extents]),
    )


def parse(data: bytes, full: Shape, where: object, name: str) -> Slice:
    extents = [
        (extent.start, extent.length if extent.HasField("length") else WHOLE)
        for extent in PROTOS.parse("Slice", data, where).extent
    ]
    if len(extents) == len(full):
        found = of(extents, full)
        if all(0 <= start <= start + length <= side for start, length, side in zip(found.corner, found.shape, full)):
            return found
    raise damaged(where, f"a slice of tensor {name!r} lies outside its shape {list(full)}")


def encode(extents: Sequence[tuple[int, int]]) -> bytes:
    def extent(start: int, length: int) -> bytes:
        return b"" if length == WHOLE else (protobuf.integer(1, start) if start else b"") + protobuf.integer(2, length)

    return b"".join([protobuf.delimited(1, extent(*each)) for each in extents])


def assemble(dtype: DType, shape: Shape, pieces: Sequence[Piece], where: object, name: str) -> Tensor:
    """The tensor that the pieces make up, once they are known to cover it."""
    if len(pieces) == 1 and pieces[0].tensor.shape == shape:
        return pieces[0].tensor
    tensor = PiecedTensor(dtype, shape, pieces, f"{where}: tensor {name!r}")
    tensor.check()
    tensor.nbytes = sum(piece.tensor.nbytes for piece in pieces)
    # A piece is checked as a whole, so reading it in chunks costs a second pass.
    tensor.prefers_whole = True
    return tensor
