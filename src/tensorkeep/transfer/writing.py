"""Writing tensors back to back, in parallel, with a checksum for each block."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from xxhash import xxh3_128_digest

from ..errors import ConflictError
from ..stores import Writer
from ..stores.base import PAGE
from ..tensor import CHUNK, LARGE, Tensor
from . import buffers, progress, workers
from .staging import StagedTensor
from .stored import BLOCK, DIGEST, Request, read_bytes

T = TypeVar("T")


class _Job(NamedTuple):
    """Whole blocks that fit one buffer: runs of tensors' bytes, and where the first one goes."""

    number: int
    offset: int
    runs: list[tuple[Tensor, int, int]]


def sums_of_each(tensors: Sequence[Tensor]) -> list[bytes]:
    """The checksums that `write_summed` would store for each tensor."""
    digests, at, sums = _each_job(_jobs(tensors, 0), _sum_only, workers.CORES), 0, []
    for tensor in tensors:
        sums.append(digests[at : (at := at - DIGEST * (-tensor.nbytes // BLOCK))])
        if type(tensor) is StagedTensor:  # it cannot change, so writing it need not hash it again
            tensor.sums = sums[-1]
    return sums


def map_blocks(
    tensors: Sequence[Tensor], function: Callable[[memoryview, Sequence[tuple[Tensor, int, int]]], T]
) -> Iterator[tuple[T, bytes]]:
    """Call `function`, in parallel, on runs of whole blocks. Yields its results in order, with the checksums."""

    def work(job: _Job) -> tuple[T, bytes]:
        with _gathered(job) as (data, digests):
            progress.advance(len(data))
            return function(data, job.runs), digests

    return workers.ordered(work, _jobs(tensors, 0))


def write_summed(writer: Writer, start: int, tensors: Sequence[Tensor], header: Callable[[bytes], bytes]) -> None:
    """Write the tensors from byte `start` on, and before them `header(checksums)`, which is that long."""
    jobs = _jobs(tensors, start)

    def write(job: _Job) -> bytes:
        with _gathered(job) as (data, digests):
            writer.write_at(job.offset, data)
        progress.advance(len(data))
        return digests

    if writer.seekable:
        _write_bytes(writer, header(_each_job(jobs, write, workers.THREADS)))
        return
    digests = _each_job(jobs, _sum_only, workers.THREADS)
    _write_bytes(writer, header(digests))
    if _each_job(jobs, write, 1) != digests:
        raise ConflictError("A tensor changed while it was being saved. Use save_async, which copies it first.")


def _write_bytes(writer: Writer, data: bytes) -> None:
    with buffers.scratch() as buffer:  # for its alignment
        for at in range(0, len(data), CHUNK):
            part = memoryview(data)[at : at + CHUNK]
            buffer.data[: len(part)] = part
            writer.write_at(at, buffer.data[: len(part)])


def _each_job(jobs: list[_Job], function: Callable[[_Job], bytes], threads: int) -> bytes:
    results = [b""] * len(jobs)
    workers.run(lambda job: results.__setitem__(job.number, function(job)), jobs, threads)
    return b"".join(results)


def _jobs(tensors: Sequence[Tensor], offset: int) -> list[_Job]:
    jobs: list[_Job] = []
    room = 0
    for tensor in tensors:
        start, left = 0, tensor.nbytes
        while left:
            count = left if left <= room else room - room % BLOCK
            if count:
                jobs[-1].runs.append((tensor, start, start + count))
                start, left, room, offset = start + count, left - count, room - count, offset + count
            else:
                jobs.append(_Job(len(jobs), offset, []))
                room = CHUNK
    return jobs


def _sum_only(job: _Job) -> bytes:
    if all(tensor.data is not None for tensor, _, _ in job.runs):
        return _sums_in_place(job)
    with _gathered(job) as (_, digests):
        return digests


def _sums_in_place(job: _Job) -> bytes:
    digests = []
    for tensor, start, stop in job.runs:
        if (known := tensor.block_sums()) is not None:
            digests.append(known[DIGEST * (start // BLOCK) : -DIGEST * (-stop // BLOCK)])
        elif (data := tensor.data) is not None:
            digests += [xxh3_128_digest(data[at : at + BLOCK]) for at in range(start, stop, BLOCK)]
    return b"".join(digests)


def _staged_bytes(job: _Job) -> memoryview | None:
    """The job's bytes, if staging has already laid them out as the file wants them."""
    first, start, _ = job.runs[0]
    if type(first) is not StagedTensor or (first.position + start - job.offset) % PAGE:
        return None
    end = first.position + start
    for tensor, low, high in job.runs:
        if type(tensor) is not StagedTensor or tensor.position + low != end:
            return None
        end += high - low
    return first.arena[first.position + start : end]


@contextmanager
def _gathered(job: _Job) -> Iterator[tuple[memoryview, bytes]]:
    """The job's bytes in one aligned stretch, and their checksums."""
    if (staged := _staged_bytes(job)) is not None:
        yield staged, _sums_in_place(job)
        return
    with buffers.scratch() as buffer:
        out = buffer.data[job.offset % PAGE :]
        blocks: list[memoryview] = []
        requests: list[Request] = []
        at = 0
        for tensor, start, stop in job.runs:
            part = out[at : (at := at + stop - start)]
            if tensor.data is not None and tensor.nbytes < LARGE:
                part[:] = tensor.data
                blocks.append(part)
            else:
                tensor.pin(buffer)
                requests.append((tensor, start, part))
                blocks += [part[low : low + BLOCK] for low in range(0, len(part), BLOCK)]
        read_bytes(requests)
        # The copy is what gets hashed, so the file agrees with its checksums even if the source changes.
        yield out[:at], b"".join(map(xxh3_128_digest, blocks))
