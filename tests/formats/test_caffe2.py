"""Caffe2's blobs and nets, and the equivalents of its operators' arguments. The cases were written by Caffe2."""

import json
import random
import re
import shutil
import struct
import warnings

import ml_dtypes
import numpy as np
import pytest
from formats.recorded import assert_as_recorded, damage
from support import DATA, assert_same, random_array

import tensorkeep as tk

CASES = DATA / "caffe2"
KINDS = ["minidb", "lmdb", "leveldb"]
DTYPES = ["bool", "uint8", "int8", "uint16", "int16", "int32", "int64", "float16", "float32", "float64"]


def tree(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def records(path):
    data, at, found = path.read_bytes(), 0, []
    while at < len(data):
        key_size, size = struct.unpack_from("<ii", data, at)
        at += 8 + key_size + size
        found.append((data[at - size - key_size : at - size], data[at - size : at]))
    return found


def write_records(path, found):
    path.write_bytes(b"".join(struct.pack("<ii", len(key), len(value)) + key + value for key, value in found))


def keys(path):
    return [key.decode() for key, _ in records(path)]


def by_name(state):
    return dict(sorted(state.items()))


@pytest.fixture
def db(tmp_path):
    tk.save(tmp_path / "a.minidb", {"w": np.arange(6.0), "b": np.ones(2)})
    return tmp_path / "a.minidb"


@pytest.mark.parametrize("case", sorted(CASES.iterdir()), ids=lambda case: case.name)
def test_reads_what_caffe2_read_and_changes_nothing(case):
    before = tree(case)
    assert_as_recorded(case, "caffe2")
    assert tree(case) == before


@pytest.mark.parametrize("case", sorted(CASES.glob("minidb_*")), ids=lambda case: case.name)
def test_every_kind_of_blob_survives_a_trip_through_the_native_format(case, tmp_path):
    with tk.open([*case.glob("*.m*")][:1]) as original:
        tk.save(tmp_path / "native", original)
        with tk.open(tmp_path / "native") as native:
            tk.save(tmp_path / "back.minidb", native)
        with tk.open(tmp_path / "back.minidb") as back:
            assert back.metadata == original.metadata
            assert_same(tk.load(back), tk.load(original))


def test_a_folder_of_two_nets_opens_as_the_one_with_weights():
    assert_as_recorded(CASES / "init_net", "caffe2", CASES / "init_net")
    with pytest.raises(tk.CheckpointError, match="open its init_net.pb"):
        tk.open(CASES / "init_net" / "predict_net.pb", format="caffe2")


def test_counters_and_quantization_are_kept_even_under_other_names(tmp_path):
    case = CASES / "minidb_other_blobs"
    expected = json.loads((case / "expected.json").read_text())
    with tk.open(case / "model.minidb", add_prefix="m_") as checkpoint:
        assert checkpoint.plain_values["m_epoch_counter"] == 41
        tk.save(tmp_path / "a.minidb", checkpoint)
    with tk.open(tmp_path / "a.minidb") as checkpoint:
        note = checkpoint.metadata["caffe2/m_conv_w_q"]
    assert note == {"type": "Int8TensorCPU", **expected["int8_quantization"]["conv_w_q"]}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("chunk_size", [0, 7])
def test_every_dtype_and_shape_comes_back(kind, chunk_size, tmp_path):
    shapes = [(), (0, 3), (5, 17), (5, 17)]
    state = {f"{d}/{n}": random_array(shape, d, n) for d in DTYPES for n, shape in enumerate(shapes)}
    state |= {"strided": random_array((9, 4)).T, "text": np.array([[b"", b"\0\xff"], [b"a" * 300, b"b"]], object)}
    state |= {"é " + "n" * 200: random_array(3), "no text": np.empty(0, object)}
    tk.save(tmp_path / f"a.{kind}", state, chunk_size=chunk_size)
    assert_same(by_name(tk.load(tmp_path / f"a.{kind}")), by_name(state))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("chunk_size", [0, 100_000])
def test_large_tensors_read_whole_and_by_slices_from_any_store(kind, chunk_size, tmp_path):
    state = {dtype: random_array((1100, 1000), dtype) for dtype in ("float32", "int32", "int8")}
    state["text"] = np.array([b"%d" % n for n in range(110_000)], object).reshape(1100, 100)
    path = f"memory://{tmp_path.name}/a.{kind}"
    tk.save(path, state, chunk_size=chunk_size)
    assert_same(by_name(tk.load(path)), by_name(state))
    with tk.open(path) as checkpoint:
        for name, array in state.items():
            for index in (np.s_[1099], np.s_[95:705, 3:9], np.s_[0, :5]):
                assert_same(checkpoint[name][index], array[index])


def test_plain_values_become_blobs_and_restore(tmp_path):
    state = {"step": 7, "rate": 0.1, "done": True, "note": "é", "raw": b"\xff"}
    tk.save(tmp_path / "a.minidb", state)
    assert keys(tmp_path / "a.minidb") == ["step#%0", "rate#%0", "done#%0", "note", "raw"]
    assert [value.item() for value in tk.load(tmp_path / "a.minidb").values()] == [7, 0.1, True, "é".encode(), b"\xff"]
    target = {"step": 0, "rate": 0.0, "done": False}
    tk.restore(tmp_path / "a.minidb", target, include=list(target))
    assert target == {"step": 7, "rate": 0.1, "done": True}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({"x": np.ones(2, "uint32")}, {}, "'x'.*--dtype"),
        ({"x": np.ones(2, ml_dtypes.bfloat16)}, {}, "'x'.*bfloat16="),
        ({"x": None}, {}, "'x'.*exclude="),
        ({"a#%b": np.ones(2)}, {}, "'a#%b'.*rename="),
        ({"x": np.broadcast_to(np.float32(0), 1 << 30)}, {"chunk_size": 0}, "'x'.*chunk_size="),
        ({"x": np.ones(2)}, {"chunk_size": -1}, "chunk_size"),
        ({"x": np.ones(2)}, {"db_type": "protodb"}, "Choose from"),
        ({"x": np.ones(2)}, {"db_options": ""}, "no option 'db_options'"),
        ({}, {}, "nothing to save"),
    ],
)
def test_what_caffe2_cannot_hold_is_refused_before_anything_is_written(kind, state, options, message, tmp_path):
    with pytest.raises(tk.CheckpointError, match=message):
        tk.save(tmp_path / f"a.{kind}", state, **options)
    assert not list(tmp_path.iterdir())


def test_db_type_chooses_the_database_and_is_recognised_when_reading(tmp_path):
    for kind, member in [("MiniDB", ""), ("lmdb", "data.mdb"), ("leveldb", "CURRENT")]:
        tk.save(tmp_path / kind, {"w": np.ones(2)}, format="caffe2", db_type=kind)
        assert (tmp_path / kind / member).is_file()
        assert list(tk.load(tmp_path / kind)) == list(tk.load(tmp_path / kind, db_type=kind)) == ["w"]
    assert not tk.exists(tmp_path / "lmdb", db_type="leveldb")
    assert list(tk.loads(tk.dumps({"w": np.ones(2)}, "caffe2"))) == ["w"]


def test_paths_are_relative_to_the_working_folder_or_absolute(db, monkeypatch):
    monkeypatch.chdir(db.parent)
    tk.save("new/b.minidb", tk.load("a.minidb"))
    assert_same(tk.load(db.parent / "new" / "b.minidb"), tk.load(db))


def test_chunk_size_counts_elements_for_all_names_or_by_pattern(tmp_path):
    state, path = {"emb_w": np.arange(5), "fc": np.zeros(1_000_001, "uint8")}, tmp_path / "a.minidb"
    tk.save(path, state)
    assert keys(path) == ["emb_w#%0", "fc#%0", "fc#%1"]
    tk.save(path, state, chunk_size=0)
    assert keys(path) == ["emb_w#%0", "fc#%0"]
    tk.save(path, state, chunk_size={"emb_*": 2, "e*": 1})
    assert keys(path) == ["emb_w#%0", "emb_w#%1", "emb_w#%2", "fc#%0", "fc#%1"]


def test_bfloat16_applies_by_pattern_and_rounds_as_caffe2_does(tmp_path):
    values = np.array([0x3F808000, 0xBF808000, 0x3F807FFF, 0x7FFFFFFF, 0x7F800001], "u4").view("f4")
    exact = random_array(9, ml_dtypes.bfloat16)
    state = {"emb_w": values, "emb_double": np.full(2, 0.1), "emb_exact": exact, "fc": values}
    tk.save(tmp_path / "a.minidb", state, bfloat16="emb_*", chunk_size=2)
    got = tk.load(tmp_path / "a.minidb")
    assert got["emb_w"][:3].view("u4").tolist() == [0x3F810000, 0xBF810000, 0x3F800000]
    assert np.isnan(got["emb_w"][3:]).all()
    assert_same(got["emb_exact"].view("u4") >> 16, exact.view("u2").astype("u4"))
    assert_same([got["emb_double"], got["fc"]], [state["emb_double"], values])
    with tk.open(tmp_path / "a.minidb") as checkpoint:
        assert checkpoint["emb_w"].stored_as == ("bfloat16", 10)


def test_chunks_may_come_in_any_order_but_each_exactly_once(tmp_path):
    path = tmp_path / "a.minidb"
    tk.save(path, {"w": np.arange(6.0)}, chunk_size=2)
    a, b, c = records(path)
    write_records(path, [c, a, b])
    assert tk.load(path)["w"].tolist() == [0, 1, 2, 3, 4, 5]
    for found, cause in [([a, c], "missing"), ([a, b], "missing"), ([a, a, c], "repeated"), ([a, b, c, c], "repeated")]:
        write_records(path, found)
        with pytest.raises(tk.DamagedCheckpointError, match=f"'w'.*{cause}"):
            tk.restore(path, {"w": np.zeros(6)}, strict=False)


@pytest.mark.parametrize("value", [np.ones(2), np.ones(0), "text"])
def test_a_blob_that_is_there_twice_is_an_error(value, tmp_path):
    tk.save(tmp_path / "a.minidb", {"w": value})
    write_records(tmp_path / "a.minidb", records(tmp_path / "a.minidb") * 2)
    with pytest.raises(tk.DamagedCheckpointError, match="'w'"):
        tk.open(tmp_path / "a.minidb")


def test_recorded_devices_are_kept_and_used_only_on_request(tmp_path):
    torch = pytest.importorskip("torch")
    case = CASES / "minidb_cuda_tagged"
    with tk.open(case / "model.minidb") as checkpoint:
        tk.save(tmp_path / "a.minidb", checkpoint)
    with tk.open(tmp_path / "a.minidb") as checkpoint:
        devices = {name: tensor.origin.device for name, tensor in checkpoint.items()}
    assert devices == json.loads((case / "expected.json").read_text())["devices"]
    assert tk.load(case / "model.minidb", framework="torch")["gpu_1/scale"].device.type == "cpu"
    if torch.cuda.device_count() > 1:
        assert tk.load(case / "model.minidb", framework="torch", device="saved")["gpu_1/scale"].device.index == 1
    else:
        with pytest.raises(tk.CheckpointError, match="cuda"):
            tk.load(case / "model.minidb", framework="torch", device="saved")


def test_load_takes_all_blobs_or_the_named_ones(db):
    assert list(tk.load(db)) == ["w", "b"]
    assert list(tk.load(db, include=["b"])) == ["b"]
    assert list(tk.load(db, like={"b": np.zeros(2)})) == ["b"]


def test_a_missing_blob_is_an_error_unless_incomplete_loads_are_allowed(db):
    state = {"w": np.zeros(6), "z": np.zeros(1)}
    with pytest.raises(tk.MismatchError, match="'z'|\\bz\\b"):
        tk.restore(db, state, include=list(state))
    assert not state["w"].any()
    assert list(tk.restore(db, state, strict=False).missing) == ["z"]
    assert state["w"].tolist() == [0, 1, 2, 3, 4, 5]


def test_shapes_are_known_without_loading(db):
    with tk.open(db) as checkpoint:
        assert checkpoint["w"].shape == (6,)


def test_prefixes_are_stripped_and_added_as_caffe2_did():
    case = CASES / "minidb_several"
    paths = sorted(case.glob("*.minidb"))
    expected = json.loads((case / "expected.json").read_text())["renamed"]["names"]
    assert sorted(tk.load(paths, rename={re.compile("^.*?gpu_0/"): ""}, add_prefix="net/")) == expected
    assert {"conv1_b", "model/gpu_0/fc_b"} < set(tk.load(paths, strip_prefix="gpu_0/"))


def test_source_names_fill_blobs_of_other_names(db):
    state = {"p": np.zeros(2), "q": np.zeros(6)}
    tk.restore(db, state, rename={"b": "p", "w": "q"})
    assert_same(state, {"p": np.ones(2), "q": np.arange(6.0)})


def test_several_databases_merge_unless_a_wanted_name_is_in_two(db, tmp_path):
    tk.save(tmp_path / "b.lmdb", {"w": np.zeros(1), "c": np.ones(1)})
    with pytest.raises(tk.CheckpointError, match="'w' is in both"):
        tk.load([db, tmp_path / "b.lmdb"])
    assert list(tk.load([db, tmp_path / "b.lmdb"], exclude="w")) == ["b", "c"]


def test_an_open_checkpoint_stands_in_for_a_path(db):
    with tk.open(db) as reader:
        assert_same(tk.load(reader), tk.load(db))


def test_names_are_chosen_stripped_and_overridden_on_saving(tmp_path):
    state, path = {"gpu_0/w": np.ones(1), "gpu_0/b": np.ones(1), "w": np.ones(1)}, tmp_path / "a.minidb"
    tk.save(path, state, strip_prefix="gpu_0/", include="gpu_0/*")
    assert keys(path) == ["w#%0", "b#%0"]
    tk.save(path, state, rename={"gpu_0/w": "p", "gpu_0/b": "q"})
    assert keys(path) == ["p#%0", "q#%0", "w#%0"]
    for collision in ({"strip_prefix": "gpu_0/"}, {"rename": {"gpu_0/b": "w"}}):
        with pytest.raises(tk.CheckpointError, match="both be named 'w'"):
            tk.save(path, state, **collision)


def test_exists_only_for_a_whole_database(db, tmp_path):
    assert tk.exists(db) and tk.exists(db, db_type="minidb")
    assert not tk.exists(tmp_path / "nothing.minidb")
    whole = db.read_bytes()
    for contents in (b"", b"junk" * 9, whole[:-1], whole + b"\1\0"):
        db.write_bytes(contents)
        assert not tk.exists(db)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_saves_every_few_steps_under_a_name_pattern_and_resumes(kind, tmp_path):
    def train(total):
        state = {"w": np.zeros(2, "float32"), "iteration": np.zeros(1, "int64")}
        with tk.Run(tmp_path, every=3, format="caffe2", name=f"c_%05d.{kind}", keep_last=3) as run:
            done = [(step, state["w"].__iadd__(1))[0] for step in run.steps(total, state)]
        return done, sorted(path.name for path in tmp_path.glob(f"*.{kind}"))

    assert train(7) == (list(range(7)), [f"c_0000{step}.{kind}" for step in (3, 6, 7)])
    assert train(9) == ([7, 8], [f"c_0000{step}.{kind}" for step in (6, 7, 9)])
    assert tk.load(tmp_path / f"c_00006.{kind}")["w"].tolist() == [6, 6]
    assert tk.load(f"{tmp_path}@latest")["w"].tolist() == [9, 9]


def test_a_run_takes_the_options_of_save(tmp_path):
    with tk.Run(tmp_path, format="caffe2", name="c%d", db_type="lmdb", bfloat16=True, strip_prefix="gpu_0/") as run:
        run.save(1, {"gpu_0/w": np.ones(3, "float32")})
    with tk.open(tmp_path / "c1", db_type="lmdb") as checkpoint:
        assert checkpoint["w"].stored_as == ("bfloat16", 6)


def test_saving_to_one_path_replaces_the_database(db):
    tk.save(db, {"v": np.ones(1)})
    assert keys(db) == ["v#%0"]


def test_a_run_continues_from_the_checkpoint_operators_files(tmp_path):
    folder = shutil.copytree(CASES / "minidb_checkpoint_op", tmp_path / "run")
    state = tk.load(folder / "checkpoint_00004.minidb")
    with tk.Run(folder, every=4, format="caffe2", name="checkpoint_%05d.minidb") as run:
        assert run.resume(state) == 12
    assert_same(by_name(state), by_name(tk.load(folder / "checkpoint_00012.minidb")))


def test_a_name_pattern_takes_long_steps_and_percent_signs(tmp_path):
    with tk.Run(tmp_path, format="caffe2", name="100%%_%ld.db") as run:
        run.save(2**32 + 5, {"w": np.ones(1)})
    assert keys(tmp_path / "100%_4294967301.db") == ["w#%0"]


def field(number, payload):
    size = bytes([len(payload)] if len(payload) < 128 else [len(payload) & 127 | 128, len(payload) >> 7])
    return bytes([number << 3 | 2]) + size + payload


def operator(kind, output, **arguments):
    listed = (field(5, field(1, name.encode()) + value) for name, value in arguments.items())
    return field(2, field(2, output) + field(4, kind) + b"".join(listed))


def test_a_net_gives_no_value_for_what_a_later_operator_computes():
    net = operator(b"ConstantFill", b"a") + operator(b"ConstantFill", b"b", value=b"\x18\x05")
    with pytest.warns(tk.CheckpointWarning, match="'a'"):
        got = tk.loads(net + operator(b"XavierFill", b"a"))
    assert_same(got, {"b": np.array(5)})


def test_a_small_net_cannot_ask_for_endless_memory():
    with pytest.raises(tk.CheckpointError, match="limit"):
        tk.loads(operator(b"ConstantFill", b"a", shape=b"\x30\xff\xff\xff\x7f" * 2))


@pytest.mark.parametrize("case", ["minidb_dtypes", "minidb_other_blobs", "minidb_bfloat16", "init_net_fill_ops"])
def test_damage_gives_a_checkpoint_error_or_values(case, tmp_path):
    path = tmp_path / json.loads((CASES / case / "expected.json").read_text())["open"]
    shutil.copy(CASES / case / path.name, path)
    refused = 0
    for _ in damage(tmp_path, random.Random(0), 150):
        try:
            with warnings.catch_warnings(action="ignore"):
                tk.load(path)
        except tk.CheckpointError:
            refused += 1
    assert refused > 25
