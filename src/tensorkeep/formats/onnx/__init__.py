"""ONNX models: the initializers and constants of the graph, of its subgraphs and of the model's functions."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from ...checkpoint import Checkpoint
from ...errors import damaged
from ..containers import varint
from ..containers.protobuf import BYTES, Walker, text
from ..source import Source
from .graph import Collector
from .schema import protos

_GRAPH, _TRAINING, _FUNCTION = 7, 20, 25


def recognise(source: Source) -> bool:
    """Whether it starts with a version and goes on with a model's fields, up to the graph."""
    head = source.head
    with suppress(IndexError, ValueError):
        if head[0] != 0x08 or not 0 < head[1] < 64:
            return False
        at = 2
        while head[at] in (0x12, 0x1A, 0x22, 0x28, 0x32, 0x42, 0x72):
            value, after = varint.decode(head, at + 1)
            at = after if head[at] == 0x28 else after + value
            if len(head) <= at < source.file.size:  # a long description
                head, at = source.file.read(at, min(len(head), source.file.size - at)), 0
        return head[at] == 0x3A
    return False


def read(source: Source) -> Checkpoint:
    walker = Walker(source.file)
    rest, parts = walker.split(0, source.file.size, {_GRAPH, _TRAINING, _FUNCTION})
    parts = [part for part in parts if part.wire == BYTES]
    if not any(part.number == _GRAPH for part in parts):
        raise damaged(source, "it has no ONNX graph")
    collector = Collector(source, walker)
    for part in parts:
        if part.number == _GRAPH:
            collector.graph(part)
        elif part.number == _TRAINING:
            collector.training(part)
        else:
            collector.function(part)
    return Checkpoint(collector.tensors, _metadata(protos.parse("ModelProto", rest, source)))


def _metadata(model: Any) -> dict[str, Any]:
    own: dict[str, Any] = {
        field.name: text(value) if isinstance(value, bytes) else value
        for field, value in model.ListFields()
        if value and isinstance(value, bytes | int)
    }
    own["opset_import"] = {text(opset.domain) or "ai.onnx": opset.version for opset in model.opset_import}
    return own | {text(entry.key): text(entry.value) for entry in model.metadata_props}
