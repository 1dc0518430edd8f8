"""Writing to the terminal, and to the page that `--html` names."""

from __future__ import annotations

import dataclasses
import datetime
import json
import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import click
import msgspec
import numpy as np

from .. import dtypes
from ..api.saving import SaveInfo
from ..checkpoint import Checkpoint
from ..display import words
from ..stores import locate
from ..transfer import progress
from ..tree import spell, untagged


def print_lines(lines: Iterable[str]) -> None:
    click.echo("\n".join(lines))


def print_json(value: Any) -> None:
    """Strict JSON in ASCII, so that neither a parser nor a terminal trips on it."""
    text = json.dumps(_jsonable(value))
    try:
        text = msgspec.json.format(text)  # far quicker than the standard library's indenting
    except msgspec.DecodeError:  # a lone surrogate
        text = json.dumps(json.loads(text), indent=2)
    click.echo(text)


def _jsonable(value: Any) -> Any:
    if value is None or type(value) in (str, bool):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(value)  # "NaN", "Infinity"
    if isinstance(value, int):
        return value if value.bit_length() < 4096 else hex(value)
    value = untagged(value)
    if isinstance(value, dict):
        return {spell(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _jsonable(dict(zip(value._fields, value)))
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_jsonable, value))
    if dataclasses.is_dataclass(value):
        return {name: _jsonable(getattr(value, name)) for name in value.__dataclass_fields__}
    if isinstance(value, np.generic) and dtypes.is_number(value.dtype) and not isinstance(value.item(), np.generic):
        return _jsonable(value.item())
    if isinstance(value, bytes | bytearray | datetime.date | datetime.time):
        return msgspec.to_builtins(bytes(value) if isinstance(value, bytes) else value)  # base64, ISO 8601
    return _jsonable(value) if value is None or isinstance(value, int | float) else str(value)


def print_saved(info: SaveInfo, as_json: bool) -> None:
    if as_json:
        print_json(info)
        return
    contents = f"{info.format}, {words.counted(info.tensors, 'tensor')}, {words.size(info.nbytes)} of values"
    click.echo(words.printable(f"Wrote {info.path} ({contents}) in {info.seconds:.2f} s."))


def write_page(path: str, text: str) -> None:
    if path == "-":
        click.echo(text.encode(), nl=False)
        return
    place = locate(path)
    place.parent.make_folder()
    place.write(text.encode())
    click.echo(words.printable(f"Wrote {place}."), err=True)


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
