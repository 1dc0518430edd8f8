"""Reading a box of a tensor that is stored whole or in other blocks, with no more bytes than checksums require."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from ..dtypes import Array
from ..lazy import PiecedTensor, Window
from ..tensor import CHUNK, Box, Shape, Tensor, flat_boxes, raw_bytes, view_of
from . import buffers
from .stored import BLOCK, Request, StoredTensor, read_jobs


def window(source: Tensor, corner: Shape, shape: Shape) -> Tensor:
    if shape == source.shape:
        return source
    return Window(source, tuple(slice(first, first + length) for first, length in zip(corner, shape)))


def applies(source: Tensor) -> bool:
    return (type(source) is Window or isinstance(source, PiecedTensor)) and source.dtype.kind not in "OTSU"


def plan(source: Tensor, out: memoryview, requests: list[Request], jobs: list[Callable[[], None]]) -> None:
    """Add what it takes to fill `out`. Runs that are contiguous on both sides go straight to their place."""
    if not out:
        return
    array = np.frombuffer(out, source.dtype).reshape(source.shape)
    whole = tuple(slice(0, length) for length in source.shape)
    tensor, box = (source.tensor, source.box) if type(source) is Window else (source, whole)
    parts: Iterable[tuple[Tensor, Box, Box]]
    parts = tensor.overlaps(box) if isinstance(tensor, PiecedTensor) else [(tensor, box, whole)]
    for piece, inner, outer in parts:
        target, width = view_of(array, outer), piece.dtype.itemsize
        first = _position(piece.shape, [side.start for side in inner])
        end = _position(piece.shape, [side.stop - 1 for side in inner]) + 1
        if end - first == target.size and target.flags.c_contiguous:
            data = raw_bytes(target)
            step = len(data) if type(piece) is StoredTensor or piece.prefers_whole else piece.chunk_size * width
            requests += [(piece, first * width + at, data[at : at + step]) for at in range(0, len(data), step)]
        elif type(piece) is StoredTensor and BLOCK % width == 0:
            if piece.checked:  # a block can only be verified whole
                first, end = first - first % (BLOCK // width), min(end + -end % (BLOCK // width), piece.size)
            step = CHUNK // width
            jobs += [partial(_crop, piece, at, min(at + step, end), inner, target) for at in range(first, end, step)]
        elif piece.prefers_whole or not target.shape:
            jobs.append(partial(piece.read_box, inner, target))
        else:
            rows, top = max(1, CHUNK // target[0].nbytes), inner[0].start
            for row in range(0, len(target), rows):
                band = target[row : row + rows]
                jobs.append(partial(piece.read_box, (slice(top + row, top + row + len(band)), *inner[1:]), band))


def _position(shape: Shape, index: list[int]) -> int:
    return sum(at * math.prod(shape[axis + 1 :]) for axis, at in enumerate(index))


def _crop(piece: Tensor, start: int, stop: int, box: Box, out: Array) -> None:
    """Copy into `out`, which stands for `piece[box]`, the part of it that lies in a run of the piece's elements."""
    with buffers.scratch() as buffer:
        run = np.frombuffer(buffer, piece.dtype, stop - start)
        copies = []
        for found, values in flat_boxes(piece.shape, start, run):
            shared = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(found, box)]
            if all(low < high for low, high in shared):
                there = tuple(slice(low - side.start, high - side.start) for (low, high), side in zip(shared, found))
                here = tuple(slice(low - side.start, high - side.start) for (low, high), side in zip(shared, box))
                copies.append((out[here], values[there]))
        if copies:
            # What is cropped away belongs to other ranks, which are reading it too.
            for job in read_jobs([(piece, start * piece.dtype.itemsize, raw_bytes(run))], shared=True):
                job()
        for target, values in copies:
            target[...] = values
