"""ONNX models, with the onnx package as the writer and the oracle."""

import random

import numpy as np
import onnx
import pytest
from formats.recorded import damage
from onnx import TensorProto, helper, numpy_helper
from support import assert_same, python, random_array

import tensorkeep as tk

NUMBERS = [code for code in TensorProto.DataType.values() if code not in (TensorProto.UNDEFINED, TensorProto.STRING)]


def graph(nodes=(), **arrays):
    tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    return helper.make_graph(nodes, "graph", [], [], tensors)


def constant(name, **value):
    return helper.make_node("Constant", [], [name], **value)


def loads(graph, **options):
    return tk.loads(helper.make_model(graph, **options).SerializeToString())


def values(shape, code, seed=0):
    dtype = helper.tensor_dtype_to_np_dtype(code)
    if dtype.kind == "b" or dtype.name.startswith(("int", "uint")):
        return random_array(shape, "int64", seed).clip(0 if dtype.kind == "b" else None).astype(dtype)
    return np.random.default_rng(seed).uniform(-4, 4, shape).astype(dtype)


@pytest.mark.parametrize("code", NUMBERS, ids=TensorProto.DataType.Name)
@pytest.mark.parametrize("storage", ["raw", "typed", "external"])
def test_every_dtype_reads_as_onnx_reads_it_whole_and_by_slices(code, storage, tmp_path):
    arrays = [values(shape, code, n) for n, shape in enumerate([(), (0, 2), (7,), (7,), (301, 111)])]
    if storage == "typed":
        tensors = [helper.make_tensor(f"t{n}", code, array.shape, array) for n, array in enumerate(arrays)]
    else:
        tensors = [numpy_helper.from_array(array, f"t{n}") for n, array in enumerate(arrays)]
    expected = {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}
    model = helper.make_model(helper.make_graph([], "graph", [], [], tensors))
    onnx.save(model, tmp_path / "model", save_as_external_data=storage == "external", size_threshold=0)
    assert_same(tk.load(tmp_path / "model"), expected)
    with tk.open(tmp_path / "model") as checkpoint:
        assert checkpoint.format == "onnx"
        for index in (np.s_[1], np.s_[299:, 5:], np.s_[3:6, 2:9]):
            assert_same(checkpoint["t4"][index], expected["t4"][index])


@pytest.mark.parametrize("code", [TensorProto.INT64, TensorProto.INT16, TensorProto.FLOAT16])
def test_a_long_list_of_varints_is_entered_anywhere(code):
    array = values((600, 500), code)
    data = helper.make_model(helper.make_graph([], "g", [], [], [helper.make_tensor("w", code, array.shape, array)]))
    tk.stores.locate(path := f"memory://onnx-{code}/model.onnx").write(data.SerializeToString())
    with tk.open(path) as checkpoint:
        for index in (np.s_[599], np.s_[200:400], np.s_[0], np.s_[:]):
            assert_same(checkpoint["w"][index], array[index])


def test_strings_read_as_bytes():
    words = np.array([f"é{n}" for n in range(5000)], object)
    got = loads(graph(one=words[:1], many=words.reshape(50, 100)))
    assert got["one"].tolist() == ["é0".encode()]
    assert got["many"].shape == (50, 100) and [word.decode() for word in got["many"].flat] == words.tolist()


def test_constants_of_every_kind_are_named_by_their_outputs():
    nodes = [
        constant("a", value=numpy_helper.from_array(np.arange(3), "ignored")),
        constant("b", value_float=0.5),
        constant("c", value_ints=[-1, 2]),
        constant("d", value_strings=["x"]),
        constant("e", value_int=0),
        helper.make_node("ConstantOfShape", ["c"], ["f"], value=numpy_helper.from_array(np.ones(1))),
        helper.make_node("Transpose", ["a"], ["g"], perm=[0]),
    ]
    expected = [np.arange(3), np.array(0.5, "float32"), np.array([-1, 2]), np.array([b"x"], object), np.array(0)]
    assert_same(loads(graph(nodes)), dict(zip("abcde", expected)))


def test_subgraphs_functions_and_other_operators_give_their_tensors_distinct_names():
    a, b, c, d, e = (random_array(5000, seed=seed) for seed in range(5))
    loop = helper.make_node("Loop", [], ["z"], body=graph([constant("k", value=numpy_helper.from_array(c))]))
    branch = helper.make_node("If", ["x"], ["y"], then_branch=graph(w=a), else_branch=graph([loop], w=b))
    custom = helper.make_node("Lookup", [], ["u"], domain="custom", tables=[numpy_helper.from_array(d)])
    function = helper.make_function("custom", "F", [], ["k"], [constant("k", value=numpy_helper.from_array(e))], [])
    got = loads(graph([branch, custom], w=a), functions=[function])
    expected = {"w": a, "y/else_branch/w": b, "y/else_branch/z/body/k": c, "y/then_branch/w": a, "u/tables/0": d}
    assert_same(got, {**expected, "F/k": e})


def test_a_sparse_initializer_reads_as_it_is_stored():
    parts = numpy_helper.from_array(np.ones(2), "s"), numpy_helper.from_array(np.array([1, 5]))
    got = loads(helper.make_graph([], "g", [], [], sparse_initializer=[helper.make_sparse_tensor(*parts, [10**9, 3])]))
    assert_same(got, {"s/values": np.ones(2), "s/indices": np.array([1, 5]), "s/dims": np.array([10**9, 3])})


def test_metadata_is_kept_and_a_long_description_does_not_hide_the_format(tmp_path):
    model = helper.make_model(graph(w=np.ones(1)), producer_name="me", doc_string="x" * 10_000)
    helper.set_model_props(model, {"labels": "cat,dog"})
    onnx.save(model, tmp_path / "model.pb")
    with tk.open(tmp_path / "model.pb") as checkpoint:
        assert (checkpoint.metadata["producer_name"], checkpoint.metadata["labels"]) == ("me", "cat,dog")
        assert checkpoint.metadata["opset_import"] == {"ai.onnx": model.opset_import[0].version}


def test_external_data_may_be_all_zeros(tmp_path):
    onnx.save(helper.make_model(graph(w=np.zeros(5000))), tmp_path / "model.onnx", save_as_external_data=True)
    assert_same(tk.load(tmp_path / "model.onnx"), {"w": np.zeros(5000)})


def test_external_data_must_be_there_whole_and_within_the_folder(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(helper.make_model(graph(w=np.ones(500))), path, save_as_external_data=True, location="data")
    assert list(tk.load(tmp_path)) == ["w"]
    (tmp_path / "inner").mkdir()
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../data"
    (tmp_path / "inner" / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(tk.CheckpointError, match="not a path within its folder"):
        tk.open(tmp_path / "inner" / "model.onnx")
    (tmp_path / "data").write_bytes(np.ones(499).tobytes())
    with pytest.raises(tk.DamagedCheckpointError, match="'w'.*truncated"):
        tk.open(path)
    (tmp_path / "data").unlink()
    with pytest.raises(tk.DamagedCheckpointError, match="'data' is missing"):
        tk.open(path)


@pytest.mark.parametrize("code", [TensorProto.FLOAT, TensorProto.INT64, TensorProto.STRING])
@pytest.mark.parametrize("length", [0, 2, 4, 1 << 40])
def test_a_shape_that_does_not_match_the_values_is_an_error(code, length):
    tensor = helper.make_tensor("w", code, [3], [b"a"] * 3 if code == TensorProto.STRING else [300] * 3)
    tensor.dims[0] = length
    with pytest.raises(tk.DamagedCheckpointError, match="'w'"):
        loads(helper.make_graph([], "g", [], [], [tensor]))


def test_endless_nesting_is_refused():
    def field(tag, payload):
        return bytes([tag, len(payload) & 127 | 128, len(payload) >> 7]) + payload

    inner = b""
    for _ in range(1000):
        inner = field(0x0A, field(0x2A, field(0x32, inner)))  # a node, its attribute, and that one's graph
    with pytest.raises(tk.UnsupportedError, match="deep"):
        tk.loads(b"\x08\x08" + field(0x3A, inner))


def test_reading_needs_no_onnx(tmp_path):
    onnx.save(helper.make_model(graph(w=np.ones(2))), tmp_path / "model.onnx")
    program = "import sys; sys.modules['onnx'] = None; import tensorkeep as tk; print(tk.load(sys.argv[1])['w'])"
    assert python(program, tmp_path).stdout == "[1. 1.]\n"


def test_damage_gives_a_checkpoint_error_or_values(tmp_path):
    nodes = [helper.make_node("If", [], ["y"], then_branch=graph([constant("k", value_ints=[1])], w=np.ones(1)))]
    main = graph(nodes, a=np.ones(2), b=np.ones(2), s=np.array(["x"], object))
    main.initializer.extend(helper.make_tensor(f"t{code}", code, [3], values(3, code)) for code in NUMBERS)
    onnx.save(helper.make_model(main), tmp_path / "model.onnx")
    refused = 0
    for _ in damage(tmp_path, random.Random(0), 600):
        try:
            tk.load(tmp_path / "model.onnx")
        except tk.CheckpointError:
            refused += 1
    assert refused > 200
