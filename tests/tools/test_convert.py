import os
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support import assert_same, flip, random_array

import tensorkeep as tk
from tensorkeep.lazy import ComputedTensor
from tensorkeep.tools.casting import cast
from tensorkeep.tools.stats import stats


def state():
    tied = random_array((7, 5))
    return {"model": {"embed": tied, "head": tied, "ids": np.arange(9)}, "step": 3, "betas": (0.9, 0.99)}


def test_a_state_survives_the_way_there_and_back():
    tk.save("a", state(), metadata={"note": "x"})
    assert tk.convert("a", "b.safetensors").format == "safetensors"
    tk.convert("b.safetensors", "c")
    back = tk.load("c")
    assert_same(back, state())
    assert back["model"]["embed"] is back["model"]["head"]
    assert tk.open("c").metadata == {"note": "x"}


def test_reading_options_apply_once_and_writer_options_pass_through():
    tk.save("a", state())
    tk.convert("a", "out", "safetensors", select="model", exclude="ids", add_prefix="m.", max_shard_size=150)
    assert len(list(Path("out").glob("*.safetensors"))) == 2
    assert list(tk.open("out")) == ["m.embed", "m.head"]
    with pytest.raises(tk.UsageError, match="no option 'shard'"):
        tk.convert("a", "b.safetensors", shard=1)


def test_a_bare_dtype_casts_its_own_kind_and_globs_come_first():
    w = np.linspace(-3, 3, 700_001, dtype=np.float32)
    tk.save("a", {"w": w, "tie": w, "norm": w[:5], "ids": np.arange(4), "mask": np.ones(2, np.uint8)})
    tk.convert("a", "b", dtype="bfloat16")
    got = tk.load("b")
    assert_same(got["w"], w.astype(ml_dtypes.bfloat16))
    assert got["tie"] is got["w"] and got["ids"].dtype == np.int64
    tk.convert("a", "b", dtype=[np.float16, "int32", {"no*": "float64"}])
    assert [t.dtype.name for t in tk.open("b").values()] == ["float16", "float16", "float64", "int32", "uint8"]


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [
        (70000, "float32", "float16"),
        (-3.4e38, "float32", "bfloat16"),
        (1e300, "float64", "float32"),
        (1e6, "bfloat16", "float16"),
        (500, "float16", "float8_e4m3fn"),
        (np.inf, "float32", "float8_e4m3fn"),
        (9, "float32", "float4_e2m1fn"),
        (np.nan, "float32", "float4_e2m1fn"),
        (1 << 40, "int64", "int32"),
        (-1, "int64", "uint64"),
        (1 << 63, "uint64", "int64"),
        (2.0**63, "float64", "int64"),
        (1 << 20, "int32", "float16"),
        (0.5, "float32", "int8"),
        (9, "int8", "int4"),
        (2, "int8", "bool"),
        (1e300j, "complex128", "complex64"),
    ],
)
def test_a_value_that_does_not_fit_is_an_error_and_the_target_stays(value, source, target):
    tk.save("a", {"w": np.array([1, value, 0], source), "fine": np.array([1, 0], source)})
    tk.save("b", {"old": 1})
    with pytest.raises(tk.UnsupportedError, match=f"'w' has the value .* {target} cannot hold.*--dtype"):
        tk.convert("a", "b", dtype={"*": target})
    assert tk.load("b") == {"old": 1}
    tk.convert("a", "b", dtype={"fine": target})
    assert_same(tk.load("b")["fine"], np.array([1, 0], target))


def test_nan_infinity_and_values_that_round_to_the_limit_pass():
    w = np.array([np.nan, np.inf, -np.inf, 65519, 1e-30], np.float32)
    tk.save("a", {"w": w})
    tk.convert("a", "b", dtype="float16")
    assert_same(tk.load("b")["w"], w.astype(np.float16))


def test_a_dtype_that_cannot_apply_is_reported():
    tk.save("a", {"w": np.ones(2), "z": np.ones(2, complex), "s": np.array(["a"])})
    with pytest.raises(tk.MissingNameError, match="'v\\*' matches no tensor"):
        tk.convert("a", "b", dtype={"v*": "float16"})
    for name in "zs":
        with pytest.raises(tk.UnsupportedError, match=f"'{name}' is .* cannot be cast"):
            tk.convert("a", "b", dtype={name: "float16"})
    with pytest.warns(tk.CheckpointWarning, match="no tensor is of the kind"):
        tk.convert("a", "b", dtype="int8")


def test_converting_onto_the_source_is_safe(path):
    w = np.arange(3_000_000, dtype=np.float32)
    tk.save(path, {"w": w})
    with pytest.raises(tk.UnsupportedError):
        tk.convert(path, path, dtype="float16")
    assert_same(tk.load(path)["w"], w)
    tk.convert(path, path, dtype="float64")
    assert_same(tk.load(path)["w"], w.astype(np.float64))


def test_damage_is_not_passed_on_under_a_new_checksum():
    tk.save("a.safetensors", {"w": np.ones(1000)})
    flip("a.safetensors", -5)
    with pytest.raises(tk.DamagedCheckpointError, match="'w'"):
        tk.convert("a.safetensors", "b", dtype="float32")
    assert os.listdir() == ["a.safetensors"]


@pytest.mark.parametrize("tool", ["convert", "average"])
def test_memory_does_not_grow_with_a_tensor(tool):
    huge = tk.Checkpoint({"w": ComputedTensor(np.dtype(np.float32), (1 << 27,), lambda start, count: np.float32(1))})
    tracemalloc.start()
    getattr(tk, tool)(huge if tool == "convert" else [huge, huge], "out", dtype="bfloat16")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 128 << 20
    assert tk.open("out")["w"][-1] == 1


def test_the_command_writes_what_the_safetensors_library_reads(cli):
    tk.save("a", {"model": {"w": np.ones(3), "n": np.ones(3)}, "step": 1})
    said = cli("convert", "a", "m.safetensors", "--select", "model", "--dtype", "float16", "--dtype", "n=float32")
    assert "Wrote m.safetensors" in said
    got = safetensors.numpy.load_file("m.safetensors")
    assert (got["w"].dtype, got["n"].dtype) == (np.float16, np.float32)
    assert cli("convert", "a", "hf", "--to", "safetensors", "-o", "max_shard_size=24", "--json")["tensors"] == 2
    assert Path("hf/model-00002-of-00002.safetensors").exists()
    assert "does not exist" in cli("convert", "missing", "b", code=2)


@pytest.mark.parametrize(
    ("to", "name"),
    [
        ("native", "m"),
        ("safetensors", "m.safetensors.index.json"),
        ("torch", "m.pt"),
        ("numpy", "m.npz"),
        ("tf-v1", "m.ckp"),
        ("tf-v2", "m.ckpt"),
        ("fcp-v1", "m.fcp"),
        ("tfjs", "m/model.json"),
        ("caffe2", "m.minidb"),
        ("caffe2", "m.lmdb"),
        ("caffe2", "m.leveldb"),
        ("tensorstream", "m"),
    ],
)
def test_every_tool_works_on_every_writable_format_and_onto_its_own_source(to, name):
    w = np.linspace(-1, 1, 300_000, dtype=np.float32).reshape(3, -1)
    tk.save("a", {"w": w, "ids": np.arange(5, dtype=np.int32), "spare": np.ones(2, np.float32)})
    tk.convert("a", name, to)
    assert not tk.diff("a", name)
    tk.convert(name, name, to, exclude="spare")
    assert [(change.kind, change.name) for change in tk.diff("a", name).changes] == [("removed", "spare")]
    tk.average([name, "a"], name, to=to, sum=True, exclude="spare")
    assert_same(tk.load(name, framework="numpy")["w"], 2 * w)
    assert stats(name)["ids"].max == 8


def test_step_picks_what_to_read_and_numbers_what_is_written():
    for step in (1, 2):
        tk.save("a", {"w": np.full(2, step, np.float32)}, format="tensorstream", step=step)
    tk.convert("a", "b", step=1)
    tk.convert("b", "c", "tensorstream", step=7)
    tk.convert("a", "d", "tensorstream", step=1)
    assert tk.load("c", step=7)["w"][0] == tk.load("d", step=1)["w"][0] == 1


@pytest.mark.parametrize("state", [{"w": np.ones(2)}, [np.ones(2)]], ids=["dict", "list"])
@pytest.mark.parametrize("option", [("--include", "typo"), ("--exclude", "*")], ids=str)
def test_a_pattern_that_leaves_nothing_does_not_empty_the_target(cli, state, option):
    tk.save("only", state)
    assert "Nothing is left" in cli("convert", "only", "only", *option, code=2)
    assert "Nothing is left" in cli("average", "only", "only", "-t", "only", *option, code=2)
    assert tk.verify("only").tensors == 1


def test_a_writer_s_flag_may_be_given_as_a_number(cli):
    tk.save("a", {"w": np.full(2, 1.001, np.float32)})
    cli("convert", "a", "a.minidb", "-o", "bfloat16=1")
    assert tk.load("a.minidb")["w"][0] == 1


def test_small_tensors_are_cast_rightly_and_in_bounded_memory_in_any_order():
    count, size = 4000, 8000
    tensors = {
        f"w{number}": ComputedTensor(np.dtype("f4"), (size,), lambda _, n, number=number: np.full(n, number))
        for number in range(count)
    }
    widened = cast(tk.Checkpoint(tensors), "float64")
    tracemalloc.start()
    try:
        for number in np.random.default_rng(0).permutation(count):
            assert (widened[f"w{number}"].read() == number).all()
        assert tracemalloc.get_traced_memory()[1] < count * size * 8 / 5
    finally:
        tracemalloc.stop()
