"""tensorkeep ls"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from ...display import charts, markup, pages, text
from ...run.history import Step, list_steps
from ...tools.drift import drift
from ..options import all_option, html_option, json_option, reading_options
from ..terminal import print_json, print_lines, progress_bar, write_page

#: The heat map reads at most this many steps, spread evenly.
_MOST_COMPARED = 33


@click.command()
@click.argument("run")
@click.option("--heat-map/--no-heat-map", default=True, help="With --html: read the steps to show how layers moved.")
@all_option
@json_option
@html_option
@reading_options
def command(
    run: str, heat_map: bool, everything: bool, as_json: bool, html: str | None, reading: dict[str, Any]
) -> None:
    """List a run's steps with their sizes and metrics.

    The reading options choose the tensors of the heat map.
    """
    steps = list_steps(run)
    if html:
        heat = _heat_map([step for step in steps if not step.damage], reading) if heat_map else None
        write_page(html, markup.page(run, pages.run(run, steps, heat)))
    if as_json:
        print_json({"path": run, "steps": steps})
    elif not html:
        print_lines(text.run_lines(run, steps, everything))


def _heat_map(steps: Sequence[Step], reading: dict[str, Any]) -> markup.Html | None:
    # An even stride back from the newest, because columns over unequal spans could not be compared.
    steps = steps[:: -max(1, -(-len(steps) // _MOST_COMPARED))][::-1]
    with progress_bar("Comparing"):
        columns = drift([step.path for step in steps], **reading)
    return charts.heat_map([step.step for step in steps], columns) if any(columns) else None
