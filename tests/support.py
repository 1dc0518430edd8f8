"""Helpers that many tests share."""

import os
import struct
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

DATA = Path(__file__).parent / "data"


def bits(array):
    """The dtype, shape and exact contents of any framework's array."""
    if type(array).__module__.startswith("torch"):
        import torch

        flat = array.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
        raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().tobytes() if flat.numel() else b""
        return str(array.dtype), tuple(array.shape), raw
    array = np.asarray(array)
    return array.dtype, array.shape, array.tolist() if array.dtype.kind in "OT" else array.tobytes()


def assert_same(got, expected, where="state"):
    """Equal in type, order and every bit."""
    assert type(got) is type(expected), f"{where}: {type(got)} is not {type(expected)}"
    if isinstance(expected, dict):
        assert [(type(key), key) for key in got] == [(type(key), key) for key in expected], where
        for key in expected:
            assert_same(got[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected), where
        for index, (a, b) in enumerate(zip(got, expected)):
            assert_same(a, b, f"{where}/{index}")
    elif hasattr(expected, "dtype") and hasattr(expected, "shape"):
        assert bits(got) == bits(expected), where
    elif isinstance(expected, float):
        assert struct.pack("d", got) == struct.pack("d", expected), where
    else:
        assert got == expected, where


def random_array(shape, dtype="float32", seed=0):
    """Random bits, so that NaNs and every other pattern occur."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.random.default_rng(seed).integers(0, 2, shape).astype(bool)
    count = int(np.prod(shape)) * dtype.itemsize
    return np.frombuffer(bytearray(np.random.default_rng(seed).bytes(count)), dtype).reshape(shape)


def flip(path, offset, bit=0):
    with open(path, "r+b") as file:
        file.seek(offset, os.SEEK_SET if offset >= 0 else os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ (1 << bit)]))


def data_files(folder):
    return sorted(Path(folder).glob("data-*"))


def python(code, *arguments, check=True, **options):
    """Run a program in a new interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert not check or result.returncode == 0, result.stderr
    return result
