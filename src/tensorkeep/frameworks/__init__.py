"""NumPy, PyTorch, JAX and plain Python objects, to and from trees. No I/O happens here.

`Capture` turns a state into a tree, and `Plan` works out how a tree fills or builds a state. Both hand each
object to the `Adapter` for its type. A framework is a module with:

- `adapter(cls) -> Adapter | None`, for the types that are its own;
- `BUILDERS`, which rebuild its kinds of `Tagged` node from a value and its info;
- if it has arrays, `ARRAYS`, an `Arrays` adapter.
"""

from .capture import Capture
from .plan import Plan, RestoreReport

__all__ = ["Capture", "Plan", "RestoreReport"]
