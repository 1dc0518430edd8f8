import json
import random
import zipfile

import gguf
import h5py
import numpy as np
import pytest
import safetensors.numpy
import torch
from support import python

import tensorkeep as tk
from tensorkeep.formats import BUILT_IN

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"ab" * 32 + b"\nsize 440473133\n"
PAGE = b'\xef\xbb\xbf\r\n<!DOCTYPE html>\n<html lang="en"><head><title>404</title></head>' + b" " * 9000
FAILURES = {
    "Git LFS pointer.*git lfs pull": POINTER,
    "an HTML page": PAGE,
    "server's error message": b'<?xml version="1.0" encoding="UTF-8"?>\n<Error><Code>AccessDenied</Code></Error>',
    "error message, saved": b"Entry not found",
    "is empty": b"",
    "nothing but zeros": bytes(10_000),
}
EXTENSIONS = sorted({extension for format in BUILT_IN for extension in format.extensions} | {"", ".weights"})
WEIGHTS = {"a": np.arange(300, dtype="float32"), "b": np.ones(200, "float32")}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """The bytes of a file from each library, by its format and usual extension."""
    folder = tmp_path_factory.mktemp("samples")
    safetensors.numpy.save_file(WEIGHTS, folder / "safetensors.safetensors")
    torch.save({name: torch.from_numpy(array) for name, array in WEIGHTS.items()}, folder / "torch.pt")
    np.savez(folder / "numpy.npz", **WEIGHTS)
    with h5py.File(folder / "keras.h5", "w") as file:
        file.update(WEIGHTS)
    writer = gguf.GGUFWriter(folder / "gguf.gguf", "llama")
    for name, array in WEIGHTS.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return {(file.stem, file.suffix): file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def model(tmp_path):
    """A folder as transformers' Trainer leaves it."""
    weight_map = {name: f"model-0000{at + 1}-of-00002.safetensors" for at, name in enumerate(WEIGHTS)}
    for name, shard in weight_map.items():
        safetensors.numpy.save_file({name: WEIGHTS[name]}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    for name in ("config.json", "tokenizer.json", "trainer_state.json", "README.md", ".gitattributes", "merges.txt"):
        (tmp_path / name).write_text('{"model_type": "llama"}')
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02")
    for name in ("training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth"):
        torch.save({"lr": 0.1}, tmp_path / name)
    return tmp_path


def remove_weights(model):
    for file in model.glob("model*"):
        file.unlink()


@pytest.mark.parametrize("message", FAILURES)
def test_a_failed_download_is_called_that_whatever_its_extension(tmp_path, message):
    for extension in EXTENSIONS:
        (path := tmp_path / f"x{extension}").write_bytes(FAILURES[message])
        with pytest.raises(tk.DamagedCheckpointError, match=message):
            tk.open(path)
        assert not tk.exists(path)
        path.unlink()


@pytest.mark.parametrize("message", FAILURES)
def test_a_failed_download_is_called_that_as_a_shard_or_a_folders_only_weights(model, message):
    (model / "model-00002-of-00002.safetensors").write_bytes(FAILURES[message])
    with pytest.raises(tk.DamagedCheckpointError, match=f"00002-of-00002.safetensors .*{message}"):
        tk.open(model)
    remove_weights(model)
    (model / "pytorch_model.bin").write_bytes(FAILURES[message])
    for format in (None, "torch"):
        with pytest.raises(tk.DamagedCheckpointError, match=f"pytorch_model.bin .*{message}"):
            tk.open(model, format=format)


@pytest.mark.parametrize("ending", [".incomplete", ".part", ".crdownload"])
def test_a_download_under_way_is_refused_even_at_its_full_size(model, ending):
    shard = model / "model-00002-of-00002.safetensors"
    partial = shard.rename(f"{shard}{ending}")
    for path in (partial, shard, model):
        with pytest.raises(tk.CheckpointError, match="unfinished download"):
            tk.open(path)
    (model / "model.safetensors.index.json").unlink()
    with pytest.raises(tk.CheckpointError, match="unfinished download"):
        tk.open(model)


def test_a_file_that_aria2_is_still_filling_is_refused(model):
    (model / "model-00001-of-00002.safetensors.aria2").touch()
    with pytest.raises(tk.DamagedCheckpointError, match="unfinished download"):
        tk.open(model)


def test_content_decides_whatever_the_extension(tmp_path, samples):
    for (format, _), data in samples.items():
        for extension in [extension for extension in EXTENSIONS if not extension.endswith((".json", ".distcp"))]:
            (path := tmp_path / f"x{extension}").write_bytes(data)
            with tk.open(path) as checkpoint:
                assert (checkpoint.format, sorted(checkpoint)) == (format, ["a", "b"]), path
            path.unlink()


def test_a_cut_file_of_a_known_format_is_damaged_and_not_unknown(tmp_path, samples):
    for (_, extension), data in samples.items():
        for name in ("x", "x.ckpt", "x.bin", f"x{extension}"):
            for length in (20, 100, len(data) // 2, len(data) - 40):
                (tmp_path / name).write_bytes(data[:length])
                with pytest.raises(tk.DamagedCheckpointError, match="truncated"):
                    tk.open(tmp_path / name)


def test_a_file_whose_end_never_arrived_says_that_it_ends_in_zeros(tmp_path, samples):
    data = samples["torch", ".pt"]
    (tmp_path / "m.pt").write_bytes(data[:1000].ljust(len(data), b"\0"))
    with pytest.raises(tk.DamagedCheckpointError, match="ends in zeros"):
        tk.open(tmp_path / "m.pt")


def test_other_files_are_unknown(tmp_path):
    with zipfile.ZipFile(tmp_path / "photos", "w") as archive:
        archive.writestr("cat.jpg", "meow")
    (tmp_path / "notes").write_text("Some notes.\n")
    (tmp_path / "config.json").write_text('{"hidden_size": 8}')
    (tmp_path / "noise").write_bytes(random.Random(0).randbytes(5000))
    for path in tmp_path.iterdir():
        with pytest.raises(tk.UnknownFormatError, match="not a checkpoint in any known format"):
            tk.open(path)
    with pytest.raises(tk.NotFoundError, match="holds no checkpoint"):
        tk.open(tmp_path)


def test_a_format_that_the_content_contradicts_is_named_beside_the_right_one(model, samples):
    (model / "x").write_bytes(samples["gguf", ".gguf"])
    for wanted in [format.name for format in BUILT_IN if format.name != "gguf"]:
        with pytest.raises(tk.UnknownFormatError, match=f"in the gguf format, not {wanted}"):
            tk.open(model / "x", format=wanted)
    with pytest.raises(tk.UnknownFormatError, match="in the safetensors format, not keras"):
        tk.open(model, format="keras")


def test_a_model_folder_opens_by_its_name(model, samples):
    assert list(tk.load(model)) == ["a", "b"]
    (model / "tf_model.h5").write_bytes(POINTER)  # the same weights for another framework, not pulled
    assert list(tk.load(model)) == ["a", "b"]
    remove_weights(model)
    (model / "tf_model.h5").unlink()
    (model / "weights").write_bytes(samples["gguf", ".gguf"])
    assert list(tk.load(model)) == ["a", "b"]


def test_a_trainers_extras_or_a_lone_shard_are_not_taken_for_the_model(model):
    (model / "model.safetensors.index.json").unlink()
    (model / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(tk.NotFoundError, match="shards .* but not their index"):
        tk.open(model)
    remove_weights(model)
    with pytest.raises(tk.NotFoundError, match="holds no checkpoint"):
        tk.open(model)


def test_a_folder_with_several_checkpoints_lists_them(model, samples):
    (model / "pytorch_model.bin").write_bytes(samples["torch", ".pt"])
    with pytest.raises(
        tk.UnknownFormatError, match="several.*: 'model.safetensors.index.json', 'pytorch_model.bin'\\."
    ):
        tk.open(model)
    with tk.open(model, format="torch") as checkpoint:
        assert checkpoint.format == "torch"
    (model / "pytorch_model.bin").unlink()
    (model / "best.pt").write_bytes(POINTER)
    with pytest.raises(tk.UnknownFormatError, match="several.*'best.pt'"):
        tk.open(model)


def test_a_folder_of_folders_lists_those_with_checkpoints(tmp_path):
    for name in ("unet", "vae"):
        tk.save(tmp_path / name / "diffusion_pytorch_model.safetensors", WEIGHTS)
    (tmp_path / "tokenizer").mkdir()
    with pytest.raises(tk.NotFoundError, match="folders in it do: 'unet', 'vae'\\."):
        tk.open(tmp_path)


def test_recognition_imports_no_optional_library(model):
    code = """
        import sys, tensorkeep as tk
        before = set(sys.modules)
        tk.open(sys.argv[1])
        assert not {"tensorkeep.formats.gguf", "importlib.metadata"} & (sys.modules.keys() - before)
        open(sys.argv[1] + "/junk", "wb").write(b"junk" * 99)
        assert not tk.exists(sys.argv[1] + "/junk")
        print({"h5py", "tensorstore", "gguf", "torch", "google.protobuf", "lmdb", "yaml", "onnx"} & set(sys.modules))
    """
    assert python(code, model).stdout == "set()\n"
