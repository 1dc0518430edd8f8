"""A run that several ranks share."""

import os
import random
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import assert_same, data_files, flip
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchdata.stateful_dataloader import StatefulDataLoader

import tensorkeep as tk


def trainer(rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300).requires_grad_(False), nn.Dropout(), nn.Linear(300, 1))
    fully_shard(model)
    torch.manual_seed(rank)
    random.seed(rank)
    loader = StatefulDataLoader(torch.randn(40 + rank, 4), batch_size=2 + rank, shuffle=True)
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad])
    return {"model": model, "optimizer": optimizer, "loader": loader}


def train(run, state, total):
    losses, batches = [], None
    for _ in run.steps(total, state):
        batches = batches or iter(state["loader"])
        loss = state["model"](next(batches)).square().mean() * random.random()
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        run.log(loss=loss, rank=dist.get_rank())
        losses.append(loss.item())
    return losses


def resume(rank, folder):
    with pytest.raises(tk.UsageError, match="group=True"):
        tk.Run(folder / "run")
    with pytest.raises(tk.UnsupportedError, match="native"):
        tk.Run(folder / "run", group=True, format="safetensors")
    with tk.Run(folder / f"own-{rank}", group=False) as run:
        assert list(run.steps(2, {"rank": rank})) == [0, 1]

    expected = train(tk.Run(folder / "straight", group=True), trainer(rank), 8)
    with tk.Run(folder / "run", every=1, keep_last=3, overlap=True, group=True) as run:
        assert train(run, trainer(rank), 5) == expected[:5]
        assert [(step.step, step.metrics["rank"]) for step in run.history()] == [(3, 1.0), (4, 1.0), (5, 1.0)]
        assert run.history()[-1].new_bytes < run.history()[-1].nbytes / 2
    dist.barrier()
    if rank == 0:  # damage that only one rank will read
        flip(next(f for f in data_files(folder / "run/step-00000005") if "-00002-" in f.name and is_own(f)), -1)
    dist.barrier()
    with pytest.warns(tk.CheckpointWarning, match="from step 4"), tk.Run(folder / "run", group=True) as run:
        assert train(run, trainer(rank), 8) == expected[4:]


def is_own(file):
    return file.stat().st_nlink == 1


def resume_elsewhere(rank, folder):
    state = trainer(rank)
    with tk.Run(folder / "run", group=True) as run:
        with pytest.raises(tk.MismatchError, match="loader.*differed between the 3 ranks"):
            run.resume(state)
        with pytest.warns(tk.CheckpointWarning, match="random generators were not restored"):
            assert run.resume(state, strict=False) == 8
        assert len(train(run, state, 9)) == 1


def test_every_rank_resumes_its_own_state_from_the_same_good_step(on_ranks, tmp_path):
    on_ranks(3, resume, tmp_path)
    ours, straight = (tk.load(tmp_path / name, select="model") for name in ("run", "straight"))
    assert_same(ours, straight)
    on_ranks(2, resume_elsewhere, tmp_path)


def timed(rank, folder):
    state = {"steps": 0}
    # The clocks disagree, and nothing holds the ranks together: rank 2 falls ever further behind.
    with tk.Run(folder / "timed", every=["1h", "100ms", "1h"][rank], group=True) as run:
        for step in run.steps(60, state):
            time.sleep(0.02 if rank == 2 else 0.01)
            state["steps"] = step + 1
        steps = [step.step for step in run.history()]
    assert len(steps) > 1 and all(tk.load(f"{folder}/timed@{step}") == {"steps": step} for step in steps)

    with (
        pytest.raises(tk.CheckpointError if rank else ZeroDivisionError),
        tk.Run(folder / "left", 2, group=True) as run,
    ):
        for step in run.steps(4, state):
            1 / (rank or 3 - step)
    dist.barrier()

    with tk.Run(folder / "ended", every="1ms", group=True) as run:  # the others have finished before it asks
        time.sleep(0.3 * (rank == 2))
        assert rank != 2 or not run.due(1)
    dist.barrier()

    for step in tk.Run(folder / "signalled", group=True).steps(10_000, state):
        if (rank, step) == (1, 5):
            os.kill(os.getpid(), signal.SIGTERM)
        dist.barrier()
        state["steps"] = step + 1


def test_ranks_agree_on_timed_saves_and_all_stop_for_a_signal_to_one(on_ranks, tmp_path):
    on_ranks(3, timed, tmp_path, codes=[-signal.SIGTERM] * 3)
    assert [path.name for path in (tmp_path / "left").glob("step-*")] == ["step-00000002"]
    (step,) = tk.Run(tmp_path / "signalled").history()
    assert step.step in (6, 7) and tk.load(step.path) == {"steps": step.step}


EXAMPLE = str(Path(__file__).parents[2] / "examples/fsdp.py")
# torchrun's store would listen on every interface, unless the process already has one at its port.
TORCHRUN = """
import socket, sys, torch.distributed.run
port = int(sys.argv[1])
listener = socket.create_server(("127.0.0.1", port)).detach()
store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener)
torch.distributed.run.main(["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[2:]])
"""


def uninterrupted(rank, folder):
    runpy.run_path(EXAMPLE)["train"](folder, 50)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers through /proc")
def test_the_fsdp_example_resumes_exactly_after_a_kill_under_torchrun(on_ranks, tmp_path, port):
    on_ranks(2, uninterrupted, tmp_path / "straight")
    command = [sys.executable, "-c", TORCHRUN, str(port), EXAMPLE, tmp_path / "run", "--steps=50"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as agent:
        while not tk.exists(tmp_path / "run"):
            assert agent.poll() is None
            time.sleep(0.005)
        workers = Path(f"/proc/{agent.pid}/task/{agent.pid}/children").read_text().split()
        for worker in workers:
            os.kill(int(worker), signal.SIGKILL)
    assert agent.returncode != 0
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "step 0:" not in output and "step 40:" in output
    assert_same(tk.load(tmp_path / "run"), tk.load(tmp_path / "straight"))
