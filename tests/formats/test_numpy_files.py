import io

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, random_array

import tensorkeep as tk

ARRAYS = {
    **{code: random_array((3, 4), code) for code in ("?", "i1", "u8", "f2", "c16", ">f4", ">c8", "M8[ns]", "S3", "V3")},
    "text": np.array(["a", "bcé"]),
    "record": np.ones(3, [("é→", "i2"), ("b", ">f4", (2,))]),
    "nested/scalar": np.array(1.5),
    "empty": np.empty((0, 3)),
    "fortran": np.asfortranarray(random_array((5, 6, 7), ">i2")),
    "large": np.asfortranarray(np.arange(1200 * 1100, dtype="i4").reshape(1200, 1100) % 7),
}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_reads_what_numpy_saved(tmp_path, save):
    save(tmp_path / "a.npz", **ARRAYS)
    assert_same(tk.load(tmp_path / "a.npz"), ARRAYS)
    assert tk.verify(tmp_path / "a.npz").complete
    with tk.open(tmp_path / "a.npz") as checkpoint:
        assert np.array_equal(checkpoint["large"][7:900:3, 1000:], ARRAYS["large"][7:900:3, 1000:])


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_one_array_is_named_by_its_file(tmp_path):
    for array in ARRAYS.values():
        np.save(tmp_path / "my.array.npy", array)
        assert_same(tk.load(tmp_path / "my.array.npy"), {"my.array": array})


def test_object_arrays_are_read_as_data(tmp_path):
    words, config = np.array([["a"], ["b"]], object), {"lr": 0.1, "w": np.ones(2)}
    np.savez(tmp_path / "a.npz", words=words, config=config, mixed=np.array([[1, None], ["a", 2.0]], object))
    assert_same(tk.load(tmp_path / "a.npz"), {"words": words, "config": config, "mixed": [[1, None], ["a", 2.0]]})


def test_bare_bytes_take_the_dtype_that_is_given(tmp_path):
    array = np.arange(3).astype(ml_dtypes.bfloat16)
    np.savez(tmp_path / "a.npz", w=array)
    assert_same(tk.load(tmp_path / "a.npz", dtypes="bfloat16"), {"w": array})


@pytest.mark.parametrize("compress", [False, True])
def test_numpy_reads_what_is_written(tmp_path, compress):
    plain = {"step": 7, "lr": 0.1, "name": "é", "betas": (0.9, 0.99), "best": np.float32(2)}
    tk.save(tmp_path / "a.npz", {**ARRAYS, "more": plain, "words": np.array(["a"], object)}, compress=compress)
    expected = {
        name: a.astype(a.dtype.newbyteorder("=")) if a.dtype.byteorder == ">" else a for name, a in ARRAYS.items()
    }
    expected |= {f"more/{name}": np.array(value) for name, value in plain.items()} | {"words": np.array(["a"])}
    with np.load(tmp_path / "a.npz") as got:
        assert_same(dict(got), expected)
    tk.save(tmp_path / "b.npy", ARRAYS["large"])
    assert np.array_equal(np.load(tmp_path / "b.npy", mmap_mode="r"), ARRAYS["large"])


@pytest.mark.parametrize("value", [None, 2**70, [1, 2.5], "a\0", {1}, np.ones(1, ml_dtypes.bfloat16)])
def test_what_would_change_is_refused(tmp_path, value):
    with pytest.raises(tk.CheckpointError, match="'bad'.*exclude="):
        tk.save(tmp_path / "a.npz", {"good": np.ones(1), "bad": value})
    assert not list(tmp_path.iterdir())


def test_a_npy_file_takes_one_array_and_metadata_is_not_lost_silently(tmp_path):
    with pytest.raises(tk.CheckpointError, match="select="):
        tk.save(tmp_path / "a.npy", {"a": np.ones(1), "b": np.ones(1)})
    with pytest.warns(tk.CheckpointWarning, match="'note'"):
        tk.save(tmp_path / "a.npz", {"a": np.ones(1)}, metadata={"note": 1})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, np.save])
def test_any_cut_or_flipped_byte_is_an_error_or_harmless(save):
    arrays, buffer = [np.arange(6.0).reshape(2, 3).T, np.empty(0)], io.BytesIO()
    save(buffer, *arrays[: 1 if save is np.save else 2])
    good = buffer.getvalue()
    for at in range(len(good)):
        for bad in good[:at], good[:at] + bytes([good[at] ^ 1 << at % 7]) + good[at + 1 :]:
            try:
                got = tk.loads(bad, format="numpy")
            except tk.CheckpointError:
                continue
            assert len(bad) == len(good)
            if save is not np.save:
                assert_same(got, {"arr_0": arrays[0], "arr_1": arrays[1]})
