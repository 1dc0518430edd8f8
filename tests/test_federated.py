"""`federated.Session` on real TensorFlow."""

import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import assert_same

import tensorkeep as tk
from tensorkeep.federated import CheckpointOp, SaverDef, Session, SessionError
from tensorkeep.formats.containers.protobuf import delimited

tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1


def build():
    """Each hook appends its digit to `log`, so the number tells what ran and in which order."""
    with tf.Graph().as_default() as graph:
        w, log = v1.Variable([1, 2], name="w"), v1.Variable(0, name="log")
        tf.identity(w, "w_value"), tf.identity(log, "log_value"), tf.constant(b"a\0", name="text")
        for digit in range(1, 5):
            tf.group(log.assign(log * 10 + digit), name=f"hook{digit}")
        tf.group(w.assign(w * 2), name="double")
        tf.group(w.assign(v1.placeholder(tf.int32, [2], "fed")), name="take")
        v1.global_variables_initializer()
        kinds = [{"write_version": 1}, {"write_version": 2}, {"write_version": 2, "sharded": True}]
        savers = [v1.train.Saver({"w": w}, **kind).as_saver_def() for kind in kinds]
    return graph.as_graph_def().SerializeToString(), *savers


GRAPH, SAVER, *V2_SAVERS = build()
PLAIN = CheckpointOp(saver_def=SAVER)
HOOKED = replace(
    PLAIN, before_restore_op="hook1", after_restore_op="hook2", before_save_op="hook3", after_save_op="hook4"
)


def state(*values, name="w", dtype=np.int32):
    return tk.dumps({name: np.array(values, dtype)}, "tf-v1")


def look(session):
    return tuple(value.tolist() for value in session.get_outputs(["w_value", "log_value"]).values())


def code_of(function, *arguments):
    with pytest.raises(SessionError) as caught:
        function(*arguments)
    return caught.value.code


@pytest.fixture(params=["memory", "tmp_dir"])
def session(request, tmp_path):
    """No call, whether it fails or not, may leave a file."""
    folder = tmp_path / "odd [name] *"
    folder.mkdir()
    with Session(GRAPH, folder if request.param == "tmp_dir" else None) as session:
        session.run_op("init")
        yield session
    assert not os.listdir(folder) and not tf.io.gfile.glob(["ram://tensorkeep/*", "ram://tensorkeep/*/*"])


def test_a_bad_graph_is_reported_by_every_call_and_not_by_the_constructor():
    unknown = v1.GraphDef(node=[{"name": "a", "op": "NoSuchOp"}]).SerializeToString()
    for graph, code in [(b"junk", "INVALID_ARGUMENT"), (unknown, "NOT_FOUND")]:
        session = Session(graph)
        calls = [(session.ready,), (session.run_op, ""), (session.get_outputs, [])]
        calls += [(session.save_state, CheckpointOp()), (session.restore_state, CheckpointOp(), b"")]
        assert {code_of(*call) for call in calls} == {code}
    assert Session(b"").ready()


def test_nothing_is_initialized_implicitly_and_a_closed_session_says_so():
    with Session(GRAPH) as session:
        assert code_of(session.get_outputs, ["w_value"]) == "FAILED_PRECONDITION"
    with pytest.raises(SessionError, match="closed"):
        session.ready()


def test_ops_run_and_outputs_come_under_the_names_given(session):
    session.run_op("")
    session.run_op("double")
    doubled = np.array([2, 4], np.int32)
    expected = {"w_value": doubled, "w_value:0": doubled, "text": np.array(b"a\0", object)}
    assert_same(session.get_outputs(list(expected)), expected)
    assert session.get_outputs([]) == {}


def test_errors_have_the_status_of_tensorflow_and_leave_the_session_usable(session):
    assert code_of(session.run_op, "nope") == "NOT_FOUND"
    assert code_of(session.get_outputs, ["nope"]) == "INVALID_ARGUMENT"
    assert code_of(session.run_op, "take") == "INVALID_ARGUMENT"
    assert code_of(session.restore_state, PLAIN, state(1, 2, name="other")) == "NOT_FOUND"
    assert code_of(session.restore_state, PLAIN, state(1, 2, dtype=float)) == "INVALID_ARGUMENT"
    assert code_of(session.restore_state, PLAIN, b"junk") == "DATA_LOSS"
    assert look(session) == ([1, 2], 0)


def test_state_goes_in_and_out_as_bytes_between_its_hooks(session):
    session.restore_state(HOOKED, tk.dumps({"w": np.array([5, 6], np.int32), "extra": 1}, "tf-v1"))
    assert session.save_state(HOOKED) == state(5, 6)
    assert look(session) == ([5, 6], 1234)
    doubling = replace(PLAIN, before_save_op="double", after_save_op="double", after_restore_op="double")
    session.restore_state(doubling, state(1, 2))
    assert session.save_state(doubling) == state(4, 8)
    assert look(session)[0] == [8, 16]


def test_the_after_hook_follows_a_failed_saver_and_its_error_wins(session):
    code_of(session.restore_state, HOOKED, b"junk")
    for saver in V2_SAVERS:
        with pytest.raises(SessionError, match="write_version=V1"):
            session.save_state(replace(HOOKED, saver_def=saver))
    assert look(session) == ([1, 2], 123434)
    with pytest.raises(SessionError, match="'nope'"):
        session.restore_state(replace(PLAIN, after_restore_op="nope"), b"junk")


def test_nothing_follows_a_failed_before_hook(session):
    op = replace(HOOKED, before_restore_op="nope", before_save_op="nope")
    assert code_of(session.restore_state, op, state(5, 6)) == code_of(session.save_state, op) == "NOT_FOUND"
    assert look(session) == ([1, 2], 0)


def test_without_a_saver_only_the_hooks_run(session):
    op = replace(HOOKED, saver_def=None)
    session.restore_state(op, b"ignored")
    assert session.save_state(op) == b""
    assert look(session) == ([1, 2], 1234)


def test_tensors_are_fed_to_the_before_hook(session):
    op = CheckpointOp(before_restore_op="take", after_restore_op="double")
    session.restore_state(op, {"fed": np.array([3, 4], np.int32)})
    assert look(session)[0] == [6, 8]
    session.restore_state(op, {"fed:0": [1, 1]})
    session.restore_state(CheckpointOp(after_restore_op="double"), {"unused": 1})
    for lossy in (np.array([1.5, 2]), [1.5, 2], [1 << 40, 2]):
        assert code_of(session.restore_state, op, {"fed": lossy}) == "INVALID_ARGUMENT"
    with pytest.raises(tk.UsageError, match="saver_def"):
        session.restore_state(HOOKED, {"fed": [1, 1]})
    assert look(session) == ([4, 4], 0)


def test_a_checkpoint_op_parses_from_a_plan():
    hooks = b"".join(delimited(number, b"hook%d" % (number - 1)) for number in range(2, 6))
    ignored = delimited(6, delimited(1, b"side channel")) + delimited(7, b"token")
    assert CheckpointOp.parse(delimited(1, SAVER.SerializeToString()) + hooks + ignored) == HOOKED
    assert CheckpointOp.parse(delimited(1, b"")) == CheckpointOp(saver_def={}) == CheckpointOp(saver_def=SaverDef())
    assert CheckpointOp.parse(b"").saver_def is None
    with pytest.raises(tk.DamagedCheckpointError):
        CheckpointOp.parse(b"\x0a\x05")


@pytest.mark.parametrize("in_memory", [True, False])
def test_sessions_run_at_once_in_threads_and_processes(tmp_path, in_memory):
    folder = tmp_path / "shared"
    folder.mkdir()
    (tmp_path / "graph").write_bytes(GRAPH)
    program = f"""if True:
        import sys, numpy, tensorkeep as tk
        from tensorkeep.federated import *
        session, op = Session(open(sys.argv[1], "rb").read(), sys.argv[2]), {PLAIN!r}
        print(flush=True)
        for index in range(30):
            data = tk.dumps({{"w": numpy.int32([-1, index])}}, "tf-v1")
            session.restore_state(op, data)
            assert session.save_state(op) == data
    """

    def client(number):
        with Session(GRAPH, None if in_memory else folder) as session:
            for index in range(8):
                session.restore_state(PLAIN, state(number, index))
                assert session.save_state(PLAIN) == state(number, index)

    arguments = ["-c", "print()"] if in_memory else ["-c", program, tmp_path / "graph", folder]
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(client, range(6)))
    assert other.returncode == 0 and not os.listdir(folder)


def test_the_example_learns_over_federated_rounds():
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "federated.py"))
    np.testing.assert_allclose(example["main"]()["weights"], example["TRUTH"], atol=0.02)
