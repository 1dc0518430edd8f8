"""Writing a file from front to back while the disk works in the background."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Self, TypeAlias

from ..dtypes import Array
from ..stores import Writer
from ..tensor import CHUNK, LARGE, Tensor, raw_bytes
from . import buffers, progress, workers
from .stored import read_bytes

Update: TypeAlias = Callable[[memoryview, int], int]
_BATCH = 256 << 10


class Stream:
    """A write-only file object, which finishes its writer when the `with` block ends and aborts it on error.

    >>> with Stream(place.replace()) as out:
    ...     out.write(header)
    ...     crc = out.write_tensor(tensor, zlib.crc32)
    """

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._buffer = buffers.take()
        self._filled = 0
        self._offset = 0
        self._writes: deque[workers.Task[None]] = deque()

    def tell(self) -> int:
        return self._offset + self._filled

    def write(self, data: bytes | bytearray | memoryview) -> int:
        rest = memoryview(data).cast("B") if len(data) else memoryview(b"")
        total = len(rest)
        if total < LARGE and (end := self._filled + total) < CHUNK:
            self._buffer.data[self._filled : end] = rest
            self._filled = end
            return total
        while rest:
            part, rest = rest[: CHUNK - self._filled], rest[CHUNK - self._filled :]
            buffers.copy(self._buffer.data[self._filled : self._filled + len(part)], part)
            self._filled += len(part)
            if self._filled == CHUNK:
                self._send()
        return total

    def write_tensors(self, tensors: Iterable[Tensor], update: Update | None = None) -> list[int]:
        """As `write_tensor` on each, but small ones are fetched and written together."""
        values = []
        for batch in workers.batches(tensors, attrgetter("nbytes"), _BATCH):
            if len(batch) == 1:
                values.append(self.write_tensor(batch[0], update))
                continue
            parts = [memoryview(bytearray(tensor.nbytes)) if tensor.data is None else tensor.data for tensor in batch]
            read_bytes([(tensor, 0, part) for tensor, part in zip(batch, parts) if tensor.data is None])
            values += [update(part, 0) if update else 0 for part in parts]
            progress.advance(self.write(b"".join(parts)))
        return values

    def write_tensor(self, tensor: Tensor, update: Update | None = None, value: int = 0) -> int:
        """Write the raw C-order bytes. Returns their checksum if given `update`, such as `zlib.crc32`."""
        if (data := tensor.data) is not None:
            parts = (data[at : at + CHUNK] for at in range(0, len(data), CHUNK))
        else:
            parts = (raw_bytes(chunk) for chunk in tensor.chunks())
        for part in parts:
            if update:
                value = update(part, value)
            self.write(part)
            progress.advance(len(part))
        return value

    def flush(self) -> None:
        """Part of the file protocol. Nothing is durable until the block ends."""

    def _send(self) -> None:
        while len(self._writes) >= (workers.THREADS // 2 if self._writer.seekable else 1):
            self._writes.popleft().result()
        self._writes.append(workers.Task(partial(self._write, self._offset, self._buffer, self._filled)))
        self._buffer, self._offset, self._filled = buffers.take(), self.tell(), 0

    def _write(self, offset: int, buffer: Array, count: int) -> None:
        self._writer.write_at(offset, buffer.data[:count])
        buffers.give_back(buffer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None:
                while self._writes:
                    self._writes.popleft().result()
                self._write(self._offset, self._buffer, self._filled)
                self._writer.finish()
                return
        except BaseException:
            self._abort()
            raise
        self._abort()

    def _abort(self) -> None:
        for write in self._writes:
            write.wait()
        self._writer.abort()
