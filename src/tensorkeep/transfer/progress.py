"""Lets a progress bar count the tensor bytes that are written or scanned."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_observers: list[Callable[[int], object]] = []


def advance(nbytes: int) -> None:
    for observer in _observers:
        observer(nbytes)


@contextmanager
def observed(observer: Callable[[int], object]) -> Iterator[None]:
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)
