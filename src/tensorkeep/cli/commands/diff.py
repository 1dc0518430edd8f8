"""tensorkeep diff"""

from __future__ import annotations

from typing import Any

import click

from ...display import markup, pages, text
from ...tools.diff import diff, open_pair
from ..options import all_option, html_option, json_option, reading_options
from ..terminal import print_json, print_lines, progress_bar, write_page


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--rtol", type=float, default=0, help="Allow each number to move by this share of its size in A.")
@click.option("--atol", type=float, default=0, help="Allow each number to move by this much.")
@all_option
@json_option
@html_option
@reading_options
def command(
    a: str, b: str, rtol: float, atol: float, everything: bool, as_json: bool, html: str | None, reading: dict[str, Any]
) -> None:
    """Compare two checkpoints. Exits with 1 if they differ."""
    with open_pair(a, b, reading) as (old, new), progress_bar("Comparing", old, new):
        found = diff(old, new, rtol=rtol, atol=atol)
    if html:
        write_page(html, markup.page(f"{found.a} → {found.b}", pages.diff(found)))
    if as_json:
        print_json({"equal": not found, **vars(found)})
    elif not html:
        print_lines(text.diff_lines(found, everything))
    if found:
        raise SystemExit(1)
