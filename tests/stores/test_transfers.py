"""Large and small transfers: what they survive, and how many requests and how much memory they take."""

import math
import os
import re
import tracemalloc

import numpy as np
import pytest
from stores.servers import Proxy
from support import assert_same, python, random_array

import tensorkeep as tk
from tensorkeep.stores import locate, remembering

MB = 1 << 20


def unfinished_uploads(boto, url):
    return boto.list_multipart_uploads(Bucket="bucket", Prefix=url.removeprefix("s3://bucket/")).get("Uploads", [])


def test_a_large_save_and_load_run_in_parallel_and_survive_a_bad_network(s3, proxy, boto, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_RETRIES", "6")
    state = {"w": random_array(26 * MB, "uint8")}
    proxy.delay = 0.03
    faults = [proxy.fail("partNumber", what) for what in (503, "drop", "lose reply")]
    faults += [proxy.fail("POST .*uploadId", "lose reply"), proxy.fail("list-type", "cut")]
    tk.save(s3, state)
    assert unfinished_uploads(boto, s3) == []
    faults += [proxy.fail("GET .*/data-", what, 2) for what in ("short", "cut", "drop", 503)]
    proxy.most_active = 0
    assert_same(tk.load(s3), state)
    assert proxy.most_active >= 3 and not any(fault.left for fault in faults)


def test_a_failed_upload_is_aborted_and_keeps_the_old_file(s3, proxy, boto):
    url = f"{s3}/w.safetensors"
    tk.save(url, {"step": 1})
    proxy.fail("partNumber=2", 503, math.inf)
    with pytest.raises(tk.StorageError, match=r"w\.safetensors.*503"):
        tk.save(url, {"w": np.zeros(17 * MB, np.uint8)})
    proxy.faults.clear()
    with pytest.raises(KeyboardInterrupt), locate(url).replace() as writer:
        writer.write_at(0, memoryview(bytes(17 * MB)))
        raise KeyboardInterrupt
    assert tk.load(url) == {"step": 1} and unfinished_uploads(boto, s3) == []


def test_a_file_of_unknown_size_is_uploaded_from_a_reused_buffer(s3):
    place, buffer = locate(s3) / "f", np.empty(3 * MB, np.uint8)
    with place.replace() as writer:
        for number in range(7):
            buffer[:] = number
            writer.write_at(number * len(buffer), buffer.data)
    assert place.read() == np.repeat(np.arange(7, dtype=np.uint8), len(buffer)).tobytes()


def test_a_link_is_made_by_the_server_unless_the_object_is_too_large_for_that(s3, proxy, monkeypatch):
    root, data = locate(s3), os.urandom(5 * MB)
    (root / "a").write(data)
    proxy.reset()
    (root / "b").link(root / "a")
    assert proxy.sent < 10_000
    monkeypatch.setattr("tensorkeep.stores.cloud.place._LARGEST_COPY", MB)
    (root / "c").link(root / "a")
    assert proxy.sent > len(data) and (root / "b").read() == (root / "c").read() == data


@pytest.mark.parametrize("name", ["ckpt", "w.safetensors"])
def test_requests_do_not_grow_with_tensors(s3, proxy, name):
    def requests(count):
        proxy.reset()
        url = f"{s3}/{count}/{name}"
        tk.save(url, {str(n): part for n, part in enumerate(np.split(np.zeros(2 * MB, np.uint8), count))})
        assert len(tk.load(url)) == count
        with tk.open(url) as checkpoint:
            assert not any(tensor.read().any() for tensor in checkpoint.values())
        return len(proxy.requests)

    assert requests(2048) <= requests(2) + 12


def test_opening_fetches_only_the_index(site):
    tk.save(site.folder / "w.safetensors", {"w": np.zeros((32, MB), np.uint8)})
    with tk.open(f"{site.url}/w.safetensors") as checkpoint:
        assert checkpoint["w"].shape == (32, MB) and site.sent < MB // 8
        assert not checkpoint["w"][5].any() and site.sent < 2 * MB


def test_one_thread_reading_in_order_is_read_ahead_of_within_the_memory_budget(site):
    with open(site.folder / "f", "wb") as file:
        file.truncate(400 * MB)
    buffer = memoryview(bytearray(4 * MB))
    with Proxy(site.url) as proxy, locate(f"{proxy.url}/f").open() as file:
        proxy.delay = 0.03
        for offset in range(0, 60 * MB, len(buffer)):
            file.read_into(offset, buffer)
        assert proxy.most_active >= 3
    tracemalloc.start()
    try:
        with locate(f"{site.url}/f").open() as file:
            for offset in range(0, file.size, len(buffer)):
                file.read_into(offset, buffer)
        assert tracemalloc.get_traced_memory()[1] < 256 * MB
    finally:
        tracemalloc.stop()


def test_a_network_failure_is_never_taken_for_damage_or_absence(s3, proxy, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_RETRIES", "0")
    tk.save(s3, {"w": np.ones(100_000)})
    for pattern, what in [("GET .*/data-", "short"), ("GET .*json", "cut"), ("HEAD", 503), ("list-type", "drop")]:
        proxy.faults.clear()
        proxy.fail(pattern, what, math.inf)
        with pytest.raises(tk.StorageError, match=re.escape(s3)) as caught:
            tk.verify(s3)
        assert not isinstance(caught.value, tk.NotFoundError)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_and_its_parent_both_go_on(s3):
    program = """
        import os, signal, sys, numpy as np, tensorkeep as tk
        signal.alarm(100)
        tk.save(sys.argv[1], {"w": np.ones(1 << 20)})
        opened = tk.open(sys.argv[1])
        for generation in (1, 2):
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
                break
            signal.alarm(100)
            tk.save(f"{sys.argv[1]}-{generation}", {"step": generation})
        assert opened["w"].read().all()
    """
    python(program, s3)
    assert [tk.load(f"{s3}-{generation}") for generation in (1, 2)] == [{"step": 1}, {"step": 2}]


def test_one_listing_answers_every_question_about_a_folder_while_remembering(s3, proxy):
    tk.save(s3, {"w": np.ones(3)})
    folder = locate(s3)
    names = [*folder.names(), "absent"]

    def described():
        return [(found := (folder / name).info()) and (found.size, found.identity) for name in names]

    expected = described()
    proxy.reset()
    with remembering():
        assert folder.info().is_folder and folder.names() == names[:-1]
        assert described() == expected
        assert (folder / names[0]).read() == (folder / names[0]).read()
    assert len(proxy.requests) == 3
    (folder / "absent").write(b"1")
    assert (folder / "absent").info()
