"""What a format in another package may rely on. docs/extending.md shows how the parts fit."""

from ..checkpoint import Checkpoint
from ..dtypes import name as dtype_name
from ..dtypes import parse as parse_dtype
from ..errors import UnsupportedError, damaged, need, parsing
from ..lazy import ComputedTensor, DecodedTensor
from ..stores import File, Place
from ..tensor import Tensor
from ..transfer import Stream, stored_tensor
from .attempt import single_file
from .source import Source

__all__ = [
    "Checkpoint",
    "ComputedTensor",
    "DecodedTensor",
    "File",
    "Place",
    "Source",
    "Stream",
    "Tensor",
    "UnsupportedError",
    "damaged",
    "dtype_name",
    "need",
    "parse_dtype",
    "parsing",
    "single_file",
    "stored_tensor",
]
