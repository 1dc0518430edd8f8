"""The options that every reading call shares, and paths."""

import re

import numpy as np
import pytest
from support import assert_same, python

import tensorkeep as tk

STATE = {"model": {"body.w": np.ones(2), "head.w": np.zeros(1)}, "moments": [np.ones(1), np.ones(3)], "step": 3}


@pytest.fixture
def saved(path):
    tk.save(path, STATE)
    return path


def outline(tree):
    return {key: outline(child) for key, child in tree.items()} if isinstance(tree, dict) else type(tree).__name__[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"select": "model"}, {"body.w": "n", "head.w": "n"}),
        ({"select": "moments/1"}, "n"),
        ({"select": "model", "exclude": ["head.*"]}, {"body.w": "n"}),
        ({"include": ["step", "*.w"], "exclude": "*body*"}, {"model": {"head.w": "n"}, "step": "i"}),
        ({"include": "moments"}, {"moments": "l"}),
        ({"include": "moments/1"}, {"moments": {1: "n"}}),
        ({"strip_prefix": "model/"}, {"body.w": "n", "head.w": "n", "moments": "l", "step": "i"}),
        ({"select": "model", "strip_prefix": "body.", "add_prefix": "x."}, {"x.w": "n", "x.head.w": "n"}),
        ({"rename": {"moments": "m", "step": "n"}, "exclude": "model"}, {"m": "l", "n": "i"}),
        (
            {"rename": {"model/*.w": "model/*.weight"}, "include": "*.weight"},
            {"model": {"body.weight": "n", "head.weight": "n"}},
        ),
        ({"select": "model", "rename": {re.compile(r"^(\w)\w+"): r"\1"}}, {"b.w": "n", "h.w": "n"}),
    ],
    ids=str,
)
def test_naming_options_work_on_load_and_on_save(saved, options, expected):
    assert outline(tk.load(saved, **options)) == expected
    tk.save(saved, STATE, **options)
    assert outline(tk.load(saved)) == expected


def test_names_that_collide_are_an_error(saved):
    with pytest.raises(tk.UsageError, match="both be named 'step'"):
        tk.load(saved, rename={"moments/0": "step"})


def test_an_unknown_name_lists_the_choices(saved):
    with pytest.raises(KeyError, match="Choose from 'model'"):
        tk.load(saved, select="modle")
    with tk.open(saved) as checkpoint, pytest.raises(tk.CheckpointError, match="Did you mean 'model/body.w'"):
        checkpoint["model/body.W"]


def test_flat_names_fill_nested_states_and_the_other_way(path):
    tk.save(
        path,
        {
            "model/body.w": np.ones(2),
            "model/head.w": np.zeros(1),
            "moments/0": np.ones(1),
            "moments/1": np.ones(3),
            "step": 3,
        },
    )
    nested = {"model": {"body.w": np.zeros(2), "head.w": np.ones(1)}, "moments": [np.zeros(1), np.zeros(3)], "step": 0}
    tk.restore(path, nested)
    assert_same(nested, STATE)
    assert list(tk.load(path, select="model")) == ["body.w", "head.w"]
    tk.save(path, STATE)
    flat = {"model/body.w": np.zeros(2), "moments/1": np.zeros(3)}
    report = tk.restore(path, flat, strict=False)
    assert flat["moments/1"].all() and sorted(report.unexpected) == ["model/head.w", "moments/0", "step"]


def test_several_paths_merge_unless_a_wanted_name_is_in_two(saved, tmp_path):
    tk.save(tmp_path / "more", {"model": {"extra.w": np.ones(1)}, "step": 9})
    with pytest.raises(tk.CheckpointError, match="'step' is in both"):
        tk.load([saved, tmp_path / "more"])
    with tk.open(saved) as opened:
        assert list(tk.load([opened, tmp_path / "more"], select="model")) == ["body.w", "head.w", "extra.w"]
        assert opened["moments/0"].read() == 1


@pytest.mark.parametrize(
    "name", ["a b", "me@home", "100%25", "[1]", "é模", "x" * 250, "new/deep/folder"], ids=lambda n: n[:9]
)
def test_odd_paths(tmp_path, name):
    for path in (tmp_path / name, tmp_path / f"{name[:240]}.safetensors"):
        tk.save(path, STATE)
        assert_same(tk.load(f"file://{path}"), STATE)


def test_nothing_there(tmp_path):
    assert not tk.exists(tmp_path / "no") and not tk.exists(tmp_path)
    with pytest.raises(FileNotFoundError, match="no does not exist"):
        tk.load(tmp_path / "no")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("x.ckpt", {}, "format="),
        ("x", {"format": "zip"}, "no format named"),
        ("x", {"colour": 1}, "no option 'colour'"),
    ],
)
def test_unclear_saves_are_refused(tmp_path, name, options, message):
    with pytest.raises(tk.UsageError, match=message):
        tk.save(tmp_path / name, STATE, **options)


def test_dumps_needs_a_single_file_format():
    with pytest.raises(tk.UsageError, match="one file"):
        tk.dumps(STATE, format="native")


def test_import_brings_no_framework_and_a_missing_one_says_how_to_install_it(saved):
    code = """
        import sys, tensorkeep as tk
        assert not {"torch", "jax", "rich", "click"} & set(sys.modules)
        sys.modules["torch"] = None
        tk.load(sys.argv[1], framework="torch")
    """
    assert "pip install 'tensorkeep[torch]'" in python(code, saved, check=False).stderr
