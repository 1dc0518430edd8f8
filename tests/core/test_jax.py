"""JAX arrays, pytrees, optax and Flax."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from flax.core import FrozenDict
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_same, bits

import tensorkeep as tk


def contents(tree):
    is_key = lambda leaf: isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)  # noqa: E731
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(str(x.dtype), bits(jax.random.key_data(x))) if is_key(x) else bits(x) for x in leaves]


def test_arrays_and_keys_come_back_as_jax(path):
    state = {name: jnp.arange(6).astype(name) for name in ("bfloat16", "float8_e4m3fn", "int4", "bool", "complex64")}
    state |= {
        "key": jax.random.key(1),
        "keys": jax.random.split(jax.random.key(2, impl="rbg")),
        "none": jnp.zeros((0, 2)),
    }
    tk.save(path, state)
    assert all(isinstance(value, jax.Array) for value in tk.load(path).values())
    assert contents(tk.load(path)) == contents(state)
    assert contents(tk.load(path, like=jax.eval_shape(lambda: state))) == contents(state)
    assert tk.load(path, framework="numpy")["key"].tolist() == [0, 1]


def test_frameworks_read_each_other_without_narrowing(path):
    tk.save(path, {"torch": torch.tensor([2**40]), "jax": jnp.ones(2, jnp.bfloat16)})
    assert np.asarray(tk.load(path, framework="jax")["torch"]).tolist() == [2**40]
    assert_same(tk.load(path, framework="torch")["jax"], torch.ones(2, dtype=torch.bfloat16))


def test_a_train_state_keeps_its_functions_and_takes_the_values(path):
    tx = optax.chain(optax.clip(1.0), optax.adamw(optax.linear_schedule(1.0, 0.0, 9)))
    fresh = TrainState.create(apply_fn=print, params=FrozenDict(w=jnp.ones(3)), tx=tx)
    trained = jax.jit(lambda state: state.apply_gradients(grads=state.params))(fresh)
    tk.save(path, {"state": trained})
    state = {"state": fresh}
    tk.restore(path, state)
    assert contents(state["state"]) == contents(trained)
    assert contents(tk.load(path, select="state", like=jax.eval_shape(lambda: trained))) == contents(trained)
    assert "state/opt_state/1/0/mu/w" in tk.open(path)


def test_a_registered_dataclass_is_filled_in_place(path):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Box:
        w: jax.Array

    tk.save(path, Box(jnp.ones(2)))
    tk.restore(path, box := Box(jnp.zeros(2)))
    assert box.w.all()


def test_nnx_modules_optimizers_and_states(path):
    def make(seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)}

    def step(state):
        state["optimizer"].update(state["model"], nnx.grad(lambda m: m(jnp.eye(2)).sum())(state["model"]))
        return contents(nnx.state(state))

    original, restored, split = make(0), make(1), {name: nnx.state(part) for name, part in make(2).items()}
    saved = step(original)
    tk.save(path, original)
    built = tk.load(path, like=restored)
    assert contents(nnx.state(restored)) != saved
    tk.restore(path, restored)
    tk.restore(path, split)
    assert contents(split)[1] == saved[1]
    assert step(restored) == step(built) == step(original)


def test_shardings_come_from_the_target(path):
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
    values = jnp.arange(64.0).reshape(8, 8)
    tk.save(
        path,
        {
            "w": jax.device_put(values, NamedSharding(mesh, P("x", "y"))),
            "v": jax.device_put(values, NamedSharding(mesh, P(None, "y"))),
        },
    )
    wanted = NamedSharding(mesh, P(("x", "y")))
    loaded = tk.load(path, like=dict.fromkeys("wv", jax.ShapeDtypeStruct((8, 8), jnp.bfloat16, sharding=wanted)))
    for array in loaded.values():
        assert array.sharding == wanted and array.dtype == jnp.bfloat16 and (array == values).all()


def test_donation_still_works_after_a_save_and_a_donated_array_can_be_restored_but_not_saved(path):
    state = {"w": jnp.ones(1 << 16) + 0}
    tk.save(path, state)
    jax.jit(lambda w: w + 1, donate_argnums=0)(state["w"])
    with pytest.raises(tk.UnsupportedError, match="'w'.*donated"):
        tk.save(path, state)
    tk.restore(path, state)
    assert (state["w"] == 1).all()


def test_weak_types_are_as_they_were_saved(path):
    tk.save(path, {"rate": jnp.asarray(0.1), "many": jnp.full(2, 1.0), "strong": jnp.float32(1)})
    tk.restore(path, state := {"rate": 0.0, "many": jnp.zeros(2), "strong": jnp.asarray(0.0)})
    assert [value.weak_type for value in state.values()] == [True, True, False]


def test_a_loop_that_rebinds_the_whole_state_is_warned(tmp_path):
    state = {"w": jnp.zeros(2)}
    with tk.Run(tmp_path) as run, pytest.warns(tk.CheckpointWarning, match="Rebind the entries"):
        for _ in run.steps(2, state):
            state = {"w": state["w"] + 1}
