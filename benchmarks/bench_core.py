"""save, restore and load, beside the other fast checkpoint libraries."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import flashpack.deserialization
import harness
import numpy as np
import safetensors.torch
import states
import torch
import torch.distributed.checkpoint as dcp
import xxhash
import ztensor.numpy
from harness import BARE, DISK, US
from runai_model_streamer import SafetensorsStreamer

import tensorkeep as tk

warnings.simplefilter("ignore")
FILES = {US: "native", "safetensors": "a.safetensors", "torch.save": "a.pt", "DCP": "dcp", "ztensor": "a.zt"}
FILES |= {"FlashPack": "a.flashpack", "Run:ai": FILES["safetensors"]}

SAVE = {
    US: tk.save,
    "safetensors": lambda path, state: safetensors.torch.save_file(state, path),
    "torch.save": lambda path, state: torch.save(state, path),
    "DCP": lambda path, state: dcp.save(state, checkpoint_id=path, no_dist=True),
    "ztensor": lambda path, state: ztensor.numpy.save_file({k: v.numpy() for k, v in state.items()}, path),
    "FlashPack": lambda path, state: flashpack.pack_to_file(state, path, None),
}


def deliver(pairs, state):
    for name, tensor in pairs:
        state[name].copy_(tensor)


def from_runai(path, state):
    with SafetensorsStreamer() as streamer:
        streamer.stream_file(path)
        deliver(streamer.get_tensors(), state)


def from_ztensor(path, state):
    deliver(((name, torch.from_numpy(array)) for name, array in ztensor.numpy.load_file(path).items()), state)


# Each peer maps its file where it can, which is its fastest way.
RESTORE = {
    US: tk.restore,
    "safetensors": lambda path, state: deliver(safetensors.torch.load_file(path).items(), state),
    "torch.save": lambda path, state: deliver(torch.load(path, mmap=True).items(), state),
    "DCP": lambda path, state: dcp.load(state, checkpoint_id=path, no_dist=True),
    "ztensor": from_ztensor,
    "FlashPack": lambda path, state: deliver(flashpack.deserialization.revert_from_file(path).items(), state),
    "Run:ai": from_runai,
}


def copy_and_hash(path, memory):
    """The least that a checked read from the cache takes: a thread a core, hashing each block as it arrives."""
    block, descriptor, cores = 1 << 20, os.open(path, os.O_RDONLY), len(os.sched_getaffinity(0))

    def work(offsets):
        for offset in offsets:
            os.preadv(descriptor, [memory[offset : offset + block]], offset)
            xxhash.xxh3_128_digest(memory[offset : offset + block])

    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(work, np.array_split(range(0, len(memory), block), cores)))
    os.close(descriptor)


def run(label, state, folder, skip=(), with_raw=False):
    paths = {name: str(folder / file) for name, file in FILES.items() if name not in skip} | {"raw": folder / "raw"}
    nbytes, target = sum(tensor.nbytes for tensor in state.values()), states.blank(state)
    memory = harness.aligned_noise(nbytes)

    def save(name):
        SAVE[name](paths[name], state)
        if name != US:
            harness.fsync(paths[name])

    def compare(work, contenders, before, bare=None, called=DISK):
        limit = {called: lambda: bare(paths["raw"])} if with_raw and bare else {}
        harness.compare(f"{label}: {work}", contenders | limit, lambda name: before(paths.get(name, paths["raw"])))

    saves = {name: lambda name=name: save(name) for name in SAVE if name in paths}
    compare("save", saves, harness.remove, partial(harness.direct_io, memory=memory, write=True))
    restores = {name: lambda name=name: RESTORE[name](paths[name], target) for name in RESTORE if name in paths}
    compare("restore, cold", restores, harness.make_cold, partial(harness.direct_io, memory=memory, write=False))
    floor = partial(copy_and_hash, memory=torch.ones(len(memory), dtype=torch.uint8).numpy())  # pages like a model's
    compare("restore, warm", restores, harness.make_warm, floor, f"{BARE} copy and hash")
    loads = {
        US: lambda: tk.load(paths[US]),
        "safetensors": lambda: [
            tensor.clone() for tensor in safetensors.torch.load_file(paths["safetensors"]).values()
        ],
        "torch.save": lambda: torch.load(paths["torch.save"]),
    }
    compare("load into new memory, warm", loads, harness.make_warm)
    for path in paths.values():
        harness.remove(path)


MEMORY = """
import sys, numpy as np, tensorkeep as tk
def status(key):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(key)) / 1024
state = {"plain": np.ones(int(sys.argv[2]), "u1"), "strided": np.ones((int(sys.argv[2]) >> 14, 4096), "f4").T}
before = status("VmRSS")
tk.save(sys.argv[1], state)
tk.restore(sys.argv[1], state)
print(round(status("VmHWM") - before))
"""
IMPORT = """
import time, numpy
start = time.perf_counter()
from tensorkeep import save, load
print((time.perf_counter() - start) * 1000)
"""


def output(code, *arguments):
    return float(subprocess.check_output([sys.executable, "-c", code, *map(str, arguments)]))


def main(parts):
    harness.heading("Saving and restoring")
    with harness.scratch() as folder:
        if "large" in parts:
            run("1.6 GB", states.transformer(), folder, with_raw=True)
        if "small" in parts:
            run("20,000 small", states.small(), folder, skip=["DCP"])  # which takes over a minute
        if "footprint" in parts:
            half = int(2e9 * harness.SCALE)
            extra = output(MEMORY, folder / "m", half)
            print(f"\nExtra memory to save and restore {2 * half / 1e9:g} GB: {extra:.0f} MB.")
            importing = sorted(output(IMPORT) for _ in range(7))[3]
            print(f"`from tensorkeep import save, load` after NumPy: {importing:.0f} ms.")


if __name__ == "__main__":
    main(sys.argv[1:] or ["large", "small", "footprint"])
