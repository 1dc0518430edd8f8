"""Orbax, Flax, Keras and GGUF files, opened and read beside the libraries that wrote them. None is written here."""

import importlib.util
import io
import zipfile

import numpy as np
from harness import SCALE, US, compare, heading, make_warm, remove, scratch

import tensorkeep as tk


def inputs(small):
    """Weights as a model has them, and then many small tensors."""
    generator = np.random.default_rng(0)
    large = {f"w{at}": generator.standard_normal((1024, 2048), "float32") for at in range(max(1, int(48 * SCALE)))}
    yield f"{sum(array.nbytes for array in large.values()) / 1e6:,.0f} MB", large
    del large
    count = max(1, int(small * SCALE))
    yield f"{count:,} small tensors", {f"w{at}": generator.standard_normal((2, 32), "float32") for at in range(count)}


def shapes(path):
    with tk.open(path) as checkpoint:
        return [tensor.shape for tensor in checkpoint.values()]


def versus(what, path, peer, list_shapes, load):
    make_warm(path)
    compare(f"{what}: open", {US: lambda: shapes(path), peer: list_shapes})
    compare(f"{what}: read", {US: lambda: tk.load(path), peer: load})
    remove(path)


def orbax(path):
    import orbax.checkpoint as ocp

    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as peer:
        for size, arrays in inputs(1000):
            peer.save(path, arrays)
            versus(f"Orbax, {size}", path, "orbax", lambda: peer.metadata(path), lambda: peer.restore(path))


def flax(path):
    from flax import serialization

    def restore():
        return serialization.msgpack_restore(path.read_bytes())

    for size, arrays in inputs(20_000):
        path.write_bytes(serialization.msgpack_serialize(arrays))
        versus(f"Flax, {size}", path, "flax", restore, restore)


def h5py(path):
    import h5py

    def each(source, function):
        with h5py.File(source) as file:
            return [function(dataset) for dataset in file.values()]

    def each_in_archive(function):
        with zipfile.ZipFile(archive) as opened, opened.open("model.weights.h5") as member:
            # Keras unpacks the member before it reads it, since h5py seeks and zipfile cannot.
            return each(io.BytesIO(member.read()), function)

    archive = path.with_suffix(".keras")
    for size, arrays in inputs(5000):
        with h5py.File(path, "w") as file:
            file.update(arrays)
        with zipfile.ZipFile(archive, "w") as opened:
            opened.write(path, "model.weights.h5")
        versus(f".h5, {size}", path, "h5py", lambda: each(path, np.shape), lambda: each(path, np.array))
        versus(f".keras, {size}", archive, "h5py", lambda: each_in_archive(np.shape), lambda: each_in_archive(np.array))


def gguf(path):
    import gguf

    def restore():
        # Copies, as tensorkeep's arrays are: a view of the reader's map would time nothing.
        tensors = gguf.GGUFReader(path).tensors
        return [np.require(gguf.dequantize(tensor.data, tensor.tensor_type), requirements="W") for tensor in tensors]

    for size, arrays in inputs(5000):
        for type in (gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.Q4_0):
            writer = gguf.GGUFWriter(path, "llama")
            writer.add_token_list([f"token{at}" for at in range(max(1, int(32_000 * SCALE)))])
            for name, array in arrays.items():
                writer.add_tensor(name, gguf.quantize(array, type), raw_dtype=type)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
            versus(f"GGUF {type.name}, {size}", path, "gguf", lambda: gguf.GGUFReader(path), restore)


def main():
    heading("Orbax, Flax, Keras and GGUF, from a warm cache")
    with scratch() as folder:
        for benchmark in (orbax, flax, h5py, gguf):
            if importlib.util.find_spec(benchmark.__name__):  # each is named for the library that it needs
                benchmark(folder / benchmark.__name__)


if __name__ == "__main__":
    main()
