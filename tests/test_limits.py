"""Input past each limit that the docs state is refused, within a little memory and a little time."""

import io
import json
import os
import pickle
import re
import struct
import sys
import zipfile

import h5py
import pytest
import zstandard
from samples import graph_def
from support import python

import tensorkeep as tk
from tensorkeep.formats.containers.protobuf import delimited, integer
from tensorkeep.formats.native import manifest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce RLIMIT_AS")

# One process for each path, forked so that the imports are paid for once.
UNDER_CAPS = """
    import json, os, resource, sys
    import h5py, tensorkeep as tk, tensorkeep.api.loading

    for path in sys.argv[1:]:
        if os.fork():
            os.wait()
            continue
        held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (held + (400 << 20),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
        try:
            tk.load(path, framework="numpy")
            outcome = "loaded"
        except Exception as error:
            outcome = f"{'refused' if isinstance(error, tk.CheckpointError) else type(error).__name__}: {error}"
        print(json.dumps([path, outcome]), flush=True)
        os._exit(0)
"""


def nested(depth, inner=0, wrap=lambda inner: [inner]):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def sparse(head, size):
    """A file that is as long as it claims to be, and takes no room."""

    def write(path):
        path.write_bytes(head)
        os.truncate(path, size)

    return write


def native(**fields):
    def write(path):
        path.mkdir()
        empty = {"metadata": {}, "extras": {}, "files": [], "origins": [], "tree": {}, "tensors": []}
        (path / manifest.NAME).write_bytes(manifest.encode(manifest.Manifest(**empty | fields), path))

    return write


def safetensors(header):
    return struct.pack("<Q", len(header)) + header


def npy(header):
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(header)) + header


def torch(pickled, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(out := io.BytesIO(), "w", method) as archive:
        archive.writestr("m/data.pkl", pickled)
        archive.writestr("m/version", "3")
    return out.getvalue()


def torch_views(path):
    import torch

    torch.save(torch.ones(1).expand(1 << 40), path)


def dcp(paths):
    def write(path):
        from torch.distributed.checkpoint import metadata as dcp

        empty = dcp.TensorStorageMetadata(dcp.TensorProperties(), (0,), [])
        names = {str(number): each for number, each in enumerate(paths)}
        path.mkdir()
        (path / "__0_0.distcp").touch()
        (path / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(dict.fromkeys(names, empty), names, {})))

    return write


def gguf(value, tensors=0):
    head = b"GGUF" + struct.pack("<IQQQ", 3, tensors, 1, 1) + b"k" + value
    return sparse(head, 1 << 30)


def hdf5(name, **options):
    def write(path):
        with h5py.File(path, "w") as file:
            file.create_dataset(name, dtype="f4", **options)

    return write


def orbax(depth=1, chunk=None, **array):
    def write(path):
        keys = [{"key": "w", "key_type": 2}] * depth
        leaf = {"key_metadata": keys, "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False}}
        (path / "w").mkdir(parents=True)
        (path / "_METADATA").write_text(json.dumps({"tree_metadata": {"w": leaf}, "use_zarr3": False}))
        (path / "w/.zarray").write_text(json.dumps(ZARR | array))
        if chunk:
            (path / "w/0").write_bytes(zstandard.compress(chunk))

    return write


def onnx_graphs(depth):
    return integer(1, 8) + delimited(7, nested(depth, b"", lambda g: delimited(1, delimited(5, delimited(6, g)))))


def constant_fill(count):
    shape = delimited(1, b"shape") + integer(6, count)
    return delimited(2, delimited(2, b"w") + delimited(4, b"ConstantFill") + delimited(5, shape))


def tfjs(shape):
    weight = {"name": "w", "dtype": "float32", "shape": shape}
    return json.dumps({"weightsManifest": [{"paths": [], "weights": [weight]}]}).encode()


ZARR = {"zarr_format": 2, "dtype": "<f4", "order": "C", "compressor": {"id": "zstd"}, "filters": None, "fill_value": 0}
DEEP = b"[" * 100_000 + b"]" * 100_000
DOUBLING = nested(60, "x", lambda inner: [inner, inner])
#: A file's name; its bytes, or what writes it; and what the refusal says.
CASES = {
    "nesting": (native(tree=nested(300)), "100 levels"),
    "nesting in a long list": (native(tree=[0] * 200 + [nested(600)]), "100 levels"),
    "nesting in a long dict": (native(metadata={str(n): nested(n) for n in range(300)}), "100 levels"),
    "index.safetensors.index.json": (
        sparse(b'{"weight_map": {"w": "a.safetensors"', 2 << 30),
        "limit of 1,073,741,824",
    ),
    "nesting.safetensors.index.json": (
        b'{"weight_map": {"w": "a.safetensors"}, "metadata": {"a": %b}}' % DEEP,
        "depth",
    ),
    "header.safetensors": (sparse(struct.pack("<Q", 1 << 30) + b'{"', 2 << 30), "limit of 100,000,000"),
    "nesting.safetensors": (safetensors(b'{"__metadata__": {"a": %b}}' % DEEP), "depth"),
    "axes.safetensors": (
        safetensors(b'{"w": {"dtype": "U8", "shape": %a, "data_offsets": [0, 0]}}' % ([0] * 65)),
        "impossible shape",
    ),
    "header.npy": (sparse(b"\x93NUMPY\2\0" + struct.pack("<I", 1 << 30), 2 << 30), "262,144"),
    "nesting.npy": (npy(DEEP), "malformed"),
    "signs.npy": (npy(b"-" * 100_000 + b"1"), "malformed"),
    "shape.npy": (npy(b"{'descr': '<f4', 'fortran_order': False, 'shape': (1099511627776,)}"), "truncated"),
    "nesting.pt": (torch(b"\x80\2" + b"]" * 100_000 + b"a" * 99_999 + b"."), "100 levels"),
    "tuples as a key.pt": (torch(b"\x80\2})" + b"\x85" * 500_000 + b"Ns."), "100 levels"),
    "cycle.pt": (torch(b"\x80\2]q\0h\0a."), "contains itself"),
    "references.pt": (torch(pickle.dumps(DOUBLING)), "expand to more than"),
    "views.pt": (torch_views, "views expand"),
    "inflation.pt": (torch(b"\x80\2" + b"N0" * (5 << 20) + b"N.", zipfile.ZIP_DEFLATED), "limit of 100 times"),
    "integer.pt": (torch(pickle.dumps(1 << 600_000)), "limit of 65,536"),
    "key.pt": (torch(pickle.dumps({1 << 10_001: 0})), "key"),
    "dcp nesting": (dcp([("a",) * 101]), "path is impossible"),
    "dcp gaps": (dcp([(str(number), *[999] * 98) for number in range(1000)]), "gaps"),
    "count.gguf": (gguf(b"", tensors=1 << 25), "limit of 16,777,216"),
    "array.gguf": (gguf(struct.pack("<IIQ", 9, 0, 1 << 25)), "limit of 16,777,216"),
    "text.gguf": (gguf(struct.pack("<IQ", 8, 1 << 29)), "limit of 268,435,456"),
    "nesting.gguf": (gguf(struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 10_000), "8 deep"),
    "nesting.h5": (hdf5("a/" * 102 + "w", shape=(1,)), "100 deep"),
    "expansion.h5": (hdf5("w", shape=(1 << 40,), chunks=(1024,)), "more than the file can hold"),
    "nesting.msgpack": (b"\x81\xa1a" * 100_000 + b"\0", "100 deep"),
    "count.msgpack": (b"\x81\xa1a\xdd\xff\xff\xff\xff\0", "truncated"),
    "orbax nesting": (orbax(101), "100 deep"),
    "orbax absent chunks": (orbax(shape=[1 << 40], chunks=[1 << 20]), "missing"),
    "orbax chunk size": (orbax(shape=[1], chunks=[1 << 40]), "impossible chunks"),
    "orbax expansion": (orbax(shape=[1], chunks=[1 << 32], chunk=bytes(4)), "too short"),
    "nesting.onnx": (onnx_graphs(1000), "64 deep"),
    "graph fill.pb": (graph_def(1 << 31, [1]), "limit of 4,294,967,296"),
    "graph fills.pb": (b"".join(graph_def(1 << 28, [1], b"w%d" % n) for n in range(5)), "limit of 4,294,967,296"),
    "net fill.pb": (constant_fill(1 << 29), "limit of 268,435,456"),
    "shape model.json": (tfjs([1 << 40]), "'w'"),
    "nesting model.json": (b'{"weightsManifest": [], "modelTopology": {"a": %b}}' % DEEP, "depth"),
    "nesting.ckpt": (b"variables: " + DEEP, "limit of 100|nesting depth"),
    "alias.ckpt": (b"variables: {a: &x {shape: [], data: eJw=}, b: *x}", "alias"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for name, (contents, _) in CASES.items():
        contents(folder / name) if callable(contents) else (folder / name).write_bytes(contents)
    return dict(map(json.loads, python(UNDER_CAPS, *CASES, cwd=folder).stdout.splitlines()))


@pytest.mark.parametrize("name", CASES)
def test_input_past_a_limit_is_refused_in_little_memory_and_time(outcomes, name):
    outcome = outcomes.get(name, "killed for its time, or crashed")
    assert outcome.startswith("refused") and re.search(CASES[name][1], outcome.replace(name, "")), outcome


def test_an_absent_orbax_chunk_costs_no_more_than_the_part_of_it_that_is_in_the_array(tmp_path):
    orbax(shape=[1], chunks=[1 << 32])(tmp_path / "m")
    assert json.loads(python(UNDER_CAPS, tmp_path / "m").stdout)[1] == "loaded"


@pytest.mark.parametrize("width", [1, 200])
def test_the_deepest_tree_that_can_be_saved_loads(path, width):
    for depth in range(95, 400, 5):
        state = [0] * width + [nested(depth)]
        try:
            tk.save(path, state)
        except tk.UnsupportedError:
            assert depth >= 100
        else:
            assert tk.load(path) == state
