"""The safetensors container, which native data files use too: a length, a JSON header, then raw tensors."""

from __future__ import annotations

from collections.abc import Mapping

import msgspec
import numpy as np
from xxhash import xxh3_128_hexdigest

from ... import dtypes, transfer
from ...dtypes import Array, DType
from ...errors import UnsupportedError, damaged, parsing
from ...lazy import DecodedTensor
from ...stores import File, Writer
from ...stores.base import PAGE
from ...tensor import BufferTensor, Shape, Tensor
from ...transfer import BLOCK

#: The safetensors library refuses a longer header.
MAX_HEADER = 100_000_000
METADATA = "__metadata__"
SEAL = "tensorkeep.seal"
SUMS = "tensorkeep.xxh3"

DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",  # the header counts its values, which lie two to a byte
    "C64": "complex64",
}
_CODES = {name: code for code, name in DTYPES.items()}

# Two marks that no other writer leaves: this spacing, and more padding than alignment needs. A flipped bit
# cannot erase both, so damage is told apart from a file that another tool rewrote with our metadata in it.
_START = b'{"__metadata__": {"tensorkeep.seal":"'
_END = b" " * 9
_BLANK_SEAL = b"0" * 32


class Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def as_bytes(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """With each tensor of strings as the bytes of a MessagePack array. The others have raw bytes already."""
    if not any(map(dtypes.is_string, {tensor.dtype for tensor in tensors.values()})):
        return tensors
    return {name: _packed(t, name) if dtypes.is_string(t.dtype) else t for name, t in tensors.items()}


def _packed(tensor: Tensor, name: str) -> Tensor:
    try:
        data = msgspec.msgpack.encode(tensor.read().reshape(-1).tolist())
    except UnicodeEncodeError as error:
        raise UnsupportedError(f"{name!r} holds text that is not valid Unicode. Encode it to bytes.") from error
    return BufferTensor(dtypes.BYTE, (len(data),), memoryview(data), tensor.origin)


def as_strings(raw: Tensor, dtype: DType, shape: Shape, where: object, name: str) -> Tensor:
    """The inverse of `as_bytes`."""

    def decode() -> Array:
        with parsing(where, f"tensor {name!r}", msgspec.DecodeError):
            items = msgspec.msgpack.decode(raw.read().data, type=list)
            return np.array(items, dtype).reshape(shape)

    tensor = DecodedTensor(dtype, shape, decode)
    if tensor.size > raw.nbytes:
        raise damaged(where, f"tensor {name!r} has {raw.nbytes:,} bytes, too few for {tensor.size:,} strings")
    tensor.nbytes, tensor.checked, tensor.origin = raw.nbytes, raw.checked, raw.origin
    return tensor


def in_file_order(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The format allows no gaps, so those that would spoil the alignment of the rest go last."""
    ordered = dict(tensors)
    ragged = [(name, tensor.nbytes) for name, tensor in tensors.items() if tensor.nbytes % 64]
    for name, _ in sorted(ragged, key=lambda item: -(item[1] & -item[1])):
        ordered[name] = ordered.pop(name)
    return ordered


def key_for(name: str) -> str:
    """The header reserves one key for itself."""
    return name + "~" if name.startswith(METADATA) else name


def _spelling(tensor: Tensor) -> tuple[str, Shape]:
    """The dtype and shape as the header gives them. A dtype that the format lacks is stored as bytes."""
    code, shape = _CODES.get(dtypes.name(tensor.dtype)), tensor.shape
    if code == "F4" and shape:
        return code, (*shape[:-1], 2 * shape[-1])
    return ("U8", (tensor.nbytes,)) if code is None or code == "F4" else (code, shape)


def describes(stored: Tensor, tensor: Tensor) -> bool:
    """Whether a header entry that was read as `stored` is also right for `tensor`."""
    return _spelling(stored) == _spelling(tensor)


class Layout:
    """A file that is ready to be written. `places` has each tensor's offset in the data and first block."""

    def __init__(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], where: object) -> None:
        self.tensors = in_file_order(tensors)
        self.places: dict[str, tuple[int, int]] = {}
        entries: dict[str, Entry] = {}
        offset = block = 0
        for name, tensor in self.tensors.items():
            code, shape, end = _CODES.get(dtypes.name(tensor.dtype), "F4"), tensor.shape, offset + tensor.nbytes
            if code == "F4":
                code, shape = _spelling(tensor)
            entries[key_for(name) if name[:1] == "_" else name] = Entry(code, shape, (offset, end))
            self.places[name] = (offset, block)
            block -= (offset - end) // BLOCK
            offset = end
        others = b"," + msgspec.json.encode(metadata)[1:] if metadata else b"}"
        self._rest = others + (b"," + msgspec.json.encode(entries)[1:] if entries else b"}")
        least = 8 + len(self._text(_BLANK_SEAL, b"")) + 32 * block + len(_END)
        #: Where the data starts. A large file's starts on a page, for direct I/O.
        self.start = least + -least % (PAGE if offset >= 1 << 20 else 64)
        self.size = self.start + offset
        self.seal = ""
        if self.start > MAX_HEADER:
            raise UnsupportedError(
                f"{where}: the header would take {self.start:,} bytes, and safetensors allows {MAX_HEADER:,}. "
                "Use the native format, or store long lists as arrays."
            )

    def _text(self, seal: bytes, sums: bytes) -> bytes:
        return b'%b%b","%b":"%b"%b' % (_START, seal, SUMS.encode(), sums, self._rest)

    def header(self, digests: bytes) -> bytes:
        text = self._text(_BLANK_SEAL, digests.hex().encode()).ljust(self.start - 8)
        self.seal = _seal_of(text)
        return len(text).to_bytes(8, "little") + _START + self.seal.encode() + text[len(_START) + 32 :]

    def write(self, writer: Writer) -> None:
        with writer:
            transfer.write_summed(writer, self.start, list(self.tensors.values()), self.header)


def _seal_of(text: bytes) -> str:
    return xxh3_128_hexdigest(memoryview(text)[len(_START) + 32 :])


def read_header(file: File) -> bytes:
    file.require(0, 8, "the header's length")
    length = int.from_bytes(file.read(0, 8), "little")
    if length > MAX_HEADER:
        raise damaged(file.place, f"its header claims {length:,} bytes, past the limit of {MAX_HEADER:,}")
    file.require(8, length, "the header")
    return file.read(8, length)


def check_seal(file: File, text: bytes) -> str | None:
    """The header's checksum, verified, or None if the file is not as tensorkeep wrote it."""
    if not (text.startswith(_START) or (text.endswith(_END) and SUMS.encode() in text[:128])):
        return None
    seal = _seal_of(text)
    if not text.startswith(_START + seal.encode()):
        raise damaged(file.place, "its header fails its checksum")
    return seal


def read_sums(text: bytes) -> bytes:
    """The block checksums of a sealed header, which follow the seal, so the rest need not be parsed."""
    start = text.index(SUMS.encode()) + len(SUMS) + 3
    return bytes.fromhex(text[start : text.index(b'"', start)].decode())
