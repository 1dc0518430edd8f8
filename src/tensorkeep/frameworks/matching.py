"""Pairing the keys of a live container with those of a stored one."""

from __future__ import annotations

import enum
import re
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from typing import Any

from ..tree import Tree, children, spell, untagged

#: The attributes under which DDP, torch.compile, FSDP and activation checkpointing keep what they wrap.
WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_WRAPPER = re.compile(rf"(?<![^./])(?:{'|'.join(WRAPPERS)})\.")


def branch(node: Tree) -> Mapping[Any, Tree] | None:
    """Like `tree.children`, but empty containers and lists of scalars count too."""
    node = untagged(node)
    if type(node) is dict:
        return node
    return dict(enumerate(node)) if type(node) in (list, tuple) else None


def plain_key(key: Any) -> Any:
    if isinstance(key, enum.Enum):
        return plain_key(key.value)
    return tuple(map(plain_key, key)) if isinstance(key, tuple) else key


def known_keys(keys: Collection[Any]) -> dict[Any, Any]:
    """By their plain forms, the keys, and the other members of an enum that they all belong to."""
    cls, *others = set(map(type, keys)) or [object]
    members = list(cls) if issubclass(cls, enum.Enum) and not others else []
    return {plain: key for key in (*members, *keys) if isinstance(plain := plain_key(key), Hashable)}


def pair(
    keys: Collection[Any], stored: Mapping[Any, Tree], exact: bool = False
) -> tuple[Mapping[Any, Tree], Mapping[Any, Tree]]:
    """The stored node for each key that has one, and the nodes that are left over.

    Equal keys pair first, then equal names, then names that are equal without their wrappers.
    """
    if len(keys) == len(stored) and all(map(stored.__contains__, keys)):
        return stored, {}
    spare = dict(stored if exact else _unwrapped(keys, stored))
    found = {key: spare.pop(plain) for key in keys if (plain := plain_key(key)) in spare}
    if exact or not spare or len(found) == len(keys):
        return found, spare
    spare = _by_name(spare)
    wanted = {spell(plain_key(key)): key for key in keys if key not in found}
    for name in [name for name in wanted if name in spare]:
        found[wanted.pop(name)] = spare.pop(name)
    _pair_across_levels(wanted, spare, found)
    ours, theirs = _by_bare_name(wanted), _by_bare_name(spare)
    for bare in ours.keys() & theirs.keys():
        found[wanted[ours[bare]]] = spare.pop(theirs[bare])
    return found, spare


def _by_name(nodes: Mapping[Any, Tree]) -> dict[str, Tree]:
    named: dict[str, Tree] = {}
    for key, node in nodes.items():
        name = spell(key)
        while name in named:
            name += "~2"
        named[name] = node
    return named


def _unwrapped(keys: Collection[Any], stored: Mapping[Any, Tree]) -> Mapping[Any, Tree]:
    """Take off a wrapper around everything first, since the model may have a real child named `module`."""
    best = current = stored
    while current and all(type(key) is str and _WRAPPER.match(key) for key in current):
        inner = {key.partition(".")[2]: node for key, node in current.items()}
        if len(inner) < len(current):
            break
        current = inner
        if sum(key in current for key in keys) > sum(key in best for key in keys):
            best = current
    return best


def _by_bare_name(names: Collection[str]) -> dict[str, str]:
    bare = {name: _WRAPPER.sub("", name) for name in names}
    uses = Counter(bare.values())
    return {short: name for name, short in bare.items() if uses[short] == 1}


def _pair_across_levels(wanted: dict[str, Any], spare: dict[str, Tree], found: dict[Any, Tree]) -> None:
    """Pair a flat 'a/b' with a nested {'a': {'b': ...}}, whichever side is the flat one."""
    parents = {name[:at] for name in wanted for at, letter in enumerate(name) if letter == "/"}
    while opened := [name for name in parents if name in spare and children(spare[name])]:
        for name in opened:
            for key, node in (children(spare.pop(name)) or {}).items():
                spare.setdefault(f"{name}/{spell(key)}", node)
        for name in [name for name in wanted if name in spare]:
            found[wanted.pop(name)] = spare.pop(name)
    groups: dict[str, dict[str, Tree]] = {}
    for name in [name for name in spare if "/" in name]:
        at = name.rfind("/")
        while at > 0 and name[:at] not in wanted:
            at = name.rfind("/", 0, at)
        if at > 0:
            groups.setdefault(name[:at], {})[name[at + 1 :]] = spare.pop(name)
    for name, group in groups.items():
        found[wanted.pop(name)] = group
