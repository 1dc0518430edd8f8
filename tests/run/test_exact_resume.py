"""A run that is killed again and again ends exactly as one that was not."""

import sys
from pathlib import Path

import pytest
from support import assert_same, python

import tensorkeep as tk

EXAMPLES = Path(__file__).parents[2] / "examples"

# Each trainer is forked from a process that has done the imports, which take far longer than the training.
DRIVER = """
    import importlib, os, random, signal, sys, time
    examples, name, folder = sys.argv[1:]
    sys.path.insert(0, examples)
    example, moments, total = importlib.import_module(name), random.Random(0), 300
    if name == "train_torch":
        import torch._dynamo

    def train(run, steps_before_kill=None):
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            os.dup2(writing, 1)
            example.train(f"{folder}/{run}", total)
            os._exit(0)
        os.close(writing)
        with open(reading) as lines:
            for count, line in enumerate(lines):
                if count == steps_before_kill:
                    time.sleep(moments.uniform(0, 0.002))
                    os.kill(child, signal.SIGKILL)
                    break
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert train("unbroken") == 0
    for _ in range(20):
        assert train("killed", moments.randrange(20)) == -signal.SIGKILL
    print(len([name for name in os.listdir(f"{folder}/killed") if name.startswith("step-")]))
    assert train("killed") == 0
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("example", ["train_torch", "train_jax"])
def test_twenty_kills_change_nothing(tmp_path, example):
    assert int(python(DRIVER, EXAMPLES, example, tmp_path).stdout) > 1, "the killed runs saved steps to resume"
    for which in ("latest", "best"):
        with tk.open(tmp_path / f"killed@{which}") as killed, tk.open(tmp_path / f"unbroken@{which}") as unbroken:
            assert killed.plain_values == unbroken.plain_values
            assert_same(*({name: tensor.read() for name, tensor in each.items()} for each in (killed, unbroken)))
    assert not (tmp_path / "killed" / "set-aside").exists()


def test_the_demo():
    result = python("import runpy, sys; runpy.run_path(sys.argv[1])", EXAMPLES / "demo.py")
    assert "bit for bit" in result.stdout
