"""Ranged reads of a remote file, in few requests whatever the pattern of reading."""

from __future__ import annotations

import errno
import os
import tempfile
import threading
import weakref
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import IO

import numpy as np

from ...errors import ConflictError, NotFoundError
from .. import recall
from ..base import File, Info, Place
from .client import TRIES, Client
from .failures import NoRangesError, RangeError, TransportError, reporting
from .runtime import background, each, settle

#: The least that a request asks for. Where small reads follow each other, it doubles up to the most.
_LEAST = 64 << 10
_MOST = 4 << 20
#: A read of this size is worth a request of its own, straight into its destination.
_LARGE = 1 << 20
#: The requests that run ahead of sequential reads, shared among the threads that are reading.
_AHEAD = 12
_CACHE_BYTES = 96 << 20
_CACHE_SPANS = 256


@dataclass(eq=False)
class _Span:
    """A range of a file that has been fetched, or is on its way."""

    file: object
    start: int
    end: int
    data: Future[memoryview] = field(default_factory=Future)


class _Cache:
    """One for the process, so that memory does not grow with the number of open files. Hold `lock` to use it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.spans: list[_Span] = []  # the last used comes last
        self.readers = 0

    def find(self, file: object, offset: int) -> _Span | None:
        for span in reversed(self.spans):
            if span.file is file and span.start <= offset < span.end:
                self.spans.remove(span)
                self.spans.append(span)
                return span
        return None

    def add(self, file: object, start: int, end: int) -> _Span:
        self.spans.append(span := _Span(file, start, end))
        while len(self.spans) > _CACHE_SPANS or sum(each.end - each.start for each in self.spans) > _CACHE_BYTES:
            del self.spans[0]
        return span

    def drop(self, file: object, span: _Span | None = None) -> None:
        self.spans = [each for each in self.spans if each.file is not file or span not in (None, each)]


_cache = _Cache()
if hasattr(os, "register_at_fork"):  # what was on its way will never arrive in the child
    os.register_at_fork(after_in_child=partial(_Cache.__init__, _cache))


def _copy(target: memoryview, source: memoryview) -> None:
    if len(source) < _LEAST:
        target[:] = source
    else:  # NumPy lets go of the GIL
        np.frombuffer(target, np.uint8)[:] = np.frombuffer(source, np.uint8)


class RemoteFile(File):
    """Every reply must describe the same version as the first, so two saves are never mixed."""

    def __init__(self, place: Place, client: Client, key: str, size: int | None) -> None:
        self.place, self._client, self._key = place, client, key
        self._token = object()
        self._info: Info | None = None
        self._thread = threading.local()
        self._spool: IO[bytes] | None = None
        self._spooling = threading.Lock()
        if size is None:  # the reply to a first read says how long the file is
            first, self._info = recall.once(("start", place.key), lambda: (self._fetch_new(0, _LEAST), self._info))
            assert self._info is not None
            size = self._info.size
            with _cache.lock:
                _cache.add(self._token, 0, len(first)).data.set_result(first)
        self.size = size

    def _pin(self, info: Info) -> None:
        self._info = self._info or info
        if (info.identity, info.size) != (self._info.identity, self._info.size):
            raise self._replaced()

    def _replaced(self) -> ConflictError:
        recall.forget()
        return ConflictError(f"{self.place} was replaced or removed while it was being read. Try again.")

    def _fetch(self, offset: int, out: memoryview) -> int:
        """Fill `out` as far as the file goes, and say how far that is."""
        done, tries = 0, TRIES
        while self._spool is None:
            before = done
            try:
                reply = self._client.get(self._key, range=(offset + done, offset + len(out)))
                self._pin(reply.info)
                wanted = min(len(out), reply.info.size - offset)
                for part in reply.body:
                    part = part[: wanted - done]
                    _copy(out[done : done + len(part)], part)
                    done += len(part)
                if done == wanted:
                    return done
                raise TransportError(f"Could not read {self.place}: the server's replies are cut short.", errno.EIO)
            except TransportError:
                tries -= done == before
                if not tries:
                    raise
            except RangeError:
                self._pin(self._client.get(self._key, head=offset > 0).info)
                return done
            except NoRangesError:
                self._download()
            except NotFoundError:
                if self._info is None:
                    recall.forget()
                    raise
                raise self._replaced() from None
        with self._spooling:
            self._spool.seek(offset)
            return int(self._spool.readinto(out))  # type: ignore[attr-defined]

    def _download(self) -> None:
        """From a server that knows no ranges, the whole file goes to a temporary one."""
        with self._spooling:
            if self._spool is None:
                reply = self._client.get(self._key)
                self._pin(reply.info)
                spool = tempfile.SpooledTemporaryFile(_MOST)  # noqa: SIM115
                weakref.finalize(self, spool.close)
                for part in reply.body:
                    reporting(self.place, "keep a temporary copy of", partial(spool.write, part))
                self._spool = spool

    def _fetch_new(self, start: int, end: int) -> memoryview:
        data = np.empty(end - start, np.uint8).data
        return data[: self._fetch(start, data)]

    def _fetch_exactly(self, offset: int, out: memoryview) -> None:
        if self._fetch(offset, out) < len(out):
            raise self.cut(offset + len(out))

    def _window(self, offset: int, count: int) -> tuple[int, int]:
        """What to fetch for a small read."""
        if offset >= self.size - _LEAST:  # an index at the end is read backwards
            return max(0, self.size - _LEAST), self.size
        behind = _cache.find(self._token, offset - 1) or _cache.find(self._token, offset - _LEAST // 2)
        length = _LEAST if behind is None else min(_MOST, 2 * (behind.end - behind.start))
        return offset, min(self.size, offset + max(length, count))

    def _read_ahead(self, offset: int, end: int) -> None:
        """Fetch beyond a thread's reads once they have followed each other for long, and the more, the longer."""
        last, run = getattr(self._thread, "state", (0, 0))
        run = run + end - offset if 0 <= offset - last < _LEAST else 0
        self._thread.state = end, run
        if run < 2 * _MOST or self._spool is not None:
            return
        with _cache.lock:
            stop = min(self.size, end + _MOST * min(run // _MOST - 1, _AHEAD // max(1, _cache.readers)))
            while end < stop:
                if (span := _cache.find(self._token, end)) is None:
                    span = _cache.add(self._token, end, min(self.size, end + _MOST))
                    try:
                        background(partial(self._fill, span))
                    except RuntimeError:  # at the thread limit
                        return _cache.drop(self._token, span)
                end = span.end

    def _fill(self, span: _Span) -> None:
        settle(span.data, lambda: self._fetch_new(span.start, span.end))
        if span.data.exception():  # so that the next read tries again
            with _cache.lock:
                _cache.drop(self._token, span)

    def _read_some(self, offset: int, out: memoryview) -> int:
        with _cache.lock:
            span = found = _cache.find(self._token, offset)
            if span is None and len(out) < _LARGE:
                span = _cache.add(self._token, *self._window(offset, len(out)))
        if span is None:
            step = _MOST if len(out) > 2 * _MOST else len(out)
            each(lambda at: self._fetch_exactly(offset + at, out[at : at + step]), range(0, len(out), step))
            return len(out)
        if found is None:
            self._fill(span)
        data = span.data.result()[offset - span.start :][: len(out)]
        if not data:
            raise self.cut(offset + len(out))
        _copy(out[: len(data)], data)
        return len(data)

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset, len(out))
        with _cache.lock:
            _cache.readers += 1
        try:
            self._read_ahead(offset, offset + len(out))
            while out:
                count = self._read_some(offset, out)
                offset, out = offset + count, out[count:]
        finally:
            with _cache.lock:
                _cache.readers -= 1

    def close(self) -> None:
        with _cache.lock:
            _cache.drop(self._token)
