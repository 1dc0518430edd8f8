"""tensorkeep inspect"""

from __future__ import annotations

from typing import Any

import click

from ...api import opening
from ...display import text
from ...tools.stats import stats
from ...tools.summary import summarize
from ..options import all_option, html_option, json_option, reading_options
from ..terminal import print_json, print_lines, progress_bar, write_page


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--stats/--no-stats", "with_stats", default=None, help="Read the values too; the default with --html.")
@all_option
@json_option
@html_option
@reading_options
def command(
    paths: tuple[str, ...],
    with_stats: bool | None,
    everything: bool,
    as_json: bool,
    html: str | None,
    reading: dict[str, Any],
) -> None:
    """Show what a checkpoint holds. Several paths are merged."""
    found = None
    with opening.open(paths, **reading) as checkpoint:
        summary = summarize(checkpoint)
        if with_stats or (html and with_stats is None):
            with progress_bar("Reading", checkpoint):
                found = stats(checkpoint)
    if html:
        from ...display import markup, pages

        write_page(html, markup.page(summary.path, pages.checkpoint(summary, found)))
    if as_json:
        print_json(summary if found is None else {**vars(summary), "stats": found})
    elif not html:
        print_lines(text.summary_lines(summary, everything) if found is None else text.stats_lines(summary, found))
