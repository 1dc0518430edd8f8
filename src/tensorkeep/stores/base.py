"""What every store provides. Failures are `StorageError`s that name the place."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple, Self

from ..errors import ConflictError, DamagedCheckpointError, StorageError, damaged

#: Direct I/O needs file offsets, lengths and addresses to be multiples of this.
PAGE = 4096


class Info(NamedTuple):
    is_folder: bool
    size: int
    modified: float
    #: Equal only for the same stored bytes: an inode and its times, or an ETag.
    identity: object


class File(ABC):
    """One version of a file, open for ranged reads from any thread."""

    place: Place
    size: int

    @abstractmethod
    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill `out` completely, or raise `self.cut(...)`."""

    def read(self, offset: int = 0, count: int | None = None) -> bytes:
        """Exactly `count` bytes, or the rest of the file. The range is checked before anything is allocated."""
        count = self.size - offset if count is None else count
        self.require(offset, count)
        out = bytearray(count)
        self.read_into(offset, memoryview(out))
        return bytes(out)

    def is_cached(self, offset: int, count: int) -> bool:
        """Whether the range is in memory, where many small reads cost no more than one large one."""
        return False

    def cache(self, offset: int, count: int) -> bool:
        """Get a range ready for `read_into` in memory that other processes share. False if the store has none."""
        return self.place.local_path is not None

    def read_bulk(self, offset: int, count: int, scratch: memoryview) -> memoryview:
        """Read a range that is not cached, using a page-aligned buffer with two pages to spare."""
        self.read_into(offset, scratch[:count])
        return scratch[:count]

    def require(self, offset: int, count: int, what: str = "a read") -> None:
        if offset < 0 or count < 0 or offset + count > self.size:
            raise self.cut(offset + count, what)

    def cut(self, end: int, what: str = "a read") -> DamagedCheckpointError:
        return damaged(self.place, f"{what} ends at byte {end:,}, outside the file, which looks truncated")

    def close(self) -> None:  # noqa: B027 (most stores hold nothing open)
        """Let go of what the file holds open."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Writer(ABC):
    """A file being written. As a context manager it finishes on success and aborts on failure."""

    #: If not, each write must start where the last one ended.
    seekable = True

    @abstractmethod
    def write_at(self, offset: int, data: memoryview) -> None:
        """Write bytes that no other call covers. Fastest if `data`'s address is `offset` modulo PAGE."""

    @abstractmethod
    def finish(self) -> None:
        """Make the file durable."""

    @abstractmethod
    def abort(self) -> None:
        """Remove what was written. Never raises."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None:
                self.finish()
        except BaseException:
            self.abort()
            raise
        if kind is not None:
            self.abort()


class Place(ABC):
    """A path in a store, whether or not anything is there. `str(place)` is for messages."""

    #: Equal for two spellings of one place.
    key: str
    #: For the libraries that must open files themselves. None unless the place is on this machine.
    local_path: str | None = None
    #: Whether `swap` is one atomic step, which lets writers share a place without a lock.
    can_swap = False
    #: Stands in for a lock on an object store. It is called just before a write takes effect, and raises to stop it.
    #: The object store's places that are then reached from this one share it.
    guard: Callable[[], None] | None = None

    @property
    def has_lock_file(self) -> bool:
        """Whether someone holds this place's lock, or died holding it."""
        return False

    @property
    def is_link(self) -> bool:
        return False

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> Place: ...

    @abstractmethod
    def __truediv__(self, name: str) -> Place: ...

    @abstractmethod
    def info(self) -> Info | None:
        """None if nothing is there."""

    @abstractmethod
    def names(self) -> Sequence[str]:
        """The sorted names in a folder; none if there is no folder."""

    @abstractmethod
    def open(self, size: int | None = None) -> File:
        """Open a file. If its size is already known, the store is not touched until the first read."""

    @abstractmethod
    def create(self, size: int | None = None) -> Writer:
        """Write a file under a name that nothing has. Its name is durable after the folder's `sync`."""

    def create_like(self, model: Place, size: int | None = None) -> Writer:
        """`create`, with the permissions of `model` if the store has such things."""
        return self.create(size)

    @abstractmethod
    def replace(self, size: int | None = None) -> Writer:
        """Write a file that takes this name in one durable step when it is finished, and not before."""

    @abstractmethod
    def link(self, source: Place) -> None:
        """Give a file of this store a second name without rewriting it."""

    @abstractmethod
    def move(self, target: Place) -> None:
        """Durably rename a file or folder to a name that nothing has."""

    @abstractmethod
    def remove(self) -> None:
        """Remove a file, or a folder if it is empty. Nothing being there is no error."""

    @abstractmethod
    def make_folder(self) -> None:
        """Durably create the folder and its parents, unless they exist."""

    @abstractmethod
    def sync(self) -> None:
        """Make the names in this folder durable."""

    @abstractmethod
    def lock(self, *, wait: bool = True) -> AbstractContextManager[bool]:
        """Keep other holders of this place's lock out, until the block ends or the process dies.

        Yields False where the store cannot lock. Without `wait`, a held lock raises `ConflictError`.
        """

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def write(self, data: bytes) -> None:
        """Atomically replace the file."""
        with self.replace(len(data)) as writer:
            writer.write_at(0, memoryview(data))

    def swap(self, data: bytes, expected: Info | None) -> Info | None:
        """Replace the file if it is still as `info` found it, and describe the new one. If not, `ConflictError`.

        After any other error the write may have taken effect, or may yet.
        """
        found = self.info()
        if (found and found.identity) != (expected and expected.identity):
            raise ConflictError(f"{self} was replaced by another writer. Give each writer its own path.")
        self.write(data)
        return self.info()

    def discard(self, names: Collection[str]) -> None:
        """Remove these files of the folder, in any order, leaving those that cannot be removed."""
        for name in names:
            with suppress(StorageError):
                (self / name).remove()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}>"
