"""Turning what `machine.loads` gives into a tree: known classes by a fixed table, and all others as their data."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from ....errors import CheckpointError, UnsupportedError
from ....tensor import Tensor
from ....tree import MAX_DEPTH, SCALARS, Tagged, Tree, untagged
from . import Global, Object, fields
from .numpy import MAKERS as NUMPY_MAKERS
from .values import VALUES

#: The tags of an instance of an unknown class, whose name is the info, and of a class or function itself.
OBJECT, GLOBAL = "pickle.object", "pickle.global"
#: Stands where an object refers to one that contains it, as a child does to its parent.
CYCLE = Tagged("pickle.cycle", None)

_CONTAINERS = frozenset({"builtins.dict", "builtins.set", "builtins.frozenset", "collections.OrderedDict"})
_FACTORIES = frozenset({"int", "float", "str", "list", "set", "dict"})
_NUMBERS = SCALARS - {str, bytes}
# Text costs one value for each run of this length.
_TEXT = 64
_MOST_KEY_BITS = 10_000

Maker = Callable[[Any, Object], Tree]


class Trees:
    """Converts the objects of one pickle of `size` bytes. Subclasses add to `makers` and to the two fallbacks."""

    def __init__(self, where: object, size: int) -> None:
        self.where = where
        self.makers: dict[str, Maker] = dict(_MAKERS)
        # Shared references let a short pickle describe a vast tree, so what they would expand to is counted.
        self._spent, self._most = 0, 2_000_000 + 8 * size
        self._done: dict[int, tuple[Tree, int, int, Any]] = {}
        #: What is being converted, each with the count of objects that lay on the way to it.
        self._open: dict[int, int] = {}
        self._objects = self._deepest = 0

    def refuse(self, cause: str) -> UnsupportedError:
        return UnsupportedError(f"{self.where}: {cause}. Check where the file came from, or save it as plainer data.")

    def spend(self, count: int) -> None:
        self._spent += count
        if self._spent > self._most:
            raise self.refuse(f"its shared references expand to more than the limit of {self._most:,} values")

    def node(self, raw: Any) -> Tree:
        cls = type(raw)
        if cls in SCALARS:
            self.spend(1 + (len(raw) if cls is str or cls is bytes else cls is int and raw.bit_length()) // _TEXT)
            return raw
        key, depth = id(raw), len(self._open)
        if done := self._done.get(key):
            self.spend(done[1])
            self._reach(depth + done[2])
            return done[0]
        if key in self._open:
            if self._open[key] == self._objects:
                raise self.refuse("a list or dict in it contains itself")
            return CYCLE
        outer, self._deepest, spent, objects = self._deepest, 0, self._spent, self._objects
        self._reach(depth + 1)
        self._open[key] = objects
        try:
            result = self._convert(raw)
        finally:
            del self._open[key]
            self._objects = objects
        self.spend(1)
        self._done[key] = result, self._spent - spent, self._deepest - depth, raw  # `raw` keeps its id taken
        self._deepest = max(outer, self._deepest)
        return result

    def _reach(self, depth: int) -> None:
        if depth > self._deepest:
            self._deepest = depth
            if depth > MAX_DEPTH:
                raise self.refuse(f"it nests more than the limit of {MAX_DEPTH} levels deep")

    def _convert(self, raw: Any) -> Tree:
        cls = type(raw)
        if cls is Object:
            self._objects += raw.name not in _CONTAINERS
            if maker := self.makers.get(raw.name):
                return maker(self, raw)
            if value := VALUES.get(raw.name):
                args = [self.node(arg) for arg in raw.args]
                try:
                    return value(raw, *args)
                except CheckpointError:
                    raise
                except (TypeError, ValueError, ArithmeticError, LookupError, OSError):
                    pass  # such as a time in another library's zone, which is still good data
            return self.unknown(raw)
        if cls is list or cls is tuple:
            kinds = set(map(type, raw))
            if kinds <= _NUMBERS and (int not in kinds or max(abs(n) for n in raw if type(n) is int) < 1 << 64):
                self.spend(len(raw))
                return raw
            return cls([self.node(item) for item in raw])
        if cls is bytearray:
            self.spend(len(raw) // _TEXT)
            return raw
        return self.other(raw)

    def other(self, raw: Any) -> Tree:
        """For a class or function, and for whatever stands for outside data."""
        return Tagged(GLOBAL, raw.name)

    def unknown(self, raw: Object) -> Tree:
        """Arguments and items are named by their positions, and attributes by their names."""
        name, args = raw.name, raw.args
        positional = [self.node(part) for part in (*args, *(raw.items or ()))]
        named = self.pairs(raw.pairs or [])
        # A class with `__slots__` has a pair for its state.
        slotted = type(raw.state) is tuple and len(raw.state) == 2 and _is_dict(raw.state[1])
        for state in raw.state if slotted and (raw.state[0] is None or _is_dict(raw.state[0])) else (raw.state,):
            if _is_dict(state):
                self._add(named, self.pairs(state.pairs or []))
            elif state is not None and not (positional or named):
                return Tagged(OBJECT, self.node(state), name)
            elif state is not None:
                self._add(named, {"state": self.node(state)})
        if positional and not named:
            return Tagged(OBJECT, positional if raw.items else tuple(positional), name)
        return Tagged(OBJECT, self._add(dict(enumerate(positional)), named), name)

    @staticmethod
    def _add(items: dict[Any, Tree], more: dict[Any, Tree]) -> dict[Any, Tree]:
        for key, child in more.items():
            # Dicts with attribute access hold each item twice.
            while key in items and not (items[key] is child or (type(child) in SCALARS and child == items[key])):
                key = f"{key}~"
            items[key] = child
        return items

    def pairs(self, pairs: list[Any]) -> dict[Any, Tree]:
        keys = self.keys(pairs[::2])
        items = {}
        for key, raw in zip(keys, pairs[1::2]):
            spent = self._spent
            items[key] = self.node(raw)
            length = len(key if type(key) is str else str(key))
            if length > 4 * _TEXT:  # it is part of every name below it
                self.spend((self._spent - spent) * (length // _TEXT))
        return items

    def keys(self, raws: list[Any]) -> list[Any]:
        """Plain, hashable values. A tensor or an object that has no such value is named by its position."""
        if {str}.issuperset(map(type, raws)):
            return raws
        keys = [self._key(self.node(raw)) for raw in raws]
        taken = set(map(repr, keys)) if _NO_KEY in keys else set()
        for index in [index for index, key in enumerate(keys) if key is _NO_KEY]:
            keys[index] = f"{index}~" if repr(index) in taken else index
        if len(set(map(hash, keys))) < len(keys) // 2 - 100:
            raise self.refuse("the keys of a dict or set in it were chosen to collide")
        return keys

    def _key(self, node: Tree) -> Any:
        plain = untagged(node)
        if type(node) is Tagged and node.kind == OBJECT:
            if type(plain) is not tuple:
                return _NO_KEY
            if len(plain) == 1:  # a member of an enum
                return self._key(plain[0])
        if type(plain) is tuple:
            parts = tuple(map(self._key, plain))
            return _NO_KEY if any(part is _NO_KEY for part in parts) else parts
        if type(plain) is int and plain.bit_length() > _MOST_KEY_BITS:
            raise self.refuse(f"a key in it has more than the limit of {_MOST_KEY_BITS:,} bits")
        usable = isinstance(plain, Hashable) and not isinstance(plain, Tensor) and node is not CYCLE
        return plain if usable else _NO_KEY

    def entries(self, raw: Object, given: Any = None) -> dict[Any, Tree]:
        """The items of a mapping: those given to its constructor, as a dict or as pairs, and those set later."""
        first = (
            given.pairs or []
            if type(given) is Object
            else [part for key, value in given or () for part in (key, value)]
        )
        return self.pairs([*first, *(raw.pairs or ())])


_NO_KEY: Any = object()


def _is_dict(raw: Any) -> bool:
    return type(raw) is Object and raw.name in ("builtins.dict", "collections.OrderedDict")


def _ordered_dict(trees: Trees, raw: Object) -> Tree:
    # torch keeps the versions of a state_dict's modules in this attribute.
    versions = untagged(trees.node(fields(raw.state).get("_metadata")))
    plain = type(versions) is dict and all(
        type(each) is dict and SCALARS.issuperset(map(type, each.values())) for each in map(untagged, versions.values())
    )
    versions = {key: untagged(each) for key, each in versions.items()} if plain else None
    return Tagged("OrderedDict", trees.entries(raw, *raw.args), versions)


def _defaultdict(trees: Trees, raw: Object) -> Tree:
    factory = raw.args[0].name.removeprefix("builtins.") if raw.args and type(raw.args[0]) is Global else None
    factory = {"long": "int", "unicode": "str"}.get(factory or "", factory)  # as protocol 2 spells them
    return Tagged("defaultdict", trees.entries(raw), factory if factory in _FACTORIES else None)


def _members(raw: Object) -> list[Any]:
    given = raw.args[0] if raw.args else ()
    if type(given) not in (list, tuple):
        raise ValueError(f"a {raw.name} is made from a {type(given).__name__}")
    return [*given, *(raw.items or ())]


def _set(cls: type) -> Maker:
    def make(trees: Trees, raw: Object) -> Tree:
        members = [trees.node(member) for member in _members(raw)]
        if any(trees._key(member) is _NO_KEY for member in members):
            return members  # objects and tensors cannot be in a set, but need not be lost
        return cls(trees.keys(_members(raw)))

    return make


def _deque(trees: Trees, raw: Object) -> Tree:
    most = raw.args[1] if len(raw.args) > 1 else None
    return Tagged("deque", trees.node(_members(raw)), most if type(most) is int and 0 <= most < 1 << 31 else None)


def _namespace(trees: Trees, raw: Object) -> Tree:
    return Tagged(raw.name.rpartition(".")[2], trees.entries(Object(""), raw.state))


def _attribute(name: str) -> Maker:
    return lambda trees, raw: trees.node(found[name]) if name in (found := fields(raw)) else trees.unknown(raw)


_MAKERS: dict[str, Maker] = {
    "builtins.dict": lambda trees, raw: trees.entries(raw, *raw.args),
    "builtins.set": _set(set),
    "builtins.frozenset": _set(frozenset),
    "collections.OrderedDict": _ordered_dict,
    "collections.defaultdict": _defaultdict,
    "collections.Counter": lambda trees, raw: Tagged("Counter", trees.entries(raw, *raw.args)),
    "collections.deque": _deque,
    "argparse.Namespace": _namespace,
    "types.SimpleNamespace": _namespace,
    # Hydra's configurations, as in Lightning's and fairseq's files, are nine parts bookkeeping.
    "omegaconf.dictconfig.DictConfig": _attribute("_content"),
    "omegaconf.listconfig.ListConfig": _attribute("_content"),
    **{
        f"omegaconf.nodes.{kind}Node": _attribute("_val")
        for kind in ("Any", "Boolean", "Bytes", "Enum", "Float", "Integer", "Path", "String")
    },
    **NUMPY_MAKERS,
}
