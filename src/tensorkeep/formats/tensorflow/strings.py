"""Tensors of strings, which are stored as all the lengths and then all the contents."""

from __future__ import annotations

import io
import math
from collections.abc import Callable

import numpy as np

from ... import dtypes
from ...dtypes import Array
from ...errors import UnsupportedError, damaged, parsing
from ...lazy import DecodedTensor
from ...tensor import Shape, Tensor
from ..containers import varint


def encode(tensor: Tensor, name: str) -> list[bytes]:
    """The elements, with text as UTF-8."""
    items = tensor.read().reshape(-1).tolist()
    kinds = set(map(type, items))
    try:
        if kinds == {str}:
            return list(map(str.encode, items))
        return items if kinds <= {bytes} else [item.encode() if isinstance(item, str) else item for item in items]
    except UnicodeEncodeError as error:
        raise UnsupportedError(f"{name!r} holds text that is not valid Unicode. Encode it to bytes.") from error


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
