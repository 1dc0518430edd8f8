"""TensorStream, the Ruby framework: variables as YAML, each the base64 of a zlib stream of its elements."""

from .reader import read, recognise
from .writer import write

#: With `single_file=True`.
SINGLE_FILE = True

__all__ = ["read", "recognise", "write"]
