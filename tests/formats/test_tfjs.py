"""TF.js models. The files under data/tfjs were written by TF.js, and expected.json holds what it read back."""

import codecs
import json
import os
import random
import shutil
import struct

import ml_dtypes
import numpy as np
import pytest
from formats.recorded import assert_as_recorded, contents, damage
from support import DATA, assert_same, random_array

import tensorkeep as tk
from tensorkeep.lazy import ComputedTensor

CASES = DATA / "tfjs"
PAIR = [CASES / "binary_pair" / "tensorflowjs_model.pb", CASES / "binary_pair" / "weights_manifest.json"]


def model(folder, *groups, **fields):
    """Write a model.json by hand. Each group is its files' bytes and its weights' entries."""
    manifest = []
    for number, (shards, weights) in enumerate(groups):
        manifest.append({"paths": [f"{number}-{index}.bin" for index in range(len(shards))], "weights": weights})
        for name, data in zip(manifest[-1]["paths"], shards):
            (folder / name).write_bytes(data)
    (folder / "model.json").write_text(json.dumps({**fields, "weightsManifest": manifest}))
    return folder / "model.json"


def entry(name, *shape, dtype="int32", **more):
    return {"name": name, "shape": shape, "dtype": dtype, **more}


def ints(*values):
    return np.array(values, np.int32).tobytes()


def weights_of(folder):
    return json.loads((folder / "model.json").read_text())["weightsManifest"][0]["weights"]


def every_dtype():
    state = {name: random_array((7, 3), name) for name in ("bool", "float32", "int32", "complex64")}
    words = np.array([[b"", b"\xff\x00"], ["é".encode(), b"x" * 300]], object)
    return {"words": words, **state, "scalar": np.array(2, np.int32), "empty": np.zeros((0, 4), np.float32)}


@pytest.mark.parametrize("case", sorted(os.listdir(CASES)))
def test_reads_what_tfjs_read(case):
    before = contents(CASES / case)
    assert_as_recorded(CASES / case, "tfjs")
    assert_as_recorded(CASES / case, "tfjs", CASES / case)
    assert contents(CASES / case) == before


@pytest.mark.parametrize("case", sorted(os.listdir(CASES)))
def test_a_model_survives_a_round_trip(case, tmp_path):
    with tk.open(CASES / case) as original:
        tk.save(tmp_path / "copy", original, format="tfjs")
    assert_as_recorded(CASES / case, "tfjs", tmp_path / "copy")
    with tk.open(tmp_path / "copy") as copy:
        assert_same(copy.metadata, original.metadata)


@pytest.mark.parametrize("case", ["layers_training", "no_weights"])
def test_files_and_reported_sizes_equal_those_of_the_node_handler(case, tmp_path):
    with tk.open(CASES / case) as original:
        info = tk.save(tmp_path / "a" / "b", original, format="tfjs")
    written, saved = contents(tmp_path / "a" / "b"), contents(CASES / case)
    assert written["weights.bin"] == saved["weights.bin"]
    assert_same(json.loads(written["model.json"]), json.loads(saved["model.json"]))
    theirs = json.loads((CASES / case / "expected.json").read_text())["model_artifacts_info"]
    ours = [info.topology_type, info.topology_bytes, info.weight_specs_bytes, info.weight_data_bytes]
    assert ours == list(theirs.values())
    assert abs(info.date.timestamp() - (tmp_path / "a" / "b" / "model.json").stat().st_mtime) < 60


def test_every_key_of_the_json_is_metadata_and_is_written_back(tmp_path):
    fields = {
        "modelTopology": {"rate": 1.0, "é": [1e-07, None]},
        "trainingConfig": {"loss": "mse"},
        "signature": {"inputs": {}},
        "userDefinedMetadata": {"labels": ["cat"]},
        "modelInitializer": {"node": []},
        "unheardOf": 2**70,
    }
    with tk.open(model(tmp_path, ([ints(1)], [entry("w")]), **fields)) as original:
        assert_same(original.metadata, fields)
        tk.save(tmp_path / "native", original)
    with tk.open(tmp_path / "native") as native:
        tk.save(tmp_path / "copy" / "model.json", native)
    written = json.loads((tmp_path / "copy" / "model.json").read_text())
    assert_same({key: written[key] for key in fields}, fields)


def test_a_pair_of_paths_is_a_binary_topology_and_its_manifest(tmp_path):
    with tk.open(PAIR) as pair:
        assert pair.metadata == {"modelTopology": PAIR[0].read_bytes()}
        info = tk.save(tmp_path, pair, format="tfjs")
    assert info.paths == [str(tmp_path / path.name) for path in PAIR]
    assert (info.topology_type, info.topology_bytes) == ("GraphDef", PAIR[0].stat().st_size)
    assert_as_recorded(CASES / "binary_pair", "tfjs", info.paths)

    again = tk.save(tmp_path, {}, format="tfjs", metadata=pair.metadata)
    assert again.paths == info.paths and (tmp_path / PAIR[0].name).read_bytes() == PAIR[0].read_bytes()
    metadata = {"modelTopology": b"\xde\xad", "signature": {"a": 1}}
    changed = tk.save(tmp_path, {}, format="tfjs", metadata=metadata)
    for source in (tmp_path, changed.paths):
        with tk.open(source) as checkpoint:
            assert checkpoint.metadata == metadata
    assert len(contents(tmp_path)) == 3


def test_a_list_of_checkpoints_is_merged_and_not_taken_for_a_pair(tmp_path):
    tk.save(tmp_path / "head.safetensors", {"head": np.ones(2)})
    assert list(tk.load([tmp_path / "head.safetensors", PAIR[1]])) == ["head", *tk.load(PAIR[1])]
    (tmp_path / "head.safetensors").write_bytes(b"junk")
    with pytest.raises(tk.DamagedCheckpointError):
        tk.load([tmp_path / "head.safetensors", PAIR[1]])
    with pytest.raises(tk.NotFoundError, match="absent.pb"):
        tk.load([tmp_path / "absent.pb", PAIR[1]])


def test_file_urls_are_cut_and_not_parsed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = every_dtype()
    for url, folder in {
        "file://a%20b": "a%20b",
        "file://localhost/a": "localhost/a",
        "file://./é [1]": "é [1]",
    }.items():
        tk.save(url, state, format="tfjs")
        assert_same(tk.load(f"file://{tmp_path}/{folder}/model.json"), state)
    assert_as_recorded(CASES / "binary_pair", "tfjs", [f"file://{path}" for path in PAIR])


def test_the_json_may_have_any_name_and_layout(tmp_path):
    state, metadata = every_dtype(), {"big": "x" * 10_000}
    tk.save(tmp_path / "face.json", state, format="tfjs", metadata=metadata)
    assert_same(tk.load(tmp_path), state)
    text = json.dumps(json.loads((tmp_path / "face.json").read_text()), indent=2, sort_keys=True)
    (tmp_path / "face.json").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert_same(tk.load(tmp_path / "face.json"), state)


def test_models_that_share_a_folder_are_kept_apart(tmp_path):
    for name, value in (("a", 1), ("b", 2), ("a", 3)):
        tk.save(tmp_path / f"{name}.json", {"w": value}, format="tfjs")
    assert [tk.load(tmp_path / name)["w"] for name in ("a.json", "b.json")] == [3, 2]
    with pytest.raises(tk.UnknownFormatError, match="'a.json', 'b.json'"):
        tk.load(tmp_path)


def test_another_library_s_model_json_is_not_an_empty_model(tmp_path):
    (tmp_path / "model.json").write_text('{"learner": {}}')
    with pytest.raises(tk.UnknownFormatError):
        tk.open(tmp_path / "model.json")


@pytest.mark.parametrize("most", [7, 64, 1 << 20])
@pytest.mark.parametrize("store", ["", "memory://"])
def test_shards_are_cut_at_the_given_size(most, store, tmp_path):
    state = every_dtype()
    info = tk.save(f"{store}{tmp_path}", state, format="tfjs", max_shard_size=most)
    assert_same(tk.load(f"{store}{tmp_path}"), state)
    if not store:
        count = -(-info.weight_data_bytes // most)
        sizes = [(tmp_path / f"group1-shard{number + 1}of{count}.bin").stat().st_size for number in range(count)]
        assert sizes[:-1] == [most] * (count - 1) and sum(sizes) == info.weight_data_bytes


@pytest.mark.parametrize("most", [None, "4MiB", 5_000_001])
def test_large_tensors_and_their_slices_cross_shards(most, tmp_path):
    state = {"odd": random_array(3, "bool"), "w": random_array((3000, 1001)), "t": random_array((900, 700)).T}
    tk.save(tmp_path, state, format="tfjs", max_shard_size=most)
    assert_same(tk.load(tmp_path), state)
    with tk.open(tmp_path) as checkpoint:
        assert_same(checkpoint["w"][1000:1300, 5:], state["w"][1000:1300, 5:])


def test_strings_longer_than_a_read_are_walked(tmp_path):
    state = {"s": np.array([b"a" * (5 << 20), *[b"%d" % n for n in range(5000)]], object), "after": np.int32([7])}
    tk.save(tmp_path, state, format="tfjs")
    assert_same(tk.load(tmp_path), state)


def test_groups_may_have_spare_bytes_or_share_a_file(tmp_path):
    spare = model(tmp_path, ([ints(1, 99)], [entry("a")]), ([b"", ints(2, 99)], [entry("b")]))
    assert tk.load(spare) == {"a": 1, "b": 2}
    assert tk.load(model(tmp_path, ([ints(1, 2)], [entry("a")]), ([], [entry("b")]))) == {"a": 1, "b": 2}


def test_quantized_integers_round_ties_up(tmp_path):
    how = {"dtype": "uint8", "min": -2.5, "scale": 1}
    path = model(tmp_path, ([bytes([0, 1, 3])], [entry("q", 3, quantization=how)]))
    assert tk.load(path)["q"].tolist() == [-2, -1, 1]


@pytest.mark.parametrize("kind", ["uint8", "uint16", "float16"])
def test_quantized_values_are_within_half_a_step(kind, tmp_path):
    w = np.random.default_rng(0).standard_normal(1_200_000, np.float32)
    w[5] = 0
    state = {"w": w, "same": np.full(3, 1.5), "half": w[:9].astype(ml_dtypes.bfloat16), "ids": np.int32([1, 70000])}
    info = tk.save(tmp_path, {**state, "none": w[:0]}, format="tfjs", quantize=kind)
    assert info.weight_data_bytes == (w.size + 12) * np.dtype(kind).itemsize + 8
    got = tk.load(tmp_path)
    if kind == "float16":
        assert_same(got["w"], w.astype(np.float16).astype(np.float32))
    else:
        assert np.abs(got["w"] - w).max() <= weights_of(tmp_path)[0]["quantization"]["scale"] / 2 + 1e-6
    assert got["w"][5] == 0 and got["same"].tolist() == [1.5] * 3 and got["ids"].tolist() == [1, 70000]
    assert np.allclose(got["half"], w[:9], atol=0.03)
    with tk.open(tmp_path) as checkpoint:
        assert checkpoint["w"].stored_as[0] == kind
        assert_same(checkpoint["w"][1_100_000:1_100_050], got["w"][1_100_000:1_100_050])


@pytest.mark.parametrize("kind", ["uint8", "uint16", "float16"])
def test_quantizing_decoded_weights_gives_the_converter_s_bytes(kind, tmp_path):
    case = CASES / f"quantized_{kind}"
    tk.save(tmp_path, tk.load(case), format="tfjs", quantize=kind)
    assert (tmp_path / "weights.bin").read_bytes() == (case / "group1-shard1of1.bin").read_bytes()


def test_quantization_can_be_chosen_by_name(tmp_path):
    state = {name: np.float32([0, 1]) for name in ("conv/kernel", "conv/bias", "head")}
    tk.save(tmp_path, state, format="tfjs", quantize={"*/kernel": "uint8", "conv": np.float16})
    assert [w.get("quantization", {}).get("dtype") for w in weights_of(tmp_path)] == ["uint8", "float16", None]


def test_plain_values_are_written_where_that_is_exact(tmp_path):
    tk.save(tmp_path, {"step": 7, "rate": 0.5, "on": True, "name": "é", "u": np.array(["ab"])}, format="tfjs")
    got = {name: value.tolist() for name, value in tk.load(tmp_path).items()}
    assert got == {"step": 7, "rate": 0.5, "on": True, "name": "é".encode(), "u": [b"ab"]}


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (np.ones(2), {}, "'bad' is float64.*--dtype.*--exclude"),
        (np.ones(2, np.int64), {"quantize": "uint8"}, "'bad' is int64"),
        (0.1, {}, "'bad' = 0.1.*exclude="),
        (2**31, {}, "'bad'.*exclude="),
        (None, {}, "'bad'.*exclude="),
        (np.float32([1, np.nan]), {"quantize": "uint8"}, "'bad' has values that are not finite.*quantize="),
        (np.float32([1e6, np.inf]), {"quantize": "float16"}, "'bad' has values from.*quantize="),
        (1, {"quantize": "int4"}, "uint8, uint16, float16"),
        (1, {"metadata": {"loss": float("nan")}}, "'loss'.*metadata="),
        (1, {"metadata": {"weightsManifest": []}}, "metadata="),
        (np.zeros(30_000, np.int32), {"max_shard_size": 1}, "max_shard_size"),
    ],
)
def test_what_cannot_be_held_is_refused_before_anything_is_written(value, options, message, tmp_path):
    with pytest.raises(tk.CheckpointError, match=message):
        tk.save(tmp_path / "model", {"bad": value}, format="tfjs", **options)
    assert not os.listdir(tmp_path)


def test_a_file_is_not_replaced_by_a_model_s_folder(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(tk.UsageError, match="is a file"):
        tk.save(tmp_path / "notes", {}, format="tfjs")


def test_saving_again_removes_the_old_shards_and_nothing_else(tmp_path):
    shutil.copytree(CASES / "sharded_groups", tmp_path, dirs_exist_ok=True)
    (tmp_path / "weights.bin").write_text("mine")
    for value in (1, 2):
        tk.save(tmp_path, {"w": value}, format="tfjs")
        assert tk.load(tmp_path) == {"w": value}
    assert len(contents(tmp_path)) == 4 and (tmp_path / "weights.bin").read_text() == "mine"


@pytest.mark.parametrize("most", [None, "1MiB"])
def test_a_failed_save_keeps_the_old_model(most, tmp_path):
    def fail_late(start, count):
        if start > 2 << 20:
            raise OSError("the source failed")
        return np.zeros(count, np.float32)

    tk.save(tmp_path, {"w": np.ones(4 << 20, np.float32)}, format="tfjs", max_shard_size=most)
    before = contents(tmp_path)
    state = tk.Checkpoint({"w": ComputedTensor(np.dtype("float32"), (4 << 20,), fail_late)})
    with pytest.raises(OSError, match="the source failed"):
        tk.save(tmp_path, state, format="tfjs", max_shard_size=most)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (entry("w", 3), "'w' ends at byte 12.*0-0.bin"),
        (entry("w", 2**40, dtype="string"), "'w'"),
        (entry("w", -1), "impossible shape"),
        (entry("w", 1, dtype="float64"), "'float64'"),
        (entry("w", 1, quantization={"dtype": "uint8"}), "min or its scale"),
        (entry("w", 1, quantization={"dtype": "float16"}), "stored as 'float16'"),
    ],
)
def test_a_wrong_entry_is_named(weight, message, tmp_path):
    with pytest.raises(tk.CheckpointError, match=message):
        tk.open(model(tmp_path, ([ints(1, 2)], [weight])))


def test_a_missing_shard_is_named(tmp_path):
    path = model(tmp_path, ([ints(1)], [entry("w")]))
    (tmp_path / "0-0.bin").unlink()
    assert not tk.exists(path)
    with pytest.raises(tk.DamagedCheckpointError, match="0-0.bin"):
        tk.open(path)


def test_paths_stay_in_the_folder_but_links_are_followed(tmp_path):
    (tmp_path / "outside.bin").write_bytes(struct.pack("<i", 5))
    (tmp_path / "m").mkdir()
    (tmp_path / "m" / "link.bin").symlink_to("../outside.bin")

    def load(path):
        (tmp_path / "m" / "model.json").write_text(json.dumps([{"paths": [path], "weights": [entry("w")]}]))
        return tk.load(tmp_path / "m")

    assert load("./link.bin") == load("/link.bin") == {"w": 5}
    for path in ("../outside.bin", str(tmp_path / "outside.bin")):
        with pytest.raises(tk.DamagedCheckpointError):
            load(path)


@pytest.mark.parametrize("case", ["dtypes", "quantized_uint8", "quantized_int32_v1", "binary_pair"])
def test_damage_gives_a_checkpoint_error_or_values(case, tmp_path):
    shutil.copytree(CASES / case, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("expected.json"))
    refused = 0
    for _ in damage(tmp_path, random.Random(0), 250):
        try:
            tk.load(tmp_path)
        except tk.CheckpointError:
            refused += 1
    assert refused > 50
