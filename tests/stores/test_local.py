"""The local store's ways past and into the page cache, which only large files take."""

import os
import sys
from itertools import pairwise

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep import transfer
from tensorkeep.stores import locate
from tensorkeep.tensor import from_array
from tensorkeep.transfer import buffers


@pytest.mark.parametrize("size", [1 << 21, (1 << 21) + 1, (1 << 21) + 4096, 3_000_001])
@pytest.mark.parametrize("pieces", [2, 30, 500])
def test_ragged_writes_in_any_order_make_the_same_file(tmp_path, size, pieces):
    rng = np.random.default_rng(size + pieces)
    data = buffers.allocate(size)
    data[:] = rng.integers(1, 256, size)
    ranges = list(pairwise([0, *sorted(rng.integers(0, size, pieces).tolist()), size]))
    rng.shuffle(ranges)
    with locate(tmp_path / "file").create(size) as writer:
        transfer.run(lambda span: writer.write_at(span[0], data.data[slice(*span)]), ranges)
    assert (tmp_path / "file").read_bytes() == data.tobytes()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what is cached")
def test_what_ranks_share_is_read_through_the_page_cache(tmp_path):
    values, out = np.arange(3_000_001), np.zeros(3_000_001, int)
    tk.save(tmp_path / "c", {"w": values})
    with tk.open(tmp_path / "c") as checkpoint:
        stored = checkpoint["w"]
        transfer.fill([(stored, from_array(out))], shared=True)
        assert np.array_equal(out, values) and stored.file.is_cached(stored.offset, stored.nbytes)


def test_a_file_cut_under_ranks_that_share_it_is_damage(tmp_path):
    tk.save(tmp_path / "c", {"w": np.arange(3_000_000)})
    with tk.open(tmp_path / "c") as checkpoint:
        stored = checkpoint["w"]
        stored[:10_000]  # so that the file is mapped at its full size
        os.truncate(stored.file.place.local_path, 1 << 20)
        with pytest.raises(tk.DamagedCheckpointError, match="'w'.*truncated"):
            transfer.fill([(stored, from_array(np.zeros(3_000_000, int)))], shared=True)
