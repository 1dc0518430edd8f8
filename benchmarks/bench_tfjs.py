"""TF.js models beside TF.js in a warm Node process, and TensorStream checkpoints, which have no peer here.

TFJS_NODE_MODULES names a node_modules with @tensorflow/tfjs and @tensorflow/tfjs-node.
"""

import json
import os
import statistics
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from harness import REPEATS, SCALE, US, heading, make_cold, make_warm, measure, remove, report, scratch

import tensorkeep as tk


@contextmanager
def node():
    """A function that has TF.js do one piece of work and returns its seconds, or None without TF.js."""
    if not (modules := os.environ.get("TFJS_NODE_MODULES")):
        yield None
        return
    command = ["node", "--expose-gc", Path(__file__).with_suffix(".js")]
    environment = {**os.environ, "NODE_PATH": os.path.abspath(modules)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as child:

        def ask(work, path):
            print(json.dumps([work, str(path)]), file=child.stdin, flush=True)
            return float(child.stdout.readline())

        yield ask


def row(title, ours, before, theirs=None, repeats=REPEATS):
    """Like `compare`, but Node times itself, so that it is not charged for the pipe or its garbage collection."""
    times = {}
    for _ in range(repeats):
        times.setdefault(US, []).append(measure({US: ours}, lambda _: before(), 1)[US])
        if theirs:
            before()
            times.setdefault("TF.js", []).append(theirs())
    report(title, {name: statistics.median(each) for name, each in times.items()})


def weights(count, size):
    values = np.random.default_rng(0).standard_normal(size, np.float32)
    return {f"layer_{number}/kernel": values + number for number in range(count)}


def tfjs(title, state, folder, ask, rows, **options):
    head = folder / "model.json"

    def peer(work, path):
        return ask and (lambda: ask(work, path))

    def save():
        tk.save(head, state, **options)

    # TF.js writes neither shards nor quantized weights.
    writes = ask and not options
    if writes:
        save()
        ask("hold", head)
    row(f"write {title}", save, lambda: remove(folder), writes and peer("write", folder))
    if writes:
        remove(folder)
        save()
    make_warm(folder)
    if "open" in rows:
        row(f"open {title}", lambda: tk.open(head).close(), lambda: None, peer("open", head))
    row(f"read {title}", lambda: tk.load(head), lambda: None, peer("read", head))
    if "cold" in rows:
        row(f"read {title}, cache cold", lambda: tk.load(head), lambda: make_cold(folder), peer("read", head))
    remove(folder)


def tensorstream(title, state, folder):
    row(f"write {title}", lambda: tk.save(folder, state, format="tensorstream"), lambda: remove(folder), repeats=1)
    make_warm(folder)
    row(f"open {title}", lambda: tk.open(folder).close(), lambda: None, repeats=1)
    row(f"read {title}", lambda: tk.load(folder), lambda: None, repeats=1)
    remove(folder)


def main():
    large, small = weights(50, int(2_500_000 * SCALE)), weights(int(20_000 * SCALE), 64)
    words = {"words": np.array([b"word%d" % number for number in range(int(200_000 * SCALE))], object)}
    size, count = f"{500 * SCALE:,.0f} MB", f"{len(small):,} small tensors"
    with scratch() as root, node() as ask:
        heading("TF.js")
        tfjs(size, large, root / "model", ask, ("open", "cold"))
        tfjs(f"{size} in 4 MiB shards", large, root / "model", ask, (), max_shard_size="4MiB")
        tfjs(f"{size} quantized to uint8", large, root / "model", ask, (), quantize="uint8")
        tfjs(count, small, root / "model", ask, ("open",))
        tfjs(f"{words['words'].size:,} strings", words, root / "model", ask, ())
        heading("TensorStream")
        tensorstream(size, large, root / "model")
        tensorstream(count, small, root / "model")


if __name__ == "__main__":
    main()
