"""For formats whose framework does not run in the suite: cases with an expected.json of what it read."""

import hashlib
import json

import tensorkeep as tk


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


def describe(array):
    if array.dtype.kind == "O":
        dtype, data = "string", b"".join(len(item).to_bytes(8, "little") + item for item in array.flat)
    else:
        dtype, data = array.dtype.name, array.tobytes()
    return {"dtype": dtype, "shape": list(array.shape), "sha256": hashlib.sha256(data).hexdigest()}


def assert_as_recorded(case, format, source=None):
    """`source` stands in for the case's own path."""
    record = json.loads((case / "expected.json").read_text(encoding="utf-8"))
    paths = [record["open"]] if isinstance(record["open"], str) else record["open"]
    with tk.open(source or [case / path for path in paths], dtypes=record.get("dtypes")) as checkpoint:
        assert checkpoint.format == format
        assert {name: describe(tensor.read()) for name, tensor in checkpoint.items()} == record["tensors"]


def damage(folder, random, times):
    """Yields the name of a file while it is cut short or has one bit flipped."""
    files = sorted((name, data) for name, data in contents(folder).items() if data)
    for _ in range(times):
        name, data = random.choice(files)
        at = random.randrange(len(data))
        rest = bytes([data[at] ^ 1 << random.randrange(8)]) + data[at + 1 :] if random.random() < 0.7 else b""
        (folder / name).write_bytes(data[:at] + rest)
        yield name
        (folder / name).write_bytes(data)
