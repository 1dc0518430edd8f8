import datetime
import re

import numpy as np
import pytest
from support import python, random_array

import tensorkeep as tk
from tensorkeep.tools.stats import stats


def model():
    embed = np.ones((10, 4), np.float32)
    layers = {f"h.{n}.{part}": np.ones((4, 4), np.float16) for n in range(12) for part in ("q.weight", "k.weight")}
    return {"model": {"embed": embed, **layers, "h.12.q.weight": np.ones(3, np.int8), "head": embed}, "step": 7}


def test_the_tree_folds_repeated_layers_and_shows_ties_values_and_metadata(cli):
    tk.save("a", model(), metadata={"commit": "abc"})
    shown = cli("inspect", "a")
    for line in (
        r"27 tensors, 427 parameters, 931 B",
        r"\{0\.\.11\} ×12 +384 +768 B",
        r"12\.q\.weight +int8 +\[3\]",
        r"head +float32 +\[10, 4\] +tied to model/embed",
        r"step += 7",
        r"commit +'abc'",
    ):
        assert re.search(line, shown), shown
    assert shown.count("k.weight") == 1
    assert cli("inspect", "a", "--all").count("k.weight") == 12


def test_a_tensor_is_shown_beside_those_under_its_name(cli):
    tk.save("a", {"w": np.ones(2), "w/Adam": np.ones(3), "w.x": 1, "": np.ones(4), "." * 5000: np.ones(5)})
    assert re.findall(r"\[(\d)\]", cli("inspect", "a", "--all")) == list("2345")
    assert "Adam" in cli("inspect", "a", "--html", "-")


def test_json_is_strict_whatever_the_plain_values(cli):
    values = {"nan": float("nan"), "raw": b"\xff", "odd": "\ud800", "big": 1 << 20000, "day": datetime.date(2020, 1, 2)}
    tk.save("a", {**model(), **values, "set": {1}, "np": np.float16(2)}, metadata={"keys": {(1, 2): None}})
    report = cli("inspect", "a", "--json", "--stats")
    assert (report["parameters"], report["nbytes"]) == (427, 931)
    assert report["tensors"]["model/head"]["tied_to"] == "model/embed"
    assert report["stats"]["model/head"]["histogram"]["counts"] == [40]
    expected = {"step": 7, "nan": "NaN", "raw": "/w==", "odd": "\ud800", "day": "2020-01-02", "set": [1], "np": 2}
    assert report["values"] == {**expected, "big": hex(1 << 20000)}
    assert "20,001 bits" in cli("inspect", "a")


def test_a_quantized_tensor_shows_its_stored_type_and_size(cli):
    gguf = pytest.importorskip("gguf")
    pytest.importorskip("tensorkeep.formats.gguf")
    writer, kind = gguf.GGUFWriter("m.gguf", "llama"), gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("w", gguf.quantize(np.ones((4, 64), np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert re.search(r"w +Q8_0 +\[4, 64\] +256 +272 B", cli("inspect", "m.gguf"))


def test_inspect_imports_nothing_slow():
    tk.save("a", model())
    code = """
        import sys
        from tensorkeep.cli.group import group
        group(["inspect", "a"], standalone_mode=False)
        assert not {"torch", "jax", "tensorflow", "rich"} & set(sys.modules)
    """
    assert "27 tensors" in python(code).stdout


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float8_e4m3fn", "int16", "bool", "complex64"])
def test_statistics_agree_with_numpy(dtype):
    values = np.sort(np.random.default_rng(0).normal(3, 20, 1_100_001))  # sorted, so that every chunk differs
    values[5:9] = 0
    values = values.astype(dtype)
    tk.save("a", {"w": values})
    found = stats("a")["w"]
    exact = np.abs(values.astype(complex)) if dtype == "complex64" else values.astype(float)
    assert (found.min, found.max, found.zeros) == (exact.min(), exact.max(), np.count_nonzero(exact == 0))
    assert (found.mean, found.std) == pytest.approx((exact.mean(), exact.std()), rel=1e-9)
    start, width, counts = found.histogram
    assert counts == np.histogram(exact, start + width * np.arange(len(counts) + 1))[0].tolist()
    assert dtype == "bool" or 32 <= len(counts) <= 64


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "float8_e5m2", "int64", "uint64"])
def test_statistics_survive_every_bit_pattern(dtype):
    values = np.concatenate([np.zeros(70_000, dtype), random_array(150_000, dtype)])
    tk.save("a", {"w": values, "tiny": np.array([0, 1], f"u{values.itemsize}").view(dtype)})
    found = stats("a")
    with np.errstate(all="ignore"):
        exact = values.astype(float)
    assert (found["w"].nans, found["w"].infinities) == (np.isnan(exact).sum(), np.isinf(exact).sum())
    assert sum(found["w"].histogram.counts) == np.isfinite(exact).sum()
    assert found["w"].min < found["w"].mean < found["w"].max and 0 < found["w"].std < np.inf
    assert found["tiny"].zeros == 1


def test_broken_tensors_come_first(cli):
    state = {"fine": np.ones(3), "inf": np.array([np.inf, 1]), "nan": np.full(2, np.nan), "text": np.array(["a"])}
    tk.save("a", {**state, "empty": np.ones(0)})
    found = stats("a")
    assert list(found) == ["nan", "inf", "fine"]
    assert (found["nan"].mean, found["inf"].mean, found["fine"].std) == (None, 1, 0)
    assert re.search(r"(?s)in 2 tensors.*nan +2 NaN.*inf +1 inf.*fine", cli("inspect", "a", "--stats"))
