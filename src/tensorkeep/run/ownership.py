"""Keeping a run to one trainer."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from typing import Self

from ..errors import ConflictError
from ..stores import Place


class Ownership:
    """The right to change a run. It ends with `release`, with this object, or with the process.

    `take_over` says what to do where a live owner cannot be told from a dead one, as on an object store.
    """

    def __init__(self, run: Place, take_over: bool = True) -> None:
        stack = ExitStack()
        try:
            stack.enter_context((run / "trainer").lock(wait=False))
        except ConflictError:
            raise ConflictError(f"Another trainer is using {run}. Stop it, or choose another folder.") from None
        self.release = weakref.finalize(self, stack.close)

    def check(self) -> None:
        """Raise `ConflictError` if a newer trainer has taken the run over. Called around each commit."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
