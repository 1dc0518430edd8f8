"""Sparse and quantized tensors, which are stored as the dense tensors that they are made of."""

from __future__ import annotations

from typing import Any

import torch

from ...tree import Tagged, Tree
from ..capture import Capture

_BY_ROW = ("crow_indices", "col_indices", "values")
_BY_COLUMN = ("ccol_indices", "row_indices", "values")
_PARTS = {
    "sparse_coo": ("indices", "values"),
    "sparse_csr": _BY_ROW,
    "sparse_bsr": _BY_ROW,
    "sparse_csc": _BY_COLUMN,
    "sparse_bsc": _BY_COLUMN,
}
_QUANTIZED = ("qint8", "quint8", "qint32")


def _bare(value: object) -> str:
    return str(value).removeprefix("torch.")


def is_composite(value: torch.Tensor) -> bool:
    return _bare(value.layout) in _PARTS or _bare(value.dtype) in _QUANTIZED


def capture(value: torch.Tensor, name: str, walk: Capture) -> Tree:
    parameter, value = isinstance(value, torch.nn.Parameter), value.detach()
    if value.is_quantized:
        if value.qscheme() == torch.per_tensor_affine:
            parts = {"scale": value.q_scale(), "zero_point": value.q_zero_point()}
        else:
            scales, zeros = value.q_per_channel_scales(), value.q_per_channel_zero_points()
            parts = {"scale": scales, "zero_point": zeros, "axis": value.q_per_channel_axis()}
        return Tagged("torch.quantized", walk.children({"values": value.int_repr(), **parts}, name))
    layout = _bare(value.layout)
    info = {"layout": layout, "shape": tuple(value.shape), "parameter": parameter}
    if value.is_sparse:
        parts = {"indices": value._indices(), "values": value._values()}
        info["coalesced"] = value.is_coalesced()
    else:
        parts = {part: getattr(value, part)() for part in _PARTS[layout]}
    return Tagged("torch.sparse", walk.children(parts, name), info)


def build_sparse(parts: dict[str, Any], info: dict[str, Any]) -> torch.Tensor:
    arguments = (*(parts[part] for part in _PARTS[info["layout"]]), tuple(info["shape"]))
    # The check keeps indices from a file from reaching outside the tensor.
    if info["layout"] == "sparse_coo":
        value = torch.sparse_coo_tensor(*arguments, is_coalesced=info.get("coalesced"), check_invariants=True)
    else:
        layout = getattr(torch, info["layout"])
        value = torch.sparse_compressed_tensor(*arguments, layout=layout, check_invariants=True)
    return torch.nn.Parameter(value, value.is_floating_point()) if info.get("parameter") else value


def build_quantized(parts: dict[str, Any], _: Any) -> torch.Tensor:
    arguments = parts["values"], parts["scale"], parts["zero_point"]
    if "axis" in parts:
        return torch._make_per_channel_quantized_tensor(*arguments, parts["axis"])
    return torch._make_per_tensor_quantized_tensor(*arguments)
