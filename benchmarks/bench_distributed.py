"""Sharded saves and resharded restores beside torch.distributed.checkpoint, and a simulation of many ranks."""

import importlib.util
import math
import multiprocessing
import os
import socket
import sys
import time

import numpy as np
from harness import (
    DISK,
    SCALE,
    US,
    aligned_noise,
    direct_io,
    heading,
    make_cold,
    make_warm,
    measure,
    remove,
    report,
    scratch,
)

import tensorkeep as tk
from tensorkeep import lazy
from tensorkeep.checkpoint import Checkpoint
from tensorkeep.distributed import offers
from tensorkeep.distributed.planning import Division
from tensorkeep.formats.native import manifest, writer
from tensorkeep.stores import locate
from tensorkeep.tensor import Tensor
from tensorkeep.transfer.buffers import collector_paused

DCP = "torch.distributed.checkpoint"
#: Each model's name, and the number and shape of its tensors.
MODELS = [("large", max(2, int(48 * SCALE)), (2048, 2048)), ("small", max(2, int(1000 * SCALE)), (64, 64))]
#: The ranks and tensors of the simulation.
SIMULATED = int(os.environ.get("BENCH_RANKS", 1024)), int(os.environ.get("BENCH_TENSORS", 1000 * SCALE))


def on_rank(rank, size, port, folder):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, zeros

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
    store = dist.TCPStore("127.0.0.1", port, size, rank == 0, master_listen_fd=listener)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    mesh = init_device_mesh("cpu", (size,))

    def compare(work, contenders, before):
        def prepare(name):
            dist.barrier()
            if rank == 0:
                before(name)
            dist.barrier()

        seconds = measure({name: lambda f=f: (f(), dist.barrier()) for name, f in contenders.items()}, prepare)
        if rank == 0:
            report(f"{size} ranks, {work}", seconds)

    def bench(model, count, shape):
        def cut(axis):
            return {f"w{n}": zeros(shape, device_mesh=mesh, placements=[Shard(axis)]) for n in range(count)}

        def paths(ranks):
            return {US: folder / f"ours-{model}-{ranks}", DCP: folder / f"theirs-{model}-{ranks}"}

        def restore(work, ranks, target):
            saved = paths(ranks)
            loads = {US: lambda: tk.restore(saved[US], target), DCP: lambda: dcp.load(target, checkpoint_id=saved[DCP])}
            for cache, make in (("cold", make_cold), ("warm", make_warm)):
                compare(f"{what}: restore {work}, {cache}", loads, lambda name, make=make: make(saved[name]))

        rows, own = cut(0), paths(size)
        for value in rows.values():
            value.to_local().uniform_()
        what = f"{count:,} tensors, {count * 4 * math.prod(shape) / 1e6:,.0f} MB"
        saves = {US: lambda: tk.save(own[US], rows), DCP: lambda: dcp.save(rows, checkpoint_id=own[DCP])}  # both fsync
        if model == "large":
            memory, own[DISK] = aligned_noise(count * 4 * math.prod(shape)) if rank == 0 else None, folder / "raw"
            saves[DISK] = lambda: rank or direct_io(own[DISK], memory, write=True)
        compare(f"{what}: save", saves, lambda name: remove(own[name]))
        restore("rows as columns", size, cut(1))
        if size == 4:
            restore("from 2 ranks", 2, rows)

    for model in MODELS:
        bench(*model)
    dist.destroy_process_group()


def real_ranks():
    heading("Sharded tensors")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([DCP])
    with scratch() as folder:
        for size in (2, 4):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            ranks = [context.Process(target=on_rank, args=(rank, size, port, folder)) for rank in range(size)]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()


def simulate(size, count):
    """Rank 0's work, and one reader's, with real messages and a real manifest, but no data files."""

    def offer(rank):
        dtype, state = np.dtype("float32"), {"position": rank}
        for number in range(count):
            block = lazy.Piece((4 * rank, 0), Tensor(dtype, (4, columns := 1024 * (1 + number % 4))))
            state[f"layers.{number}.weight"] = lazy.Sharded(dtype, (4 * size, columns), [block], size)
        blocks = offers.blocks_of(checkpoint := Checkpoint(state))
        offsets = np.cumsum([0, *(block.nbytes for block in blocks.values())]).tolist()
        record = manifest.DataFile(f"data-{'0' * 20}-{rank:05}-000.safetensors", 4096 + offsets[-1], 4096, "0" * 32)
        places = [(0, offsets[n], offsets[n + 1] - offsets[n], n) for n in range(count)]
        return offers.offer(checkpoint, blocks.values(), rank, size), offers.Report([record], places).encode()

    def timed(work, function):
        start = time.perf_counter()
        with collector_paused():
            result = function()
        report(work, {US: time.perf_counter() - start})
        return result

    def commit():
        with writer.begin(locate(folder)) as attempt:
            attempt.commit(manifest.encode(division.finish(reports, {}), folder))

    def find_pieces():
        for tensor in checkpoint.values():
            assert len(list(tensor.overlaps((slice(2, 8), slice(0, tensor.shape[1]))))) == 2

    heading(f"Simulated: {size:,} ranks, each with a shard of {count:,} tensors")
    with collector_paused():
        offered, reports = zip(*map(offer, range(size)))
    with scratch() as folder:
        division = timed("plan", lambda: Division(offered))
        timed("commit", commit)
        megabytes = (folder / manifest.NAME).stat().st_size / 1e6
        with timed(f"open the manifest ({megabytes:,.0f} MB)", lambda: tk.open(folder)) as checkpoint:
            timed("find one rank's pieces", find_pieces)


if __name__ == "__main__":
    if importlib.util.find_spec("torch") and "simulation" not in sys.argv:
        real_ranks()
    if "ranks" not in sys.argv:
        simulate(*SIMULATED)
