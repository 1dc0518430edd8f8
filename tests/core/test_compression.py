"""compress=True."""

import ml_dtypes
import numpy as np
import pytest
import safetensors
from support import assert_same, data_files, flip, random_array

import tensorkeep as tk


def weights(dtype, count=1_300_000):
    return np.random.default_rng(0).normal(0, 0.02, count).astype(dtype)


def test_every_kind_of_data_comes_back_whole_and_in_slices(tmp_path):
    kinds = ["float16", ml_dtypes.bfloat16, "float32", "float64", "complex64", "int32", "S3"]
    state = [random_array((size,), kind) for kind in kinds for size in (0, 1, 33, 400_001)]
    state += [weights(kind) for kind in kinds[:5]] + [np.zeros(1 << 20), np.array(["a", "bc"], object)]
    tk.save(tmp_path, state, compress=True)
    assert_same(tk.load(tmp_path), state)
    assert tk.verify(tmp_path).complete
    with tk.open(tmp_path) as checkpoint:
        assert_same(checkpoint["30"][262_000:900_000], state[30][262_000:900_000])


@pytest.mark.parametrize(
    ("array", "most"),
    [(weights(ml_dtypes.bfloat16), 0.67), (weights("float32"), 0.84), (random_array((1 << 20,)), 1.001)],
    ids=["bfloat16", "float32", "noise"],
)
def test_weights_shrink_and_noise_does_not_grow(tmp_path, array, most):
    assert tk.save(tmp_path, array, compress=True).stored_bytes <= most * array.nbytes
    (file,) = data_files(tmp_path)
    assert file.suffix != ".safetensors"
    with pytest.raises(safetensors.SafetensorError):
        safetensors.safe_open(file, "numpy")


def test_a_slice_reads_only_its_own_frames(tmp_path):
    tk.save(tmp_path, {"w": (array := weights("float32"))}, compress=True)
    flip(data_files(tmp_path)[0], 100)
    with tk.open(tmp_path) as checkpoint:
        assert_same(checkpoint["w"][-10:], array[-10:])
        with pytest.raises(tk.DamagedCheckpointError, match="tensor 'w'"):
            checkpoint["w"][:10]
