"""A small checkpoint of every format and layout, for what is asked of all of them. The real library writes it
where tensorkeep cannot."""

import argparse
import collections
import json
import shutil
import warnings
import zipfile

import numpy as np
from support import DATA

import tensorkeep as tk
from tensorkeep.formats.containers.protobuf import delimited, integer

FLAT = {"w": np.arange(12, dtype="float32").reshape(3, 4), "n": np.arange(-2, 3, dtype="int32")}
TEXT = FLAT | {"s": np.array([b"a", b"", b"bc"], object)}
TREE = {"model": TEXT, "tie": FLAT["w"], 3: (1.5, None, {2}, b"x", 1j), "order": collections.OrderedDict(a=[1, {}])}


def saved(name, state, **options):
    def write(folder):
        tk.save(folder / name, state, **options)
        return "." if "max_shard_size" in options else name

    return write


def copied(case, name=None):
    def write(folder):
        shutil.copytree(DATA / case, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("expected.json"))
        return name or json.loads((DATA / case / "expected.json").read_bytes())["open"]

    return write


def numpy_objects(folder):
    objects = np.array([{"a": FLAT["w"]}, "text"], object)
    np.savez_compressed(folder / "m.npz", objects=objects, fortran=FLAT["w"].T, records=np.zeros(2, "i2,>f4"))
    return "m.npz"


def by_torch(**options):
    def write(folder):
        import torch

        w = torch.from_numpy(FLAT["w"])
        views = {"w": w, "view": w.T[1:], "sparse": w.to_sparse(), "numpy": FLAT["n"]}
        state = views | {"module": torch.nn.Linear(2, 1), "args": argparse.Namespace(lr=0.1, sizes={1, 2})}
        torch.save(state, folder / "m.pt", **options)
        return "m.pt"

    return write


def torch_shards(folder):
    import torch

    for name, array in FLAT.items():
        torch.save({name: torch.from_numpy(array)}, folder / f"{name}.bin")
    index = {"metadata": {}, "weight_map": {name: f"{name}.bin" for name in FLAT}}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    return "pytorch_model.bin.index.json"


def by_dcp(folder):
    import torch
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings(action="ignore"):
        dcp.save({"model": {"w": torch.from_numpy(FLAT["w"])}, "groups": [{"lr": 0.1}]}, checkpoint_id=folder / "m")
    return "m"


def by_orbax(**options):
    def write(folder):
        import orbax.checkpoint as ocp

        ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(folder / "m", {"a": [FLAT], "step": 3, "t": "x"})
        return "m"

    return write


def by_flax(folder):
    from flax import serialization

    (folder / "m.msgpack").write_bytes(serialization.to_bytes({"a": FLAT, "b": [np.float32(1), 2j, "x", None]}))
    return "m.msgpack"


def by_gguf(folder):
    import gguf

    writer = gguf.GGUFWriter(folder / "m.gguf", "llama")
    writer.add_array("tokens", ["a", "bc"])
    writer.add_array("scores", [0.5, 1.5])
    writer.add_tensor("w", FLAT["w"])
    writer.add_tensor("q", np.ones((2, 34), "uint8"), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return "m.gguf"


def by_onnx(folder):
    import onnx
    from onnx import helper

    listed = [helper.make_tensor("n", onnx.TensorProto.INT64, [2], [-1, 2])]
    constant = helper.make_node("Constant", [], ["c"], value_floats=[1.0, 2.0])
    graph = helper.make_graph([constant], "g", [], [], [onnx.numpy_helper.from_array(FLAT["w"], "w"), *listed])
    onnx.save(helper.make_model(graph), folder / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    return "m.onnx"


def by_h5py(folder):
    import h5py

    with h5py.File(folder / "m.weights.h5", "w") as file:
        file.attrs["keras_version"] = "3.0.0"
        file["vars/0"] = FLAT["w"]
        file.create_dataset("vars/1", data=FLAT["n"], compression="gzip")
    return "m.weights.h5"


def keras_shards(folder):
    (folder / "m.weights.json").write_text(json.dumps({"weight_map": {"/vars": [by_h5py(folder)]}}))
    return "m.weights.json"


def keras_archive(folder):
    weights = folder / by_h5py(folder)
    with zipfile.ZipFile(folder / "m.keras", "w") as archive:
        archive.writestr("metadata.json", '{"keras_version": "3.0.0"}')
        archive.writestr("config.json", '{"class_name": "Sequential"}')
        archive.writestr("model.weights.h5", weights.read_bytes())
    weights.unlink()
    return "m.keras"


def graph_def(length, values, name=b"w"):
    """A GraphDef of one float32 constant, spelt out because importing TensorFlow takes longer than these tests."""
    tensor = integer(1, 1) + delimited(2, delimited(2, integer(1, length))) + delimited(5, np.float32(values).tobytes())
    value = delimited(1, b"value") + delimited(2, delimited(8, tensor))
    return delimited(1, delimited(1, name) + delimited(2, b"Const") + delimited(5, value))


def tf_graph(folder):
    (folder / "m.pb").write_bytes(graph_def(5, [1, 2]))
    return "m.pb"


#: Each writes into an empty folder and returns the name to open there. Names start with the format's.
SAMPLES = {
    "native": saved("m", TREE, metadata={"note": "é"}),
    "native compressed": saved("m", TREE, compress=True),
    "native run": copied("native-v1/run", "."),
    "safetensors": saved("m.safetensors", TREE),
    "safetensors shards": saved("model.safetensors", FLAT, max_shard_size=50),
    "numpy npy": saved("m.npy", {"m": FLAT["w"]}),
    "numpy npz": saved("m.npz", FLAT),
    "numpy objects": numpy_objects,
    "torch ours": saved("m.pt", {"model": FLAT, "step": 3}),
    "torch zip": by_torch(),
    "torch legacy": by_torch(_use_new_zipfile_serialization=False),
    "torch shards": torch_shards,
    "dcp": by_dcp,
    "orbax ocdbt": by_orbax(),
    "orbax zarr2": by_orbax(use_ocdbt=False),
    "orbax zarr3": by_orbax(use_ocdbt=False, use_zarr3=True),
    "flax": by_flax,
    "gguf": by_gguf,
    "onnx": by_onnx,
    "keras h5": by_h5py,
    "keras shards": keras_shards,
    "keras archive": keras_archive,
    "tf-v1": saved("m", TEXT, format="tf-v1"),
    "tf-v2": saved("m", TEXT, format="tf-v2"),
    "tf-graph": tf_graph,
    "fcp-v1": saved("m.fcp", TEXT),
    "tfjs": saved("model.json", TEXT),
    "tfjs quantized": copied("tfjs/quantized_uint8"),
    "tensorstream": copied("tensorstream/basic"),
    "caffe2 minidb": saved("m.minidb", TEXT, chunk_size=5),
    "caffe2 lmdb": saved("m.lmdb", TEXT),
    "caffe2 leveldb": saved("m.leveldb", TEXT),
    "caffe2 net": copied("caffe2/init_net_fill_ops"),
}
