"""Records that are taken for the like of an earlier one must read as if each had been parsed."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from support import assert_same

import tensorkeep as tk
from tensorkeep.formats.containers.lookalikes import Lookalikes
from tensorkeep.formats.containers.protobuf import delimited, integer
from tensorkeep.formats.tensorflow.protos import BY_NAME, encode_shape


def onnx(state):
    tensors = [numpy_helper.from_array(array, name) for name, array in state.items()]
    return helper.make_model(helper.make_graph([], "g", [], [], tensors)).SerializeToString()


def graph(state):
    def node(name, array):
        type = BY_NAME[array.dtype.name].id
        tensor = integer(1, type) + delimited(2, encode_shape(array.shape)) + delimited(4, array.tobytes())
        attrs = [(b"value", delimited(8, tensor)), (b"dtype", integer(6, type))]
        listed = b"".join(delimited(5, delimited(1, key) + delimited(2, value)) for key, value in attrs)
        return delimited(1, delimited(1, name.encode()) + delimited(2, b"Const") + listed)

    return b"".join(node(*item) for item in state.items())


WRITERS = {
    "onnx": onnx,
    "tf-graph": graph,
    "caffe2": lambda state: tk.dumps(state, "caffe2"),
    "fcp-v1": lambda state: tk.dumps(state, "fcp-v1"),
}


@pytest.mark.parametrize("format", WRITERS)
def test_records_of_one_size_keep_their_own_shapes_dtypes_and_names(format):
    rng = np.random.default_rng(0)
    kinds = [(shape, dtype) for shape in [(6,), (7,), (2, 3), (3, 2), (66,), (1, 1, 4), ()] for dtype in ("f4", "f8")]
    state = {}
    for n in range(3000):
        shape, dtype = kinds[rng.integers(len(kinds))]
        state[f"{n}" + "é" * (n % 70)] = np.array(rng.random(shape), dtype)
    assert_same(tk.loads(WRITERS[format](state), format=format), state)


@pytest.mark.parametrize("format", ["onnx", "tf-graph", "caffe2"])
def test_values_may_equal_the_bytes_around_them(format):
    state = {f"x{n}": np.array([n % 256], "u1") for n in range(1, 600)}
    assert_same(tk.loads(WRITERS[format](state), format=format), state)


@pytest.mark.parametrize("format", WRITERS)
def test_damage_has_the_effect_that_it_has_on_parsing(format, monkeypatch):
    def outcome(data):
        try:
            arrays = {name: np.asarray(value) for name, value in tk.loads(data, format=format).items()}
        except tk.CheckpointError as error:
            return type(error)
        return {
            name: (a.dtype, a.shape, a.tolist() if a.dtype.hasobject else a.tobytes()) for name, a in arrays.items()
        }

    data = WRITERS[format]({f"w{n}": np.array([[n + 0.1, 0.7]], "f4") for n in range(3)})
    flips = [(at, bit) for at in range(len(data)) for bit in (1, 8, 128)]
    changed = [data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :] for at, bit in flips]
    outcomes = list(map(outcome, changed))
    monkeypatch.setattr(Lookalikes, "find", lambda *_: None)
    assert outcomes == list(map(outcome, changed))


def test_large_caffe2_chunks_of_one_size_keep_their_own_places_shapes_and_dtypes():
    rng = np.random.default_rng(0)
    kinds = [((30_000,), "f4"), ((3, 10_000), "f4"), ((10_000, 3), "f4"), ((15_000,), "f8"), ((60_000,), "f2")]
    names = [f"{n}" + "é" * (n % 3) for n in range(90)] + list("\x01\x08\x10\x1a:TZ")
    state = {name: rng.random(shape).astype(dtype) for name in names for shape, dtype in [kinds[rng.integers(5)]]}
    for chunk_size in (0, 10_000):
        assert_same(tk.loads(tk.dumps(state, "caffe2", chunk_size=chunk_size)), state)


def test_caffe2_values_may_equal_the_last_byte_of_their_length():
    for size in range(16_300, 16_390):
        state = {"a": np.full(size, 127, "u1"), "b": np.resize(np.arange(128, dtype="u1")[::-1], size)[::-1].copy()}
        assert_same(tk.loads(tk.dumps(state, "caffe2")), state)
