"""TensorStream checkpoints. The files under data/tensorstream were written by the Ruby gem."""

import base64
import codecs
import json
import os
import random
import shutil
import tracemalloc
import zlib

import numpy as np
import pytest
import yaml
from formats.recorded import assert_as_recorded, contents, damage
from support import DATA, assert_same, flip, random_array

import tensorkeep as tk
from tensorkeep.lazy import ComputedTensor

CASES = DATA / "tensorstream"
DTYPES = ("float32", "float64", "int32", "int64", "uint8", "uint32", "uint64", "bool")
NAMES = ("true", "1e3", "a: b", "~", "#c", ":w", "<<", "", 'it\'s "q"\\', "é\x85\u2028😀\n", "n" * 2000)


def save(path, state, **options):
    return tk.save(path, state, format="tensorstream", **options)


def metadata_of(path, **options):
    with tk.open(path, **options) as checkpoint:
        return checkpoint.metadata


def packed(data):
    return base64.b64encode(zlib.compress(data)).decode()


def copy_of(case, folder):
    shutil.copytree(CASES / case, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("expected.json"))
    return folder


@pytest.mark.parametrize("case", sorted(os.listdir(CASES)))
def test_reads_what_tensorstream_read(case):
    before = contents(CASES / case)
    assert_as_recorded(CASES / case, "tensorstream")
    assert contents(CASES / case) == before


@pytest.mark.parametrize("case", ["basic", "dtypes", "global_step", "scopes", "v1_0_9"])
def test_variables_step_and_graph_survive_a_round_trip(case, tmp_path):
    with tk.open(CASES / case) as original:
        tk.save(tmp_path / "native", original)
    with tk.open(tmp_path / "native") as native:
        save(tmp_path / "a" / "copy", native)
    assert_as_recorded(CASES / case, "tensorstream", tmp_path / "a" / "copy")
    assert metadata_of(tmp_path / "a" / "copy") == original.metadata
    for name in ("model.meta", "model.yaml"):
        assert (tmp_path / "a" / "copy" / name).read_bytes() == (CASES / case / name).read_bytes()


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("store", ["", "memory://"])
def test_what_we_write_records_its_dtypes(compress, store, tmp_path):
    state = {name: random_array((5, 300), name) for name in DTYPES}
    state |= {"scalar": np.array(1.5), "empty": np.zeros((0, 3), np.int32)}
    state["words"] = np.array([[b"true", b"\xff"], [b"", "é\n".encode()]], object)
    save(f"{store}{tmp_path}", state, compress=compress, metadata={"note": "é", "graph": "a picture"})
    assert_same(tk.load(f"{store}{tmp_path}"), state)
    assert metadata_of(f"{store}{tmp_path}") == {"note": "é", "graph": "a picture"}


@pytest.mark.parametrize("compress", [False, True])
def test_what_we_write_is_plain_yaml_base64_and_zlib(compress, tmp_path):
    state = {name: np.float32([index]) for index, name in enumerate(NAMES)} | {"big": np.arange(1_100_001)}
    save(tmp_path, state, compress=compress)
    variables = yaml.load((tmp_path / "model-.ckpt").read_bytes(), yaml.CSafeLoader)["variables"]
    assert list(variables) == list(state)
    for name, array in state.items():
        assert variables[name]["shape"] == list(array.shape)
        assert zlib.decompress(base64.b64decode(variables[name]["data"], validate=True)) == array.tobytes()
    assert_same(tk.load(tmp_path), state)


def test_the_last_save_is_the_latest_and_older_steps_stay(tmp_path):
    for step, name in {None: "model-.ckpt", 7: "model-7-.ckpt", -3: "model--3-.ckpt", 0: "model-0-.ckpt"}.items():
        assert save(tmp_path, {"w": step or 0}, step=step).file == str(tmp_path / name)
        assert json.loads((tmp_path / "model.meta").read_text()) == {"gs": step}
        assert tk.load(tmp_path) == tk.load(tmp_path / "model.meta") == {"w": step or 0}
    assert tk.load(tmp_path, step=7) == tk.load(tmp_path / "model-7-.ckpt") == {"w": 7}
    assert metadata_of(tmp_path, step=-3) == {"global_step": -3}
    with pytest.raises(tk.NotFoundError, match="no step 8.*-3, 0, 7"):
        tk.open(tmp_path, step=8)
    with pytest.raises(tk.NotFoundError, match="not step 8"):
        tk.open(tmp_path / "model-7-.ckpt", step=8)


def test_a_step_is_an_integer_of_any_framework(tmp_path):
    assert save(tmp_path, {}, step=np.array(5)).step == 5
    assert tk.load(tmp_path) == {}
    with pytest.raises(tk.UsageError, match="integer"):
        save(tmp_path, {}, step="five")


def test_a_missing_pointer_or_step_file_is_explained(tmp_path):
    copy_of("global_step", tmp_path).joinpath("model-100-.ckpt").unlink()
    with pytest.raises(tk.DamagedCheckpointError, match="model-100-.ckpt.*step="):
        tk.open(tmp_path)
    (tmp_path / "model.meta").unlink()
    with pytest.raises(tk.NotFoundError, match="9, 10.*step="):
        tk.open(tmp_path)
    assert metadata_of(tmp_path, step=9)["global_step"] == 9


def test_the_older_single_file_is_written_and_picked_by_step(tmp_path):
    for step in (5, 6):
        save(tmp_path / "model.ckpt", {"w": step}, step=step, single_file=True)
    assert sorted(contents(tmp_path)) == ["model.ckpt-5", "model.ckpt-6"]
    assert tk.load(tmp_path / "model.ckpt", step=5) == tk.load(tmp_path / "model.ckpt-5") == {"w": 5}
    with tk.open(CASES / "global_step") as original:
        save(tmp_path / "one", original, single_file=True)
    assert metadata_of(tmp_path / "one") == original.metadata
    assert tk.loads(tk.dumps({"w": 1}, "tensorstream", single_file=True)) == {"w": 1}
    with pytest.raises(tk.UsageError, match="format="):
        tk.save(tmp_path / "model.ckpt", {"w": 1})


def test_a_list_of_variables_is_saved_or_read(tmp_path):
    save(tmp_path, {"a": 1, "b": 2, "c": 3}, include=["a", "b"])
    assert tk.load(tmp_path, exclude="a") == {"b": 2}


def test_the_graph_can_be_left_out(tmp_path):
    with tk.open(CASES / "basic") as original:
        save(tmp_path, original, graph=False)
        assert sorted(contents(tmp_path)) == ["model-.ckpt", "model.meta"]
        save(tmp_path, original, step=1)
    assert "graph" in metadata_of(tmp_path)
    assert "graph" not in metadata_of(tmp_path, graph=False)
    assert "graph" not in metadata_of(tmp_path / "model-.ckpt")


def test_a_step_is_never_paired_with_another_step_s_graph(tmp_path):
    for step, case in enumerate(("basic", "scopes")):
        with tk.open(CASES / case) as original:
            save(tmp_path, original, step=step)
    with pytest.warns(tk.CheckpointWarning, match="not the graph"):
        assert metadata_of(tmp_path, step=0) == {"global_step": 0}


def test_an_unknown_dtype_is_asked_for_and_never_guessed():
    with pytest.raises(tk.UsageError, match="'kernel'.*dtypes="):
        tk.load(CASES / "no_graph")
    assert tk.exists(CASES / "no_graph")
    assert tk.load(CASES / "no_graph", dtypes={"b*": "float32"}, include="bias")["bias"].dtype == np.float32
    with pytest.raises(tk.DamagedCheckpointError, match="'bias' has 16 bytes.*32.*dtypes="):
        tk.load(CASES / "no_graph", dtypes="float64", include="bias")
    with pytest.raises(tk.UsageError, match="'int16'"):
        tk.load(CASES / "no_graph", dtypes="int16")


def test_the_target_of_a_restore_gives_the_dtypes():
    expected = tk.load(CASES / "no_graph_mixed", dtypes={"v_boolean": bool} | {f"v_{name}": name for name in DTYPES})
    state = {name: np.zeros_like(array) for name, array in expected.items()}
    assert_same(tk.load(CASES / "no_graph_mixed", like={"v_int32": state["v_int32"]})["v_int32"], expected["v_int32"])
    tk.restore(CASES / "no_graph_mixed", state)
    assert_same(state, expected)


def test_restoring_part_of_a_model_must_be_asked_for():
    state = {"bias": np.zeros(4, np.float32), "new": np.ones(1)}
    with pytest.raises(tk.MismatchError):
        tk.restore(CASES / "no_graph", state)
    report = tk.restore(CASES / "no_graph", state, strict=False)
    assert (list(report.missing), list(report.unexpected)) == (["new"], ["kernel"])
    assert state["bias"].any() and state["new"] == 1


def test_a_target_does_not_reinterpret_what_the_graph_declares():
    for target in (np.zeros(9, np.int32), np.zeros(8, np.float32)):
        with pytest.raises(tk.MismatchError):
            tk.restore(CASES / "basic", {"bias": target}, include="bias")


def test_ruby_s_strings_are_read(tmp_path):
    data = packed(b"---\n- a\n- 'true'\n- !binary |-\n  /w==\n")
    (tmp_path / "s").write_text(f"---\nvariables:\n  s:\n    shape:\n    - 3\n    data: {data}\n")
    assert tk.load(tmp_path / "s", dtypes="string")["s"].tolist() == [b"a", b"true", b"\xff"]


@pytest.mark.parametrize("style", ["crlf", "json", "flow", "block", "continued"])
def test_reformatted_files_read_the_same(style, tmp_path):
    folder, state = copy_of("basic", tmp_path), {"weight": random_array((50, 70)), "bias": random_array(3000)}
    variables = {name: {"shape": list(a.shape), "data": packed(a.tobytes())} for name, a in state.items()}
    for variable in variables.values():
        data = variable["data"]
        variable["data"] = {"block": base64.encodebytes(base64.b64decode(data)).decode()}.get(style, data)
        if style == "continued":
            variable["data"] = f"{data[:5001]} {data[5001:]}"
    documents = {
        "model-.ckpt": {"variables": variables},
        "model.yaml": yaml.safe_load((folder / "model.yaml").read_text()),
    }
    for name, document in documents.items():
        text = json.dumps(document) if style == "json" else yaml.dump(document, default_flow_style=style == "flow")
        (folder / name).write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    (folder / "model.meta").write_bytes(codecs.BOM_UTF8 + b"{ }\r\n")
    assert_same({name: tk.load(folder)[name] for name in state}, state)


@pytest.mark.parametrize("compress", [False, True])
def test_a_large_variable_is_streamed(compress, tmp_path):
    w = (np.arange(12 << 20, dtype=np.int32) // 1000).reshape(-1, 1024)
    save(tmp_path / "ts", {"w": w, "after": np.ones(1)}, compress=compress)
    tracemalloc.start()
    with tk.open(tmp_path / "ts") as checkpoint:
        assert_same(checkpoint["w"][9000:9002, 5:], w[9000:9002, 5:])
        assert tk.verify(checkpoint).complete
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        tk.save(tmp_path / "copy", checkpoint)
    assert peak < w.nbytes / 2
    assert_same(tk.load(tmp_path / "copy")["w"], w)


def test_a_slice_of_a_damaged_variable_is_refused(tmp_path):
    save(tmp_path, {"w": np.ones(1 << 20)})
    flip(tmp_path / "model-.ckpt", -5000, 1)
    with tk.open(tmp_path) as checkpoint, pytest.raises(tk.DamagedCheckpointError, match="'w'"):
        checkpoint["w"][:3]


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({"bad": np.ones(2, np.int16)}, {}, "'bad' is int16.*--dtype.*--exclude"),
        ({"bad": np.ones(2, np.float16)}, {}, "'bad' is float16"),
        ({"bad": [1, 2]}, {}, "'bad'.*exclude="),
        ({}, {"metadata": {"bad": b""}}, "'bad'.*metadata="),
        (
            {"bias": np.ones(9)},
            {"metadata": {"graph": (CASES / "basic/model.yaml").read_text()}},
            "'bias'.*graph=False",
        ),
    ],
)
def test_what_cannot_be_held_is_refused_before_anything_is_written(state, options, message, tmp_path):
    with pytest.raises(tk.UnsupportedError, match=message):
        save(tmp_path / "model", state, **options)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("step", [100, 101])
def test_a_failed_save_changes_nothing(step, tmp_path):
    def fail(start, count):
        raise OSError("the source failed")

    before = contents(copy_of("global_step", tmp_path))
    state = tk.Checkpoint({"w": ComputedTensor(np.dtype("float32"), (4,), fail)}, metadata_of(CASES / "basic"))
    with pytest.raises(OSError, match="the source failed"):
        save(tmp_path, state, step=step)
    assert sorted(os.listdir(tmp_path)) == sorted(before) and contents(tmp_path) == before


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("[" * 100_000, "deeper than the limit|nesting depth"),
        ("{a: &x {shape: [], data: eJw=}, b: *x}", "alias"),
        ("{w: {shape: [1000000000000], data: eJw=}}", "too little data"),
        (f"{{w: {{shape: [1], data: {packed(bytes(20 << 20))}}}}}", "at least"),
        ("{w: !ruby/object:Kernel {}}", "shape"),
    ],
    ids=["nesting", "alias", "shape", "expansion", "tag"],
)
def test_limits_are_refused_quickly(variables, message, tmp_path):
    (tmp_path / "x").write_text(f"variables: {variables}")
    with pytest.raises(tk.DamagedCheckpointError, match=message):
        tk.load(tmp_path / "x", dtypes="float32")


@pytest.mark.filterwarnings("ignore::tensorkeep.CheckpointWarning")
@pytest.mark.parametrize("writer", ["ruby", "ours"])
def test_damage_never_changes_a_value(writer, tmp_path):
    state = tk.load(copy_of("v1_0_9", tmp_path))
    if writer == "ours":
        state |= {"long": random_array(2000), "words": np.array([b"a", b"b"], object)}
        save(tmp_path, state, metadata=metadata_of(tmp_path))
    stored, refused = [array.tolist() if array.dtype == object else array.tobytes() for array in state.values()], 0
    for _ in damage(tmp_path, random.Random(0), 300):
        try:
            got = tk.load(tmp_path)
        except tk.CheckpointError:
            refused += 1
        else:
            assert all((a.tolist() if a.dtype == object else a.tobytes()) in stored for a in got.values())
            assert writer == "ruby" or len(got) == len(state)
    assert refused > 100
