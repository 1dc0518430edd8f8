"""Finding and naming the tensors of a graph. Those of a subgraph are named after the node that holds it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...tensor import Tensor, from_array
from ..containers import repeated
from ..containers.protobuf import BYTES, SMALL, Field, Walker, text
from ..source import Source
from .schema import protos
from .tensors import Reader

#: Of graphs within graphs. protobuf's own parsers give up sooner.
MAX_DEPTH = 64
MAX_PREFIX = 4096

_NODE, _INITIALIZER, _SPARSE_INITIALIZER = 1, 5, 15
_FUNCTION_NODE, _ATTRIBUTE = 7, 5
_TENSOR, _GRAPH, _TENSORS, _GRAPHS, _SPARSE, _SPARSES = 5, 6, 10, 11, 22, 23
_HOLDERS = frozenset({_TENSOR, _GRAPH, _TENSORS, _GRAPHS, _SPARSE, _SPARSES})
_SCALARS = {"value_float": "float32", "value_int": "int64", "value_string": "object"}


class Collector:
    def __init__(self, source: Source, walker: Walker) -> None:
        self.source, self.walker = source, walker
        self.tensors: dict[str, Tensor] = {}
        self._reader = Reader(walker, source.open_member)
        self._uses: Counter[str] = Counter()

    def _add(self, name: str, tensor: Tensor) -> None:
        free = name
        while free in self.tensors:
            self._uses[name] += 1
            free = f"{name}~{self._uses[name] + 1}"
        self.tensors[free] = tensor

    def _split(self, message: str, field: Field, numbers: Collection[int]) -> tuple[Any, list[Field]]:
        rest, parts = self.walker.split(field.start, field.stop, numbers)
        return protos.parse(message, rest, self.source), [part for part in parts if part.wire == BYTES]

    def _check(self, prefix: str, depth: int) -> None:
        if depth > MAX_DEPTH or len(prefix) > MAX_PREFIX:
            raise UnsupportedError(
                f"{self.source} nests graphs more than {MAX_DEPTH} deep, or under a name of more than "
                f"{MAX_PREFIX:,} letters. Check that the file is not damaged."
            )

    def graph(self, graph: Field, prefix: str = "", depth: int = 0) -> None:
        self._check(prefix, depth)
        nodes = []
        for field in self.walker.fields(graph.start, graph.stop):
            if field.wire != BYTES:
                continue
            if field.number == _INITIALIZER:
                name, tensor = self._reader.initializer(field.start, field.stop)
                self._add(prefix + name, tensor)
            elif field.number == _SPARSE_INITIALIZER:
                self._sparse(field, prefix, None)
            elif field.number == _NODE and self._may_hold_tensors(field):
                nodes.append(field)
        for node in nodes:  # last, so that initializers have the first claim to names
            self._node(node, prefix, depth)

    def function(self, field: Field) -> None:
        function, nodes = self._split("FunctionProto", field, {_FUNCTION_NODE})
        name = text(function.name) + (f":{text(function.overload)}" if function.overload else "")
        for node in filter(self._may_hold_tensors, nodes):
            self._node(node, name + "/", 0)

    def training(self, field: Field) -> None:
        for part in self.walker.fields(field.start, field.stop):
            if part.wire == BYTES and part.number in (1, 2):
                self.graph(part, f"training_info/{'initialization' if part.number == 1 else 'algorithm'}/")

    def _may_hold_tensors(self, field: Field) -> bool:
        """Most nodes hold none, which the library tells sooner than a walk would."""
        if field.value > SMALL:
            return True
        node = protos.parse("NodeProto", self.walker.read(field.start, field.stop), self.source)
        present = (declared.number for attribute in node.attribute for declared, _ in attribute.ListFields())
        return node.op_type == b"Constant" or not _HOLDERS.isdisjoint(present)

    def _node(self, field: Field, prefix: str, depth: int) -> None:
        node, attributes = self._split("NodeProto", field, {_ATTRIBUTE})
        is_standard = node.domain in (b"", b"ai.onnx")
        if is_standard and node.op_type == b"ConstantOfShape":  # its one element is a setting, not a weight
            return
        is_constant = is_standard and node.op_type == b"Constant"
        # Outputs are unique within a graph, which the names of nodes need not be.
        label = prefix + text(next(filter(None, node.output), node.name or node.op_type))
        for part in attributes:
            attribute, present = repeated.skim(protos, "AttributeProto", self.walker, part.start, part.stop, _HOLDERS)
            name = label if is_constant else f"{label}/{text(attribute.name)}"
            if present:
                self._held(part, name, depth)
            elif is_constant and not attribute.ref_attr_name:
                self._literal(part, text(attribute.name), name)

    def _held(self, attribute: Field, name: str, depth: int) -> None:
        self._check(name, depth)
        for index, field in enumerate(self._split("AttributeProto", attribute, _HOLDERS)[1]):
            own = f"{name}/{index}" if field.number in (_TENSORS, _GRAPHS, _SPARSES) else name
            if field.number in (_GRAPH, _GRAPHS):
                self.graph(field, own + "/", depth + 1)
            elif field.number in (_SPARSE, _SPARSES):
                self._sparse(field, "", own)
            else:
                self._add(*self._reader.read(field.start, field.stop, own))

    def _literal(self, attribute: Field, kind: str, name: str) -> None:
        """A constant that is given as a number, a string or a list of them."""
        if (dtype := _SCALARS.get(kind.removesuffix("s"))) is not None:
            values = protos.parse("AttributeValues", self.walker.read(attribute.start, attribute.stop), self.source)
            self._add(name, from_array(np.array(getattr(values, kind), dtype)))

    def _sparse(self, field: Field, prefix: str, name: str | None) -> None:
        """As it is stored, since the dense form can be any size."""
        sparse, parts = self._split("SparseTensorProto", field, {1, 2})
        found = {part.number: self._reader.read(part.start, part.stop) for part in parts}
        name = prefix + found[1][0] if name is None else name
        for number, (_, tensor) in found.items():
            self._add(f"{name}/{'values' if number == 1 else 'indices'}", tensor)
        self._add(f"{name}/dims", from_array(np.array(sparse.dims, np.int64)))
