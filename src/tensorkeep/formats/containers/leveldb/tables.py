"""Where the values of a LevelDB table lie. Its keys are inside its blocks, so finding them reads every block."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator

import numpy as np

from .... import transfer
from ....dtypes import BYTE, Array
from ....errors import damaged
from ....stores import File
from ....transfer import buffers
from .. import crc32c
from ..protobuf import Walker
from ..repeated import Span
from ..table import PLAIN, TRAILER, Handle, Table, walk
from .log import Entry

_STEP = 1 << 20


class _Compressed(File):
    """A block's contents, which stay in memory only while they are the last that some thread read."""

    def __init__(self, table: Table, block: Handle, last: threading.local) -> None:
        self.place, self._table, self._block, self._last = table.file.place, table, block, last
        self._lock = threading.Lock()
        self._held: weakref.ref[Array] | None = None
        self.size = len(self._contents())

    def _contents(self) -> Array:
        with self._lock:
            contents = self._held() if self._held else None
            if contents is None:
                contents = np.frombuffer(self._table.read_block(self._block), BYTE)
                self._held = weakref.ref(contents)
        self._last.contents = contents
        return contents

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset, len(out))
        buffers.copy(out, self._contents().data[offset : offset + len(out)])


def _verified_plain(table: Table, block: Handle) -> bool:
    """Check a block unless it is compressed, holding little of it at a time."""
    file, stop = table.file, block.offset + block.size + 1
    kind, stored = TRAILER.unpack(file.read(stop - 1, TRAILER.size))
    if kind == PLAIN:
        crc = 0
        with buffers.scratch() as buffer:
            for at in range(block.offset, stop, _STEP):
                part = buffer.data[: min(_STEP, stop - at)]
                file.read_into(at, part)
                crc = crc32c.update(part, crc)
        table.check(block, crc, stored)
    return bool(kind == PLAIN)


def entries(file: File) -> Iterator[Entry]:
    table = Table(file)
    plain: dict[Handle, bool] = {}
    transfer.run(lambda block: plain.__setitem__(block, _verified_plain(table, block)), table.blocks)
    walker, last = Walker(file), threading.local()
    for block in table.blocks:
        if plain[block]:
            yield from _block_entries(walker, block.offset, block.offset + block.size)
        else:
            contents = _Compressed(table, block, last)
            yield from _block_entries(Walker(contents), 0, contents.size)


def _block_entries(walker: Walker, at: int, stop: int) -> Iterator[Entry]:
    for key, start, end in walk(walker, at, stop):
        if len(key) < 8:
            raise damaged(walker.file.place, "an entry of one of its blocks is malformed")
        yield Entry(key[:-8], int.from_bytes(key[-7:], "little"), Span(walker.file, start, end) if key[-8] else None)
