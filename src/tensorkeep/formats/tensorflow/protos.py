"""TensorFlow's messages and dtypes, as far as its checkpoints use them."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import dtypes
from ...dtypes import Array, DType
from ...errors import CheckpointWarning, UnsupportedError, damaged, some
from ...tensor import Shape
from ...transfer.stored import check_shape
from ..containers import protobuf, repeated

# Shapes and slices are declared as bytes, because most repeat, and each distinct one is then parsed once.
PROTOS = protobuf.Schema(
    "tf",
    Shape="2 dim Dim*, 3 unknown_rank bool",
    Dim="1 size int64",
    Slice="1 extent Extent*",
    Extent="1 start int64, 2 length int64?",
    Version="1 producer int32, 2 min_consumer int32, 3 bad_consumers int32*",
    Tensor="""1 dtype int32, 2 shape bytes, 4 content bytes, 5 floats float*, 6 doubles double*, 7 ints int32*,
        8 strings bytes*, 9 scomplex float*, 10 int64s int64*, 11 bools bool*, 12 dcomplex double*, 13 halves int32*,
        16 uint32s uint32*, 17 uint64s uint64*, 18 float8s bytes""",
    SavedTensorSlices="1 meta SavedMeta, 2 data SavedSlice",
    SavedMeta="1 tensor SavedSliceMeta*, 2 versions Version",
    SavedSliceMeta="1 name bytes, 2 shape bytes, 3 dtype int32, 4 slices bytes*",
    SavedSlice="3 data Tensor",
    BundleHeader="1 num_shards int32, 2 endianness int32, 3 version Version",
    BundleEntry="""1 dtype int32, 2 shape bytes, 3 shard int32, 4 offset int64, 5 size int64, 6 crc fixed32,
        7 slices bytes*""",
    BundleEntries="1 entry BundleEntry*",
    Node="1 name bytes, 2 op bytes, 5 attr Attr*",
    Attr="1 key bytes, 2 value AttrValue",
    AttrValue="8 tensor Tensor",
)
#: A VersionDef with producer 1, the only version that either kind of checkpoint has had.
VERSION = protobuf.integer(1, 1)
#: The key in `.metadata` of the names that have a quantized type, which NumPy lacks.
QUANTIZED = "tensorflow.quantized"
#: The key in `.metadata` of the names that have no array value.
OPAQUE = "tensorflow.opaque"


class Type(NamedTuple):
    id: int
    name: str
    #: The field of a TensorProto that lists its values.
    field: int

    @property
    def dtype(self) -> DType:
        return dtypes.parse(self.name.removeprefix("q"))

    @property
    def is_raw(self) -> bool:
        """Whether a packed list of its values is the same as their raw bytes."""
        return self.field in (5, 6, 9, 12, 18)


_LISTED_IN = {
    5: {1: "float32"},
    6: {2: "float64"},
    7: {3: "int32", 4: "uint8", 5: "int16", 6: "int8", 17: "uint16", 29: "int4", 30: "uint4", 31: "int2", 32: "uint2"}
    | {11: "qint8", 12: "quint8", 13: "qint32", 15: "qint16", 16: "quint16"},
    8: {7: "string"},
    9: {8: "complex64"},
    10: {9: "int64"},
    11: {10: "bool"},
    12: {18: "complex128"},
    13: {19: "float16", 14: "bfloat16"},
    16: {22: "uint32"},
    17: {23: "uint64"},
    18: {24: "float8_e5m2", 25: "float8_e4m3fn", 26: "float8_e4m3fnuz", 27: "float8_e4m3b11fnuz"}
    | {28: "float8_e5m2fnuz", 33: "float4_e2m1fn"},
}
BY_ID = {id: Type(id, name, field) for field, names in _LISTED_IN.items() for id, name in names.items()}
BY_NAME = {type.name: type for type in BY_ID.values()}
STRING = BY_NAME["string"]
#: Resources and variants, such as the state of a dataset's iterator.
OPAQUE_IDS = (20, 21)


def type_of(id: int, where: object, name: str) -> Type:
    if id not in BY_ID:
        raise UnsupportedError(
            f"{where}: tensor {name!r} has TensorFlow's dtype number {id}, which is not known here. "
            "If the file is not damaged, upgrade tensorkeep."
        )
    return BY_ID[id]


def parse_shape(data: bytes, dtype: DType, where: object, name: str) -> Shape:
    shape = PROTOS.parse("Shape", data, where)
    if shape.unknown_rank:
        raise damaged(where, f"tensor {name!r} has no shape")
    return check_shape(where, name, dtype, [dim.size for dim in shape.dim])


def encode_shape(shape: Shape) -> bytes:
    return b"".join(map(_dim, shape))


@functools.lru_cache(maxsize=4096)
def _dim(size: int) -> bytes:
    return protobuf.delimited(2, protobuf.integer(1, size) if size else b"")


def check_version(version: Any, where: object) -> None:
    if version.min_consumer > 1 or 1 in version.bad_consumers:
        raise UnsupportedError(f"{where} is in a later version of TensorFlow's format. Upgrade tensorkeep.")


def listed_values(tensor: Any, type: Type) -> Array:
    """The values that a parsed TensorProto lists, however many they are."""
    dtype = type.dtype
    if type.field == 7 and dtype.kind not in "iu":  # narrower than a byte, and listed by value
        return repeated.listed(tensor, 7, np.dtype(np.int8)).astype(dtype)
    return repeated.listed(tensor, type.field, dtype)


def metadata(where: object, quantized: dict[str, str], opaque: Sequence[str] = ()) -> dict[str, Any]:
    """What a checkpoint's tensors cannot say."""
    if opaque:
        message = f"{where}: only TensorFlow can use {some(opaque)}: variants and resources are no arrays. Left out."
        warnings.warn(message, CheckpointWarning, stacklevel=2)
    return {key: value for key, value in ((QUANTIZED, quantized), (OPAQUE, list(opaque))) if value}
