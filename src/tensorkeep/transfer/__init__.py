"""Moving tensors' bytes: the only owner of threads, buffers, checksums and the memory budget."""

from .reading import equal, fill, scan
from .small import is_small, read_small
from .stored import BLOCK, Checked, Checks, StoredTensor, Sums, stored_tensor
from .stream import Stream
from .workers import ordered, run
from .writing import map_blocks, sums_of_each, write_summed

__all__ = [
    "BLOCK",
    "Checked",
    "Checks",
    "StoredTensor",
    "Stream",
    "Sums",
    "equal",
    "fill",
    "is_small",
    "map_blocks",
    "ordered",
    "read_small",
    "run",
    "scan",
    "stored_tensor",
    "sums_of_each",
    "write_summed",
]
