"""The YAML: parsed to nothing but text, lists and dicts, and with the bulk kept away from the parser."""

from __future__ import annotations

import base64
import io
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...errors import UnsupportedError, need, parsing
from ...stores import File
from ...tensor import CHUNK
from ..source import MAX_SIDE_FILE

MAX_DEPTH = 100
# Shorter data is cheaper to parse than to fetch again.
_LONG = 4096
_DATA_LINE = re.compile(rb" +data: +(?=[A-Za-z0-9+/]{64})")
_DATA_END = re.compile(rb"[A-Za-z0-9+/=]{64}( *\r?)")
_VARIABLE = re.compile(r"^- :op: :?variable_v2\n(?:  .*\n?|\n)*+", re.MULTILINE)


class Text(NamedTuple):
    """Base64 that was left in its file."""

    file: File
    offset: int
    length: int


def parse(text: bytes | str, where: object, *, aliases: bool = False) -> Any:
    """Every scalar is text, or bytes if it is tagged as binary, so a variable named `true` or `1e3` keeps its name."""
    yaml = need("yaml", "tensorstream", "A TensorStream checkpoint")
    # PyYAML's own composer recurses in C without a limit, and is several times slower than its events.
    parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)(text)
    anchors: dict[str | None, Any] = {}
    items: list[Any] = []
    outer: list[tuple[list[Any], str | None]] = []
    with parsing(where, "the YAML", yaml.YAMLError):
        for event in iter(parser.get_event, None):
            kind = type(event)
            if kind is yaml.ScalarEvent:
                value = base64.b64decode(event.value) if event.tag and event.tag.endswith("binary") else event.value
                anchors[event.anchor] = value
            elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
                if len(outer) == MAX_DEPTH:
                    raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH}")
                outer.append((items, event.anchor))
                items = []
                continue
            elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
                value = items if kind is yaml.SequenceEndEvent else dict(zip(items[::2], items[1::2]))
                items, anchor = outer.pop()
                anchors[anchor] = value
            elif kind is yaml.AliasEvent:
                if not aliases:
                    raise ValueError("it uses an alias, which TensorStream refuses too")
                value = anchors.get(event.anchor)
            else:
                continue
            items.append(value)
        (document,) = items
    return document


def read(file: File) -> Any:
    """A checkpoint's document, in which a variable's long `data` is a `Text`."""
    outline, texts = _outline(file)
    document = parse(outline, file.place)
    variables = document.get("variables") if isinstance(document, dict) else None
    for variable in variables.values() if isinstance(variables, dict) else ():
        if isinstance(variable, dict) and isinstance(data := variable.get("data"), str):
            variable["data"] = texts.pop(data, data)
    if texts:  # some line was not the whole value that it looked like
        _limit(file, file.size)
        return parse(file.read(), file.place)
    return document


def _outline(file: File) -> tuple[bytes, dict[str, Text]]:
    """The file with a token in place of each long line of data, and what the tokens stand for."""
    outline, texts = io.BytesIO(), dict[str, Text]()
    mark, copied = os.urandom(8).hex(), 0
    for start, end, head, tail in _long_lines(file):
        before, after = _DATA_LINE.match(head), _DATA_END.fullmatch(tail, len(tail.rstrip(b" \r")) - 64)
        if before and after:
            first, last, token = start + before.end(), end - len(after[1]), f"{mark}-{len(texts)}"
            _limit(file, outline.tell() + first - copied)
            outline.write(file.read(copied, first - copied) + token.encode())
            texts[token], copied = Text(file, first, last - first), last
    _limit(file, outline.tell() + file.size - copied)
    outline.write(file.read(copied))
    return outline.getvalue(), texts


def _long_lines(file: File) -> Iterator[tuple[int, int, bytes, bytes]]:
    """The start and end of each long line, and its first and last bytes."""
    window, base, start = bytearray(min(CHUNK, file.size)), 0, 0
    file.read_into(0, memoryview(window))

    def slide(to: int) -> None:
        nonlocal base
        base = to
        del window[file.size - base :]
        file.read_into(base, memoryview(window))

    while start + _LONG < file.size:
        if start + _LONG > base + len(window):
            slide(start)
        if (newline := window.rfind(b"\n", start - base, start - base + _LONG)) >= 0:
            start = base + newline + 1
            continue
        head = bytes(window[start - base : start - base + 256])
        while (newline := window.find(b"\n", max(0, start - base))) < 0 and base + len(window) < file.size:
            slide(base + len(window) - 256)
        end = newline if newline >= 0 else len(window)
        yield start, base + end, head, bytes(window[end - 256 : end])
        start = base + end + 1


def _limit(file: File, nbytes: int) -> None:
    if nbytes > MAX_SIDE_FILE:
        raise UnsupportedError(
            f"{file.place} has over {MAX_SIDE_FILE:,} bytes besides its long lines of data, which is the limit. "
            "Use the file as TensorStream wrote it, with each variable's data on one line."
        )


def declared_dtypes(graph: str, where: object) -> dict[str, str]:
    """Each variable's name in checkpoints, and TensorStream's name for its dtype."""
    # Most of a graph is initial values, one number a line. Unless it was reformatted, they need no parsing.
    found = _VARIABLE.findall(graph)
    is_plain = len(found) == graph.count(":op: variable_v2") > 0 and not any(": *" in entry for entry in found)
    operations = parse("".join(found) if is_plain else graph, where, aliases=True)
    declared = {}
    with parsing(where, "the graph", AttributeError):
        for operation in operations:
            if operation[":op"].lstrip(":") == "variable_v2":
                name = (operation.get(":attrs") or {}).get(":var_name", operation[":name"])
                declared[name.decode() if isinstance(name, bytes) else name] = operation[":data_type"].lstrip(":")
    return declared


def quoted(value: str | bytes) -> bytes:
    """A scalar that no parser takes for anything but what it is. Python's escapes are all YAML's too."""
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            return b"!!binary " + base64.b64encode(value)  # type: ignore[arg-type]
    return b'"%b"' % value.encode("unicode_escape").replace(b'"', b'\\"')
