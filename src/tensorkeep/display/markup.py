"""Building HTML in which text stays text: whatever is not `Html` is escaped."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import TypeAlias

from .words import printable


class Html(str):
    """Markup that `tag` made."""


Content: TypeAlias = "str | Iterable[Content] | None"


def join(*contents: Content) -> Html:
    return Html(
        "".join(
            part if isinstance(part, Html) else html.escape(printable(part)) if isinstance(part, str) else join(*part)
            for part in contents
            if part is not None
        )
    )


def tag(spec: str, *contents: Content, **attributes: object) -> Html:
    """An element. `spec` is its name and classes, as in 'td.number'; '_' in an attribute's name stands for '-'."""
    name, *classes = spec.split(".")
    pairs = {"class": " ".join(filter(None, classes)) or None, **attributes}
    spelt = "".join(f' {key.replace("_", "-")}="{join(str(v))}"' for key, v in pairs.items() if v is not None)
    return Html(f"<{name}{spelt}>{join(*contents)}</{name}>")


def table(header: Sequence[str], kinds: Sequence[str], rows: Iterable[Sequence[Content]]) -> Html:
    """`kinds` are the columns' classes."""
    head = tag("tr", (tag(f"th.{kind}", title) for title, kind in zip(header, kinds)))
    body = (tag("tr", (tag(f"td.{kind}", cell) for cell, kind in zip(row, kinds))) for row in rows)
    return tag("div.scroll", tag("table", tag("thead", head), tag("tbody", body)))


def _style() -> Html:
    return tag("style", Html((resources.files(__package__) / "style.css").read_text("utf-8")))


def fragment(body: Html) -> str:
    """For a notebook, whose own styles it leaves alone."""
    return _style() + tag("div.tk", body)


def page(title: str, body: Html) -> str:
    """A whole page. It has no script, and its policy forbids the browser to fetch anything."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"{tag('title', title)}{_style()}</head>{tag('body.tk-page', tag('main.tk', body))}</html>\n"
    )
