import json
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest
from support import assert_same, bits, flip, python, random_array

import tensorkeep as tk


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder of one model in each of Keras's layouts, with its weights in expected.npz."""
    folder = tmp_path_factory.mktemp("keras")
    code = """
        import os
        os.environ["KERAS_BACKEND"] = "jax"
        import keras, numpy as np
        layers = [keras.Input((20,)), keras.layers.Dense(30), keras.layers.BatchNormalization(), keras.layers.Dense(20)]
        model = keras.Sequential(layers)
        model.set_weights([np.random.default_rng(at).random(w.shape) for at, w in enumerate(model.weights)])
        np.savez("expected.npz", *model.get_weights())
        model.save("m.keras")
        model.save("unzipped", zipped=False)
        model.save("m.h5")
        model.save_weights("m.weights.h5")
        model.save_weights("sharded.weights.h5", max_shard_size=2450 / 2**30)
        half = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, dtype="bfloat16", bias_initializer="ones")])
        half.save("half.keras")
    """
    python(code, cwd=folder)
    return folder


def rezip(source, target, compression):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", compression) as new:
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))
    return target


def contents(path):
    with tk.open(path) as checkpoint:
        assert checkpoint.format == "keras"
        return {name: bits(tensor.read()) for name, tensor in checkpoint.items()}


@pytest.mark.parametrize(
    "name", ["m.keras", "unzipped", "m.h5", "m.weights.h5", "sharded.weights.json", "sharded.weights.h5"]
)
def test_every_layout_gives_the_weights_of_the_model(saved, name):
    with np.load(saved / "expected.npz") as expected:
        assert sorted(contents(saved / name).values()) == sorted(map(bits, expected.values()))


def test_shards_and_archives_keep_the_names_of_the_single_file(saved, tmp_path):
    assert len(list(saved.glob("sharded_*"))) > 2
    deflated = rezip(saved / "m.keras", tmp_path / "no extension", zipfile.ZIP_DEFLATED)
    for path in (saved / "sharded.weights.json", saved / "m.keras", deflated):
        assert contents(path) == contents(saved / "m.weights.h5")


def test_bfloat16_keeps_its_type(saved):
    assert contents(saved / "half.keras")["layers/dense/vars/1"] == bits(np.ones(2, ml_dtypes.bfloat16))


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_the_configuration_is_metadata(saved, name):
    with tk.open(saved / name) as checkpoint:
        assert checkpoint.metadata["model_config"]["class_name"] == "Sequential"
        assert checkpoint.metadata["keras_version"].startswith("3.")


def test_a_changed_weight_in_an_archive_fails_its_checksum(saved, tmp_path):
    path = rezip(saved / "m.keras", tmp_path / "m.keras", zipfile.ZIP_STORED)
    assert tk.verify(path).complete
    flip(path, path.read_bytes().index(contents(path)["layers/dense/vars/0"][2]))
    with pytest.raises(tk.DamagedCheckpointError, match="checksum"):
        tk.load(path)


def test_a_shard_that_is_missing_or_wrong_is_named(saved, tmp_path):
    for file in saved.glob("sharded*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    index = tmp_path / "sharded.weights.json"
    index.write_text(json.dumps(json.loads(index.read_text())), "utf-8-sig")
    assert contents(tmp_path) == contents(saved / "m.weights.h5")
    (tmp_path / "sharded_00000.weights.h5").write_bytes((tmp_path / "sharded_00001.weights.h5").read_bytes())
    with pytest.raises(tk.DamagedCheckpointError, match="in two of its shards"):
        tk.open(index)


@pytest.mark.parametrize("options", [{}, {"libver": "latest", "userblock_size": 512}])
def test_any_hdf5_dataset_reads_as_h5py_reads_it(tmp_path, options):
    array = random_array((30, 20))
    with h5py.File(tmp_path / "m.h5", "w", **options) as file:
        file["plain"], file["big"], file["bool"] = array, np.arange(5, dtype=">i4"), np.array([True, False])
        file["complex"], file["scalar"], file["empty"] = np.array([1j], "complex64"), 3.5, np.zeros((0, 2))
        file["fixed"], file["strings"] = np.array([b"ab", b"c"]), ["é", ""]
        file["tied"] = file["plain"]
        file.create_dataset("gzip", data=array, chunks=(7, 7), compression="gzip", shuffle=True, fletcher32=True)
        file.create_dataset("lzf", data=array, compression="lzf")
        file.create_dataset("unwritten", (3,), "int16", fillvalue=7)
        file.create_group("nothing")
        expected = {name: np.asarray(file[name][()]) for name in file if name != "nothing"}
    expected["big"] = expected["big"].astype("int32")
    with tk.open(tmp_path / "m.h5") as checkpoint:
        assert {n: bits(t.read()) for n, t in checkpoint.items()} == {n: bits(a) for n, a in expected.items()}
        assert bits(checkpoint["gzip"][5:20, 3]) == bits(array[5:20, 3])
        assert checkpoint["tied"] is checkpoint["plain"] and checkpoint["gzip"].checked


def test_a_checkpoint_that_is_left_open_does_not_crash_the_exit(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.create_dataset("w", data=np.ones(3), compression="gzip")
    code = "import sys, tensorkeep as tk; kept = tk.open(sys.argv[1]); print(kept['w'].read())"
    assert python(code, tmp_path / "m.h5").stdout == "[1. 1. 1.]\n"


@pytest.mark.parametrize("way", ["link", "soft link", "storage", "virtual", "cycle"])
def test_nothing_in_a_file_leads_to_another(tmp_path, way):
    other = str(tmp_path / "other.h5")
    with h5py.File(other, "w") as file:
        file["secret"] = np.ones(4, "uint8")
    with h5py.File(tmp_path / "m.h5", "w") as file:
        if way == "storage":
            file.create_dataset("w", (4,), "uint8", external=[(other, 0, 4)])
        elif way == "virtual":
            layout = h5py.VirtualLayout((4,), "uint8")
            layout[:] = h5py.VirtualSource(other, "secret", (4,))
            file.create_virtual_dataset("w", layout)
        elif way == "cycle":
            group = file.create_group("g")
            group["w"] = group
        else:
            file["x"] = h5py.ExternalLink(other, "/")
            file["w"] = h5py.SoftLink("/x/secret") if way == "soft link" else h5py.ExternalLink(other, "/secret")
    with pytest.raises(tk.UnsupportedError, match="w' .* does not follow"):
        tk.load(tmp_path / "m.h5")


def test_a_dataset_far_larger_than_its_file_is_refused(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.create_dataset("w", (1 << 40,), "float32", chunks=(1024,))
    with pytest.raises(tk.DamagedCheckpointError, match="more than the file can hold"):
        tk.open(tmp_path / "m.h5")


def test_groups_load_as_dicts(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["a/b/c"] = np.ones(2)
    assert_same(tk.loads((tmp_path / "m.h5").read_bytes()), {"a": {"b": {"c": np.ones(2)}}})


@pytest.mark.parametrize("name", ["m.h5", "half.keras"])
def test_any_cut_or_flip_gives_values_or_a_checkpoint_error(saved, name):
    # In a process of its own, because the fault to be found is a crash or a hang within HDF5.
    code = """
        import random, sys, tensorkeep as tk
        data, generator, refused = open(sys.argv[1], "rb").read(), random.Random(0), 0
        # Strings' attributes and their heap are where HDF5 trusts the file.
        risky = [data.find(mark) + at for mark in (b"backend\\0", b"GCOL") if mark in data for at in range(72)]
        for at in risky + generator.sample([at for at, byte in enumerate(data) if byte], 60):
            for changed in data[:at], data[:at] + bytes([data[at] ^ 255]) + data[at + 1 :]:
                try:
                    tk.loads(changed, format="keras")
                except tk.CheckpointError:
                    refused += 1
        print(refused)
    """
    assert int(python(code, saved / name).stdout) > 100
