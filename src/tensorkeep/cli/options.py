"""The options that several commands share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import click

Command = Callable[..., None]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

_READING = [
    click.option("--format", metavar="NAME", help="The format to read, instead of recognising it."),
    click.option("--select", metavar="NAME", help="Read only this subtree."),
    click.option("--include", metavar="GLOB", multiple=True, help="Keep only names that match. Repeatable."),
    click.option("--exclude", metavar="GLOB", multiple=True, help="Drop names that match. Repeatable."),
    click.option("--strip-prefix", metavar="TEXT", help="Remove this from the start of names."),
    click.option("--add-prefix", metavar="TEXT", help="Put this before every name."),
    click.option("--rename", metavar="OLD=NEW", multiple=True, help="Rename; both may hold '*'. Repeatable."),
    click.option("--dtypes", metavar="[GLOB=]DTYPE", multiple=True, help="For files that record none. Repeatable."),
    click.option("--step", type=int, help="Which step of a TensorStream folder to read."),
]


def reading_options(command: Command) -> Command:
    """Adds the options of `tensorkeep.open`, and passes those that were given as the dict `reading`."""

    @functools.wraps(command)
    def gathered(**arguments: Any) -> None:
        names = ("format", "select", "include", "exclude", "strip_prefix", "add_prefix", "rename", "dtypes", "step")
        reading = {name: value for name in names if (value := arguments.pop(name)) not in (None, ())}
        if "rename" in reading:
            if not all("=" in rule for rule in reading["rename"]):
                raise click.BadParameter("it must look like OLD=NEW", param_hint="--rename")
            reading["rename"] = dict(rule.split("=", 1) for rule in reading["rename"])
        if "dtypes" in reading:
            rules = (rule.rpartition("=") for rule in reading["dtypes"])
            reading["dtypes"] = {glob or "*": dtype for glob, _, dtype in rules}
        command(reading=reading, **arguments)

    return functools.reduce(lambda inner, option: option(inner), reversed(_READING), gathered)
