"""From the many ways to name a TensorFlow checkpoint to its files."""

from __future__ import annotations

import errno
import re

from ...errors import NotFoundError, damaged, some
from ...stores import Place
from ..containers import table
from ..source import Source

STATE = "checkpoint"
_LATEST = re.compile(rb"""^[^#\n"']*?\bmodel_checkpoint_path\s*:\s*(["'])((?:\\.|[^\\\n])*?)\1""", re.MULTILINE)
_ESCAPE = re.compile(rb"""\\(?:([0-3]?[0-7]{1,2})|x([0-9a-fA-F]{1,2})|([\\'"]))""")
_BUNDLE_PART = re.compile(r"(.*)\.(?:index|meta|data-[0-9?*]+(?:-of-[0-9?*]+)?)", re.DOTALL)
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})", re.DOTALL)


def index_of(prefix: Place) -> Place:
    return prefix.parent / f"{prefix.name}.index"


def prefix_of(place: Place) -> Place:
    """The prefix of the bundle that `place` would be a file of, or `place` itself."""
    match = _BUNDLE_PART.fullmatch(place.name)
    return place.parent / match[1] if match and match[1] else place


def data_file(prefix: Place, shard: int, shards: int) -> Place:
    return prefix.parent / f"{prefix.name}.data-{shard:05d}-of-{shards:05d}"


def _is_file(place: Place) -> bool:
    return (info := place.info()) is not None and not info.is_folder


def _looks_like_index(index: Source) -> bool:
    # One that is cut short still starts with the empty key, and its reader can say what is wrong.
    return index.is_file and (index.head[:2] == b"\0\0" or table.is_table(index.file))


def bundle(source: Source) -> Source | None:
    """The index of the V2 checkpoint that `source` names."""
    place = source.place
    if source.is_folder or place.name == "saved_model.pb":
        if source.is_folder and "variables" not in source.names:
            return None
        prefixes = [source.folder / "variables" / "variables"]
    elif source.is_file and place.name.endswith(".index"):
        return source if _looks_like_index(source) else None
    else:
        # Like TensorFlow, prefer a bundle to a V1 file that has the name of its prefix.
        prefixes = [place] if source.info is None or is_v1(source) else []
        prefixes += {prefix_of(place)} - {place}
    return next(filter(_looks_like_index, (source.at(index_of(prefix)) for prefix in prefixes)), None)


def is_v1(source: Source) -> bool:
    """Whether a file starts with the empty key and the metadata, in a plain or a compressed block."""
    if re.match(rb"\0\0(?:[\x80-\xff]{1,4}[\1-\x7f]|[\4-\x7f])\n[\x80-\xff]{0,4}[\1-\x7f][\n\x12]", source.head):
        return True
    return b"\0\0" in source.head[:12] and table.is_table(source.file)


def v1_files(source: Source) -> list[Source]:
    """The V1 files that `source` names: itself, those that match it as a pattern, or the shards of its prefix."""
    if source.info is not None:
        return [source] if is_v1(source) else []
    name, folder = source.place.name, source.place.parent
    pattern = re.escape(name).replace(r"\?", ".").replace(r"\*", ".*")
    if pattern == re.escape(name):
        pattern += r"-\d{5}-of-\d{5}"
    files = [source.at(folder / entry) for entry in filter(re.compile(pattern).fullmatch, folder.names())]
    return files if any(map(is_v1, files)) else []


def check_shards(source: Source, files: list[Source]) -> None:
    """A pattern finds what is left of a checkpoint, so see that nothing is gone."""
    names = {file.place.name for file in files}
    for prefix, count in {(match[1], match[3]) for match in map(_SHARD.fullmatch, names) if match}:
        if missing := {f"{prefix}-{shard:05d}-of-{count}" for shard in range(int(count))} - names:
            raise damaged(source, f"its shard {some(sorted(missing))} is missing")


def _unescape(match: re.Match[bytes]) -> bytes:
    return match[3] or bytes([int(match[1], 8) if match[1] else int(match[2], 16)])


def latest(source: Source) -> Source:
    """What the `checkpoint` file names, if `source` is that file or its folder. Otherwise `source`."""
    state = source.at(source.place / STATE) if STATE in source.names else source
    if state.place.name != STATE or b"model_checkpoint_path" not in state.head or b"\0" in state.head:
        return source
    match = _LATEST.search(state.side_file())
    if not match:
        return source
    path = _ESCAPE.sub(_unescape, match[2]).decode(errors="replace")
    for relative in _guesses(path, state.folder.name):
        found = source.at(state.member(relative))
        if _is_file(index_of(found.place)) or v1_files(found):
            return found
    here = [name for name in state.folder.names() if name != STATE and ".data-" not in name]
    raise NotFoundError(
        f"{state} names {path!r} as the latest checkpoint, but that is not in its folder, "
        f"which holds {some(here) or 'nothing else'}. Name the checkpoint that you want.",
        errno.ENOENT,
    )


def _guesses(path: str, folder: str) -> list[str]:
    """Where a path may lead within the folder. An absolute one goes stale when the folder is moved or renamed."""
    parts = [part for part in re.split(r"[/\\]", path) if part not in ("", ".")]
    starts = list(range(len(parts)))
    if re.match(r"[/\\]|\w+:", path):
        starts.sort(key=lambda start: not start or parts[start - 1] != folder)
    tails = ("/".join(parts[start:]) for start in starts[:64] if ".." not in parts[start:])
    return [tail for tail in tails if not re.match(r"\w+:", tail)]
