"""The messages of onnx.proto, as far as they lead to tensors, and its numbers for types."""

from __future__ import annotations

from typing import NamedTuple

from ..containers.protobuf import Schema

# Bulky fields are declared as bytes where they are only to be found, and again in `*Values` to be decoded.
protos = Schema(
    "onnx",
    "proto2",
    ModelProto="""1 ir_version int64, 2 producer_name bytes, 3 producer_version bytes, 4 domain bytes,
        5 model_version int64, 6 doc_string bytes, 8 opset_import Opset*, 14 metadata_props Entry*""",
    Opset="1 domain bytes, 2 version int64",
    Entry="1 key bytes, 2 value bytes",
    FunctionProto="1 name bytes, 13 overload bytes",
    NodeProto="2 output bytes*, 3 name bytes, 4 op_type bytes, 5 attribute AttributeProto*, 7 domain bytes",
    AttributeProto="""1 name bytes, 5 t bytes*, 6 g bytes*, 10 tensors bytes*, 11 graphs bytes*,
        21 ref_attr_name bytes, 22 sparse_tensor bytes*, 23 sparse_tensors bytes*""",
    AttributeValues="""2 value_float float, 3 value_int int64, 4 value_string bytes, 7 value_floats float*,
        8 value_ints int64*, 9 value_strings bytes*""",
    SparseTensorProto="3 dims int64*",
    TensorProto="""1 dims int64*, 2 data_type int32, 3 segment bytes, 4 floats bytes*, 5 int32s bytes*,
        6 strings bytes*, 7 int64s bytes*, 8 name bytes, 9 raw_data bytes*, 10 doubles bytes*, 11 uint64s bytes*,
        13 external_data Entry*, 14 data_location int32""",
    TensorValues="""4 floats float*p, 5 int32s int32*p, 6 strings bytes*, 7 int64s int64*p, 10 doubles double*p,
        11 uint64s uint64*p""",
)

RAW_DATA = 9
FIELDS = {"floats": 4, "int32s": 5, "strings": 6, "int64s": 7, "doubles": 10, "uint64s": 11}


class Type(NamedTuple):
    dtype: str
    #: The field that holds the values, unless they are raw.
    field: str = "int32s"
    #: The width of an element that is narrower than a byte.
    bits: int = 0


TYPES = {
    1: Type("float32", "floats"),
    2: Type("uint8"),
    3: Type("int8"),
    4: Type("uint16"),
    5: Type("int16"),
    6: Type("int32"),
    7: Type("int64", "int64s"),
    8: Type("string", "strings"),
    9: Type("bool"),
    10: Type("float16"),
    11: Type("float64", "doubles"),
    12: Type("uint32", "uint64s"),
    13: Type("uint64", "uint64s"),
    14: Type("complex64", "floats"),
    15: Type("complex128", "doubles"),
    16: Type("bfloat16"),
    17: Type("float8_e4m3fn"),
    18: Type("float8_e4m3fnuz"),
    19: Type("float8_e5m2"),
    20: Type("float8_e5m2fnuz"),
    21: Type("uint4", bits=4),
    22: Type("int4", bits=4),
    23: Type("float4_e2m1fn", bits=4),
    24: Type("float8_e8m0fnu"),
    25: Type("uint2", bits=2),
    26: Type("int2", bits=2),
    27: Type("float6_e2m3fn", bits=6),
    28: Type("float6_e3m2fn", bits=6),
}
