"""Timing tensorkeep beside its peers, and printing the result as a Markdown table."""

import ctypes
import gc
import os
import shutil
import statistics
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tensorkeep.transfer import buffers

_LIBC = ctypes.CDLL(None)
US = "tensorkeep"
#: A contender whose name starts so is no peer: it does the least that the job needs, and gets a row of its own.
BARE = "a bare"
DISK = f"{BARE} direct transfer"
#: Multiplies the size of every input.
SCALE = float(os.environ.get("BENCH_SCALE", "1"))
REPEATS = int(os.environ.get("BENCH_REPEATS", "5"))


@contextmanager
def scratch():
    """A folder on the disk under test, which BENCH_DIR chooses."""
    with tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_DIR")) as folder:
        yield Path(folder)


def files(path):
    path = Path(path)
    return [file for file in (path, *path.rglob("*")) if file.is_file()]


def fsync(path):
    """What a peer must add before its save is on disk."""
    for each in (*files(path), Path(path).parent):
        descriptor = os.open(each, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def make_cold(path):
    for file in files(path):
        with open(file, "rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def make_warm(path):
    buffer = bytearray(8 << 20)
    for file in files(path):
        with open(file, "rb", buffering=0) as opened:
            while opened.readinto(buffer):
                pass


def remove(path):
    """So that no save pays for removing the one before it."""
    shutil.rmtree(path) if Path(path).is_dir() else Path(path).unlink(missing_ok=True)
    os.sync()


def aligned_noise(nbytes):
    memory = buffers.allocate(nbytes - nbytes % 4096)
    np.random.default_rng(0).random(dtype=np.float32, out=memory.view(np.float32))
    return memory


def direct_io(path, memory, write):
    """The disk's own speed: direct I/O from 16 threads on aligned memory, with no copy and no checksum."""
    chunk, nbytes = 4 << 20, len(memory)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    if write:
        os.posix_fallocate(descriptor, 0, nbytes)
    move = os.pwritev if write else os.preadv
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda at: move(descriptor, [memory[at : at + chunk]], at), range(0, nbytes, chunk)))
    os.fsync(descriptor)
    os.close(descriptor)


def measure(contenders, before=lambda name: None, repeats=REPEATS):
    """The median seconds of each function. They take turns, so that drift in the machine falls on all alike."""
    times = {name: [] for name in contenders}
    turns = deque(contenders.items())
    for _ in range(repeats):
        turns.rotate()  # going first has its costs, such as touching memory that has lain idle
        for name, function in turns:
            before(name)
            gc.collect()
            _LIBC.malloc_trim(0)  # or whoever came second would find the pages that the first had faulted in
            start = time.perf_counter()
            result = function()
            times[name].append(time.perf_counter() - start)
            del result
    return {name: statistics.median(each) for name, each in times.items()}


def heading(title):
    print(f"\n### {title}\n\n| Work | tensorkeep, ms | Peers, ms | Best peer / tensorkeep |\n|---|---:|---|---:|")


def _ms(seconds):
    return f"{seconds * 1000:,.0f}" if seconds >= 0.01 else f"{seconds * 1000:.2g}"


def report(work, seconds):
    """A ratio above 1 means that tensorkeep is faster."""
    bare = {name: value for name, value in seconds.items() if name.startswith(BARE)}
    if len(seconds) > len(bare) + 1 or not bare:
        _row(work, {name: value for name, value in seconds.items() if name not in bare})
    if bare:
        _row(f"{work}, beside the least that it takes", {US: seconds[US], **bare})


def _row(work, seconds):
    peers = sorted((value, name) for name, value in seconds.items() if name != US)
    listed = ", ".join(f"{name} {_ms(value)}" for value, name in peers)
    ratio = f"{peers[0][0] / seconds[US]:.2f}" if peers else ""
    print(f"| {work} | {_ms(seconds[US])} | {listed} | {ratio} |", flush=True)


def compare(work, contenders, before=lambda name: None, repeats=REPEATS):
    """Time and report. `contenders` maps names, one of them US, to functions; `before(name)` is not timed."""
    seconds = measure(contenders, before, repeats)
    report(work, seconds)
    return seconds
