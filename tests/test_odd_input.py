"""What holds for every format: odd paths and re-saved side files change nothing, and damage is reported."""

import codecs
import json
import random
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from samples import SAMPLES
from support import bits

import tensorkeep as tk
from tensorkeep.formats import BUILT_IN
from tensorkeep.stores import memory
from tensorkeep.stores.local import reader

ODD_NAMES = ["two words", "me@host", "@1 a", "100%", "%20%d", "[a-z]*", "{x}(y)#?", "é 模型 😀"]
WRITABLE = [format.name for format in BUILT_IN if hasattr(format.module, "write")]
# Every byte that these hold a value in is under a checksum.
CHECKED = ("native", "safetensors", "numpy npz", "torch ours", "tf-v1", "tf-v2", "keras archive", "caffe2 leveldb")
STYLES = {
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "crlf": lambda data: json.dumps(json.loads(data), indent=4).replace("\n", "\r\n").encode() + b"\r\n",
    "tabs": lambda data: b"\n" + json.dumps(json.loads(data), indent="\t", separators=(" ,", " : ")).encode(),
    "compact": lambda data: json.dumps(json.loads(data), separators=(",", ":"), ensure_ascii=False).encode() + b"\n",
}


def contents(path):
    with tk.open(path) as checkpoint:
        plain = {name: repr(value) for name, value in checkpoint.plain_values.items()}
        return plain | {name: bits(tensor.read()) for name, tensor in checkpoint.items()}


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def in_memory(files):
    folder = memory.scratch()
    for name, data in files.items():
        (folder / name).write(data)
    return folder


def is_json(data):
    try:
        return isinstance(json.loads(data), dict | list)
    except ValueError:
        return False


@pytest.fixture(scope="module", params=SAMPLES)
def sample(request, tmp_path_factory):
    """Its label, its folder, the name to open there and what that gives."""
    folder = tmp_path_factory.mktemp("sample")
    name = SAMPLES[request.param](folder)
    return request.param, folder, name, contents(folder / name)


def test_every_format_has_a_sample():
    assert {label.split()[0] for label in SAMPLES} == {format.name for format in BUILT_IN}


def test_a_folder_of_any_name_reads_the_same(sample, tmp_path):
    _, folder, name, expected = sample
    for odd in *ODD_NAMES, "me@best", "a@1":  # which, if they exist, name no step of a run
        assert contents(shutil.copytree(folder, tmp_path / odd) / name) == expected


@pytest.mark.parametrize("format", WRITABLE)
def test_a_checkpoint_of_any_name_is_saved_and_replaced(format, tmp_path):
    for number, odd in enumerate(ODD_NAMES):
        path = tmp_path / odd / odd
        for value in 0.5, number:
            tk.save(path, {"w": np.full(3, value, "float32")}, format=format)
        assert tk.load(path, dtypes="float32")["w"].tolist() == [number] * 3


def test_json_side_files_read_the_same_however_they_were_saved(sample):
    _, folder, name, expected = sample
    files = files_in(folder)
    for style, change in STYLES.items():
        changed = {file: change(data) for file, data in files.items() if is_json(data)}
        assert contents(in_memory(files | changed) / name) == expected, style


@pytest.mark.skipif(sys.platform != "linux", reason="it looks in /proc")
def test_reading_works_with_no_file_held_open_as_on_windows(sample, monkeypatch):
    _, folder, name, expected = sample
    monkeypatch.setattr(reader, "_MOST_HELD", 0)
    with tk.open(folder / name):
        assert not [link for link in Path("/proc/self/fd").iterdir() if link.resolve().is_relative_to(folder)]
    assert contents(folder / name) == expected


def test_any_cut_flip_or_lost_file_gives_a_checkpoint_error_or_values(sample):
    label, folder, name, expected = sample
    files, chance = files_in(folder), random.Random(0)
    for _ in range(100):
        file = chance.choice(sorted(file for file in files if files[file]))
        data, others = files[file], {other: files[other] for other in files if other != file}
        at = chance.randrange(len(data))
        flipped = data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]
        harm = chance.choices([{file: flipped}, {file: data[:at]}, {}], [14, 5, 1])[0]
        try:
            with warnings.catch_warnings(action="ignore", category=tk.CheckpointWarning):
                found = contents(in_memory(others | harm) / name)
        except tk.CheckpointError:
            continue
        if label.startswith(CHECKED) and label != "native run":  # which falls back to an earlier step
            assert found == expected, (file, at)
