"""The bytes of one member of a zip archive, and tensors among them that are checked against its CRC."""

from __future__ import annotations

import functools
import itertools
import math
import struct
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from zlib_ng import zlib_ng

from .... import dtypes
from ....dtypes import Array, DType
from ....errors import DamagedCheckpointError, UnsupportedError, damaged, parsing
from ....stores import File
from ....tensor import CHUNK, Shape, Tensor, empty, raw_bytes
from ....transfer import buffers, workers
from ....transfer.stored import BLOCK, StoredTensor, check_shape, read_bytes
from ..nearby import REACH, Nearby

MAGIC = b"PK\3\4"
LOCAL = struct.Struct("<4s5HIIIHH")
_SMALL = 1 << 16
_STRIPE = 32 << 20
# A member that is parsed, as a pickle is, may inflate to this size, or by this factor if that is more.
_MOST_PARSED, _MOST_INFLATION = 8 << 20, 100


class Member(File):
    """A member as a file. `read` and `read_into` are unchecked; `content`, `tensor` and `verify` check the CRC."""

    #: Where the next member starts.
    limit = 0
    _start = 0
    _verified = False

    def __init__(
        self, file: Nearby, name: str, raw_name: bytes, position: int, stored: int, size: int, crc: int, deflated: bool
    ) -> None:
        self.file, self.place, self.name, self._raw_name = file, file.place, name, raw_name
        self.position, self.stored_size, self.size = position, stored, size
        #: None if the writer is known to have left it out.
        self.crc: int | None = crc
        self._inflater = _Inflater() if deflated else None
        self._lock = threading.Lock()

    @property
    def start(self) -> int:
        """Where the stored bytes begin in the file, which only the member's own header says."""
        if not self._start:
            header = self.file.read(self.position, LOCAL.size + len(self._raw_name))
            magic, *_, named, extra = LOCAL.unpack_from(header)
            start = self.position + LOCAL.size + named + extra
            if magic != MAGIC or header[LOCAL.size :] != self._raw_name or start + self.stored_size > self.limit:
                raise damaged(self.place, f"the header of its member {self.name!r} contradicts the zip directory")
            self._start = start
        return self._start

    def cut(self, end: int, what: str = "a read") -> DamagedCheckpointError:
        return damaged(self.place, f"{what} ends at byte {end:,} of {self.name!r}, which has {self.size:,}")

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset, len(out))
        if self._inflater:
            with parsing(self.place, f"its member {self.name!r}", zlib_ng.error):  # type: ignore[arg-type]
                self._inflater.read_into(self, offset, out)
        elif len(out) <= _SMALL:
            out[:] = self.file.read(self.start + offset, len(out))
        else:
            raw = StoredTensor(dtypes.BYTE, (self.size,), self.size, self.file.file, self.start, self.name)
            read_bytes([(raw, offset, out)])

    def content(self) -> bytes:
        """All of a member that is to be parsed, checked."""
        if self.size > max(_MOST_PARSED, _MOST_INFLATION * self.stored_size):
            raise UnsupportedError(
                f"{self.place}: its member {self.name!r} inflates from {self.stored_size:,} bytes to {self.size:,}, "
                f"past the limit of {_MOST_INFLATION} times. If you trust it, zip it again without compression."
            )
        out = bytearray(self.size)
        self.read_checked(0, memoryview(out))
        return bytes(out)

    def tensor(self, offset: int, dtype: DType, shape: Iterable[int], name: str) -> Tensor:
        """A tensor of raw, little-endian, C-order bytes in this member."""
        tensor = MemberTensor(dtype, check_shape(self.place, name, dtype, shape), self, offset, name)
        self.require(offset, tensor.nbytes, f"tensor {name!r}")
        return tensor

    def verify(self) -> None:
        """Raise unless the member matches its CRC. It is read for this only once."""
        self.read_checked(0, memoryview(bytearray()))

    def read_checked(self, offset: int, out: memoryview, tensor: str | None = None) -> None:
        """A part can be trusted only after the whole has been, so the first read takes in the rest too."""
        if self.size <= _SMALL and not self._inflater:
            data = self.file.read(self.start, self.size)
            self.conclude(zlib_ng.crc32(data), tensor)
            out[:] = data[offset : offset + len(out)]
            return
        whole = self.size - len(out) <= min(len(out), _SMALL)
        with self._lock:
            if whole or not (self._verified or self.crc is None):
                crc = self.sum(0, offset)
                crc = zlib_ng.crc32_combine(crc, self._fill(offset, out), len(out))
                self.conclude(self.sum(offset + len(out), self.size, crc), tensor)
                if whole and self._inflater:
                    self._inflater = _Inflater()  # its restart points are unlikely to be needed
                return
        self.read_into(offset, out)

    def conclude(self, crc: int, tensor: str | None) -> None:
        if crc != self.crc and self.crc is not None:
            what = f"its member {self.name!r}" if tensor is None else f"tensor {tensor!r}"
            raise damaged(self.place, f"{what} fails its checksum")
        self._verified = True

    def sum(self, start: int, stop: int, crc: int = 0) -> int:
        if start < stop:
            with buffers.scratch() as buffer:
                for at in range(start, stop, CHUNK):
                    crc = self._read_and_sum(at, buffer.data[: min(CHUNK, stop - at)], crc)
        return crc

    def _fill(self, offset: int, out: memoryview) -> int:
        # CRCs can be combined, so one huge tensor need not leave the other cores and the disk's queue idle.
        count = 1 if self._inflater else min(4, len(out) // _STRIPE)
        if count < 2:
            return self._read_and_sum(offset, out)
        step = CHUNK * math.ceil(len(out) / count / CHUNK)
        parts = {offset + at: out[at : at + step] for at in range(0, len(out), step)}
        tasks: list[workers.Task[int]] = []
        try:
            tasks.extend(workers.Task(functools.partial(self._read_and_sum, *part)) for part in parts.items())
            crc = 0
            for task, part in zip(tasks, parts.values()):
                crc = zlib_ng.crc32_combine(crc, task.result(), len(part))
            return crc
        finally:
            for task in tasks:
                task.wait()

    def _read_and_sum(self, offset: int, out: memoryview, crc: int = 0) -> int:
        file, start = self.file.file, self.start + offset
        # What is in memory already goes in small steps, each summed while it is in the CPU's cache.
        cached = not self._inflater and len(out) > _SMALL and file.is_cached(start, len(out))
        step = 2 * BLOCK if cached else CHUNK
        for at in range(0, len(out), step):
            part = out[at : at + step]
            if cached:
                file.read_into(start + at, part)
            else:
                self.read_into(offset + at, part)
            crc = zlib_ng.crc32(part, crc)
        return crc


def first_bytes(members: Sequence[Member], count: int) -> dict[Member, bytes]:
    """Up to `count` of each member, unchecked. From afar, those that do not share a block are fetched side by side."""
    found: dict[Member, bytes] = {}

    def fetch(neighbours: list[Member]) -> None:
        found.update({member: member.read(0, min(count, member.size)) for member in neighbours})

    blocks = [list(each) for _, each in itertools.groupby(members, lambda member: member.position // REACH)]
    workers.run(fetch, blocks, 1 if not members or members[0].place.local_path else workers.THREADS)
    return found


class _Inflater:
    """Random access to a deflated stream, by keeping the decoder's state at intervals and after the last read."""

    def __init__(self) -> None:
        #: By how much has come out: how much has gone in, and the decoder.
        self.points: dict[int, tuple[int, Any]] = {}
        self.last: dict[int, tuple[int, Any]] = {}

    def read_into(self, member: Member, offset: int, out: memoryview) -> None:
        spacing = max(CHUNK, member.size // 256)
        done = offset - offset % spacing
        while done and done not in self.points:
            done -= spacing
        if state := self.last.pop(offset, None):
            done, (used, decoder) = offset, state
        elif done:
            used, decoder = self.points[done][0], self.points[done][1].copy()
        else:
            used, decoder = 0, zlib_ng.decompressobj(-15)
        stop = offset + len(out)
        while done < stop:
            most = min((offset if done < offset else stop) - done, spacing - done % spacing, BLOCK)
            data = member.file.read(member.start + used, min(member.stored_size - used, most + 1024))
            part = decoder.decompress(data, most)
            taken = len(data) - len(decoder.unconsumed_tail)
            if not part and (decoder.eof or not taken):
                raise ValueError("it ends early")
            if done >= offset:
                buffers.copy(out[done - offset : done - offset + len(part)], memoryview(part))
            done, used = done + len(part), used + taken
            if done % spacing == 0 and done not in self.points:
                self.points[done] = used, decoder.copy()
        self.last = {done: (used, decoder)} if _SMALL < done < member.size else {}


class MemberTensor(Tensor):
    """A range of a member that is known to lie within it."""

    prefers_whole = True

    def __init__(self, dtype: DType, shape: Shape, member: Member, offset: int, name: str) -> None:
        super().__init__(dtype, shape)
        self.member, self.offset, self.name, self.checked = member, offset, name, member.crc is not None

    def read_flat(self, start: int, out: Array) -> None:
        self.member.read_checked(self.offset + start * self.dtype.itemsize, raw_bytes(out), self.name)

    def chunks(self, count: int | None = None) -> Iterator[Array]:
        """In one pass, if the tensor is nearly all of the member: damage is raised in place of the last chunk."""
        member, count = self.member, count or self.chunk_size
        if self.size <= count or member.size - self.nbytes > _SMALL:
            yield from super().chunks(count)
            return
        crc = member.sum(0, self.offset)
        for start in range(0, self.size, count):
            out = empty((min(count, self.size - start),), self.dtype)
            member.read_into(self.offset + start * self.dtype.itemsize, raw_bytes(out))
            crc = zlib_ng.crc32(raw_bytes(out), crc)
            if start + count >= self.size:
                member.conclude(member.sum(self.offset + self.nbytes, member.size, crc), self.name)
            yield out
