"""Reads an ONNX graph: its values, its nodes, its constants, and the graphs that its nodes hold.

Nodes refer to values by name, and a nested graph also sees the names of the graphs around it.
A constant's elements are raw bytes, a repeated field of the tensor, or a range of a data file.

`Graph` is what the rest of this package works on. `ProtoGraph` reads one from protobuf, and the
reader of `.ort` files has a subclass of its own.

A graph may have 100,000 nodes, but it has few kinds of them. So its lists are read through
`pb.Templates`, which parses one message of each kind, and gives only the names of the others.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol, Self

from modelfmt.errors import DamagedFileError, UnsupportedFileError
from modelfmt.limits import MAX_INT64, MAX_NESTING, MAX_RANK
from modelfmt.model import graph as common
from modelfmt.model.contents import Repairs
from modelfmt.model.names import data_file_name
from modelfmt.model.tensor import dense_bytes
from modelfmt.model.values import EMPTY
from modelfmt.vendors.onnx import schema
from modelfmt.vendors.onnx.schema import Attribute, Type, dtype_name
from modelfmt.wire import protobuf as pb
from modelfmt.wire.source import Extent

DEFAULT_DOMAIN = "ai.onnx"  # which is usually written as an empty string
# A node of one of these types holds a program that was compiled for an accelerator.
COMPILED_OPS = CONTEXT_OP, AXERA_OP = "EPContext", "neu mode"
NEGATIVE_DIMENSION = "a dimension below -1 is read as unknown"
_GRAPH_AND_TENSOR_KEYS = (
    *(Attribute.g.key, Attribute.graphs.key, Attribute.t.key, Attribute.tensors.key),
    *(Attribute.sparse_tensor.key, Attribute.sparse_tensors.key),
)
# The field that holds the elements of a tensor without raw bytes. Other dtypes use `int32_data`.
_ELEMENT_FIELDS = {
    "FLOAT32": "float_data", "COMPLEX64": "float_data", "FLOAT64": "double_data",
    "COMPLEX128": "double_data", "UINT32": "uint64_data", "UINT64": "uint64_data",
    "INT64": "int64_data", "STRING": "string_data",
}  # fmt: skip


class Constant(NamedTuple):
    """A tensor that the file holds. As in `Weight`, it has an `offset` if its bytes are plain."""

    dtype: str | None
    shape: Sequence[int]
    stored_size: int
    offset: int | None = None
    file: str | None = None
    elements: pb.Repeated | None = None
    """The field that holds its elements, if they are not plain bytes."""
    external_data: Mapping[str, str] = EMPTY
    """What it states about its bytes in `file`: their location, offset, length and checksum."""

    def moved(self, distance: int) -> Constant:
        """Return this constant for a matching message that lies `distance` bytes further on."""
        if distance == 0 or not self.offset:
            return self
        return Constant(self.dtype, self.shape, self.stored_size, self.offset + distance)


@dataclass(slots=True, eq=False, repr=False)
class Value(common.Value):
    """A tensor, with its contents if the file holds them."""

    constant: Constant | None = None
    is_weight: bool = False
    """False for a Constant node's numbers and strings, which are only settings."""

    def set_constant(self, constant: Constant) -> None:
        self.constant, self.is_constant = constant, True
        self.dtype, self.shape = constant.dtype, constant.shape


class Setting(Protocol):
    """An attribute that holds one integer, one real number or one string."""

    @property
    def i(self) -> int: ...
    @property
    def f(self) -> float: ...
    @property
    def s(self) -> str | None: ...


class Node(common.Node):
    """An operator with its attributes. Its `domain` is None for the default one."""

    __slots__ = ("attributes",)

    inputs: Sequence[Value | None]
    outputs: Sequence[Value | None]
    attributes: Mapping[str, Setting]

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def output(self, index: int = 0) -> Value | None:
        return self.outputs[index] if index < len(self.outputs) else None

    def integer(self, name: str, default: int = 0) -> int:
        return self.attributes[name].i if name in self.attributes else default

    def real(self, name: str, default: float) -> float:
        return self.attributes[name].f if name in self.attributes else default

    def text(self, name: str) -> str:
        return (self.attributes[name].s or "") if name in self.attributes else ""


class NodeKind(NamedTuple):
    """What similar nodes share: everything but the names of the inputs, outputs and node.

    `pb.Templates` gives those names as one list, in that order. `inputs` and `outputs` slice it.
    """

    op: str
    domain: str | None
    inputs: slice
    outputs: slice
    is_named: bool
    attributes: Mapping[str, Attribute]
    constant: Constant | None
    """The result of a Constant node, if it is a dense tensor in this file."""
    nested: Sequence[Attribute]
    """The attributes that may hold other constants or graphs, and are read for each node."""


class _Declaration(NamedTuple):
    dtype: str | None
    shape: Sequence[int] | None = None
    dim_names: Sequence[str] | None = None
    is_repaired: bool = False


class Parser:
    """What the graphs of one file share while they are read.

    If `only` is given, the graphs keep just the nodes and constants that mention one of its names,
    hold a graph, or refer to a data file.
    """

    def __init__(self, only: Set[bytes] | None = None) -> None:
        self.only = only
        self.repairs = Repairs()
        self.ops: set[str] = set()
        """The types of all the nodes so far, even of those that were left out."""
        names = schema.Node.input, schema.Node.output, schema.Node.name
        self.nodes = pb.Templates(schema.Node, partial(_parse_node, self.ops), names)
        self.tensors = pb.Templates(schema.Tensor, _parse_tensor)
        self.declarations = pb.Templates(schema.ValueInfo, _parse_declaration)


class Graph(common.Graph):
    """A graph of ONNX's operators, however a file encodes it.

    All the graphs of a file share the set `ops`, which collects the types of their nodes.
    """

    values: list[Value]
    nodes: list[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    nested: list[Self]
    callee: tuple[str | None, str]
    """Only a function has this: the domain and the type of the nodes that call it."""

    def __init__(self, ops: Set[str], repairs: Repairs, outer: Graph | None) -> None:
        super().__init__(values=[], nodes=[], nested=[])
        self.annotations: list[tuple[Value, Value, Value | None]] = []
        """Each tensor whose quantization the graph itself states, its scale and its zero point."""
        self._ops, self._repairs = ops, repairs
        self._outer_graphs: list[Graph] = [outer, *outer._outer_graphs] if outer else []
        self._by_name: dict[bytes, Value] = {}
        self._captured: list[Value] = []  # this graph's values that the current node's graphs read
        if len(self._outer_graphs) >= MAX_NESTING:
            raise UnsupportedFileError(f"its graphs nest deeper than the limit of {MAX_NESTING}")

    def peak_bytes(self, *, without: Iterable[common.Value] = ()) -> int | None:
        """A compiled program plans its own memory, so no shapes can reveal the peak."""
        return None if self.may_have(COMPILED_OPS) else super().peak_bytes(without=without)

    def may_have(self, ops: Iterable[str]) -> bool:
        """Whether any graph of the file has a node of one of these types. This takes no time."""
        return not self._ops.isdisjoint(ops)

    def nodes_of(self, ops: Collection[str]) -> list[Node]:
        return [node for node in self.nodes if node.op in ops] if self.may_have(ops) else []

    def _local(self, name: bytes) -> Value:
        """Return this graph's value of that name, which is created if it is new."""
        value = self._by_name.get(name)
        if value is None:
            value = self._by_name[name] = Value(name.decode("utf-8", "backslashreplace"))
            self.values.append(value)
        return value

    def _operand(self, name: bytes) -> Value:
        """Return an input that this graph lacks: an outer graph's value, or else a new one."""
        for outer in self._outer_graphs:
            if value := outer._by_name.get(name):
                outer._captured.append(value)
                return value
        return self._local(name)

    def _set_weight(self, value: Value, constant: Constant) -> None:
        if value.constant:
            self._repairs.add("defined more than once; the last definition is used", value.name)
            self._keep_if_external(value.name, value.constant)
        value.set_constant(constant)
        value.dim_names, value.is_weight = None, True

    def _keep_if_external(self, label: str, constant: Constant) -> None:
        """Keep a tensor that no node can name, if it has a data file that a loader may open."""
        if constant.file:
            self.values.append(Value(label))
            self._set_weight(self.values[-1], constant)


class ProtoGraph(Graph):
    """A graph or the body of a function. Creating one reads it, and all that is nested in it."""

    nested: list[ProtoGraph]

    def __init__(
        self, proto: schema.Graph | schema.Function, parser: Parser, outer: Graph | None = None
    ) -> None:
        super().__init__(parser.ops, parser.repairs, outer)
        self.proto = proto
        self._parser = parser
        if isinstance(proto, schema.Graph):
            self._read_graph(proto)
        else:
            self._read_function(proto)

    def names_of(self, values: Set[common.Value]) -> list[bytes]:
        """Return the names of some of this graph's values, as the file stores them."""
        return [name for name, value in self._by_name.items() if value in values]

    def node_kinds(self) -> Iterator[tuple[NodeKind, Sequence[bytes], int]]:
        """Yield all the nodes that the file lists, as `pb.Templates` gives them."""
        return self._parser.nodes.read(self.proto, type(self.proto).node)

    def _read_function(self, proto: schema.Function) -> None:
        self.callee = domain_or_none(proto.domain), proto.name
        self._read_nodes()
        self.outputs = [value for name in proto.output if (value := self._find(bytes(name)))]
        for default in proto.attribute_proto:
            self._read_attribute(default)

    def _read_graph(self, proto: schema.Graph) -> None:
        only = self._parser.only
        for constant, names, distance in self._parser.tensors.read(proto, schema.Graph.initializer):
            name = names[0] if names else b""
            if only is None or name in only or constant.file:
                self._set_weight(self._local(name), constant.moved(distance))
        for sparse in proto.sparse_initializer:
            value = self._local(sparse.values.name_stored)
            self._set_weight(value, self._sparse_constant(value.name, sparse))
        # Old files list their initializers among the inputs.
        listed = dict.fromkeys(self._declare(schema.Graph.input))
        self.inputs = [value for value in listed if not value.is_constant]
        self._read_nodes()
        self.outputs = self._declare(schema.Graph.output)
        if only is None or any(value.shape is None for value in self.io()):
            self._declare(schema.Graph.value_info)
        for annotation in proto.quantization_annotation:
            self._read_annotation(annotation)

    def _find(self, name: bytes | None) -> Value | None:
        scopes = (graph._by_name for graph in (self, *self._outer_graphs))
        return next((scope[name] for scope in scopes if name and name in scope), None)

    def _declare(self, field: pb.Field[Iterable[schema.ValueInfo]]) -> list[Value]:
        """Return the values of a list, with their types and shapes filled in if they had none."""
        values = []
        for declared, names, _ in self._parser.declarations.read(self.proto, field):
            value = self._local(names[0] if names else b"")
            dtype, shape, dim_names, is_repaired = declared
            value.dtype = value.dtype or dtype
            if value.shape is None:
                value.shape, value.dim_names = shape, dim_names
                if is_repaired:
                    self._repairs.add(NEGATIVE_DIMENSION, value.name)
            values.append(value)
        return values

    def _read_annotation(self, annotation: schema.TensorAnnotation) -> None:
        names = {entry.key: entry.value_stored for entry in annotation.quant_parameter_tensor_names}
        tensor, scale = self._find(annotation.tensor_name), self._find(names.get("SCALE_TENSOR"))
        zero_point_name = names.get("ZERO_POINT_TENSOR")
        zero_point = self._find(zero_point_name)
        if tensor and scale and (zero_point or not zero_point_name):
            self.annotations.append((tensor, scale, zero_point))
        elif "SCALE_TENSOR" in names:  # tools keep notes of their own under other keys
            name = annotation.tensor_name.decode("utf-8", "backslashreplace")
            self._repairs.add("the annotation names a missing tensor, and is ignored", name)

    def _read_nodes(self) -> None:
        only, known, local = self._parser.only, self._by_name.get, self._local
        for kind, names, distance in self.node_kinds():
            if only is not None and only.isdisjoint(names) and not kind.nested:
                continue
            op, domain, input_names, output_names, is_named, attributes, constant, nested = kind
            inputs: list[Value | None] = []  # these loops are quicker than comprehensions
            outputs: list[Value | None] = []
            for name in names[input_names]:
                inputs.append(known(name) or self._operand(name) if name else None)
            for name in names[output_names]:
                outputs.append(local(name) if name else None)
            node = Node(op, inputs, outputs)
            node.domain, node.attributes = domain, attributes
            if is_named:
                node.name = names[-1].decode("utf-8", "backslashreplace")
            self.nodes.append(node)
            if constant and (result := outputs[0]):
                self._set_weight(result, constant.moved(distance))
            elif nested:
                self._read_nested(node, nested)

    def _read_nested(self, node: Node, attributes: Iterable[Attribute]) -> None:
        result = node.output()
        for attribute in attributes:
            if result and isinstance(attribute, schema.ConstantAttribute):
                self._read_constant(result, attribute)
            else:
                self._read_attribute(attribute)
        if self._captured:
            node.captures, self._captured = self._captured, []

    def _read_constant(self, value: Value, attribute: schema.ConstantAttribute) -> None:
        if attribute.has(Attribute.t):
            self._set_weight(value, _dense_constant(attribute.t))
        elif attribute.has(Attribute.sparse_tensor):
            self._set_weight(value, self._sparse_constant(value.name, attribute.sparse_tensor))
        elif literal := _literal_constant(attribute):
            value.set_constant(literal)

    def _read_attribute(self, attribute: Attribute) -> None:
        """Read an attribute's graphs. Its tensors count as weights only if in a data file."""
        if not attribute.has_any(_GRAPH_AND_TENSOR_KEYS):
            return
        if attribute.has(Attribute.g):
            self.nested.append(ProtoGraph(attribute.g, self._parser, self))
        for proto in attribute.graphs:
            self.nested.append(ProtoGraph(proto, self._parser, self))
        single = [attribute.t] if attribute.has(Attribute.t) else []
        for tensor in (*single, *attribute.tensors):
            self._keep_if_external(tensor.name, _dense_constant(tensor))
        single_sparse = [attribute.sparse_tensor] if attribute.has(Attribute.sparse_tensor) else []
        for sparse in (*single_sparse, *attribute.sparse_tensors):
            self._sparse_constant(attribute.name, sparse)  # only its external parts are kept

    def _sparse_constant(self, label: str, sparse: schema.SparseTensor) -> Constant:
        """Return the whole tensor. Its values or indices in a data file become weights too."""
        parts = [_dense_constant(sparse.values), _dense_constant(sparse.indices)]
        for part in parts:
            self._keep_if_external(label, part)
        size = sum(part.stored_size for part in parts if not part.file)
        return Constant(parts[0].dtype, constant_shape(sparse.dims), size)


def as_dict(entries: Iterable[schema.StringStringEntry]) -> dict[str, str]:
    return {entry.key: entry.value for entry in entries}


def _parse_node(ops: set[str], proto: schema.Node) -> pb.Parsed[NodeKind]:
    """Parse a node for a template, and add its type to `ops`."""
    if not (op := proto.op_type):
        raise DamagedFileError("a node has no operator")
    ops.add(op)
    domain = domain_or_none(proto.domain)
    inputs, outputs = proto.extents(schema.Node.input), proto.extents(schema.Node.output)
    own_name = [extent for extent in proto.extents(schema.Node.name)[-1:] if extent.size]
    ignored = proto.extents(schema.Node.doc_string) + proto.extents(schema.Node.metadata_props)
    attributes, constant = {}, None
    nested: Sequence[Attribute]
    if op == "Constant" and not domain and outputs and outputs[0].size:
        nested = list(proto.constant_attribute)
        if len(nested) == 1 and nested[0].has(Attribute.t):
            tensor = _parse_tensor(nested[0].t)
            if tensor.is_reusable:
                constant, nested = tensor.result, ()
                ignored += *tensor.names, *tensor.ignored
        is_reusable = not any(each.has_any(_GRAPH_AND_TENSOR_KEYS) for each in nested)
    else:
        listed = list(proto.attribute)
        attributes = {attribute.name: attribute for attribute in listed}
        nested = [attribute for attribute in listed if attribute.has_any(_GRAPH_AND_TENSOR_KEYS)]
        is_reusable = not nested
    sides = slice(len(inputs)), slice(len(inputs), len(inputs) + len(outputs))
    kind = NodeKind(op, domain, *sides, bool(own_name), attributes, constant, nested)
    return pb.Parsed(kind, inputs + outputs + own_name, ignored, is_reusable)


def _parse_tensor(proto: schema.Tensor) -> pb.Parsed[Constant]:
    constant, name = _dense_constant(proto), proto.extents(schema.Tensor.name)[-1:]
    if constant.file:
        return pb.Parsed(constant, name, is_reusable=False)
    payload = [Extent(constant.offset, constant.stored_size)] if constant.offset else []
    return pb.Parsed(constant, name, payload)


def _parse_declaration(proto: schema.ValueInfo) -> pb.Parsed[_Declaration]:
    dtype, stored_shape = _dtype_and_shape(proto.type)
    declared = _Declaration(dtype)
    if stored_shape is not None:
        lengths, dim_names = _dimensions(stored_shape)
        shape = tuple(max(length, -1) for length in lengths)
        declared = _Declaration(dtype, shape, dim_names, is_repaired=shape != lengths)
    notes = schema.ValueInfo.doc_string, schema.ValueInfo.metadata_props
    ignored = [extent for field in notes for extent in proto.extents(field)]
    return pb.Parsed(declared, proto.extents(schema.ValueInfo.name)[-1:], ignored)


def domain_or_none(stated: str) -> str | None:
    return None if stated in ("", DEFAULT_DOMAIN) else stated


def _dtype_and_shape(type_: Type, depth: int = 0) -> tuple[str | None, schema.TensorShape | None]:
    """Anything but a plain tensor gets a dtype such as `SEQUENCE<FLOAT32>`, and no shape."""
    if depth > MAX_NESTING:
        raise UnsupportedFileError(f"its types nest deeper than the limit of {MAX_NESTING}")
    if type_.has(Type.tensor_type):
        tensor = type_.tensor_type
        shape = tensor.shape if tensor.has(schema.TensorType.shape) else None
        return dtype_name(tensor.elem_type), shape

    def name_of(element: Type) -> str:
        return _dtype_and_shape(element, depth + 1)[0] or ""

    if type_.has(Type.sequence_type):
        return f"SEQUENCE<{name_of(type_.sequence_type.elem_type)}>", None
    if type_.has(Type.optional_type):
        return f"OPTIONAL<{name_of(type_.optional_type.elem_type)}>", None
    if type_.has(Type.map_type):
        entry = type_.map_type
        return f"MAP<{dtype_name(entry.key_type) or ''},{name_of(entry.value_type)}>", None
    if type_.has(Type.sparse_tensor_type):
        return f"SPARSE<{dtype_name(type_.sparse_tensor_type.elem_type) or ''}>", None
    return "OPAQUE" if type_.has(Type.opaque_type) else None, None


def _dimensions(shape: schema.TensorShape) -> tuple[Sequence[int], Sequence[str] | None]:
    """Return each dimension's length, and their symbolic names if there are any."""
    dimensions = list(islice(shape.dim, MAX_RANK + 1))
    if len(dimensions) > MAX_RANK:
        raise UnsupportedFileError(f"a tensor has more than the limit of {MAX_RANK} dimensions")
    lengths = [dimension.dim_value for dimension in dimensions]
    names = [dimension.dim_param for dimension in dimensions]
    return tuple(lengths), tuple(names) if any(names) else None


def _dense_constant(tensor: schema.Tensor) -> Constant:
    dtype, shape = dtype_name(tensor.data_type), constant_shape(tensor.dims)
    expected = dense_bytes(dtype, shape)
    if tensor.data_location == schema.EXTERNAL:
        constant = _external_constant(dtype, shape, as_dict(tensor.external_data))
    elif (raw := list(tensor.raw_data.extents())) and raw[-1].size:
        constant = Constant(dtype, shape, raw[-1].size, raw[-1].offset)
    elif expected == 0:
        return Constant(dtype, shape, 0, 0)
    else:
        elements = getattr(tensor, _ELEMENT_FIELDS.get(dtype or "", "int32_data"))
        constant = _repeated_constant(dtype, shape, elements)
    if constant.offset is not None and expected not in (None, constant.stored_size):
        raise DamagedFileError(
            f"{tensor.name!r} has {constant.stored_size} bytes, and its shape takes {expected}"
        )
    return constant


def _literal_constant(attribute: schema.ConstantAttribute) -> Constant | None:
    """Return a Constant node's number or string, or its list of them."""
    literals = {
        "value_float": ("FLOAT32", attribute.f_stored),
        "value_floats": ("FLOAT32", attribute.floats),
        "value_int": ("INT64", attribute.i_stored),
        "value_ints": ("INT64", attribute.ints),
        "value_string": ("STRING", attribute.s_stored),
        "value_strings": ("STRING", attribute.strings),
    }
    if (name := attribute.name) not in literals or attribute.ref_attr_name:
        return None
    dtype, elements = literals[name]
    shape = (sum(1 for _ in elements),) if name.endswith("s") else ()
    return _repeated_constant(dtype, shape, elements)


def constant_shape(dims: Iterable[int]) -> Sequence[int]:
    shape = tuple(islice(dims, MAX_RANK + 1))
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise DamagedFileError(f"a constant has the shape {list(shape)}")
    return shape


def _repeated_constant(dtype: str | None, shape: Sequence[int], elements: pb.Repeated) -> Constant:
    """Floats that are written as a single run are plain bytes. Other elements need decoding."""
    runs = elements.extents()
    first = next(runs, Extent(0, 0))
    size = first.size + sum(run.size for run in runs)
    if 0 < size == first.size and elements.wire_type in (pb.FIXED32, pb.FIXED64):
        return Constant(dtype, shape, size, first.offset)
    return Constant(dtype, shape, size, elements=elements)


def _external_constant(dtype: str | None, shape: Sequence[int], stated: dict[str, str]) -> Constant:
    file = data_file_name(stated.get("location", ""))
    offset, length = (_whole_number(stated.get(key) or "0") for key in ("offset", "length"))
    size = length or dense_bytes(dtype, shape)
    if offset + (size or 0) > MAX_INT64:
        raise DamagedFileError(f"it refers to {size} bytes at {offset} of {file!r}")
    start = None if size is None else offset
    return Constant(dtype, shape, size or 0, start, file, external_data=stated)


def _whole_number(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise DamagedFileError(f"{text[:40]!r} is no offset or length of external data")
    return int(text)
