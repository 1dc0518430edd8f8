"""Published models go through every format that can hold them and come back bit for bit.

One small model is tried by default, and all five with ALL_MODELS=1.
"""

import hashlib
import json
import os
import shutil
import struct

import pytest

import tensorkeep as tk

TARGETS = {
    "native": {},
    "compressed": {"compress": True},
    "model.safetensors": {},
    "shards": {"to": "safetensors", "max_shard_size": "20MB"},
    "model.pt": {},
    "model.npz": {},
    "model.ckp": {},
    "bundle": {"to": "tf-v2", "max_shard_size": "20MB"},
    "model.fcp": {},
    "web": {"to": "tfjs", "max_shard_size": "4MiB"},
    "model.minidb": {},
    "model.lmdb": {},
    "model.leveldb": {},
    "ruby": {"to": "tensorstream"},
}
# For each dtype that some formats lack: those formats, and a dtype of theirs that holds the models' values exactly.
LACKING = {
    "int64": ({"web"}, "int32"),
    "bfloat16": (
        set(TARGETS) - {"native", "compressed", "model.safetensors", "shards", "model.pt", "bundle"},
        "float32",
    ),
}
MODELS = [
    "timm/resnet18.a1_in1k",
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilgpt2",
    "openai/whisper-tiny",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]


def contents(path):
    """Each tensor's dtype, shape and hash, read without tensorkeep."""
    found = {}
    with open(path, "rb") as file:
        [length] = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, stop = entry["data_offsets"]
            file.seek(8 + length + start)
            found[name] = entry["dtype"], entry["shape"], hashlib.sha256(file.read(stop - start)).digest()
    return found


@pytest.fixture(scope="module", params=MODELS if os.environ.get("ALL_MODELS") == "1" else MODELS[:1])
def model(request):
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(request.param, "model.safetensors")
    except OSError:
        pytest.skip("huggingface.co cannot be reached")
    return path, contents(path)


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # pytest would keep gigabytes


@pytest.mark.parametrize("name", TARGETS)
def test_a_real_model_comes_back_bit_for_bit(model, folder, name):
    source, expected = model
    with tk.open(source) as checkpoint:
        own = {key: tensor.dtype.name for key, tensor in checkpoint.items()}
    stand_ins = {dtype: other for dtype, (targets, other) in LACKING.items() if name in targets}
    there = {key: stand_ins[dtype] for key, dtype in own.items() if dtype in stand_ins}
    if there:
        with pytest.raises(tk.UnsupportedError, match="--dtype"):
            tk.convert(source, folder / name, **TARGETS[name])
        assert not list(folder.iterdir())

    tk.convert(source, folder / name, dtype=there or None, **TARGETS[name])
    tk.convert(folder / name, folder / "back.safetensors", dtype={key: own[key] for key in there} or None)

    assert len(expected) > 50 and contents(folder / "back.safetensors") == expected
