"""Zip archives on an object store, where each member's header is a request away."""

import numpy as np
from support import assert_same

import tensorkeep as tk


def test_the_headers_of_an_npz_are_fetched_side_by_side_and_once_each(s3, proxy):
    url, state = f"{s3}/a.npz", {f"w{number}": np.full(400_000 if number < 12 else 9, number) for number in range(500)}
    tk.save(url, state)
    proxy.reset()
    proxy.delay, proxy.most_active = 0.05, 0
    with tk.open(url) as checkpoint:
        assert proxy.most_active >= 4 and len(proxy.requests) < 25
        assert_same({name: tensor.read() for name, tensor in checkpoint.items()}, state)
