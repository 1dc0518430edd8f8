import random

import flax.linen as nn
import jax
import ml_dtypes
import msgpack
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState
from support import assert_same, bits, random_array

import tensorkeep as tk

DTYPES = ["bool", "uint8", "int64", "float16", "float64", "complex64", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]


def test_a_file_loads_as_flax_restores_it(tmp_path):
    tree = {
        "arrays": {str(np.dtype(dtype)): random_array((3, 5), dtype) for dtype in DTYPES},
        "sizes": {str(n): random_array((n,), "uint8", n) for n in (0, 1, 3, 4, 200, 300, 70_000)},
        "same length, other shape": [random_array((2, 6)), random_array((6, 2)), random_array((6, 2), "int32")],
        "scalars": [np.array(1.5, "float32"), np.float32(2), np.int8(-3), 1 + 2j, None, True, 0.1, b"\xff"],
        "ints": [0, 127, 128, -1, -32, -33, 70_000, -70_000, 2**40, -(2**40), 2**64 - 1],
        "texts": ["", "é" * 20, "x" * 300, "y" * 70_000],
        "wide": {f"key/{at}": at for at in range(20)},
        "int keys": {1: "a"},
        "empty": {},
    }
    data = serialization.msgpack_serialize(tree)
    (tmp_path / "no extension").write_bytes(data)
    assert_same(tk.load(tmp_path / "no extension"), serialization.msgpack_restore(data))


@pytest.mark.parametrize("tree", [np.arange(4.0), {"step": 3}, {"a": "x" * 9000, "b": np.ones(2)}])
def test_a_file_is_recognised_wherever_its_arrays_are(tree):
    assert_same(tk.loads(serialization.to_bytes(tree)), tree)


def test_a_chunked_array_reads_whole_and_by_slices(monkeypatch, tmp_path):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 100)
    array = random_array((7, 11, 3))
    (tmp_path / "m.msgpack").write_bytes(serialization.to_bytes({"layer": {"w": array}}))
    with tk.open(tmp_path / "m.msgpack") as checkpoint:
        assert list(checkpoint.leaves) == ["layer/w"]
        assert bits(checkpoint["layer/w"].read()) == bits(array)
        assert bits(checkpoint["layer/w"][2:5, 3:]) == bits(array[2:5, 3:])


def test_opening_skips_the_arrays(monkeypatch, tmp_path):
    from tensorkeep.stores.local.reader import LocalFile

    (tmp_path / "m.msgpack").write_bytes(serialization.to_bytes([np.zeros(1 << 20, "float32")] * 4))
    counts, read_into = [], LocalFile.read_into
    monkeypatch.setattr(LocalFile, "read_into", lambda f, at, out: (counts.append(len(out)), read_into(f, at, out)))
    with tk.open(tmp_path / "m.msgpack") as checkpoint:
        assert len(checkpoint) == 4
    assert sum(counts) < 200_000


def test_a_train_state_resumes_in_live_objects(tmp_path):
    model, tx = nn.Dense(3), optax.chain(optax.clip(1.0), optax.adamw(0.1))

    def create(seed):
        params = model.init(jax.random.key(seed), np.ones((1, 2)))["params"]
        return TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    saved = create(0).apply_gradients(grads=create(1).params)
    (tmp_path / "state.msgpack").write_bytes(serialization.to_bytes({"state": saved}))
    holder = {"state": create(2)}
    tk.restore(tmp_path / "state.msgpack", holder)
    for got in (holder["state"], tk.load(tmp_path / "state.msgpack", like=create(3), select="state")):
        assert jax.tree.structure(got) == jax.tree.structure(saved)
        assert list(map(bits, jax.tree.leaves(got))) == list(map(bits, jax.tree.leaves(saved)))


@pytest.mark.parametrize(
    "data",
    [
        b"\x81\xa1a" * 5000 + b"\x01",
        b"\x81\xa1a\xdd\xff\xff\xff\xff",
        b"\x82\xa1a\x01\xa1a\x02",
        msgpack.packb({"a": msgpack.ExtType(1, msgpack.packb([[1 << 40], "float32", b"1234"]))}),
        msgpack.packb({"a": msgpack.ExtType(1, msgpack.packb([[1], "string", b"12345678"]))}),
        msgpack.packb({"a": 1}) + b"\0",
    ],
    ids=["deep", "long list", "repeated key", "huge shape", "objects", "trailing"],
)
def test_an_impossible_file_is_refused(data):
    with pytest.raises(tk.DamagedCheckpointError):
        tk.loads(data, format="flax")


def test_any_cut_or_flip_gives_values_or_a_checkpoint_error(monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 16)
    data = serialization.to_bytes({"a": {"w": np.ones(3, "float32"), "big": np.ones(4)}, "b": [np.int8(1), 2j, "x"]})
    generator, refused = random.Random(0), 0
    for at in range(len(data)):
        with pytest.raises(tk.CheckpointError):
            tk.loads(data[:at], format="flax")
        for mask in (255, 1 << generator.randrange(8), generator.randrange(256)):
            try:
                tk.loads(data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :], format="flax")
            except tk.CheckpointError:
                refused += 1
    assert refused > len(data)
