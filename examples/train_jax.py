"""python examples/train_jax.py RUN [STEPS]: a JAX run that can be killed at any moment and started again."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tensorkeep as tk

TOKENS, WIDTH, EXAMPLES, BATCH = 64, 32, 240, 16
optimizer = optax.adamw(optax.cosine_decay_schedule(0.01, 1000))


def loss_of(params, moments, key, tokens):
    hidden = params["embed"][tokens] @ params["dense"]
    mean, variance = hidden.mean(0), hidden.var(0)  # batch norm
    hidden = jax.nn.gelu((hidden - mean) * jax.lax.rsqrt(variance + 1e-5))
    hidden = hidden * jax.random.bernoulli(key, 0.9, hidden.shape) / 0.9  # dropout
    logits = hidden @ params["embed"].T  # tied weights
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, (7 * tokens + 3) % TOKENS).mean()
    return loss, 0.9 * moments + 0.1 * jnp.stack([mean, variance])


@functools.partial(jax.jit, donate_argnums=0)
def update(model, tokens):
    key, dropout = jax.random.split(model["key"])
    (loss, moments), grads = jax.value_and_grad(loss_of, has_aux=True)(
        model["params"], model["moments"], dropout, tokens
    )
    updates, opt_state = optimizer.update(grads, model["opt_state"], model["params"])
    params = optax.apply_updates(model["params"], updates)
    return {"params": params, "moments": moments, "opt_state": opt_state, "key": key}, loss


def train(folder, total=200):
    shuffler = np.random.default_rng(0)
    shapes = {"embed": (TOKENS, WIDTH), "dense": (WIDTH, WIDTH)}
    params = {name: jnp.asarray(shuffler.normal(0, 0.2, shape)) for name, shape in shapes.items()}
    model = {"params": params, "moments": jnp.zeros((2, WIDTH)), "opt_state": optimizer.init(params)}
    state = {"model": model | {"key": jax.random.key(0)}, "shuffler": shuffler, "order": np.arange(EXAMPLES)}

    with tk.Run(folder, every=5, keep_last=3, keep_best=("loss", "min")) as run:
        for step in run.steps(total, state):
            at = step * BATCH % EXAMPLES
            if at == 0:
                shuffler.shuffle(state["order"])
            state["model"], loss = update(state["model"], state["order"][at : at + BATCH] % TOKENS)
            run.log(loss=loss)
            print(f"step {step}: loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    train(sys.argv[1], *map(int, sys.argv[2:]))
