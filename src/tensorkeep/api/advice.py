"""Saying why a checkpoint does not fit a state, and which option would make it."""

from __future__ import annotations

from collections import Counter

from ..checkpoint import Checkpoint
from ..errors import some
from ..frameworks import RestoreReport

_SAMPLE = 200


def explain(checkpoint: Checkpoint, report: RestoreReport, remedy: str) -> str:
    verdict = "does not fit the state" if report.restored else "has nothing that fits the state"
    lines = [f"{checkpoint.path} {verdict}, and nothing was changed."]
    if report.missing:
        lines.append(f"  Missing from the checkpoint: {some(report.missing)}")
    if report.unexpected:
        lines.append(f"  Unexpected in the checkpoint: {some(report.unexpected)}")
    lines += [f"  {name!r}: {reason}" for name, reason in list(report.mismatched.items())[:5]]
    if len(report.mismatched) > 5:
        lines.append(f"  and {len(report.mismatched) - 5:,} more that differ")
    if options := _options_that_match(report.missing, report.unexpected):
        lines.append(f"The names would match with {options}.")
    else:
        lines.append(remedy if report.restored else "Compare the names with `tensorkeep inspect`, and use rename=.")
    return "\n".join(lines)


def _endings(name: str) -> list[tuple[str, str]]:
    """Each way to cut a name after a separator."""
    cuts = [0, *(at + 1 for at, letter in enumerate(name) if letter in "./")]
    return [(name[:at], name[at:]) for at in cuts]


def _options_that_match(wanted: list[str], stored: list[str]) -> str | None:
    """Find the change of prefix that pairs the most names."""
    prefixes: dict[str, list[str]] = {}
    for name in wanted[:_SAMPLE]:
        for prefix, ending in _endings(name):
            prefixes.setdefault(ending, []).append(prefix)
    votes = Counter(
        (theirs, ours)
        for name in stored[: 50 * _SAMPLE]
        for theirs, ending in _endings(name)
        for ours in prefixes.get(ending, ())[:4]
    )
    if not votes:
        # A module that is missing altogether is reported by its own name alone.
        return (
            f"add_prefix={wanted[0] + '/'!r}" if len(wanted) == 1 and len(stored) > 1 and "/" not in stored[0] else None
        )
    strip, add = max(votes, key=lambda change: (votes[change], -len(change[0]) - len(change[1])))
    if strip and add and 2 * votes[strip, add] < min(len(wanted), _SAMPLE):
        return None
    select, _, strip = strip.rpartition("/")
    options = {"select": select, "strip_prefix": strip, "add_prefix": add}
    return ", ".join(f"{option}={value!r}" for option, value in options.items() if value)
