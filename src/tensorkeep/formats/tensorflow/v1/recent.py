"""Small tensors share a read of the stretch of the file that holds them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_BUDGET = 32 << 20


class Recent(Generic[K, V]):
    """The latest results of `fetch`, which returns a value and its size. Threads that want one fetch it once."""

    def __init__(self, fetch: Callable[[K], tuple[V, int]]) -> None:
        self._fetch = fetch
        self._held: dict[K, tuple[V, int]] = {}
        self._locks: dict[K, threading.Lock] = {}
        self._guard = threading.Lock()

    def __getitem__(self, key: K) -> V:
        return (self._held.get(key) or self._load(key))[0]

    def _load(self, key: K) -> tuple[V, int]:
        with self._locks.setdefault(key, threading.Lock()):
            found = self._held.get(key) or self._fetch(key)
            with self._guard:
                self._held[key] = found
                while len(self._held) > 2 and sum(size for _, size in self._held.values()) > _BUDGET:
                    del self._held[next(iter(self._held))]
            return found

    def clear(self) -> None:
        with self._guard:
            self._held.clear()
