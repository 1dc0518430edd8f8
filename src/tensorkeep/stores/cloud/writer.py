"""Uploading an object: in one request if it is small, and otherwise in parallel parts."""

from __future__ import annotations

import errno
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress

import numpy as np

from ...errors import CheckpointError, StorageError, UnsupportedError
from ..base import Writer
from .client import Client
from .runtime import PARALLEL, background

#: Up to here one request is quicker than the three steps of a multipart upload.
_SINGLE = 16 << 20
_PIECE = 4 << 20
_PART = 8 << 20
#: All the parts of an upload have one size, so a file of unknown length needs large ones.
_PART_OF_UNKNOWN = 32 << 20
_MOST_PARTS = 10_000
_IN_FLIGHT = 128 << 20


class Upload(Writer):
    """With `claimed`, an empty object holds the name meanwhile, which `abort` removes."""

    seekable = False

    def __init__(
        self, client: Client, key: str, size: int | None, guard: Callable[[], None] | None, *, claimed: bool = False
    ) -> None:
        self._client, self._key, self._guard, self._claimed = client, key, guard, claimed
        self._part = _PART_OF_UNKNOWN if size is None else max(_PART, -(-size // (_MOST_PARTS << 20)) << 20)
        self._large = size is not None and size > _SINGLE
        self._written = 0
        self._start = bytearray()
        #: Bytes for the upload's thread, and at last whether to complete it.
        self._pieces: queue.Queue[memoryview | bool] = queue.Queue(2)
        self._upload: Future[None] | None = None

    def write_at(self, offset: int, data: memoryview) -> None:
        if not data:
            return
        assert offset == self._written, "an object is written in order"
        self._written += len(data)
        if self._written > self._part * _MOST_PARTS:
            raise UnsupportedError(
                f"{self._client.url(self._key)} passes {self._part * _MOST_PARTS:,} bytes, the most for a file whose "
                "size is not known in advance. Use the native format or safetensors."
            )
        if self._upload is None:
            if not self._large and self._written <= _SINGLE:
                self._start += data
                return
            self._begin()
        for at in range(0, len(data), _PIECE):
            self._send(np.frombuffer(data[at : at + _PIECE], np.uint8).copy().data)

    def _begin(self) -> None:
        parallel = max(1, min(PARALLEL, _IN_FLIGHT // self._part))
        try:
            self._upload = background(lambda: self._client.put_parts(self._key, self._drain(), self._part, parallel))
        except RuntimeError:
            url = self._client.url(self._key)
            raise StorageError(f"Could not write {url}: no thread could be started.", errno.EAGAIN) from None
        if self._start:
            self._send(memoryview(self._start))
            self._start = bytearray()

    def _drain(self) -> Iterator[memoryview]:
        while isinstance(piece := self._pieces.get(), memoryview):
            yield piece
        if not piece:
            raise StorageError("The upload was given up.")

    def _send(self, piece: memoryview | bool) -> None:
        assert self._upload is not None
        while not self._upload.done():
            with suppress(queue.Full):
                return self._pieces.put(piece, timeout=0.05)
        self._upload.result()

    def finish(self) -> None:
        if self._guard:
            self._guard()
        if self._upload is not None:
            self._send(True)
            self._upload.result()
        else:
            self._client.put(self._key, self._start)

    def abort(self) -> None:
        if self._upload is not None:
            with suppress(CheckpointError):
                self._send(False)
            wait([self._upload])
        if self._claimed:
            with suppress(CheckpointError):
                self._client.delete(self._key)
