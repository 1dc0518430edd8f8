"""What every store promises. A read-only one is written to behind its back."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same, random_array

import tensorkeep as tk
from tensorkeep.stores import locate

WRITABLE = ["local", "memory", "s3"]
ODD = "a b@1%20[x]+é#&=.bin"


@pytest.fixture(params=[*WRITABLE, "http"])
def store(request, tmp_path):
    """An empty folder, as a place to write to and as a place to read from."""
    if request.param == "http":
        site = request.getfixturevalue("site")
        return locate(site.folder), locate(site.url)
    url = {"local": tmp_path, "memory": f"memory://{uuid.uuid4()}"}.get(request.param)
    return (locate(url or request.getfixturevalue(request.param)),) * 2


writable = pytest.mark.parametrize("store", WRITABLE, indirect=True)


@pytest.mark.parametrize("size", [0, 1, 300_001])
def test_any_range_reads_back(store, size):
    data = random_array(size, "uint8").tobytes()
    (store[0] / ODD).write(data)
    place = store[1] / ODD
    assert place.name == ODD and place.parent == store[1] and place.read() == data
    assert place.info()[:2] == (False, size)
    ranges = [sorted(pair) for pair in np.random.default_rng(0).integers(0, size + 1, (40, 2)).tolist()]
    for known in (None, size):
        with place.open(known) as file, ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda r: file.read(r[0], r[1] - r[0]), ranges)) == [data[a:b] for a, b in ranges]
            with pytest.raises(tk.DamagedCheckpointError):
                file.read_into(size, memoryview(bytearray(1)))


@pytest.mark.parametrize("offset", [0, 500_000])
def test_a_file_shorter_than_promised_is_damage(store, offset):
    (store[0] / "short").write(b"12345")
    with pytest.raises(tk.DamagedCheckpointError), (store[1] / "short").open(1_000_000) as file:
        file.read(offset, 10)


def test_a_missing_file_is_not_found(store):
    (store[0] / "missing-not").write(b"x")
    place = store[1] / "missing"
    assert place.info() is None and list(place.names()) == [] and not tk.exists(place)
    with pytest.raises(tk.NotFoundError, match="missing"):
        place.read()


def test_an_open_file_never_mixes_two_versions(store):
    (store[0] / "f").write(b"a" * 400_000)
    with (store[1] / "f").open() as file:
        before = file.place.info().identity
        assert file.read(0, 1) == b"a"
        (store[0] / "f").write(b"b" * 400_000)
        assert file.place.info().identity != before
        try:
            assert file.read(200_000, 1) == b"a"
        except tk.ConflictError as error:
            assert "replaced" in str(error)


@pytest.mark.parametrize(
    ("name", "options"), [("ckpt", {}), ("w.safetensors", {}), ("hub", {"format": "safetensors", "max_shard_size": 99})]
)
def test_a_checkpoint_replaces_the_last_and_leaves_nothing_of_it(store, name, options):
    counts = []
    for seed in range(2):
        state = {"w": random_array((300, 1000), seed=seed), "b": random_array(5, seed=seed), "step": seed}
        tk.save(store[0] / name, state, **options)
        assert_same(tk.load(store[1] / name), state)
        counts.append(len((store[0] / name).names()))
    assert counts[0] == counts[1] and tk.verify(store[1] / name).complete


@writable
def test_folders_list_their_files_and_folders(store):
    root = store[0]
    for folder, name in [(root / "a", "x"), (root / "a" / "b", ODD), (root / "ab", "z")]:
        folder.make_folder()
        (folder / name).write(b"1")
    assert list(root.names()) == ["a", "ab"] and list((root / "a").names()) == ["b", "x"]
    assert (root / "a").info().is_folder and list((root / "a" / "x").names()) == []
    (root / "a").remove()  # it is not empty
    (root / "a").move(root / "c")
    assert (root / "a").info() is None and (root / "c" / "b" / ODD).read() == b"1"
    (root / "c").discard(["x", "never there"])
    assert list((root / "c").names()) == ["b"]


@writable
def test_a_write_shows_only_when_finished(store):
    place = store[0] / "f"
    place.write(b"old")
    with pytest.raises(KeyboardInterrupt), place.replace() as writer:
        writer.write_at(0, memoryview(b"new"))
        assert place.read() == b"old"
        raise KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt), (store[0] / "g").create():
        raise KeyboardInterrupt
    with pytest.raises(tk.StorageError, match="exists"):
        place.create()
    assert place.read() == b"old" and list(store[0].names()) == ["f"]


@writable
def test_a_link_outlives_its_source(store):
    source, target = store[0] / ODD, store[0] / "target"
    source.write(b"shared")
    target.link(source)
    source.remove()
    assert target.read() == b"shared"
    with pytest.raises(tk.NotFoundError):
        (store[0] / "other").link(source)


@writable
def test_swap_replaces_only_the_version_that_was_seen(store):
    place = store[0] / "head"
    first = place.swap(b"1", None)
    assert first.identity == place.info().identity
    place.swap(b"22", first)
    for stale in (None, first):
        with pytest.raises(tk.ConflictError):
            place.swap(b"333", stale)
    assert place.read() == b"22"


def test_another_package_can_add_a_store(tmp_path, monkeypatch):
    (tmp_path / "attic.py").write_text(
        "from tensorkeep.stores import locate as find\ndef locate(url): return find(url.replace('attic', 'memory'))"
    )
    (about := tmp_path / "attic-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: attic\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[tensorkeep.stores]\nattic = attic:locate\n")
    monkeypatch.syspath_prepend(tmp_path)
    tk.save("attic://box", {"step": 3})
    assert tk.load("memory://box") == {"step": 3}
    with pytest.raises(tk.UsageError, match="cellar.*attic"):
        tk.load("cellar://box")
