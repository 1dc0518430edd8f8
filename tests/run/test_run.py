"""Saving, resuming and pruning the steps of a run."""

import datetime
import random
import shutil
import signal
import threading
import time
import warnings

import numpy as np
import pytest
from support import data_files, flip, python

import tensorkeep as tk
from tensorkeep.run import retention

NAN = float("nan")


def train(folder, total, losses=None, **options):
    state, seen = {"w": np.zeros(4), "count": 0}, []
    with tk.Run(folder, **{"every": 1, **options}) as run:
        for step in run.steps(total, state):
            state["w"] = state["w"] + 1
            state["count"] += 1
            seen.append(step)
            if losses and losses[step] is not None:
                run.log(loss=losses[step])
    assert state["count"] == state["w"][0]
    return seen


def saved(folder):
    return [step.step for step in tk.Run(folder).history()]


def test_a_run_saves_when_due_and_at_the_end_and_goes_on_from_there(tmp_path):
    assert train(tmp_path, 7, every=3) == list(range(7))
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"step-0000000{n}" for n in (3, 6, 7)]
    assert train(tmp_path, 9, every=3) == [7, 8]
    assert train(tmp_path, 9, every=3) == []
    assert [tk.load(f"{tmp_path}{suffix}")["count"] for suffix in ("", "@latest", "@6")] == [9, 9, 6]
    assert list(tk.load(tmp_path)) == ["w", "count"]


def test_every_can_be_a_duration(tmp_path):
    with tk.Run(tmp_path, every="1h") as run:
        assert not run.due(1)
    with tk.Run(tmp_path, every=datetime.timedelta(milliseconds=1)) as run:
        time.sleep(0.01)
        assert run.due(1)


def test_nothing_is_saved_after_a_break_or_an_exception(tmp_path):
    with tk.Run(tmp_path, every=2) as run:
        for step in run.steps(9, {}):
            if step == 3:
                break
    with pytest.raises(KeyError), tk.Run(tmp_path, every=2) as run:
        for step in run.steps(9, {}):
            {2: 0, 3: 0, 4: 0}[step]
    assert saved(tmp_path) == [2, 4]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_the_parts_of_steps_work_alone(tmp_path):
    run, state = tk.Run(tmp_path, every=2), {"n": 1}
    assert run.resume(state) == 0 and run.due(2) and not run.due(3)
    run.save(2, state, {"loss": np.float32(0.5)})
    with pytest.raises(tk.UsageError, match="already has step 2"):
        run.save(2, state)
    (step,) = run.history()
    assert (step.metrics, step.latest) == ({"loss": 0.5}, True) and step.nbytes > 0


def test_the_run_keeps_the_random_generators(tmp_path):
    with tk.Run(tmp_path) as run:
        run.save(1, {})
        expected = random.random(), np.random.rand()
        run.resume({})
    assert (random.random(), np.random.rand()) == expected


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep_last": 2}, [6, 7]),
        ({"keep_best": ("loss", "min")}, [3, 7]),
        ({"keep_best": ("loss", "max", 2), "keep_last": 2}, [2, 5, 6, 7]),
        ({"keep_every": 3}, [3, 6, 7]),
        ({"keep_every": "1h"}, [1, 7]),
    ],
    ids=str,
)
def test_retention_survives_a_restart_and_a_move(tmp_path, options, kept):
    losses = [NAN, 5, 1, None, 9, 2, NAN]
    train(tmp_path / "a", 4, losses, **options)
    shutil.move(tmp_path / "a", tmp_path / "b")
    train(tmp_path / "b", 7, losses, **options)
    assert saved(tmp_path / "b") == kept and len(list((tmp_path / "b").iterdir())) == len(kept)
    if options:
        train(tmp_path / "all", 7, losses)
        doomed = [step.step for step in retention.prune(tmp_path / "all", dry_run=True, **options)]
        assert len(saved(tmp_path / "all")) == 7 == len(doomed + kept)
        retention.prune(tmp_path / "all", **options)
        assert saved(tmp_path / "all") == kept


def test_metrics_are_never_stale_and_best_is_readable(tmp_path):
    train(tmp_path, 4, [2, 1, None, 3], keep_best=("loss", "min"), keep_last=9)
    assert [step.metrics for step in tk.Run(tmp_path).history()] == [{"loss": 2}, {"loss": 1}, {}, {"loss": 3}]
    assert tk.load(f"{tmp_path}@best")["count"] == 2


def test_a_misspelt_metric_prunes_nothing(tmp_path):
    with pytest.warns(tk.CheckpointWarning, match="'los'.*'loss'"):
        train(tmp_path, 3, [1, 2, 3], keep_best=("los", "min"), keep_last=1)
    assert saved(tmp_path) == [1, 2, 3]


def test_pruning_leaves_other_peoples_files(tmp_path):
    train(tmp_path, 1)
    (tmp_path / "step-00000001" / "notes.txt").write_text("mine")
    train(tmp_path, 3, keep_last=1)
    assert saved(tmp_path) == [3]
    assert [path.name for path in (tmp_path / "step-00000001").iterdir()] == ["notes.txt"]


def test_prune_keeps_the_newest_step_that_verifies(tmp_path):
    train(tmp_path, 3)
    flip(data_files(tmp_path / "step-00000003")[0], -1)
    retention.prune(tmp_path, keep_last=1)
    assert saved(tmp_path) == [2, 3]


def test_damaged_steps_are_skipped_loudly_and_set_aside(tmp_path):
    train(tmp_path, 4)
    flip(data_files(tmp_path / "step-00000004")[0], -1)
    flip(tmp_path / "step-00000003" / "checkpoint.json", 100)
    with pytest.warns(tk.CheckpointWarning) as caught:
        assert train(tmp_path, 5) == [2, 3, 4]
    assert ["Step 4" in str(w.message) and "tensor 'w'" in str(w.message) for w in caught] == [True, False]
    assert len(list(tmp_path.glob("set-aside/damaged-*/step-*/checkpoint.json"))) == 2


def test_a_run_with_no_good_step_never_starts_over(tmp_path):
    train(tmp_path, 1)
    data_files(tmp_path / "step-00000001")[0].unlink()
    for _ in range(2):
        with pytest.raises(tk.DamagedCheckpointError, match="no good step"):
            train(tmp_path, 2)


def test_neither_a_misfit_nor_an_io_error_is_taken_for_damage(tmp_path, monkeypatch):
    train(tmp_path, 2)
    with pytest.raises(tk.MismatchError), tk.Run(tmp_path) as run:
        run.resume({"w": np.zeros(5), "count": 0})

    def failing(*_):
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(tk.stores.local.system, "read_at", failing)
        train(tmp_path, 3)
    assert saved(tmp_path) == [1, 2]


def test_going_back_sets_the_later_steps_aside(tmp_path):
    train(tmp_path, 4)
    state = {"w": np.zeros(4), "count": 0}
    with tk.Run(tmp_path) as run, pytest.warns(tk.CheckpointWarning, match="abandoned"):
        assert run.resume(state, step=2) == 2
        state["count"] = 50
        assert list(run.steps(3, state)) == [2]
    assert saved(tmp_path) == [1, 2, 3] and tk.load(tmp_path)["count"] == 50
    assert sorted(tk.load(path)["count"] for path in tmp_path.glob("set-aside/*/step-*")) == [3, 4]


def test_a_second_trainer_is_refused_and_save_refuses_a_run(tmp_path):
    train(tmp_path, 1)
    with tk.Run(tmp_path), pytest.raises(tk.ConflictError, match="Another trainer"):
        train(tmp_path, 2)
    for suffix in ("", "@latest", "@best", "@5"):
        with pytest.raises(tk.UsageError, match="for reading"):
            tk.save(f"{tmp_path}{suffix}", {})
    with pytest.raises(FileNotFoundError, match="no step 5"):
        tk.load(f"{tmp_path}@5")


def test_a_dropped_run_lets_go(tmp_path):
    tk.Run(tmp_path).save(1, {"w": np.ones(1 << 20)})
    assert tk.Run(tmp_path).resume({"w": np.zeros(1 << 20)}) == 1


def test_a_forked_worker_does_not_keep_a_killed_trainers_lock(tmp_path):
    code = """
        import os, sys, tensorkeep as tk
        with tk.Run(sys.argv[1]):
            ready, tell = os.pipe()
            if os.fork() == 0:
                os.close(1), os.close(2), os.write(tell, b"!"), os.read(int(sys.argv[2]), 1), os._exit(0)
            os.read(ready, 1)
            os.kill(os.getpid(), 9)
    """
    import os

    hold, release = os.pipe()
    python(code, tmp_path, hold, check=False, pass_fds=[hold])
    try:
        assert train(tmp_path, 1) == [0]
    finally:
        os.close(release)
        os.close(hold)


def test_a_failed_save_stops_the_loop_and_keeps_the_last_step(tmp_path, monkeypatch):
    train(tmp_path, 1)

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(tk.stores.local.system, "write_at", full)
        train(tmp_path, 50, keep_last=1)
    assert saved(tmp_path) == [1] and train(tmp_path, 2) == [1]


def test_an_evaluator_beside_the_trainer_gets_whole_steps(tmp_path):
    train(tmp_path, 1)
    trainer = threading.Thread(target=train, args=(tmp_path, 80), kwargs={"keep_last": 1})
    trainer.start()
    whole = 0
    while trainer.is_alive() or not whole:
        try:
            state = tk.load(f"{tmp_path}@latest")
        except tk.ConflictError:
            continue
        assert state["w"][0] == state["count"]
        whole += 1
    assert saved(tmp_path) == [80]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_lets_the_step_finish_and_then_ends_the_process(tmp_path, number):
    code = """
        import signal, sys, tensorkeep as tk
        signal.signal(int(sys.argv[2]), lambda *_: print("own handler"))
        state = {"done": 0}
        with tk.Run(sys.argv[1], every=100) as run:
            for step in run.steps(10, state):
                if step == 3:
                    signal.raise_signal(int(sys.argv[2]))
                state["done"] += 1
        print("finished")
    """
    result = python(code, tmp_path, int(number), check=False)
    assert (result.returncode, result.stdout) == (-number, "own handler\n")
    assert saved(tmp_path) == [4] and tk.load(tmp_path) == {"done": 4}


def test_runs_that_end_out_of_order_leave_no_handler_behind(tmp_path):
    with tk.Run(tmp_path / "a") as a, tk.Run(tmp_path / "b") as b:
        assert list(zip(a.steps(2, {}), b.steps(2, {}))) == [(0, 0), (1, 1)]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_numpy_loop_that_rebinds_the_whole_state_is_warned(tmp_path):
    state = {"w": np.zeros(2), "count": 0, "random": np.random.default_rng(0)}
    with tk.Run(tmp_path / "stale") as run, pytest.warns(tk.CheckpointWarning, match="Rebind the entries"):
        for _ in run.steps(2, state):
            state = {"w": state["w"] + 1, "count": state["count"] + 1}
    with tk.Run(tmp_path / "live") as run, warnings.catch_warnings(action="error"):
        for _ in run.steps(2, state):
            state["w"] += 1
        assert list(run.steps(3, state)) == [2] and list(run.steps(4, dict(state))) == [3]


def test_steps_in_another_format_and_name(tmp_path):
    options = {"name": "c_%05d.safetensors", "keep_last": 2, "keep_best": ("loss", "min")}
    train(tmp_path, 3, [1, 2, 3, 4, 5], **options)
    assert train(tmp_path, 5, [1, 2, 3, 4, 5], **options) == [3, 4]
    assert sorted(path.name for path in tmp_path.glob("*.safetensors")) == [f"c_0000{n}.safetensors" for n in (1, 4, 5)]
    assert tk.load(f"{tmp_path}@best")["count"] == 1
    with pytest.raises(tk.UsageError, match="keeps its steps as safetensors"):
        tk.Run(tmp_path, format="native")


@pytest.mark.parametrize(
    "options",
    [{"every": 0}, {"every": "soon"}, {"keep_last": 0}, {"keep_best": "loss"}, {"name": "x"}, {"evry": 2}],
    ids=str,
)
def test_wrong_options_are_refused_at_once(tmp_path, options):
    with pytest.raises(tk.UsageError, match=next(iter(options))):
        tk.Run(tmp_path, **options)


def test_a_second_loop_goes_on_from_the_live_state(tmp_path):
    state = {"rate": 1.0}
    with tk.Run(tmp_path) as run:
        for phase in (1, 2, 3):
            assert len(list(run.steps(2 * phase, state))) == 2
            state["rate"] /= 2
    assert state["rate"] == 1 / 8


def test_the_state_is_resumed_before_the_first_step_is_asked_for(tmp_path):
    train(tmp_path, 2)
    with tk.Run(tmp_path) as run:
        run.steps(3.0, state := {"w": np.zeros(4), "count": 0})
        assert state["count"] == 2
        with pytest.raises(tk.UsageError, match="in place"):
            run.steps(3, (np.zeros(4), 0))


def test_pruning_a_linked_step_leaves_the_run_that_it_belongs_to(tmp_path):
    train(tmp_path / "base", 2)
    (tmp_path / "fork").mkdir()
    (tmp_path / "fork" / "step-00000002").symlink_to(tmp_path / "base" / "step-00000002")
    assert train(tmp_path / "fork", 4, keep_last=1) == [2, 3]
    assert saved(tmp_path / "fork") == [4] and tk.verify(tmp_path / "base@2").complete


def test_steps_that_lost_their_manifests_are_never_deleted(tmp_path):
    train(tmp_path, 3)
    (tmp_path / "step-00000003" / "checkpoint.json").unlink()
    with pytest.warns(tk.CheckpointWarning, match="no checkpoint.json"):
        assert train(tmp_path, 3) == [2]
    for head in tmp_path.glob("step-*/checkpoint.json"):
        head.unlink()
    with pytest.raises(tk.DamagedCheckpointError, match="no checkpoint.json"):
        train(tmp_path, 3)
    assert len(list(tmp_path.rglob("data-*"))) == 4


def test_what_a_run_leaves_out_is_not_missed_on_resume(tmp_path):
    with tk.Run(tmp_path, exclude="base") as run:
        run.save(1, {"base": np.ones(2), "adapter": np.ones(2)})
        assert tk.load(f"{tmp_path}@latest").keys() == {"adapter"}
        assert run.resume(state := {"base": np.zeros(2), "adapter": np.zeros(2)}) == 1
    assert state["adapter"].all() and not state["base"].any()


@pytest.mark.parametrize("ending", ["pass", "break", "raise KeyError('own error')"])
def test_a_signal_waits_for_the_handlers_saves_however_the_loop_ends(tmp_path, ending):
    code = f"""
        import signal, sys, numpy as np, tensorkeep as tk
        signal.signal(signal.SIGTERM, lambda *_: tk.save_async(sys.argv[1] + "/extra", np.ones(1 << 22)))
        with tk.Run(sys.argv[1] + "/run") as run:
            for step in run.steps(10, {{}}):
                signal.raise_signal(signal.SIGTERM)
                {ending}
    """
    result = python(code, tmp_path, check=False)
    assert result.returncode == -signal.SIGTERM and tk.exists(tmp_path / "extra")
    assert ("own error" in result.stderr) == ("raise" in ending)
    assert saved(tmp_path / "run") == [1] * (ending == "pass")


def test_save_refuses_a_run_that_has_no_step_yet(tmp_path):
    with tk.Run(tmp_path), pytest.raises(tk.UsageError, match="no step yet"):
        tk.save(tmp_path, {})
