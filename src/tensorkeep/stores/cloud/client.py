"""The requests that a remote store is asked, one method each."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from ...errors import ConflictError, NotFoundError, UsageError
from ..base import Info
from .failures import TransportError, reporting
from .runtime import obstore

R = TypeVar("R")

#: obstore retries most failures itself. These tries are for the rest: cut replies and conditional puts.
TRIES = 3
#: Each object that we write carries a random mark under this name, to tell whose write took effect.
_MARK = "tensorkeep"


class Version(NamedTuple):
    e_tag: str | None
    #: Only Google's conditions go by this, the object's generation.
    version: str | None


class Reply(NamedTuple):
    info: Info
    attributes: dict[str, str]
    body: Iterator[memoryview]


def _setting(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise UsageError(f"{name} must be a whole number, not {text!r}.")
    return int(text)


def _persist(request: Callable[[], R]) -> R:
    for _ in range(TRIES - 1):
        with suppress(TransportError):
            return request()
    return request()


class Client:
    """A bucket or a web server. `root` is its URL without secrets, and a key is a path below that."""

    def __init__(self, root: str, kind: str, address: str, options: dict[str, Any], **arguments: Any) -> None:
        self.root, self.kind = root, kind
        # obstore's 30 s would cut off a part that shares a slow link with fifteen others.
        timeout = timedelta(seconds=_setting("TENSORKEEP_TIMEOUT", 120))
        self._address = address
        self._arguments = {
            "client_options": {"timeout": timeout, **options},
            "retry_config": {"max_retries": _setting("TENSORKEEP_RETRIES", 10), "retry_timeout": timedelta(minutes=5)},
            **arguments,
        }
        # By process and address, because a forked child cannot use its parent's.
        self._stores: dict[tuple[int, str], Any] = {}

    def url(self, key: str) -> str:
        return f"{self.root}/{key}" if key else self.root

    def _store(self, address: str) -> Any:
        slot = (os.getpid(), address)
        if slot not in self._stores:
            build = getattr(obstore().store, self.kind)
            self._stores[slot] = reporting(self.root, "connect to", lambda: build(address, **self._arguments))
        return self._stores[slot]

    def _route(self, key: str) -> tuple[Any, str]:
        """The obstore store that holds a key, and its path there."""
        return self._store(self._address), key

    def _ask(self, key: str, doing: str, request: Callable[[Any, str], R]) -> R:
        store, path = self._route(key)
        return reporting(self.url(key), doing, lambda: request(store, path))

    def _version(self, meta: dict[str, Any]) -> Version:
        return Version(meta["e_tag"], meta["version"] if self.kind == "GCSStore" else None)

    def _info(self, meta: dict[str, Any]) -> Info:
        return Info(False, meta["size"], meta["last_modified"].timestamp(), self._version(meta))

    def get(self, key: str, **options: Any) -> Reply:
        result = self._ask(key, "read", lambda store, path: store.get(path, options=options))
        info, attributes = self._info(result.meta), result.attributes

        def body() -> Iterator[memoryview]:
            stream = result.stream(512 << 10)  # small enough to be copied on while in the CPU's cache
            while part := reporting(self.url(key), "read", lambda: next(stream, None)):
                yield memoryview(part)

        return Reply(info, attributes, body())

    def head(self, key: str) -> Reply | None:
        with suppress(NotFoundError, UsageError):  # nothing can be under a name that is not valid
            return self.get(key, head=True)
        return None

    def _list(self, key: str, request: Callable[[Any, str], dict[str, Info]]) -> dict[str, Info]:
        prefix = key and key + "/"
        try:
            found = _persist(lambda: self._ask(key, "list", request))
        except NotFoundError:
            return {}
        # Consoles mark a folder with an empty object of the folder's own name.
        return {path.removeprefix(prefix): found[path] for path in sorted(found) if path.startswith(prefix)}

    def children(self, key: str) -> dict[str, Info]:
        def request(store: Any, path: str) -> dict[str, Info]:
            found = store.list_with_delimiter(path)
            files = {meta["path"]: self._info(meta) for meta in found["objects"]}
            # Azure's hierarchical accounts, and some tools, keep an empty object for each folder.
            folders = [name for name in found["common_prefixes"] if name not in files or not files[name].size]
            return files | {name: Info(True, 0, 0.0, self.url(name)) for name in folders}

        return self._list(key, request)

    def descendants(self, key: str, *, all: bool = True) -> dict[str, Info]:
        """The objects below a key by their relative paths, or only the first few."""

        def request(store: Any, path: str) -> dict[str, Info]:
            stream = store.list(path, chunk_size=2)
            return {meta["path"]: self._info(meta) for meta in (stream.collect() if all else next(stream, []))}

        return self._list(key, request)

    def _put(self, key: str, data: object, mark: str, **options: Any) -> Version:
        """A put whose reply is lost looks like a failure, or like a conflict once retried, so look who won."""
        try:
            result = self._ask(key, "write", lambda store, at: store.put(at, data, attributes={_MARK: mark}, **options))
        except (TransportError, ConflictError, NotFoundError):
            found = self.head(key)
            if found is None or found.attributes.get(_MARK) != mark:
                raise
            assert isinstance(found.info.identity, Version)
            return found.info.identity
        return self._version(result)

    def put(self, key: str, data: object, mode: str | Version = "overwrite") -> Version:
        """Write in one request: regardless, only to `create`, or only over a version."""
        mark = os.urandom(12).hex()
        condition = mode if isinstance(mode, str) else {name: part for name, part in mode._asdict().items() if part}
        try:
            return _persist(lambda: self._put(key, data, mark, mode=condition, use_multipart=False))
        except TransportError as error:
            raise TransportError(f"{error} Whether the write took effect is not known.", error.errno) from None

    def put_parts(self, key: str, pieces: Iterable[object], part_size: int, parallel: int) -> None:
        """A multipart upload, which obstore aborts if `pieces` raises."""
        self._put(key, pieces, os.urandom(12).hex(), chunk_size=part_size, max_concurrency=parallel)

    def copy(self, source: str, target: str) -> None:
        self._ask(source, "copy", lambda store, path: store.copy(path, target))

    def delete(self, key: str) -> None:
        with suppress(NotFoundError):
            _persist(lambda: self._ask(key, "remove", lambda store, path: store.delete(path)))
