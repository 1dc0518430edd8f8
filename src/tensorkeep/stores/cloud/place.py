"""Paths on a server. There are no real folders: one exists while objects lie below it."""

from __future__ import annotations

import copy
import errno
import posixpath
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self

from ...errors import AccessError, ConflictError, NotFoundError, StorageError, UsageError
from .. import recall
from ..base import File, Info, Place, Writer
from .client import Client, Version
from .reader import RemoteFile
from .runtime import each
from .writer import Upload

#: The largest object that S3 copies in one request.
_LARGEST_COPY = 5 << 30


class _Look(NamedTuple):
    file: Info | None
    below: dict[str, Info] | StorageError

    def names(self) -> list[str]:
        if isinstance(self.below, StorageError):
            raise self.below
        return list(self.below)


class RemotePlace(Place):
    """What can be done without writing. `server` tells apart buckets of one name at different endpoints."""

    def __init__(self, client: Client, path: str, server: str = "") -> None:
        self.client, self._server = client, server
        self._point_at(path)

    def _point_at(self, path: str) -> None:
        self.path = posixpath.normpath("/" + path.lstrip("/"))[1:]
        self.key = f"{self._server} {self}"

    def _at(self, path: str) -> Self:
        place = copy.copy(self)
        place._point_at(path)
        return place

    def __str__(self) -> str:
        return self.client.url(self.path)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Self:
        return self._at(posixpath.dirname(self.path))

    def __truediv__(self, name: str) -> Self:
        return self._at(f"{self.path}/{name}")

    def _as_folder(self) -> Info:
        return Info(True, 0, 0.0, self.key)

    def open(self, size: int | None = None) -> File:
        return RemoteFile(self, self.client, self.path, size)

    def sync(self) -> None:
        pass

    def lock(self, *, wait: bool = True) -> AbstractContextManager[bool]:
        return nullcontext(False)


class ReadOnlyPlace(RemotePlace):
    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise AccessError(f"{self} can only be read. Save to a local path, or to s3://, gs:// or az://.", errno.EROFS)

    create = replace = link = move = remove = make_folder = _refuse


class ObjectPlace(RemotePlace):
    can_swap = True

    def _head(self) -> Info | None:
        reply = self.client.head(self.path) if self.path else None
        return reply.info if reply else None

    def _look(self, list_below: Callable[[str], dict[str, Info]]) -> _Look:
        """A key may be a file or a folder, so both are asked at once."""

        def below() -> dict[str, Info] | StorageError:
            try:
                return list_below(self.path)
            except UsageError:  # nothing can be under a name that is not valid
                return {}
            except StorageError as error:  # an object may be readable where listing is forbidden
                return error

        questions: list[Callable[[], Any]] = [self._head, below]
        return _Look(*each(lambda ask: ask(), questions))

    def _look_once(self) -> _Look:
        return recall.once(("look", self.key), lambda: self._look(self.client.children))

    def info(self) -> Info | None:
        beside = recall.known(("look", self.parent.key)) if self.path else None
        if beside and isinstance(beside.below, dict):
            listed: Info | None = beside.below.get(self.name)
            if listed is None or listed.is_folder:
                return listed and self._as_folder()
            # Google's listings lack the generation, and some servers' spell the ETag without its quotes.
            tag = listed.identity.e_tag if isinstance(listed.identity, Version) else None
            usable = self.client.kind == "S3Store" and tag is not None and tag.startswith('"')
            return listed if usable else recall.once(("head", self.key), self._head)
        look = self._look_once() if recall.is_remembering() else self._look(partial(self.client.descendants, all=False))
        if look.file and (look.file.size or not look.below or isinstance(look.below, StorageError)):
            return look.file
        return self._as_folder() if look.names() else None

    def names(self) -> list[str]:
        return self._look_once().names() if recall.is_remembering() else list(self.client.children(self.path))

    def _key(self) -> str:
        if not self.path:
            raise UsageError(f"{self} is a whole bucket. Add the name of a file to it.")
        return self.path

    def create(self, size: int | None = None) -> Writer:
        try:  # a multipart upload takes no condition, so the name is claimed first
            self.client.put(self._key(), b"", "create")
        except ConflictError:
            raise StorageError(f"{self} already exists. Choose another name.", errno.EEXIST) from None
        return Upload(self.client, self.path, size, self.guard, claimed=True)

    def replace(self, size: int | None = None) -> Writer:
        return Upload(self.client, self._key(), size, self.guard)

    def swap(self, data: bytes, expected: Info | None) -> Info:
        if self.guard:
            self.guard()
        mode = expected.identity if expected and isinstance(expected.identity, Version) else "create"
        return Info(False, len(data), time.time(), self.client.put(self._key(), data, mode))

    def _size(self) -> int:
        if found := self._head():
            return found.size
        raise NotFoundError(f"{self} does not exist. Check the path.", errno.ENOENT)

    def link(self, source: Place) -> None:
        assert isinstance(source, ObjectPlace)
        size = source._size()
        same_bucket = source._at("") == self._at("")
        if same_bucket and (size <= _LARGEST_COPY or self.client.kind != "S3Store"):
            self.client.copy(source.path, self._key())
            # Azure may answer before the copy is done, and shows an empty object until then.
            if self.client.kind != "AzureStore" or self._size() == size:
                return
            self.remove()
        with source.open(size) as file, self.replace(size) as writer:
            buffer = memoryview(bytearray(4 << 20))
            for offset in range(0, size, len(buffer)):
                file.read_into(offset, buffer[: size - offset])
                writer.write_at(offset, buffer[: size - offset])

    def move(self, target: Place) -> None:
        """Not one step here: everything is copied, and only then removed."""
        below = self.client.descendants(self.path)
        pairs = [(self / path, target / path) for path in below] or [(self, target)]
        each(lambda pair: pair[1].link(pair[0]), pairs)
        each(lambda pair: pair[0].remove(), pairs)

    def remove(self) -> None:
        if self.path:
            self.client.delete(self.path)

    def discard(self, names: Collection[str]) -> None:
        each(lambda name: Place.discard(self, [name]), names)

    def make_folder(self) -> None:
        pass
