"""Keeping a run to one trainer.

Where the store has locks, a second trainer is refused. Elsewhere a live trainer cannot be told from a killed one, so
the newest takes over: it writes a token of its own into the run, and the older one finds that before its next commit.
"""

from __future__ import annotations

import os
import weakref
from contextlib import ExitStack, suppress
from functools import partial
from typing import Self

from ..errors import CheckpointError, ConflictError, NotFoundError
from ..stores import Info, Place

#: Holds the owner's token, or nothing if the last owner has let go.
OWNER = ".tensorkeep-trainer"
_TRIES = 5


class Ownership:
    """The right to change a run. It ends with `release`, with this object, or with the process.

    `take_over` says what to do where a live owner cannot be told from a dead one, as on an object store.
    """

    def __init__(self, run: Place, take_over: bool = True) -> None:
        stack, run.guard = ExitStack(), None
        self.release = weakref.finalize(self, stack.close)
        try:
            locked = stack.enter_context((run / "trainer").lock(wait=False))
        except ConflictError:
            raise ConflictError(f"Another trainer is using {run}. Stop it, or choose another folder.") from None
        if not locked:
            owner, token = run / OWNER, os.urandom(16).hex().encode()
            stack.callback(_let_go, owner, _claim(owner, token, take_over), os.getpid())
            run.guard = partial(_check, owner, token)
        self._guard = run.guard

    def check(self) -> None:
        """Raise `ConflictError` if a newer trainer has taken the run over. Called around each commit."""
        if self._guard:
            self._guard()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def is_owned(run: Place) -> bool:
    """Whether a live trainer holds the run's lock."""
    try:
        if (run / "trainer").has_lock_file:
            with (run / "trainer").lock(wait=False):
                pass
    except ConflictError:
        return True
    return False


def _claim(owner: Place, token: bytes, take_over: bool) -> Info | None:
    for _ in range(_TRIES):
        found = owner.info()
        if found and found.size and not take_over:
            raise ConflictError(
                f"A trainer is using {owner.parent}, or was killed there. Stop it, or if it is gone, remove {owner}."
            )
        with suppress(ConflictError):
            return owner.swap(token, found)
    raise ConflictError(f"Several trainers are starting in {owner.parent}. Give each its own folder.")


def _check(owner: Place, token: bytes) -> None:
    with suppress(NotFoundError):
        if owner.read() == token:
            return
    raise ConflictError(f"A newer trainer has taken over {owner.parent}. Stop this one, or give it another folder.")


def _let_go(owner: Place, claim: Info | None, process: int) -> None:
    # The file is emptied and not removed, because only a write can be made to depend on its still being ours.
    if os.getpid() == process:
        with suppress(CheckpointError):
            owner.swap(b"", claim)
