"""The states that the benchmarks save."""

import torch
from harness import SCALE


def transformer():
    """The weights of a 20-layer transformer: 1.6 GB in 242 tensors."""
    width, state = 1280, {}
    shapes = {"qkv": (3 * width, width), "out": (width, width), "up": (4 * width, width), "down": (width, 4 * width)}
    for layer in range(max(1, round(20 * SCALE))):
        for name, shape in (shapes | {"norm1": (width,), "norm2": (width,)}).items():
            state[f"layers.{layer}.{name}.weight"] = noise(shape)
            state[f"layers.{layer}.{name}.bias"] = noise(shape[:1])
    return state | {"embed.weight": noise((8192, width)), "norm.weight": noise((width,))}


def small(count=20_000):
    """Tensors of 4 KiB."""
    return {f"layers.{n // 10}.part{n % 10}": noise((32, 32)) for n in range(round(count * SCALE))}


def noise(shape):
    return torch.empty(shape).uniform_(-1, 1)


def blank(state):
    """Something to restore into, with its pages already in memory, as a model's are."""
    return {name: torch.ones_like(tensor) for name, tensor in state.items()}
