"""The options that several commands share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import click
import msgspec

Command = Callable[..., None]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
all_option = click.option("--all", "everything", is_flag=True, help="Fold and leave out nothing.")


def _page_name(ctx: click.Context, param: click.Parameter, path: str | None) -> str | None:
    # Arguments in the wrong order must not put a page where a checkpoint was.
    if path not in (None, "-") and not str(path).lower().endswith((".html", ".htm")):
        raise click.BadParameter("it must be a name that ends in .html, or - for standard output")
    return path


html_option = click.option("--html", metavar="FILE", callback=_page_name, help="Write a self-contained page.")

_READING = [
    click.option("--format", metavar="NAME", help="The format to read, instead of recognising it."),
    click.option("--select", metavar="NAME", help="Read only this subtree."),
    click.option("--include", metavar="GLOB", multiple=True, help="Keep only names that match. Repeatable."),
    click.option("--exclude", metavar="GLOB", multiple=True, help="Drop names that match. Repeatable."),
    click.option("--strip-prefix", metavar="TEXT", help="Remove this from the start of names."),
    click.option("--add-prefix", metavar="TEXT", help="Put this before every name."),
    click.option("--rename", metavar="OLD=NEW", multiple=True, help="Rename; both may hold '*'. Repeatable."),
    click.option("--dtypes", metavar="[GLOB=]DTYPE", multiple=True, help="For files that record none. Repeatable."),
    click.option("--rank", type=int, help="Whose values to take, where those of several ranks differ."),
    click.option("--step", type=int, help="Which step of a TensorStream folder to read."),
]


def reading_options(command: Command) -> Command:
    """Adds the options of `tensorkeep.open`, and passes those that were given as the dict `reading`."""

    @functools.wraps(command)
    def gathered(**arguments: Any) -> None:
        names = (
            "format",
            "select",
            "include",
            "exclude",
            "strip_prefix",
            "add_prefix",
            "rename",
            "dtypes",
            "step",
            "rank",
        )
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


_WRITING = [
    click.option("--to", metavar="NAME", help="The format to write, instead of going by the extension."),
    click.option(
        "--dtype",
        metavar="[GLOB=]DTYPE",
        multiple=True,
        help="Cast the tensors that match, or all of that kind (such as all floats). Repeatable.",
    ),
    click.option("--compress", is_flag=True, help="Compress losslessly."),
    click.option("--max-shard-size", metavar="SIZE", help="Write shards of at most this size, such as 5GB."),
    click.option("-o", "--option", metavar="NAME=VALUE", multiple=True, help="An option of the writer. Repeatable."),
]


def writing_options(command: Command) -> Command:
    """Adds the options of `tensorkeep.convert`: passes `dtype`, and the rest as the dict `writing`."""

    @functools.wraps(command)
    def gathered(option: tuple[str, ...], dtype: tuple[str, ...], **arguments: Any) -> None:
        if not all("=" in pair for pair in option):
            raise click.BadParameter("it must look like NAME=VALUE", param_hint="--option")
        writing = {name.replace("-", "_"): _value(text) for name, _, text in (pair.partition("=") for pair in option)}
        writing |= {name: value for name in ("to", "compress", "max_shard_size") if (value := arguments.pop(name))}
        rules = [{glob: name} if glob else name for glob, _, name in (rule.rpartition("=") for rule in dtype)]
        command(writing=writing, dtype=rules or None, **arguments)

    return functools.reduce(lambda inner, option: option(inner), reversed(_WRITING), gathered)


def _value(text: str) -> Any:
    """JSON where it is JSON, as numbers, true and {"a": 1} are, and otherwise the text."""
    try:
        return msgspec.json.decode({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (msgspec.DecodeError, UnicodeError):
        return text
