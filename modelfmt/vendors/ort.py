"""onnxruntime's `.ort`: an ONNX model that has been optimized, and saved as a FlatBuffer.

Only the encoding is its own. This module reads it into the graphs of the ONNX reader, which knows
the operators, and finds the quantization, the memory and the MACs.

The tables follow `onnxruntime/core/flatbuffers/schema/ort.fbs` of github.com/microsoft/onnxruntime,
as release 1.32.0 ships it. Their slots are the same in versions 4 to 6 of the format.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from modelfmt.errors import DamagedFileError, UnsupportedFileError
from modelfmt.limits import MAX_NESTING, MAX_RANK
from modelfmt.model.contents import ReadResult, Repairs
from modelfmt.model.tensor import dense_bytes
from modelfmt.vendors import onnx
from modelfmt.vendors.onnx.graph import (
    DEFAULT_DOMAIN,
    NEGATIVE_DIMENSION,
    Constant,
    Graph,
    Node,
    Value,
    constant_shape,
    domain_or_none,
)
from modelfmt.vendors.onnx.schema import dtype_name
from modelfmt.wire import flatbuffer as fb
from modelfmt.wire.bundle import Bundle

_NEWEST_VERSION = 6
_DIMENSION_IS_NUMBER, _DIMENSION_IS_SYMBOL = 1, 2


def read(bundle: Bundle) -> ReadResult:
    session, repairs = fb.FlatBuffer(bundle.data).root(_Session), Repairs()
    stated, model = session.ort_version or "", session.model
    if not re.fullmatch("[0-9]{1,9}", stated) or model is None or model.graph is None:
        raise DamagedFileError("it has no version, or no graph")
    if int(stated) > _NEWEST_VERSION:
        repairs.add(f"this version is read as if it were version {_NEWEST_VERSION}", stated)
    main = _OrtGraph(model.graph, set(), repairs)
    submodel = onnx.describe(bundle, main, (), _info(int(stated), model, main), repairs)
    return ReadResult([submodel], warnings=repairs.warnings())


def _info(version: int, model: _Model, main: Graph) -> dict[str, Any]:
    # The file lists an opset for every domain that its converter knew, in no fixed order.
    used = {node.domain or DEFAULT_DOMAIN for graph in main.all_graphs() for node in graph.nodes}
    opsets = {opset.domain or DEFAULT_DOMAIN: opset.version for opset in model.opset_import}
    info = {
        "format": "ort",
        "format_version": version,
        "producer": model.producer_name,
        "version": model.producer_version,
        "description": model.doc_string or model.graph_doc_string,
        "domain": model.domain,
        "model_version": model.model_version if model.model_version != _NO_VERSION else None,
        "opsets": {domain: opsets[domain] for domain in sorted(used & opsets.keys())},
        "metadata": {entry.key or "": entry.value or "" for entry in model.metadata_props},
    }
    return {key: value for key, value in info.items() if value}


class _OrtGraph(Graph):
    """A graph of an `.ort` file. Creating one reads it, and all that is nested in it."""

    nested: list[_OrtGraph]

    def __init__(
        self, table: _Graph, ops: set[str], repairs: Repairs, outer: Graph | None = None
    ) -> None:
        super().__init__(ops, repairs, outer)
        for tensor in table.initializers:
            self._add_weight(tensor.name, self._constant(tensor))
        for sparse in table.sparse_initializers:
            self._add_sparse_weight(sparse)
        listed = dict.fromkeys(self._local(name.encode()) for name in table.inputs)
        self.inputs = [value for value in listed if not value.is_constant]
        # A node may be stored before those that feed it, so all results are defined first.
        results = [
            (node, [self._local(name.encode()) if name else None for name in node.outputs])
            for node in table.nodes
        ]
        nodes = [self._node(node, outputs, ops) for node, outputs in results]
        self.nodes = _in_running_order(nodes)
        self.outputs = [self._value(name) for name in table.outputs]
        for declared in table.node_args:  # It lists the values of outer graphs too.
            value = self._by_name.get((declared.name or "").encode())
            if value and not value.is_constant:
                _declare(value, declared.type, repairs)

    def _value(self, name: str) -> Value:
        return self._by_name.get(key := name.encode()) or self._operand(key)

    def _node(self, table: _Node, outputs: Sequence[Value | None], ops: set[str]) -> Node:
        if not (op := table.op_type):
            raise DamagedFileError("a node has no operator")
        ops.add(op)
        node = Node(op, [self._value(name) if name else None for name in table.inputs], outputs)
        node.name, node.domain = table.name, domain_or_none(table.domain or "")
        node.attributes = attributes = {each.name or "": each for each in table.attributes}
        for attribute in attributes.values():
            for body in filter(None, (attribute.g, *attribute.graphs)):
                self.nested.append(_OrtGraph(fb.read_as(body, _Graph), ops, self._repairs, self))
        node.captures, self._captured = self._captured, []
        return node

    def _add_weight(self, name: str | None, constant: Constant) -> None:
        self._set_weight(self._local((name or "").encode()), constant)

    def _add_sparse_weight(self, sparse: _SparseTensor) -> None:
        values, indices = sparse.values, sparse.indices
        if values is None or indices is None:
            raise DamagedFileError("a sparse tensor has no values, or no indices")
        size = self._constant(values).stored_size + self._constant(indices).stored_size
        dtype, shape = dtype_name(values.data_type), constant_shape(sparse.dims)
        self._add_weight(values.name, Constant(dtype, shape, size))

    def _constant(self, tensor: _Tensor) -> Constant:
        dtype, shape = dtype_name(tensor.data_type), constant_shape(tensor.dims)
        if dtype == "STRING":
            return Constant(dtype, shape, sum(len(each.encode()) for each in tensor.string_data))
        (offset, size), expected = tensor.raw_data.extent, dense_bytes(dtype, shape)
        if not size and tensor.external_data_offset >= 0:
            self._repairs.add(
                "the model keeps the data in a file that it does not name, and onnxruntime "
                "cannot load it",
                tensor.name or "",
            )
            return Constant(dtype, shape, 0)
        if expected not in (None, size):
            raise DamagedFileError(
                f"{tensor.name!r} has {size} bytes, and its shape takes {expected}"
            )
        return Constant(dtype, shape, size, offset)


def _in_running_order(nodes: Sequence[Node]) -> list[Node]:
    """Return the nodes with each after those that feed it, and otherwise in their stored order.

    The optimizer stores the nodes that it makes after all the others.
    """
    producers = {value: node for node in nodes for value in node.outputs if value}
    ordered: dict[Node, None] = {}
    begun: set[Node] = set()
    stack = [(node, False) for node in reversed(nodes)]
    while stack:
        node, is_fed = stack.pop()
        if is_fed:
            ordered[node] = None
        elif node not in begun:
            begun.add(node)
            operands: list[Any] = [*node.inputs, *node.captures]
            stack.append((node, True))
            stack += ((producers[each], False) for each in reversed(operands) if each in producers)
        elif node not in ordered:
            raise DamagedFileError(f"a node of type {node.op!r} depends on its own result")
    return list(ordered)


def _declare(value: Value, type_: _TypeInfo | None, repairs: Repairs) -> None:
    """Give a value its dtype, and its shape if it is a tensor whose rank is known."""
    value.dtype = _dtype(type_)
    tensor = type_.value if type_ else None
    if not isinstance(tensor, _TensorType) or (shape := tensor.shape) is None:
        return
    if len(shape.dim) > MAX_RANK:
        raise UnsupportedFileError(f"a tensor has more than the limit of {MAX_RANK} dimensions")
    lengths, names = [], []
    for dimension in (each.value for each in shape.dim):
        kind = dimension.dim_type if dimension else None
        is_number, is_symbol = kind == _DIMENSION_IS_NUMBER, kind == _DIMENSION_IS_SYMBOL
        lengths.append(dimension.dim_value if dimension and is_number else -1)
        names.append((dimension.dim_param or "") if dimension and is_symbol else "")
    if any(length < -1 for length in lengths):
        repairs.add(NEGATIVE_DIMENSION, value.name)
    value.shape = tuple(max(length, -1) for length in lengths)
    value.dim_names = tuple(names) if any(names) else None


def _dtype(type_: _TypeInfo | None, depth: int = 0) -> str | None:
    """Return a type under the name that the ONNX reader gives it, such as `SEQUENCE<FLOAT32>`."""
    if depth > MAX_NESTING:
        raise UnsupportedFileError(f"its types nest deeper than the limit of {MAX_NESTING}")

    def name_of(element: fb.RawTable | None) -> str:
        return (element and _dtype(fb.read_as(element, _TypeInfo), depth + 1)) or ""

    match type_.value if type_ else None:
        case _TensorType(elem_type=code):
            return dtype_name(code)
        case _SequenceType(elem_type=element):
            return f"SEQUENCE<{name_of(element)}>"
        case _MapType(key_type=code, value_type=element):
            return f"MAP<{dtype_name(code) or ''},{name_of(element)}>"
    return None


# The schema

_NO_VERSION = 2**63 - 1  # The `model_version` of a model that states none.


class _DimensionValue(fb.Table):
    dim_type = fb.i8(0)
    dim_value = fb.i64(1)
    dim_param = fb.string(2)


class _Dimension(fb.Table):
    value = fb.table(0, _DimensionValue)


class _Shape(fb.Table):
    dim = fb.tables(0, _Dimension)


class _TensorType(fb.Table):
    elem_type = fb.i32(0)
    shape = fb.table(1, _Shape)


class _SequenceType(fb.Table):
    elem_type = fb.table(0, fb.RawTable)


class _MapType(fb.Table):
    key_type = fb.i32(0)
    value_type = fb.table(1, fb.RawTable)


class _TypeInfo(fb.Table):
    value = fb.union(1, {1: _TensorType, 2: _SequenceType, 3: _MapType})


class _ValueInfo(fb.Table):
    name = fb.string(0)
    type = fb.table(2, _TypeInfo)


class _Tensor(fb.Table):
    name = fb.string(0)
    dims = fb.vector(2, fb.i64)
    data_type = fb.i32(3)
    raw_data = fb.lazy_vector(4, fb.u8)
    string_data = fb.strings(5)
    external_data_offset = fb.i64(6, default=-1)


class _SparseTensor(fb.Table):
    values = fb.table(0, _Tensor)
    indices = fb.table(1, _Tensor)
    dims = fb.vector(2, fb.i64)


class _Attribute(fb.Table):
    name = fb.string(0)
    f = fb.f32(3)
    i = fb.i64(4)
    s = fb.string(5)
    g = fb.table(7, fb.RawTable)
    graphs = fb.tables(12, fb.RawTable)


class _Node(fb.Table):
    name = fb.string(0)
    domain = fb.string(2)
    op_type = fb.string(5)
    inputs = fb.strings(8)
    outputs = fb.strings(9)
    attributes = fb.tables(10, _Attribute)


class _Graph(fb.Table):
    initializers = fb.tables(0, _Tensor)
    node_args = fb.tables(1, _ValueInfo)
    nodes = fb.tables(2, _Node)
    inputs = fb.strings(5)
    outputs = fb.strings(6)
    sparse_initializers = fb.tables(7, _SparseTensor)


class _OperatorSetId(fb.Table):
    domain = fb.string(0)
    version = fb.i64(1)


class _StringStringEntry(fb.Table):
    key = fb.string(0)
    value = fb.string(1)


class _Model(fb.Table):
    opset_import = fb.tables(1, _OperatorSetId)
    producer_name = fb.string(2)
    producer_version = fb.string(3)
    domain = fb.string(4)
    model_version = fb.i64(5)
    doc_string = fb.string(6)
    graph = fb.table(7, _Graph)
    graph_doc_string = fb.string(8)
    metadata_props = fb.tables(9, _StringStringEntry)


class _Session(fb.Table):
    ort_version = fb.string(0)
    model = fb.table(1, _Model)
