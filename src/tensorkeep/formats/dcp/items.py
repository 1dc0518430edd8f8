"""The items in a `.distcp` file. Each is a whole `torch.save` archive, of one shard or one plain value."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ... import dtypes, transfer
from ...dtypes import Array, DType
from ...errors import UnsupportedError, damaged, need, parsing
from ...stores import File, memory
from ...tensor import CHUNK, Box, Shape, Tensor
from ...transfer.stored import check_shape
from ...tree import Tree
from ..containers.nearby import Nearby
from ..containers.zip.member import MAGIC, MemberTensor
from ..source import Source
from ..torch import archive

_ZSTD = "stream.zstd/1"
_ZSTD_BEST_RATIO = 1 << 15
# A compressed item may expand to this much more than its tensor, or to 100 times its size.
_SLACK = 8 << 20


class Location(NamedTuple):
    path: str
    offset: int
    length: int
    transforms: tuple[str, ...]

    @classmethod
    def parse(cls, info: dict[str, Any]) -> Location:
        found = cls(
            info["relative_path"], info["offset"], info["length"], tuple(info.get("transform_descriptors") or ())
        )
        if [*map(type, found[:3])] != [str, int, int] or not {str}.issuperset(map(type, found.transforms)):
            raise ValueError("an item has an impossible place")
        return found


class Files:
    """The data files, once they are known to be there and long enough."""

    def __init__(self, source: Source, locations: Sequence[Location]) -> None:
        self.source = source
        self._files: dict[str, File] = {}
        self._room = 16 * len(locations) + 100_000
        used: Counter[str] = Counter()
        for location in locations:
            used[location.path] += location.length
        transfer.run(lambda path: self._files.__setitem__(path, Nearby(source.open_member(path))), list(used))
        for path, offset, length, transforms in locations:
            file = self._files[path]
            file.require(offset, length, "an item")
            if used[path] > file.size:
                raise damaged(file.place, "its items overlap")
            if transforms not in ((), (_ZSTD,)):
                raise UnsupportedError(
                    f"{source} was written through the extensions {list(transforms)!s:.200}, which are not known here. "
                    "Load it with torch and save it without them."
                )

    def count(self, shards: int) -> None:
        """Tensors could share one long list of shards, to make the work outgrow the file."""
        self._room -= shards
        if self._room < 0:
            raise damaged(self.source, "it lists many more shards than it stores")

    def load(self, location: Location, name: str, nbytes: int = 0) -> Tree:
        file, start, size = self._files[location.path], location.offset, location.length
        if location.transforms:
            file = _decompressed(file, location, name, nbytes + max(_SLACK, 100 * size))
            start, size = 0, file.size
        head = file.read(start, min(size, 9))
        if head[8:] == b"{" and not head.startswith(MAGIC):
            raise UnsupportedError(f"{file.place} was written as safetensors. Open it with format='safetensors'.")
        return archive.read(file, start, size).tree


def _decompressed(file: File, location: Location, name: str, most: int) -> File:
    zstd = need("zstandard", "compress", "Reading a compressed torch.distributed checkpoint")
    data = bytearray()
    with parsing(file.place, f"the compressed item {name!r}", zstd.ZstdError):
        stored = file.read(location.offset, location.length)
        reader = zstd.ZstdDecompressor().stream_reader(stored, read_across_frames=True)
        while part := reader.read(CHUNK):
            data += part
            if len(data) > most:
                raise ValueError(f"it expands past the limit of {most:,} bytes")
    result = memory.scratch(data).open()
    result.place = file.place
    return result


class Shard(Tensor):
    """An item that is opened only when it is read."""

    checked = prefers_whole = True
    #: The tensor that it is a piece of.
    whole: Tensor | None = None

    def __init__(self, dtype: DType, shape: Shape, files: Files, location: Location, name: str) -> None:
        super().__init__(dtype, check_shape(files.source, name, dtype, shape))
        self.files, self.location, self.name = files, location, name
        self._lock = threading.Lock()
        self._held: Tensor | None = None
        self._unread = 0
        if self.nbytes > location.length * (_ZSTD_BEST_RATIO if location.transforms else 1):
            raise damaged(files.source, f"a shard of {name!r} needs {self.nbytes:,} bytes but has {location.length:,}")

    def _stored(self, count: int) -> Tensor:
        """For a read of `count` elements. An item, which may be decompressed, is held until all of it is read."""
        with self._lock:
            if self._held is None:
                self._held, self._unread = self._open(), self.size
            tensor = self._held
            self._unread -= count
            if self._unread <= 0:
                self._held = None
            return tensor

    def _open(self) -> Tensor:
        tensor = self.files.load(self.location, self.name, self.nbytes)
        if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.shape) != (self.dtype, self.shape):
            expected = f"{dtypes.name(self.dtype)}{list(self.shape)}"
            raise damaged(self.files.source, f"a shard of {self.name!r} is not the {expected} that '.metadata' says")
        if not tensor.checked:
            self.checked = (self.whole or self).checked = False
        if isinstance(tensor, MemberTensor):
            tensor.name = self.name  # for errors, in place of the storage's number
        return tensor

    def read_flat(self, start: int, out: Array) -> None:
        self._stored(len(out)).read_flat(start, out)

    def read_box(self, box: Box, out: Array) -> None:
        self._stored(out.size).read_box(box, out)

    def chunks(self, count: int | None = None) -> Iterator[Array]:
        return self._stored(self.size).chunks(count)
