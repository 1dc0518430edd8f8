"""TensorFlow's formats beside TensorFlow: open, read and write in a warm process, and a cold start."""

import compileall
import os
import subprocess
import sys

import numpy as np
from harness import REPEATS, SCALE, US, compare, fsync, heading, make_cold, remove, scratch

import tensorkeep as tk

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
try:
    import tensorflow as tf
except ImportError:
    tf = None

TF = "TensorFlow"
FIRST_TENSOR = {
    US: "import sys, tensorkeep as tk; tk.open(sys.argv[1])[sys.argv[2]].read()",
    TF: "import sys, tensorflow as tf; tf.train.load_checkpoint(sys.argv[1]).get_tensor(sys.argv[2])",
}


def arrays(count, size, dtype):
    values = np.random.default_rng(0).standard_normal(size + count, np.float32).astype(dtype)
    return {f"layer_{index:06d}/kernel": values[index : index + size].copy() for index in range(count)}


def installed(contenders):
    return {name: function for name, function in contenders.items() if tf or name != TF}


def checkpoint_format(format, label, state, folder, cold=False):
    tk.loads(tk.dumps({}, "tf-v1"))  # so that no row pays for imports
    names, ours, theirs = list(state), folder / "ours", folder / "theirs"
    path = str((theirs if tf else ours) / "model")
    if tf:
        tensors = [tf.constant(array) for array in state.values()]
        keys, whole, kinds = tf.constant(names), tf.constant([""] * len(names)), [each.dtype for each in tensors]

    def save():
        theirs.mkdir()
        if format == "tf-v1":
            tf.raw_ops.Save(filename=path, tensor_names=keys, data=tensors)
        else:
            tf.raw_ops.SaveV2(prefix=path, tensor_names=keys, shape_and_slices=whole, tensors=tensors)
        fsync(theirs)

    def restore():
        return tf.raw_ops.RestoreV2(prefix=path, tensor_names=keys, shape_and_slices=whole, dtypes=kinds)

    def reader():
        opened = tf.train.load_checkpoint(path)
        return [opened.get_tensor(name) for name in names]

    writers = {US: lambda: tk.save(ours / "model", state, format=format), TF: save}
    compare(f"{format} write, {label}", installed(writers), lambda name: remove(ours if name == US else theirs))
    openers = {US: lambda: list(tk.open(path)), TF: lambda: tf.train.list_variables(path)}
    compare(f"{format} open, {label}", installed(openers))
    readers = installed({US: lambda: tk.load(path), TF: restore})
    if tf and (format == "tf-v2" or kinds[0] != tf.float16):  # its Python reader refuses float16 in V1
        readers["tf.train.load_checkpoint"] = reader
    compare(f"{format} read, {label}", readers)
    if cold:
        compare(f"{format} read, cache cold, {label}", readers, lambda name: make_cold(folder))
        starts = {
            name: lambda code=code: subprocess.run([sys.executable, "-c", code, path, names[0]], check=True)
            for name, code in installed(FIRST_TENSOR).items()
        }
        compare(f"{format} new process to first tensor", starts, repeats=max(1, REPEATS // 2))
    remove(ours)
    remove(theirs)


def graph(label, state, path):
    definition = tf.compat.v1.GraphDef()
    for name, array in state.items():
        definition.node.add(name=name, op="Const").attr["value"].tensor.CopyFrom(tf.make_tensor_proto(array))
    path.write_bytes(definition.SerializeToString())
    del definition

    def parse():
        return tf.compat.v1.GraphDef.FromString(path.read_bytes())

    def read():
        return {node.name: tf.make_ndarray(node.attr["value"].tensor) for node in parse().node}

    compare(f"tf-graph open, {label}", {US: lambda: list(tk.open(path)), TF: lambda: [n.name for n in parse().node]})
    compare(f"tf-graph read, {label}", {US: lambda: tk.load(path), TF: read})
    remove(path)


def wire_format(label, state, path):
    """Its own library is C++ that is not packaged, so there is no peer."""
    compare(f"fcp-v1 write, {label}", {US: lambda: tk.save(path, state)}, lambda name: remove(path))
    compare(f"fcp-v1 open, {label}", {US: lambda: list(tk.open(path))})
    compare(f"fcp-v1 read, {label}", {US: lambda: tk.load(path)})
    remove(path)


def main():
    compileall.compile_dir(tk.__path__[0], quiet=1)  # as an installation does
    heading("TensorFlow")
    large, small, halves = max(1, int(100 * SCALE)), max(40, int(20_000 * SCALE)), max(1, int(10 * SCALE))
    with scratch() as folder:
        for label, state, formats in (
            (f"{5 * large} MB in {large} tensors", arrays(large, 1_250_000, np.float32), ("tf-v2", "tf-v1")),
            (f"{small:,} tensors of 1 KB", arrays(small, 256, np.float32), ("tf-v2",)),
        ):
            for format in formats:
                checkpoint_format(format, label, state, folder, cold=len(formats) > 1)
            if tf:
                graph(label, state, folder / "frozen.pb")
            wire_format(label, state, folder / "update.fcp")
        checkpoint_format("tf-v2", f"one tensor of {5 * large} MB", arrays(1, 1_250_000 * large, np.float32), folder)
        # Fewer, because the time that TensorFlow takes to restore V1 grows with the square of their number.
        checkpoint_format("tf-v1", f"{small // 40:,} tensors of 1 KB", arrays(small // 40, 256, np.float32), folder)
        checkpoint_format("tf-v1", f"{5 * halves} MB of float16", arrays(halves, 2_500_000, np.float16), folder)


if __name__ == "__main__":
    main()
