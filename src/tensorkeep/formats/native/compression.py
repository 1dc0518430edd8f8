"""Compressed data files: an ordinary data file cut into frames that are coded one by one, then their table."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from ... import dtypes, transfer
from ...dtypes import Array
from ...errors import damaged, parsing
from ...stores import File, Writer
from ...tensor import CHUNK, Tensor
from ...transfer import BLOCK, buffers
from ..safetensors.layout import MAX_HEADER, Layout
from . import planes
from .manifest import Compression

MAGIC = b"tensorkeep frames\n"
_ROW = np.dtype([(field, "<u8") for field in ("start", "length", "offset", "size", "checksum")])
# Frames of under a block are joined, and a frame that does not shrink grows only by its head.
_MOST_STORED = BLOCK + 64


def _float_width(tensor: Tensor) -> int:
    dtype = tensor.dtype
    width = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize if dtypes.is_float(dtype) else 0
    return width if width in (2, 4, 8) else 0


def _frames(runs: Sequence[tuple[Tensor, int, int]]) -> Iterator[tuple[int, int]]:
    """Each frame's length and float width: one block, or several small tensors of one width."""
    length = width = 0
    for tensor, start, stop in runs:
        own = _float_width(tensor)
        for at in range(start, stop, BLOCK):
            more = min(BLOCK, stop - at)
            if length and (own != width or length + more > BLOCK):
                yield length, width
                length = 0
            length, width = length + more, own
    yield length, width


def _encode(data: memoryview, frames: Iterator[tuple[int, int]]) -> list[tuple[int, bytes, int]]:
    coded, at = [], 0
    for length, width in frames:
        frame = b"".join(planes.encode(data[at : at + length], width))
        coded.append((length, frame, xxh3_64_intdigest(frame)))
        at += length
    return coded


def write(layout: Layout, writer: Writer) -> tuple[int, Compression]:
    """Returns the file's size, and how to read it."""
    rows: list[tuple[int, ...]] = []
    with transfer.Stream(writer) as out:

        def append(start: int, frames: list[tuple[int, bytes, int]]) -> int:
            for length, frame, checksum in frames:
                rows.append((start, length, out.tell(), len(frame), checksum))
                out.write(frame)
                start += length
            return start

        out.write(MAGIC)
        position, sums = layout.start, []
        tensors = list(layout.tensors.values())
        for frames, digests in transfer.map_blocks(tensors, lambda data, runs: _encode(data, _frames(runs))):
            position = append(position, frames)
            sums.append(digests)
        # The header comes last, because it holds the checksums.
        header = memoryview(layout.header(b"".join(sums)))
        append(0, _encode(header, ((min(BLOCK, len(header) - at), 0) for at in range(0, len(header), BLOCK))))
        table, offset = np.array(sorted(rows), _ROW).tobytes(), out.tell()
        out.write(table)
    return offset + len(table), Compression(layout.size, offset, xxh3_128_hexdigest(table))


class ExpandedFile(File):
    """Reads as the data file that was compressed, decoding only the frames that a range touches."""

    def __init__(self, file: File, compression: Compression) -> None:
        self.place, self.size = file.place, compression.size
        self.file, self.compression = file, compression
        self._lock = threading.Lock()
        self._table: Array | None = None
        table = file.size - compression.table
        if table > MAX_HEADER or not 0 < compression.size <= BLOCK * (table // _ROW.itemsize):
            raise damaged(file.place, "its recorded size does not fit its table of frames")

    def _rows(self, offset: int, count: int) -> list[tuple[int, int, int, int, int]]:
        with self._lock:
            if self._table is None:
                data = self.file.read(self.compression.table)
                if xxh3_128_hexdigest(data) != self.compression.checksum or self.file.read(0, len(MAGIC)) != MAGIC:
                    raise damaged(self.place, "its table of frames fails its checksum")
                table = np.frombuffer(data, _ROW)
                ends = np.cumsum(table["length"])
                sound = (ends - table["length"] == table["start"]).all() and ends[-1] == self.size
                if not sound or table["length"].max() > BLOCK or table["size"].max() > _MOST_STORED:
                    raise damaged(self.place, "its table of frames is malformed")
                self._table, self._starts = table, table["start"].astype(np.int64)
        first, last = np.searchsorted(self._starts, (offset, offset + count - 1), "right")
        return self._table[first - 1 : last].tolist()  # type: ignore[no-any-return]

    def is_cached(self, offset: int, count: int) -> bool:
        return self.file.is_cached(*self._rows(offset, count)[0][2:4])

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset, len(out))
        rows = self._rows(offset, len(out)) if out else []
        with buffers.scratch() as buffer:
            while rows:
                # As many neighbours as fit the buffer make one read.
                first, count, taken = rows[0][2], 0, 0
                while taken < len(rows) and rows[taken][2] == first + count and count + rows[taken][3] <= CHUNK:
                    count, taken = count + rows[taken][3], taken + 1
                if self.file.is_cached(first, count):
                    self.file.read_into(first, stored := buffer.data[:count])
                else:
                    stored = self.file.read_bulk(first, count, buffer.data)
                for start, length, at, size, checksum in rows[:taken]:
                    self._expand(stored[at - first : at - first + size], checksum, start - offset, length, out)
                del rows[:taken]

    def _expand(self, frame: memoryview, checksum: int, at: int, length: int, out: memoryview) -> None:
        """Decode a frame that starts at `at` in `out`, and may stick out at either end."""
        if xxh3_64_intdigest(frame) != checksum:
            raise damaged(self.place, "a compressed block fails its checksum")
        within = at >= 0 and at + length <= len(out)
        whole = out[at : at + length] if within else memoryview(bytearray(length))
        with parsing(self.place, "a compressed block", planes.library().ZstdError), buffers.scratch() as work:
            planes.decode(frame, whole, work)
        if not within:
            out[max(at, 0) : at + length] = whole[max(-at, 0) : len(out) - at]
