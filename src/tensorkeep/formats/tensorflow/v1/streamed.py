"""Large slices. Each ends its block, so unless that is compressed, its list can be read in place and in parts."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import suppress

from .... import transfer
from ....dtypes import Array
from ....errors import DamagedCheckpointError, damaged
from ....tensor import Tensor
from ...containers import crc32c, protobuf, repeated
from ...containers.table import PLAIN, TRAILER, Handle, Table, walk
from .. import protos

_LONGEST_ENDING = 1 << 18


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
        if kind != PLAIN or 4 * int.from_bytes(tail[:4], "little") > _LONGEST_ENDING:
            return None
        walker = protobuf.Walker(file)
        entries = walk(walker, at, at + size)
        if not entries or entries[-1][0] != self.key:
            return None
        _, start, end = entries[-1]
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
        if not self.type.is_raw:  # one pass checks the list and counts its runs, of which any can then be decoded
            listed, crc = repeated.Varints(repeated.Span(file, start, end), self.dtype, self.shape, self.name), before
            for run in listed.runs():
                crc = crc32c.update(run, crc)
            if crc != after:
                raise damaged(file.place, f"tensor {self.name!r} fails its checksum")
            return listed

        def update(data: memoryview, value: int) -> int:  # for `Checked`, whose sums start from zero
            return crc32c.update(data, value ^ before) ^ before

        raw = transfer.stored_tensor(file, start, self.dtype, self.shape, self.name)
        return transfer.Checked(raw, update, after ^ before, file.place, self.name)
