"""Each tool as a function and as a command, beside the script that one would write with PyTorch instead.

Name parts to run only those: large, small, starting, memory. The last needs 20 GB of disk and some minutes.
"""

import importlib.util
import os
import subprocess
import sys
import time

import numpy as np
from harness import SCALE, US, compare, fsync, heading, make_warm, remove, scratch

import tensorkeep as tk
from tensorkeep.lazy import ComputedTensor
from tensorkeep.tools.stats import stats

COMMAND = [sys.executable, "-m", "tensorkeep"]
HAS_PEERS = all(map(importlib.util.find_spec, ("torch", "safetensors")))
# The high-water mark of getrusage would include that of the process that started this one.
PEAK = """
import re, sys
from tensorkeep.cli.group import group
group(sys.argv[1:], standalone_mode=False)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def command(*arguments):
    def run():
        assert subprocess.run([*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL).returncode < 2

    return run


def weights(count, size, seed):
    values = np.random.default_rng(seed).standard_normal(size + count, np.float32)
    return {f"layers.{number}.weight": values[number : number + size] for number in range(count)}


def scripts(a, b, out):
    """What people do without a tool. Each holds whole checkpoints in memory and verifies nothing."""
    if not HAS_PEERS:
        return {}
    import torch
    from safetensors.torch import load_file, save_file

    def write(state):
        save_file(state, out)
        fsync(out)

    def pairs():
        old, new = load_file(a), load_file(b)
        return ((name, old[name], new[name]) for name in old)

    def moved(old, new):
        gap = new - old
        return gap.abs().max(), gap.norm() / old.norm(), (old != new).sum()

    def described(t):
        return t.aminmax(), torch.std_mean(t), (t == 0).sum(), t.isnan().sum(), t.isinf().sum(), t.histc(64)

    return {
        "convert": lambda: write(load_file(a)),
        "convert to bfloat16": lambda: write({name: t.bfloat16() for name, t in load_file(a).items()}),
        "average of two": lambda: write({name: ((x.double() + y) / 2).float() for name, x, y in pairs()}),
        "diff, all changed": lambda: [moved(x, y) for _, x, y in pairs()],
        "diff, none changed": lambda: [x.equal(y) for x, y in zip(load_file(a).values(), load_file(a).values())],
        "inspect --stats": lambda: [described(t) for t in load_file(a).values()],
    }


def tools(folder, title, count, size):
    a, b, out = (folder / f"{name}.safetensors" for name in ("a", "b", "out"))
    for seed, path in enumerate((a, b)):
        tk.save(path, weights(count, size, seed))
        make_warm(path)
    ours = {
        "convert": (lambda: tk.convert(a, out), ("convert", a, out)),
        "convert to bfloat16": (lambda: tk.convert(a, out, dtype="bfloat16"), ("convert", a, out, "--dtype=bfloat16")),
        "average of two": (lambda: tk.average([a, b], out), ("average", a, b, "-t", out)),
        "diff, all changed": (lambda: tk.diff(a, b), ("diff", a, b)),
        "diff, none changed": (lambda: tk.diff(a, a), ("diff", a, a)),
        "inspect --stats": (lambda: stats(a), ("inspect", a, "--stats")),
    }
    peers = scripts(a, b, out)
    heading(f"Tools on {title}")
    for work, (function, arguments) in ours.items():
        peer = {"PyTorch script": peers[work]} if peers else {}
        compare(work, {US: function, **peer}, lambda name: remove(out))
        compare(f"{work}, as a command", {US: command(*arguments)}, lambda name: remove(out), repeats=1)
    for name in ("inspect", "verify"):
        compare(f"{name}, as a command", {US: command(name, a)}, repeats=1)


def starting(folder):
    heading("Commands, from a cold start")
    if HAS_PEERS:
        import torch

        state = {name: torch.from_numpy(w.copy()) for name, w in weights(250, int(1e6 * SCALE), 0).items()}
        torch.save(state, folder / "model.pt")
        peer = {"import torch": lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True)}
        compare(f"inspect a {SCALE:g} GB .pt", {US: command("inspect", folder / "model.pt"), **peer})
        remove(folder / "model.pt")
    steps = int(500 * SCALE) + 2
    with tk.Run(folder / "run") as run:
        for step in range(1, steps + 1):
            run.save(step, weights(12, 1000, step), metrics={"loss": 1 / step})
    for arguments in (["ls"], ["ls", "--html", "-"], ["prune", "--keep-last", "1"]):
        compare(f"{' '.join(arguments)}, {steps} steps", {US: command(*arguments, folder / "run")}, repeats=1)


def memory(folder):
    """One tensor is half of the checkpoint."""
    block = np.random.default_rng(0).standard_normal(1 << 20, np.float32)
    sizes = [int(1.25e9 * SCALE), *[int(2.5e7 * SCALE)] * 50]
    tree = {
        f"w{n}": ComputedTensor(block.dtype, (size,), lambda _, count: block[:count]) for n, size in enumerate(sizes)
    }
    source, out = folder / "large", folder / "out.safetensors"
    tk.convert(tk.Checkpoint(tree), source)
    print(f"\n### Commands on {10 * SCALE:g} GB with one tensor of {5 * SCALE:g} GB\n")
    print("| Work | Seconds | Peak memory, MB |\n|---|---:|---:|")
    for work, arguments in {
        "convert to safetensors": ["convert", source, out],
        "convert to .pt": ["convert", source, folder / "out.pt"],
        "convert to bfloat16": ["convert", source, out, "--dtype", "bfloat16"],
        "average of two": ["average", source, source, "-t", out],
        "inspect --stats": ["inspect", source, "--stats"],
    }.items():
        start = time.perf_counter()
        said = subprocess.run([sys.executable, "-c", PEAK, *arguments], check=True, stdout=subprocess.PIPE).stdout
        print(f"| {work} | {time.perf_counter() - start:.1f} | {int(said.split()[-1]) * 1024 / 1e6:.0f} |", flush=True)
        remove(out)
        remove(folder / "out.pt")


def main(parts):
    many = int(20_000 * SCALE)
    for part in parts:
        with scratch() as folder:
            if part == "large":
                tools(folder, f"{500 * SCALE:g} MB in 50 tensors", 50, int(2.5e6 * SCALE))
            elif part == "small":
                tools(folder, f"{many:,} tensors of 1 kB", many, 250)
            elif part == "starting":
                starting(folder)
            elif os.path.exists("/proc/self/status"):
                memory(folder)


if __name__ == "__main__":
    main(sys.argv[1:] or ["large", "small", "starting", "memory"])
