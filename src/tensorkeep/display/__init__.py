"""Showing checkpoints, diffs and runs to people: in a terminal, as a page, and in a notebook."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..api.opening import StrPath
    from ..checkpoint import Checkpoint

# A notebook keeps its output in its file, so it gets fewer rows than a page.
_ROWS = 200


def checkpoint_html(checkpoint: Checkpoint) -> str:
    """For `_repr_html_`. It reads no tensor."""
    from ..tools.summary import summarize
    from . import markup, pages

    return markup.fragment(pages.checkpoint(summarize(checkpoint), most=_ROWS))


def run_html(path: StrPath) -> str:
    """For `_repr_html_`. It reads no tensor, and a run that has saved nothing yet shows as empty."""
    from ..errors import NotFoundError
    from ..run.history import list_steps
    from . import markup, pages

    try:
        steps = list_steps(path)
    except NotFoundError:
        steps = []
    return markup.fragment(pages.run(str(path), steps, most=_ROWS // 10))
