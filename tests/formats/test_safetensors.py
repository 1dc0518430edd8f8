"""safetensors, against the real library."""

import json
import struct

import numpy as np
import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file
from support import assert_same, bits, data_files, flip

import tensorkeep as tk

DTYPES = [
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64,
    torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.float8_e4m3fn,
    torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2,
]  # fmt: skip


def tensors():
    state = {str(dtype): torch.randint(0, 2, (3, 8), dtype=torch.uint8).view(dtype) for dtype in DTYPES}
    return state | {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3)}


def contents(state):
    return {name: bits(tensor) for name, tensor in state.items()}


def test_the_real_library_reads_our_files_with_every_name(tmp_path):
    state = tensors()
    state["tied"] = state["scalar"]
    tk.save(tmp_path / "a.safetensors", state, metadata={"note": "é", "step": 3})
    assert contents(load_file(tmp_path / "a.safetensors")) == contents(state)
    with safetensors.safe_open(tmp_path / "a.safetensors", "pt") as file:
        assert file.metadata().items() >= {"note": "é", "format": "pt"}.items()


def test_the_real_library_reads_native_data_files(tmp_path):
    tk.save(tmp_path, {"model": (state := tensors())})
    assert contents(load_file(*data_files(tmp_path))) == contents({f"model/{k}": v for k, v in state.items()})


def test_an_ordinary_file_loads_and_verify_says_what_it_could_not_check(tmp_path):
    save_file(state := tensors(), tmp_path / "weights.dat", {"format": "pt"})
    assert contents(tk.load(tmp_path / "weights.dat")) == contents(state)
    report = tk.verify(tmp_path / "weights.dat")
    assert (report.checked_bytes, report.complete) == (0, False) and "no checksums" in str(report)


def test_a_file_of_ours_that_the_library_rewrote_is_an_ordinary_file(tmp_path):
    path = tmp_path / "a.safetensors"
    tk.save(path, {"nested": {"w": torch.ones(2)}})
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file({"nested/w": torch.zeros(3)}, path, metadata)
    assert_same(tk.load(path), {"nested/w": torch.zeros(3)})


def test_shards_replace_a_single_file_and_each_other(tmp_path):
    path = tmp_path / "model.safetensors"
    for version, size in enumerate([None, "1kB", 2000, 1000, None]):
        state = {"layers": [torch.full((200,), version + 0.0) for _ in range(4)], "step": version}
        tk.save(path, state, max_shard_size=size)
        assert_same(tk.load(tmp_path), state)
        assert_same(tk.load(path), state)
        assert len(list(tmp_path.iterdir())) == {None: 1, 2000: 3}.get(size, 5)


def test_damage_in_a_shard_or_a_stale_shard_is_noticed(tmp_path):
    for folder, value in (("a", 1), ("b", 2)):
        tk.save(tmp_path / folder / "m.safetensors", [np.full(9, value), np.full(9, value)], max_shard_size=80)
    shard = "m-00002-of-00002.safetensors"
    (tmp_path / "a" / shard).write_bytes((tmp_path / "b" / shard).read_bytes())
    with pytest.raises(tk.DamagedCheckpointError, match="different saves"):
        tk.load(tmp_path / "a")
    flip(tmp_path / "b" / shard, -1)
    with pytest.raises(tk.DamagedCheckpointError, match=f"{shard}: tensor '1'"):
        tk.load(tmp_path / "b")


def test_a_runs_best_step_goes_to_from_pretrained_and_back(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_head=2, n_embd=16, vocab_size=50)
    best, worse, blank = (GPT2LMHeadModel(config) for _ in range(3))
    with tk.Run(tmp_path / "run", keep_best=("loss", "min")) as run:
        run.save(1, {"model": best}, {"loss": 1})
        run.save(2, {"model": worse}, {"loss": 2})
    tk.convert(tmp_path / "run@best", tmp_path / "out" / "model.safetensors", select="model", max_shard_size="10kB")
    config.save_pretrained(tmp_path / "out")
    exported = GPT2LMHeadModel.from_pretrained(tmp_path / "out")
    exported.save_pretrained(tmp_path / "theirs", max_shard_size="10kB")
    tk.restore(tmp_path / "theirs", blank)
    assert contents(exported.state_dict()) == contents(blank.state_dict()) == contents(best.state_dict())


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [1 << 40], "data_offsets": [0, 4 << 40]},
        {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [-1, -1], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [1] * 100, "data_offsets": [0, 4]},
        {"dtype": "F33", "shape": [1], "data_offsets": [0, 4]},
        {"dtype": "U8", "shape": [2], "data_offsets": [2, 4]},
        [],
    ],
    ids=str,
)
def test_an_impossible_header_is_refused(entry):
    header = json.dumps({"w": entry}).encode()
    with pytest.raises(tk.CheckpointError):
        tk.loads(struct.pack("<Q", len(header)) + header + bytes(4))
