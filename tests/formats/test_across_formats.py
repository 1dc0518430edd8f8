"""What every writable format must do alike."""

import warnings

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.tensor import from_array
from tensorkeep.tree import Tagged

WEIGHTS = {"w": np.arange(3, dtype=np.float32)}
WITHOUT_METADATA = ["numpy", "tf-v1", "tf-v2", "fcp-v1", "caffe2"]
FLAT = [*WITHOUT_METADATA, "tfjs", "tensorstream"]
FOLDERS = {
    "native": {"format": "native"},
    "tfjs": {"format": "tfjs"},
    "tensorstream": {"format": "tensorstream"},
    "lmdb": {"format": "caffe2", "db_type": "lmdb"},
    "leveldb": {"format": "caffe2", "db_type": "leveldb"},
}


@pytest.mark.parametrize("format", ["native", "safetensors", "torch", *FLAT])
def test_metadata_is_kept_or_named_in_a_warning(tmp_path, format):
    tk.save(tmp_path / "source", WEIGHTS, metadata={"licence": "MIT"})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tk.CheckpointWarning)
        tk.convert(tmp_path / "source", tmp_path / "quiet", format, metadata={})
        assert not caught
        tk.convert(tmp_path / "source", tmp_path / "target", format)
    with tk.open(tmp_path / "target") as target:
        kept = target.metadata.get("licence") == "MIT"
    assert kept == (format not in WITHOUT_METADATA)
    assert ["'licence'" in str(warning.message) for warning in caught] == [True] * (not kept)


@pytest.mark.parametrize("format", FLAT)
def test_losing_the_shape_of_a_sparse_tensor_is_not_silent(tmp_path, format):
    parts = {"indices": from_array(np.zeros((1, 3), np.int32)), "values": from_array(WEIGHTS["w"])}
    sparse = Tagged("torch.sparse", parts, {"layout": "sparse_coo", "shape": [9]})
    with pytest.warns(tk.CheckpointWarning, match="sparse 'graph/edges'"):
        tk.convert(tk.Checkpoint({"graph": {"edges": sparse}}), tmp_path / "target", format)


@pytest.mark.parametrize("old", FOLDERS)
@pytest.mark.parametrize("new", FOLDERS)
def test_a_save_over_another_format_is_what_opens_or_is_refused(tmp_path, old, new):
    tk.save(tmp_path, {"old": WEIGHTS["w"]}, **FOLDERS[old])
    before = sorted(tmp_path.iterdir())
    if new in (old, "native"):
        tk.save(tmp_path, {"new": WEIGHTS["w"]}, **FOLDERS[new])
        assert list(tk.load(tmp_path)) == ["new"]
        return
    with pytest.raises(tk.UsageError, match="[Cc]hoose .* folder"):
        tk.save(tmp_path, {"new": WEIGHTS["w"]}, **FOLDERS[new])
    assert sorted(tmp_path.iterdir()) == before and list(tk.load(tmp_path)) == ["old"]


def test_a_name_that_the_format_refuses_fails_in_add_and_not_in_build():
    builder = tk.Builder("caffe2")
    builder.add("abcd", WEIGHTS["w"])
    with pytest.raises(tk.UnsupportedError, match="a#%b"):
        builder.add("a#%b", WEIGHTS["w"])
    assert list(tk.loads(builder.build())) == ["abcd"]


def test_the_same_strings_do_not_differ_between_formats(tmp_path):
    tk.save(tmp_path / "a.npz", {"words": np.array(["né", "b"])})
    tk.convert(tmp_path / "a.npz", tmp_path / "a.fcp")
    assert not tk.diff(tmp_path / "a.npz", tmp_path / "a.fcp")
    tk.save(tmp_path / "b.npz", {"words": np.array(["né", "c"])})
    assert [change.differing for change in tk.diff(tmp_path / "a.fcp", tmp_path / "b.npz").changes] == [1]
