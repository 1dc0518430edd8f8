"""Real ranks on loopback. They are forked from a server that has imported the frameworks, so each starts quickly."""

import multiprocessing
import os
import runpy
import socket
import time
import warnings
from pathlib import Path

import pytest

_PRELOAD = ["torch.distributed.fsdp", "torch.distributed.tensor.parallel", "torch._dynamo", "jax", "pytest"]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _torch_rank(scenario, rank, size, port, arguments):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
    store = dist.TCPStore("127.0.0.1", port, size, rank == 0, master_listen_fd=listener)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    dist.barrier()
    scenario(rank, *arguments)
    dist.destroy_process_group()


def _jax_rank(scenario, rank, size, port, arguments):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", None)  # nothing here may need a collective
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, size, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    scenario(rank, *arguments)
    jax.distributed.shutdown()


@pytest.fixture(scope="session")
def on_ranks():
    """`on_ranks(size, scenario, *arguments)` calls `scenario(rank, *arguments)` in each of `size` processes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOAD)

    def run(size, scenario, *arguments, engine="torch", codes=None):
        job = (engine, scenario.__code__.co_filename, scenario.__name__, size, free_port(), arguments)
        processes = [
            context.Process(target=runpy.run_path, args=(__file__, {"JOB": (rank, *job)}, "rank"))
            for rank in range(size)
        ]
        expected, deadline = codes or [0] * size, time.monotonic() + 200
        try:
            for process in processes:
                process.start()
            while time.monotonic() < deadline and None in (found := [process.exitcode for process in processes]):
                if any(code not in (None, wanted) for code, wanted in zip(found, expected)):
                    break
                time.sleep(0.02)
            assert found == expected
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()

    return run


@pytest.fixture
def port():
    return free_port()


if __name__ == "rank":
    rank, engine, file, name, size, port, arguments = globals()["JOB"]
    scenario = runpy.run_path(str(Path(file)))[name]
    warnings.filterwarnings("error", category=__import__("tensorkeep").CheckpointWarning)
    {"torch": _torch_rank, "jax": _jax_rank}[engine](scenario, rank, size, port, arguments)
