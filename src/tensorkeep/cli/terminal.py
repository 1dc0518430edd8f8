"""Writing to the terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
import msgspec

from ..api.saving import SaveInfo
from ..checkpoint import Checkpoint
from ..display import words
from ..transfer import progress


def print_json(value: Any) -> None:
    text = msgspec.json.format(msgspec.json.encode(value, enc_hook=str)).decode()
    # JSON escapes only the first 32 control characters.
    click.echo(text.translate({code: f"\\u{code:04x}" for code in range(0x7F, 0xA0)}))


def print_saved(info: SaveInfo, as_json: bool) -> None:
    if as_json:
        print_json(info)
        return
    contents = f"{info.format}, {words.counted(info.tensors, 'tensor')}, {words.size(info.nbytes)} of values"
    click.echo(words.printable(f"Wrote {info.path} ({contents}) in {info.seconds:.2f} s."))


@contextmanager
def progress_bar(label: str, *checkpoints: Checkpoint) -> Iterator[None]:
    """Count the tensor bytes that move within the block, out of those of `checkpoints`, if someone is watching."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console  # slow to import
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    nbytes = sum(tensor.nbytes for checkpoint in checkpoints for tensor in checkpoint.distinct.values())
    columns = (label, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=nbytes or None)
        with progress.observed(lambda count: bar.advance(task, count)):
            yield
