"""Caffe2's databases beside its Save and Load operators, in a warm process of the Python that CAFFE2_PYTHON names.

No released Caffe2 has LMDB or LevelDB built in. There the peer is the database's library alone, moving the same
records without encoding or decoding them, which is less than Caffe2 would have to do.
"""

import importlib.util
import os
import struct
import subprocess

import numpy as np
from harness import (
    DISK,
    REPEATS,
    SCALE,
    US,
    aligned_noise,
    compare,
    direct_io,
    fsync,
    heading,
    make_warm,
    remove,
    scratch,
)

import tensorkeep as tk

WORKER = """
import sys
from caffe2.python import core, workspace
for line in sys.stdin:
    command, path = line.rstrip("\\n").split(" ", 1)
    common = dict(db=path, db_type="minidb", absolute_path=1)
    if command == "load":
        workspace.RunOperatorOnce(core.CreateOperator("Load", [], [], load_all=1, **common))
    elif command == "plan":
        save = core.CreateOperator("Save", workspace.Blobs(), [], **common).SerializeToString()
    elif command == "save":
        workspace.RunOperatorOnce(save)
    else:
        workspace.ResetWorkspace()
    print("done", flush=True)
"""


class Caffe2:
    def __init__(self, python):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen([python, "-c", WORKER], text=True, **pipes)

    def __call__(self, command, path=""):
        print(command, path, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n", f"Caffe2 could not {command}"


def weights(count, size, dtype):
    values = np.random.default_rng(0).standard_normal(size, np.float32).astype(dtype)
    return {f"layer{index}/w": values.copy() for index in range(max(1, int(count * SCALE)))}


def minidb(title, state, folder, caffe2, with_disk=False, repeats=REPEATS):
    ours, theirs = folder / "ours.minidb", folder / "theirs.minidb"
    tk.save(ours, state)
    saves = {US: lambda: tk.save(ours, state)}
    if caffe2:
        caffe2("reset")
        caffe2("load", ours)
        caffe2("plan", theirs)
        saves["Caffe2"] = lambda: (caffe2("save"), fsync(theirs))
    if with_disk:
        memory = aligned_noise(ours.stat().st_size)
        saves[DISK] = lambda: direct_io(folder / "raw", memory, write=True)
    paths = {US: ours, "Caffe2": theirs, DISK: folder / "raw"}
    compare(f"write minidb, {title}", saves, lambda name: remove(paths[name]), repeats)
    path = theirs if caffe2 else ours  # both read what Caffe2 wrote
    make_warm(path)
    loads = {US: lambda: tk.load(path)} | ({"Caffe2": lambda: caffe2("load", path)} if caffe2 else {})
    compare(f"read minidb, {title}", loads, lambda name: caffe2 and caffe2("reset"), repeats)
    compare(f"open minidb, {title}", {US: lambda: tk.open(path).close()})


def records_of(state):
    data, at, records = tk.dumps(state, "caffe2"), 0, []
    while at < len(data):
        key_size, size = struct.unpack_from("<ii", data, at)
        at += 8 + key_size + size
        records.append((data[at - size - key_size : at - size], data[at - size : at]))
    return records


def lmdb_peer(path, records=None):
    import lmdb

    with lmdb.open(str(path), map_size=1 << 40) as database, database.begin(write=bool(records)) as transaction:
        return transaction.cursor().putmulti(records) if records else list(transaction.cursor())


def plyvel_peer(path, records=None):
    import plyvel

    with plyvel.DB(str(path), create_if_missing=True, write_buffer_size=1 << 28, block_size=1 << 16) as database:
        return [database.put(*record) for record in records] if records else list(database.iterator())


def database(kind, library, peer, title, state, folder):
    ours, theirs = folder / f"ours.{kind}", folder / "theirs"
    saves, loads = {US: lambda: tk.save(ours, state)}, {US: lambda: tk.load(ours)}
    if importlib.util.find_spec(library):
        records = records_of(state)
        saves[f"{library} alone"] = lambda: (peer(theirs, records), fsync(theirs))
        loads[f"{library} alone"] = lambda: peer(theirs)
    compare(f"write {kind}, {title}", saves, lambda name: remove(ours if name == US else theirs))
    make_warm(ours)
    compare(f"read {kind}, {title}", loads)
    compare(f"open {kind}, {title}", {US: lambda: tk.open(ours).close()})
    remove(ours)
    remove(theirs)


def main():
    python = os.environ.get("CAFFE2_PYTHON")
    caffe2 = Caffe2(python) if python else None
    heading("Caffe2")
    with scratch() as folder:
        state, title = weights(50, 2_500_000, "float32"), f"{500 * SCALE:,.0f} MB of float32"
        minidb(title, state, folder, caffe2, with_disk=True, repeats=3 * REPEATS)
        database("lmdb", "lmdb", lmdb_peer, title, state, folder)
        database("leveldb", "plyvel", plyvel_peer, title, state, folder)
        minidb(f"{100 * SCALE:,.0f} MB of float16", weights(20, 2_500_000, "float16"), folder, caffe2)
        minidb(f"{100_000 * SCALE:,.0f} small tensors", weights(100_000, 64, "float32"), folder, caffe2)
    if caffe2:
        caffe2.process.communicate()


if __name__ == "__main__":
    main()
