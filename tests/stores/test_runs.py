"""A run on S3, where there are no locks, no hard links and no renames."""

import numpy as np
import pytest
from support import random_array

import tensorkeep as tk
from tensorkeep.run.ownership import Ownership
from tensorkeep.run.retention import prune
from tensorkeep.stores import locate


def fresh():
    return {"w": np.zeros(100), "frozen": random_array(100_000, "int32")}


def train(url, total, **options):
    """The steps that were trained, and the final weight."""
    state, steps = fresh(), []
    with tk.Run(url, every=1, **options) as run:
        for step in run.steps(total, state):
            state["w"] += 1
            steps.append(step)
            run.log(loss=abs(step - 1))
    return steps, state["w"][0]


def kept(url):
    return [int(name[5:13]) for name in locate(url).names() if name.startswith("step-")]


@pytest.mark.parametrize("format", ["native", "safetensors"])
def test_a_run_resumes_and_keeps_only_what_it_is_told_to(s3, format):
    options = {"keep_last": 1, "keep_best": ("loss", "min"), "format": format}
    assert train(s3, 3, **options) == ([0, 1, 2], 3)
    assert train(s3, 4, **options) == ([3], 4)
    assert set(kept(s3)) == {2, 4}
    assert [tk.load(url)["w"][0] for url in (s3, f"{s3}@best", f"{s3}@4")] == [4, 2, 4]


def test_unchanged_tensors_are_copied_by_the_server(s3, proxy):
    train(s3, 4, keep_last=2)
    puts = [request for request in proxy.log if request.line.startswith("PUT") and "step-00000004" in request.line]
    assert sum(len(request.body) for request in puts) < 100_000
    assert any(request.headers["x-amz-copy-source"] for request in puts)
    assert kept(s3) == [3, 4] and np.array_equal(tk.load(s3)["frozen"], fresh()["frozen"])


def test_a_damaged_step_is_set_aside_and_an_unfinished_one_swept(s3):
    train(s3, 3)
    (locate(s3) / "step-00000003" / "checkpoint.json").remove()
    step = locate(s3) / "step-00000002"
    names = step.names()
    (step / names[-1]).write((step / names[-1]).read()[:-1] + b"\xff")
    state = fresh()
    with tk.Run(s3) as run, pytest.warns(tk.CheckpointWarning, match="damaged"):
        assert run.resume(state) == 1 and state["w"][0] == 1
    aside = locate(s3) / "set-aside"
    assert kept(s3) == [1] and (aside / aside.names()[0] / step.name).names() == names


@pytest.mark.parametrize("moment", ["between saves", "during a save"])
def test_the_newest_trainer_takes_over_and_the_older_commits_nothing_more(s3, proxy, moment):
    older, newer, state = tk.Run(s3, keep_last=1), tk.Run(s3, keep_last=1), fresh()
    older.save(1, state).result()
    if moment == "between saves":
        assert newer.resume(fresh()) == 1
    else:  # a Run of this process would wait for the save
        proxy.fail("PUT .*/data-", lambda: Ownership(locate(s3)) and None)
    older.save(2, state)
    with pytest.raises(tk.ConflictError, match="newer trainer"):
        older.close()
    assert [step.step for step in newer.history()] == [1]
    newer.save(2, {"by": "newer"})
    newer.close()
    assert tk.load(s3) == {"by": "newer"} and kept(s3) == [2]
    assert (locate(s3) / "step-00000002").names() == ["checkpoint.json"]


def test_pruning_does_not_take_a_run_from_its_trainer(s3):
    with tk.Run(s3) as run:
        run.save(1, fresh()).result()
        with pytest.raises(tk.ConflictError, match="trainer is using"):
            prune(s3, keep_last=1)
        run.save(2, fresh())
    assert [step.step for step in prune(s3, keep_last=1)] == [1] and kept(s3) == [2]
