"""tensorkeep verify"""

from __future__ import annotations

import dataclasses
from typing import Any

import click

from ...api import opening
from ...display.words import printable
from ...errors import DamagedCheckpointError
from ..group import complain
from ..options import json_option, reading_options
from ..terminal import print_json, progress_bar


@click.command()
@click.argument("path")
@json_option
@reading_options
def command(path: str, as_json: bool, reading: dict[str, Any]) -> None:
    """Read every byte of a checkpoint and check it. Exits with 1 if it is damaged."""
    try:
        with opening.open(path, **reading) as checkpoint, progress_bar("Verifying", checkpoint):
            report = opening.verify(checkpoint)
    except DamagedCheckpointError as error:
        if as_json:
            print_json({"ok": False, "path": path, "error": str(error)})
        else:
            complain(error)
        raise SystemExit(1) from None
    if as_json:
        print_json({"ok": True, **dataclasses.asdict(report), "complete": report.complete})
    else:
        click.echo(printable(str(report)))
