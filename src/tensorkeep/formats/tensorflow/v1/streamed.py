"""Large slices. Each ends its block, so unless that is compressed, its list can be read in place and in parts."""

from __future__ import annotations

import bisect
import threading
from collections.abc import Iterator
from contextlib import suppress

from .... import transfer
from ....dtypes import Array
from ....errors import DamagedCheckpointError, damaged, parsing
from ....stores import File
from ....tensor import Tensor
from ....transfer import buffers
from ...containers import crc32c, protobuf, varint
from ...containers.table import PLAIN, TRAILER, Handle, Table
from .. import protos

_RUN = 1 << 18


class Slice(Tensor):
    """Finds its list when first read. Where that fails, `whole` reads the block, and reports any damage."""

    checked = True

    def __init__(self, table: Table, block: Handle, key: bytes, type: protos.Type, name: str, whole: Tensor) -> None:
        super().__init__(whole.dtype, whole.shape)
        self.table, self.block, self.key, self.type, self.name, self.whole = table, block, key, type, name, whole
        self.prefers_whole = type.is_raw
        self._lock = threading.Lock()
        self._tensor: Tensor | None = None

    def read_flat(self, start: int, out: Array) -> None:
        self._found().read_flat(start, out)

    def chunks(self, count: int | None = None) -> Iterator[Array]:
        return self._found().chunks(count)

    def _found(self) -> Tensor:
        with self._lock:
            if self._tensor is None:
                found = None
                with suppress(DamagedCheckpointError):
                    found = self._locate()
                self._tensor = self.whole if found is None else self._stream(*found)
            return self._tensor

    def _locate(self) -> tuple[int, int, int, int] | None:
        """The range of the packed list, and what the block's checksum is before it and must be after it."""
        file, (at, size) = self.table.file, self.block
        tail = file.read(at + size - 4, 4 + TRAILER.size)
        kind, stored = TRAILER.unpack(tail[4:])
        end = at + size - 4 - 4 * int.from_bytes(tail[:4], "little")
        if kind != PLAIN or not at < end or at + size - end > _RUN:
            return None
        walker, key, start = protobuf.Walker(file), b"", at
        while at < end:
            shared, at = walker.varint(at)
            fresh, at = walker.varint(at)
            length, start = walker.varint(at)
            if shared + fresh > _RUN:
                return None
            key = key[:shared] + walker.read(start, start + fresh)
            start += fresh
            at = start + length
        if key != self.key or at != end:
            return None
        for number in (2, 3, self.type.field):  # the slice, its TensorProto, its list
            field = next((field for field in walker.fields(start, end) if field.number == number), None)
            if field is None or field.wire != protobuf.BYTES or field.stop != end:
                return None
            start = field.start
        if self.type.is_raw and end - start != self.nbytes:
            return None
        before = crc32c.update(walker.read(self.block.offset, start))
        after = crc32c.rewind(file.read(end, self.block.offset + size + 1 - end), crc32c.unmask(stored))
        return start, end, before, after

    def _stream(self, start: int, end: int, before: int, after: int) -> Tensor:
        file = self.table.file
        if not self.type.is_raw:
            return _Varints(self, file, start, end, before, after)

        def update(data: memoryview, value: int) -> int:  # for `Checked`, whose sums start from zero
            return crc32c.update(data, value ^ before) ^ before

        raw = transfer.stored_tensor(file, start, self.dtype, self.shape, self.name)
        return transfer.Checked(raw, update, after ^ before, file.place, self.name)


class _Varints(Tensor):
    """One pass checks the list and notes how many values precede each run of it. Then any run can be decoded."""

    def __init__(self, slice: Slice, file: File, start: int, end: int, crc: int, expected: int) -> None:
        super().__init__(slice.dtype, slice.shape)
        self.file, self.what = file, f"tensor {slice.name!r}"
        self.offsets, self.counts = [start], [0]
        with buffers.scratch() as buffer, parsing(file.place, self.what):
            while (at := self.offsets[-1]) < end:
                data = buffer.data[: min(8 * _RUN, end - at)]
                file.read_into(at, data)
                while data and (len(data) >= _RUN or self.offsets[-1] + len(data) == end):
                    run = data[: varint.whole(data[:_RUN]) or _RUN]
                    crc, data = crc32c.update(run, crc), data[len(run) :]
                    self.offsets.append(self.offsets[-1] + len(run))
                    self.counts.append(self.counts[-1] + varint.count(run))
        if crc != expected:
            raise damaged(file.place, f"{self.what} fails its checksum")
        if self.counts[-1] != self.size:
            raise damaged(file.place, f"{self.what} has {self.counts[-1]:,} values, not {self.size:,}")

    def read_flat(self, start: int, out: Array) -> None:
        def decode(run: int) -> None:
            data = self.file.read(self.offsets[run], self.offsets[run + 1] - self.offsets[run])
            first = self.counts[run] - start
            with parsing(self.file.place, self.what):
                values = varint.decode_array(data, self.dtype)[max(0, -first) : len(out) - first]
                out[max(0, first) : self.counts[run + 1] - start] = values

        runs = range(bisect.bisect_right(self.counts, start) - 1, bisect.bisect_left(self.counts, start + len(out)))
        transfer.run(decode, runs, transfer.workers.CORES)
