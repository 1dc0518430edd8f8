"""No sequence of training, crashes, damage and pruning loses the last good step."""

import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from faults import Disk, Killed
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from support import flip

import tensorkeep as tk
from tensorkeep.run import retention

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="uses /proc"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),  # a killed run is never closed
]


def state(step):
    return {"count": np.array(step), "frozen": np.arange(500)}


class Training(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.disk = self.root / "disk"
        self.disk.mkdir()
        self.run = self.disk / "run"
        #: The newest step that was acknowledged and has not been damaged since.
        self.promised = 0

    def good_steps(self):
        good = []
        for step in sorted(self.run.glob("step-*")):
            try:
                loaded = tk.load(step)
            except tk.CheckpointError:
                continue
            assert loaded["count"] == int(step.name[5:]) and (loaded["frozen"] == np.arange(500)).all()
            good.append(int(loaded["count"]))
        return good

    @rule(
        steps=st.integers(1, 3),
        keep=st.sampled_from([None, 1, 2]),
        fail_at=st.none() | st.integers(1, 120),
        error=st.sampled_from([None, Killed()]),
        survivor=st.integers(0, 9),
    )
    def train(self, steps, keep, fail_at, error, survivor):
        newest, live = max(self.good_steps(), default=0), state(0)
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
            disk = Disk(patch, self.disk, fail_at, error)
            try:
                with tk.Run(self.run, keep_last=keep) as run:
                    assert run.resume(live) == newest == live["count"]
                    for step in range(newest + 1, newest + 1 + steps):
                        run.save(step, state(step)).result()
                        self.promised = step
            except (tk.CheckpointError, Killed):
                assert disk.failed
        if disk.failed and error:
            for number, _ in enumerate(disk.after_power_cut(self.root / "after")):
                if number == survivor:
                    break
            shutil.rmtree(self.disk)
            (self.root / "after").rename(self.disk)
        disk.close()

    @rule(which=st.integers(0, 3), where=st.integers(1, 100))
    def damage_the_newest(self, which, where):
        *_, fallback, newest = [-9, -9, *self.good_steps()]
        if fallback != newest - 1:
            return
        files = sorted((self.run / f"step-{newest:08}").glob("[cd]*"))
        flip(files[which % len(files)], -where)
        self.promised = min(self.promised, fallback)

    @rule()
    def prune(self):
        if self.good_steps():
            retention.prune(self.run, keep_last=1)

    @invariant()
    def the_promised_step_or_a_later_one_is_there(self):
        assert max(self.good_steps(), default=0) >= self.promised

    def teardown(self):
        shutil.rmtree(self.root)


TestTraining = Training.TestCase
TestTraining.settings = settings(max_examples=25, stateful_step_count=12)
