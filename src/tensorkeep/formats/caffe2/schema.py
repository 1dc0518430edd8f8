"""The messages of caffe2.proto, as far as checkpoints use them, and its numbers for types and devices."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...dtypes import STRING, DType
from ...tensor import NUMPY, Origin
from ..containers.protobuf import Schema

# Bulky fields are declared as bytes where they are only to be found, and again in `*Values` to be decoded.
protos = Schema(
    "caffe2",
    "proto2",
    BlobProto="2 type bytes, 3 tensor bytes*, 4 content bytes*, 5 qtensor bytes*, 6 chunks int32, 7 chunk int32",
    TensorProto="""1 dims int64*, 2 data_type int32, 3 floats bytes*, 4 int32s bytes*, 5 byte_data bytes*,
        6 strings bytes*, 8 device DeviceOption, 9 doubles bytes*, 10 int64s bytes*, 11 segment Segment,
        13 raw_data bytes*, 15 data_format int32""",
    TensorValues="3 floats float*p, 4 int32s int32*p, 6 strings bytes*, 9 doubles double*p, 10 int64s int64*p",
    Segment="1 begin int64, 2 end int64",
    DeviceOption="1 device_type int32, 2 device_id int32",
    QTensorProto="""1 dims int64*, 2 precision int32, 3 scale double, 4 bias double, 5 is_signed bool, 6 data bytes*,
        7 name bytes, 8 data_type int32""",
    QTensorValues="6 data int32*p",
    OperatorDef="1 input bytes*, 2 output bytes*, 4 type bytes, 6 device DeviceOption",
    Argument="1 name bytes, 2 f float, 3 i int64, 4 s bytes, 5 floats float*p, 6 ints int64*p, 7 strings bytes*",
)

TENSOR, TEXT, INT8 = "Tensor", "std::string", "Int8TensorCPU"
COUNTER = "std::unique_ptr<Counter<int64_t>>"
#: Between a tensor's name and the number of its chunk, in a key.
SEPARATOR = b"#%"
#: Followed by a blob's name, the key of the metadata that says what it is besides its values.
NOTE = "caffe2/"

BYTE_DATA, RAW_DATA = 5, 13
BFLOAT16_FORMAT = 1
CUDA, HIP = 1, 6


class Type(NamedTuple):
    dtype: DType
    #: The field that holds the values, unless `byte_data` does.
    number: int


_NARROW = {3: "uint8", 5: "bool", 6: "uint8", 7: "int8", 8: "uint16", 9: "int16", 12: "float16"}
TYPES = {
    **{code: Type(np.dtype(name), 4) for code, name in _NARROW.items()},
    1: Type(np.dtype("float32"), 3),
    2: Type(np.dtype("int32"), 4),
    4: Type(STRING, 6),
    10: Type(np.dtype("int64"), 10),
    13: Type(np.dtype("float64"), 9),
}
#: Of the two codes for uint8, the later is the one in use.
CODES = {type.dtype: code for code, type in TYPES.items()}


def origin(device: Any) -> Origin:
    """PyTorch calls AMD's devices 'cuda' too."""
    return Origin(device=f"cuda:{device.device_id}") if device.device_type in (CUDA, HIP) else NUMPY
