"""Block-quantized tensors, which read as float32. The gguf package knows the blocks."""

from __future__ import annotations

import numpy as np

from ... import dtypes
from ...dtypes import Array
from ...errors import UnsupportedError, damaged, need
from ...stores import File
from ...tensor import Tensor
from ...transfer import stored_tensor
from ...transfer.stored import check_shape
from .header import Entry

_FLOAT = np.dtype(np.float32)
# Elements dequantized at once: few enough that NumPy's temporaries stay in the CPU's cache and in malloc's pool.
_STEP = 1 << 17


class Quantized(Tensor):
    stored_as: tuple[str, int]

    def __init__(self, file: File, offset: int, entry: Entry) -> None:
        super().__init__(_FLOAT, check_shape(file.place, entry.name, _FLOAT, entry.shape))
        self.gguf = need("gguf", "gguf", f"Reading the quantized tensors of {file.place}")
        self.where = f"{file.place}: tensor {entry.name!r}"
        if entry.type not in self.gguf.GGML_QUANT_SIZES:
            raise UnsupportedError(f"{self.where} has the unknown type {entry.type}. Upgrade the gguf package.")
        self.type = self.gguf.GGMLQuantizationType(entry.type)
        self.block, self.width = self.gguf.GGML_QUANT_SIZES[self.type]
        if not self.shape or self.shape[-1] % self.block:
            raise damaged(file.place, f"the rows of tensor {entry.name!r} are not whole blocks of {self.block}")
        self.raw = stored_tensor(file, offset, dtypes.BYTE, [self.size // self.block * self.width], entry.name)
        self.stored_as = (self.type.name, self.raw.nbytes)

    def read_flat(self, start: int, out: Array) -> None:
        for at in range(0, len(out), self.chunk_size):
            self._read_chunk(start + at, out[at : at + self.chunk_size])

    def _read_chunk(self, start: int, out: Array) -> None:
        first, skip = divmod(start, self.block)
        blocks = np.empty((-(-(skip + len(out)) // self.block), self.width), dtypes.BYTE)
        self.raw.read_flat(first * self.width, blocks.reshape(-1))
        step = _STEP // self.block
        for at in range(0, len(blocks), step):
            values = self._dequantize(blocks[at : at + step])[skip : skip + len(out)]
            out[: len(values)] = values
            out, skip = out[len(values) :], 0

    def _dequantize(self, blocks: Array) -> Array:
        try:
            with np.errstate(all="ignore"):  # a scale may be infinite
                values: Array = self.gguf.dequantize(blocks.reshape(-1), self.type)
        except NotImplementedError:
            raise UnsupportedError(
                f"{self.where} is {self.type.name}, which the gguf package cannot dequantize. "
                "Upgrade that package, or leave the tensor out with exclude= (--exclude)."
            ) from None
        return values
