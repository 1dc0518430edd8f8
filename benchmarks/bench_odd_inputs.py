"""States of unusual shape, in each framework, and how time grows with their size."""

import sys

import harness
import numpy as np
import safetensors.torch
import states
import torch
from harness import SCALE, US

import tensorkeep as tk

TORCH = {"torch.save": (lambda path, state: torch.save(state, path), lambda path: torch.load(path, weights_only=False))}
SAFETENSORS = {
    "safetensors": (
        lambda path, state: safetensors.torch.save_file({k: v.contiguous() for k, v in state.items()}, path),
        lambda path: {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()},
    )
}
NUMPY = {"np.savez": (lambda path, state: np.savez(path, **state), lambda path: dict(np.load(path, allow_pickle=True)))}


def with_orbax():
    import orbax.checkpoint as ocp

    checkpointer = ocp.PyTreeCheckpointer()
    return {"Orbax": (checkpointer.save, checkpointer.restore)}


def in_jax():
    import jax

    return jax.block_until_ready({name: jax.numpy.array(t.numpy()) for name, t in states.transformer().items()})


def count(full):
    return max(1, round(full * SCALE))


INPUTS = {
    "1 KB": (lambda: {"w": torch.ones(256)}, lambda: TORCH | SAFETENSORS),
    "100,000 small tensors": (lambda: {f"t{n}": states.noise((64,)) for n in range(count(1e5))}, lambda: SAFETENSORS),
    "one 5 GB tensor": (lambda: {"w": torch.ones(count(1.25e9))}, lambda: TORCH | SAFETENSORS),
    "500 MB, transposed": (
        lambda: {f"w{n}": states.noise((2048, 4096)).T for n in range(count(15))},
        lambda: TORCH | SAFETENSORS,
    ),
    "a million strings": (lambda: {"w": np.array([f"token{n}" for n in range(count(1e6))], object)}, lambda: NUMPY),
    "a million plain values": (
        lambda: {f"item{n}": {"id": n, "name": str(n), "loss": n / 7, "seen": True} for n in range(count(250_000))},
        lambda: TORCH,
    ),
    "1.6 GB in NumPy": (lambda: {name: t.numpy() for name, t in states.transformer().items()}, lambda: NUMPY),
    "1.6 GB in JAX": (in_jax, with_orbax),
}


def run(label, state, peers, folder):
    calls = {US: (tk.save, tk.load), **peers}
    paths = {name: folder / (name + ".npz" * (name == "np.savez")) for name in calls}

    def save(name):
        calls[name][0](paths[name], state)
        if name != US:
            harness.fsync(paths[name])

    saves = {name: lambda name=name: save(name) for name in calls}
    harness.compare(f"{label}: save", saves, lambda name: harness.remove(paths[name]))
    loads = {name: lambda name=name: calls[name][1](paths[name]) for name in calls}
    harness.compare(f"{label}: load, warm", loads, lambda name: harness.make_warm(paths[name]))
    for path in paths.values():
        harness.remove(path)


if __name__ == "__main__":
    harness.heading("Other states")
    with harness.scratch() as scratch:
        for label, (make, peers) in INPUTS.items():
            if any(word in label for word in sys.argv[1:] or [""]):
                run(label, make(), peers(), scratch)
