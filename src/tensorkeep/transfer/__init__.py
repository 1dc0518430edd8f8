"""Moving tensors' bytes: the only owner of threads, buffers, checksums and the memory budget."""

from .reading import equal, fill, scan
from .stored import BLOCK, Checked, StoredTensor, Sums, stored_tensor
from .stream import Stream
from .workers import ordered, run
from .writing import block_count, block_sums, write_summed

__all__ = [
    "BLOCK",
    "Checked",
    "StoredTensor",
    "Stream",
    "Sums",
    "block_count",
    "block_sums",
    "equal",
    "fill",
    "ordered",
    "run",
    "scan",
    "stored_tensor",
    "write_summed",
]
