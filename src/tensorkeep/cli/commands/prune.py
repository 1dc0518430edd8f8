"""tensorkeep prune"""

from __future__ import annotations

import re

import click

from ...display import words
from ...run.retention import prune
from ..options import json_option
from ..terminal import print_json, progress_bar


def _best(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[str, str, int] | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(.+):(min|max)(?::([1-9][0-9]*))?", text)):
        raise click.BadParameter("it must look like loss:min or accuracy:max:3")
    return found[1], found[2], int(found[3] or 1)


@click.command()
@click.argument("run")
@click.option("--keep-last", metavar="N", type=click.IntRange(min=1), help="Keep the newest N steps.")
@click.option("--keep-best", metavar="METRIC:min|max[:N]", callback=_best, help="Keep the best step, or the best N.")
@click.option("--keep-every", metavar="STEPS|TIME", help="Keep multiples of a number, or one for each span such as 6h.")
@click.option("-n", "--dry-run", is_flag=True, help="Say what would be removed, and remove nothing.")
@json_option
def command(
    run: str,
    keep_last: int | None,
    keep_best: tuple[str, str, int] | None,
    keep_every: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Remove the steps of a run that no rule keeps."""
    if keep_last is None and keep_best is None and keep_every is None:
        raise click.UsageError("Say what to keep, with --keep-last, --keep-best or --keep-every.")
    with progress_bar("Verifying the newest step"):
        removed = prune(run, keep_last=keep_last, keep_best=keep_best, keep_every=keep_every, dry_run=dry_run)
    if as_json:
        print_json({"path": run, "dry_run": dry_run, "removed": removed})
    elif removed:
        listed = ", ".join(f"{step.step}{' (the best)' * step.best}" for step in removed)
        click.echo(f"{'Would remove' if dry_run else 'Removed'} {words.counted(len(removed), 'step')}: {listed}.")
    else:
        click.echo("Nothing to remove.")
