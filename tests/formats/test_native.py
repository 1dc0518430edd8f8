"""The native format on disk."""

import collections
import datetime
import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from support import DATA, assert_same

import tensorkeep as tk
from tensorkeep.formats.native import manifest
from tensorkeep.stores import locate


def version_1_state():
    """What tests/data/native-v1 holds. Neither may ever change."""
    tied = np.arange(6, dtype="float32").reshape(2, 3)
    model = collections.OrderedDict(embed=tied, head=tied, scale=np.linspace(0, 1, 300).astype(ml_dtypes.bfloat16))
    arrays = [np.array(2 + 1j), np.array([b"\xff", "é"], object), np.zeros((0, 2), "int8"), np.array([1], ">u2")]
    plain = {0: (1, None), "big": 2**70, "nan": float("nan"), "day": datetime.date(2020, 1, 2), "tags": {"a"}}
    return {"model": model, "arrays": arrays, "plain": plain, "rate": 1e-7, "é": "模"}


@pytest.mark.parametrize("name", ["plain", "compressed", "single.safetensors", "run"])
def test_version_1_still_opens(name):
    assert_same(tk.load(DATA / "native-v1" / name), version_1_state())
    assert tk.verify(DATA / "native-v1" / name).complete


def test_a_version_1_run_still_resumes(tmp_path):
    shutil.copytree(DATA / "native-v1" / "run", tmp_path / "run")
    with tk.Run(tmp_path / "run") as run:
        assert run.resume(version_1_state()) == 5
        assert run.history()[0].metrics == {"loss": 0.5}


def test_a_manifest_that_an_editor_respaced_reads_the_same_but_an_edit_does_not(tmp_path):
    tk.save(tmp_path, version_1_state())
    head = tmp_path / "checkpoint.json"
    text = json.dumps(json.loads(head.read_bytes()), indent=2) + "\n"
    head.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_same(tk.load(tmp_path), version_1_state())
    head.write_text(text.replace("1e-07", "1e-06"))
    with pytest.raises(tk.DamagedCheckpointError, match="checksum"):
        tk.load(tmp_path)


def rewrite(folder, change):
    import msgspec

    found = msgspec.json.decode((folder / "checkpoint.json").read_bytes(), type=manifest.Manifest)
    change(found)
    (folder / "checkpoint.json").write_bytes(manifest.encode(found, folder))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "version", 2), "version 2.*Upgrade"),
        (lambda m: setattr(m.files[0], "name", "../secret"), "not a path within"),
        (lambda m: setattr(m.tensors[0], "shape", (1 << 40,)), "does not fit"),
        (lambda m: setattr(m.tensors[0], "pieces", []), "do not cover"),
        (lambda m: setattr(m.tensors[0], "dtype", "O"), "not a dtype"),
        (lambda m: setattr(m, "tree", {"$": "os.system", "value": "true"}), "malformed"),
    ],
)
def test_a_manifest_is_not_trusted_for_having_the_right_checksum(tmp_path, change, message):
    tk.save(tmp_path, {"w": np.ones(3)})
    rewrite(tmp_path, change)
    with pytest.raises(tk.CheckpointError, match=message):
        tk.load(tmp_path)


def test_many_data_files_need_few_descriptors(tmp_path, monkeypatch):
    import os

    monkeypatch.setattr("tensorkeep.formats.native.writer.FILE_SIZE", 1)
    tk.save(tmp_path, state := [np.full(2, n) for n in range(150)])
    before = len(os.listdir("/dev/fd"))
    with tk.open(tmp_path) as checkpoint:
        assert_same(tk.load(checkpoint), state)
        assert len(os.listdir("/dev/fd")) < before + 100


@pytest.mark.parametrize("compress", [False, True])
def test_a_store_that_is_not_asked_for_sizes_is_not_asked_for_vast_reads_either(compress):
    import msgspec

    tk.save(folder := locate(f"memory://vast-{compress}"), {"w": np.ones(3)}, compress=compress)
    found = msgspec.json.decode((folder / "checkpoint.json").read(), type=manifest.Manifest)
    found.files[0].size, found.files[0].start = 1 << 50, 1 << 45
    (folder / "checkpoint.json").write(manifest.encode(found, folder))
    with pytest.raises(tk.DamagedCheckpointError):
        tk.load(folder)


def test_a_save_within_a_save_to_the_same_path_is_refused_and_does_not_hang(tmp_path):
    with locate(tmp_path / "checkpoint.json").lock(), pytest.raises(tk.ConflictError):
        tk.save(tmp_path, 1)
