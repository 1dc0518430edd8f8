import os

import ml_dtypes
import numpy as np
import pytest
from support import assert_same

import tensorkeep as tk


def averaged(states, **options):
    tk.average([tk.dumps(state) for state in states], "out", **options)
    return tk.load("out")


def test_mean_weighted_mean_and_sum_across_formats_and_bytes():
    arrays = np.random.default_rng(0).normal(size=(3, 600_001)).astype(np.float32)
    tk.save("a", {"w": arrays[0]})
    tk.save("b.safetensors", {"w": arrays[1]})
    sources, wide = ["a", "b.safetensors", tk.dumps({"w": arrays[2]})], arrays.astype(np.float64)
    for options, expected in [
        ({}, wide.mean(0)),
        ({"weights": [1, 2, np.array([5])]}, np.average(wide, 0, [1, 2, 5])),
        ({"sum": True}, wide.sum(0)),
    ]:
        tk.average(sources, "out", **options)
        assert_same(tk.load("out")["w"], expected.astype(np.float32))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.complex64])
def test_the_mean_of_copies_is_the_original(dtype):
    w = np.array([0.1, 60000, -0.0, 1e-7, 1 / 3], dtype)
    assert np.array_equal(averaged([{"w": w}] * 300)["w"], w)


def test_small_terms_are_not_lost_beside_large_ones():
    states = [{"w": np.array([value], np.float32)} for value in (1e8, 1, -1e8)]
    assert averaged(states, sum=True)["w"] == 1


def test_floats_of_different_widths_meet_in_one_that_holds_both():
    got = averaged([{"w": np.ones(2, ml_dtypes.bfloat16)}, {"w": np.full(2, 2, np.float16)}])
    assert_same(got["w"], np.full(2, 1.5, np.float32))


def test_counters_and_plain_values_come_from_the_last_source():
    sources = [
        tk.dumps({"w": np.ones(1), "seen": np.array(n), "ids": np.arange(3), "step": n, "lr": 1}) for n in (1, 4)
    ]
    assert tk.average(sources, "out").copied == ["seen", "step"]
    assert_same(tk.load("out"), tk.loads(sources[1]))


def test_integer_arrays_that_differ_need_a_decision():
    states = [{"n": np.array([1, 2])}, {"n": np.array([2, 2])}]
    with pytest.raises(tk.MismatchError, match="'n' differs.*last=.*dtype="):
        averaged(states)
    assert_same(averaged(states, last="n")["n"], np.array([2, 2]))
    assert_same(averaged(states, dtype={"n": "float32"})["n"], np.array([1.5, 2], np.float32))


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("int64", [2**63 - 1, 5, -6]),
        ("int64", [-(2**62), -(2**62)]),
        ("uint64", [2**63, 2**63 - 1]),
        ("int8", [99, 28]),
    ],
)
def test_integer_sums_are_exact(dtype, values):
    got = averaged([{"n": np.array([value], dtype)} for value in values], sum=True)
    assert_same(got["n"], np.array([sum(values)], dtype))


@pytest.mark.parametrize(("dtype", "value"), [("int64", 2**62), ("uint64", 2**63), ("int8", 64), ("float16", 4e4)])
def test_a_sum_that_overflows_is_an_error(dtype, value):
    with pytest.raises(tk.UnsupportedError, match="sum of tensor 'n'"):
        averaged([{"n": np.array([value], dtype)}] * 2, sum=True)
    assert not os.listdir()


def test_sparse_indices_are_never_summed():
    torch = pytest.importorskip("torch")
    dense = torch.tensor([[0.0, 2.0], [3.0, 0.0]])
    assert torch.equal(averaged([{"s": dense.to_sparse()}] * 2, sum=True)["s"].to_dense(), 2 * dense)
    with pytest.raises(tk.MismatchError, match="indices"):
        averaged([{"s": dense.to_sparse()}, {"s": torch.eye(2).to_sparse()}])


def test_a_tie_stays_only_if_every_source_has_it():
    w = np.ones(2)
    got = averaged([{"a": w, "b": w}] * 2)
    assert got["a"] is got["b"]
    got = averaged([{"a": w, "b": 3 * w}, {"a": w, "b": w}])
    assert (got["a"][0], got["b"][0]) == (1, 2)


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        ({"v": np.ones(2)}, {}, r"sources\[0\] has 'w', which sources\[1\] lacks"),
        ({"w": np.ones(3)}, {}, r"float64\[2\].*float64\[3\]"),
        ({"w": np.ones(2, int)}, {}, "int64"),
        ({"w": np.ones(2)}, {"weights": [1]}, "1 weights for 2 sources"),
        ({"w": np.ones(2)}, {"weights": [1, 0]}, "positive"),
        ({"w": np.ones(2)}, {"weights": [1, np.nan]}, "positive"),
        ({"w": np.ones(2)}, {"weights": [1, 1], "sum": True}, "no weights"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(other, options, message):
    with pytest.raises(tk.CheckpointError, match=message):
        averaged([{"w": np.ones(2)}, other], **options)
    assert not os.listdir()


def test_the_command_can_replace_one_of_its_sources(cli):
    tk.save("a", {"w": np.zeros(2), "step": 1})
    tk.save("b", {"w": np.full(2, 4.0), "step": 2})
    assert "taken from the last: 'step'" in cli("average", "a", "b", "--target", "a", "--weights", "1,3")
    assert_same(tk.load("a"), {"w": np.full(2, 3.0), "step": 2})
    assert cli("average", "a", "b", "-t", "c", "--sum", "--json")["details"]["copied"] == []
    assert "--target" in cli("average", "a", "b", code=2)


@pytest.mark.parametrize("target", ["out", "out.safetensors", "out.pt"])
def test_many_small_tensors_of_mixed_kinds_each_get_their_own_sum(target):
    rng, kinds = np.random.default_rng(0), ["float32", "int16", "float64", "uint64"]
    shapes = [rng.integers(0, 40, number % 3) for number in range(1500)]
    a, b = ({f"w{n}": rng.integers(0, 99, s).astype(kinds[n % 4]) for n, s in enumerate(shapes)} for _ in "ab")
    tk.average([tk.dumps(a), tk.dumps(b)], target, sum=True)
    assert_same(tk.load(target, framework="numpy"), {name: np.asarray(a[name] + b[name]) for name in a})


def test_among_small_tensors_the_one_that_overflows_is_named():
    state = {f"w{number}": np.full(5, 100 if number == 77 else 1, np.int8) for number in range(200)}
    with pytest.raises(tk.UnsupportedError, match="The sum of tensor 'w77' has the value 200"):
        averaged([state, state], sum=True)
