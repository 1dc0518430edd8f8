"""Sharded PyTorch state goes from any layout to any other."""

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed as dist
from support import assert_same, data_files, python, random_array
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import tensorkeep as tk
from tensorkeep.stores.local.reader import LocalFile

SHAPES = {"even": (12, 24), "uneven": (7, 5), "short": (1, 2), "cube": (5, 3, 2), "none": (0, 4), "big": (1301, 1100)}


def arrays():
    return {name: random_array(shape, "int32", seed) for seed, (name, shape) in enumerate(SHAPES.items())}


def layouts():
    line = init_device_mesh("cpu", (dist.get_world_size(),))
    found = [(line, [Shard(0)]), (line, [Shard(1)]), (line, [Replicate()])]
    if dist.get_world_size() == 4:
        square = init_device_mesh("cpu", (2, 2))
        found += [(square, each) for each in ([Shard(0), Shard(1)], [Replicate(), Shard(0)], [Shard(1), Shard(1)])]
        found.append((DeviceMesh("cpu", [3, 1]), [Shard(0)]))
    return found


def cut(values, mesh, placements):
    return {k: distribute_tensor(torch.tensor(v), mesh, placements, src_data_rank=None) for k, v in values.items()}


def reshard(rank, folder):
    size = dist.get_world_size()
    states = [cut(arrays(), *layout) for layout in layouts()]
    for number, state in enumerate(states):
        info = tk.save(folder / f"{size}-{number}", state, group=True, compress=number == 1)
        assert (info.tensors, info.nbytes) == (len(SHAPES), sum(array.nbytes for array in arrays().values()))
    for path in sorted(folder.iterdir()):
        for expected in states:
            state = tk.load(path, like=expected)
            for value in state.values():
                value.to_local().neg_()
            tk.restore(path, state)
            for name, value in state.items():
                assert value.placements == expected[name].placements
                assert torch.equal(value.to_local(), expected[name].to_local()), (path, name, value.placements)
    dist.barrier()


def test_any_layout_restores_onto_any_other(on_ranks, tmp_path):
    folder = tmp_path / "saves"
    folder.mkdir()
    for size in (3, 4, 1, 2):
        on_ranks(size, reshard, folder)
    for path in folder.iterdir():
        assert_same(tk.load(path, framework="numpy"), arrays())
        assert tk.verify(path).complete
        assert sum(file.stat().st_size for file in data_files(path)) < 1.01 * arrays()["big"].nbytes
    code = "import sys; sys.modules['torch'] = None; import tensorkeep as tk; tk.convert(*sys.argv[1:])"
    python(code, folder / "4-3", tmp_path / "one.safetensors")
    converted = safetensors.numpy.load_file(tmp_path / "one.safetensors")
    assert_same({name: converted[name] for name in SHAPES}, arrays())


def model_on(kind, seed, device="cpu"):
    torch.manual_seed(seed)
    with torch.device(device):
        model = nn.Sequential(nn.Linear(6, 34), nn.ReLU(), nn.Linear(34, 6), nn.LayerNorm(6), nn.Linear(6, 1))
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp":
        fully_shard(model[0])
        fully_shard(model)
    elif kind != "plain":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        if kind == "fsdp+tp":
            parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"] if kind == "fsdp+tp" else mesh)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), foreach=False)}


def step(state):
    state["model"](torch.linspace(-1, 1, 24).reshape(4, 6)).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def gathered(state):
    """Through torch's own collectives. An uneven strided shard is gathered over one mesh dimension at a time."""

    def whole(value):
        if not isinstance(value, DTensor):
            return value.detach().clone()
        if not isinstance(value.placements[0], _StridedShard):
            return value.full_tensor().detach()
        local = value.to_local().detach()
        for axis in range(2):
            parts = [None, None]
            dist.all_gather_object(parts, local, value.device_mesh.get_group(axis))
            local = torch.cat(parts)
        return local

    return [
        [whole(value) for value in (parameter, *state["optimizer"].state[parameter].values())]
        for parameter in state["model"].parameters()
    ]


def train_and_move(rank, folder, kinds):
    for kind in kinds:
        state = model_on(kind, 0)
        step(state)
        expected, path = gathered(state), folder / f"{kind}-{dist.get_world_size()}"
        saving = tk.save_async(path, state, group=True)
        step(state)
        saving.result()
        gathered_next = gathered(state)
        if rank == 0:
            torch.save(expected, f"{path}.pt")
        # Onto the meta device, with an optimizer that has no state yet, training goes on exactly.
        again = model_on(kind, 1, "cpu" if kind == "ddp" else "meta")
        tk.restore(path, again)
        step(again)
        assert_same(gathered(again), gathered_next)
        if kind != "ddp":
            with pytest.raises(tk.UsageError, match="Use restore"):
                tk.load(path, like=again)
    dist.barrier()
    for kind in kinds:
        state = model_on(kind, 2)
        for path in sorted(folder.glob("*.pt")):
            tk.restore(path.with_suffix(""), state)
            assert_same(gathered(state), torch.load(path))
            step(state)


def test_models_and_optimizers_move_between_wrappers_and_world_sizes(on_ranks, tmp_path):
    on_ranks(4, train_and_move, tmp_path, ["fsdp+tp", "hsdp"])
    on_ranks(3, train_and_move, tmp_path, ["fsdp", "ddp"])
    for path in tmp_path.glob("*.pt"):
        tk.restore(path.with_suffix(""), state := model_on("plain", 3))
        assert_same(gathered(state), torch.load(path))


def stage(layers, seed, shard=None):
    torch.manual_seed(seed)
    model = nn.ModuleDict({f"layer{number}": nn.Linear(4, 4) for number in layers})
    for layer in model.values() if shard else ():
        fully_shard(layer, mesh=shard)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def moments(state):
    whole = lambda value: value.full_tensor() if isinstance(value, DTensor) else value  # noqa: E731
    named = state["model"].named_parameters()
    return {name: whole(state["optimizer"].state[parameter]["exp_avg"]).mean().item() for name, parameter in named}


def expected_moments(layers):
    return {f"layer{number}.{part}": number + 1.0 for number in layers for part in ("weight", "bias")}


def pipeline(rank, path):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    layers = [[0, 1], [2, 3]][rank // 2]
    state = stage(layers, rank // 2, mesh["dp"])
    for name, parameter in state["model"].named_parameters():
        parameter.grad = torch.ones_like(parameter)
        state["optimizer"].step()
        state["optimizer"].state[parameter]["exp_avg"].fill_(int(name[5]) + 1)
        parameter.grad = None
    tk.save(path, state)
    for mine, shard in ((layers, mesh["dp"]), ([rank], None), (range(4), init_device_mesh("cpu", (4,)))):
        assert not tk.restore(path, other := stage(mine, 9, shard), group=True).unexpected
        assert moments(other) == expected_moments(mine)
    with pytest.raises(tk.MismatchError, match="Unexpected.*layer3"):
        tk.restore(path, stage([min(rank, 2)], 9), group=True)


def test_pipeline_stages_join_into_one_model_and_split_in_other_ways(on_ranks, tmp_path):
    on_ranks(4, pipeline, tmp_path / "ckpt")
    tk.restore(tmp_path / "ckpt", state := stage(range(4), 9))
    assert moments(state) == expected_moments(range(4))


def own_values(rank, path):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)), nn.BatchNorm1d(64))
    model = nn.parallel.DistributedDataParallel(model)
    model.module[6].running_mean.fill_(rank)
    mesh = init_device_mesh("cpu", (2, 2))
    drifted = lambda value: DTensor.from_local(torch.full((2,), value), mesh, [Replicate(), Shard(0)])  # noqa: E731
    state = {
        "model": model,
        "generator": torch.Generator().manual_seed(rank),
        "data": {"epoch": 3, "position": 10 * rank, "shards": {f"file-{rank}": 1}},
        "one": [1, 1.0, True, 1][rank],
        "drifted": drifted(float(rank)),
    }
    tk.save(path, state, metadata={"job": 5, "host": rank // 2} | ({"first": True} if rank == 0 else {}))
    model.module[6].running_mean.fill_(-1)
    other = {"model": model, "generator": torch.Generator(), "data": {}, "one": 0, "drifted": drifted(-1.0)}
    tk.restore(path, other)
    assert model.module[6].running_mean.tolist() == [rank] * 64
    assert other["generator"].initial_seed() == rank
    assert other["drifted"].to_local().tolist() == [rank] * 2
    assert_same([other["data"], other["one"]], [state["data"], state["one"]])


def test_what_differs_by_rank_is_kept_and_replicas_are_written_once(on_ranks, tmp_path):
    path = tmp_path / "ckpt"
    on_ranks(4, own_values, path)
    sizes = [file.stat().st_size for file in data_files(path)]
    assert len(sizes) == 4 and max(sizes) < 3 * 64 * 64 * 4 and sum(sizes) < 7 * 64 * 64 * 4
    with tk.open(path) as checkpoint:
        hosts = {"rank-0": 0, "rank-1": 0, "rank-2": 1, "rank-3": 1}
        assert checkpoint.metadata == {"job": 5, "host": hosts, "first": True}
    with pytest.raises(tk.UsageError, match="closed"):
        checkpoint["drifted/rank-0"].read()
    with tk.open(path, select="model", rank=1) as second:
        tk.convert(second, tmp_path / "one.safetensors")
    assert safetensors.numpy.load_file(tmp_path / "one.safetensors")["6.running_mean"].tolist() == [1] * 64
    tk.convert(path, tmp_path / "all.safetensors")
    loaded = tk.load(tmp_path / "all.safetensors")
    assert loaded["data"]["epoch"] == 3 and loaded["data"]["position"]["rank-2"] == 20
    assert tk.load(path, rank=3)["drifted"].tolist() == [2, 2, 3, 3]

    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)), nn.BatchNorm1d(64))
    with pytest.raises(tk.MismatchError, match="6.running_mean.*differed between the 4 ranks.*rank=0"):
        tk.restore(path, model, select="model")
    data = {"epoch": 0, "position": -1}
    report = tk.restore(path, {"model": model, "data": data}, include=["model", "data"], strict=False)
    assert set(report.mismatched) == {"model/6.running_mean", "data/position", "data/shards"} and not report.missing
    assert data == {"epoch": 3, "position": -1} and torch.equal(model[0].weight, loaded["model"]["0.weight"])
    tk.restore(path, model, select="model", rank=2)
    assert model[6].running_mean.tolist() == [2] * 64
    assert tk.load(path, like={"data": {"epoch": 0}}, exclude=["*/position", "*/shards"]) == {"data": {"epoch": 3}}
    with pytest.raises(tk.UsageError, match="no rank 4"):
        tk.load(path, rank=4)


def read_little(rank, folder):
    mesh = init_device_mesh("cpu", (4,))
    values = {"w": np.arange(4 << 20, dtype=np.int32).reshape(4096, 1024)}
    tk.save(folder / "columns", cut(values, mesh, [Shard(1)]))
    if rank == 0:  # ordinary tensors, so it waits for no one
        tk.save(folder / "whole", values)
    dist.barrier()
    counts = []
    read_into, LocalFile.is_cached = LocalFile.read_into, lambda *_: True
    LocalFile.read_into = lambda self, at, out: (counts.append(len(out)), read_into(self, at, out))
    for name in ("columns", "whole"):
        counts.clear()
        state = tk.load(folder / name, like=(expected := cut(values, mesh, [Shard(0)])))
        assert torch.equal(state["w"].to_local(), expected["w"].to_local())
        assert 4 << 20 <= sum(counts) < 4.1 * 2**20

    strided = distribute_tensor(torch.arange(24), mesh, [_StridedShard(0, split_factor=3)])
    tk.save(folder / "strided", strided)
    assert tk.load(folder / "strided").tolist() == list(range(24))
    widened = tk.load(folder / "strided", like=torch.zeros_like(strided, dtype=torch.float64))
    assert widened.to_local().tolist() == strided.to_local().tolist()

    with pytest.raises(tk.UnsupportedError, match="Partial.*redistribute"):
        tk.save(folder / "no", DTensor.from_local(torch.ones(2), mesh, [Partial()]))
    with pytest.raises(tk.UsageError, match="other processes"):
        tk.save(folder / "no", strided, group=False)
    with pytest.raises(tk.UnsupportedError, match="only in the native format"):
        tk.save(folder / "no.safetensors", strided)
    pair, _ = dist.new_subgroups(2)
    with pytest.raises(tk.UsageError, match="do not make up one tensor"):
        tk.save(folder / f"no-{rank // 2}", strided, group=pair)
    tk.save(folder / f"pair-{rank // 2}", {"rank": rank, "text": np.array(["a"], object)}, group=pair)
    assert tk.load(folder / f"pair-{rank // 2}", group=pair) == {"rank": rank, "text": ["a"]}


def test_a_rank_reads_only_its_part_and_what_cannot_be_saved_is_refused(on_ranks, tmp_path):
    on_ranks(4, read_little, tmp_path)
    assert not list(tmp_path.glob("no*"))
