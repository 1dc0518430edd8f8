"""Any ordinary state comes back as it was."""

import argparse
import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import pathlib
import random
import types
import typing
import uuid
import zoneinfo

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import assert_same

import tensorkeep as tk


class Mode(enum.Enum):
    TRAIN = "train"
    EVAL = "eval"


@dataclasses.dataclass
class Config:
    rate: float
    mode: Mode
    mean: np.ndarray


@dataclasses.dataclass(frozen=True)
class Frozen:
    steps: int


class Point(typing.NamedTuple):
    x: int
    y: np.ndarray


def test_standard_values_return_as_themselves(path):
    state = {
        "scalars": [None, True, 0, -(2**63), 2**64, -(7**3000), 0.1, -0.0, float("nan"), float("-inf"), 1 - 2j],
        "text": ["", "é模\n\0", "\udcff", b"\xff\0", bytearray(b"ab"), b"x" * 100_000],
        "keys": {1: "a", "1": "b", (1, ("x", None)): "c", None: "d", 2.5: "e", b"k": "f", "$": 3, False: 4},
        "containers": [(), [], {}, (1, [2, (3,)]), {1, "a"}, frozenset({(1, 2)}), range(3), slice(1, None)],
        "paths": [pathlib.Path("a/b"), pathlib.PureWindowsPath("c:/d"), pathlib.PurePosixPath("/e")],
        "times": [
            dt.datetime(2020, 1, 2, 3, 4, 5, 6),
            dt.datetime(2020, 1, 2, tzinfo=dt.UTC),
            dt.datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
            dt.date(2020, 1, 2),
            dt.time(1, 2),
            dt.timedelta(-1, 2, 3),
        ],
        "numbers": [decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=5)],
        "collections": [
            collections.Counter("aab"),
            collections.OrderedDict(b=1, a=2),
            collections.defaultdict(list, a=[1]),
            collections.deque([1, 2], maxlen=5),
            argparse.Namespace(rate=0.1, tags=["a"]),
            types.SimpleNamespace(a=1),
        ],
        "numpy": [
            np.float32(1.5),
            np.float64(2),
            np.int8(-3),
            np.True_,
            np.str_("ab"),
            np.str_(""),
            np.datetime64("2020"),
        ],
    }
    tk.save(path, state)
    loaded = tk.load(path)
    assert_same(loaded, state)
    assert loaded["collections"][2].default_factory is list
    assert loaded["collections"][3].maxlen == 5
    assert loaded["times"][2].utcoffset() == state["times"][2].utcoffset()


@pytest.mark.parametrize("state", [None, 7, "text", [], {}, np.arange(3), (np.ones(2), 1)], ids=repr)
def test_the_root_can_be_anything(path, state):
    tk.save(path, state)
    assert_same(tk.load(path), state)


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.binary()
keys = st.text("ab/~2$", max_size=3) | st.integers(0, 2) | st.none() | st.tuples(st.integers(0, 1))
arrays = hnp.arrays(hnp.scalar_dtypes(), hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
trees = st.recursive(
    scalars | arrays,
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(keys, inner, max_size=4),
)


@given(trees)
def test_any_tree_round_trips(tree):
    tk.save("memory://any-tree", tree)
    assert_same(tk.load("memory://any-tree"), tree)
    assert_same(tk.loads(tk.dumps(tree)), tree)
    assert_same(tk.load("memory://any-tree", like=tree), tree)


def test_own_classes_load_as_plain_data_and_return_through_like_and_restore(path):
    def state(n, mode):
        return {"config": Config(n / 2, mode, np.full(2, n)), "frozen": Frozen(n), "point": Point(n, np.full(1, n))}

    tk.save(path, state(1, Mode.EVAL))
    plain = {"config": {"rate": 0.5, "mode": "eval", "mean": np.full(2, 1)}, "frozen": {"steps": 1}}
    assert_same(tk.load(path), plain | {"point": {"x": 1, "y": np.full(1, 1)}})

    target = state(0, Mode.TRAIN)
    built = tk.load(path, like=target)
    assert target["config"].rate == 0 and not target["config"].mean.any()
    config = target["config"]
    tk.restore(path, target)
    assert target["config"] is config
    for result in (built, target):
        assert result["config"].mode is Mode.EVAL and result["config"].mean.tolist() == [1, 1]
        assert result["frozen"] == Frozen(1)
        assert_same(result["point"], Point(1, np.full(1, 1)))


@pytest.mark.parametrize("bits", ["PCG64", "MT19937", "Philox", "SFC64"])
def test_generators_go_on_where_they_were(path, bits):
    def make(seed):
        new = np.random.Generator(getattr(np.random, bits)(seed))
        return {"new": new, "old": np.random.RandomState(seed), "python": random.Random(seed)}

    def draw(state):
        return [generator.random() for generator in state.values()], state["new"].spawn(1)[0].random()

    state, target = make(1), make(2)
    draw(state)
    tk.save(path, state)
    tk.restore(path, target)
    assert draw(tk.load(path)) == draw(target) == draw(state)


def _cycle():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    "bad", [len, object(), np.array([{}]), _cycle(), {Frozen(1): 2}], ids=lambda bad: type(bad).__name__
)
def test_anything_else_is_refused_by_name_before_a_byte_is_written(path, bad):
    with pytest.raises(tk.UnsupportedError, match="outer/1/inner"):
        tk.save(path, {"w": np.ones(3), "outer": [0, {"inner": bad}]})
    assert not list(path.parent.iterdir())


def test_paths_that_spell_one_name_stay_apart(path):
    tk.save(path, {"a/b": np.zeros(1), "a": {"b": np.ones(1)}, "__metadata__": np.full(1, 2.0)})
    with tk.open(path) as checkpoint:
        assert {name: t.read()[0] for name, t in checkpoint.items()} == {"a/b": 0, "a/b~2": 1, "__metadata__": 2}
    reordered = {"__metadata__": np.empty(1), "a": {"b": np.empty(1)}, "a/b": np.empty(1)}
    tk.restore(path, reordered)
    assert (reordered["a/b"][0], reordered["a"]["b"][0]) == (0, 1)


def test_metadata_keeps_its_types(path):
    metadata = {"note": "é", "step": 3, "when": dt.date(2020, 1, 1)}
    info = tk.save(path, {"w": np.ones(4, "float32")}, metadata=metadata)
    assert (info.tensors, info.nbytes) == (1, 16)
    with tk.open(path) as checkpoint:
        assert (checkpoint.metadata, checkpoint.format) == (metadata, info.format)


@pytest.mark.parametrize(
    "item",
    [1.0, -0.0, float("nan"), 2**70, np.float64(1), np.str_("a"), (1,), {1: 2}, {"$": 1}, b"a", "\udcff"],
    ids=ascii,
)
def test_long_lists_keep_their_types(path, item):
    tk.save(path, state := [[item] * 200, {str(n): item for n in range(200)}])
    assert_same(tk.load(path), state)


def test_long_plain_data_from_an_open_checkpoint_is_a_copy_each_time(path):
    history = [{"loss": [n]} for n in range(500)]
    tk.save(path, {"history": history})
    with tk.open(path) as checkpoint:
        tk.load(checkpoint)["history"][0]["loss"].clear()
        tk.load([checkpoint], select="history")[1]["loss"].clear()
        assert tk.load(checkpoint) == {"history": history}


def test_gained_keys_and_members_join_the_enum_of_the_others(path):
    saved = {"counts": {Mode.EVAL: 4, "other": 5, Mode.TRAIN: 3}, "seen": {*Mode}, "plain": {"a": 1, "eval": "train"}}
    tk.save(path, saved)
    state = {"counts": {Mode.TRAIN: 0}, "seen": {Mode.EVAL}, "plain": {"a": 0}}
    assert tk.load(path, like=state) == saved
    tk.restore(path, state)
    assert state == saved and list(state["counts"]) == list(saved["counts"])
