"""LMDB and LevelDB against their own libraries, and what a failed save leaves."""

import random
import shutil
import signal
import sys

import lmdb
import numpy as np
import pytest
from formats.recorded import damage
from support import DATA, assert_same, python, random_array

import tensorkeep as tk


@pytest.fixture
def plyvel():
    return pytest.importorskip("plyvel")


def record(name, array):
    """The key and value that Caffe2 stores for a tensor of one chunk."""
    data = tk.dumps({name: array}, "caffe2", chunk_size=0)
    return data[8 : 11 + len(name)], data[11 + len(name) :]


def history(times):
    """Names with new arrays, of every size and some compressible, or with None for a deletion."""
    chance = random.Random(0)
    for seed in range(times):
        size = chance.choice([0, 1, 30, 30, 30, 500, 1020, 8190, 70_000])
        array = random_array(size, chance.choice(["float32", "int64"]), seed) if seed % 3 else np.full(size, seed, "f4")
        yield f"layer{chance.randrange(times // 2)}/w", None if chance.random() < 0.15 else array


def assert_holds(path, state):
    assert_same(tk.load(path), {name: state[name] for name in sorted(state) if state[name] is not None})


def test_reads_the_last_transaction_of_an_lmdb_with_a_history(tmp_path):
    state = {}
    with lmdb.open(str(tmp_path), map_size=1 << 30, sync=False) as database:
        for count, (name, array) in enumerate(history(600)):
            name = name.rjust(400, "_")  # long keys make a deep tree
            state[name] = array
            with database.begin(write=True) as transaction:
                transaction.delete(f"{name}#%0".encode()) if array is None else transaction.put(*record(name, array))
            if count in (300, 301, 599):
                assert_holds(tmp_path, state)
        assert database.stat()["depth"] > 2
    assert_holds(tmp_path / "data.mdb", state)


@pytest.mark.parametrize("compression", ["snappy", None])
def test_reads_the_newest_values_of_a_leveldb_with_a_history(compression, plyvel, tmp_path):
    state, changes = {}, list(history(400))
    for session in range(4):
        options = {"write_buffer_size": 1 << 19, "compression": compression, "bloom_filter_bits": 10}
        with plyvel.DB(str(tmp_path), create_if_missing=True, **options) as database:
            for first in range(100 * session, 100 * session + 100, 4):
                with database.write_batch() as batch:
                    for name, array in changes[first : first + 4]:
                        state[name] = array
                        batch.delete(f"{name}#%0".encode()) if array is None else batch.put(*record(name, array))
            if session == 2:
                database.compact_range()
        assert_holds(tmp_path, state)
    assert tk.verify(tmp_path).complete


def test_reads_log_records_that_end_anywhere_near_a_block_boundary(plyvel, tmp_path):
    for size in range(32_690, 32_730):
        state = {"a": np.ones(size, "uint8"), "b": np.ones(3)}
        with plyvel.DB(str(tmp_path / str(size)), create_if_missing=True) as database:
            for name, array in state.items():
                database.put(*record(name, array))
        assert_holds(tmp_path / str(size), state)


@pytest.fixture
def state():
    return {name: array for name, array in history(600) if array is not None}


def test_lmdb_reads_what_we_write(state, tmp_path):
    tk.save(tmp_path / "a.lmdb", state)
    with lmdb.open(str(tmp_path / "a.lmdb"), readonly=True) as database, database.begin() as transaction:
        assert list(transaction.cursor()) == sorted(record(*item) for item in state.items())


def test_leveldb_reads_finds_and_changes_what_we_write(state, plyvel, tmp_path):
    path = tmp_path / "a.leveldb"
    for _ in range(2):  # the second time over a database that LevelDB has worked on
        tk.save(path, state)
        expected = sorted(record(*item) for item in state.items())
        with plyvel.DB(str(path), paranoid_checks=True) as database:
            assert list(database.iterator(verify_checksums=True)) == expected
            assert [(key, database.get(key)) for key, _ in expected] == expected
            database.put(*record(min(state), np.ones(1)))
            database.compact_range()
            database.put(*record("new", np.ones(1)))
        assert_holds(path, {**state, min(state): np.ones(1), "new": np.ones(1)})


@pytest.mark.parametrize("kind", ["minidb", "lmdb", "leveldb"])
@pytest.mark.parametrize("ending", ["raise OSError(28, 'No space left')", "os.kill(os.getpid(), 9)"])
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_failed_or_killed_save_keeps_the_old_database_and_the_next_sweeps(kind, ending, tmp_path):
    path = tmp_path / f"a.{kind}"
    tk.save(path, {"old": np.ones(2)})
    count = len(list(tmp_path.rglob("*")))
    program = f"""
        import os, sys, numpy as np, tensorkeep as tk
        def fail(*_):
            {ending}
        os.replace = fail
        tk.save(sys.argv[1], dict(lost=np.ones(2)))
    """
    result = python(program, path, check=False)
    assert result.returncode == -signal.SIGKILL or "StorageError" in result.stderr
    assert list(tk.load(path)) == ["old"]
    tk.save(path, {"new": np.ones(2)})
    assert list(tk.load(path)) == ["new"]
    assert len(list(tmp_path.rglob("*"))) == count


@pytest.mark.parametrize(("kind", "other"), [("lmdb", "leveldb"), ("leveldb", "lmdb")])
def test_a_save_leaves_other_files_and_other_checkpoints_alone(kind, other, tmp_path):
    tk.save(tmp_path, {"w": np.ones(1)}, format="caffe2", db_type=kind)
    (tmp_path / "train.log").write_text("mine")
    tk.save(tmp_path, {"v": np.ones(1)}, format="caffe2", db_type=kind)
    with pytest.raises(tk.UsageError, match=f"no {other} database"):
        tk.save(tmp_path, {"w": np.ones(1)}, format="caffe2", db_type=other)
    assert (tmp_path / "train.log").read_text() == "mine"
    assert list(tk.load(tmp_path)) == ["v"]


def test_a_name_too_long_for_lmdb_is_refused(tmp_path):
    with pytest.raises(tk.UnsupportedError, match="rename="):
        tk.save(tmp_path / "a.lmdb", {"n" * 510: np.ones(1)})
    assert not list(tmp_path.iterdir())


def test_an_lmdb_of_something_else_says_so(tmp_path):
    with lmdb.open(str(tmp_path)) as database, database.begin(write=True) as transaction:
        transaction.put(b"00000001", b"\x08\x03\x10\x20")
    with pytest.raises(tk.CheckpointError, match="not a Caffe2 blob"):
        tk.open(tmp_path)


def test_damage_to_an_lmdb_gives_a_checkpoint_error_or_values(tmp_path):
    path = shutil.copytree(DATA / "caffe2/lmdb/model.lmdb", tmp_path / "db")
    refused = 0
    for _ in damage(path, random.Random(0), 200):
        try:
            tk.load(path)
        except tk.CheckpointError:
            refused += 1
    assert refused > 40


@pytest.mark.parametrize("case", ["leveldb_log", "leveldb_table"])
def test_damage_to_a_leveldb_never_gives_a_wrong_value(case, tmp_path):
    path = shutil.copytree(DATA / "caffe2" / case / "model.leveldb", tmp_path / "db")
    whole, refused = tk.load(path), 0
    for _ in damage(path, random.Random(0), 300):
        try:
            assert_same(tk.load(path), whole)
        except tk.CheckpointError:
            refused += 1
    assert refused > 250
    for file in list(path.iterdir()):
        file.rename(tmp_path / "aside")
        assert not tk.exists(path)
        (tmp_path / "aside").rename(file)
