"""Every failure is a `CheckpointError`, and also the built-in exception that fits."""

from __future__ import annotations

import importlib
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


class CheckpointError(Exception):
    """The base of every error that tensorkeep raises."""


class StorageError(CheckpointError, OSError):
    """The disk or the network failed. It says nothing about the checkpoint, so trying again may work."""

    def __init__(self, message: str, errno: int | None = None) -> None:
        super().__init__(message)
        self.errno = errno


class NotFoundError(StorageError, FileNotFoundError):
    """Nothing is at the path."""


class AccessError(StorageError, PermissionError):
    """The path may not be read or written."""


class ConflictError(CheckpointError, RuntimeError):
    """Another writer holds the path, or replaced the checkpoint while it was being read."""


class DamagedCheckpointError(CheckpointError, ValueError):
    """The stored bytes are cut short, fail a checksum or contradict each other."""


class UnknownFormatError(CheckpointError, ValueError):
    """The path holds something that is not a checkpoint in a known format."""


class UnsupportedError(CheckpointError, TypeError):
    """A value, dtype or size is beyond what a format or framework can hold."""


class MismatchError(CheckpointError, ValueError):
    """The checkpoint does not fit the objects that it should fill."""


class UsageError(CheckpointError, ValueError):
    """The arguments of a call make no sense."""


class MissingNameError(CheckpointError, KeyError):
    """The checkpoint holds nothing under a name."""

    __str__ = Exception.__str__  # KeyError would print the message in quotes


class MissingExtraError(CheckpointError, ImportError):
    """An optional dependency is not installed."""


class MissingRankError(CheckpointError, TimeoutError):
    """A rank did not arrive at a collective call, or died during it."""


class CheckpointWarning(UserWarning):
    """Something that needs attention but did not stop the call."""


def need(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module}, which could not be imported ({error}). "
            f"Install it with: pip install 'tensorkeep[{extra}]'"
        ) from error


def damaged(where: object, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{where}: {cause}. Copy it again or go back to an earlier checkpoint.")


_MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, EOFError, RecursionError, struct.error)


@contextmanager
def parsing(where: object, what: str, *also: type[Exception]) -> Iterator[None]:
    """Report whatever a parser raises on malformed bytes as damage. `also` adds a library's own errors."""
    try:
        yield
    except CheckpointError:
        raise
    except _MALFORMED + also as error:
        raise damaged(where, f"{what} is malformed ({type(error).__name__}: {error})") from error


def some(names: Iterable[object], most: int = 5) -> str:
    """List the first few names for a message. Quoting keeps control characters out of terminals."""
    everything = list(names)
    shown = ", ".join(repr(name) for name in everything[:most])
    return shown if len(everything) <= most else f"{shown} and {len(everything) - most:,} more"
