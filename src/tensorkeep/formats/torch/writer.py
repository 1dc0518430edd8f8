"""Writing an archive that `torch.load` accepts with `weights_only=True`, its default."""

from __future__ import annotations

import functools
import math
import struct
from typing import Any

import numpy as np

from ... import dtypes
from ...checkpoint import Checkpoint
from ...errors import UnsupportedError
from ...stores import Place
from ...tensor import Shape, Tensor
from ...tree import Tagged, Tree
from ..attempt import single_file
from ..containers.zip.writer import write_zip
from ..safetensors.shards import SUFFIX
from . import record
from .objects import SPARSE_PARTS
from .storage import CLASSES, DTYPES, QUANTIZED

_FOLDER = "archive/"
# These stand for a source of random numbers, whose state is the tag's info.
_GENERATORS = ("Random", "Generator", "RandomState")
_QUANTIZED_CLASSES = {name: cls for cls, name in QUANTIZED.items()}


def write(checkpoint: Checkpoint, place: Place) -> None:
    if place.name.endswith(SUFFIX):
        raise UnsupportedError(f"{place}: torch files are not written in shards. Write one file, or use safetensors.")
    for name, tensor in checkpoint.distinct.items():
        if dtypes.name(tensor.dtype) not in DTYPES:
            cast = ", or cast it with --dtype" if dtypes.is_number(tensor.dtype) else ""
            raise UnsupportedError(
                f"{place}: torch has no dtype for {name!r}, which is {dtypes.name(tensor.dtype)}. "
                f"Leave it out with exclude= (--exclude){cast}."
            )
    tensors = list(checkpoint.distinct.values())
    pickled = _Pickler(tensors).dumps(checkpoint.tree)
    exact = record.encode(checkpoint, pickled)
    with write_zip(single_file(place)) as archive:
        archive.add(_FOLDER + "data.pkl", pickled)
        archive.add(_FOLDER + "byteorder", b"little")
        for number, tensor in enumerate(tensors):
            archive.add(f"{_FOLDER}data/{number}", tensor=tensor)
        archive.add(_FOLDER + "version", b"3\n")
        archive.add(_FOLDER + record.NAME, exact)


def _integer(value: int) -> bytes:
    if 0 <= value < 256:
        return b"K%c" % value
    if -(1 << 31) <= value < 1 << 31:
        return struct.pack("<ci", b"J", value)
    length = value.bit_length() // 8 + 1
    return b"\x8a%c%b" % (length, value.to_bytes(length, "little", signed=True)) if length < 256 else _text(hex(value))


def _text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    return b"X" + len(data).to_bytes(4, "little") + data


def _flag(value: bool) -> bytes:
    return b"\x88" if value else b"\x89"


@functools.lru_cache(maxsize=1024)
def _geometry(shape: Shape) -> bytes:
    """The offset, shape and strides of a contiguous tensor."""
    strides = [math.prod(side or 1 for side in shape[axis + 1 :]) for axis in range(len(shape))]
    return b"K\0(%bt(%bt" % (b"".join(map(_integer, shape)), b"".join(map(_integer, strides)))


class _Pickler:
    """Protocol 2, with only the instructions and classes that torch's safe loader knows.

    Any other value becomes the nearest that it does know. Each method returns instructions that leave one object.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self._keys = {id(tensor): str(number) for number, tensor in enumerate(tensors)}
        self._memo: dict[Any, bytes] = {}
        self._classes: dict[int, str] = {}

    def dumps(self, tree: Tree) -> bytes:
        return b"\x80\2" + self.node(tree) + b"."

    def _remember(self, key: Any, code: bytes) -> bytes:
        slot = len(self._memo).to_bytes(4, "little")
        self._memo[key] = b"h" + slot[:1] if len(self._memo) < 256 else b"j" + slot
        return code + b"r" + slot

    def name(self, dotted: str) -> bytes:
        module, _, name = dotted.rpartition(".")
        return self._memo.get(dotted) or self._remember(dotted, f"c{module}\n{name}\n".encode())

    def call(self, function: str, *args: Tree) -> bytes:
        return self.name(function) + self.node(args) + b"R"

    def node(self, node: Tree) -> bytes:
        cls = type(node)
        if cls is str:
            return _text(node)
        if isinstance(node, Tensor):
            return self._memo.get(id(node)) or self._remember(id(node), self._tensor(node))
        if cls is int:
            return _integer(node)
        if cls is float:
            return struct.pack(">cd", b"G", node)
        if cls is bool:
            return _flag(node)
        if node is None:
            return b"N"
        if cls is dict:
            return b"}" + self._items(node)
        if cls is list:
            return b"](%be" % b"".join(map(self.node, node))
        if cls is tuple:
            return b"(%bt" % b"".join(map(self.node, node))
        if cls is Tagged:
            return self._tagged(node)
        if cls is bytes:
            return self.call("_codecs.encode", node.decode("latin1"), "latin1")
        if cls is bytearray:
            return self.call("builtins.bytearray", bytes(node))
        if cls is set:
            return self.call("builtins.set", list(node))
        if cls is complex:
            return self.call("builtins.complex", node.real, node.imag)
        return self.node(_nearest(node))

    def _items(self, items: dict[Any, Tree]) -> bytes:
        if not {str}.issuperset(map(type, items)) and len(set(map(self._plain_key, items))) < len(items):
            raise UnsupportedError(f"torch could not tell the keys {list(items)!s:.200} apart. Make them strings.")
        return b"(%bu" % b"".join([self.node(key) + self.node(child) for key, child in items.items()])

    def _plain_key(self, key: Any) -> Any:
        if type(key) is tuple:
            return tuple(map(self._plain_key, key))
        return key if key is None or type(key) in (str, int, float, bool, bytes, complex) else _nearest(key)

    def _storage(self, tensor: Tensor, cls: str | None) -> bytes:
        # A storage has one class, even if the tensor is met both as it is and as a quantized one's values.
        if self._classes.setdefault(id(tensor), cls or "") != (cls or ""):
            raise UnsupportedError("A quantized tensor shares its values with a plain one. Copy one of them.")
        kind = self.name(f"torch.{cls}Storage" if cls else "torch.storage.UntypedStorage")
        count = _integer(tensor.size if cls else tensor.nbytes)
        return b"(X\7\0\0\0storage%b%bX\3\0\0\0cpu%btQ" % (kind, _text(self._keys[id(tensor)]), count)

    def _hooks(self) -> bytes:
        return self.name("collections.OrderedDict") + b")R"

    def _tensor(self, tensor: Tensor) -> bytes:
        name, origin = dtypes.name(tensor.dtype), tensor.origin
        grad = origin.requires_grad and (tensor.dtype.kind == "c" or dtypes.is_float(tensor.dtype))
        code = self.name("torch._utils._rebuild_parameter") + b"(" if origin.parameter else b""
        code += self.name(f"torch._utils._rebuild_tensor_v{2 if name in CLASSES else 3}") + b"("
        code += self._storage(tensor, CLASSES.get(name)) + _geometry(tensor.shape)
        code += _flag(grad and not origin.parameter) + self._hooks()
        code += b"tR" if name in CLASSES else self.name(f"torch.{name}") + b"tR"
        return code + _flag(grad) + self._hooks() + b"tR" if origin.parameter else code

    def _tagged(self, node: Tagged) -> bytes:
        kind, value, info = node.kind, node.value, node.info
        if kind == "OrderedDict" and type(value) is dict:
            code = self._hooks() + self._items(value)
            return code if info is None else code + self.node({"_metadata": Tagged(kind, info)}) + b"b"
        if kind == "Counter":
            return self.call("collections.Counter", value)
        if kind in ("torch.Size", "torch.device"):
            return self.call(kind, value)
        if kind == "torch.dtype" and value in DTYPES | {cls.lower() for cls in QUANTIZED}:
            return self.name(f"torch.{value}")
        if kind == "torch.sparse":
            return self._sparse(value, info)
        if kind == "torch.quantized":
            return self._quantized(**value)
        if kind == "bytes":
            return self.node((bytearray if info else bytes)(value.read().data))
        return self.node({"kind": value, "state": info} if kind.endswith(_GENERATORS) else value)

    def _sparse(self, parts: dict[str, Tree], info: dict[str, Any]) -> bytes:
        data = (*(parts[name] for name in SPARSE_PARTS[info["layout"]]), Tagged("torch.Size", tuple(info["shape"])))
        code = self.name("torch._utils._rebuild_parameter") + b"(" if info.get("parameter") else b""
        code += self.name("torch._utils._rebuild_sparse_tensor") + b"("
        code += self.call("torch.serialization._get_layout", f"torch.{info['layout']}")
        code += self.node((*data, info["coalesced"]) if "coalesced" in info else data) + b"tR"
        grad = _flag(dtypes.is_float(parts["values"].dtype))
        return code + grad + self._hooks() + b"tR" if info.get("parameter") else code

    def _quantized(self, values: Tensor, **parts: Tree) -> bytes:
        code = self.name("torch._utils._rebuild_qtensor") + b"("
        code += self._storage(values, _QUANTIZED_CLASSES[dtypes.name(values.dtype)]) + _geometry(values.shape)
        code += b"(" + self.name(f"torch.per_{'channel' if 'axis' in parts else 'tensor'}_affine")
        code += b"".join(self.node(parts[name]) for name in ("scale", "zero_point", "axis") if name in parts)
        return code + b"t\x89" + self._hooks() + b"tR"


def _nearest(value: Any) -> Any:
    """A value that the safe loader knows, for a plain value that it does not."""
    if isinstance(value, np.generic) and type(item := value.item()) in (bool, int, float, complex, str, bytes):
        return item
    if type(value) is frozenset:
        return tuple(value)
    return (value.start, value.stop, value.step) if type(value) in (range, slice) else str(value)
