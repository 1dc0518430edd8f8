"""The options that pick and rename parts of a tree, shared by every call."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import MissingNameError, UsageError, some
from . import OPTIMIZER, Tagged, Tree, children, leaves, spell, with_children

ABSENT: Any = object()
Path = tuple[Any, ...]


def subtree(tree: Tree, name: str) -> Tree:
    """What lies under `name`, or ABSENT. In a flat tree that is every key that starts with `name/`."""
    branch = children(tree) or {}
    if name in branch:
        return branch[name]
    below = {}
    for key, node in branch.items():
        spelt = spell(key)
        if spelt == name:
            return node
        if name.startswith(spelt + "/") and (found := subtree(node, name[len(spelt) + 1 :])) is not ABSENT:
            return found
        if spelt.startswith(name + "/"):
            below[spelt[len(name) + 1 :]] = node
    return below or ABSENT


def select(tree: Tree, name: str, where: object) -> Tree:
    if not isinstance(name, str):
        raise UsageError(f"select={name!r:.60} must be one name. For several, use include=.")
    found = subtree(tree, name.rstrip("/"))
    if found is ABSENT:
        found = leaves(tree).get(name, ABSENT)  # a name with a suffix
    if found is ABSENT:
        top = list(dict.fromkeys(known.partition("/")[0] for known in leaves(tree)))
        if any(known.startswith(name + ".") for known in top):
            hint = f"For dotted names use include={name + '.*'!r} and strip_prefix={name + '.'!r}."
        else:
            hint = f"Choose from {some(difflib.get_close_matches(name, top) or top, 8)}."
        raise MissingNameError(f"{where} holds nothing under {name!r}. {hint}")
    return found


def matcher(globs: str | Iterable[str]) -> Callable[[str], Any]:
    """A test for names. A glob also covers all that lies under what it matches, and a name matches itself."""
    patterns = list(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else [globs]
    if not all(isinstance(glob, str) for glob in patterns):
        raise UsageError(f"{globs!r:.60} is not a glob. Give a string such as 'head.*', or a list of them.")
    choices = [fnmatch.translate(glob + tail) for glob in patterns for tail in ("", "/*")]
    choices += [re.escape(glob) + r"(/|\Z)" for glob in patterns]
    return re.compile("|".join(choices) or "(?!)").match


@dataclass(frozen=True)
class Naming:
    """Filters names, then strips a prefix, renames, and adds a prefix."""

    include: str | Iterable[str] | None = None
    exclude: str | Iterable[str] | None = None
    strip_prefix: str = ""
    add_prefix: str = ""
    rename: Mapping[Any, str] | None = None

    def keeps(self, name: str) -> bool:
        return bool((self.include is None or matcher(self.include)(name)) and not matcher(self.exclude or ())(name))

    def apply(self, tree: Tree, where: object) -> Tree:
        if self.include is None and not (self.exclude or self.strip_prefix or self.add_prefix or self.rename):
            return tree
        included = None if self.include is None else matcher(self.include)
        excluded = matcher(self.exclude or ())
        renamed = _renamer(self.rename or {})
        strip, add = self.strip_prefix or "", self.add_prefix or ""
        root = _Branch()
        placed: dict[str, tuple[str, bool]] = {}
        for path, nodes in _paths(tree):
            old = "/".join(map(spell, path))
            new = add + renamed(old.removeprefix(strip))
            # A glob may be written for the stored name or for the new one.
            if (included and not (included(old) or included(new))) or excluded(old) or excluded(new):
                continue
            if new in placed and (new != old or placed[new][1]):
                raise UsageError(
                    f"{where}: {placed[new][0]!r} and {old!r} would both be named {new!r}. "
                    "Exclude or rename one of them."
                )
            placed[new] = (old, new != old)
            root.put(*_move(path, nodes, new))
        return root.build(tree, lambda name: add + renamed(name.removeprefix(strip)))


def _renamer(rules: Mapping[Any, str]) -> Callable[[str], str]:
    """The first rule that fits applies: an exact name, else a subtree's name, a glob or a compiled regex."""
    if not isinstance(rules, Mapping) or not all(
        isinstance(part, str | re.Pattern) for r in rules.items() for part in r
    ):
        raise UsageError(f"rename={rules!r:.60} must be a dict from old names or patterns to new ones.")
    patterns: list[tuple[re.Pattern[str], str]] = []
    for old, new in rules.items():
        if isinstance(old, re.Pattern):
            patterns.append((old, new))
        elif "*" in old:
            if new.count("*") > old.count("*"):
                raise UsageError(f"rename: {new!r} has more '*' than {old!r} can fill. Remove one.")
            first, *rest = (part.replace("\\", r"\\") for part in new.split("*"))
            template = first + "".join(rf"\g<{n}>{part}" for n, part in enumerate(rest, 1))
            patterns.append((re.compile("(?s)^" + "(.*?)".join(map(re.escape, old.split("*"))) + r"\Z"), template))

    def renamed(name: str) -> str:
        end = len(name)
        while end > 0:
            if name[:end] in rules:
                return rules[name[:end]] + name[end:]
            end = name.rfind("/", 0, end)
        for pattern, template in patterns:
            result, count = pattern.subn(template, name)
            if count:
                return result
        return name

    return renamed


def _paths(tree: Tree, path: Path = (), nodes: Path = ()) -> Iterator[tuple[Path, Path]]:
    """Each leaf's keys, and the node that each key leads to."""
    for key, node in (children(tree) or leaves(tree)).items():
        if children(node):
            yield from _paths(node, (*path, key), (*nodes, node))
        else:
            yield (*path, key), (*nodes, node)


def _move(path: Path, nodes: Path, name: str) -> tuple[Path, Path]:
    """A path that spells `name` and keeps the old one's outer and inner keys, so that nesting survives."""
    head, tail = 0, len(path)
    while head < tail - 1 and name.startswith(spell(path[head]) + "/"):
        name = name[len(spell(path[head])) + 1 :]
        head += 1
    while tail > head and (name == (last := spell(path[tail - 1])) or name.endswith("/" + last)):
        if name == last:
            return (*path[:head], *path[tail - 1 :]), (*nodes[:head], *nodes[tail - 1 :])
        name = name[: -len(last) - 1]
        tail -= 1
    # The changed middle of the name becomes one key, in a flat tree even if it contains '/'.
    if tail == head and len(path) == 1:
        return (f"{name}/{spell(path[0])}",), nodes
    stands_for = nodes[tail - 1] if tail > head else {}
    return (*path[:head], name, *path[tail:]), (*nodes[:head], stands_for, *nodes[tail:])


class _Branch:
    """A branch under construction, which remembers the nodes that its children were made from."""

    def __init__(self) -> None:
        self.children: dict[Any, Any] = {}
        self.models: dict[Any, Tree] = {}

    def put(self, path: Path, nodes: Path) -> None:
        key = path[0]
        if len(path) == 1:
            if isinstance(there := self.children.get(key), _Branch):
                self.children.update({f"{key}/{name}": leaf for name, leaf in leaves(there.build({})).items()})
            self.children[key] = nodes[0]
        elif isinstance(below := self.children.setdefault(key, _Branch()), _Branch):
            self.models.setdefault(key, nodes[0])
            below.put(path[1:], nodes[1:])
        else:  # a leaf has this key, as 'w' has beside 'w/Adam'
            self.children["/".join(map(spell, path))] = nodes[-1]

    def build(self, model: Tree, renamed: Callable[[str], str] = str) -> Tree:
        built = {
            key: child.build(self.models[key], renamed) if isinstance(child, _Branch) else child
            for key, child in self.children.items()
        }
        node = with_children(model, built) if children(model) else built
        if type(node) is Tagged and node.kind == OPTIMIZER and node.info:
            node.info = list(map(renamed, node.info))
        return node


def merge(trees: list[tuple[str, Tree]]) -> Tree:
    """Join trees, each given with where it came from. A name may stand in only one."""
    owners: dict[str, object] = {}
    for where, tree in trees:
        for name in leaves(tree):
            if name in owners:
                raise UsageError(f"{name!r} is in both {owners[name]} and {where}. Exclude it or drop one path.")
            owners[name] = where
    root = _Branch()
    for _, tree in trees:
        for path, nodes in _paths(tree):
            root.put(path, nodes)
    return root.build({})
