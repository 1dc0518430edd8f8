"""Tensors whose raw bytes lie in a file, and the verified, parallel reading of them."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias, TypeVar

import numpy as np
from xxhash import xxh3_128_digest

from .. import lazy
from ..dtypes import Array, DType, little_endian
from ..errors import DamagedCheckpointError, damaged, some
from ..stores import File
from ..stores.base import PAGE
from ..tensor import CHUNK, LARGE, NUMPY, Origin, Shape, Tensor, address, raw_bytes
from . import buffers, workers

#: Each run of this many bytes of a tensor has a checksum of its own.
BLOCK = 1 << 20
DIGEST = 16
# Reading through a gap this small is cheaper than another request.
_GAP = 256 << 10
_MOST_AXES = 64

#: A tensor, a position in its bytes, and the memory to fill from there on.
Request: TypeAlias = tuple[Tensor, int, memoryview]
#: A range of a file, the memory to fill, the number of the block there, and whose block it is.
_Span: TypeAlias = tuple[int, int, memoryview, int, "StoredTensor"]
#: Anything that starts with a range of a file and ends with the tensor there.
S = TypeVar("S", bound=tuple[Any, ...])


class Checks(ABC):
    """What a file's blocks, by number, must match."""

    @abstractmethod
    def match(self, block: int, data: memoryview) -> bool: ...

    def digests(self) -> bytes | None:
        """The XXH3-128 of every block, in order, if that is what they are."""
        return None


class Sums(Checks):
    """XXH3-128 checksums, fetched when first needed."""

    def __init__(self, fetch: Callable[[], bytes]) -> None:
        self._fetch = fetch
        self._lock = threading.Lock()
        self._digests: bytes | None = None

    def digests(self) -> bytes:
        with self._lock:
            if self._digests is None:
                self._digests = self._fetch()
            return self._digests

    def match(self, block: int, data: memoryview) -> bool:
        return (self._digests or self.digests()).startswith(xxh3_128_digest(data), DIGEST * block)


class StoredTensor(Tensor):
    """C-order, little-endian bytes at `offset`. With `sums`, its first block is number `block` there."""

    sums: Checks | None = None
    block = 0

    def __init__(
        self,
        dtype: DType,
        shape: Shape,
        nbytes: int,
        file: File,
        offset: int,
        name: str,
        sums: Checks | None = None,
        block: int = 0,
        origin: Origin = NUMPY,
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self.nbytes = nbytes
        self.file = file
        self.offset = offset
        self.name = name
        self.origin = origin
        if sums is not None:
            self.sums, self.block, self.checked = sums, block, True

    def read_flat(self, start: int, out: Array) -> None:
        read_bytes([(self, start * self.dtype.itemsize, raw_bytes(out))])

    def block_sums(self) -> bytes | None:
        if self.sums is None or (digests := self.sums.digests()) is None:
            return None
        return digests[DIGEST * self.block : DIGEST * (self.block - -self.nbytes // BLOCK)]

    def failed(self, start: int, stop: int) -> DamagedCheckpointError:
        return damaged(self.file.place, f"tensor {self.name!r} fails its checksum in bytes {start:,} to {stop:,}")


def check_shape(where: object, name: str, dtype: DType, shape: Iterable[int]) -> Shape:
    """A shape read from a file, refused unless NumPy could have an array of it."""
    shape = tuple(map(int, shape))
    nbytes = max(1, dtype.itemsize)
    for length in shape[:_MOST_AXES]:
        nbytes *= length or 1
    if len(shape) > _MOST_AXES or min(shape, default=0) < 0 or nbytes >= 1 << 63:
        raise damaged(where, f"tensor {name!r} has the impossible shape {list(shape)!s:.80}")
    return shape


def stored_tensor(file: File, offset: int, dtype: DType, shape: Iterable[int], name: str) -> Tensor:
    """A tensor of raw C-order bytes, once its shape and range are known to fit the file."""
    shape = check_shape(file.place, name, dtype, shape)
    nbytes = Tensor(dtype, shape).nbytes
    if offset < 0 or offset + nbytes > file.size:
        raise file.cut(offset + nbytes, f"tensor {name!r}")
    tensor = StoredTensor(little_endian(dtype), shape, nbytes, file, offset, name)
    return lazy.mapped(tensor, tensor.dtype, np.ndarray.byteswap) if dtype.byteorder == ">" else tensor


class Checked(Tensor):
    """A tensor under one checksum of all its bytes. `update(data, value)` works as `zlib.crc32` does."""

    checked = True
    prefers_whole = True

    def __init__(
        self,
        tensor: Tensor,
        update: Callable[[memoryview, int], int],
        expected: int,
        where: object,
        name: str,
    ) -> None:
        super().__init__(tensor.dtype, tensor.shape)
        self.tensor, self.update, self.expected, self.where, self.name = tensor, update, expected, where, name
        self.origin = tensor.origin
        self._lock = threading.Lock()
        self._verified = False

    def _conclude(self, value: int) -> None:
        if value != self.expected:
            raise damaged(self.where, f"tensor {self.name!r} fails its checksum")
        self._verified = True

    def read_flat(self, start: int, out: Array) -> None:
        if len(out) == self.size:

            def read(at: int) -> Array:
                self.tensor.read_flat(at, part := out[at : at + self.chunk_size])
                return part

            # Each chunk is summed while it is in the CPU's cache, and the next ones are being read.
            value, starts = 0, range(0, len(out), self.chunk_size)
            for part in workers.ordered(read, starts, min(len(starts), workers.CORES + 1)):
                value = self.update(raw_bytes(part), value)
            self._conclude(value)
            return
        with self._lock:  # a part can be trusted only after the whole has been
            if not self._verified:
                for _ in self.chunks():
                    pass
        self.tensor.read_flat(start, out)

    def chunks(self, count: int | None = None) -> Iterator[Array]:
        """In one pass: damage is raised in place of the last chunk."""
        value, left = 0, self.size
        for chunk in self.tensor.chunks(count):
            value, left = self.update(raw_bytes(chunk), value), left - len(chunk)
            if not left:
                self._conclude(value)
            yield chunk


def read_bytes(requests: Iterable[Request]) -> None:
    """Fill every request, joining neighbours in a file into large reads."""
    workers.run(lambda job: job(), read_jobs(requests))


def read_jobs(requests: Iterable[Request], shared: bool = False) -> list[Callable[[], None]]:
    """`shared` says that other processes want the same bytes, which are then best read through the page cache."""
    jobs: list[Callable[[], None]] = []
    spans: defaultdict[File, list[_Span]] = defaultdict(list)
    for tensor, start, out in requests:
        if not out:
            continue
        if type(tensor) is not StoredTensor:
            jobs.append(partial(_read_other, tensor, start, out))
        elif len(out) == tensor.nbytes <= BLOCK:
            spans[tensor.file].append((tensor.offset, tensor.offset + len(out), out, tensor.block, tensor))
        else:
            stop, step = start + len(out), CHUNK if tensor.sums is None else BLOCK
            for low in range(start - start % step, stop, step):
                high = min(low + step, tensor.nbytes)
                part = out[max(low - start, 0) : high - start]
                if tensor.sums is not None and len(part) < high - low:
                    jobs.append(partial(_read_part_of_block, tensor, max(low, start), part))
                else:
                    at = tensor.offset + max(low, start)
                    spans[tensor.file].append((at, at + len(part), part, tensor.block + low // BLOCK, tensor))
    for file, found in spans.items():
        found.sort(key=itemgetter(0))
        jobs += [partial(_read_run, file, *run, shared) for run in neighbours(found, CHUNK)]
    return jobs


def neighbours(spans: Sequence[S], most: int) -> Iterator[tuple[int, int, Sequence[S]]]:
    """Runs of spans that lie close together, with the range of the file that each covers."""
    first, start, end = 0, spans[0][0], spans[0][1]
    for index, span in enumerate(spans):
        stop = span[1]
        if index and (stop - start > most or span[0] - end > _GAP):
            yield start, end, spans[first:index]
            first, start, end = index, span[0], stop
        elif stop > end:
            end = stop
    yield start, end, spans[first:]


def takes_bulk_read(file: File, start: int, end: int, shared: bool) -> bool:
    """Whether a range is best had in one read from the disk or the network. If `shared`, it is cached instead."""
    count = end - start
    return count >= LARGE and not (file.is_cached(start, count) or (shared and file.cache(start, count)))


def _read_run(file: File, start: int, end: int, spans: Sequence[_Span], shared: bool) -> None:
    with buffers.scratch() as buffer:
        scratch = buffer.data
        if takes_bulk_read(file, start, end, shared):
            _deliver(fetch(file, start, end, spans, scratch, bulk=True), start, spans)
            return
        # A block at a time, so that each is hashed while it is in the CPU's cache.
        for low, high, group in neighbours(spans, BLOCK) if end - start > BLOCK else [(start, end, spans)]:
            out = group[0][2]
            # On AMD's CPUs, the kernel copies four times slower to just past the source's place in a page.
            if len(group) == 1 and (len(out) < LARGE or not 0 < (address(out) - low) % PAGE < 32):
                fetch(file, low, high, group, out)
                _deliver(None, low, group)
            else:
                _deliver(fetch(file, low, high, group, scratch[low % 64 :]), low, group)


def fetch(file: File, start: int, end: int, spans: Sequence[S], into: memoryview, bulk: bool = False) -> memoryview:
    """The bytes of a run, somewhere in `into`."""
    if (sums := spans[0][-1].sums) is not None:
        sums.digests()  # first, since it can tell why a file has gone
    try:
        if bulk:
            return file.read_bulk(start, end - start, into)
        file.read_into(start, into[: end - start])
        return into
    except DamagedCheckpointError as error:
        names = some(dict.fromkeys(span[-1].name for span in spans), 3)
        error.args = (str(error).replace(": ", f": in tensor {names}, ", 1),)
        raise


def _deliver(data: memoryview | None, start: int, spans: Sequence[_Span]) -> None:
    """Copy each span out of `data`, unless it was read in place, and check what arrived."""
    for low, high, out, block, tensor in spans:
        if data is not None:
            if high - low < LARGE:
                out[:] = data[low - start : high - start]
            else:
                buffers.copy(out, data[low - start : high - start])
        if (sums := tensor.sums) is not None and not sums.match(block, out):
            raise tensor.failed(low, high)


def _read_part_of_block(tensor: StoredTensor, start: int, out: memoryview) -> None:
    low = start - start % BLOCK
    with buffers.scratch() as buffer:
        block = buffer.data[: min(BLOCK, tensor.nbytes - low)]
        read_bytes([(tensor, low, block)])
        buffers.copy(out, block[start - low : start - low + len(out)])


def _read_other(tensor: Tensor, start: int, out: memoryview) -> None:
    width = tensor.dtype.itemsize
    if tensor.data is not None:
        buffers.copy(out, tensor.data[start : start + len(out)])
    elif start % width == 0 and len(out) % width == 0:
        tensor.read_flat(start // width, np.frombuffer(out, tensor.dtype))
    else:  # the range cuts an element, as a block of five-letter strings does
        elements = np.empty(-(-(start + len(out)) // width) - start // width, tensor.dtype)
        tensor.read_flat(start // width, elements)
        out[:] = raw_bytes(elements)[start % width :][: len(out)]
