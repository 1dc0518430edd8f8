"""tensorkeep average"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import click

from ...errors import some
from ...tools.average import combine
from ...tools.convert import Conversion
from ..options import json_option, reading_options, writing_options
from ..terminal import print_saved, progress_bar


def _numbers(ctx: click.Context, param: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter("it must be numbers with commas between them, such as 1,1,2") from None


# The target is an option, so that forgetting it cannot overwrite the last source.
@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("-t", "--target", metavar="PATH", required=True, help="Where to write the result.")
@click.option("--weights", metavar="W,W,...", callback=_numbers, help="A positive weight for each source.")
@click.option("--sum", "as_sum", is_flag=True, help="Write the sum instead of the mean.")
@click.option("--last", metavar="GLOB", multiple=True, help="Take these from the last source. Repeatable.")
@json_option
@writing_options
@reading_options
def command(
    sources: tuple[str, ...],
    target: str,
    weights: list[float] | None,
    as_sum: bool,
    last: tuple[str, ...],
    as_json: bool,
    dtype: Any,
    reading: dict[str, Any],
    writing: dict[str, Any],
) -> None:
    """Write the mean or sum of several checkpoints."""
    conversion = Conversion(target, **{**writing, **reading})
    with ExitStack() as stack:
        parts = [stack.enter_context(conversion.open(source)) for source in sources]
        result, copied = combine(parts, weights, sum=as_sum, last=last, dtype=dtype)
        with progress_bar("Averaging", result):
            info = conversion.write(result, copied=copied)
    print_saved(info, as_json)
    if copied and not as_json:
        click.echo(f"These differ between the sources and were taken from the last: {some(copied)}.")
