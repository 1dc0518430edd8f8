import argparse
import collections
import datetime
import io
import json
import pickle
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same, bits, flip, python, random_array
from torch import nn
from torch.utils.serialization import config

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore")
both_generations = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
NEW_DTYPES = [torch.uint16, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2, torch.complex32]
OLD_DTYPES = [torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.uint8, torch.complex128]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.head = nn.Linear(4, 4, bias=False)
        self.head.weight = self.body[0].weight
        self.offset = torch.ones(4)

    def forward(self, x):
        return self.head(self.body(x)) + self.offset


class Subclass(torch.Tensor):
    pass


def random_tensor(dtype):
    return torch.from_numpy(random_array((3, 32), "uint8")).view(dtype)


def training(steps):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
    for _ in range(steps):
        model(torch.randn(3, 4)).square().sum().backward()
        optimizer.step()
        scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def state_dicts(state):
    return {name: part.state_dict() for name, part in state.items()}


def rezip(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(next(iter(members)).partition("/")[0] + "/", b"")
        for name, data in members.items():
            archive.writestr(name, change(name.partition("/")[2], data))


@both_generations
@pytest.mark.parametrize("protocol", [2, 5])
def test_reads_what_torch_saved(tmp_path, zipped, protocol):
    base = torch.randn(6, 5, 4)
    state = {
        "dtypes": [random_tensor(dtype) for dtype in OLD_DTYPES + NEW_DTYPES * zipped],
        "views": [base, base[2], base[:, 1:3, ::2], base.permute(2, 0, 1), base[0, 0].expand(3, 4), base[1, 2, 3]],
        "odd": [
            torch.empty(0, 3),
            base[6:],
            torch.randn(3, dtype=torch.cfloat).conj(),
            base.reshape(-1).unfold(0, 5, 2),
        ],
        "parameter": nn.Parameter(torch.ones(2), requires_grad=False),
        "values": [torch.float16, torch.device("cuda:1"), torch.Size([2, 3]), {1: None, (2, "a"): b"\xff"}],
        "numpy": [np.arange(6.0).reshape(2, 3).T, np.float32(3), argparse.Namespace(out=Path("a/b"))],
    }
    torch.save(state, tmp_path / "f", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_same(tk.load(tmp_path / "f"), state)
    assert tk.verify(tmp_path / "f").checked_bytes > 0 or not zipped


@both_generations
def test_ties_gradients_and_versions_survive(tmp_path, zipped):
    state = {"model": Net().state_dict(), "leaf": torch.ones(2, requires_grad=True)}
    torch.save(state, tmp_path / "f.pt", _use_new_zipfile_serialization=zipped)
    got = tk.load(tmp_path / "f.pt")
    assert got["model"]["head.weight"] is got["model"]["body.0.weight"]
    assert got["model"]._metadata == state["model"]._metadata
    assert got["leaf"].requires_grad


def test_large_views_stream_and_slice(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorkeep.formats.containers.strided._BAND", 3 << 20)
    base = torch.randn(1500, 1700)
    state = {"t": base.T, "columns": base[:, 5:900], "rows": base[700:]}
    torch.save(state, tmp_path / "f.pt")
    tk.save(tmp_path / "native", tk.open(tmp_path / "f.pt"))
    assert_same(tk.load(tmp_path / "native"), state)
    with tk.open(tmp_path / "f.pt") as checkpoint:
        for name, tensor in state.items():
            assert np.array_equal(checkpoint[name][3:700:7, 11:], tensor[3:700:7, 11:])


def composites():
    dense = torch.randn(4, 6).relu()
    return [
        dense.to_sparse(),
        nn.Parameter(dense.to_sparse()),
        dense.to_sparse_csr(),
        dense.to_sparse_bsc(2),
        torch.quantize_per_tensor(dense, 0.1, 3, torch.quint8),
        torch.quantize_per_channel(dense, torch.rand(4).double() + 0.1, torch.arange(4), 0, torch.qint8),
    ]


@pytest.mark.parametrize(
    ("save", "load"), [(lambda path, state: torch.save(state, path), tk.load), (tk.save, torch.load)]
)
def test_sparse_and_quantized_tensors_pass_both_ways(tmp_path, save, load):
    state = composites()
    save(tmp_path / "f.pt", state)
    for got, expected in zip(load(tmp_path / "f.pt"), state, strict=True):
        assert (type(got), got.layout, got.dtype) == (type(expected), expected.layout, expected.dtype)
        dense = torch.dequantize if expected.is_quantized else torch.Tensor.to_dense
        assert torch.equal(dense(got), dense(expected))


def test_subclasses_storages_and_meta_tensors(tmp_path):
    values = torch.arange(3.0)
    state = [values.as_subclass(Subclass), values.storage(), torch.empty(2, device="meta")]
    torch.save(state, tmp_path / "f.pt")
    assert_same(tk.load(tmp_path / "f.pt"), [values, values, {"dtype": torch.float32, "shape": (2,)}])


@both_generations
def test_a_whole_module_with_cycles_reads_as_its_state_dict(tmp_path, zipped):
    model = Net()
    model.register_buffer("cache", torch.ones(2), persistent=False)
    model.head.parents = [model]
    model.loop = []
    model.loop.append(model.loop)
    torch.save({"model": model}, tmp_path / "f.pt", _use_new_zipfile_serialization=zipped)
    fresh = Net()
    tk.restore(tmp_path / "f.pt", fresh, select="model")
    assert_same(fresh.state_dict(), model.state_dict())


def test_a_whole_optimizer_and_an_fx_module_are_readable(tmp_path):
    state = training(1)
    traced = torch.fx.symbolic_trace(state["model"].body)
    torch.save({"optimizer": state["optimizer"], "traced": traced}, tmp_path / "f.pt")
    got = tk.load(tmp_path / "f.pt")
    assert_same(dict(got["optimizer"]["state"]), state["optimizer"].state_dict()["state"])
    assert bits(got["traced"]["0.weight"]) == bits(traced.state_dict()["0.weight"])
    assert got["traced"].keys() == traced.state_dict().keys()


@pytest.mark.parametrize("compile", [torch.jit.script, lambda model: torch.jit.trace(model, torch.ones(2, 4))])
def test_torchscript_gives_its_state_dict(tmp_path, compile):
    script = compile(Net().eval())
    script.save(tmp_path / "f")
    assert_same(tk.load(tmp_path / "f"), script.state_dict())
    torch.jit.freeze(script).save(tmp_path / "frozen")
    assert bits(script.head.weight) in [bits(value) for value in tk.load(tmp_path / "frozen").values()]


@both_generations
def test_a_training_state_restores_into_live_objects(tmp_path, zipped):
    saved, live = training(3), training(0)
    torch.save(state_dicts(saved), tmp_path / "f.pt", _use_new_zipfile_serialization=zipped)
    tk.restore(tmp_path / "f.pt", live)
    assert_same(state_dicts(live), state_dicts(saved))


def test_a_lightning_checkpoint_restores_into_live_objects(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, width=4):
            super().__init__()
            self.save_hyperparameters()
            self.net = Net()

        def training_step(self, batch):
            return self.net(batch).sum()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(default_root_dir=tmp_path, max_epochs=1, accelerator="cpu", **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(6, 4), batch_size=3))
    [path] = tmp_path.rglob("*.ckpt")
    expected, module = torch.load(path, weights_only=False), Module()
    optimizers, schedulers = module.configure_optimizers()
    live = {"state_dict": module, "optimizer_states": optimizers, "lr_schedulers": schedulers}
    tk.restore(path, live, include=list(live))
    assert_same(module.state_dict(), expected["state_dict"])
    assert_same(optimizers[0].state_dict(), expected["optimizer_states"][0])
    assert schedulers[0].state_dict() == expected["lr_schedulers"][0]
    assert tk.load(path, select="hyper_parameters") == {"width": 4}


def test_shards_open_by_their_index_or_folder(tmp_path):
    state = dict(Net().state_dict())
    files = {name: f"pytorch_model-0000{1 + ('body' not in name)}-of-00002.bin" for name in state}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, tmp_path / file)
    text = json.dumps({"metadata": {"total_size": 1}, "weight_map": files}, indent=2)
    (tmp_path / "pytorch_model.bin.index.json").write_text("\ufeff" + text, "utf-8", newline="\r\n")
    assert_same(tk.load(tmp_path), state)
    (tmp_path / files["head.weight"]).unlink()
    with pytest.raises(tk.CheckpointError, match="00002.bin' is missing"):
        tk.load(tmp_path)


def test_a_big_endian_archive_that_was_zipped_again(tmp_path):
    state = [random_tensor(torch.bfloat16), random_tensor(torch.int16).T]
    torch.save(state, tmp_path / "f")

    def change(name, data):
        return np.frombuffer(data, "u2").byteswap().tobytes() if name.startswith("data/") else data

    rezip(tmp_path / "f", lambda name, data: b"big" if name == "byteorder" else change(name, data))
    assert_same(tk.load(tmp_path / "f"), state)


def test_the_first_tar_format_reads_as_torch_reads_it(tmp_path):
    def dump(value):
        return pickle.dumps(value, 2)

    members = {
        "sys_info": dump({}),
        "pickle": b"\x80\2}U\1wU\0012Qs.",
        "tensors": dump(1) + dump((2, 7, None)) + struct.pack("<i4x5q", 2, 2, 2, 1, 2, 1),
        "storages": dump(1) + dump((1, "cpu", torch.FloatStorage)) + struct.pack("<q6f", 6, *range(6)),
    }
    members["storages"] += dump([(7, 1, 1, 5)])
    with tarfile.open(tmp_path / "f", "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5
            archive.addfile(info, io.BytesIO(data))
    assert_same(tk.load(tmp_path / "f"), torch.load(tmp_path / "f", weights_only=False))


def test_a_flipped_value_is_caught_unless_torch_wrote_no_checksums(tmp_path):
    torch.save({"w": torch.zeros(100_000)}, tmp_path / "f.pt")
    flip(tmp_path / "f.pt", 200_000)
    with tk.open(tmp_path / "f.pt") as checkpoint, pytest.raises(tk.CheckpointError, match="'w' fails its checksum"):
        checkpoint["w"][:1]
    with config.patch({"save.compute_crc32": False}):
        torch.save({"w": torch.zeros(100_000)}, tmp_path / "f.pt")
    assert tk.verify(tmp_path / "f.pt").checked_bytes == 0


@pytest.mark.parametrize(
    ("geometry", "cause"),
    [
        (b"K\0K\3\x85q\x08K\2\x85", "ends at byte 20"),
        (b"K\1K\3\x85q\x08K\1\x85", "ends at byte 16"),
        (b"K\2K\3\x85q\x08J\xff\xff\xff\xff\x85", "impossible"),
        (b"K\0\x8a\6\0\0\0\0\0\1\x85q\x08K\0\x85", "views expand"),
    ],
)
def test_a_view_cannot_reach_outside_its_storage_or_fill_memory(tmp_path, geometry, cause):
    torch.save({"w": torch.zeros(3)}, tmp_path / "f.pt")
    rezip(tmp_path / "f.pt", lambda name, data: data.replace(b"K\0K\3\x85q\x08K\1\x85", geometry))
    with pytest.raises(tk.CheckpointError, match=cause):
        tk.open(tmp_path / "f.pt")


@pytest.mark.parametrize("writer", ["zip", "legacy", "ours"])
def test_any_cut_or_flipped_byte_is_an_error_or_harmless(writer):
    state = {"a": torch.arange(6.0).reshape(2, 3).T, "b": [np.arange(3), np.int8(1), nn.Parameter(torch.ones(1))]}
    buffer = io.BytesIO()
    torch.save(state, buffer, _use_new_zipfile_serialization=writer == "zip")
    good = tk.dumps(state, "torch") if writer == "ours" else buffer.getvalue()
    random = np.random.default_rng(0)
    for at in random.choice(len(good), 500, replace=False):
        for bad in good[:at], good[:at] + bytes([good[at] ^ 1 << random.integers(8)]) + good[at + 1 :]:
            try:
                got = tk.loads(bad, format="torch")
            except tk.CheckpointError:
                continue
            assert len(bad) == len(good)
            if writer != "legacy":
                assert_same(got, state)


def test_default_torch_load_accepts_what_is_written(tmp_path):
    live = training(2)
    plain = {
        "dtypes": [random_tensor(dtype) for dtype in OLD_DTYPES + NEW_DTYPES],
        "odd": [torch.empty(0, 3), torch.tensor(1), torch.randn(300, 400).T, nn.Parameter(torch.ones(2))],
        "values": [None, -(2**70), 300, "é\ud800", b"", b"\xff", bytearray(b"a"), {1}, 1j, (), bytes(70_000)],
        "torch": [torch.bfloat16, torch.device("cuda:1"), torch.Size([1]), collections.Counter("aab")],
    }
    tk.save(tmp_path / "f.pt", live | plain)
    for got in torch.load(tmp_path / "f.pt"), torch.load(tmp_path / "f.pt", mmap=True), tk.load(tmp_path / "f.pt"):
        assert_same(got, state_dicts(live) | plain)
        assert got["model"]["head.weight"] is got["model"]["body.0.weight"]
        assert got["model"]._metadata == live["model"].state_dict()._metadata
    assert zipfile.ZipFile(tmp_path / "f.pt").testzip() is None


def test_what_torch_load_refuses_is_simplified_for_it_and_exact_for_us(tmp_path):
    state = [np.ones(2), np.float32(0.5), argparse.Namespace(out=Path("a")), datetime.date(2020, 1, 2)]
    tk.save(tmp_path / "f.pt", state, metadata={"note": 1})
    assert_same(torch.load(tmp_path / "f.pt"), [torch.ones(2).double(), 0.5, {"out": "a"}, "2020-01-02"])
    assert_same(tk.load(tmp_path / "f.pt"), state)
    assert tk.open(tmp_path / "f.pt").metadata == {"note": 1}
    rezip(tmp_path / "f.pt", lambda name, data: data.replace(b"2020", b"1999") if name == "data.pkl" else data)
    assert tk.load(tmp_path / "f.pt")[3] == "1999-01-02"


def test_a_dtype_that_torch_lacks_is_refused_before_writing(tmp_path):
    with pytest.raises(tk.CheckpointError, match="'words'.*exclude="):
        tk.save(tmp_path / "f.pt", {"words": np.array(["a"])})
    assert not list(tmp_path.iterdir())


def test_reading_and_writing_do_not_import_torch(tmp_path):
    torch.save({"model": Net(), "dtype": torch.int8}, tmp_path / "f.pt")
    code = """
        import sys, tensorkeep as tk
        tk.save(sys.argv[1] + "h", tk.open(sys.argv[1]))
        assert tk.load(sys.argv[1], framework="numpy")["model"]["head.weight"].shape == (4, 4)
        assert "torch" not in sys.modules
    """
    python(code, tmp_path / "f.pt")
    Net().load_state_dict(torch.load(tmp_path / "f.pth")["model"])


def test_a_file_without_tensors_keeps_its_metadata(tmp_path):
    tk.save(tmp_path / "x.pt", {"a": 1}, metadata={"k": 2})
    assert tk.open(tmp_path / "x.pt").metadata == {"k": 2}


def test_torch_reads_a_file_written_past_4_gb(tmp_path):
    row, path = torch.arange(1 << 20, dtype=torch.int32), tmp_path / "big.pt"
    tk.save(path, {"big": row.expand(1025, -1), "after": row[:5] + 7})
    try:
        assert path.stat().st_size > 1 << 32
        loaded = torch.load(path, mmap=True)
        assert loaded["big"].shape == (1025, 1 << 20)
        assert torch.equal(loaded["big"][-1], row)
        assert loaded["after"].tolist() == tk.load(path, select="after").tolist() == [7, 8, 9, 10, 11]
    finally:
        path.unlink()  # pytest keeps its last few folders
