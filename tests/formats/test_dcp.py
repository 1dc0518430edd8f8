import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import assert_same, flip, python
from torch.distributed.checkpoint._extension import ZStandard

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
STATE = {
    "model": {"a.weight": torch.randn(3, 4).bfloat16().T, "scalar": torch.tensor(2), "empty": torch.empty(0, 2)},
    "groups": [{"lr": 0.1, "betas": (0.9, 0.99), "params": ["a.weight"]}, {"lr": torch.ones(1)}],
    "step": 7,
}
WHOLE = torch.arange(1501 * 1499, dtype=torch.float32).reshape(1501, 1499)
RANKS = """
    import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    rank = int(os.fork() == 0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    whole = torch.arange(1501 * 1499, dtype=torch.float32).reshape(1501, 1499)
    parts = {"rows": (whole, 0), "columns": (whole, 1), "lopsided": (whole[:1], 0)}
    state = {name: distribute_tensor(value, mesh, [Shard(axis)]) for name, (value, axis) in parts.items()}
    dcp.save(state, checkpoint_id=sys.argv[1] + "/together")
    dcp.save(state | {"rank": rank}, checkpoint_id=sys.argv[1] + "/apart", use_collectives=False)
    dist.barrier()
    os._exit(0 if rank else os.wait()[1] != 0)
"""


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    python(RANKS, folder)
    return folder


@pytest.mark.parametrize("options", [{}, {"single_file_per_rank": False}, {"_extensions": [ZStandard()]}])
def test_reads_the_nested_state(tmp_path, options):
    dcp.save(STATE, storage_writer=dcp.FileSystemWriter(tmp_path, **options))
    for path in tmp_path, tmp_path / ".metadata", tmp_path / "__0_0.distcp":
        assert_same(tk.load(path), STATE)
    assert tk.verify(tmp_path).complete


@pytest.mark.parametrize("name", ["together", "apart"])
def test_shards_are_reassembled(sharded, name):
    expected = {"rows": WHOLE, "columns": WHOLE, "lopsided": WHOLE[:1]}
    assert_same(tk.load(sharded / name, exclude="rank"), expected)
    with tk.open(sharded / name) as checkpoint:
        assert np.array_equal(checkpoint["columns"][700:800, 740:760], WHOLE[700:800, 740:760])
        assert np.array_equal(np.concatenate(list(checkpoint["rows"].chunks())), WHOLE.reshape(-1))


def test_a_rank_that_saved_alone_gets_its_own_values(sharded):
    assert [tk.load(sharded / "apart" / f"__{rank}.metadata", select="rank") for rank in (0, 1)] == [0, 1]


@pytest.mark.parametrize(
    ("name", "harm", "cause"),
    [
        ("together", lambda folder: (folder / ".metadata").unlink(), "did not finish"),
        ("together", lambda folder: (folder / "__1_0.distcp").unlink(), "'__1_0.distcp' is missing"),
        ("together", lambda folder: flip(folder / "__1_0.distcp", -100_000), "tensor '(rows|columns)' fails"),
        ("apart", lambda folder: (folder / "__1.metadata").unlink(), "do not cover"),
    ],
)
def test_damage_is_named(sharded, tmp_path, name, harm, cause):
    harm(shutil.copytree(sharded / name, tmp_path / "copy"))
    with pytest.raises(tk.CheckpointError, match=cause):
        tk.load(tmp_path / "copy")


def test_any_cut_or_flipped_byte_gives_an_error_or_values(tmp_path):
    dcp.save(STATE, checkpoint_id=tmp_path)
    random = np.random.default_rng(0)
    for path in tmp_path / ".metadata", tmp_path / "__0_0.distcp":
        good = path.read_bytes()
        for at in random.choice(len(good), 150):
            for bad in good[:at], good[:at] + bytes([good[at] ^ 1 << random.integers(8)]) + good[at + 1 :]:
                path.write_bytes(bad)
                try:
                    got = tk.load(tmp_path)
                except tk.CheckpointError:
                    continue
                if path.suffix == ".distcp":
                    assert_same(got, STATE)
        path.write_bytes(good)
