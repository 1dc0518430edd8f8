"""Any NumPy array comes back bit for bit, whole or in slices."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import assert_same, data_files, random_array

import tensorkeep as tk
from tensorkeep import dtypes, lazy, tensor

EXTENDED = [kind for kind in vars(ml_dtypes).values() if isinstance(kind, type) and issubclass(kind, np.generic)]
DTYPES = [*"?bBhHiIlLefdFD", "M8[ns]", "m8[D]", "S3", "V5", ">f4", ">i2", [("a", "<i2"), ("b", ">f8", (2,))], *EXTENDED]


def test_every_dtype(path):
    state = [random_array((3, 5), dtype) for dtype in DTYPES]
    state += [np.array(["ab", "é"]), np.array([b"\0", "text", b""], object), np.array([["a"], ["模"]], "T")]
    tk.save(path, state)
    assert_same(tk.load(path), state)


def test_every_layout(path):
    big = random_array((1500, 1100))
    state = [big, big.T, big[::-2, 5::3], np.broadcast_to(big[0], (4, 1100)), big.view(">f4"), np.array(2.5)]
    state += [np.empty((0, 3)), np.empty((2, 0), object), np.array("a", object), np.full(300_001, "abcde")[::-1]]
    tk.save(path, state)
    assert_same(tk.load(path), state)


def test_restore_fills_strided_arrays_in_place(path):
    values = random_array((1500, 1100), "int32")
    tk.save(path, values)
    for target in (np.zeros((1100, 1500), "int32").T, np.zeros((1500, 2200), ">i8")[:, ::2], np.zeros_like(values)):
        tk.restore(path, target)
        assert np.array_equal(target, values)


@pytest.mark.filterwarnings("error")
def test_restore_replaces_arrays_that_cannot_be_written(path):
    row, column = np.broadcast_arrays(np.zeros(3), np.zeros((1, 1)))
    state = {"row": row, "column": column, "fixed": np.frombuffer(bytes(24)).reshape(1, 3)}
    tk.save(path, state)
    tk.save(path, saved := {name: np.arange(3.0)[None] + len(name) for name in state})
    tk.restore(path, state)
    assert_same(state, saved)


def test_masked_arrays_keep_their_mask(path):
    tk.save(path, np.ma.array([1, 2, 3], mask=[0, 1, 0]))
    assert tk.load(path).tolist() == [1, None, 3]


def test_a_view_costs_its_own_size_and_a_tie_is_stored_once(tmp_path):
    big = np.zeros(1 << 20)
    tk.save(tmp_path / "c", {"a": (view := big[:10_000]), "b": view, "c": big[:10_000]})
    assert sum(file.stat().st_size for file in data_files(tmp_path / "c")) < 81_000
    loaded = tk.load(tmp_path / "c")
    assert loaded["a"] is loaded["b"] is loaded["c"]


def test_loaded_arrays_are_writable_and_independent(path):
    tk.save(path, {"w": np.zeros(1 << 18)})
    first = tk.load(path)["w"]
    first += 1
    assert not tk.load(path)["w"].any()
    tk.save(path, {"w": np.full(1 << 18, 5.0)})
    assert (first == 1).all()


@given(st.data())
def test_slices_match_numpy(monkeypatch, data):
    monkeypatch.setattr(tensor, "CHUNK", data.draw(st.sampled_from([2, 14, 1000])))
    shape = data.draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
    index = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    array = random_array(shape, "int16")
    with tk.open(tk.stores.memory.scratch(tk.dumps({"a": array}))) as checkpoint:
        assert np.array_equal(checkpoint["a"][index], array[index])


def test_slices_across_blocks(path):
    array = random_array((3000, 1001), "int16")
    tk.save(path, {"a": array})
    with tk.open(path) as checkpoint:
        stored = checkpoint["a"]
        assert (stored.dtype, stored.shape, stored.nbytes) == (array.dtype, array.shape, array.nbytes)
        for index in (np.s_[500:2500], np.s_[523], np.s_[:, 7], np.s_[::-700, 3:9], np.s_[[1, 5]]):
            assert np.array_equal(stored[index], array[index])
        with pytest.raises(IndexError):
            stored[3000]


@pytest.mark.parametrize(
    ("blocks", "whole"),
    [
        ([((0, 0), (1, 4)), ((1, 0), (3, 1)), ((1, 1), (3, 3))], True),
        ([((0, 0), (2, 4)), ((1, 0), (2, 4))], False),
        ([((0, 0), (2, 4)), ((3, 0), (2, 4))], False),
        ([((0, 0), (2, 4))], False),
    ],
)
def test_pieces_must_cover_a_tensor_exactly(blocks, whole):
    assert lazy.tiles((4, 4), blocks) is whole


@pytest.mark.parametrize(
    ("source", "target", "lossless"),
    [
        ("bfloat16", "float32", True),
        ("float8_e4m3fn", "bfloat16", True),
        ("int32", "float64", True),
        ("uint8", "int16", True),
        ("float32", "complex64", True),
        ("bfloat16", "float16", False),
        ("float16", "bfloat16", False),
        ("int64", "float64", False),
        ("int32", "float32", False),
        ("int8", "uint8", False),
        ("float32", "int64", False),
        ("int8", "<U9", False),
    ],
)
def test_which_casts_lose_nothing(source, target, lossless):
    assert dtypes.is_lossless(dtypes.parse(source), dtypes.parse(target)) is lossless


def test_no_call_keeps_arrays_alive(path):
    gc.disable()
    try:
        state = {"w": np.ones(3), "n": [1]}
        tk.save(path, state)
        tk.restore(path, state)
        arrays = [weakref.ref(each["w"]) for each in (state, tk.load(path), tk.load(path, like=state))]
        del state
        assert all(array() is None for array in arrays)
    finally:
        gc.enable()


@pytest.mark.parametrize("format", ["native", "safetensors", "tf-v2", "tfjs"])
def test_many_small_arrays_among_large_ones_load_as_their_own(tmp_path, format):
    sizes = [0, 1, 7, 300, 16_383, 16_384, 200_000]
    state = {f"w{n:03}": np.arange(n, n + sizes[n % 7], dtype="f4") for n in range(210)}
    for part in (state, {name: array for name, array in state.items() if 0 < array.size < 16_384}):
        tk.save(tmp_path / "c", part, format=format)
        loaded = tk.load(tmp_path / "c")
        assert_same(loaded, part)
        for array in loaded.values():
            array += 1
        assert all(
            np.array_equal(loaded[name], array + 1) and loaded[name].flags.aligned for name, array in part.items()
        )
