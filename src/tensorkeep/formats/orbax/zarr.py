"""One array in zarr 2 or 3: a grid of chunks, each compressed as a whole."""

from __future__ import annotations

import codecs
import functools
import itertools
import math
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from ... import dtypes
from ...dtypes import Array, DType
from ...errors import damaged, parsing
from ...lazy import DecodedTensor, Window
from ...tensor import Box, Shape, Tensor, empty, view_of
from ...transfer import workers
from ...transfer.runs import Runs
from ...transfer.stored import check_shape
from . import frames
from .values import Span, fetch, length_of, tensorstore

# zstd shrinks a run of one value 32,768 times at most.
_MOST_EXPANSION = 1 << 16
#: The most bytes of one array that may be absent, in old checkpoints that left out chunks of zeros.
_MOST_FILLED = 1 << 36
# A frame that is being streamed holds a few megabytes.
_MOST_OPEN = 32
# Each decoding holds several copies of a chunk, so no more run than there are cores to run them.
_decoding = threading.Semaphore(workers.CORES)


class Grid(NamedTuple):
    driver: str
    #: The key and the text of the array's description.
    key: str
    text: bytes
    dtype: DType
    shape: Shape
    chunk: Shape
    #: What a chunk's key starts with, and what stands between its indices.
    prefix: tuple[str, ...]
    separator: str
    #: Whether each chunk is one zstd frame of little-endian elements in C order, and none overhangs the array.
    framed: bool

    def key_of(self, index: tuple[int, ...]) -> str:
        return self.separator.join((*self.prefix, *map(str, index))) or "0"

    def indices(self, box: Box) -> Iterator[tuple[int, ...]]:
        return itertools.product(*(range(s.start // side, -(-s.stop // side)) for s, side in zip(box, self.chunk)))


@functools.lru_cache(maxsize=256)
def _grid(key: str, text: bytes) -> Grid:
    fields: dict[str, Any] = msgspec.json.decode(text, type=dict)
    if key == ".zarray":
        driver, spelling, chunk = "zarr", fields["dtype"], fields["chunks"]
        prefix, separator = False, fields.get("dimension_separator") or "."
    else:
        driver, spelling, chunk = "zarr3", fields["data_type"], fields["chunk_grid"]["configuration"]["chunk_shape"]
        encoding = msgspec.convert(fields["chunk_key_encoding"], dict)
        prefix = encoding["name"] == "default"
        separator = dict(encoding.get("configuration", {})).get("separator", "/" if prefix else ".")
    dtype = dtypes.little_endian(dtypes.parse(msgspec.convert(spelling, str)))
    shape, chunk = msgspec.convert([fields["shape"], chunk], tuple[tuple[int, ...], tuple[int, ...]])
    if not dtypes.is_number(dtype) or len(chunk) != len(shape) or min(chunk, default=1) < 1 or separator not in "./":
        raise ValueError("its dtype or its grid of chunks is impossible")
    framed = (
        driver == "zarr"
        and dict(fields.get("compressor") or {}).get("id") == "zstd"
        and (fields.get("order"), fields.get("filters")) == ("C", None)
        # Types narrower than a byte are spelt by name, and TensorStore may pad them differently.
        and (spelling[0] in "<|" or spelling.startswith(("bfloat16", "float8")))
        and not any(length % side for length, side in zip(shape, chunk))
    )
    return Grid(driver, key, text, dtype, shape, chunk, ("c",) if prefix else (), separator, framed)


class ZarrTensor(Tensor):
    prefers_whole = True

    def __init__(self, values: Mapping[str, Span | bytes], where: object, name: str, *, complete: bool) -> None:
        """`complete` says that the writer stored every chunk, so that a missing one is damage and not zeros."""
        self.values, self.where, self.name = values, where, name
        key = ".zarray" if ".zarray" in values else "zarr.json"
        if key not in values:
            raise damaged(where, f"tensor {name!r} is missing")
        with parsing(where, f"the description of tensor {name!r}", msgspec.MsgspecError):
            self.grid = grid = _grid(key, fetch(values[key]).removeprefix(codecs.BOM_UTF8))
        super().__init__(grid.dtype, check_shape(where, name, grid.dtype, grid.shape))
        self.whole = tuple(slice(0, length) for length in self.shape)
        self.framed = self._check_chunks(complete) and grid.framed and frames.is_available()
        self.checked = all(isinstance(value, bytes) for value in values.values())

    def _check_chunks(self, complete: bool) -> bool:
        """Whether all are there."""
        grid, values = self.grid, self.values
        count = math.prod(-(-length // side) for length, side in zip(self.shape, grid.chunk))
        if not count:
            return False
        present = count < len(values) and all(grid.key_of(index) in values for index in grid.indices(self.whole))
        if not present and (complete or self.nbytes > _MOST_FILLED or count > 1 << 24):
            raise damaged(self.where, f"some of the {count:,} chunks of tensor {self.name!r} are missing")
        least = math.prod(grid.chunk) * self.dtype.itemsize // _MOST_EXPANSION
        # TensorStore allocates a whole chunk before it decodes one, and aborts the process if it cannot.
        if any(length_of(value) <= least for key, value in values.items() if key[0] in "c0123456789"):
            raise damaged(self.where, f"a chunk of tensor {self.name!r} is empty or too short for its shape")
        if least > _MOST_FILLED // _MOST_EXPANSION:
            raise damaged(self.where, f"tensor {self.name!r} has the impossible chunks {list(grid.chunk)}")
        return present

    def read_flat(self, start: int, out: Array) -> None:
        if len(out) == self.size:
            self.read_box(self.whole, out.reshape(self.shape))
        else:
            self._bands.read_flat(start, out)

    def chunks(self, count: int | None = None) -> Iterator[Array]:
        if self.size <= (count or self.chunk_size):
            return super().chunks(count)
        across = math.prod(length // side for length, side in zip(self.shape[1:], self.grid.chunk[1:]))
        return (_Streamed(self) if self.framed and across <= _MOST_OPEN else self._banded()).chunks(count)

    def frame(self, index: tuple[int, ...]) -> frames.Frame:
        return frames.Frame(self.values[self.grid.key_of(index)], math.prod(self.grid.chunk) * self.dtype.itemsize)

    @functools.cached_property
    def _bands(self) -> Tensor:
        return self._banded()

    def _banded(self) -> Tensor:
        """For reading in order: a row of chunks is decoded once, and held until all of it has been read."""
        rows, height = self.shape[0], self.grid.chunk[0]
        bands = [Window(self, (slice(at, min(at + height, rows)), *self.whole[1:])) for at in range(0, rows, height)]
        return Runs(self.dtype, self.shape, [DecodedTensor(self.dtype, band.shape, band.read) for band in bands])

    def read_box(self, box: Box, out: Array) -> None:
        if not out.size:
            return
        if self.framed and box == self.whole:
            workers.run(functools.partial(self._read_chunk, out), list(self.grid.indices(box)), workers.CORES)
            return
        keys = [key for key in map(self.grid.key_of, self.grid.indices(box)) if key in self.values]
        ts = tensorstore()
        with _decoding, parsing(self.where, f"tensor {self.name!r}"):
            context = ts.Context()  # which owns the memory; older versions cannot be handed the store itself
            memory = ts.KvStore.open("memory://", context=context).result()
            memory[self.grid.key] = self.grid.text
            for key in keys:
                memory[key] = fetch(self.values[key])
            stored = ts.open({"driver": self.grid.driver, "kvstore": "memory://"}, context=context, read=True).result()
            ts.array(out, copy=False, write=True).write(stored[box].translate_to[0] if box else stored).result()

    def _read_chunk(self, whole: Array, index: tuple[int, ...]) -> None:
        out = view_of(whole, tuple(slice(at * side, (at + 1) * side) for at, side in zip(index, self.grid.chunk)))
        with parsing(self.where, f"tensor {self.name!r}"):
            frame = self.frame(index)
            if out.flags.c_contiguous:
                frame.read_into(out)
                return
            rows = max(1, self.chunk_size // (out.size // len(out)))
            for at in range(0, len(out), rows):
                part = empty(out[at : at + rows].shape, self.dtype)
                frame.read_into(part)
                out[at : at + rows] = part


class _Streamed(Tensor):
    """One pass over a framed array. C order visits each chunk's elements in their own order, so none is held."""

    def __init__(self, array: ZarrTensor) -> None:
        super().__init__(array.dtype, array.shape)
        self.array = array
        self.open: dict[tuple[int, ...], frames.Frame] = {}

    def read_box(self, box: Box, out: Array) -> None:
        array, grid = self.array, self.array.grid
        for index in grid.indices(box):
            ends = [(at + 1) * side for at, side in zip(index, grid.chunk)]
            sides = zip(box, ends, grid.chunk)
            target = out[tuple(slice(max(end - side - s.start, 0), end - s.start) for s, end, side in sides)]
            part = target if target.flags.c_contiguous else empty(target.shape, self.dtype)
            with parsing(array.where, f"tensor {array.name!r}"):
                frame = self.open.pop(index, None) or array.frame(index)
                frame.read_into(part)
            if part is not target:
                target[...] = part
            if any(s.stop < end for s, end in zip(box, ends)):
                self.open[index] = frame
