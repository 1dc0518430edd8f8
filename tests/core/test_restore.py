"""What `restore` checks, skips and reports."""

import collections
import dataclasses

import numpy as np
import pytest
from support import assert_same, data_files, flip

import tensorkeep as tk


def test_plain_data_takes_the_stored_shape_in_the_same_objects(path):
    saved = {
        "history": [1.0, 0.5],
        "seen": collections.Counter(a=1),
        "best": {"w": np.ones(2)},
        "log": {"a": 1, "b": 2},
        "tags": {"x"},
    }
    tk.save(path, saved)
    state = {"history": [9.0] * 5, "seen": collections.Counter(z=4), "best": None, "log": {"a": 0}, "tags": set()}
    history, seen = state["history"], state["seen"]
    tk.restore(path, state)
    assert_same(state, saved)
    assert state["history"] is history and state["seen"] is seen


@pytest.mark.parametrize(
    ("change", "field", "message"),
    [
        ({"c": np.zeros(1)}, "missing", "Missing.*'c'"),
        ({"b": ...}, "unexpected", "Unexpected.*'b'"),
        ({"b": np.zeros(4)}, "mismatched", r"'b'.*float64\[3\].*float64\[4\]"),
        ({"b": np.zeros(3, "float32")}, "mismatched", "float64 to float32.*cast=True"),
        ({"b": {"x": np.zeros(3)}}, "mismatched", "'b'.*a dict"),
    ],
)
def test_a_misfit_changes_nothing_unless_told_to_skip_it(path, change, field, message):
    tk.save(path, {"a": np.ones(2), "step": 5, "b": np.ones(3)})
    state = {
        key: value
        for key, value in ({"a": np.zeros(2), "step": 0, "b": np.zeros(3)} | change).items()
        if value is not ...
    }
    with pytest.raises(tk.MismatchError, match=message):
        tk.restore(path, state)
    assert not state["a"].any() and state["step"] == 0
    report = tk.restore(path, state, strict=False)
    assert list(getattr(report, field)) == list(change)
    assert state["a"].all() and state["step"] == 5


def test_casts_are_lossless_or_asked_for(path):
    tk.save(path, np.array([1.5, 1 / 3], "float32"))
    wide, narrow = np.zeros(2), np.zeros(2, "float16")
    tk.restore(path, wide)
    tk.restore(path, narrow, cast=True)
    assert wide[1] == np.float32(1 / 3) and narrow[1] == np.float16(1 / 3)
    assert_same(tk.load(path, like=narrow), narrow)


@pytest.mark.parametrize(
    ("stored", "advice"),
    [
        ({"state_dict": {"model.w": 1, "model.b": 1}}, "select='state_dict', strip_prefix='model.'"),
        ({"net.w": 1, "net.b": 1}, "strip_prefix='net.'"),
    ],
)
def test_restoring_nothing_suggests_what_would_match(path, stored, advice):
    tk.save(path, stored)
    with pytest.raises(tk.MismatchError, match=advice):
        tk.restore(path, {"w": np.zeros(()), "b": np.zeros(())}, strict=False)


def test_a_tie_in_the_state_cannot_take_two_values(path):
    tied = np.zeros(2)
    tk.save(path, {"a": np.ones(2), "b": np.ones(2)})
    tk.restore(path, {"a": tied, "b": tied})
    tk.save(path, {"a": np.full(2, 2.0), "b": np.full(2, 3.0)})
    with pytest.raises(tk.MismatchError, match="tied"):
        tk.restore(path, {"a": tied, "b": tied})
    assert (tied == 1).all()


def test_an_immutable_root_is_refused(path):
    tk.save(path, (np.ones(1), 2))
    with pytest.raises(tk.UsageError, match="like="):
        tk.restore(path, (np.zeros(1), 0))


class Buffer:
    def __init__(self, rows=0):
        self.rows, self.sizes = np.ones((rows, 2)), [rows] * rows

    def state_dict(self):
        return {"rows": self.rows, "sizes": self.sizes}

    def load_state_dict(self, state):
        self.rows, self.sizes = state["rows"], state["sizes"]


def test_anything_with_a_state_dict(path):
    tk.save(path, {"buffer": Buffer(3)})
    state = {"buffer": Buffer()}
    built = tk.load(path, like=state)["buffer"]
    assert built.sizes == [3, 3, 3] and not state["buffer"].sizes
    tk.restore(path, state)
    assert state["buffer"].rows.shape == (3, 2)
    tk.restore(path, {"buffer": (other := Buffer(2))})
    assert len(other.rows) == 3
    other.rows = np.ones((3, 5))
    with pytest.raises(tk.MismatchError, match="buffer/rows"):
        tk.restore(path, {"buffer": other})


def test_damage_found_midway_says_that_the_state_is_partly_overwritten(tmp_path):
    tk.save(tmp_path / "c", {"w": np.ones(100)})
    flip(data_files(tmp_path / "c")[0], -1)
    with pytest.raises(tk.DamagedCheckpointError, match="tensor 'w'.*partly overwritten"):
        tk.restore(tmp_path / "c", {"w": np.zeros(100)})


@pytest.mark.parametrize("format", ["tf-v1", "caffe2"])
def test_plain_values_return_as_plain_from_formats_that_hold_only_tensors(tmp_path, format):
    tk.save(tmp_path / "c", saved := {"step": 3, "note": "é", "rate": 0.5, "done": True}, format=format)
    tk.restore(tmp_path / "c", state := {"step": 0, "note": "", "rate": 0.0, "done": False})
    assert_same(state, saved)


def test_one_list_under_two_names_takes_two_histories_and_order_is_the_stored_one(path):
    tk.save(path, saved := {"train": [1.0], "test": [2.0], "recent": collections.OrderedDict(b=1, a=2)})
    state = dict.fromkeys(["train", "test"], shared := []) | {"recent": collections.OrderedDict(a=0, b=0)}
    tk.restore(path, state)
    assert_same(state, saved)
    assert state["train"] is shared


def test_a_dataclass_keeps_attributes_that_are_no_fields_and_fields_not_yet_set(path):
    @dataclasses.dataclass
    class Tracker:
        last: int = dataclasses.field(init=False)

        def __post_init__(self):
            self.best = 0

    source, target = Tracker(), Tracker()
    source.best, source.last = 5, 3
    tk.save(path, source)
    tk.restore(path, target)
    assert (target.best, target.last) == (5, 3)


def test_like_leaves_a_users_mapping_as_it_was(path):
    tk.save(path, {"rate": 1})
    like = collections.ChainMap({"rate": 0})
    assert (tk.load(path, like=like)["rate"], like["rate"]) == (1, 0)


@pytest.mark.parametrize("options", [{"include": "typo"}, {"include": 3}, {"rename": len}, {"select": ["w"]}], ids=str)
def test_a_wrong_filter_does_not_replace_a_good_checkpoint(path, options):
    tk.save(path, {"w": 1})
    with pytest.raises(tk.UsageError):
        tk.save(path, {"w": 2}, **options)
    assert tk.load(path) == {"w": 1}


def test_shards_are_not_hidden_behind_a_native_checkpoint(tmp_path):
    tk.save(tmp_path, {"w": np.ones(1)})
    with pytest.raises(tk.UsageError, match="native"):
        tk.save(tmp_path, {"w": np.zeros(1)}, format="safetensors", max_shard_size="1GB")
