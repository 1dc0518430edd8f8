"""Writing a zip archive from front to back, so that it can go to any store."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from zlib_ng import zlib_ng

from ....stores import Writer
from ....tensor import CHUNK, Tensor, raw_bytes
from ....transfer import Stream, ordered, progress
from . import END, END64, FULL, LOCATOR, UTF8
from .member import LOCAL, MAGIC

# Unlike the reader's, this has the time of day and the date, which is always 1980-01-01.
_ENTRY = struct.Struct("<4s6HIIIHHHHHII")
_DATE = 0x21
_TRAILER = 0x8  # the CRC follows the data
_SMALL = 1 << 16
#: From this size on a member has 64-bit sizes. It leaves room for data that grows when deflated.
_WIDE = 0xFF000000
_END_OF_DEFLATE = b"\3\0"


class ZipWriter:
    def __init__(self, out: Stream) -> None:
        self._out = out
        self._entries: list[bytes] = []

    def add(self, name: str, head: bytes = b"", tensor: Tensor | None = None, *, deflate: bool = False) -> None:
        """A member that holds `head` and then the tensor's raw bytes. It starts at a multiple of 64."""
        out, raw, position = self._out, name.encode(), self._out.tell()
        size = stored = len(head) + (0 if tensor is None else tensor.nbytes)
        if tensor is not None and size <= _SMALL:
            head += raw_bytes(tensor.read()) if tensor.data is None else tensor.data
            progress.advance(tensor.nbytes)
            tensor = None
        crc, wide, method = zlib_ng.crc32(head), size >= _WIDE, 8 * deflate
        flags, version = UTF8 | (_TRAILER if deflate or tensor is not None else 0), 45 if wide else 20

        # Sizes are given wherever they are known, for the readers that never look at the directory.
        known = 0 if deflate else size
        extra = struct.pack("<HHQQ", 1, 16, known, known) if wide else b""
        padding = -(position + LOCAL.size + len(raw) + len(extra) + 4) % 64
        extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
        numbers = (0 if flags & _TRAILER else crc, *[FULL if wide else known] * 2, len(raw), len(extra))
        out.write(LOCAL.pack(MAGIC, version, flags, method, 0, _DATE, *numbers) + raw + extra)
        if deflate:
            crc, stored = self._deflate(head, tensor)
        else:
            out.write(head)
            if tensor is not None:
                crc = out.write_tensor(tensor, zlib_ng.crc32, crc)
        if flags & _TRAILER:
            out.write(struct.pack("<4sIQQ" if wide else "<4sIII", b"PK\7\x08", crc, stored, size))

        extra = b""
        if wide or position >= FULL:
            extra, version = struct.pack("<HHQQQ", 1, 24, size, stored, position), 45
            size = stored = position = FULL
        fields = (crc, stored, size, len(raw), len(extra), 0, 0, 0, 0, position)
        self._entries.append(_ENTRY.pack(b"PK\1\2", version, version, flags, method, 0, _DATE, *fields) + raw + extra)

    def _deflate(self, head: bytes, tensor: Tensor | None) -> tuple[int, int]:
        """Parts that are deflated apart, in parallel, and end on a byte, join into one stream."""
        crc, start = 0, self._out.tell()
        parts = itertools.chain([memoryview(head)], map(raw_bytes, () if tensor is None else tensor.chunks()))
        each = ordered if tensor is not None and tensor.nbytes > CHUNK else map
        for data, part_crc, size in each(_deflated, parts):
            self._out.write(data)
            crc = zlib_ng.crc32_combine(crc, part_crc, size)
        self._out.write(_END_OF_DEFLATE)
        progress.advance(0 if tensor is None else tensor.nbytes)
        return crc, self._out.tell() - start

    def _finish(self) -> None:
        out, count, offset = self._out, len(self._entries), self._out.tell()
        size = out.write(b"".join(self._entries))
        if count >= 0xFFFF or offset + size >= FULL:
            out.write(END64.pack(b"PK\6\6", END64.size - 12, 45, 45, 0, 0, count, count, size, offset))
            out.write(LOCATOR.pack(b"PK\6\7", 0, offset + size, 1))
        out.write(END.pack(b"PK\5\6", 0, 0, *[min(count, 0xFFFF)] * 2, min(size, FULL), min(offset, FULL), 0))


def _deflated(data: memoryview) -> tuple[bytes, int, int]:
    encoder = zlib_ng.compressobj(wbits=-15)
    return encoder.compress(data) + encoder.flush(zlib_ng.Z_SYNC_FLUSH), zlib_ng.crc32(data), len(data)


@contextmanager
def write_zip(writer: Writer) -> Iterator[ZipWriter]:
    """The archive is finished when the block ends, and abandoned on error."""
    with Stream(writer) as out:
        archive = ZipWriter(out)
        yield archive
        archive._finish()
