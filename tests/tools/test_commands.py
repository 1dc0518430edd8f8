"""What holds for every command, and the commands on runs."""

import os
import re
import signal
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import data_files, flip, python

import tensorkeep as tk
from tensorkeep.display import checkpoint_html, run_html

HOSTILE = "<script>alert(1)<\\script>\"'><img src=x onerror=y>\x1b]0;title\x07\x9b2J\u202e[red]"
COMMAND = [sys.executable, "-m", "tensorkeep"]


def train(path="run", losses=(3, 1, float("nan"), 2), layer="moving", metric="loss"):
    with tk.Run(path, keep_last=99, keep_best=(metric, "min")) as run:
        for step, loss in enumerate(losses, 1):
            state = {"frozen": {"w": np.ones(9)}, layer: {"w": np.full(9, 2.0**step)}, "note": layer * step}
            run.save(10 * step, state, metrics={metric: loss})


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_verify_says_what_it_could_check_and_exits_with_1_on_damage(cli):
    tk.save("a", {"w": np.ones(100)})
    safetensors.numpy.save_file({"w": np.ones(100)}, "plain.safetensors")
    assert "is intact" in cli("verify", "a")
    assert "no checksums" in cli("verify", "plain.safetensors")
    assert cli("verify", "plain.safetensors", "--json")["complete"] is False
    flip(data_files("a")[0], -1)
    assert "'w' fails its checksum" in cli("verify", "a", code=1)
    assert cli("verify", "a", "--json", code=1)["ok"] is False
    cli("verify", "missing", code=2)


def test_ls_marks_the_best_and_the_latest_step(cli):
    train()
    shown = cli("ls", "run")
    assert re.search(r"(?m)^ +20 .* 1  best$", shown) and re.search(r"(?m)^ +40 .* 2  latest$", shown)
    assert "loss  █▁ ▅  3 → 2" in shown
    steps = cli("ls", "run", "--json")["steps"]
    assert [(step["step"], step["metrics"]["loss"]) for step in steps] == [(10, 3), (20, 1), (30, "NaN"), (40, 2)]
    assert "not a run" in cli("ls", "nothing", code=2)


def test_the_heat_map_has_each_layers_change_and_passes_over_damage(cli):
    train()
    for file in data_files("run/step-00000040"):
        if file.stat().st_nlink == 1:  # not the one that it shares with step 20
            flip(file, -1)
    cli("ls", "run", "--html", "run.html")
    page = Path("run.html").read_text()
    assert "moving, step 10 to 20: 100%" in page and "frozen, step 20 to 30: unchanged" in page
    assert "moving, step 30 to 40: not compared" in page


def test_prune_removes_only_when_told_to(cli):
    train()
    before = sorted(Path("run").glob("step*"))
    assert "Say what to keep" in cli("prune", "run", code=2)
    assert "loss:min" in cli("prune", "run", "--keep-best", "loss", code=2)
    assert "Would remove 3 steps: 10, 20 (the best), 30." in cli("prune", "run", "--keep-last", 1, "--dry-run")
    assert sorted(Path("run").glob("step*")) == before
    removed = cli("prune", "run", "--keep-best", "loss:min", "--keep-every", 30, "--json")["removed"]
    assert [step["step"] for step in removed] == [10]
    assert sorted(Path("run").glob("step*")) == before[1:]


def test_an_export_leaves_the_runs_own_record_behind_and_a_copy_keeps_it(cli):
    train()
    cli("convert", "run@best", "part", "--select", "moving")
    cli("convert", "run@best", "whole")
    assert tk.load("part")["w"][0] == 4
    assert "run" not in tk.open("part").extras
    assert tk.open("whole").extras["run"] == tk.open("run@20").extras["run"]


@pytest.mark.parametrize(
    "command", [("inspect", "run"), ("inspect", "--stats", "run"), ("diff", "run@10", "run"), ("ls", "run")]
)
def test_names_from_files_stay_text(cli, command):
    train(layer=HOSTILE, metric=HOSTILE)
    code = int(command[0] == "diff")
    shown = cli(*command, code=code)
    assert "<script>" in shown and shown.replace("\n", "").isprintable()
    cli(*command, "--html", "page.html", code=code)
    assert_inert(Path("page.html").read_text("utf-8"))


def assert_inert(text):
    page = Page(text)
    assert "<script>alert(1)" in page.text and text.replace("\n", "").isprintable()
    assert not page.tags & {"script", "img", "link", "a", "iframe"}
    assert not page.attributes & {"src", "href", "onerror"} and "url(" not in text


def test_a_notebook_shows_checkpoints_diffs_and_runs():
    train(layer=HOSTILE, metric=HOSTILE)
    with tk.open("run") as checkpoint:
        assert_inert(checkpoint_html(checkpoint))
    assert_inert(run_html("run"))
    assert_inert(tk.diff("run@10", "run")._repr_html_())
    assert "steps saved" in run_html("not-started")


def test_an_empty_checkpoint_can_be_shown(cli):
    tk.save("a", {})
    assert "0 tensors" in cli("inspect", "a") and "0 tensors" in cli("inspect", "a", "--stats")
    assert "<h1>a</h1>" in cli("inspect", "a", "--html", "-")
    assert "No differences" in cli("diff", "a", "a", "--html", "-")


def test_a_page_never_replaces_a_checkpoint(cli):
    tk.save("a.safetensors", {"step": 1})
    cli("inspect", "--html", "a.safetensors", "a.safetensors", code=2)
    assert tk.load("a.safetensors") == {"step": 1}


def test_a_closed_pipe_ends_the_command_quietly():
    tk.save("a", {"w": np.ones(1)})
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*COMMAND, "inspect", "a"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_terminal_that_is_not_unicode_still_gets_the_tree():
    tk.save("a", {"模型": {"w": np.ones(1), "b": np.ones(2)}})
    result = subprocess.run(
        [*COMMAND, "inspect", "a"], capture_output=True, env={**os.environ, "PYTHONIOENCODING": "cp1252"}
    )
    assert result.returncode == 0 and b"float64" in result.stdout


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("target", ["b", "b.safetensors"])
def test_ctrl_c_leaves_nothing_behind_and_prints_no_traceback(target):
    tk.save("a", {"w": np.ones(20_000_000, np.float32)})
    code = f"""
        import os, signal, sys, threading, time
        from tensorkeep.cli import main
        from tensorkeep.transfer import progress
        signal.signal(signal.SIGINT, signal.default_int_handler)
        once = threading.Lock()
        def interrupt(nbytes):
            if once.acquire(blocking=False):
                os.kill(os.getpid(), {signal.SIGINT.value})
                time.sleep(0.2)
        with progress.observed(interrupt):
            sys.argv[1:] = ["convert", "a", {target!r}]
            main()
    """
    result = python(code, check=False)
    assert (result.returncode, result.stderr) == (130, "")
    assert os.listdir() == ["a"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("module", ["click", "numpy", "datetime", "tensorkeep.tools.convert"])
def test_ctrl_c_while_the_command_is_being_imported_prints_nothing(module):
    code = f"""
        import runpy, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(lambda event, args: event == "import" and args[0] == {module!r} and signal.raise_signal(2))
        sys.argv[1:] = ["convert", "a", "b"]
        runpy.run_module("tensorkeep", run_name="__main__")
    """
    result = python(code, check=False)
    assert (result.returncode, result.stderr) == (130, "")


def test_a_terminal_gets_a_progress_bar_and_the_json_stays_clean():
    pty = pytest.importorskip("pty")
    tk.save("a", {"w": np.ones(1000)})
    ours, theirs = pty.openpty()
    options = {"stdout": subprocess.PIPE, "stderr": theirs, "env": {**os.environ, "TERM": "xterm"}}
    result = subprocess.run([*COMMAND, "verify", "a", "--json"], **options)
    drawn = os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert b"Verifying" in drawn and result.stdout.startswith(b"{")
