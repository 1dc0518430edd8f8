"""What a training loop pays for checkpoints, beside torch.distributed.checkpoint and Orbax."""

import itertools
import logging
import statistics
import sys
import time
import warnings

import harness
import states
import torch
import torch.distributed.checkpoint as dcp
from harness import US
from torch.distributed._state_dict_utils import _create_cpu_state_dict
from torch.distributed.checkpoint.staging import BlockingAsyncStager

import tensorkeep as tk

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
IN_JAX = "JAX: "


def cached_stager(state):
    stager = BlockingAsyncStager(cache_staged_state_dict=True)
    if not torch.cuda.is_available():  # pinning the cached copy needs a GPU
        stager.state_dict_cache = _create_cpu_state_dict(state)
    return stager


def savers(state):
    """Each starts a save to a path, and returns the function that waits for it."""
    import jax
    import orbax.checkpoint as ocp

    arrays = {name: tensor.numpy() for name, tensor in state.items()}
    immutable = jax.block_until_ready({name: jax.numpy.array(array) for name, array in arrays.items()})
    stager, orbax = cached_stager(state), ocp.StandardCheckpointer()

    def with_orbax(path, tree):
        orbax.save(path, tree)
        return orbax.wait_until_finished

    def with_dcp(path, **options):
        return dcp.async_save(state, checkpoint_id=path, no_dist=True, **options).result

    return {
        US: lambda path: tk.save_async(path, state).result,
        "DCP, cached stager": lambda path: with_dcp(path, async_stager=stager),
        "DCP": with_dcp,
        "Orbax": lambda path: with_orbax(path, arrays),
        IN_JAX + US: lambda path: tk.save_async(path, immutable).result,
        IN_JAX + "Orbax": lambda path: with_orbax(path, immutable),
    }


def costs(folder):
    """How long the caller is held, and how much later a fixed amount of training ends."""
    matrix = torch.randn(512, 512)

    def train(steps):
        start = time.perf_counter()
        for _ in range(steps):
            matrix @ matrix
        return time.perf_counter() - start

    contenders = savers(states.transformer())
    steps = int(4 * harness.SCALE * 100 / train(100))  # long enough for the slowest save to end within it
    held, lost = ({name: [] for name in contenders} for _ in range(2))
    for _ in range(harness.REPEATS + 1):
        alone = train(steps)
        for name, save in contenders.items():
            start = time.perf_counter()
            wait = save(folder / "c")
            held[name].append(time.perf_counter() - start)
            train(steps)
            wait()
            lost[name].append(time.perf_counter() - start - alone)
            harness.remove(folder / "c")
    for work, times in (("caller held by a background save", held), ("training time lost per checkpoint", lost)):
        # The first round is left out: it allocates the staging memory, for DCP's cached stager as for us.
        medians = {name: statistics.median(each[1:]) for name, each in times.items()}
        in_jax = {name.removeprefix(IN_JAX): medians.pop(name) for name in list(medians) if name.startswith(IN_JAX)}
        harness.report(f"1.6 GB: {work}", medians)
        harness.report(f"1.6 GB of JAX arrays on the CPU: {work}", in_jax)


def one_copy(folder):
    """A caller who goes on to change its tensors must be held for at least one copy of them."""
    state = states.transformer()
    spare, pending = states.blank(state), [tk.save_async(folder / "c", state)]
    contenders = {
        US: lambda: pending.append(tk.save_async(folder / "c", state)),
        f"{harness.BARE} copy": lambda: [spare[name].copy_(tensor) for name, tensor in state.items()],
    }
    harness.compare("1.6 GB: caller held", contenders, lambda _: pending[-1].result())
    pending[-1].result()


def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096 / 1e6


def long_runs(folder):
    state = {"w": states.noise((16 << 20,))}
    with tk.Run(folder / "memory", keep_last=2) as run:
        sizes = []
        for step in range(200):
            state["w"][0] = step
            run.save(step, state).result()
            sizes.append(resident())
    growth = sizes[-1] - sizes[20]

    state, numbers = {"w": torch.ones(1000)}, itertools.count(20_000)
    with tk.Run(folder / "long") as long, tk.Run(folder / "new") as new:
        for step in range(round(10_000 * harness.SCALE)):
            long.save(step, state)
        long.wait()
        runs = {US: long, "tensorkeep in a new run": new}
        saves = {name: lambda run=run: run.save(next(numbers), state).result() for name, run in runs.items()}
        harness.compare("a small save into a run of 10,000 steps", saves, repeats=31)
    print(f"| growth of resident memory from the 20th to the 200th save of 67 MB: {growth:.1f} MB | | | |")


if __name__ == "__main__":
    harness.heading("Runs")
    with harness.scratch() as scratch:
        for part in (long_runs, costs, one_copy):  # in this order, so that no leftovers blur the measure of memory
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part(scratch)
