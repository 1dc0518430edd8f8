"""Pickles are reached through NumPy's object arrays, the thinnest wrapping that any format has."""

import argparse
import collections
import dataclasses
import datetime as dt
import enum
import io
import os
import pickle
import types
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from uuid import UUID
from zoneinfo import ZoneInfo

import ml_dtypes
import numpy as np
import pytest
from support import assert_same

import tensorkeep as tk

Point = collections.namedtuple("Point", "x y")
Color = enum.Enum("Color", "RED GREEN")


@dataclasses.dataclass
class Node:
    parent: object
    children: list


@dataclasses.dataclass(slots=True)
class Slotted:
    a: int


class Attributes(dict):
    pass


class Command:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def wrapped(data):
    out = io.BytesIO()
    np.lib.format.write_array_header_1_0(out, {"descr": "|O", "fortran_order": False, "shape": ()})
    return out.getvalue() + data


def load(data):
    [value] = tk.loads(wrapped(data)).values()
    return value


VALUES = [
    [None, True, 0, -5, 300, 70_000, 2**80, -(2**3000), 0.1, float("inf"), "", "é\n\ud800", b"", b"\0\xff", 1j],
    [(), (1,), (1, 2), (1, 2, [3]), {1, "a"}, frozenset({(1, 2)}), bytearray(b"\xfe"), range(1, 9, 2), slice(3)],
    [collections.OrderedDict(b=1, a=2), collections.defaultdict(int, a=1), collections.Counter("aab")],
    [collections.deque([1, 2], 5), argparse.Namespace(a=1), types.SimpleNamespace(b=[]), {(1, "a"): 2, None: 3}],
    [Path("/a/b"), PureWindowsPath("C:/a"), Decimal("1.10"), Fraction(1, 3), UUID(int=7), dt.timedelta(1, 2, 3)],
    [dt.date(2020, 2, 29), dt.time(1, 2), dt.datetime(2020, 1, 2, tzinfo=dt.UTC)],
    [dt.datetime(2020, 1, 2, tzinfo=ZoneInfo("Europe/Paris"))],
    [np.float16(1), np.str_("ab"), np.str_(""), np.datetime64("2020-01-01"), ml_dtypes.bfloat16(2)],
    [np.arange(6).reshape(2, 3).T, np.ones((2, 3, 4)).transpose(1, 0, 2), np.arange(3, dtype=">i4"), np.empty((0, 2))],
    [np.array(["a", "bc"]), np.array(["a", b"b"], object), np.ones(2, "m8[5ms]"), np.ones(2, ml_dtypes.bfloat16)],
    [np.ones(2, [("a", "i2"), ("b", "f4", (2,))]), np.ma.MaskedArray([1, 2], [True, False])],
    [np.array(["a", "b"], np.dtypes.StringDType())],
]


@pytest.mark.parametrize("protocol", range(6))
def test_known_values_come_back_and_convert(tmp_path, protocol):
    data = pickle.dumps(VALUES, protocol)
    assert_same(load(data), pickle.loads(data) if protocol == 5 else VALUES)
    (tmp_path / "v.npy").write_bytes(wrapped(data))
    tk.save(tmp_path / "native", tk.open(tmp_path / "v.npy"))
    assert_same(tk.load(tmp_path / "native")["v"], load(data))


@pytest.mark.parametrize("protocol", [2, 5])
def test_unknown_classes_are_data_and_nothing_runs(tmp_path, protocol):
    root = Node(None, [])
    root.children.append(Node(root, []))
    state = [Command(str(tmp_path / "ran")), Point(1, 2), Slotted(3), Attributes(a=1), {Color.GREEN: len}, root]
    tree = {"parent": None, "children": [{"parent": None, "children": []}]}
    expected = [(str(tmp_path / "ran"),), (1, 2), {"a": 3}, {"a": 1}, {2: "builtins.len"}, tree]
    assert load(pickle.dumps(state, protocol)) == expected
    assert not (tmp_path / "ran").exists()


DOUBLING = b"K\1" + b"2\x86" * 80
HOSTILE = {
    "a cycle": (b"]q\0h\0a.", "contains itself"),
    "a cycle of dicts": (b"}q\0K\1h\0s.", "contains itself"),
    "doubling": (DOUBLING + b".", "shared references"),
    "a doubling key": (b"}" + DOUBLING + b"Ns.", "shared references"),
    "a shared text": (b"(X\0\0\x10\0" + bytes(1 << 20) + b"2" * 5000 + b"l.", "shared references"),
    "depth": (b"N" + b"\x85" * 200_000 + b".", "levels deep"),
    "a deep key": (b"}N" + b"\x85" * 200_000 + b"Ns.", "levels deep"),
    "depth by sharing": (b"(N" + (b"\x85" * 60 + b"2") * 9 + b"l.", "levels deep"),
    "a length": (b"\x8e" + (1 << 50).to_bytes(8, "little") + b".", "ends early"),
    "a text's length": (b"X\xff\xff\xff\xff.", "ends early"),
    "a memo index": (b"Nj\xff\xff\xff\x7f.", "makes no sense"),
    "colliding keys": (
        b"(" + b"".join(b"L%d\nN" % (n * (2**61 - 1)) for n in range(5000)) + b"d.",
        "chosen to collide",
    ),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_pickles_are_refused(name):
    data, cause = HOSTILE[name]
    with pytest.raises(tk.CheckpointError, match=cause):
        load(data)


def test_large_numbers_allocate_nothing():
    assert load(b"K\7r\xff\xff\xff\xff.") == 7
    assert load(b"cbuiltins\nbytearray\n(L1000000000000\ntR.") == (10**12,)
    assert load(b"cfractions\nFraction\n(V1e999999999\ntR.") == ("1e999999999",)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_any_changed_byte_gives_an_error_or_values(protocol):
    random = np.random.default_rng(protocol)
    outcomes = set()
    for group in VALUES:
        good = pickle.dumps(group, protocol)
        for _ in range(int(os.environ.get("FUZZ_ROUNDS", "60"))):
            bad = bytearray(good)
            bad[random.integers(len(bad))] = random.choice([random.integers(256), random.choice(list(good))])
            try:
                load(bytes(bad))
                outcomes.add("values")
            except tk.CheckpointError:
                outcomes.add("error")
    assert outcomes == {"values", "error"}
