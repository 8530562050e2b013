"""Quantization, which ONNX does not store with a tensor: it is in the operators that touch it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from modelfmt.errors import at_json_path, json_step
from modelfmt.model import dtypes
from modelfmt.model.contents import Repairs
from modelfmt.model.quant import Quant, finite_or_none
from modelfmt.vendors.onnx import operators
from modelfmt.vendors.onnx.constants import unpacked
from modelfmt.vendors.onnx.graph import Annotation, Graph, Node, Value
from modelfmt.vendors.onnx.operators import RESULT
from modelfmt.vendors.onnx.scales import Scales
from modelfmt.vendors.onnx.schema import dtype_name
from modelfmt.wire.bundle import Bundle

_NAME_CHARS_PER_VALUE = 128


def quantization(bundle: Bundle, graphs: Sequence[Graph], repairs: Repairs) -> dict[Value, Quant]:
    """Every quantized tensor's parameters.

    Where statements disagree the first counts, and nodes come before a graph's annotations.
    """
    nodes = [node for graph in graphs for node in graph.nodes if node.domain in operators.DOMAINS]
    annotations = [annotation for graph in graphs for annotation in graph.annotations]
    return _Search(bundle, nodes, annotations, repairs).quants


class _Search:
    def __init__(
        self,
        bundle: Bundle,
        nodes: Sequence[Node],
        annotations: Sequence[Annotation],
        repairs: Repairs,
    ) -> None:
        self._repairs = repairs
        self.quants: dict[Value, Quant] = {}
        self._scales = Scales(bundle, nodes)
        self._scale_of: dict[Value, Value] = {}
        self._makers = {node.output(): node for node in nodes if node.op == "Mul"}
        self._readers = {
            value: node for node in nodes if node.op in ("Cast", "Mul") for value in node.inputs
        }
        for node in nodes:
            self._visit(node)
        for annotation in annotations:
            self._add(*annotation)
        movers = [node for node in nodes if node.op in operators.MOVERS]
        for node in movers:
            self._pass_on(node.input(0), node.output())
        for node in reversed(movers):
            self._pass_on(node.output(), node.input(0))

    def _visit(self, node: Node) -> None:
        if node.op == "DynamicQuantizeLinear":
            self._add(node.output(0), node.output(1), node.output(2), dtype="UINT8")
        elif node.op in operators.INTEGER_PRODUCTS:
            self._add_integer_product(node)
        elif node.op in ("MatMulNBits", "MatMulBnb4"):
            self._add_packed(node, node.input(1), rows=node.integer("N"))
        elif (
            node.op == "GatherBlockQuantized" and (data := node.input(0)) and data.dtype == "UINT8"
        ):
            self._add_packed(node, data, rows=math.prod((data.shape or [0, 0])[:-1]))
        else:
            self._add_roles(node)

    def _add_roles(self, node: Node) -> None:
        default_block = 128 if node.op == "GatherBlockQuantized" else 0
        for role in operators.roles(node):
            if scale := node.input(role.scale):  # QGemm gives floats where it has none
                self._add(
                    node.output() if role.tensor == RESULT else node.input(role.tensor),
                    scale,
                    node.input(role.zero_point),
                    axis=role.axis,
                    block_size=node.integer("block_size", default_block),
                    dtype=_default_dtype(node),
                )
        if node.op in operators.BIASES:
            self._add_bias(node, node.input(operators.BIASES[node.op]))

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
        if tensor is None:
            return
        if tensor in self.quants:
            self._compare(tensor, scale, zero_point)
            return
        dtype = tensor.dtype or (zero_point.dtype if zero_point else None) or dtype
        if dtypes.is_wide_float(dtype):
            return
        sized = scale or zero_point
        grid = self._scales.origin(sized).shape if sized else ()
        is_single = grid is not None and all(length == 1 for length in grid)
        axis = None if is_single else axis if block_size else _varying_axis(grid, axis)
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
                axis=_from_the_front(axis, tensor),
                block_size=block_size if block_size and axis is not None else None,
                scale_from=_holder(scale, scales),
                zero_point_from=_holder(zero_point, zeros),
            )
        if scale:
            self._scale_of[tensor] = scale

    def _compare(self, tensor: Value, scale: Value | None, zero_point: Value | None) -> None:
        """Hold a further statement against the first, where each has a single scale."""
        known = self.quants[tensor]
        if not (scale and known.scale and known.zero_point and known.axis is None):
            return
        shapes = [self._scales.origin(value).shape for value in (scale, zero_point) if value]
        if any(shape not in ((), (1,)) for shape in shapes):
            return
        scales, zeros = self._scales.listed(scale), self._zero_points(zero_point)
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
        values = self._scales.listed(zero_point)
        return values if values and isinstance(values[0], int) else None

    def _add_integer_product(self, node: Node) -> None:
        activations, weights = node.input(0), node.input(1)
        scale = self._weight_scale(node)
        # This node does not spell the scale's name out, so a long one could be had many times over.
        if scale and not self._scales.allows(len(scale.name) // _NAME_CHARS_PER_VALUE):
            scale = None
        if node.input(2):
            self._add(activations, None, node.input(2), axis=-2)
        if scale or node.input(3):
            self._add(weights, scale, node.input(3), axis=operators.INTEGER_PRODUCTS[node.op])

    def _weight_scale(self, node: Node) -> Value | None:
        """From `Cast(product) * (activations' scale * weights' scale)`, as quantizers write it."""
        activations = node.input(0)
        known = self._scale_of.get(activations) if activations else None
        cast = self._readers.get(node.output())
        scaling = self._readers.get(cast.output()) if cast and cast.op == "Cast" else None
        if known is None or scaling is None or scaling.op != "Mul":
            return None
        for product in (self._makers.get(scaling.input(index)) for index in (0, 1)):
            if product and known in (factors := (product.input(0), product.input(1))):
                return factors[1] if factors[0] is known else factors[0]
        return None

    def _add_bias(self, node: Node, bias: Value | None) -> None:
        if bias is None or bias in self.quants:
            return
        match [self.quants.get(value) for value in (node.input(0), node.input(3)) if value]:
            case [Quant(scale=[factor]), Quant(scale=tuple(scales))]:
                listed = scales if self._scales.allows(len(scales)) else ()
                factor *= node.real("alpha", 1.0)
                self.quants[bias] = Quant(
                    dtype="INT32",
                    scale=finite_or_none([factor * scale for scale in listed]),
                    zero_point=[0],
                    axis=_from_the_front(-1, bias) if len(scales) > 1 else None,
                )

    def _add_packed(self, node: Node, tensor: Value | None, *, rows: int) -> None:
        """Rows of blocks, packed into bytes: the stored shape is not the real one."""
        scale, zero_point = node.input(2), node.input(3)
        if tensor is None or scale is None or tensor in self.quants:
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
            scale_from=_holder(scale, scales),
            zero_point_from=_holder(zero_point, zeros),
            scheme=node.op,
            parameters={"bits": bits, **parameters},
        )

    def _packed_zero_points(
        self, zero_point: Value | None, bits: int, rows: int, count: int
    ) -> Sequence[int] | None:
        """They are packed as the weights are, and each row of them starts on a byte."""
        if zero_point is None:
            return [1 << bits - 1]
        if zero_point.dtype != "UINT8" or not 0 < rows <= count or count % rows:
            return None
        blocks = count // rows
        width = -(-blocks * bits // 8)
        data = self._zero_points(zero_point) or ()
        if len(data) != rows * width:
            return None
        starts = range(0, len(data), width)
        return [zero for at in starts for zero in unpacked(data[at : at + width], bits)[:blocks]]

    def _pass_on(self, known: Value | None, other: Value | None) -> None:
        quant = self.quants.get(known) if known else None
        if (
            quant is None
            or other is None
            or other in self.quants
            or dtypes.is_wide_float(other.dtype)
        ):
            return
        if quant.scale and quant.zero_point and quant.axis is None and not quant.scheme:
            self.quants[other] = quant


def _default_dtype(node: Node) -> str | None:
    """The type of a result that is not declared, and has no zero point to show it."""
    if node.op != "QuantizeLinear":
        return None
    return dtype_name(node.integer("output_dtype")) or (None if node.input(2) else "UINT8")


def _holder(value: Value | None, listed: Sequence[float] | None) -> str | None:
    """The name of the tensor that holds values which are not listed."""
    return value.name if value and listed is None else None


def _varying_axis(grid: Sequence[int] | None, axis: int | None) -> int | None:
    """The one axis that scales of this shape lie along. A list of them lies along `axis`."""
    if grid is None or axis is None:
        return None
    varying = [index - len(grid) for index, length in enumerate(grid) if length != 1]
    return axis if len(grid) == 1 else varying[0] if len(varying) == 1 else None


def _from_the_front(axis: int | None, tensor: Value) -> int | None:
    if axis is None or tensor.shape is None:
        return axis
    if len(tensor.shape) == 1:  # old quantizers left a bias the default axis, 1
        return 0
    return axis + len(tensor.shape) if -len(tensor.shape) <= axis < 0 else axis
