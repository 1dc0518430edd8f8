import zipfile

import numpy as np
import pytest
from support import flip

import tensorkeep as tk
from tensorkeep.formats.containers.zip import read_members
from tensorkeep.formats.containers.zip.writer import write_zip
from tensorkeep.stores import locate
from tensorkeep.tensor import from_array

DATA = np.random.default_rng(0).integers(0, 9, 9_000_001, np.uint8)
BYTE = DATA.dtype


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_any_range_of_a_member_reads_in_any_order(tmp_path, method):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method, compresslevel=1) as archive:
        archive.comment = b"a comment" * 100
        archive.writestr("é/small", b"hello")
        archive.writestr("zeros", bytes(5_000_000))
        with archive.open("big", "w", force_zip64=True) as member:
            member.write(DATA)
    with locate(tmp_path / "a.zip").open() as file:
        members = read_members(file)
        assert members["é/small"].content() == b"hello"
        assert members["zeros"].content() == bytes(5_000_000)
        for start, count in [(8_500_000, 100), (5, 70_000), (70_005, 5_000_000), (4 << 20, 9), (9_000_000, 1)]:
            assert members["big"].read(start, count) == DATA[start : start + count].tobytes()
        tensor = members["big"].tensor(1, BYTE, (3000, 3000), "t")
        assert np.array_equal(tensor[2900:, 5], DATA[1:].reshape(3000, 3000)[2900:, 5])
        assert np.array_equal(tensor.read().reshape(-1), DATA[1:])
        assert np.array_equal(np.concatenate(list(tensor.chunks())), DATA[1:])


@pytest.mark.parametrize("deflate", [False, True])
def test_zipfile_reads_what_is_written(tmp_path, deflate):
    with write_zip(locate(tmp_path / "a.zip").replace()) as archive:
        archive.add("é", b"hello", deflate=deflate)
        archive.add("empty", deflate=deflate)
        archive.add("big", b"head", from_array(DATA), deflate=deflate)
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        found = {name: archive.read(name) for name in archive.namelist()}
    assert found == {"é": b"hello", "empty": b"", "big": b"head" + DATA.tobytes()}


def test_more_members_than_16_bits_count(tmp_path):
    with write_zip(locate(tmp_path / "a.zip").replace()) as archive:
        for number in range(66_000):
            archive.add(str(number), b"x")
    with zipfile.ZipFile(tmp_path / "a.zip") as archive, locate(tmp_path / "a.zip").open() as file:
        assert archive.namelist() == list(read_members(file)) == list(map(str, range(66_000)))


@pytest.mark.parametrize("read", [lambda t: t.read(), lambda t: t[:1], lambda t: list(t.chunks())])
def test_every_way_of_reading_a_huge_member_checks_all_of_it(tmp_path, read):
    values = np.tile(DATA, 8)
    with write_zip(locate(tmp_path / "a.zip").replace()) as archive:
        archive.add("big", tensor=from_array(values))
    with locate(tmp_path / "a.zip").open() as file:
        assert np.array_equal(read_members(file)["big"].tensor(0, BYTE, values.shape, "t").read(), values)
    flip(tmp_path / "a.zip", 70_000_000)
    with locate(tmp_path / "a.zip").open() as file, pytest.raises(tk.CheckpointError, match="'t' fails its checksum"):
        read(read_members(file)["big"].tensor(0, BYTE, values.shape, "t"))


def test_bombs_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", bytes(20 << 20))
    with locate(tmp_path / "a.zip").open() as file, pytest.raises(tk.CheckpointError, match="past the limit"):
        read_members(file)["zeros"].content()
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        archive.writestr("a", bytes(100))
        archive.writestr("b", bytes(100))
        archive.getinfo("b").header_offset = 0
    with locate(tmp_path / "b.zip").open() as file, pytest.raises(tk.CheckpointError, match="overlaps"):
        read_members(file)
