"""TensorFlow.js models: a JSON file that lists the weights, and files of their bytes."""

from .reader import claim, read, recognise
from .writer import write

__all__ = ["claim", "read", "recognise", "write"]
