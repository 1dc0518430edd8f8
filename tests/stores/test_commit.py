"""Saves to S3 that race, die, or lose their replies."""

import math

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats import native
from tensorkeep.stores import locate

COMMIT = r"PUT .*/(checkpoint|.*index)\.json"
SHARDS = {"format": "safetensors", "max_shard_size": 10}


def save(url, value, **options):
    tk.save(url, {"w": np.full(4, value), "v": np.full(4, value)}, **options)


def holds(url):
    """The saved value, and how many files there are."""
    state = tk.load(url)
    assert state["w"][0] == state["v"][0]
    return state["w"][0], len(locate(url).names())


@pytest.fixture
def no_retries(monkeypatch):
    monkeypatch.setenv("TENSORKEEP_RETRIES", "0")


@pytest.mark.parametrize("retries", ["0", "2"])
@pytest.mark.parametrize("fault", ["lose reply", "drop", 503])
def test_a_commit_that_goes_astray_still_succeeds(s3, proxy, monkeypatch, fault, retries):
    monkeypatch.setenv("TENSORKEEP_RETRIES", retries)
    for value in (1, 2):
        injected = proxy.fail(COMMIT, fault)
        save(s3, value)
        assert holds(s3) == (value, 2) and not injected.left


def test_nothing_is_deleted_while_the_outcome_is_unknown(s3, proxy, no_retries):
    save(s3, 1)
    proxy.fail(COMMIT, "hold", math.inf)
    with pytest.raises(tk.StorageError, match="not known"):
        save(s3, 2)
    assert holds(s3) == (1, 3)
    assert proxy.held[0]() < 300  # it arrives after all
    assert holds(s3) == (2, 3)
    proxy.faults.clear()
    save(s3, 3)
    assert holds(s3) == (3, 2)


def test_a_commit_that_arrives_after_its_files_were_swept_fails(s3, proxy, no_retries):
    save(s3, 1)
    proxy.fail(COMMIT, "hold", 3)
    with pytest.raises(tk.StorageError):
        save(s3, 2)
    save(s3, 3)
    assert proxy.held[0]() == 412 and holds(s3) == (3, 2)


def test_a_commit_that_cannot_be_confirmed_keeps_both_checkpoints_files(s3, proxy, no_retries):
    save(s3, 1)
    proxy.fail(COMMIT, lambda: proxy.fail("", "drop", math.inf) and "lose reply")
    with pytest.raises(tk.StorageError):
        save(s3, 2)
    proxy.faults.clear()
    assert holds(s3) == (2, 3)


@pytest.mark.parametrize("options", [{}, SHARDS], ids=["native", "shards"])
@pytest.mark.parametrize("moment", [r"PUT .*safetensors$", COMMIT], ids=["while writing", "at the commit"])
@pytest.mark.parametrize("earlier", [0, 1, 2])
def test_of_two_racing_saves_one_wins_whole(s3, proxy, earlier, moment, options):
    for _ in range(earlier):
        save(s3, 1, **options)
    proxy.fail(moment, lambda: save(s3, 3, **options))
    with pytest.raises((tk.ConflictError, tk.StorageError), match="another|exists"):
        save(s3, 2, **options)
    assert holds(s3) == (3, 3 if options else 2)


def test_a_save_that_changes_nothing_does_not_sweep_one_that_can_still_commit(s3, proxy):
    tk.save(s3, {"step": 1})
    proxy.fail(COMMIT, lambda: tk.save(s3, {"step": 1}) and None)
    try:
        save(s3, 2)
    except tk.ConflictError:  # where equal bytes make a new version
        assert tk.load(s3) == {"step": 1}
    else:
        assert holds(s3) == (2, 2)


def test_a_failed_save_keeps_the_last_checkpoint_and_other_files(s3, proxy):
    save(s3, 1)
    (locate(s3) / "data-0123456789abcdef0123-000.safetensors").write(b"a user's")
    proxy.fail("PUT .*/data-", 403)
    with pytest.raises(tk.AccessError):
        save(s3, 2)
    assert holds(s3) == (1, 3)
    save(s3, 3)
    assert holds(s3) == (3, 3)


def test_a_load_starts_again_when_the_checkpoint_is_replaced(s3, proxy):
    save(s3, 1)
    proxy.fail("GET .*/data-", lambda: save(s3, 2))
    assert holds(s3) == (2, 2)


@pytest.mark.parametrize(("format", "data"), [("safetensors", "-of-"), ("tfjs", ".bin"), ("tf-v2", ".data-")])
def test_a_load_starts_again_when_files_that_an_index_names_are_replaced(s3, proxy, format, data):
    options = SHARDS if format == "safetensors" else {"format": format}
    url = f"{s3}/model" if format == "tf-v2" else s3
    tk.save(url, {"w": np.float32([1, 1]), "v": np.float32([1, 1])}, **options)
    fault = proxy.fail(
        f"GET .*{data}", lambda: tk.save(url, {"w": np.float32([2, 2]), "v": np.float32([2, 2])}, **options) and None
    )
    assert {name: array.tolist() for name, array in tk.load(url).items()} == {"w": [2, 2], "v": [2, 2]}
    assert not fault.left


def test_removing_a_checkpoint_removes_its_data(s3):
    save(s3, 1)
    native.remove(locate(s3))
    assert locate(s3).info() is None
