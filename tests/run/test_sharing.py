"""Steps share the data files of tensors that have not changed."""

import itertools
import shutil

import numpy as np
import pytest
import torch
from support import assert_same, data_files, flip, random_array

import tensorkeep as tk


def arrays():
    state = {f"frozen{n}": random_array((50_000,), seed=n) for n in range(19)}
    return state | {"hot": np.zeros(50_000, "float32")}


def module():
    model = torch.nn.ParameterDict({name: torch.from_numpy(array) for name, array in arrays().items()})
    model.requires_grad_(False)["hot"].requires_grad_()
    return model


def advance(run, state, steps):
    for step in steps:
        with torch.no_grad():
            state["hot"][...] = step
        run.save(step, state)
    run.wait()


def inodes(step):
    return {file.stat().st_ino: file.stat().st_size for file in data_files(step)}


@pytest.mark.parametrize(("make", "most"), [(module, 2.5), (arrays, 3.5)])
@pytest.mark.parametrize("compress", [False, True])
def test_ten_steps_cost_little_more_than_two_and_neighbours_share_nothing(tmp_path, make, most, compress):
    with tk.Run(tmp_path / "run", compress=compress) as run:
        advance(run, state := make(), range(1, 11))
        history = run.history()
    files = [inodes(step.path) for step in history]
    assert sum({k: v for each in files for k, v in each.items()}.values()) < most * sum(files[0].values())
    assert sum(step.new_bytes for step in history) < most * history[0].nbytes
    assert all(a.keys().isdisjoint(b) for a, b in itertools.pairwise(files))
    shutil.copytree(history[-1].path, tmp_path / "alone")
    shutil.rmtree(tmp_path / "run")
    assert_same(tk.load(tmp_path / "alone"), state if make is arrays else state.state_dict())


def test_only_contents_decide_what_is_unchanged(tmp_path):
    with tk.Run(tmp_path) as run:
        advance(run, state := module(), range(1, 4))
        state["frozen3"].data[-1] = 7
        advance(run, state, [4])
    assert_same(tk.load(tmp_path), state.state_dict())


def test_a_new_step_never_inherits_damage(tmp_path):
    with tk.Run(tmp_path) as run:
        advance(run, state := module(), range(1, 3))
        flip(max(data_files(tmp_path / "step-00000001"), key=lambda file: file.stat().st_size), -1)
        advance(run, state, [3])
    assert tk.verify(tmp_path).complete


def test_without_hard_links_files_are_written_again(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr("os.link", refuse)
    with tk.Run(tmp_path) as run:
        advance(run, state := module(), range(1, 4))
    assert_same(tk.load(tmp_path), state.state_dict())
