"""The containers that several formats share: varints, CRC-32C, protobuf and the sorted table."""

import io

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats.containers import crc32c, protobuf, table, varint
from tensorkeep.stores import memory

PROTOS = protobuf.Schema(
    "tf",
    Lists="1 signed int64*, 2 unsigned uint64*",
    Outer="1 name string, 2 inner Lists*, 3 length int64?, 4 content bytes, 5 scale float, 6 wide double",
)


def file_of(data):
    return memory.scratch(data).open()


def test_crc32c_matches_the_standard_check_value_and_continues():
    assert crc32c.update(b"123456789") == crc32c.update(bytearray(b"6789"), crc32c.update(b"12345")) == 0xE3069283
    assert crc32c.rewind(b"6789", 0xE3069283) == crc32c.update(b"12345")
    assert crc32c.mask(0) == 0xA282EAD8
    assert crc32c.unmask(crc32c.mask(0xE3069283)) == 0xE3069283


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"])
def test_packed_varints_agree_with_protobuf_at_every_length(dtype):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    bits = np.frombuffer(rng.bytes(70_000 * dtype.itemsize), dtype)
    mixed = bits >> rng.integers(0, 8 * dtype.itemsize, len(bits)).astype(dtype)
    edges = np.array([(1 << bit) - less for bit in range(64) for less in (0, 1)], np.uint64).astype(dtype)
    for values in (mixed, mixed[:0], *(edges[:count].repeat(count % 2 * 70 + 1) for count in range(1, len(edges) + 1))):
        field = "signed" if dtype.kind == "i" else "unsigned"
        packed = varint.encode_array(values)
        expected = PROTOS.Lists(**{field: values.tolist()}).SerializeToString()
        assert expected == (protobuf.delimited(1 if dtype.kind == "i" else 2, packed) if packed else b"")
        assert varint.encoded_size(values) == len(packed) == varint.span(packed + b"\x01", len(values))
        np.testing.assert_array_equal(varint.decode_array(packed, dtype), values, strict=True)


def test_a_cut_or_endless_varint_is_refused():
    assert varint.signed(varint.decode(varint.encode(-5))[0]) == -5
    with pytest.raises(ValueError, match="cut off"):
        varint.decode_array(b"\x01\x80")
    with pytest.raises(ValueError, match="ten bytes"):
        varint.decode_array(b"\x80" * 1_000_000 + b"\x01")


def test_schemas_follow_their_syntax_and_may_share_names():
    old = protobuf.Schema("tf", "proto2", Lists="1 plain int64*, 2 packed int64*p, 3 zero int32")
    assert old.Lists(plain=[1, 2], packed=[3], zero=0).SerializeToString() == bytes.fromhex("0801 0802 120103 1800")
    assert PROTOS.Outer(name="", length=0).SerializeToString() == b"\x18\x00"
    with pytest.raises(tk.DamagedCheckpointError, match="somewhere: a Outer message"):
        PROTOS.parse("Outer", b"\x0a\x05ab", "somewhere")


def test_the_walker_locates_large_fields_and_leaves_the_rest_to_parse():
    content = bytes(range(256)) * 1000
    data = PROTOS.Outer(name="w", length=-1, content=content, scale=2, wide=3).SerializeToString()
    rest, [found] = protobuf.Walker(file_of(data)).split(0, len(data), {4})
    assert data[found.start : found.stop] == content
    assert PROTOS.parse("Outer", rest, "") == PROTOS.Outer(name="w", length=-1, scale=2, wide=3)
    for cut in (1, 5, 100, len(data) - 1):
        with pytest.raises(tk.DamagedCheckpointError):
            list(protobuf.Walker(file_of(data[:cut])).fields(0, cut))


def table_of(items, **options):
    out = io.BytesIO()
    writer = table.TableWriter(out.write, **options)
    for key, value in items:
        writer.add(key, value)
    assert writer.finish() == out.tell()
    return out.getvalue()


@pytest.mark.parametrize("options", [{}, {"snappy": True}, {"shorten": False}])
def test_a_table_gives_back_its_entries(options):
    items = [(b"key/%05d" % (7 * index), b"v" * (index % 50 if index % 90 else 3000)) for index in range(500)]
    data = table_of(items, block_size=1024, **options)
    assert list(table.Table(file_of(data)).items()) == items
    assert (len(data) < 15_000) == ("snappy" in options)
    assert list(table.Table(file_of(table_of([]))).items()) == []


def test_no_flipped_bit_or_cut_changes_what_a_table_gives():
    items = [(b"k%02d" % index, b"value" * index) for index in range(20)]
    data = table_of(items, block_size=256, snappy=True)
    for at in range(len(data)):
        with pytest.raises(tk.DamagedCheckpointError):
            table.Table(file_of(data[:at]))
        try:
            found = list(table.Table(file_of(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])).items())
        except tk.DamagedCheckpointError:
            continue
        assert found == items
