"""Reading many tensors at once: into a framework's arrays, or only to check them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from .. import dtypes
from ..dtypes import Array
from ..lazy import PiecedTensor, Sharded
from ..tensor import CHUNK, Tensor, raw_bytes
from . import blocks, buffers, progress, workers
from .runs import Runs
from .stored import Request, StoredTensor, read_bytes, read_jobs

#: A source, the first element and the count of a run of it, and the target of those elements, if any.
_Part: TypeAlias = tuple[Tensor, int, int, Tensor | None]


def fill(copies: Iterable[tuple[Tensor, Tensor]], shared: bool = False, threads: int = workers.THREADS) -> None:
    """Copy each source into its target, which has the same shape but may differ in dtype and device.

    `shared` says that other processes are reading the same sources.
    """
    requests: list[Request] = []
    parts: list[_Part] = []
    jobs: list[Callable[[], None]] = []
    todo = list(copies)
    for source, target in todo:
        out = target.data
        if type(target) is Sharded:  # each of its blocks is a copy of its own, later in this loop
            todo += [(blocks.window(source, corner, block.shape), block) for corner, block in target.pieces]
        elif out is not None and (source.dtype is target.dtype or source.dtype == target.dtype):
            if type(source) is StoredTensor or source.prefers_whole:
                requests.append((source, 0, out))
            elif type(source) is Runs:
                todo += source.copies_into(out)
            elif blocks.applies(source):
                blocks.plan(source, out, requests, jobs)
            else:
                step = source.chunk_size * source.dtype.itemsize or 1
                requests += [(source, at, out[at : at + step]) for at in range(0, len(out), step)]
        elif _is_streamed(source):
            jobs.append(partial(_stream, source, target))
        else:
            parts += _parts(source, target)
    workers.run(lambda job: job(), [*jobs, *read_jobs(requests, shared), *_part_jobs(parts)], threads)


def scan(tensors: Iterable[Tensor], threads: int = workers.THREADS) -> None:
    """Read every byte, which checks whatever checksums there are, and keep nothing."""
    parts: list[_Part] = []
    jobs: list[Callable[[], None]] = []
    todo = list(tensors)
    for tensor in todo:
        if isinstance(tensor, PiecedTensor):  # piece by piece, whichever way they cut its rows
            todo += [piece for piece, _, _ in tensor.overlaps(tuple(slice(0, side) for side in tensor.shape))]
        elif _is_streamed(tensor):
            jobs.append(partial(_stream, tensor, None))
        else:
            parts += _parts(tensor, None)
    workers.run(lambda job: job(), [*jobs, *_part_jobs(parts)], threads)


def equal(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors hold the same bits. Stored checksums answer without a read."""
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if (ours := a.block_sums()) is not None and (theirs := b.block_sums()) is not None:
        return ours == theirs
    if dtypes.is_string(a.dtype):
        return bool(np.array_equal(a.read(), b.read()))
    pairs = zip(a.chunks(), b.chunks())
    return all(np.array_equal(np.asarray(raw_bytes(x)), np.asarray(raw_bytes(y))) for x, y in pairs)


def _is_streamed(tensor: Tensor) -> bool:
    return tensor.prefers_whole or dtypes.is_string(tensor.dtype) or not 0 < tensor.dtype.itemsize <= CHUNK


def _stream(source: Tensor, target: Tensor | None) -> None:
    start = 0
    for chunk in source.chunks():
        _put(source, start, chunk, target)
        start += len(chunk)


def _put(source: Tensor, start: int, values: Array, target: Tensor | None) -> None:
    if target is None:
        progress.advance(source.nbytes * len(values) // source.size)
    elif target.nbytes:
        target.write_flat(start, dtypes.cast(values, target.dtype))


def _parts(source: Tensor, target: Tensor | None) -> Iterator[_Part]:
    size, step = source.size, source.chunk_size
    return ((source, start, min(step, size - start), target) for start in range(0, size, step))


def _room(part: _Part) -> int:
    nbytes = part[2] * part[0].dtype.itemsize
    return nbytes + -nbytes % 64


def _part_jobs(parts: list[_Part]) -> list[Callable[[], None]]:
    # In file order, so that a batch of small tensors is one read.
    parts.sort(key=lambda part: (id(t.file), t.offset) if type(t := part[0]) is StoredTensor else (0, 0))
    return [partial(_through_scratch, batch) for batch in workers.batches(parts, _room, CHUNK)]


def _through_scratch(parts: Sequence[_Part]) -> None:
    with buffers.scratch() as buffer:
        requests: list[Request] = []
        at = 0
        for part in parts:
            source, start, count, _ = part
            width = source.dtype.itemsize
            requests.append((source, start * width, buffer.data[at : at + count * width]))
            at += _room(part)
        read_bytes(requests)
        for (source, start, _, target), (_, _, data) in zip(parts, requests):
            if target is not None:
                target.pin(buffer)
            _put(source, start, np.frombuffer(data, source.dtype), target)
