"""What the calls in torch's pickles stand for: tensors of every layout, modules and small values."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ... import dtypes
from ...dtypes import DType
from ...errors import damaged
from ...lazy import mapped
from ...tensor import Origin, Tensor
from ...transfer.stored import check_shape
from ...tree import Tagged, Tree, untagged
from ..containers import strided
from ..containers.pickle import Global, Object, fields
from ..containers.pickle.tree import CYCLE, Maker, Trees
from .storage import DTYPES, QUANTIZED, Storage

_BY_ROW, _BY_COLUMN = ("crow_indices", "col_indices", "values"), ("ccol_indices", "row_indices", "values")
SPARSE_PARTS = {
    "sparse_coo": ("indices", "values"),
    **dict.fromkeys(["sparse_csr", "sparse_bsr"], _BY_ROW),
    **dict.fromkeys(["sparse_csc", "sparse_bsc"], _BY_COLUMN),
}
_DENSE = frozenset(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))
_OTHER_DTYPES = frozenset({"qint8", "quint8", "qint32", "quint4x2", "quint2x4"})
# Views may overlap, and `expand` repeats values, but the tensors may not outgrow the file past this.
_MOST_EXTRA, _MOST_GROWTH = 1 << 30, 64


@functools.lru_cache(maxsize=256)
def _origin(device: str, parameter: bool, requires_grad: bool) -> Origin:
    return Origin("torch", device, parameter, requires_grad)


def integers(raw: Any) -> tuple[int, ...]:
    raw = raw.args[0] if type(raw) is Object and raw.name == "torch.Size" else raw
    if type(raw) not in (tuple, list) or len(raw) > 64 or not {int}.issuperset(map(type, raw)):
        raise ValueError("a tensor's shape or strides are not integers")
    return tuple(raw)


def dtype_of(raw: Any) -> DType:
    name = raw.name.removeprefix("torch.") if type(raw) is Global else None
    if name not in DTYPES:
        raise ValueError(f"a tensor has the unknown dtype {name!r}")
    return dtypes.parse(name)


class TorchTrees(Trees):
    def __init__(self, where: object, size: int, file_size: int, big_endian: bool = False) -> None:
        super().__init__(where, size)
        self.makers.update(_MAKERS)
        self._big_endian = big_endian
        self._room = _MOST_EXTRA + _MOST_GROWTH * file_size
        self._views: dict[tuple[Any, ...], Tensor] = {}
        self._modules: set[int] = set()

    def node(self, raw: Any) -> Tree:
        if type(raw) is Object and raw.name in _DENSE:  # most of a file, and in no need of the guards
            self.spend(1)
            return self.dense(raw)
        return super().node(raw)

    def dense(self, raw: Object, parameter: bool = False, requires_grad: Any = None) -> Tensor:
        storage, offset, shape, strides, *rest = raw.args
        if type(storage) is not Storage:
            raise ValueError("a tensor has no storage")
        dtype = dtype_of(rest.pop(2)) if raw.name.endswith("3") else storage.dtype
        requires_grad = (rest and rest[0]) if requires_grad is None else requires_grad
        origin = _origin(storage.device, parameter, bool(requires_grad) and dtype.kind not in "biu")
        flags = fields(rest[2]) if len(rest) > 2 else {}
        signs = bool(flags.get("conj")), bool(flags.get("neg"))
        return self.view(storage, dtype, offset, integers(shape), integers(strides), origin, signs)

    def view(
        self,
        storage: Storage,
        dtype: DType,
        offset: Any,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        origin: Origin,
        signs: tuple[bool, bool] = (False, False),
    ) -> Tensor:
        """The same view of the same storage is the same tensor, which makes it a tie."""
        if type(offset) is not int or len(shape) != len(strides) or min((offset, *shape, *strides)) < 0:
            raise ValueError("a tensor has an impossible offset, shape or strides")
        key = (storage.key, storage.start, dtype, offset, shape, strides, origin, signs)
        if (tensor := self._views.get(key)) is not None:
            return tensor
        name, size, width = storage.key, math.prod(shape), dtype.itemsize
        contiguous = strided.is_contiguous(shape, strides)
        count = size if contiguous else strided.extent(shape, strides)
        if count and (offset + count) * width > storage.nbytes:
            cause = f"ends at byte {(offset + count) * width:,} of the storage {storage.key!r}"
            raise damaged(self.where, f"a tensor {cause}, which has {storage.nbytes:,}")
        self._room -= size * width
        if self._room < 0:
            raise self.refuse(f"its views expand to more than the limit of {_MOST_GROWTH} times its size and 1 GiB")
        start = storage.start + offset * width if count else 0
        tensor = storage.view(start, dtype, shape if contiguous else (count,), name)
        tensor.origin = origin
        if self._big_endian:
            tensor = strided.byteswapped(tensor)
        for wanted, function in zip(signs, (np.conjugate, np.negative)):
            if wanted:
                if dtype.names is not None or dtype.kind == "b":
                    raise self.refuse(f"a tensor of {dtypes.name(dtype)} is marked as negated or conjugated")
                tensor = mapped(tensor, dtype, function)
        if not contiguous:
            tensor = strided.Strided(tensor, check_shape(self.where, name, dtype, shape), strides)
        self._views[key] = tensor
        return tensor

    def other(self, raw: Any) -> Tree:
        if type(raw) is Storage:
            count = raw.nbytes // raw.dtype.itemsize
            return self.view(raw, raw.dtype, 0, (count,), (1,), _origin(raw.device, False, False))
        name = raw.name.removeprefix("torch.")
        is_dtype = name != raw.name and (name in DTYPES or name in _OTHER_DTYPES)
        return Tagged("torch.dtype", name) if is_dtype else super().other(raw)

    def unknown(self, raw: Object) -> Tree:
        traced = raw.name.startswith("torch.fx.graph_module.reduce_") and raw.args
        state = fields(raw.args[0] if traced else raw.state)
        if not all(key in state for key in ("_parameters", "_buffers", "_modules")):
            return super().unknown(raw)
        hidden = set(untagged(self.node(state.get("_non_persistent_buffers_set", ()))))
        own = fields(state["_parameters"]) | {k: v for k, v in fields(state["_buffers"]).items() if k not in hidden}
        children = fields(state["_modules"])
        self.spend(len(fields(state["_buffers"])))
        if "_packed_params" in state or "_packed_params" in children:  # quantized weights are not parameters
            own |= {key: state[key] for key in ("scale", "zero_point", "_packed_params") if key in state}
        return self.module(own | children)

    def module(self, parts: dict[str, Any]) -> Tree:
        """A module as its `state_dict`. Its other attributes, where cycles and hooks live, are not looked at."""
        state = {}
        for name, node in self.pairs([part for pair in parts.items() for part in pair]).items():
            if id(node) in self._modules:
                state.update({f"{name}.{key}": child for key, child in node.value.items()})
            elif node is not None and node is not CYCLE:
                state[name] = node
        result = Tagged("OrderedDict", state)
        self._modules.add(id(result))
        return result


def _parameter(trees: TorchTrees, data: Any, requires_grad: Any) -> Tree:
    if type(data) is Object and data.name in _DENSE:
        return trees.dense(data, True, requires_grad)
    node = trees.node(data)
    if type(node) is Tagged and node.kind == "torch.sparse":
        return Tagged(node.kind, node.value, {**node.info, "parameter": True})
    return node


def _old_variable(trees: TorchTrees, raw: Object) -> Tree:
    """Before version 0.4, a parameter's values were its first argument or the first of its state."""
    if type(raw.state) is tuple:
        return _parameter(trees, raw.state[0], raw.state[3 if len(raw.state) == 5 else 0])
    return _parameter(trees, raw.args[0], raw.args[1] if len(raw.args) > 1 else True)


def _subclass(trees: TorchTrees, raw: Object) -> Tree:
    """A subclass is its values, unless it only wraps other tensors, which are then among its attributes."""
    function, cls, args, state = raw.args
    if type(function) is not Global or type(cls) is not Global or type(args) is not tuple:
        return trees.unknown(raw)
    if function.name != "torch._utils._rebuild_wrapper_subclass":
        return trees.node(Object(function.name, args))
    wrapper = Object(cls.name)
    wrapper.state = state
    return trees.unknown(wrapper)


def _sparse(trees: TorchTrees, raw: Object) -> Tree:
    layout, data = str(trees.node(raw.args[0])).removeprefix("torch."), raw.args[1]
    names = SPARSE_PARTS[layout]
    info = {"layout": layout, "shape": integers(data[len(names)]), "parameter": False}
    if layout == "sparse_coo":
        info["coalesced"] = len(data) > 3 and bool(data[3])
    return Tagged("torch.sparse", {name: _tensor(trees, part) for name, part in zip(names, data)}, info)


def _tensor(trees: TorchTrees, raw: Any) -> Tensor:
    node = trees.node(raw)
    if not isinstance(node, Tensor):
        raise ValueError("something else stands in place of a tensor")
    return node


def _quantized(trees: TorchTrees, raw: Object) -> Tree:
    if type(raw.args[0]) is Storage and raw.args[0].kind not in QUANTIZED:
        return trees.unknown(raw)  # several values to a byte
    parts = {"values": trees.dense(Object("", raw.args[:4]))}
    parts.update(zip(("scale", "zero_point", "axis"), map(trees.node, raw.args[4][1:])))
    return Tagged("torch.quantized", parts)


def _from_host(trees: TorchTrees, raw: Object) -> Tree:
    """XLA and some other devices save a copy that is on the CPU, for NumPy's sake perhaps in a wider dtype."""
    data, dtype = _tensor(trees, raw.args[0]), dtype_of(raw.args[1])
    tensor = mapped(data, dtype, lambda values: dtypes.cast(values, dtype))
    tensor.origin = _origin(str(untagged(trees.node(raw.args[2]))), False, bool(raw.args[3]))
    return tensor


def _meta(trees: TorchTrees, raw: Object) -> Tree:
    return Tagged("torch.meta", {"dtype": trees.node(raw.args[0]), "shape": integers(raw.args[1])})


def _device(trees: TorchTrees, raw: Object) -> Tree:
    if not {str, int}.issuperset(map(type, raw.args)):
        return trees.unknown(raw)
    return Tagged("torch.device", ":".join(map(str, trees.node(raw.args))))


def _first(trees: TorchTrees, raw: Object) -> Tree:
    return trees.node(raw.args[0])


_MAKERS: dict[str, Maker] = {
    "torch._utils._rebuild_parameter": lambda trees, raw: _parameter(trees, *raw.args[:2]),
    "torch._utils._rebuild_parameter_with_state": lambda trees, raw: _parameter(trees, *raw.args[:2]),
    "torch.nn.parameter.Parameter": _old_variable,
    "torch.autograd.variable.Variable": _old_variable,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_host,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_host,
    "torch._utils._rebuild_xla_tensor": _from_host,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch.serialization._get_layout": _first,
    "torch.Size": lambda trees, raw: Tagged("torch.Size", integers(raw)),
    "torch.device": _device,
    "torch.jit._pickle.restore_type_tag": _first,
    **{f"torch.jit._pickle.build_{kind}list": _first for kind in ("int", "double", "bool", "tensor")},
}
