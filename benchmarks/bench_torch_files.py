"""torch.save's files, torch.distributed.checkpoint and NumPy's files, each beside its own library."""

import ctypes
import subprocess
import sys
import warnings

import numpy as np
from harness import SCALE, US, compare, fsync, heading, make_cold, make_warm, remove, scratch

import tensorkeep as tk

try:
    import torch
    import torch.distributed.checkpoint as dcp
except ImportError:
    torch = None

M_MMAP_THRESHOLD = -3


def arrays(count, size):
    values = np.random.default_rng(0).random(size, np.float32)
    return {f"layers.{number}.weight": values + number for number in range(max(1, int(count)))}


def tensors(count, size):
    return {name: torch.from_numpy(array) for name, array in arrays(count, size).items()}


def label(state):
    return f"{sum(value.nbytes for value in state.values()) / 1e6:,.0f} MB in {len(state):,}"


def names(path):
    with tk.open(path) as checkpoint:
        return [(name, tensor.shape) for name, tensor in checkpoint.items()]


def writes(title, folder, suffix, state, peer, save, **options):
    """Leaves the peer's file, which is the one to read."""
    paths = {US: folder / f"ours{suffix}", peer: folder / f"theirs{suffix}"}
    contenders = {
        US: lambda: tk.save(paths[US], state, **options),
        peer: lambda: (save(paths[peer]), fsync(paths[peer])),
    }
    compare(f"{title}: write until on disk", contenders, lambda name: remove(paths[name]))
    remove(paths[US])
    return paths[peer]


def reads(title, path, contenders, cold):
    make_warm(path)
    compare(f"{title}: read", contenders)
    if cold:
        compare(f"{title}: read, cache cold", contenders, lambda _: make_cold(path))


def run(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def torch_files(folder, state, large):
    title = f".pt, {label(state)}"
    path = writes(title, folder, ".pt", state, "torch.save", lambda path: torch.save(state, path))
    reads(title, path, {US: lambda: tk.load(path), "torch.load": lambda: torch.load(path)}, large)
    compare(f"{title}: open", {US: lambda: names(path), "torch.load(mmap)": lambda: torch.load(path, mmap=True)})
    if large and len(state) > 1:
        inspect = {
            US: lambda: run("-m", "tensorkeep", "inspect", path),
            "import torch": lambda: run("-c", "import torch"),
        }
        compare(f"{title}: `inspect` in a new process", inspect)


def dcp_files(folder, state, large):
    title, path = f"DCP, {label(state)}", folder / "dcp"
    dcp.save(state, checkpoint_id=path)
    contenders = {US: lambda: tk.restore(path, state), "dcp.load": lambda: dcp.load(state, checkpoint_id=path)}
    reads(title, path, contenders, large)
    compare(f"{title}: open", {US: lambda: names(path), "read_metadata": dcp.FileSystemReader(path).read_metadata})
    remove(path)


def numpy_files(folder, state, save, large=False):
    compress = save is np.savez_compressed
    title = f".npz{', compressed' * compress}, {label(state)}"
    path = writes(title, folder, ".npz", state, "NumPy", lambda path: save(path, **state), compress=compress)
    reads(title, path, {US: lambda: tk.load(path), "NumPy": lambda: dict(np.load(path))}, large)


def main():
    # Large arrays get mappings of their own, as in a new process. On the heap, the huge pages that tensorkeep
    # asks for would outlast its arrays and go to torch.load, which does not ask, and make it four times as fast.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 4 << 20)
    warnings.filterwarnings("ignore", "torch.distributed is")
    heading("torch, DCP and NumPy files")
    with scratch() as folder:
        if torch:
            torch_files(folder, tensors(128 * SCALE, 2 << 20), large=True)
            torch_files(folder, tensors(1, int(SCALE * (128 << 20))), large=True)
            torch_files(folder, tensors(10_000 * SCALE, 256), large=False)
            dcp_files(folder, tensors(64 * SCALE, 2 << 20), large=True)
            dcp_files(folder, tensors(2000 * SCALE, 256), large=False)
        numpy_files(folder, arrays(64 * SCALE, 2 << 20), np.savez, large=True)
        numpy_files(folder, arrays(10_000 * SCALE, 256), np.savez)
        numpy_files(folder, arrays(2, int(SCALE * (4 << 20))), np.savez_compressed)
        state = arrays(1, int(SCALE * (128 << 20)))
        title, [array] = f".npy, {label(state)}", state.values()
        path = writes(title, folder, ".npy", state, "NumPy", lambda path: np.save(path, array))
        reads(title, path, {US: lambda: tk.load(path), "NumPy": lambda: np.load(path)}, cold=True)


if __name__ == "__main__":
    main()
