"""Real Caffe2 reads what we write, and the other way round. To run these tests:

python3.8 -m venv DIR && DIR/bin/pip install torch==1.10.2 'protobuf<3.21' 'numpy<1.24' future six
CAFFE2_PYTHON=DIR/bin/python pytest tests/originals/test_caffe2.py

That build has only minidb. The records in LMDB and LevelDB are the same, as tests/formats shows.
"""

import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import DATA, random_array

import tensorkeep as tk

PYTHON = os.environ.get("CAFFE2_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="CAFFE2_PYTHON does not name a Python with Caffe2")
DTYPES = ["bool", "uint8", "int8", "uint16", "int16", "int32", "int64", "float16", "float32", "float64"]


def caffe2(*calls):
    """What the workspace holds after each call of a function in caffe2_side.py."""
    request = pickle.dumps([[str(part) if isinstance(part, Path) else part for part in call] for call in calls], 4)
    program = [PYTHON, "-I", Path(__file__).with_name("caffe2_side.py")]
    result = subprocess.run(program, input=request, capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr.decode()
    return pickle.loads(result.stdout)


def plain(state):
    return {
        name: (array.dtype.name, array.shape, array.ravel().tolist() if array.dtype == object else array.tobytes())
        for name, array in state.items()
    }


@pytest.fixture
def state():
    state = {f"{d}{shape}": random_array(shape, d) for d in DTYPES for shape in [(), (2, 0), (5, 7), (400, 300)]}
    return state | {"text": np.array([b"", b"\xff\0", *[b"word"] * 9000], object), "é": np.ones(1_200_000, "float32")}


def test_caffe2_loads_every_dtype_in_chunks_of_any_size(state, tmp_path):
    sizes = [0, 999, 1_000_000]
    for size in sizes:
        tk.save(tmp_path / f"{size}.minidb", {**state, "note": "é", "step": 7}, chunk_size=size)
    for blobs in caffe2(*[("load", tmp_path / f"{size}.minidb") for size in sizes]):
        assert blobs == {**plain({**state, "step": np.array(7)}), "note": "é".encode()}


def test_we_load_every_dtype_that_caffe2_saves(state, tmp_path):
    tk.save(tmp_path / "ours.minidb", state)
    sizes = [0, -1, 999]
    caffe2(*[("copy", tmp_path / "ours.minidb", tmp_path / str(size), False, size) for size in sizes])
    for size in sizes:
        assert plain(tk.load(tmp_path / str(size))) == plain(state)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_a_float_tensor_is_saved_byte_for_byte_as_caffe2_saves_it(bfloat16, tmp_path):
    state = {"w": np.nan_to_num(random_array((300, 700)))}
    tk.save(tmp_path / "source.minidb", state)
    tk.save(tmp_path / "ours.minidb", state, bfloat16=bfloat16)
    caffe2(("copy", tmp_path / "source.minidb", tmp_path / "theirs.minidb", bfloat16))
    assert (tmp_path / "ours.minidb").read_bytes() == (tmp_path / "theirs.minidb").read_bytes()


def test_caffe2_finds_the_same_blobs_in_a_database_that_we_rewrote(tmp_path):
    caffe2(("write_others", tmp_path / "others.minidb"))
    originals = [*sorted((DATA / "caffe2").glob("minidb_*/*.m*")), tmp_path / "others.minidb"]
    copies = [tmp_path / f"{number}.minidb" for number in range(len(originals))]
    for original, copy in zip(originals, copies):
        with tk.open(original) as checkpoint:
            tk.save(copy, checkpoint)
    blobs = caffe2(*[("load", path) for path in (*originals, *copies)])
    assert blobs[len(copies) :] == blobs[: len(copies)]


def test_a_net_reads_as_caffe2_runs_it(tmp_path):
    floats = np.random.default_rng(0).standard_normal(200_000).tolist()
    integers = random_array(200_000, "int64").tolist()
    operators = [
        ("GivenTensorFill", "w", {"shape": [2], "values": [1.0, 2.0]}),
        ("GivenTensorFill", "w", {"shape": [400, 500], "values": floats}),
        ("GivenTensorFill", "named", {"shape": [2], "values": [1.0, 0.1], "dtype": "double"}),
        ("GivenTensorFill", "empty", {"shape": [0], "values": []}),
        ("GivenTensorInt64Fill", "long", {"shape": [200_000], "values": integers}),
        ("GivenTensorInt16Fill", "short", {"shape": [200_000], "values": [n >> 48 for n in integers]}),
        ("GivenTensorBoolFill", "bool", {"shape": [200_000], "values": [n > 0 for n in integers]}),
        ("GivenTensorStringFill", "text", {"shape": [3000], "values": [str(n) for n in integers[:3000]]}),
        ("ConstantFill", "zeros", {"shape": [2, 2]}),
        ("ConstantFill", "inferred", {"shape": [2], "value": -3}),
        ("ConstantFill", "typed", {"shape": [2], "value": 3, "dtype": 6}),
        ("ConstantFill", "words", {"shape": [2], "value": "a", "dtype": 4}),
    ]
    (blobs,) = caffe2(("write_net", tmp_path / "init_net.pb", operators))
    assert plain(tk.load(tmp_path / "init_net.pb")) == blobs
