"""Finds the quantization of each tensor.

ONNX does not store it with the tensor. Scales and zero points are operands of the nodes that touch
the tensor, so `QuantSearch` visits the nodes, and `_Scales` decodes the constants that they name.
Which operand is which is listed for each operator at the end of this module.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from modelfmt.errors import DamagedFileError, at_json_path, json_step
from modelfmt.limits import MAX_INLINE_SCALES, WorkBudget
from modelfmt.model import dtypes
from modelfmt.model.contents import Repairs
from modelfmt.model.quant import Quant, finite_or_none
from modelfmt.model.tensor import dense_bytes
from modelfmt.model.values import ceil_div
from modelfmt.vendors.onnx import schema
from modelfmt.vendors.onnx.graph import Constant, Graph, Node, ProtoGraph, Value
from modelfmt.vendors.onnx.schema import dtype_name
from modelfmt.wire import protobuf as pb
from modelfmt.wire.bundle import Bundle

# Any number of tensors may share one long list of scales, so listing them is charged to a budget.
# A real model spends many bytes of weights on each scale, and never comes near it.
_FREE_VALUES = 4 * MAX_INLINE_SCALES
_VALUE_COST = 8
_NAME_CHARS_PER_VALUE = 128


class QuantSearch:
    """Creating one fills `quants` with the parameters of every quantized tensor.

    If a tensor's parameters are stated twice, the first counts. Nodes are read before annotations.
    """

    def __init__(self, bundle: Bundle, graphs: Sequence[Graph], repairs: Repairs) -> None:
        is_quantized = any(graph.annotations or graph.may_have(QUANTIZING_OPS) for graph in graphs)
        ops = _SEARCHED if is_quantized else _COPIES
        nodes = [n for graph in graphs for n in graph.nodes_of(ops) if n.domain in KNOWN_DOMAINS]
        self.quants: dict[Value, Quant] = {}
        self._repairs = repairs
        self._scales = _Scales(bundle, nodes)
        self.scale_of: dict[Value, Value] = {}
        self._producers = {node.output(): node for node in nodes if node.op == "Mul"}
        self._consumers = {
            value: node for node in nodes if node.op in ("Cast", "Mul") for value in node.inputs
        }
        for node in nodes:
            if node.op in QUANTIZING_OPS:
                self._add_node(node)
        for graph in graphs:
            for tensor, scale, zero_point in graph.annotations:
                self._add(tensor, scale, zero_point)
        moves = [node for node in nodes if node.op in _DATA_MOVEMENT]
        for node in moves:
            self._propagate(node.input(0), node.output())
        for node in reversed(moves):
            self._propagate(node.output(), node.input(0))

    def _add_node(self, node: Node) -> None:
        data = node.input(0)
        if node.op == "DynamicQuantizeLinear":
            self._add(node.output(0), node.output(1), node.output(2), dtype="UINT8")
        elif node.op in _INTEGER_PRODUCTS:
            self._add_integer_product(node)
        elif node.op in ("MatMulNBits", "MatMulBnb4"):
            self._add_packed(node, node.input(1), rows=node.integer("N"))
        elif node.op == "GatherBlockQuantized" and data and data.dtype == "UINT8":
            self._add_packed(node, data, rows=math.prod((data.shape or [0, 0])[:-1]))
        else:
            self._add_roles(node)

    def _add_roles(self, node: Node) -> None:
        default_block = 128 if node.op == "GatherBlockQuantized" else 0
        for role in quantized_roles(node):
            if scale := node.input(role.scale):  # a QGemm without one returns floats
                self._add(
                    node.output() if role.tensor == RESULT else node.input(role.tensor),
                    scale,
                    node.input(role.zero_point),
                    axis=role.axis,
                    block_size=node.integer("block_size", default_block),
                    dtype=_default_dtype(node),
                )
        if node.op in _BIASES:
            self._add_bias(node, node.input(_BIASES[node.op]))

    def _add(
        self,
        tensor: Value | None,
        scale: Value | None,
        zero_point: Value | None,
        *,
        axis: int | None = None,
        block_size: int = 0,
        dtype: str | None = None,
    ) -> None:
        """Record a tensor's quantization. `dtype` is used only if nothing else shows its type."""
        if tensor is None:
            return
        if tensor in self.quants:
            self._warn_if_different(tensor, scale, zero_point)
            return
        dtype = tensor.dtype or (zero_point.dtype if zero_point else None) or dtype
        if dtypes.is_wide_float(dtype):
            return
        parameter = scale or zero_point
        scale_shape = self._scales.origin(parameter).shape if parameter else ()
        is_single = scale_shape is not None and all(length == 1 for length in scale_shape)
        if is_single:
            axis = None
        elif not block_size:
            axis = _varying_axis(scale_shape, axis)
        listable = is_single or axis is not None
        scales = self._finite_scales(tensor, scale) if scale and listable else None
        zeros = self._zero_points(zero_point) if listable or not zero_point else None
        if scales and zeros and len(zeros) not in (1, len(scales)):
            self._repairs.add("zero points of the wrong count are left out", tensor.name)
            zeros = None
        if len(tensor.shape or ()) == 1 and axis not in (None, 0, -1):
            self._repairs.add("a quantization axis beyond rank 1 is read as 0", tensor.name)
        with at_json_path(json_step(tensor.name)):
            self.quants[tensor] = Quant(
                dtype=dtype,
                scale=scales,
                zero_point=zeros,
                axis=_nonnegative_axis(axis, tensor),
                block_size=block_size if block_size and axis is not None else None,
                scale_from=_name_if_unlisted(scale, scales),
                zero_point_from=_name_if_unlisted(zero_point, zeros),
            )
        if scale:
            self.scale_of[tensor] = scale

    def _warn_if_different(self, tensor: Value, scale: Value | None, zero: Value | None) -> None:
        """Compare a later statement with the first one, if each has a single scale."""
        known = self.quants[tensor]
        if not (scale and known.scale and known.zero_point and known.axis is None):
            return
        shapes = [self._scales.origin(value).shape for value in (scale, zero) if value]
        if any(shape not in ((), (1,)) for shape in shapes):
            return
        scales, zeros = self._scales.listed(scale), self._zero_points(zero)
        if scales and zeros and (scales[0], zeros[0]) != (known.scale[0], known.zero_point[0]):
            self._repairs.add("quantized in several ways; the first is shown", tensor.name)

    def _finite_scales(self, tensor: Value, scale: Value) -> Sequence[float] | None:
        listed = self._scales.listed(scale) or ()
        finite = finite_or_none(listed)
        if listed and not finite:
            self._repairs.add("a scale is not finite, so the scales are left out", tensor.name)
        return finite

    def _zero_points(self, zero_point: Value | None) -> Sequence[int] | None:
        if zero_point is None:
            return [0]
        values = self._scales.listed(zero_point) or ()
        # A Cast to a narrower type may have wrapped them. The zero point of a float is 0.
        valid = dtypes.integer_range(zero_point.dtype) or range(1)
        are_integers = bool(values) and isinstance(values[0], int)
        return values if are_integers and min(values) in valid and max(values) in valid else None

    def _add_integer_product(self, node: Node) -> None:
        activations, weights = node.input(0), node.input(1)
        scale = self._weight_scale(node)
        # This node does not contain the scale's name, so a small file could repeat a long one.
        if scale and not self._scales.allows(len(scale.name) // _NAME_CHARS_PER_VALUE):
            scale = None
        if node.input(2):
            self._add(activations, None, node.input(2), axis=-2)
        if scale or node.input(3):
            self._add(weights, scale, node.input(3), axis=_INTEGER_PRODUCTS[node.op])

    def _weight_scale(self, node: Node) -> Value | None:
        """Find the weights' scale in the usual `Cast(product) * (input scale * weight scale)`."""
        activations = node.input(0)
        input_scale = self.scale_of.get(activations) if activations else None
        cast = self._consumers.get(node.output())
        scaling = self._consumers.get(cast.output()) if cast and cast.op == "Cast" else None
        if input_scale is None or scaling is None or scaling.op != "Mul":
            return None
        for product in (self._producers.get(scaling.input(index)) for index in (0, 1)):
            if product and input_scale in (factors := (product.input(0), product.input(1))):
                return factors[1] if factors[0] is input_scale else factors[0]
        return None

    def _add_bias(self, node: Node, bias: Value | None) -> None:
        if bias is None or bias in self.quants or dtypes.is_wide_float(bias.dtype):
            return
        match [self.quants.get(value) for value in (node.input(0), node.input(3)) if value]:
            case [Quant(scale=[factor]), Quant(scale=tuple(scales))]:
                listed = scales if self._scales.allows(len(scales)) else ()
                factor *= node.real("alpha", 1.0)
                self.quants[bias] = Quant(
                    dtype="INT32",
                    scale=finite_or_none([factor * scale for scale in listed]),
                    zero_point=[0],
                    axis=_nonnegative_axis(-1, bias) if len(scales) > 1 else None,
                )

    def _add_packed(self, node: Node, tensor: Value | None, *, rows: int) -> None:
        """Record weights whose blocks are packed into bytes, so that their shape is not real."""
        scale, zero_point = node.input(2), node.input(3)
        if tensor is None or scale is None or tensor in self.quants:
            return
        if dtypes.is_wide_float(tensor.dtype):
            return
        bits = node.integer("bits", 4)
        scales = self._finite_scales(tensor, scale)
        zeros = None
        if node.op != "MatMulBnb4" and bits in (2, 4, 8):
            zeros = self._packed_zero_points(zero_point, bits, rows, len(scales or ()))
        names = ("K", "N", "block_size", "quantize_axis", "quant_type")
        parameters = {name: node.integer(name) for name in names if name in node.attributes}
        self.quants[tensor] = Quant(
            dtype=f"UINT{bits}" if f"UINT{bits}" in dtypes.BITS else tensor.dtype,
            scale=scales,
            zero_point=zeros,
            scale_from=_name_if_unlisted(scale, scales),
            zero_point_from=_name_if_unlisted(zero_point, zeros),
            scheme=node.op,
            parameters={"bits": bits, **parameters},
        )

    def _packed_zero_points(
        self, zero_point: Value | None, bits: int, rows: int, count: int
    ) -> Sequence[int] | None:
        """Return zero points that are packed like the weights. Each row starts on a byte."""
        if zero_point is None:
            return [1 << bits - 1]
        if zero_point.dtype != "UINT8" or not 0 < rows <= count or count % rows:
            return None
        blocks = count // rows
        width = ceil_div(blocks * bits, 8)
        data = self._zero_points(zero_point) or ()
        if len(data) != rows * width:
            return None
        starts = range(0, len(data), width)
        return [zero for at in starts for zero in _unpack(data[at : at + width], bits)[:blocks]]

    def _propagate(self, source: Value | None, target: Value | None) -> None:
        """Give `target` the quantization of `source`, if that is a single scale and zero point."""
        if source not in self.quants or target is None or target in self.quants:
            return
        quant = self.quants[source]
        is_single = quant.scale and quant.zero_point and quant.axis is None and not quant.scheme
        if is_single and not dtypes.is_wide_float(target.dtype):
            self.quants[target] = quant


def may_be_quantized(main: ProtoGraph) -> bool:
    """Return False if `QuantSearch` is sure to find nothing for the inputs and outputs.

    This looks only at the names in the file, so it works for a graph that was read in part.
    """
    graphs = main.all_graphs()
    suspects = {value for value in main.io() if not dtypes.is_wide_float(value.dtype)}
    if any(graph.proto.has(schema.Graph.quantization_annotation) for graph in graphs):
        return True
    if not suspects or not main.may_have(QUANTIZING_OPS):
        return False
    quantized: set[bytes] = set()
    moves: dict[bytes, list[bytes]] = defaultdict(list)
    for kind, names, _ in (node for graph in graphs for node in graph.node_kinds()):
        if kind.op in QUANTIZING_OPS:
            quantized.update(names)
        elif kind.op in _DATA_MOVEMENT and (inputs := names[kind.inputs]):
            for output in names[kind.outputs]:
                moves[inputs[0]].append(output)
                moves[output].append(inputs[0])
    reached = main.names_of(suspects)
    for name in reached:  # the list grows as it is walked
        reached += moves.pop(name, ())
    return not quantized.isdisjoint(reached)


def _default_dtype(node: Node) -> str | None:
    """Return the type of a result that is not declared, and has no zero point to show it."""
    if node.op != "QuantizeLinear":
        return None
    return dtype_name(node.integer("output_dtype")) or (None if node.input(2) else "UINT8")


def _name_if_unlisted(value: Value | None, listed: Sequence[float] | None) -> str | None:
    """Return the name of the tensor that holds scales or zero points which are not listed."""
    return value.name if value and listed is None else None


def _varying_axis(scale_shape: Sequence[int] | None, axis: int | None) -> int | None:
    """Return the one axis along which scales of this shape vary. A flat list lies along `axis`."""
    if scale_shape is None or axis is None:
        return None
    if len(scale_shape) == 1:
        return axis
    varying = [index - len(scale_shape) for index, length in enumerate(scale_shape) if length != 1]
    return varying[0] if len(varying) == 1 else None


def _nonnegative_axis(axis: int | None, tensor: Value) -> int | None:
    if axis is None or tensor.shape is None:
        return axis
    if len(tensor.shape) == 1:  # old quantizers left the default axis, 1, on biases
        return 0
    return axis + len(tensor.shape) if -len(tensor.shape) <= axis < 0 else axis


class _Scales:
    """Decodes scales and zero points, as far as a report has room for them."""

    def __init__(self, bundle: Bundle, nodes: Iterable[Node]) -> None:
        self._bundle = bundle
        self._budget = WorkBudget(bundle.entry.size, per_byte=1, free=_FREE_VALUES * _VALUE_COST)
        self._files_seen: set[str] = set()
        self._decoded: dict[Value, Sequence[Any] | None] = {}
        self._origins: dict[Value, Value] = {}
        for node in nodes:
            self._follow_copy(node)

    def origin(self, value: Value) -> Value:
        """Return the constant that a value is a copy of, or else the value itself."""
        return self._origins.get(value, value)

    def listed(self, value: Value) -> Sequence[Any] | None:
        """Return its elements, unless they come at run time, cannot be reached or are too many."""
        value = self.origin(value)
        if value.constant is None or not self.allows(math.prod(value.constant.shape)):
            return None
        if value not in self._decoded:
            self._decoded[value] = self._decode(value.constant)
        return self._decoded[value] or None

    def allows(self, count: int) -> bool:
        """Charge the budget for listing so many values, if it can pay. One is always allowed."""
        is_paid = count <= MAX_INLINE_SCALES and self._budget.try_charge(count * _VALUE_COST)
        return is_paid or count <= 1

    def _follow_copy(self, node: Node) -> None:
        """PyTorch passes shared scales through Identity, and zero points through Cast."""
        if node.op not in _COPIES or node.domain:
            return
        operand, result = node.input(0), node.output()
        if not (operand and result and self.origin(operand).constant):
            return
        dtype = dtype_name(node.integer("to")) if node.op == "Cast" else operand.dtype
        result.dtype = result.dtype or dtype
        stays_integer = dtypes.is_integer(dtype) and dtypes.is_integer(operand.dtype)
        if stays_integer or dtype in (operand.dtype, "FLOAT32"):
            self._origins[result] = self.origin(operand)

    def _decode(self, constant: Constant) -> Sequence[Any] | None:
        if constant.elements:
            return _decode_repeated(constant, constant.elements)
        is_whole = dense_bytes(constant.dtype, constant.shape) == constant.stored_size
        if constant.offset is None or not is_whole:
            return None
        extent = constant.offset, constant.stored_size
        if constant.file is None:
            return _decode_bytes(constant, self._bundle.entry.read(*extent))
        # A data file that is missing or truncated is reported when the store opens it.
        with suppress(OSError, DamagedFileError):
            file = self._bundle.open(constant.file)
            if constant.file not in self._files_seen:
                self._files_seen.add(constant.file)
                self._budget.add_file(file.size)
            return _decode_bytes(constant, file.read(*extent))
        return None


def _decode_repeated(constant: Constant, elements: pb.Repeated) -> Sequence[Any] | None:
    """Return the elements in a repeated field, or None for a type that scales do not have."""
    count = math.prod(constant.shape)
    if constant.dtype in ("FLOAT32", "FLOAT64"):
        values = list(islice(elements, count))
        return values if len(values) == count else None
    bits = dtypes.bits(constant.dtype)
    if bits is None or elements.wire_type != pb.VARINT:
        return None
    # Each varint holds the bits of one element, or one byte of packed elements.
    width = max(bits // 8, 1)
    words = (word % (1 << 8 * width) for word in islice(elements, count))
    data = b"".join(word.to_bytes(width, "little") for word in words)
    return dtypes.decode(constant.dtype, data, count)


def _decode_bytes(constant: Constant, data: bytes) -> Sequence[Any] | None:
    """Return the elements in plain bytes, or None for a type that scales do not have."""
    return dtypes.decode(constant.dtype, data, math.prod(constant.shape))


def _unpack(data: Iterable[int], bits: int) -> list[int]:
    """Return unsigned numbers that are packed into bytes, lowest bits first."""
    return [byte >> shift & (1 << bits) - 1 for byte in data for shift in range(0, 8, bits)]


# The operators that quantize, in the default domain and in onnxruntime's own

KNOWN_DOMAINS = (None, "com.microsoft")
RESULT = -1


class Role(NamedTuple):
    """A quantized tensor of a node, its scale and its zero point, each as the index of an input."""

    tensor: int
    """`RESULT` stands for the first output."""
    scale: int
    zero_point: int
    axis: int | None = None
    """The tensor's axis along which the scales lie, if there are several."""


_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "ReduceMean", "Sigmoid", "Softmax")
_ROLES: dict[str, Sequence[Role]] = {
    **{f"QLinear{op}": (Role(0, 1, 2), Role(RESULT, 3, 4)) for op in _UNARY},
    "QLinearAdd": (Role(0, 1, 2), Role(3, 4, 5), Role(RESULT, 6, 7)),
    "QLinearMul": (Role(0, 1, 2), Role(3, 4, 5), Role(RESULT, 6, 7)),
    "QLinearConv": (Role(0, 1, 2), Role(3, 4, 5, axis=0), Role(RESULT, 6, 7)),
    "QLinearMatMul": (Role(0, 1, 2, axis=-2), Role(3, 4, 5, axis=-1), Role(RESULT, 6, 7, axis=-2)),
    "QLinearWhere": (Role(1, 2, 3), Role(4, 5, 6), Role(RESULT, 7, 8)),
    "QAttention": (Role(0, 3, 6), Role(1, 4, 7, axis=-1)),
    "QEmbedLayerNormalization": [Role(2 + i, 8 + i, 13 + i) for i in range(5)],
    "DynamicQuantizeLSTM": (Role(1, 8, 9), Role(2, 10, 11)),
    "DynamicQuantizeMatMul": (Role(1, 2, 3, axis=-1),),
    "MatMulIntegerToFloat": (Role(0, 2, 4, axis=-2), Role(1, 3, 5, axis=-1)),
}

# These multiply integers and take no scales; a later Mul applies them.
# Each is listed with the axis of its weights along which those scales lie.
_INTEGER_PRODUCTS = {"MatMulInteger": -1, "ConvInteger": 0}

# These take an int32 bias at this index. Its scale is the product of the operands' scales.
_BIASES = {"QLinearConv": 8, "QGemm": 6}

# These move or pick the elements of their first input, which keep their quantization.
_DATA_MOVEMENT = frozenset({
    "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity",
    "MaxPool", "NhwcMaxPool", "Reshape", "Slice", "SpaceToDepth", "Squeeze", "Tile", "Transpose",
    "Unsqueeze",
})  # fmt: skip

_COPIES = frozenset({"Cast", "Identity"})
QUANTIZING_OPS = frozenset({
    *_ROLES, *_INTEGER_PRODUCTS, "DequantizeLinear", "DynamicQuantizeLinear",
    "GatherBlockQuantized", "MatMulBnb4", "MatMulNBits", "QGemm", "QLinearConcat", "QuantizeLinear",
})  # fmt: skip
_SEARCHED = QUANTIZING_OPS | _DATA_MOVEMENT | _COPIES | {"Mul"}


def quantized_roles(node: Node) -> Sequence[Role]:
    match node.op:
        case "QuantizeLinear":
            return [Role(RESULT, 1, 2, node.integer("axis", 1))]
        case "DequantizeLinear":
            return [Role(0, 1, 2, node.integer("axis", 1))]
        case "GatherBlockQuantized":
            return [Role(0, 2, 3, node.integer("quantize_axis", 1))]
        case "QGemm":
            columns = 0 if node.integer("transB") else 1
            return [Role(0, 1, 2), Role(3, 4, 5, columns), Role(RESULT, 7, 8)]
        case "QLinearConcat":
            operands = [Role(i, i + 1, i + 2) for i in range(2, len(node.inputs), 3)]
            return [*operands, Role(RESULT, 0, 1)]
    return _ROLES.get(node.op, ())
