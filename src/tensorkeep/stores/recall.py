"""Asking a remote store each question once, while working out what a path holds."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

R = TypeVar("R")

_answers: ContextVar[dict[Hashable, Any] | None] = ContextVar("answers", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """Within the block, this thread may be given answers that are as old as the block. Write nothing in it."""
    if is_remembering():
        yield
        return
    token = _answers.set({})
    try:
        yield
    finally:
        forget()  # a thread that was started in the block may share its context
        _answers.reset(token)


def is_remembering() -> bool:
    return _answers.get() is not None


def known(question: Hashable) -> Any:
    return (_answers.get() or {}).get(question)


def once(question: Hashable, ask: Callable[[], R]) -> R:
    answers = _answers.get()
    if answers is None:
        return ask()
    answer: R = answers[question] if question in answers else answers.setdefault(question, ask())
    return answer


def forget() -> None:
    """For when the store is seen to have changed."""
    (_answers.get() or {}).clear()
