"""jax.Arrays across processes, each of which has two devices."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_same, data_files, random_array

import tensorkeep as tk

WEIGHTS = random_array((48, 24), "bfloat16")
SPECS = [P(("hosts", "chips")), P(None, "hosts"), P("chips", "hosts"), P("chips"), P()]


def put(values, spec):
    mesh = Mesh(np.array(jax.devices()).reshape(-1, 2), ("hosts", "chips"))
    return jax.make_array_from_callback(values.shape, NamedSharding(mesh, spec), values.__getitem__)


def assert_shards(array, values):
    for shard in array.addressable_shards:
        assert_same(np.asarray(shard.data), np.asarray(values[shard.index]))


def reshard(rank, folder):
    size = jax.process_count()
    state = {f"w{number}": put(WEIGHTS, spec) for number, spec in enumerate(SPECS)}
    tk.save_async(folder / f"ckpt-{size}", state | {"count": put(np.array(7, np.int32), P())}).result()
    for path in folder.glob("ckpt-*"):
        for spec in SPECS:
            sharding = put(WEIGHTS, spec).sharding
            like = dict.fromkeys(state, jax.ShapeDtypeStruct(WEIGHTS.shape, WEIGHTS.dtype, sharding=sharding))
            loaded = tk.load(path, like=like | {"count": put(np.array(0, np.int32), P())})
            assert_shards(loaded.pop("count"), np.array(7, np.int32))
            for array in loaded.values():
                assert array.sharding == sharding
                assert_shards(array, WEIGHTS)

    for total in (2, 4):
        own = {"w": put(np.zeros(24, np.float32), SPECS[0]), "key": jax.random.key(rank if total == 2 else 99)}
        for step in tk.Run(folder / f"run-{size}", every=1, group=True).steps(total, own):
            assert_shards(own["w"], np.full(24, step, np.float32))
            assert own["key"] == jax.random.key(rank)
            own["w"] = put(np.full(24, step + 1, np.float32), SPECS[0])
    if rank == 0 and size > 1:
        tk.save(folder / "alone", state["w4"])  # replicated, so it waits for no one
        with pytest.raises(TimeoutError, match="did not arrive"):
            tk.save(folder / "never", state, timeout=0.3)


def test_jax_arrays_restore_onto_any_sharding_and_process_count(on_ranks, tmp_path):
    for size in (4, 3, 1, 2):
        on_ranks(size, reshard, tmp_path, engine="jax")
    for path in tmp_path.glob("ckpt-*"):
        assert_same(tk.load(path, framework="numpy", exclude="count"), {f"w{n}": WEIGHTS for n in range(len(SPECS))})
        assert sum(file.stat().st_size for file in data_files(path)) < 8 * WEIGHTS.nbytes
