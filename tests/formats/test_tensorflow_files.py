"""TensorFlow's formats without TensorFlow: paths, failed writes, damage, refusals and the builder."""

import errno
import itertools
import json
import os
import random
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from formats.recorded import assert_as_recorded, damage
from support import DATA, assert_same, flip, random_array

import tensorkeep as tk
from tensorkeep.formats.containers.protobuf import delimited, integer
from tensorkeep.formats.tensorflow import protos
from tensorkeep.formats.tensorflow.v2 import reader as v2_reader

CASES = sorted((DATA / "tensorflow").iterdir())
OLD = {"a": np.zeros(3), "b": np.zeros(4)}
NEW = {"a": np.ones(3), "b": np.ones(4)}
MIXED = {
    "floats": random_array((4, 5)),
    "ints": np.arange(-9, 9),
    "scalar": np.array(1.5),
    "words": np.array([b"ab", b"", b"cde"], object),
}
writable = pytest.mark.parametrize("format", ["tf-v1", "tf-v2", "fcp-v1"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_builder_matches_the_original_writers_byte_for_byte(case):
    record, format = json.loads((case / "expected.json").read_bytes()), "fcp-v1" if "fcp" in case.name else "tf-v1"
    assert_as_recorded(case, format)
    original = (case / record["open"]).read_bytes()
    state, builder = tk.loads(original), tk.Builder(format)
    for name in record["add_order"]:
        builder.add(name, state[name])
    assert_same(tk.loads(builder.build()), state)
    assert builder.build() == original or "named" in case.name  # which repeats each name in an optional field


@pytest.mark.parametrize("format", ["tf-v1", "fcp-v1", "safetensors"])
def test_a_failed_add_leaves_the_builder_usable(format):
    builder, array = tk.Builder(format), np.arange(3)
    builder.add("w", array)
    array[0] = 9
    with pytest.raises(tk.UsageError, match="'w' has been added"):
        builder.add("w", array)
    unsupported = [np.array([None]), {"x": array}, [[1], [1, 2]], None]
    for value in unsupported if format == "safetensors" else [*unsupported, np.ones(2, ml_dtypes.bfloat16)]:
        with pytest.raises(tk.UnsupportedError, match="'bad'"):
            builder.add("bad", value)
    builder.add("bad", [b"a\0"])
    builder.add("count", 7)
    assert_same(tk.loads(builder.build()), {"w": np.arange(3), "bad": np.array([b"a\0"], object), "count": np.array(7)})


def test_the_builder_makes_no_file_and_takes_any_framework(monkeypatch):
    torch = pytest.importorskip("torch")
    with pytest.raises(tk.UsageError, match="not written as one file"):
        tk.Builder("tf-v2")
    monkeypatch.setattr(os, "open", None)
    builder = tk.Builder("tf-v1")
    builder.add("w", torch.nn.Parameter(torch.arange(6.0).reshape(2, 3).T))
    assert tk.loads(builder.build())["w"].tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize("format", ["numpy", "torch", "caffe2"])
def test_the_builder_serves_the_other_single_file_formats(format):
    builder = tk.Builder(format)
    builder.add("w", np.ones(2, np.float32))
    assert tk.loads(builder.build())["w"].tolist() == [1, 1]


def test_a_repeated_name_in_fcp_keeps_the_first_and_an_empty_one_is_damage():
    first, second = (tk.dumps({"w": np.array(value)}, "fcp-v1") for value in (1, 2))
    assert tk.loads(first[:-4] + second[4:])["w"] == 1
    with pytest.raises(tk.DamagedCheckpointError, match="after the mark"):
        tk.loads(first[:-4] + b"\0" + second[6:])


@pytest.mark.parametrize(
    "format, name, value",
    [
        ("tf-v1", "bad", np.ones(2, np.uint64)),
        ("tf-v1", "bad", np.ones((1,) * 9)),
        ("fcp-v1", "bad", np.ones(2, np.float16)),
        ("fcp-v1", "bad", np.broadcast_to(np.float32(0), (1 << 29,))),
        ("fcp-v1", "", np.ones(2)),
        ("tf-v2", "bad", np.ones(2, "datetime64[s]")),
        ("tf-v2", "bad", None),
        ("tf-v2", "bad", 1 << 70),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_format_cannot_hold_is_refused_by_name(tmp_path, format, name, value):
    with pytest.raises(tk.UnsupportedError, match=f"{name!r}.*--exclude"):
        tk.save(tmp_path / "m", {"fine": np.ones(2), name: value}, format=format)
    assert not os.listdir(tmp_path)


@writable
def test_a_store_without_files_works_and_can_be_overwritten(format, tmp_path):
    url = f"memory://{tmp_path.name}/model"
    for state in (OLD, MIXED):
        tk.save(url, state, format=format)
        assert_same(tk.load(url), state)


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("before", [{}, {"max_shard_size": 32}, {"format": "tf-v1"}])
def test_a_failure_at_any_step_leaves_the_old_bundle_or_the_new(tmp_path, monkeypatch, before, killed):
    found = set()
    for step in itertools.count():
        prefix, calls = tmp_path / str(step) / "m", itertools.count()
        tk.save(prefix, OLD, **{"format": "tf-v2"} | before)

        def failing(function, step=step, calls=calls):
            def call(*arguments, **options):
                number = next(calls)
                if number == step or (killed and number > step):  # a dead process cleans nothing up
                    raise OSError(errno.EIO, "injected")
                return function(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", lambda descriptor: None)
            patch.setattr(os, "fdatasync", lambda descriptor: None, raising=False)
            for name in ("replace", "link", "unlink", "fsync", "fdatasync"):
                patch.setattr(os, name, failing(getattr(os, name)))
            try:
                tk.save(prefix, NEW, format="tf-v2")
                allowed = [NEW]
            except tk.StorageError:
                allowed = [OLD, NEW]
        state = tk.load(prefix)
        assert_same(state, allowed[-1] if state["a"][0] else allowed[0])
        found.add(state["a"][0])
        tk.save(prefix, MIXED, format="tf-v2")
        assert_same(tk.load(prefix), MIXED)
        if next(calls) <= step:
            break
    assert found == {0, 1}
    assert sorted(os.listdir(prefix.parent)) == ["m.data-00000-of-00001", "m.index"]


def test_a_reader_starts_again_if_the_bundle_is_replaced_as_it_opens(tmp_path, monkeypatch):
    tk.save(tmp_path / "m.index", OLD)
    open_shard = v2_reader._Bundle.open_shard

    def late(bundle, shard):
        monkeypatch.undo()
        tk.save(tmp_path / "m.index", NEW)
        open_shard(bundle, shard)

    monkeypatch.setattr(v2_reader._Bundle, "open_shard", late)
    assert_same(tk.load(tmp_path / "m"), NEW)


def test_one_kind_replaces_the_other_and_nothing_else(tmp_path):
    (tmp_path / "m.meta").write_text("mine")
    tk.save(tmp_path / "m", OLD, format="tf-v2")
    tk.save(tmp_path / "m", NEW, format="tf-v1")
    assert sorted(os.listdir(tmp_path)) == ["m", "m.meta"]
    assert_same(tk.load(tmp_path / "m"), NEW)
    with pytest.raises(tk.UsageError, match="prefix"):
        tk.save(tmp_path, OLD, format="tf-v2")
    with pytest.raises(tk.UsageError, match="format="):
        tk.save(tmp_path / "m.ckpt", OLD)


@pytest.mark.parametrize(
    "text",
    [
        'model_checkpoint_path: "best/mod\\303\\250le"\n',
        "\ufeffall_model_checkpoint_paths: \"modèle\"\r\nmodel_checkpoint_path : './best/modèle'\r\n",
        '# model_checkpoint_path: "modèle"\nmodel_checkpoint_path: "/gone/run/best/modèle"',
        'model_checkpoint_path: "C:\\\\gone\\\\renamed\\\\best\\\\modèle"',
        'model_checkpoint_path: "gs://bucket/run/best/modèle"',
    ],
)
def test_the_checkpoint_file_is_followed_however_it_is_spelt(tmp_path, text):
    tk.save(tmp_path / "run" / "modèle.index", OLD)
    tk.save(tmp_path / "run" / "best" / "modèle.index", NEW)
    (tmp_path / "run" / "checkpoint").write_bytes(text.encode())
    assert_same(tk.load(tmp_path / "run"), NEW)


def test_the_checkpoint_file_cannot_lead_out_of_its_folder(tmp_path):
    tk.save(tmp_path / "outside.index", OLD)
    tk.save(tmp_path / "run" / "other.index", OLD)
    for path in ("../outside", (tmp_path / "outside").as_posix()):
        (tmp_path / "run" / "checkpoint").write_text(f'model_checkpoint_path: "{path}"')
        with pytest.raises(tk.NotFoundError, match="not in its folder.*other.index"):
            tk.load(tmp_path / "run")


def graph_of(state):
    def node(name, array):
        kind = protos.BY_NAME[tk.dtypes.name(array.dtype)]
        values = {"strings": array.tolist()} if array.dtype == object else {"content": array.tobytes()}
        tensor = protos.PROTOS.Tensor(dtype=kind.id, shape=protos.encode_shape(array.shape), **values)
        attr = {"key": b"value", "value": {"tensor": tensor}}
        return protos.PROTOS.Node(name=name.encode(), op=b"Const", attr=[attr]).SerializeToString()

    return b"".join(delimited(1, node(name, array)) for name, array in state.items())


@pytest.mark.parametrize("format", ["tf-v1", "tf-v2", "fcp-v1", "tf-graph"])
def test_any_cut_or_flipped_bit_is_an_error_or_harmless(tmp_path, format):
    if format == "tf-graph":
        (tmp_path / "m").write_bytes(graph_of({**MIXED, "large": np.ones(513)}))
    else:
        tk.save(tmp_path / "m", MIXED, format=format)
    assert len(tk.load(tmp_path / "m")) >= len(MIXED)
    refused = 0
    for _ in damage(tmp_path, random.Random(0), 250):
        try:
            state = tk.load(tmp_path / "m", format=format)
        except tk.CheckpointError:
            refused += 1
        else:
            if format in ("tf-v1", "tf-v2"):
                assert_same(state, MIXED)
    assert refused > 60


@pytest.mark.parametrize("format", ["tf-v1", "tf-v2"])
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_damage_to_a_large_tensor_shows_in_any_part_of_it_and_spares_the_others(tmp_path, format, dtype):
    state = {"a": np.arange(5), "w": random_array((400_000,), dtype)}
    tk.save(tmp_path / "m", state, format=format)
    file = max(tmp_path.iterdir(), key=os.path.getsize)
    start = file.read_bytes().rfind(b"\0w\0\1", 0, 400) - 5 if format == "tf-v1" else 40
    for offset in [*range(start, start + 45), 500_000, *range(-1, -130, -3)]:
        flip(file, offset, offset % 8)
        try:
            with tk.open(tmp_path / "m") as checkpoint:
                assert_same(checkpoint["a"].read(), state["a"])
                assert_same(checkpoint["w"][:3], state["w"][:3])
            assert offset < 0  # the footer's padding
        except tk.DamagedCheckpointError:
            pass
        flip(file, offset, offset % 8)


def test_a_constant_cannot_claim_any_size():
    tensor = integer(1, 1) + delimited(2, protos.encode_shape((1 << 40,)))
    attr = delimited(1, b"value") + delimited(2, delimited(8, tensor))
    with pytest.raises(tk.UnsupportedError, match="'w'.*limit"):
        tk.loads(delimited(1, delimited(1, b"w") + delimited(2, b"Const") + delimited(5, attr)))


@pytest.mark.parametrize("format, dtype", [("tf-v1", "f4"), ("tf-v1", "f2"), ("tf-v2", "f4"), ("fcp-v1", "f4")])
def test_a_large_tensor_is_copied_without_being_held(tmp_path, format, dtype):
    array = np.broadcast_to(np.array(1.5, dtype), ((64 << 20) // np.dtype(dtype).itemsize,))
    tk.save(tmp_path / "a", {"w": array}, format=format)
    tracemalloc.start()
    try:
        with tk.open(tmp_path / "a") as checkpoint:
            tk.save(tmp_path / "b", checkpoint, format=format)
        assert tracemalloc.get_traced_memory()[1] < array.nbytes * 0.9
    finally:
        tracemalloc.stop()
    with tk.open(tmp_path / "b") as checkpoint:
        assert checkpoint["w"][-2:].tolist() == [1.5, 1.5]
