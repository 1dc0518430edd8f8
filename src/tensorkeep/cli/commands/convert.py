"""tensorkeep convert"""

from __future__ import annotations

from typing import Any

import click

from ...tools.casting import cast
from ...tools.convert import Conversion
from ..options import json_option, reading_options, writing_options
from ..terminal import print_saved, progress_bar


@click.command()
@click.argument("source")
@click.argument("target")
@json_option
@writing_options
@reading_options
def command(
    source: str, target: str, as_json: bool, dtype: Any, reading: dict[str, Any], writing: dict[str, Any]
) -> None:
    """Write a checkpoint in another format."""
    conversion = Conversion(target, **{**writing, **reading})
    with conversion.open(source) as checkpoint:
        result = cast(checkpoint, dtype)
        with progress_bar("Converting", result):
            info = conversion.write(result)
    print_saved(info, as_json)
