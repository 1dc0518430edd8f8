import random

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support import bits, python, random_array

import tensorkeep as tk

DEQUANTIZABLE = [type for type in gguf.quants._type_traits if type != Type.BF16]


def write(path, tensors, describe=lambda writer: None, **options):
    """`tensors` maps names to arrays, or to pairs of raw bytes and a type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    describe(writer)
    for name, value in tensors.items():
        array, type = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, array, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def blocks(type, rows, count):
    return random_array((rows, count * gguf.GGML_QUANT_SIZES[type][1]), "uint8", int(type))


@pytest.mark.parametrize("order", list(gguf.GGUFEndian))
def test_plain_tensors_and_metadata_read_as_written(tmp_path, order):
    tensors = {name: random_array((2, 3, 5), name) for name in ("float16", "float32", "float64", "int8", "int64")}
    tensors["empty"] = np.zeros((0, 4), "float32")
    tensors["last"] = np.ones(3, "int16")

    def describe(writer):
        writer.add_custom_alignment(64)
        writer.add_token_list(["a", "é", b"\xff"])
        writer.add_token_scores([0.5, -1.0])
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_bool("flag", True)
        writer.add_int64("big", -(2**40))

    path = write(tmp_path / "m", {name: array.copy() for name, array in tensors.items()}, describe, endianess=order)
    with tk.open(path) as checkpoint:
        assert [(name, bits(t.read())) for name, t in checkpoint.items()] == [(n, bits(a)) for n, a in tensors.items()]
        assert checkpoint.metadata == {
            "general.architecture": "llama",
            "general.alignment": 64,
            "tokenizer.ggml.tokens": ["a", "é", b"\xff"],
            "tokenizer.ggml.scores": [0.5, -1.0],
            "nested": [[1, 2], [3]],
            "flag": True,
            "big": -(2**40),
        }


@pytest.mark.parametrize("order", list(gguf.GGUFEndian))
def test_bfloat16_keeps_its_type(tmp_path, order):
    array = random_array((3, 4), ml_dtypes.bfloat16)
    path = write(tmp_path / "m.gguf", {"w": (array.view("int16").copy(), Type.BF16)}, endianess=order)
    assert bits(tk.load(path)["w"]) == bits(array)


@pytest.mark.parametrize("type", DEQUANTIZABLE, ids=lambda type: type.name)
def test_a_quantized_tensor_reads_as_the_gguf_package_dequantizes_it(tmp_path, type):
    raw = blocks(type, 5, 3)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(raw, type)
    with tk.open(write(tmp_path / "m.gguf", {"w": (raw, type)})) as checkpoint:
        tensor = checkpoint["w"]
        assert (tensor.dtype, tensor.stored_as) == (np.float32, (type.name, raw.nbytes))
        np.testing.assert_array_equal(tensor.read(), expected)
        np.testing.assert_array_equal(tensor[1:4, 7:50], expected[1:4, 7:50])
        np.testing.assert_array_equal(np.concatenate(list(tensor.chunks(37))), expected.reshape(-1))


def test_a_tensor_larger_than_a_chunk_is_dequantized_in_parts(tmp_path):
    raw = gguf.quantize(np.random.default_rng(0).random((1100, 1120), "float32"), Type.Q8_0)
    path = write(tmp_path / "m.gguf", {"w": (raw, Type.Q8_0)})
    assert bits(tk.load(path)["w"]) == bits(gguf.dequantize(raw, Type.Q8_0))


def test_a_type_that_cannot_be_dequantized_is_listed_and_can_be_left_out(tmp_path):
    path = write(tmp_path / "m.gguf", {"odd": (blocks(Type.Q8_K, 1, 1), Type.Q8_K), "w": np.ones(2, "float32")})
    with pytest.raises(tk.UnsupportedError, match="'odd' is Q8_K.*exclude="):
        tk.load(path)
    assert list(tk.load(path, exclude="odd")) == ["w"]


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_model_opens_whole_by_any_part_or_its_folder(tmp_path, small_first_shard):
    tensors = {f"w{at}": random_array((4,), seed=at) for at in range(5)}
    write(tmp_path / "m.gguf", tensors, split_max_tensors=2, small_first_shard=small_first_shard)
    parts = sorted(tmp_path.iterdir())
    for path in (tmp_path, *parts):
        assert {name: bits(a) for name, a in tk.load(path).items()} == {name: bits(a) for name, a in tensors.items()}
    parts[1].write_bytes(parts[2].read_bytes())
    with pytest.raises(tk.DamagedCheckpointError, match="not part 2"):
        tk.open(parts[0])
    parts[1].unlink()
    with pytest.raises(tk.DamagedCheckpointError, match="00002-of.* is missing"):
        tk.open(parts[0])


def test_only_quantized_tensors_need_the_gguf_package(tmp_path):
    plain = write(tmp_path / "a.gguf", {"w": np.ones(2, "float32")})
    quantized = write(tmp_path / "b.gguf", {"w": (blocks(Type.Q4_0, 1, 1), Type.Q4_0)})
    code = "import sys, tensorkeep as tk; sys.modules['gguf'] = None; [print(tk.load(p)) for p in sys.argv[1:]]"
    result = python(code, plain, quantized, check=False)
    assert "[1., 1.]" in result.stdout and "pip install 'tensorkeep[gguf]'" in result.stderr


def test_any_cut_or_flip_gives_values_or_a_checkpoint_error(tmp_path):
    tensors = {"q": (blocks(Type.Q4_0, 2, 1), Type.Q4_0), "w": np.ones((2, 4), "float32")}
    data = write(tmp_path / "m.gguf", tensors, lambda writer: writer.add_token_list(["a", "b"])).read_bytes()
    generator, refused = random.Random(0), 0
    for at in range(len(data)):
        with pytest.raises(tk.DamagedCheckpointError):
            tk.loads(data[:at], format="gguf")
        for mask in (255, 1 << generator.randrange(8)):
            try:
                tk.loads(data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :])
            except tk.CheckpointError:
                refused += 1
    assert refused > 200
