import json
import random
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from flax import nnx, serialization
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import assert_same, bits, python, random_array

import tensorkeep as tk
from tensorkeep.stores import locate

LAYOUTS = pytest.mark.parametrize("ocdbt, zarr3", [(True, False), (True, True), (False, False), (False, True)])


def save(path, tree, ocdbt=True, zarr3=False, **arguments):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3)) as checkpointer:
        checkpointer.save(path, args=ocp.args.PyTreeSave(tree, **arguments))
    return path


def sharded(array, *axes):
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("x", "y"))
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@LAYOUTS
def test_a_tree_loads_as_it_was_saved(tmp_path, ocdbt, zarr3):
    dtypes = ["bool", "int64", "complex64", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]
    tree = {
        "a/b": {"c.d": random_array((3,)), "é ü": "text"},
        "dtypes": [np.arange(-4, 4).astype(dtype) for dtype in dtypes],
        "empty": [None, {}, [], ()],
        "jax": [jnp.array(2.5), jnp.zeros((4, 3)), sharded(random_array((64, 32)), "x", "y")],
        "plain": [3, 0.1, True, "x"] * 3,
    }
    save(tmp_path / "c", tree, ocdbt, zarr3)
    assert_same(tk.load(tmp_path / "c"), tree)
    for file in files(tmp_path / "c"):
        locate(f"memory://{file}").write(file.read_bytes())
    assert_same(tk.load(f"memory://{tmp_path}/c"), tree)


@LAYOUTS
def test_slices_and_streams_cross_chunks(tmp_path, ocdbt, zarr3):
    array = random_array((24, 10, 6))
    save(tmp_path / "c", {"w": sharded(array, "x", "y")}, ocdbt, zarr3, save_args={"w": ocp.SaveArgs(None, None, 500)})
    with tk.open(tmp_path / "c") as checkpoint:
        tensor = checkpoint["w"]
        assert bits(tensor[3:20, 4:, 1]) == bits(array[3:20, 4:, 1])
        assert bits(np.concatenate(list(tensor.chunks(77)))) == bits(array.reshape(-1))
    tk.convert(tmp_path / "c", tmp_path / "c.safetensors")
    assert bits(tk.load(tmp_path / "c.safetensors")["w"]) == bits(array)


@pytest.mark.parametrize("zstandard", [True, False])
@pytest.mark.parametrize("axes", [(), ("x",), (None, "y"), ("x", None, "y")])
def test_large_chunks_read_the_same_with_and_without_zstandard(tmp_path, monkeypatch, zstandard, axes):
    monkeypatch.setattr("tensorkeep.formats.orbax.frames.is_available", lambda: zstandard)
    array = random_array((6, 500, 400))
    with tk.open(save(tmp_path / "c", {"w": sharded(array, *axes) if axes else array})) as checkpoint:
        assert bits(checkpoint["w"].read()) == bits(array)
        for count in (None, 30_011):
            assert bits(np.concatenate(list(checkpoint["w"].chunks(count)))) == bits(array.reshape(-1))


def test_a_chunk_of_another_size_than_its_shape_is_damage(tmp_path):
    description = save(tmp_path / "c", {"w": np.ones(4)}, ocdbt=False) / "w" / ".zarray"
    for length in (3, 5):
        description.write_text(
            json.dumps(json.loads(description.read_text()) | {"shape": [length], "chunks": [length]})
        )
        with pytest.raises(tk.DamagedCheckpointError, match="tensor 'w'"):
            tk.load(tmp_path / "c")


def test_an_index_of_several_levels_is_walked(tmp_path):
    tree = {f"layer{at:02}": random_array((at + 1,), seed=at) for at in range(30)}
    plain = save(tmp_path / "c", tree, ocdbt=False)
    config = {"max_decoded_node_bytes": 200, "max_inline_value_bytes": 40}
    store = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{plain}/", "config": config}).result()
    with ts.Transaction(atomic=True) as transaction:
        for name in tree:
            for file in files(plain / name):
                store.with_transaction(transaction)[f"{name}/{file.name}"] = file.read_bytes()
            shutil.rmtree(plain / name)
    assert ts.ocdbt.dump(store.base).result()["versions"][-1]["root_height"] > 1
    assert_same(tk.load(plain), tree)


def test_typed_keys_come_back_typed(tmp_path):
    keys = {"one": jax.random.key(1), "many": jax.random.split(jax.random.key(2, impl="rbg"), 3)}
    save(tmp_path / "c", keys)
    for got in (tk.load(tmp_path / "c"), tk.load(tmp_path / "c", like=keys)):
        assert all(got[name].dtype == key.dtype and (got[name] == key).all() for name, key in keys.items())
    assert bits(tk.load(tmp_path / "c", framework="numpy")["many"]) == bits(jax.random.key_data(keys["many"]))


def test_a_manager_opens_at_its_latest_finished_step_with_every_item(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (9, 10, 11):
            state, config = ocp.args.StandardSave({"w": np.full(2, step)}), ocp.args.JsonSave({"lr": step / 10})
            manager.save(step, args=ocp.args.Composite(state=state, config=config), custom_metadata={"by": "me"})
    unfinished = (tmp_path / "11").rename(tmp_path / "11.orbax-checkpoint-tmp")
    with tk.open(tmp_path) as checkpoint:
        assert checkpoint.metadata == {"step": 10, "by": "me"}
        assert_same(tk.load(checkpoint), {"config": {"lr": 1.0}, "state": {"w": np.full(2, 10)}})
    assert_same(tk.load(tmp_path / "9" / "state"), {"w": np.full(2, 9)})
    assert_same(tk.load(tmp_path / "9" / "state" / "_METADATA"), {"w": np.full(2, 9)})
    with pytest.raises(tk.DamagedCheckpointError, match="did not finish"):
        tk.open(unfinished)
    shutil.rmtree(tmp_path / "10" / "config")
    with pytest.raises(tk.DamagedCheckpointError, match="'config' is missing"):
        tk.open(tmp_path)


def test_a_json_item_may_hold_a_loss_that_diverged(tmp_path):
    with ocp.Checkpointer(ocp.JsonCheckpointHandler()) as checkpointer:
        checkpointer.save(tmp_path / "c", args=ocp.args.JsonSave({"loss": float("inf")}))
    assert tk.load(tmp_path / "c") == {"loss": float("inf")}


def test_a_single_item_is_the_tree_itself(tmp_path):
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"], step_prefix="checkpoint")
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        manager.save(5, args=ocp.args.StandardSave({"w": np.ones(2)}), metrics={"loss": 0.5})
    with tk.open(tmp_path) as checkpoint:
        assert list(checkpoint.leaves) == ["w"]
        assert checkpoint.metadata == {"step": 5, "metrics": {"loss": 0.5}}


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    model, tx = nn.Dense(3), optax.chain(optax.clip(1.0), optax.adamw(optax.linear_schedule(0.1, 0.0, 9)))

    def create(seed):
        params = model.init(jax.random.key(seed), np.ones((1, 2)))["params"]
        return TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    saved = create(0).apply_gradients(grads=create(1).params)
    path = save(tmp_path_factory.mktemp("orbax") / "c", {"state": saved})
    holder = {"state": create(2)}
    tk.restore(path, holder)
    return saved, [holder["state"], tk.load(path, like=create(3), select="state")]


def test_training_goes_on_from_a_restored_train_state(training):
    saved, restored = training
    expected = saved.apply_gradients(grads=saved.params)
    for got in restored:
        got = got.apply_gradients(grads=saved.params)
        assert list(map(bits, jax.tree.leaves(got))) == list(map(bits, jax.tree.leaves(expected)))


def test_empty_optax_states_keep_their_classes(training):
    saved, restored = training
    assert all(jax.tree.structure(got) == jax.tree.structure(saved) for got in restored)


def test_an_nnx_state_fills_a_live_model(tmp_path):
    def create(seed):
        model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(seed)), nnx.Dropout(0.5, rngs=nnx.Rngs(seed)))
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)}

    saved, live = create(0), create(1)
    tk.restore(save(tmp_path / "c", {name: nnx.state(part) for name, part in saved.items()}), live)
    assert bits(live["model"](np.ones((4, 2)))) == bits(saved["model"](np.ones((4, 2))))


def old_checkpoint(folder, reference):
    """As Orbax wrote before `_METADATA`, and T5X before it: small leaves in a Flax file, the rest in zarr."""
    spec = {"driver": "zarr", "kvstore": f"file://{folder}/w", "metadata": {"compressor": {"id": "gzip"}}}
    array = ts.open(spec, create=True, dtype="float32", shape=[4], chunk_layout=ts.ChunkLayout(chunk_shape=[2]))
    array.result()[:2] = 1  # the chunk of zeros is left out
    (folder / "checkpoint").write_bytes(serialization.msgpack_serialize({"step": 3, "w": reference}))
    return folder


@pytest.mark.parametrize("reference", ["PLACEHOLDER://w", {"driver": "zarr", "kvstore": {"path": "w"}}])
def test_an_old_checkpoint_loads(tmp_path, reference):
    for path in (old_checkpoint(tmp_path, reference), tmp_path / "checkpoint"):
        assert_same(tk.load(path), {"step": 3, "w": np.array([1, 1, 0, 0], "float32")})


def test_nothing_in_a_file_leads_out_of_the_folder(tmp_path):
    old_checkpoint(tmp_path, None)
    (folder := tmp_path / "inner").mkdir()
    for path in ("../w", f"{tmp_path}/w"):
        for reference in (f"PLACEHOLDER://{path}", {"driver": "zarr", "kvstore": {"driver": "file", "path": path}}):
            (folder / "checkpoint").write_bytes(serialization.msgpack_serialize({"w": reference}))
            with pytest.raises(tk.DamagedCheckpointError, match="not a path within its folder"):
                tk.load(folder)
    structure = save(tmp_path / "c", {"w": np.ones(4)}, ocdbt=False) / "_METADATA"
    structure.write_text(structure.read_text().replace('"key": "w"', '"key": "../w"'))
    with pytest.raises(tk.DamagedCheckpointError, match="not a path within its folder"):
        tk.load(tmp_path / "c")


def test_a_missing_chunk_is_damage_and_not_zeros(tmp_path):
    save(tmp_path / "c", {"w": sharded(np.ones((4, 4), "float32"), "x")}, ocdbt=False)
    (tmp_path / "c" / "w" / "1.0").unlink()
    with pytest.raises(tk.DamagedCheckpointError, match="chunks of tensor 'w' are missing"):
        tk.open(tmp_path / "c")


def test_a_shape_that_the_chunks_cannot_hold_is_refused_on_opening(tmp_path):
    description = save(tmp_path / "c", {"w": np.ones(4)}, ocdbt=False) / "w" / ".zarray"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"shape": [1 << 32], "chunks": [1 << 32]}))
    with pytest.raises(tk.DamagedCheckpointError, match="too short for its shape"):
        tk.open(tmp_path / "c")


def test_side_files_may_be_reformatted(tmp_path):
    tree = {"name": "x", "w": np.ones(2)}
    save(tmp_path / "c", tree, ocdbt=False)
    for name in ("_METADATA", "_CHECKPOINT_METADATA", "_strings.json", "w/.zarray"):
        file = tmp_path / "c" / name
        file.write_text(json.dumps(json.loads(file.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    assert_same(tk.load(tmp_path / "c"), tree)


def test_reading_needs_neither_jax_nor_orbax(tmp_path):
    save(tmp_path / "c", {"w": jnp.ones(2), "key": jax.random.key(0)})
    code = """
        import sys, tensorkeep as tk
        print(tk.load(sys.argv[1], framework="numpy")["w"], {"jax", "orbax"} & set(sys.modules))
    """
    assert python(code, tmp_path / "c").stdout == "[1. 1.] set()\n"


@LAYOUTS
def test_any_cut_flip_or_lost_file_gives_values_or_a_checkpoint_error(tmp_path, ocdbt, zarr3):
    path = save(tmp_path / "c", {"a": [jnp.ones((2, 3)), 4, "x"], "w": random_array((300,))}, ocdbt, zarr3)
    generator, refused = random.Random(0), 0
    for file in files(path):
        data = file.read_bytes()
        for attempt in range(12):
            at = generator.randrange(len(data))
            flipped = data[:at] + bytes([data[at] ^ 1 << generator.randrange(8)]) + data[at + 1 :]
            file.write_bytes(flipped if attempt > 2 else data[:at]) if attempt else file.unlink()
            try:
                tk.load(path, framework="numpy")
            except tk.CheckpointError:
                refused += 1
        file.write_bytes(data)
    assert refused > 40
