"""Runs that keep their steps in each writable format."""

import numpy as np
import pytest

import tensorkeep as tk

LAYOUTS = [
    *({"format": format} for format in ("safetensors", "torch", "tf-v1", "tf-v2", "fcp-v1", "tfjs", "tensorstream")),
    {"name": "%d.npz"},
    {"name": "c_%05d.minidb"},
    {"name": "c_%05d.lmdb"},
    {"name": "c_%05d.leveldb"},
    {"name": "model-%d.index"},
    {"name": "model.ckpt-%d", "format": "tf-v2", "max_shard_size": 16},
    {"format": "safetensors", "max_shard_size": 16},
    {"name": "model-%d.safetensors.index.json", "max_shard_size": 16},
    {"name": "checkpoint-%d", "format": "safetensors", "max_shard_size": 16},
    {"format": "tensorstream", "single_file": True},
]


def train(path, total, **options):
    state = {"layer": {"w": np.zeros(4, np.float32), "b": np.zeros(4, np.float32)}, "count": 0}
    steps = []
    with tk.Run(path, every=1, **options) as run:
        for step in run.steps(total, state):
            state["layer"]["w"] += 1
            state["count"] += 1
            run.log(loss=abs(step - 1))
            steps.append(step)
    assert state["count"] == state["layer"]["w"][0] == total
    return steps


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_run_resumes_prunes_and_finds_its_best_step(tmp_path, layout):
    options = {"keep_last": 1, "keep_best": ("loss", "min"), **layout}
    train(tmp_path, 3, **options)
    count = len(files(tmp_path))
    assert train(tmp_path, 12, **options) == list(range(3, 12))
    assert [step.step for step in tk.Run(tmp_path).history()] == [2, 12] and len(files(tmp_path)) == count
    with tk.open(f"{tmp_path}@best") as best:
        assert best["layer/w"].read()[0] == 2


@pytest.mark.parametrize("format", ["safetensors", "tf-v2"])
def test_the_shards_of_a_save_that_died_before_its_index_are_swept(tmp_path, format):
    train(tmp_path, 2, format=format, max_shard_size=16)
    [index] = tmp_path.glob("step-00000002*.index*")
    index.unlink()
    assert train(tmp_path, 1) == []
    assert not list(tmp_path.glob("step-00000002*"))


def test_the_damaged_record_of_a_step_that_is_gone_does_not_stop_the_run(tmp_path):
    train(tmp_path, 2, format="safetensors")
    (tmp_path / "step-00000002.safetensors").unlink()
    (tmp_path / "step-00000002.safetensors.run.json").write_text("{")
    assert train(tmp_path, 2) == [1]


def test_a_layout_that_the_run_could_not_follow_is_refused(tmp_path):
    with pytest.raises(tk.UsageError, match="step is a folder"):
        tk.Run(tmp_path / "web", name="%d-model.json")
    with pytest.raises(tk.UsageError, match="could not find the step again"):
        train(tmp_path / "ruby", 1, format="tensorstream", single_file=True, step=3)


@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_a_copy_of_a_step_keeps_its_metrics(tmp_path, format):
    train(tmp_path / "run", 1, format=format)
    tk.convert(tmp_path / "run", tmp_path / "copy" / "step-00000001")
    assert [step.metrics for step in tk.Run(tmp_path / "copy").history()] == [{"loss": 1}]
