"""An ONNX graph: its values, the nodes between them, and the graphs that those nodes hold."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from modelfmt.errors import DamagedFileError, UnsupportedFileError
from modelfmt.limits import MAX_NESTING, MAX_RANK
from modelfmt.model.contents import Repairs
from modelfmt.model.memory import peak_live_bytes
from modelfmt.model.tensor import dense_bytes
from modelfmt.vendors.onnx import constants, schema
from modelfmt.vendors.onnx.constants import Constant
from modelfmt.vendors.onnx.schema import dtype_name
from modelfmt.wire.protobuf import Message

# An attribute has one value. Only a Constant's lists matter, and a tree ensemble's are huge.
_LISTS = (schema.Attribute.FLOATS, schema.Attribute.INTS, schema.Attribute.STRINGS)
_STANDARD_DOMAINS = ("", "ai.onnx")


@dataclass(slots=True, eq=False)
class Value:
    """A tensor, with what the file states about it."""

    name: str
    dtype: str | None = None
    shape: Sequence[int] | None = None
    dim_names: Sequence[str] | None = None
    constant: Constant | None = None
    is_weight: bool = False

    @property
    def size(self) -> int | None:
        return dense_bytes(self.dtype, self.shape)


class Node(NamedTuple):
    domain: str
    op: str
    inputs: Sequence[Value | None]
    """None stands for an optional one that is left out."""
    outputs: Sequence[Value | None]
    attributes: Mapping[str, Message]

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def output(self, index: int = 0) -> Value | None:
        return self.outputs[index] if index < len(self.outputs) else None

    def integer(self, name: str, default: int = 0) -> int:
        attribute = self.attributes.get(name)
        return attribute.integer(schema.Attribute.INT) if attribute else default

    def real(self, name: str, default: float) -> float:
        attribute = self.attributes.get(name)
        return next(attribute.numbers(schema.Attribute.FLOAT, "f"), 0.0) if attribute else default

    def text(self, name: str) -> str:
        attribute = self.attributes.get(name)
        return attribute.text(schema.Attribute.STRING) if attribute else ""


class Annotation(NamedTuple):
    """Quantization that a graph states for a tensor, apart from any operator."""

    tensor: Value
    scale: Value
    zero_point: Value | None


class Graph:
    def __init__(self, repairs: Repairs, parent: Graph | None = None) -> None:
        self._repairs = repairs
        self._scopes: list[Graph] = [self, *(parent._scopes if parent else ())]
        if len(self._scopes) > MAX_NESTING:
            raise UnsupportedFileError(f"its graphs nest deeper than the limit of {MAX_NESTING}")
        self._by_name: dict[str, Value] = {}
        self._steps: list[list[Value]] = []  # for each node, the values of this graph that it uses
        self.values: list[Value] = []
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.nodes: list[Node] = []
        self.annotations: list[Annotation] = []
        self.children: list[Graph] = []

    @classmethod
    def of(cls, message: Message, repairs: Repairs, parent: Graph | None = None) -> Graph:
        graph = cls(repairs, parent)
        for tensor in message.messages(schema.Graph.INITIALIZERS):
            name = tensor.text(schema.Tensor.NAME)
            graph._hold(graph._own(name), constants.dense_constant(tensor))
        for sparse in message.messages(schema.Graph.SPARSE_INITIALIZERS):
            name = sparse.message(schema.SparseTensor.VALUES).text(schema.Tensor.NAME)
            graph._hold_sparse(graph._own(name), sparse)
        # Old files list their initializers among the inputs.
        listed = graph._declare(message, schema.Graph.INPUTS)
        graph.inputs = [value for value in dict.fromkeys(listed) if not value.constant]
        graph._add_nodes(message.messages(schema.Graph.NODES))
        graph.outputs = graph._declare(message, schema.Graph.OUTPUTS)
        graph._declare(message, schema.Graph.VALUE_INFO)
        for annotation in message.messages(schema.Graph.ANNOTATIONS):
            graph._annotate(annotation)
        return graph

    @classmethod
    def of_function(cls, message: Message, repairs: Repairs) -> Graph:
        graph = cls(repairs)
        graph._add_nodes(message.messages(schema.Function.NODES))
        graph._steps.append([])  # for the operands of a default that is a graph
        for default in message.messages(schema.Function.DEFAULTS, until=_LISTS):
            graph._add_attribute(default)
        return graph

    def family(self) -> list[Graph]:
        """This graph, then all that it holds."""
        graphs = [self]
        for graph in graphs:
            graphs += graph.children
        return graphs

    def workspace(self, *, without: Iterable[Value] = ()) -> int | None:
        """The peak of the live tensors."""
        sizes = {value: value.size for value in self.values if not value.constant}
        for value in without:
            sizes.pop(value, None)
        return peak_live_bytes(self._steps, sizes)

    def _own(self, name: str) -> Value:
        value = self._by_name.get(name)
        if value is None:
            value = self._by_name[name] = Value(name)
            self.values.append(value)
        return value

    def _operand(self, name: str) -> Value:
        """The value that a node reads, which may be that of a graph around this one."""
        scope = next((graph for graph in self._scopes if name in graph._by_name), self)
        value = scope._own(name)
        scope._steps[-1].append(value)
        return value

    def _declare(self, message: Message, field: int) -> list[Value]:
        values = []
        for info in message.messages(field):
            value = self._own(info.text(schema.ValueInfo.NAME))
            dtype, shape = _type(info.message(schema.ValueInfo.TYPE))
            value.dtype = value.dtype or dtype
            if value.shape is None and shape is not None:
                lengths, value.dim_names = _dimensions(shape)
                value.shape = tuple(max(length, -1) for length in lengths)
                if value.shape != lengths:
                    self._repairs.add("a dimension below -1 is read as unknown", value.name)
            values.append(value)
        return values

    def _annotate(self, annotation: Message) -> None:
        name = annotation.text(schema.Annotation.TENSOR)
        parameters = constants.entries(annotation, schema.Annotation.PARAMETERS)
        tensor, scale = self._find(name), self._find(parameters.get("SCALE_TENSOR"))
        zero_point = self._find(zero_point_name := parameters.get("ZERO_POINT_TENSOR"))
        if tensor and scale and (zero_point or not zero_point_name):
            self.annotations.append(Annotation(tensor, scale, zero_point))
        elif "SCALE_TENSOR" in parameters:  # tools keep notes of their own under other keys
            self._repairs.add("the annotation names a missing tensor, and is ignored", name)

    def _find(self, name: str | None) -> Value | None:
        return next((g._by_name[name] for g in self._scopes if name and name in g._by_name), None)

    def _add_nodes(self, messages: Iterable[Message]) -> None:
        for message in messages:
            op, domain = message.text(schema.Node.OP), message.text(schema.Node.DOMAIN)
            if not op:
                raise DamagedFileError("a node has no operator")
            self._steps.append([])
            inputs = [self._operand(n) if n else None for n in message.texts(schema.Node.INPUTS)]
            outputs = [self._own(n) if n else None for n in message.texts(schema.Node.OUTPUTS)]
            self._steps[-1] += filter(None, outputs)
            unread = () if op == "Constant" else _LISTS
            listed = list(message.messages(schema.Node.ATTRIBUTES, until=unread))
            attributes = {attribute.text(schema.Attribute.NAME): attribute for attribute in listed}
            node = Node(
                "" if domain in _STANDARD_DOMAINS else domain, op, inputs, outputs, attributes
            )
            self.nodes.append(node)
            for attribute in listed:
                if op == "Constant" and not node.domain and (result := node.output()):
                    self._add_constant(result, attribute)
                else:
                    self._add_attribute(attribute)

    def _add_constant(self, value: Value, attribute: Message) -> None:
        if attribute.has(schema.Attribute.TENSOR):
            self._hold(value, constants.dense_constant(attribute.message(schema.Attribute.TENSOR)))
        elif attribute.has(schema.Attribute.SPARSE_TENSOR):
            self._hold_sparse(value, attribute.message(schema.Attribute.SPARSE_TENSOR))
        elif literal := constants.literal_constant(attribute):
            value.constant, value.dtype, value.shape = literal, literal.dtype, literal.shape

    def _add_attribute(self, attribute: Message) -> None:
        for field in (schema.Attribute.GRAPH, schema.Attribute.GRAPHS):
            self.children += [Graph.of(g, self._repairs, self) for g in attribute.messages(field)]
        # An operator's own tensors are settings, but one in a data file has to travel with us.
        for field in (schema.Attribute.TENSOR, schema.Attribute.TENSORS):
            for tensor in attribute.messages(field):
                if (constant := constants.dense_constant(tensor)).file:
                    self._hold_unnamed(tensor.text(schema.Tensor.NAME), constant)
        for field in (schema.Attribute.SPARSE_TENSOR, schema.Attribute.SPARSE_TENSORS):
            for sparse in attribute.messages(field):
                for part in constants.sparse_constant(sparse)[1]:
                    self._hold_unnamed(attribute.text(schema.Attribute.NAME), part)

    def _hold(self, value: Value, constant: Constant) -> None:
        if value.constant:
            self._repairs.add("defined more than once; the last definition is used", value.name)
            if value.constant.file:  # a loader may still open it
                self._hold_unnamed(value.name, value.constant)
        value.constant, value.dtype, value.shape = constant, constant.dtype, constant.shape
        value.dim_names, value.is_weight = None, True

    def _hold_sparse(self, value: Value, sparse: Message) -> None:
        whole, external_parts = constants.sparse_constant(sparse)
        self._hold(value, whole)
        for part in external_parts:
            self._hold_unnamed(value.name, part)

    def _hold_unnamed(self, label: str, constant: Constant) -> None:
        """A weight that no node can name."""
        self.values.append(Value(label))
        self._hold(self.values[-1], constant)


def _type(message: Message, depth: int = 0) -> tuple[str | None, Message | None]:
    """A dtype and a shape. What is no plain tensor has a dtype like `SEQUENCE<FLOAT32>` alone."""
    if depth > MAX_NESTING:
        raise UnsupportedFileError(f"its types nest deeper than the limit of {MAX_NESTING}")
    if message.has(schema.Type.TENSOR):
        tensor = message.message(schema.Type.TENSOR)
        shape = tensor.message(schema.Type.SHAPE) if tensor.has(schema.Type.SHAPE) else None
        return dtype_name(tensor.integer(schema.Type.ELEMENT)), shape
    for kind, field in (("SEQUENCE", schema.Type.SEQUENCE), ("OPTIONAL", schema.Type.OPTIONAL)):
        if message.has(field):
            element, _ = _type(message.message(field).message(schema.Type.ELEMENT), depth + 1)
            return f"{kind}<{element or ''}>", None
    if message.has(schema.Type.MAP):
        entry = message.message(schema.Type.MAP)
        key = dtype_name(entry.integer(schema.Type.MAP_KEY))
        element, _ = _type(entry.message(schema.Type.MAP_VALUE), depth + 1)
        return f"MAP<{key or ''},{element or ''}>", None
    if message.has(schema.Type.SPARSE_TENSOR):
        sparse = message.message(schema.Type.SPARSE_TENSOR)
        element = dtype_name(sparse.integer(schema.Type.ELEMENT))
        return f"SPARSE<{element or ''}>", None
    return "OPAQUE" if message.has(schema.Type.OPAQUE) else None, None


def _dimensions(shape: Message) -> tuple[Sequence[int], Sequence[str] | None]:
    """Each dimension's length, and their symbolic names where there are any."""
    dimensions = list(islice(shape.messages(schema.Shape.DIMENSIONS), MAX_RANK + 1))
    if len(dimensions) > MAX_RANK:
        raise UnsupportedFileError(f"a tensor has more than the limit of {MAX_RANK} dimensions")
    lengths = tuple(dimension.integer(schema.Shape.LENGTH, -1) for dimension in dimensions)
    names = tuple(dimension.text(schema.Shape.SYMBOL) for dimension in dimensions)
    return lengths, names if any(names) else None
