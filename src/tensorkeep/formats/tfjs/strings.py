"""Tensors of strings: each a 32-bit length and that many bytes. Only a walk finds where they end."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ... import dtypes
from ...dtypes import Array
from ...lazy import DecodedTensor
from ...stores import File
from ...tensor import CHUNK, Shape, Tensor

_LENGTH = struct.Struct("<I")


def stored(file: File, offset: int, shape: Shape, name: str) -> Tensor:
    def decode() -> Array:
        data, at, items = file.read(offset, tensor.nbytes), 0, []
        length_at = _LENGTH.unpack_from
        try:
            for _ in range(tensor.size):
                start = at + 4
                at = start + length_at(data, at)[0]
                items.append(data[start:at])
        except struct.error:
            raise file.cut(offset + at, f"tensor {name!r}") from None
        return np.array(items, dtypes.STRING)

    tensor = DecodedTensor(dtypes.STRING, shape, decode)
    tensor.nbytes = _end(file, offset, tensor.size, f"tensor {name!r}") - offset
    return tensor


def _end(file: File, offset: int, count: int, what: str) -> int:
    length_at = _LENGTH.unpack_from
    while count:
        file.require(offset, 4 * count, what)
        window, at = file.read(offset, min(CHUNK, 64 * count, file.size - offset)), 0
        with suppress(struct.error):  # the next length lies past the window
            while count:
                at += 4 + length_at(window, at)[0]
                count -= 1
        offset += at
    file.require(offset, 0, what)
    return offset


def encode(items: Sequence[bytes]) -> bytes:
    parts: list[bytes] = [b""] * (2 * len(items))
    parts[::2], parts[1::2] = map(_LENGTH.pack, map(len, items)), items
    return b"".join(parts)
