"""Writing to the terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
import msgspec

from ..transfer import progress


def printable(text: str) -> str:
    """Text from a file, with control characters spelt out so that it cannot drive the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_json(value: Any) -> None:
    text = msgspec.json.format(msgspec.json.encode(value, enc_hook=str)).decode()
    # JSON escapes only the first 32 control characters.
    click.echo(text.translate({code: f"\\u{code:04x}" for code in range(0x7F, 0xA0)}))


@contextmanager
def progress_bar(label: str, nbytes: int | None) -> Iterator[None]:
    """Count the tensor bytes that move within the block, if someone is watching."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console  # slow to import
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    columns = (label, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=nbytes)
        with progress.observed(lambda count: bar.advance(task, count)):
            yield
