"""Tensors of strings, which are stored as all the lengths and then all the contents."""

from __future__ import annotations

import io
import math
from collections.abc import Callable

import numpy as np

from ... import dtypes
from ...dtypes import Array
from ...errors import damaged, parsing
from ...lazy import DecodedTensor
from ...tensor import Shape, Tensor
from ..containers import varint


def lengths_of(items: list[bytes]) -> Array:
    return np.fromiter(map(len, items), np.uint64, len(items))


def read_lengths(data: bytes, count: int) -> tuple[Array, int]:
    """The lengths that `data` starts with, and the position after them."""
    end = varint.span(data, count)
    return varint.decode_array(memoryview(data)[:end]), end


def cut(data: bytes, start: int, lengths: Array) -> Array:
    """The strings that fill `data` from `start` to its end."""
    if int(lengths.max(initial=0)) > len(data) or start + int(lengths.sum()) != len(data):
        raise ValueError("its strings do not add up to its size")
    contents = io.BytesIO(data)
    contents.seek(start)
    return np.fromiter(map(contents.read, lengths.tolist()), object, len(lengths))


def unpack(data: bytes, count: int) -> Array:
    lengths, start = read_lengths(data, count)
    return cut(data, start, lengths)


def lazy(shape: Shape, nbytes: int, decode: Callable[[int], Array], where: object, name: str) -> Tensor:
    """The strings that `decode(count)` gets out of `nbytes` stored bytes."""
    count = math.prod(shape)
    if count > nbytes:
        raise damaged(where, f"tensor {name!r} has {nbytes:,} bytes, too few for {count:,} strings")

    def decoded() -> Array:
        with parsing(where, f"tensor {name!r}"):
            return decode(count)

    tensor = DecodedTensor(dtypes.STRING, shape, decoded)
    tensor.nbytes = nbytes
    return tensor
