import math

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support import data_files, flip, random_array

import tensorkeep as tk


def compared(old, new, **options):
    tk.save("a", old)
    tk.save("b.safetensors", new)
    return tk.diff("a", "b.safetensors", **options)


def test_each_kind_of_change_is_found_and_what_moved_most_comes_first():
    w, moved = random_array(9), np.arange(5.0)
    old = {"same": w, "a": np.ones(4), "b": np.ones(4), "grew": np.ones(2), "old": moved, "gone": np.ones(7), "n": 1}
    new = {"same": w, "a": np.full(4, 1.1), "b": np.full(4, 3.0), "grew": np.ones(3), "new": moved, "x": "s", "n": 9}
    found = compared(old, new)
    assert [(change.kind, change.name) for change in found.changes] == [
        ("changed", "b"),
        ("changed", "a"),
        ("changed", "n"),
        ("reshaped", "grew"),
        ("renamed", "new"),
        ("removed", "gone"),
        ("added", "x"),
    ]
    assert found and found.same == 1
    assert found.of_kind("renamed")[0].was == "old"
    assert "3 changed, 1 reshaped" in str(found)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16", "int8", "uint64", "complex64"])
def test_the_sizes_of_a_change_agree_with_numpy(dtype):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(0, 100, (2, 1_200_001)).astype(dtype)
    b[:700_000] = a[:700_000]
    (change,) = compared({"w": a}, {"w": b}).changes
    a, b = a.astype(complex), b.astype(complex)
    assert change.differing == np.count_nonzero(a != b)
    assert change.largest == pytest.approx(np.abs(b - a).max())
    assert change.relative == pytest.approx(np.linalg.norm(b - a) / np.linalg.norm(a), rel=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "largest", "relative"),
    [
        ([0.0], [-0.0], 0, 0),
        ([2**62], [2**62 + 1], 1, 2**-62),
        ([np.nan, np.inf, 2], [np.nan, np.inf, 3], 1, 0.5),
        ([1.0, 2], [np.nan, 2], math.inf, math.inf),
        ([np.inf], [-np.inf], math.inf, math.inf),
        ([0.0], [1.0], 1, math.inf),
        ([1e300], [2e300], 1e300, 1),
        ([1e-300], [2e-300], 1e-300, 1),
        ([True], [False], 1, 1),
        (["a", "b"], ["a", "c"], None, None),
    ],
)
def test_the_comparison_is_exact(old, new, largest, relative):
    (change,) = compared({"w": np.array(old)}, {"w": np.array(new)}).changes
    assert (change.differing, change.largest, change.relative) == (1, largest, relative)


def test_equal_bits_are_the_same_in_any_format_even_nan():
    state = {"w": random_array(5000), "empty": np.ones((0, 2)), "nan": math.nan, "list": [1.0, math.nan], "none": None}
    assert not compared(state, state)
    safetensors.numpy.save_file({"w": state["w"], "step": np.array(3)}, "theirs.safetensors")
    tk.save("ours", {"w": state["w"], "step": 3})
    assert not tk.diff("ours", "theirs.safetensors")


def test_plain_values_differ_by_type_too():
    found = compared({"a": 1, "b": [1, 2], "c": np.ones(2), "d": 1}, {"a": True, "b": [1, 2.0], "c": 1.0, "d": 1.0})
    assert {change.name for change in found.changes} == set("abcd")


def test_a_tolerance_admits_rounding_and_other_dtypes():
    w = np.linspace(1, 2, 99, dtype=np.float32)
    old, new = {"w": w, "one": np.ones(1), "lr": 0.1}, {"w": w.astype(ml_dtypes.bfloat16), "one": w[:1], "lr": 0.1001}
    assert len(compared(old, new).changes) == 3
    assert not compared(old, new, rtol=2**-8)
    assert [change.name for change in compared(old, new, atol=1e-3).changes] == ["w"]
    assert not compared({"w": w[:0]}, {"w": np.ones(0)}, rtol=1) and compared({"w": w[:0]}, {"w": np.ones(0)})
    assert compared({"w": np.array([np.inf])}, {"w": np.ones(1)}, rtol=1)
    with pytest.raises(tk.UsageError, match="negative"):
        tk.diff("a", "a", rtol=-1)


def test_tensors_with_equal_checksums_are_not_read():
    for name in "ab":
        tk.save(name, {"w": np.ones(1000)})
    flip(data_files("b")[0], -1)  # a read would raise
    assert not tk.diff("a", "b")


def test_renames_are_found_without_stored_checksums_and_equal_ones_pair_in_order():
    old = {"l0.bias": np.zeros(3), "l1.bias": np.zeros(3), "w": np.arange(400_000.0), "other": np.ones(3)}
    tk.save("a", old)
    safetensors.numpy.save_file({f"m.{k}": v + (k == "other") for k, v in old.items()}, "b.safetensors")
    found = tk.diff("a", "b.safetensors")
    assert {c.was: c.name for c in found.of_kind("renamed")} == {k: f"m.{k}" for k in old if k != "other"}
    assert len(tk.diff("a", "b.safetensors", strip_prefix="m.").changes) == 1


def test_the_command_exits_as_diff_does(cli):
    compared({"w": np.ones(2), "step": 1}, {"w": np.array([1, np.nan]), "step": 2})
    assert "No differences" in cli("diff", "a", "a")
    assert "1 → 2" in cli("diff", "a", "b.safetensors", code=1)
    report = cli("diff", "a", "b.safetensors", "--json", code=1)
    assert not report["equal"] and report["changes"][0]["largest"] == "Infinity"
    assert cli("diff", "a", "b.safetensors", "--exclude", "w", "--atol", "1", "--json")["equal"]
    assert "does not exist" in cli("diff", "a", "nothing", code=2)


def test_a_state_is_compared_with_the_export_of_one_part(cli):
    tk.save("state", {"model": {"w": np.ones(2)}, "step": 3})
    tk.convert("state", "model.safetensors", select="model")
    assert "No differences in 1 name" in cli("diff", "state", "model.safetensors", "--select", "model")
    assert not tk.diff("model.safetensors", "state", select="model")
    with pytest.raises(tk.MissingNameError, match="state holds nothing under 'modle'"):
        tk.diff("state", "model.safetensors", select="modle")


def test_a_pattern_that_matches_on_neither_side_does_not_make_them_equal(cli):
    assert compared({"w": np.ones(2)}, {"v": np.ones(2)}, include="v").changes[0].kind == "added"
    assert "Nothing is left" in cli("diff", "a", "b.safetensors", "--include", "typo", code=2)
