"""Reading an ONNX model's weights, beside the onnx package, which writes the files."""

import importlib.util

import numpy as np
from harness import SCALE, US, compare, heading, make_warm, scratch

import tensorkeep as tk


def model(title, count, size, folder, external=False):
    import onnx
    from onnx import helper, numpy_helper

    values, path = np.random.default_rng(0).standard_normal(size, np.float32), folder / "model.onnx"
    names = [f"layer{index}.weight" for index in range(max(1, int(count * SCALE)))]
    graph = helper.make_graph([], "weights", [], [], [numpy_helper.from_array(values, name) for name in names])
    onnx.save(helper.make_model(graph), path, save_as_external_data=external, location="model.onnx.data")
    del graph
    make_warm(folder)

    def shapes():
        return {each.name: tuple(each.dims) for each in onnx.load(path, load_external_data=False).graph.initializer}

    def arrays():
        return {each.name: numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer}

    compare(f"open, {title}", {US: lambda: tk.open(path).close(), "onnx": shapes})
    compare(f"read, {title}", {US: lambda: tk.load(path), "onnx": arrays})


def main():
    if not importlib.util.find_spec("onnx"):
        print("The ONNX benchmark needs the onnx package to write its files.")
        return
    heading("ONNX")
    with scratch() as folder:
        model(f"{500 * SCALE:,.0f} MB inline", 50, 2_500_000, folder)
        model(f"{100_000 * SCALE:,.0f} small tensors", 100_000, 64, folder)
        model(f"{500 * SCALE:,.0f} MB of external data", 50, 2_500_000, folder, external=True)


if __name__ == "__main__":
    main()
