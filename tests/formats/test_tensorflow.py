"""TensorFlow reads what we write, and we read what it writes."""

import io
import os
import shutil

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, bits, python, random_array

import tensorkeep as tk
from tensorkeep.formats.containers import protobuf, table
from tensorkeep.formats.tensorflow.protos import PROTOS
from tensorkeep.formats.tensorflow.v1 import writer as v1_writer
from tensorkeep.stores import locate

tf = pytest.importorskip("tensorflow")

V1_DTYPES = ["float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "bool"]
V1_DTYPES += ["complex64", "complex128"]
V2_DTYPES = [*V1_DTYPES, "uint32", "uint64", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
both = pytest.mark.parametrize("format", ["tf-v1", "tf-v2"])


def varied(format):
    """Every dtype at the sizes that are read in different ways, with names that need escapes."""
    state = {"größe \0/x": np.array([[b"", b"\0\xff"], [b"long" * 99, b"z\0"]], object), "none": np.empty(0, object)}
    state["words"] = np.array([b"%d" % index for index in range(90_000)], object)
    for dtype in map(np.dtype, V1_DTYPES if format == "tf-v1" else V2_DTYPES):
        for shape in [(), (0, 3), (2, 3), (5_000,), (70, 2_000 // dtype.itemsize), (3, 400_000 // dtype.itemsize)]:
            state[f"{dtype}/{shape}"] = random_array(shape, dtype)
    return dict(sorted(state.items()))


def tf_save(path, format, names, arrays, slices=None):
    arguments = {"tensor_names": names}
    slices, tensors = slices or [""] * len(names), [tf.convert_to_tensor(array) for array in arrays]
    if format == "tf-v1":
        tf.raw_ops.SaveSlices(filename=str(path), shapes_and_slices=slices, data=tensors, **arguments)
    else:
        tf.raw_ops.SaveV2(prefix=str(path), shape_and_slices=slices, tensors=tensors, **arguments)


def tf_load(path, like):
    kinds = [tf.as_dtype(array.dtype) for array in like.values()]
    found = tf.raw_ops.RestoreV2(
        prefix=str(path), tensor_names=[*like], shape_and_slices=[""] * len(like), dtypes=kinds
    )
    return {name: np.asarray(tensor.numpy(), like[name].dtype) for name, tensor in zip(like, found)}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def rewrite_table(path, change=lambda key, value: value, **options):
    with locate(path).open() as file:
        items = list(table.Table(file).items())
    out = io.BytesIO()
    writer = table.TableWriter(out.write, **options)
    for key, value in items:
        writer.add(key, change(key, value))
    writer.finish()
    path.write_bytes(out.getvalue())


@both
def test_every_dtype_is_written_and_read_as_tensorflow_does(tmp_path, format):
    state, ours, theirs = varied(format), tmp_path / "ours", tmp_path / "theirs"
    theirs.mkdir()
    tf_save(theirs / "model.ckpt", format, list(state), state.values())
    tk.save(ours / "model.ckpt", state, format=format)
    assert contents(ours) == contents(theirs)
    assert_same(tf_load(ours / "model.ckpt", state), state)
    assert_same(tk.load(theirs / "model.ckpt"), state)
    report = tk.verify(theirs / "model.ckpt")
    assert report.complete and report.format == format
    with tk.open(theirs / "model.ckpt") as checkpoint:
        for name, array in state.items():
            if array.ndim == 2 and array.size:
                assert bits(checkpoint[name][1:, 1:-1]) == bits(array[1:, 1:-1])
        tk.save(tmp_path / "copy" / "model.ckpt", checkpoint, format=format)
    assert contents(tmp_path / "copy") == contents(theirs)


@both
def test_many_small_tensors_are_written_as_tensorflow_does(tmp_path, format):
    state = {f"layer_{index:05d}/{'kernel' * 12}": random_array((index % 90,), seed=index) for index in range(3_000)}
    (tmp_path / "theirs").mkdir()
    tf_save(tmp_path / "theirs" / "m", format, list(state), state.values())
    tk.save(tmp_path / "ours" / "m", state, format=format)
    assert contents(tmp_path / "ours") == contents(tmp_path / "theirs")
    assert_same(tk.load(tmp_path / "theirs" / "m"), state)


@both
def test_quantized_types_read_as_integers_and_are_written_back(tmp_path, format):
    values = tf.bitcast(np.array([-128, 5], np.int8), tf.qint8)
    tf_save(tmp_path / "q", format, ["q"], [values])
    with tk.open(tmp_path / "q") as checkpoint:
        assert_same(checkpoint["q"].read(), np.array([-128, 5], np.int8))
        tk.save(tmp_path / "again", checkpoint, format=format)
    assert tf.train.load_checkpoint(str(tmp_path / "again")).get_variable_to_dtype_map() == {"q": tf.qint8}


@both
def test_slices_are_put_together_and_a_gap_is_damage(tmp_path, format):
    full = random_array((9_000, 20))
    specs = ["9000 20 0,70:-", "9000 20 70,8930:0,3", "9000 20 70,8930:3,17"]
    parts = [full[:70], full[70:, :3], full[70:, 3:]]
    tf_save(tmp_path / "whole", format, ["w"] * 3, parts, specs)
    assert_same(tk.load(tmp_path / "whole"), {"w": full})
    with tk.open(tmp_path / "whole") as checkpoint:
        assert_same(checkpoint["w"][60:80, 2:5], full[60:80, 2:5])
    tf_save(tmp_path / "gap", format, ["w"] * 2, parts[:2], specs[:2])
    with pytest.raises(tk.DamagedCheckpointError, match="'w'.*do not cover"):
        tk.load(tmp_path / "gap")


def test_a_tensor_past_the_limit_of_v1_is_written_in_slices(tmp_path, monkeypatch):
    monkeypatch.setattr(v1_writer, "MAX_LIST", 1000)
    state = {"rows": random_array((70, 9)), "wide": random_array((2, 3, 250), "int8")}
    tk.save(tmp_path / "m.ckp", state)
    with pytest.raises(tf.errors.UnimplementedError, match="Sliced"):
        tf.train.load_checkpoint(str(tmp_path / "m.ckp")).get_tensor("rows")
    assert_same(tf_load(tmp_path / "m.ckp", state), state)
    assert_same(tk.load(tmp_path / "m.ckp"), state)


@both
@pytest.mark.parametrize("options", [{"snappy": True}, {"block_size": 64}, {"block_size": 1 << 24}])
def test_snappy_and_other_block_sizes_are_read(tmp_path, format, options):
    state = {"a": np.arange(9), "b": np.ones(300_000, np.float32), "c": np.ones(300_000, np.int32), "d": np.ones(9**5)}
    tf_save(tmp_path / "m", format, list(state), state.values())
    rewrite_table(tmp_path / ("m" if format == "tf-v1" else "m.index"), **options)
    assert_same(tf_load(tmp_path / "m", state), state)
    assert_same(tk.load(tmp_path / "m"), state)


def test_a_big_endian_bundle_is_read(tmp_path):
    state = {"small": random_array((3,), "complex64"), "large": random_array((50_000,), "int32")}
    tk.save(tmp_path / "m.index", {name: array.byteswap() for name, array in state.items()})
    rewrite_table(tmp_path / "m.index", lambda key, value: value if key else value + protobuf.integer(2, 1))
    assert_same(tk.load(tmp_path / "m"), dict(sorted(state.items())))


def test_tensorflow_reads_our_shards_and_plain_values(tmp_path):
    arrays = {name: random_array((100,), seed=ord(name)) for name in "abc"}
    info = tk.save(tmp_path / "m", {**arrays, "at": {"step": 7, "note": "é"}}, format="tf-v2", max_shard_size=450)
    assert sorted(map(os.path.basename, info.files)) == sorted(os.listdir(tmp_path)) and len(info.files) == 4
    assert_same(tf_load(tmp_path / "m", arrays), arrays)
    reader = tf.train.load_checkpoint(str(tmp_path / "m"))
    assert (reader.get_tensor("at/step"), reader.get_tensor("at/note")) == (7, "é".encode())


def test_an_object_checkpoint_can_be_edited_and_restored_by_tensorflow(tmp_path):
    variable = tf.Variable([1.0, 2.0])
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=variable), str(tmp_path), max_to_keep=2)
    for _ in range(3):
        variable.assign_add([1, 1])
        manager.save()
    state = tk.load(tmp_path)
    assert state["w/.ATTRIBUTES/VARIABLE_VALUE"].tolist() == [4, 5]
    state["w/.ATTRIBUTES/VARIABLE_VALUE"] *= 2
    tk.save(manager.latest_checkpoint, state, format="tf-v2")
    manager.checkpoint.restore(manager.latest_checkpoint).assert_consumed()
    assert variable.numpy().tolist() == [8, 10]


def test_a_saved_model_opens_by_its_folder(tmp_path):
    module = tf.Module()
    module.w = tf.Variable([1.0, 2.0])
    tf.saved_model.save(module, str(tmp_path))
    for path in (tmp_path, tmp_path / "saved_model.pb", tmp_path / "variables"):
        assert tk.load(path)["w/.ATTRIBUTES/VARIABLE_VALUE"].tolist() == [1, 2]


def test_a_variant_is_left_out_with_a_warning(tmp_path):
    tf.train.Checkpoint(data=iter(tf.data.Dataset.range(3)), w=tf.Variable(1)).write(str(tmp_path / "m"))
    with pytest.warns(tk.CheckpointWarning, match="ITERATOR"), tk.open(tmp_path / "m") as checkpoint:
        assert checkpoint.metadata["tensorflow.opaque"] == ["data/.ATTRIBUTES/ITERATOR_STATE"]
        assert checkpoint["w/.ATTRIBUTES/VARIABLE_VALUE"].read() == 1


@pytest.mark.parametrize("version", [1, 2])
def test_a_sharded_saver_is_read_after_its_folder_has_moved(tmp_path, version):
    v1, full = tf.compat.v1, np.arange(12, dtype=np.float32).reshape(6, 2)
    (tmp_path / "old").mkdir()
    with tf.Graph().as_default():
        devices = iter(["/cpu:0", "/cpu:1"] * 99)
        with v1.device(lambda op: next(devices) if op.type == "VarHandleOp" else op.device):
            v1.get_variable("w", full.shape, initializer=tf.constant(full), partitioner=v1.fixed_size_partitioner(3))
        saver = v1.train.Saver(write_version=version, sharded=True)
        with v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(v1.global_variables_initializer())
            saver.save(session, str(tmp_path / "old" / "modèle"), 7, write_meta_graph=False)
    new = shutil.move(tmp_path / "old", tmp_path / "new [1] @%")
    shards = sorted(new.glob("*-of-*"))
    pattern = shards[0].name.replace("00000", "?????", 1)
    assert len(shards) > 1 and str(tmp_path / "old") in (new / "checkpoint").read_text()
    others = ["modèle-7.index", shards[1].name] if version == 2 else []
    for name in ["", "checkpoint", "modèle-7", pattern, *others]:
        assert_same(tk.load(new / name), {"w": full})
    shards[1].unlink()
    with pytest.raises(tk.DamagedCheckpointError, match="00001-of.*missing"):
        tk.load(new)


def test_the_constants_of_a_graph_are_read_in_every_encoding(tmp_path):
    graph = tf.compat.v1.GraphDef()
    graph.node.add(name="input", op="Placeholder").attr["dtype"].type = 1

    def constant(name, proto):
        node = graph.node.add(name=name, op="Const")
        node.attr["dtype"].type = proto.dtype
        node.attr["value"].tensor.CopyFrom(proto)
        return node.attr["value"].tensor

    for name, array in varied("tf-v2").items():
        if array.nbytes < 1 << 20:
            constant(f"t{len(graph.node)}", tf.make_tensor_proto(array))
        if name.endswith("()") and array.itemsize > 1:
            constant(f"fill{len(graph.node)}", tf.make_tensor_proto(array)).tensor_shape.dim.add(size=5)
    for count in (0, 3, 6_000, 7_000):
        for dtype, field in [(tf.float32, "float_val"), (tf.int8, "int_val"), (tf.float16, "half_val")]:
            proto = constant(f"{field}{count}", tf.make_tensor_proto(np.zeros(0, dtype.as_numpy_dtype)))
            proto.tensor_shape.dim[0].size = 7_000
            getattr(proto, field).extend((np.arange(count) % 100 - 50 * (field != "half_val")).tolist())
    (tmp_path / "frozen.pb").write_bytes(graph.SerializeToString())
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(graph, name="")
        expected = session.run({node.name: f"{node.name}:0" for node in graph.node[1:]})
    with tk.open(tmp_path / "frozen.pb") as checkpoint:
        assert checkpoint.format == "tf-graph" and list(checkpoint) == list(expected)
        for name, value in expected.items():
            assert bits(checkpoint[name].read()) == bits(value), name


def test_the_builder_writes_the_bytes_of_tensorflow(tmp_path):
    state = {"a": np.array(["x", "y"]), "b": np.arange(-3, 3), "c": np.float32(2)}
    tf_save(tmp_path / "m", "tf-v1", list(state), state.values())
    builder = tk.Builder("tf-v1")
    for name, array in state.items():
        builder.add(name, array)
    assert builder.build() == (tmp_path / "m").read_bytes()


def test_our_schemas_need_no_tensorflow_and_do_not_clash_with_it(tmp_path):
    assert PROTOS.Tensor.DESCRIPTOR.file.pool is not tf.compat.v1.GraphDef.DESCRIPTOR.file.pool
    tf_save(tmp_path / "m", "tf-v2", ["w"], [np.arange(3)])
    code = "import sys, tensorkeep as tk; print(tk.load(sys.argv[1])['w'], 'tensorflow' in sys.modules)"
    assert python(code, tmp_path / "m").stdout == "[0 1 2] False\n"


def test_int4_is_written_as_tensorflow_does(tmp_path):
    state = {"w": np.array([-8, -1, 7], ml_dtypes.int4)}
    tf_save(tmp_path / "theirs", "tf-v2", ["w"], [state["w"]])
    tk.save(tmp_path / "ours.index", state)
    assert (tmp_path / "ours.index").read_bytes() == (tmp_path / "theirs.index").read_bytes()
    assert tk.load(tmp_path / "theirs")["w"].tolist() == [-8, -1, 7]


def test_tensorflow_can_read_the_prefix_at_every_step_of_an_overwrite(tmp_path, monkeypatch):
    old, new = {"w": np.zeros(3)}, {"w": np.ones(5)}
    tk.save(tmp_path / "m.index", old)
    seen = []

    def looking(function):
        def call(*arguments, **options):
            function(*arguments, **options)
            seen.append(tf_load(tmp_path / "m", old)["w"].tolist())

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "link", "unlink"):
            patch.setattr(os, name, looking(getattr(os, name)))
        tk.save(tmp_path / "m.index", new)
    assert seen == sorted(seen) and {tuple(each) for each in seen} == {(0,) * 3, (1,) * 5}
    assert sorted(os.listdir(tmp_path)) == ["m.data-00000-of-00001", "m.index"]
