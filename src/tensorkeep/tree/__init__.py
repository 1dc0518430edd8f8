"""Trees and their names.

A tree is made of dicts, lists, tuples and `Tagged` nodes. Its leaves are `Tensor`s and the plain values of
`tree.values`. One `Tensor` object at two places is a tie.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from ..tensor import Tensor

Tree: TypeAlias = Any

MAX_DEPTH = 100
#: From this many children on, asking whether a branch is all plain data costs less than walking it.
MANY = 100
#: The name of a tree that is a single leaf.
ROOT_NAME = "value"
#: The kind of `Tagged` node whose info lists the names of parameters elsewhere in the tree.
OPTIMIZER = "torch.optimizer"
SCALARS = frozenset({type(None), bool, int, float, str, bytes})


@dataclass
class Tagged:
    """A subtree that stands for a richer object, such as an `OrderedDict` or a sparse tensor.

    The tag adds nothing to names. `kind` is looked up in a fixed table on loading, and `info` holds the
    plain values needed to rebuild the object.
    """

    kind: str
    value: Tree
    info: Any = None


BRANCHES = frozenset({dict, list, tuple, Tagged})
_PLAIN = SCALARS | {dict, list, tuple}


def untagged(node: Tree) -> Tree:
    while type(node) is Tagged:
        node = node.value
    return node


def children(node: Tree) -> Mapping[Any, Tree] | None:
    """A branch's children by key, or None for a leaf. Empty branches and lists of scalars are leaves."""
    node = untagged(node)
    if type(node) is dict:
        return node or None
    if type(node) in (list, tuple) and not SCALARS.issuperset(map(type, node)):
        return dict(enumerate(node))
    return None


def with_children(node: Tree, new: dict[Any, Tree]) -> Tree:
    """A branch like `node` with other children. It becomes a plain dict if its own kind cannot hold them."""
    if type(node) is Tagged:
        if node.kind in _OPEN_KINDS or new.keys() == (children(node) or {}).keys():
            return Tagged(node.kind, with_children(node.value, new), node.info)
    elif type(node) is not dict and list(new) == list(range(len(new))):
        return type(node)(new.values())
    return new


# The kinds that stay meaningful whatever keys they have.
_OPEN_KINDS = frozenset({"OrderedDict", "defaultdict", "Counter"})


def levels(node: Tree) -> Iterator[list[Any]]:
    """What lies below nested dicts, lists and tuples, a level at a time. The collector lists it at C speed."""
    level = [node]
    while level := gc.get_referents(*level):
        yield level


def is_plain(node: Tree) -> bool:
    """Whether a dict, list or tuple holds only more of those, and scalars."""
    return all(_PLAIN.issuperset(map(type, level)) for level in levels(node))


def spell(key: Any) -> str:
    """A key as part of a name."""
    text = key if type(key) is str else str(key)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def leaves(tree: Tree) -> dict[str, Any]:
    """Every leaf by name: its path joined by '/', and '~2', '~3'... where another path spells the same."""
    return _named(tree, plain=True)


def tensors(tree: Tree) -> dict[str, Tensor]:
    """The tensors of `leaves`, found without naming the plain values, which may be millions."""
    return _named(tree, plain=False)


def _named(tree: Tree, plain: bool) -> dict[str, Any]:
    names: list[str] = []
    values: list[Any] = []
    root = untagged(tree)
    _collect(root if type(root) is dict else children(tree) or {ROOT_NAME: tree}, "", plain, names, values)
    found = dict(zip(names, values))
    if len(found) < len(names):
        # Tensors choose first, so that their names do not depend on the plain values.
        first = [index for index, value in enumerate(values) if isinstance(value, Tensor)]
        for indices in (first, [*first, *sorted(set(range(len(names))).difference(first))]):
            for index, name in zip(indices, _distinct([names[index] for index in indices])):
                names[index] = name
        found = dict(zip(names, values))
    return found


# No walk over a tree is a closure that calls itself. That would be a reference cycle, which keeps the
# user's arrays alive, and JAX's from being donated, until the garbage collector next runs.
def _collect(branch: Mapping[Any, Tree], prefix: str, plain: bool, names: list[str], values: list[Any]) -> None:
    if len(branch) > MANY and _is_flat(branch):
        names += [prefix + key for key in branch] if prefix else branch
        values += branch.values()
        return
    for key, node in branch.items():
        below = None
        if type(node) in BRANCHES:
            if not plain and type(node) is dict and SCALARS.issuperset(map(type, node.values())):
                continue
            if not (below := children(node)) and isinstance(untagged(node), Tensor):
                node = untagged(node)
        if below or plain or isinstance(node, Tensor):
            name = prefix + (key if type(key) is str and key.isascii() else spell(key))
            if below:
                _collect(below, name + "/", plain, names, values)
            else:
                names.append(name)
                values.append(node)


def _is_flat(branch: Mapping[Any, Tree]) -> bool:
    """Whether it holds only tensors, under keys that spell themselves."""
    kinds = set(map(type, branch.values()))
    return all(issubclass(cls, Tensor) for cls in kinds) and {*map(type, branch)} == {str} and "".join(branch).isascii()


def _distinct(names: list[str]) -> list[str]:
    taken, uses = set(names), dict.fromkeys(names, 0)
    result = []
    for name in names:
        uses[name] += 1
        if uses[name] > 1:
            while f"{name}~{uses[name]}" in taken:
                uses[name] += 1
            name = f"{name}~{uses[name]}"
        result.append(name)
    return result


def map_tensors(tree: Tree, function: Callable[[Tensor], Any]) -> Tree:
    """A copy of the tree with each tensor replaced. `function` runs once for a tie, which stays one."""
    return _mapped(tree, function, {})


def _mapped(node: Tree, function: Callable[[Tensor], Any], done: dict[int, Any]) -> Tree:
    if isinstance(node, Tensor):
        if id(node) not in done:
            done[id(node)] = function(node)
        return done[id(node)]
    if type(node) is dict:
        return {key: _mapped(child, function, done) for key, child in node.items()}
    if type(node) is Tagged:
        return Tagged(node.kind, _mapped(node.value, function, done), node.info)
    if type(node) in (list, tuple) and not SCALARS.issuperset(map(type, node)):
        return type(node)([_mapped(child, function, done) for child in node])
    return node
