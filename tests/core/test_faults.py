"""Whatever goes wrong, the path holds the old checkpoint or the new one, and damage is never a wrong value."""

import errno
import multiprocessing
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from faults import Killed, every_failure
from support import assert_same, data_files, flip, random_array

import tensorkeep as tk
from tensorkeep.stores.local import system

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc, fork and direct I/O")
KINDS = {
    "native": ("c", {}),
    "compressed": ("c", {"compress": True}),
    "safetensors": ("c.safetensors", {}),
    "shards": ("c.safetensors", {"max_shard_size": 50}),
}
kinds = pytest.mark.parametrize(("name", "options"), KINDS.values(), ids=KINDS)


def state(version, size=6):
    return {"version": version, "a": np.full(size, version), "b": np.full(6, version)}


def version_at(path):
    if not tk.exists(path):
        return None
    loaded = tk.load(path)
    assert_same(loaded, state(loaded["version"], len(loaded["a"])))
    return loaded["version"]


def listing(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file())


@linux_only
@kinds
@pytest.mark.parametrize("old", [None, 1])
def test_any_call_may_fail(tmp_path, monkeypatch, name, options, old):
    path = tmp_path / "disk" / name
    runs = every_failure(
        monkeypatch,
        path.parent,
        lambda: old and tk.save(path, state(old), **options),
        lambda: tk.save(path, state(2, 200_000), **options),
    )
    for disk, error in runs:
        assert version_at(path) in ((old, 2) if error else (2,))
        assert error or disk.failed != "fsync"
        if error:
            assert isinstance(error, tk.StorageError) and error.errno == errno.ENOSPC
            assert "No space left" in str(error) and str(tmp_path) in str(error)
    assert disk.calls > 5


@linux_only
@kinds
@pytest.mark.parametrize("old", [None, 1])
def test_the_power_may_go_at_any_moment(tmp_path, monkeypatch, name, options, old):
    path = tmp_path / "disk" / name
    tk.save(tmp_path / "clean" / name, state(3), **options)
    runs = every_failure(
        monkeypatch,
        path.parent,
        lambda: old and tk.save(path, state(old), **options),
        lambda: tk.save(path, state(2), **options),
        Killed(),
    )
    for disk, error in runs:
        for survivor in disk.after_power_cut(tmp_path / "after"):
            assert version_at(survivor / name) in ((old, 2) if error else (2,))
        tk.save(path, state(3), **options)
        assert version_at(path) == 3
        if "max_shard_size" not in options:  # shards with the usual names cannot be told from a user's
            assert len(listing(path.parent)) == len(listing(tmp_path / "clean")), "the next save sweeps up"


@linux_only
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # a killed run is never closed
def test_the_power_may_go_at_any_moment_of_a_run(tmp_path, monkeypatch):
    def advance(*steps):
        with tk.Run(tmp_path / "disk" / "run", keep_last=2) as run:
            for step in steps:
                run.save(step, state(step) | {"frozen": np.ones(99)})

    for disk, error in every_failure(
        monkeypatch, tmp_path / "disk", lambda: advance(1, 2, 3), lambda: advance(4), Killed()
    ):
        for survivor in disk.after_power_cut(tmp_path / "after"):
            steps = [tk.load(step.path)["version"] for step in tk.Run(survivor / "run").history()]
            assert steps[-2:] in (([2, 3], [3, 4]) if error else ([3, 4],))


def test_sigkill_at_random_moments(path):
    code = """if True:
        import sys, itertools, numpy as np, tensorkeep as tk
        for version in itertools.count():
            tk.save(sys.argv[1], {"version": version, "a": np.full(1 << 19, version), "b": np.full(6, version)})
            print(version, flush=True)
    """
    delays = random.Random(0)
    for _ in range(4):
        with subprocess.Popen([sys.executable, "-c", code, path], stdout=subprocess.PIPE) as writer:
            first = writer.stdout.readline()
            time.sleep(delays.uniform(0, 0.05))
            writer.kill()
            acknowledged = int((first + writer.stdout.read()).split()[-1])
        assert version_at(path) in (acknowledged, acknowledged + 1)


@kinds
def test_writers_and_readers_at_once(tmp_path, name, options):
    path = tmp_path / name
    tk.save(path, state(0), **options)
    files = len(listing(tmp_path))

    def work(version):
        for _ in range(10):
            tk.save(path, state(version), **options)
            assert version_at(path) is not None

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, (1, 2, 3)))
    assert len(listing(tmp_path)) == files


def test_an_open_checkpoint_outlives_its_replacement(path):
    tk.save(path, state(1))
    with tk.open(path) as checkpoint:
        tk.save(path, state(2))
        assert checkpoint["a"].read()[0] == 1
    with pytest.raises(tk.UsageError, match="closed"):
        checkpoint["a"].read()


@pytest.mark.parametrize("kind", ["native", "compressed", "safetensors"])
def test_every_flipped_bit_and_every_cut_is_noticed(tmp_path, kind):
    name, options = KINDS[kind]
    tied = np.ones(2, "float32")
    tk.save(tmp_path / name, {"w": tied, "v": tied, "text": np.array(["a"], object), "rate": 1e-7}, **options)
    for file in (path for path in tmp_path.rglob("*") if path.is_file()):
        whole = file.read_bytes()
        flipped = (whole[:n] + bytes([whole[n] ^ 1 << n % 8]) + whole[n + 1 :] for n in range(len(whole)))
        for damaged in (*flipped, *(whole[:n] for n in range(0, len(whole), 3)), whole + b"\0"):
            file.write_bytes(damaged)
            with pytest.raises(tk.CheckpointError, match=file.name):
                tk.verify(tmp_path / name)
        file.write_bytes(whole)
    assert tk.verify(tmp_path / name).complete


def test_damage_names_the_file_and_the_tensor_and_spares_other_slices(path):
    array = random_array((3 << 18,))
    tk.save(path, {"small": np.ones(8), "big": array})
    file = data_files(path)[0] if path.is_dir() else path
    flip(file, -5)
    with tk.open(path) as checkpoint:
        assert_same(checkpoint["big"][: 2 << 18], array[: 2 << 18])
        with pytest.raises(tk.DamagedCheckpointError, match=f"{file.name}: tensor 'big'"):
            checkpoint["big"][-1000]
    os.truncate(file, file.stat().st_size - 1)
    assert not tk.exists(path)
    with pytest.raises(tk.DamagedCheckpointError, match=f"{file.name}: .*tensor 'big'"):
        tk.load(path)


def test_saving_removes_only_its_own_files(tmp_path):
    tk.save(tmp_path, state(1))
    others = ["notes.txt", "data-0123456789abcdef0123-000.safetensors", f"{data_files(tmp_path)[0].name}.bak"]
    for name in others:
        (tmp_path / name).write_text("mine")
    flip(tmp_path / "checkpoint.json", 60)
    tk.save(tmp_path, state(2))
    assert set(others) < set(listing(tmp_path)) and len(listing(tmp_path)) == 5


def test_what_is_in_the_way_is_left_alone(tmp_path):
    (tmp_path / "checkpoint.json").write_text("{}")
    (tmp_path / "folder.safetensors").mkdir()
    for path in (tmp_path, tmp_path / "checkpoint.json" / "x", tmp_path / "folder.safetensors"):
        with pytest.raises(tk.CheckpointError):
            tk.save(path, state(1))
    assert listing(tmp_path) == ["checkpoint.json"] and (tmp_path / "checkpoint.json").read_text() == "{}"


@linux_only
def test_a_private_checkpoint_stays_private(path):
    tk.save(path, state(1))
    files = lambda: [file for file in path.parent.rglob("*") if file.is_file()]  # noqa: E731
    for file in files():
        file.chmod(0o600)
    tk.save(path, state(2))
    assert {file.stat().st_mode & 0o777 for file in files()} == {0o600}


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_it_works_after_fork(path):
    def child():
        tk.save_async(path, state(version_at(path) + 1, 1 << 21)).result()

    tk.save_async(path, state(1, 1 << 21)).result()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert version_at(path) == 2


@linux_only
@pytest.mark.parametrize(
    "system_lacks", ["nothing", "O_DIRECT", "direct transfers", "preadv", "whole transfers", "flock"]
)
def test_lesser_systems_get_a_correct_path(path, monkeypatch, system_lacks):
    import fcntl

    def limited(real):
        def call(descriptor, buffers, offset):
            if system_lacks == "whole transfers":
                return real(descriptor, [buffers[0][:100_001]], offset)
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
                raise OSError(errno.EINVAL, "Invalid argument")
            return real(descriptor, buffers, offset)

        return call

    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if system_lacks == "O_DIRECT":
        monkeypatch.setattr(system, "DIRECT", 0)
    elif system_lacks == "flock":
        monkeypatch.setattr(fcntl, "flock", no_locks)
    for name in ("preadv", "pwritev"):
        if system_lacks == "preadv":
            monkeypatch.delattr(os, name)
        elif system_lacks.endswith("transfers"):
            monkeypatch.setattr(os, name, limited(getattr(os, name)))
    arrays = [random_array((size,), "uint8", size) for size in (9_000_001, 3, 4095, 4097, 5_000_000)]
    for _ in range(2):
        tk.save(path, arrays)
        assert_same(tk.load(path), arrays)
