"""Each kind of job at one size and at ten times that: time and memory should grow no faster than the job."""

import functools
import sys
from pathlib import Path

import harness
import numpy as np
from harness import SCALE, US

import tensorkeep as tk

RANDOM = np.random.default_rng(0)
WRITABLE = ("native", "safetensors", "torch", "numpy", "tf-v1", "tf-v2", "fcp-v1", "tfjs", "caffe2", "tensorstream")


def small(count):
    return {f"block{n // 7}.part{n % 7}": RANDOM.random((1 + n % 13, 24), "f4") for n in range(count)}


def large(megabytes):
    return {f"w{n}": RANDOM.random((megabytes * 50, 1000), "f4") for n in range(5)}


#: Each input's maker, its smaller size, and the formats to try.
INPUTS = {
    "small tensors": (small, 10_000, WRITABLE),
    "MB in 5 tensors": (large, 100, WRITABLE),
    "MB, transposed": (lambda size: {name: array.T for name, array in large(size).items()}, 100, ["native"]),
    "strings": (lambda count: {"w": np.array([f"token{n}" for n in range(count)], object)}, 500_000, ["native"]),
    "plain values": (lambda count: {f"k{n}": [n, str(n), n / 7, None] for n in range(count // 4)}, 500_000, ["native"]),
}


def status(key):
    return next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if key in line)


def cost(job):
    """Seconds, and the most memory that it adds, in MB."""
    peaks = []

    def turn():
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = status("VmRSS")
        result = job()
        peaks.append(status("VmHWM") - before)
        return result

    return harness.measure({US: turn}, repeats=min(3, harness.REPEATS))[US], max(peaks) / 1000


def jobs(state, formats, folder):
    """Each is run before the next is asked for."""
    tiny = small(2)
    for format in formats:
        path, read = folder / format / "c", {"format": format}
        tk.save(path, tiny, format=format)  # imports are not the job
        tk.load(path, **read)
        yield f"{format}: save", functools.partial(tk.save, path, state, format=format)
        harness.make_warm(path.parent)
        yield f"{format}: load", functools.partial(tk.load, path, **read)
        if format == "native" and len(formats) > 1:
            yield from on_native(state, path, folder)
        harness.remove(path.parent)


def on_native(state, path, folder):
    other, target = folder / "other", folder / "target"
    tk.save(other, {name: array + 1 for name, array in state.items()})
    harness.make_warm(other)
    yield "save_async", lambda: tk.save_async(target, state).result()
    yield "save, compressed", lambda: tk.save(target, state, compress=True)
    yield "save to memory://", lambda: tk.save("memory://growth", state)
    tk.save("memory://growth", {})
    yield "verify", lambda: tk.verify(path)
    yield "diff", lambda: tk.diff(path, other)
    yield "convert to bfloat16", lambda: tk.convert(path, target, dtype="bfloat16")
    yield "average", lambda: tk.average([path, other], target)
    harness.remove(other)
    harness.remove(target)


def main(words):
    print("\n### Ten times the job\n")
    print("| Input | Work | ms | ms at 10x | Growth | MB | MB at 10x |\n|---|---|---:|---:|---:|---:|---:|")
    for label, (make, size, formats) in INPUTS.items():
        if not any(word in label for word in words or [""]):
            continue
        size, costs = max(1, round(size * SCALE)), []
        for times in (1, 10):
            with harness.scratch() as folder:
                costs.append({work: cost(job) for work, job in jobs(make(size * times), formats, folder)})
        for work, (seconds, memory) in costs[0].items():
            later, more = costs[1][work]
            times = f"{seconds * 1000:,.0f} | {later * 1000:,.0f} | {later / seconds:.1f}"
            print(f"| {size:,} {label} | {work} | {times} | {memory:,.0f} | {more:,.0f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
