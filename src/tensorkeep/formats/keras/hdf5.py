"""One HDF5 file. h5py finds the datasets; those that are plain bytes, as Keras's are, are then read directly."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ... import dtypes
from ...dtypes import Array, DType
from ...errors import UnsupportedError, damaged, need, parsing
from ...stores import File
from ...tensor import Box, Shape, Tensor
from ...transfer import stored_tensor
from ...transfer.stored import check_shape
from ...tree import MAX_DEPTH
from ..containers.nearby import Nearby
from ..containers.zip import Member
from .feed import FILE_ATTRIBUTES, Feed

# deflate, shuffle, Fletcher-32, szip, n-bit, scale-offset and LZF. For any other, HDF5 would look for a plug-in.
_FILTERS = frozenset({1, 2, 3, 4, 5, 6, 32000})
_FLETCHER = 3
#: A dataset that is compressed, or that was never written to, may be this many times the size of its file.
_MOST_EXPANSION = 2000


class Hdf5:
    """`tree` has a dict for each group that holds a dataset, and `attributes` are those of the file."""

    def __init__(self, file: File, closers: list[Callable[[], object]]) -> None:
        self.h5py = need("h5py", "keras", f"Reading {file.place}")
        file.require(0, 96, "the HDF5 superblock")
        self.file = file
        self._seen: dict[int, Tensor | None] = {}
        self._types: dict[bytes, tuple[DType, bool]] = {}
        raw = Feed(file if isinstance(file, Member) else Nearby(file))
        with self.guard("the HDF5 structure"):
            self.handle = self.h5py.File(raw, "r")
            # HDF5 crashes if it is left to close a Python file after the interpreter has gone.
            closers.append(weakref.finalize(self, self.handle.close))
            raw.width = self.handle.id.get_create_plist().get_sizes()[1]
            self.tree = self._group(self.h5py.h5g.open(self.handle.id, b"/"), "", 0)
            self.attributes = {name: self._attribute(self.handle.id, name) for name in FILE_ATTRIBUTES}
        raw.indexing = False

    def guard(self, what: str) -> AbstractContextManager[None]:
        return parsing(self.file.place, what, OSError, RuntimeError, MemoryError, SystemError)

    def _refuse(self, name: str, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.file.place}: {name!r} {what}, which Keras does not write and tensorkeep does not follow. "
            "If you trust the file, copy its values into a plain HDF5 file."
        )

    def _group(self, group: Any, prefix: str, depth: int) -> dict[str, Any]:
        h5py, links, tree = self.h5py, list[tuple[bytes, int, int]](), {}
        if depth > MAX_DEPTH:
            raise ValueError(f"its groups are nested more than {MAX_DEPTH} deep")
        group.links.iterate(lambda name, info: links.append((name, info.type, info.u)), info=True)
        for raw_name, kind, address in links:
            key = raw_name.decode()
            name = prefix + key
            if kind != h5py.h5l.TYPE_HARD:
                raise self._refuse(name, "is a link to another path or file")
            if "/" in key:  # opening it would pass through other links, unchecked
                raise ValueError(f"the name {key!r} has a slash")
            if address in self._seen:
                if (tie := self._seen[address]) is None:
                    raise self._refuse(name, "is a second name for a group")
                tree[key] = tie
                continue
            self._seen[address] = None
            child = h5py.h5o.open(group, raw_name)
            if isinstance(child, h5py.h5d.DatasetID):
                tree[key] = self._seen[address] = self._dataset(child, name)
            elif isinstance(child, h5py.h5g.GroupID) and (below := self._group(child, name + "/", depth + 1)):
                tree[key] = below  # type: ignore[assignment]
        return tree

    def _attribute(self, owner: Any, name: str) -> str | None:
        """An attribute that is one text. Those of other kinds say nothing that is needed."""
        if not self.h5py.h5a.exists(owner, name.encode()):
            return None
        attribute = self.h5py.h5a.open(owner, name.encode())
        if attribute.shape != () or not isinstance(attribute.get_type(), self.h5py.h5t.TypeStringID):
            return None
        value = np.empty((), attribute.dtype)
        attribute.read(value)
        return bytes(value.item()).decode(errors="replace")

    def _type(self, dataset: Any, name: str) -> tuple[DType, bool]:
        """The dtype that h5py gives, and whether the file holds exactly that."""
        stored = dataset.get_type()
        key = stored.encode()
        if key not in self._types:
            dtype = stored.dtype
            if dtype.hasobject and not self.h5py.check_string_dtype(dtype):
                raise self._refuse(name, "holds references or sequences")
            if dtype.shape:
                raise self._refuse(name, "has arrays as its elements")
            same = dtype.kind == "V" and not dtype.names
            same = same or (dtype.byteorder != ">" and stored == self.h5py.h5t.py_create(dtype, logical=True))
            self._types[key] = np.dtype(dtype.str if dtype.kind != "V" else dtype), same and not dtype.hasobject
        return self._types[key]

    def _dataset(self, dataset: Any, name: str) -> Tensor:
        h5d, layout = self.h5py.h5d, dataset.get_create_plist()
        if layout.get_external_count() or layout.get_layout() == h5d.VIRTUAL:
            raise self._refuse(name, "takes its values from another file")
        dtype, exact = self._type(dataset, name)
        # HDF5 has no bfloat16, so Keras writes opaque bytes and names the type beside them.
        if dtype.kind == "V" and not dtype.names and (spelling := self._attribute(dataset, "dtype")):
            named = dtypes.parse(spelling)
            if named.itemsize != dtype.itemsize or not dtypes.is_number(named):
                raise ValueError(f"the elements of {name!r} cannot be {spelling!r}")
            dtype = named
        shape = dataset.shape
        shape = check_shape(self.file.place, name, dtype, (0,) if shape is None else shape)
        nbytes = math.prod(shape) * dtype.itemsize
        if not nbytes:
            return stored_tensor(self.file, 0, dtype, shape, name)
        stored = dataset.get_storage_size() if layout.get_layout() == h5d.CONTIGUOUS else 0
        if exact and stored:
            if stored != nbytes:
                raise ValueError(f"{name!r} has {stored:,} bytes, not the {nbytes:,} of its dtype and shape")
            if isinstance(self.file, Member):
                return self.file.tensor(dataset.get_offset(), dtype, shape, name)
            return stored_tensor(self.file, dataset.get_offset(), dtype, shape, name)
        filters = {layout.get_filter(index)[0] for index in range(layout.get_nfilters())}
        if filters - _FILTERS:
            raise self._refuse(name, "is compressed by an HDF5 plug-in")
        if nbytes > _MOST_EXPANSION * self.file.size:
            raise damaged(self.file.place, f"tensor {name!r} claims {nbytes:,} bytes, more than the file can hold")
        tensor = _Dataset(self, self.h5py.Dataset(dataset), dtypes.little_endian(dtype), shape, name)
        tensor.checked = _FLETCHER in filters or isinstance(self.file, Member)
        return tensor


class _Dataset(Tensor):
    """A dataset that only HDF5 can decode: chunked, compressed, converted or of strings."""

    def __init__(self, owner: Hdf5, dataset: Any, dtype: DType, shape: Shape, name: str) -> None:
        super().__init__(dtype, shape)
        self.owner, self.dataset, self.name = owner, dataset, name

    def read_box(self, box: Box, out: Array) -> None:
        self.owner.file.read(0, 1)  # says so if the checkpoint has been closed
        if isinstance(self.owner.file, Member):
            self.owner.file.verify()
        with self.owner.guard(f"tensor {self.name!r}"):
            values = np.asarray(self.dataset[box], object if dtypes.is_string(self.dtype) else None)
            out[...] = values.view(self.dtype) if values.dtype.kind == "V" else values
