"""When a rank fails, dies or stays away, the others raise and the last checkpoint stands."""

import errno
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from support import data_files, flip
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensorkeep as tk
from tensorkeep.stores.local.writer import LocalWriter


def state_at(step):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {"w": distribute_tensor(torch.full((12,), step), mesh, [Shard(0)], src_data_rank=None), "step": step}


def assert_holds(path, step):
    loaded = tk.load(path)
    assert (loaded["step"], loaded["w"].tolist()) == (step, [step] * 12)


def disk_full(self):
    raise tk.StorageError("No space left on device.", errno.ENOSPC)


def mishaps(rank, path):
    tk.save(path, state_at(1))
    files, finish = data_files(path), LocalWriter.finish
    for culprit in (0, 2):
        for save in (tk.save, lambda *arguments: tk.save_async(*arguments).result()):
            LocalWriter.finish = disk_full if rank == culprit else finish
            with pytest.raises(tk.StorageError, match="No space") as caught:
                save(path, state_at(2))
            assert caught.value.errno == errno.ENOSPC and (f"rank {culprit}" in str(caught.value)) == (rank != culprit)
            LocalWriter.finish = finish
            with pytest.raises(tk.UnsupportedError, match="pickling"):
                save(path, state_at(2) | {"odd": object() if rank == culprit else 0})
        if rank != culprit:
            with pytest.raises(TimeoutError, match=f"rank {culprit} of 3 did not arrive"):
                tk.save(path, state_at(2), timeout=1.5)
        dist.barrier()
    with pytest.raises(tk.UsageError, match="same collective calls"):
        tk.save(f"{path}-{rank}", state_at(2))
    assert data_files(path) == files
    assert_holds(path, 1)

    # A rank that is only slow is waited for, well past the time that a silent one is given.
    LocalWriter.finish = (lambda self: (time.sleep(3), finish(self))) if rank == 1 else finish
    dist.barrier()
    tk.save(path, state_at(3), timeout=2)
    assert_holds(path, 3)

    with pytest.raises(tk.MismatchError, match="extra"):
        tk.restore(path, (state := state_at(0)) | ({"extra": torch.ones(1)} if rank == 1 else {}))
    assert not state["w"].to_local().any()
    if rank == 0:
        flip(data_files(path)[2], -1)
    dist.barrier()
    with pytest.raises(tk.DamagedCheckpointError, match="checksum"):
        tk.restore(path, state)


def test_a_failure_on_one_rank_is_raised_on_all(on_ranks, tmp_path):
    on_ranks(3, mishaps, tmp_path / "ckpt")


def die(rank, path, victim):
    tk.save(path, state_at(1))
    assert len(data_files(path)) == 3  # what the last death left is gone
    dist.barrier()
    if rank == victim:
        LocalWriter.finish = lambda self: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(tk.CheckpointError, match="has probably died"):
        tk.save(path, state_at(2), timeout=2)


def test_a_killed_rank_fails_the_save_on_the_others(on_ranks, tmp_path):
    for victim in (0, 2):
        on_ranks(3, die, tmp_path, victim, codes=[-signal.SIGKILL * (rank == victim) for rank in range(3)])
        assert_holds(tmp_path, 1)


def on_s3(rank, url):
    options = {"AWS_ENDPOINT_URL": url, "AWS_ALLOW_HTTP": "true", "AWS_REGION": "us-east-1"}
    os.environ.update(options, AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy")
    for step in (1, 2):
        tk.save("s3://bucket/ckpt", state_at(step))
    assert_holds("s3://bucket/ckpt", 2)
    assert len(tk.stores.locate("s3://bucket/ckpt").names()) == 3
    for total in (4, 6):
        state = state_at(0) | {"frozen": state_at(7)["w"]}
        with tk.Run("s3://bucket/run", every=1, keep_last=3, group=True) as run:
            for _ in run.steps(total, state):
                state["w"] += 1
        assert state["w"].to_local().tolist() == [total] * 6
    assert [step.step for step in run.history()] == [4, 5, 6]
    dist.barrier()


def test_ranks_share_an_object_store(on_ranks, port):
    boto3, moto = pytest.importorskip("boto3"), pytest.importorskip("moto.server")
    server, url = moto.ThreadedMotoServer("127.0.0.1", port, verbose=False), f"http://127.0.0.1:{port}"
    server.start()
    try:
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
        boto3.client("s3", "us-east-1", endpoint_url=url, **keys).create_bucket(Bucket="bucket")
        on_ranks(2, on_s3, url)
    finally:
        server.stop()
