"""Telling what a failed download left in place of a checkpoint's file."""

from __future__ import annotations

import codecs
import re

from ..errors import DamagedCheckpointError
from ..stores import File, Place

#: What browsers, huggingface_hub and download tools add to a name until the file is whole.
UNFINISHED = (".incomplete", ".part", ".partial", ".crdownload", ".download", ".opdownload")
#: No pointer or error page is larger, so a larger file need not be looked at.
LARGEST_STAND_IN = 4 << 20
HEAD = 4096

_AGAIN = "Download it again"
_FROM_SERVER = f"{_AGAIN} from the direct link to the file (on Hugging Face, /resolve/ and not /blob/), logged in"
_STAND_INS = (
    (
        rb"version https://(git-lfs|hawser)\.github\.com/",
        "a Git LFS pointer, not the file that it points to",
        "Run `git lfs pull` in its repository",
    ),
    (
        rb"(\.\./)*(\.git)?/annex/objects/",
        "a git-annex pointer, not the file that it points to",
        "Run `git annex get` in its repository",
    ),
    (
        rb"(<\?xml[^>]*>\s*|<!--[^>]*>\s*)*<(!doctype\s+html|html|head|body|title|h1)[\s>]",
        "an HTML page, probably an error or login page saved by a failed download",
        _FROM_SERVER,
    ),
    (
        rb'(<\?xml[^>]*>\s*)?<Error>|\{\s*"error"\s*:\s*"[^"]*"\s*\}\s*\Z|Invalid (username or password|credentials)'
        rb"|(Entry|Repository|Revision) not found|Access to \w+ \S+ is restricted|(404:? )?Not Found\s*\Z",
        "a server's error message, saved by a failed download",
        _FROM_SERVER,
    ),
)


def stand_in(place: Place, head: bytes) -> DamagedCheckpointError | None:
    """The error for a text that stands where the file should be."""
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if text.startswith(b"{") and b'"error"' not in text[:32]:
        return None
    if text[:1].isascii() and b"\0" not in text:  # spares checkpoints the cost of compiling the patterns
        for pattern, what, remedy in _STAND_INS:
            if re.match(pattern, text, re.IGNORECASE):
                return DamagedCheckpointError(f"{place} is {what}. {remedy}.")
    return None


def blank(place: Place, head: bytes) -> DamagedCheckpointError | None:
    """The error for a file with nothing at its start. Raw data may look so, so ask only once reading has failed."""
    if head.strip(b"\0"):
        return None
    what = "starts with nothing but zeros" if head else "is empty"
    return DamagedCheckpointError(f"{place} {what}, as after a download or copy that did not finish. {_AGAIN}.")


def unfinished(place: Place) -> DamagedCheckpointError | None:
    """The error for a file that is marked as still arriving. It may have its full size, with zeros in the gaps."""
    if place.name.lower().endswith(UNFINISHED):
        return DamagedCheckpointError(
            f"{place} is named as an unfinished download. Finish the download, or rename the file if it is whole."
        )
    if place.local_path is not None and (control := place.parent / f"{place.name}.aria2").info() is not None:
        return DamagedCheckpointError(f"{place} is an unfinished download: {control} is still there. Finish it.")
    return None


def arriving(place: Place) -> str:
    """For a file that is missing: a remark on its unfinished download, if one lies beside it."""
    for name in place.parent.names() if place.local_path is not None else ():
        if name.startswith(place.name + ".") and name.endswith(UNFINISHED):
            return f" ({name!r} is an unfinished download of it)"
    return ""


def explain(file: File, error: Exception) -> DamagedCheckpointError | None:
    """A better account of why reading the file failed, if a download is to blame."""
    head = file.read(0, min(HEAD, file.size))
    if found := stand_in(file.place, head) or blank(file.place, head):
        return found
    if not file.read(max(0, file.size - 256)).strip(b"\0"):
        return DamagedCheckpointError(f"{error} {file.place} ends in zeros, as an unfinished download may.")
    return None
