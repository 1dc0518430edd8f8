"""Real TF.js reads what we write. To run these tests:

npm install --ignore-scripts --prefix DIR @tensorflow/tfjs@4.22.0 @tensorflow/tfjs-node@4.22.0
TFJS_NODE_MODULES=DIR/node_modules pytest tests/originals/test_tfjs.py
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import DATA, random_array

import tensorkeep as tk

MODULES = os.environ.get("TFJS_NODE_MODULES")
pytestmark = pytest.mark.skipif(not MODULES, reason="TFJS_NODE_MODULES does not name an installation of TF.js")


def tfjs(command, *arguments):
    program = ["node", Path(__file__).with_name("tfjs.js"), command, *arguments]
    environment = {**os.environ, "NODE_PATH": os.path.abspath(MODULES)}
    result = subprocess.run(program, capture_output=True, encoding="utf-8", env=environment, timeout=120)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def read(*saves):
    return tfjs("read", *(json.dumps(info.paths) for info in saves))


def described(state):
    return {
        name: {
            "dtype": "string" if array.dtype == object else array.dtype.name,
            "shape": list(array.shape),
            "data": [item.hex() for item in array.flat] if array.dtype == object else array.tobytes().hex(),
        }
        for name, array in state.items()
    }


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_tfjs_reads_every_dtype_in_one_file_or_in_shards(tmp_path):
    state = {
        "flags": random_array(5, "bool"),
        "words": np.array([[b"", b"\xff"], ["é".encode(), b"b"]], object),
        "w/é": normal(30, 7),
        "ints": random_array(9, "int32"),
        "spectrum": normal(3, 4).view(np.complex64),
        "scalar": np.array(1.5, np.float32),
        "empty": np.zeros((0, 2), np.float32),
    }
    saves = [tk.save(tmp_path / str(most), state, format="tfjs", max_shard_size=most) for most in (None, 101)]
    tk.save(tmp_path / "again", {"old": 1}, format="tfjs")
    saves.append(tk.save(tmp_path / "again", state, format="tfjs"))
    assert [result["weights"] for result in read(*saves)] == [described(state)] * 3


def test_tfjs_decodes_our_quantizations_to_the_same_bits_and_reports_the_same_sizes(tmp_path):
    state = {"w": normal(140_000), "tiny": normal(50) * 1e-5, "positive": normal(9) + 100, "same": np.float32([2, 2])}
    numbers = [1.0, -0.0, 100.0, 0.1, 1e-6, 1.5e-7, 1e16, 1.2345e20, 1e21, -2.5e300, 5e-324]
    metadata = {"modelTopology": {"é\n\x7f😀": numbers}, "userDefinedMetadata": {"a": [1]}}
    saves = [
        tk.save(tmp_path / kind, state, format="tfjs", quantize=kind, metadata=metadata)
        for kind in ("uint8", "uint16", "float16")
    ]
    for info, result in zip(saves, read(*saves), strict=True):
        assert result["weights"] == described(tk.load(info.path))
        assert result["userDefinedMetadata"] == {"a": [1]}
        theirs = [result["info"][key] for key in ("modelTopologyBytes", "weightSpecsBytes", "weightDataBytes")]
        assert [info.topology_bytes, info.weight_specs_bytes, info.weight_data_bytes] == theirs


def test_tfjs_reads_a_binary_topology_and_its_manifest(tmp_path):
    state = {"w": normal(4)}
    (result,) = read(tk.save(tmp_path, state, format="tfjs", metadata={"modelTopology": b"\n\xff", "more": 1}))
    assert (result["modelTopology"], result["weights"]) == ("0aff", described(state))


@pytest.mark.parametrize(("case", "command"), [("layers_training", "train"), ("graph_model", "graph")])
def test_a_rewritten_model_runs_and_trains_on_like_the_original(case, command, tmp_path):
    with tk.open(DATA / "tfjs" / case) as original:
        tk.save(tmp_path, original, format="tfjs", max_shard_size=100)
    theirs, ours = tfjs(command, DATA / "tfjs" / case / "model.json", tmp_path / "model.json")
    assert ours == theirs
