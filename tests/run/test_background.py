"""save_async."""

import threading

import numpy as np
import pytest
import torch
from support import assert_same, python, random_array

import tensorkeep as tk
from tensorkeep.stores.local import LocalPlace
from tensorkeep.transfer import background, staging


@pytest.fixture
def gate(monkeypatch):
    """Holds every write back until it is set."""
    event, make_folder = threading.Event(), LocalPlace.make_folder
    monkeypatch.setattr(LocalPlace, "make_folder", lambda self: event.wait(30) and make_folder(self))
    yield event
    event.set()


def test_later_changes_are_not_stored(path, gate):
    def make():
        arrays = [random_array((1200, 1100)), random_array((700, 900), seed=1).T, np.ones(3), np.array(["a"], object)]
        return {"arrays": arrays, "torch": torch.ones(5), "history": [1.0], "tags": {"a"}}

    state = make()
    future = tk.save_async(path, state)
    for array in (*state["arrays"], state["torch"]):
        array[...] = 0
    state["history"].append(2.0)
    state["tags"].clear()
    assert not future.done()
    gate.set()
    assert future.result().tensors == 5
    assert_same(tk.load(path), make())


def test_saves_land_in_order_and_reads_wait_for_them(path):
    for step in range(20):
        tk.save_async(path, {"step": step, "w": np.ones(1 << (20 - step))})
    assert tk.load(path)["step"] == 19
    tk.save_async(path, {"step": 20, "w": np.ones(1 << 20)})
    tk.save(path, {"step": 21})
    assert tk.load(path) == {"step": 21}


def test_large_saves_take_turns_in_one_arena(tmp_path, monkeypatch):
    monkeypatch.setattr(background, "QUEUE_BYTES", 1000)
    sizes, allocate = [], staging.buffers.allocate
    monkeypatch.setattr(staging, "_kept", [])
    monkeypatch.setattr(staging.buffers, "allocate", lambda nbytes: sizes.append(nbytes) or allocate(nbytes))
    futures = [tk.save_async(tmp_path / str(n), np.full(1 << 20, n)) for n in range(5)]
    assert [tk.load(future.result().path)[-1] for future in futures] == list(range(5))
    assert sum(size > 8 << 20 for size in sizes) == 1


def test_a_failure_reaches_the_future_or_else_the_next_call(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(tk.CheckpointError):
        tk.save_async(tmp_path / "file", {}).result()
    tk.save(tmp_path / "fine", {})
    tk.save_async(tmp_path / "file", {}).wait()
    with pytest.raises(tk.CheckpointError, match="is a file"):
        tk.save(tmp_path / "fine", {})
    tk.save(tmp_path / "fine", {})


def test_exit_waits_for_saves_and_fails_if_one_did(tmp_path):
    code = """
        import atexit, sys
        atexit.register(print, "handlers ran")
        import numpy as np, tensorkeep as tk
        log = open(sys.argv[1] + ".log", "w")
        log.write("buffered")
        tk.save_async(sys.argv[1], np.ones(1 << 23))
    """
    python(code, tmp_path / "late")
    assert tk.verify(tmp_path / "late").nbytes == 8 << 23
    (tmp_path / "file").touch()
    failed = python(code, tmp_path / "file", check=False)
    assert failed.returncode == 1 and "background save failed" in failed.stderr
    assert "handlers ran" in failed.stdout and (tmp_path / "file.log").read_text() == "buffered"


def test_a_first_save_from_an_exit_handler_is_written(tmp_path):
    python("import atexit, sys, tensorkeep as tk; atexit.register(lambda: tk.save_async(sys.argv[1], 7))", tmp_path)
    assert tk.load(tmp_path) == 7


def test_an_interrupt_while_a_save_starts_blocks_no_later_one(tmp_path, monkeypatch):
    def interrupted(self):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupted)
        tk.save_async(tmp_path, 1)
    tk.save_async(tmp_path, 2).result(30)
    assert tk.load(tmp_path) == 2


def test_two_spellings_of_a_path_land_in_order(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    tk.save_async(tmp_path / "link" / "c", np.ones(1 << 22))
    tk.save(tmp_path / "c", 2)
    assert tk.load(tmp_path / "link" / "c") == 2
