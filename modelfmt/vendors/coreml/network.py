"""Core ML's older kind of neural network: a list of layers, each with its weights inside it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from modelfmt.errors import DamagedFileError
from modelfmt.limits import MAX_INLINE_SCALES
from modelfmt.model.contents import Weight
from modelfmt.model.graph import Node, Product, Value, matrix_product
from modelfmt.model.quant import Quant, finite_or_none
from modelfmt.model.tensor import Tensor, element_count
from modelfmt.model.values import ceil_div
from modelfmt.vendors.coreml import schema
from modelfmt.vendors.coreml.assembly import LOOKUP_TABLE, Assembly, Body, Stage
from modelfmt.vendors.coreml.features import Shape, read_shape
from modelfmt.vendors.coreml.layers import DEFAULT_KERNEL, Layer, derive_shapes, read_layers
from modelfmt.wire import protobuf as pb
from modelfmt.wire.source import Extent

_CONVOLUTIONS: Mapping[str, type[schema.Convolution | schema.Convolution3D]] = {
    "convolution": schema.Convolution,
    "convolution3d": schema.Convolution3D,
}
_MATRICES: Mapping[str, type[schema.InnerProduct | schema.BatchedMatMul]] = {
    "innerProduct": schema.InnerProduct,
    "embedding": schema.InnerProduct,
    "embeddingND": schema.InnerProduct,
    "batchedMatmul": schema.BatchedMatMul,
}
_RECURRENT = ("simpleRecurrent", "gru", "uniDirectionalLSTM", "biDirectionalLSTM")
_CONSTANTS = ("loadConstant", "loadConstantND")
_SCALE_AND_BIAS = "scale_and_bias"


def read_network(network: schema.NeuralNetwork, stage: Stage, assembly: Assembly) -> None:
    """Add a network's layers, weights and preprocessing to the assembly."""
    shapes = derive_shapes(network, stage.signature.inputs)
    _Reader(stage, assembly, shapes).read(network, assembly.body)
    assembly.has_exact_ranks &= bool(network.has_exact_arrays)
    images = stage.signature.images()
    for step in network.preprocessing:
        # A network with one image need not name it.
        image = images.get(step.feature_name or next(iter(images), ""))
        if image and step.has(schema.Preprocessing.scaler):
            scaler = step.scaler
            rgb = [scaler.red_bias, scaler.green_bias, scaler.blue_bias]
            biases = {"RGB": rgb, "BGR": rgb[::-1]}.get(image.color or "", [scaler.gray_bias])
            assembly.add_scaling(image, scaler.channel_scale, biases)


class _Slot(NamedTuple):
    """A place where a layer may have a weight, with the shape that its parameters imply."""

    name: str
    stored: schema.WeightParams
    shape: Shape | None = None
    channel_axis: int = 0


class _Reader:
    """Reads one network. Its branches and loops share its names, and may write to one again."""

    def __init__(self, stage: Stage, assembly: Assembly, shapes: Mapping[str, Shape]) -> None:
        self._assembly, self._prefix, self._shapes = assembly, stage.prefix, shapes
        inputs = stage.signature.inputs
        names = (feature.tensor.name for feature in inputs)
        self._values = dict(zip(names, assembly.values_of(inputs), strict=True))
        self._outputs = {feature.tensor.name: feature for feature in stage.signature.outputs}

    def read(self, network: schema.NeuralNetwork, body: Body) -> Body:
        for layer in read_layers(network):
            node = self._node(layer)
            body.nodes.append(node)
            if fields := schema.NESTED_NETWORKS.get(layer.op):
                outer = layer.parameters(pb.Message)
                networks = (outer.child(field, schema.NeuralNetwork) for field in fields)
                body.nest(node, [self.read(each, body.inner()).graph() for each in networks])
        return body

    def _node(self, layer: Layer) -> Node:
        stored, assembly = layer.stored, self._assembly
        inputs, outputs = [*map(self._value, stored.input)], [*map(self._value, stored.output)]
        for output, output_name in zip(outputs, stored.output, strict=True):
            output.shape = output.shape or self._shapes.get(output_name)
        name = self._prefix + (stored.name or next(iter(stored.output), ""))
        weights = [*filter(None, (self._weight(name, slot) for slot in _slots(layer)))]
        if layer.op in _CONSTANTS and outputs:
            outputs[0].is_constant = True
        is_custom = layer.op == "custom"
        for weight in weights:
            count = element_count(weight.shape)
            if is_custom and weight.dtype == "UINT8":
                count = None  # The application unpacks these bytes in its own way.
            is_part_of_formula = layer.op in _CONSTANTS and count == 1
            if not is_part_of_formula:
                assembly.parameters[weight] = count
        node = Node(layer.op, [*inputs, *weights], outputs, name=name, is_custom=is_custom)
        if layer.number in schema.LAYER_TYPES:
            node.products = _products(layer, node)
        else:
            node.products, assembly.is_opaque = None, True
        return node

    def _value(self, name: str) -> Value:
        if name not in self._values:
            assembly, feature = self._assembly, self._outputs.get(name)
            if feature and feature.tensor.dtype:
                self._values[name] = assembly.define(feature)
            else:  # It may be a classifier's scores, which become a dictionary of the same name.
                self._values[name] = assembly.named(Value(self._prefix + name, "FLOAT32"))
                assembly.body.values.append(self._values[name])
                if feature:
                    assembly.features[name] = assembly.named(Value(name))
        return self._values[name]

    def _weight(self, layer_name: str, slot: _Slot) -> Value | None:
        """Add the weight in a slot to the assembly, and return it. Most slots are optional."""
        dtype, bits, extents = _storage(slot.stored)
        size = sum(extent.size for extent in extents)
        if not size:
            return None
        assembly = self._assembly
        value = assembly.named(Value(f"{layer_name}.{slot.name}", dtype, is_constant=True))
        count = element_count(slot.shape)
        if count is not None and ceil_div(count * bits, 8) == size:
            value.shape = slot.shape
        elif bits >= 8 and size * 8 % bits:
            raise DamagedFileError(f"its weight {value.name!r} ends inside a number")
        else:
            value.shape = (size * 8 // bits,)
            if slot.shape is not None:
                assembly.repairs.add("the size does not fit the layer, so it is flat", value.name)
        # Our narrow types have their first element in a byte's lowest bits, and these do not.
        layout = "FMT_COREML_HIGH_BITS_FIRST" if bits < 8 else "FMT_ND"
        tensor = Tensor(name=value.name, dtype=dtype, shape=value.shape, format=layout)
        offset = extents[0].offset if len(extents) == 1 else None
        assembly.weights.append(Weight(tensor, size, offset))
        if slot.stored.has(schema.WeightParams.quantization) and "INT" in dtype:
            assembly.is_compressed = True
            if quant := _quant(slot, tensor):
                assembly.quants[value.name] = quant
            else:
                assembly.repairs.add("the quantization is not usable, and is left out", value.name)
        return value


def _storage(stored: schema.WeightParams) -> tuple[str, int, list[Extent]]:
    """Return a weight's dtype, the bits of an element, and where its bytes lie."""
    if extents := stored.extents(schema.WeightParams.float16_value):
        return "FLOAT16", 16, extents[-1:]
    if extents := stored.extents(schema.WeightParams.int8_raw_value):
        return "INT8", 8, extents[-1:]
    if extents := stored.extents(schema.WeightParams.raw_value):
        bits = stored.quantization.number_of_bits or 8
        if not 1 <= bits <= 8:
            raise DamagedFileError(f"a weight is quantized to {bits} bits")
        return f"UINT{bits}", bits, extents[-1:]
    return "FLOAT32", 32, list(stored.float_value.extents())


def _quant(slot: _Slot, tensor: Tensor) -> Quant | None:
    """Return a weight's table, or its scales and biases: `real = q * scale + bias`."""
    stored, dtype = slot.stored.quantization, tensor.dtype
    if stored.has(schema.Quantization.lookup_table):
        table = finite_or_none(list(islice(stored.lookup_table.values, 1 << 8)))
        if table is None:
            return None
        return Quant(dtype=dtype, scheme=LOOKUP_TABLE, parameters={"table": table})
    scale, bias = list(stored.linear.scale), list(stored.linear.bias)
    if not scale or not finite_or_none(scale + bias) or len(bias) not in (0, len(scale)):
        return None
    axis = slot.channel_axis if len(scale) > 1 else None
    if axis is not None and tuple(tensor.shape or ())[axis : axis + 1] != (len(scale),):
        return None
    if len(scale) > MAX_INLINE_SCALES:
        return Quant(dtype=dtype, axis=axis, scheme=_SCALE_AND_BIAS)
    if any(bias):
        parameters = {"bias": bias}
        return Quant(
            dtype=dtype, scale=scale, axis=axis, scheme=_SCALE_AND_BIAS, parameters=parameters
        )
    return Quant(dtype=dtype, scale=scale, zero_point=[0], axis=axis)


def _products(layer: Layer, node: Node) -> Sequence[Product] | None:
    if layer.op in (*_RECURRENT, "custom"):
        return None
    if layer.op not in (*_CONVOLUTIONS, "innerProduct", "batchedMatmul"):
        return ()
    if len(node.inputs) < 2 or not node.outputs:
        return None
    first, second, output = node.inputs[0], node.inputs[1], node.outputs[0]
    if layer.op == "batchedMatmul" and len(layer.stored.input) > 1:
        is_transposed = layer.parameters(schema.BatchedMatMul).transpose_a
        return [matrix_product(output, first, is_transposed=bool(is_transposed))]
    if second is None or len(second.shape or ()) < 2:
        return None
    type_ = _CONVOLUTIONS.get(layer.op)
    is_transposed = type_ is not None and layer.parameters(type_).is_deconvolution
    return [Product(first if is_transposed else output, second, slice(1, None))]


# The weights of each type of layer.


def _slots(layer: Layer) -> Iterator[_Slot]:
    op = layer.op
    if op in _CONVOLUTIONS:
        yield from _convolution_slots(layer.parameters(_CONVOLUTIONS[op]))
    elif op in _MATRICES:
        matrix = layer.parameters(_MATRICES[op])
        yield _Slot("weights", matrix.weights, (matrix.output_channels, matrix.input_channels))
        yield _Slot("bias", matrix.bias, (matrix.output_channels,))
    elif op in schema.SHAPED_WEIGHTS:
        shaped = layer.parameters(schema.Shaped)
        for number, name in schema.SHAPED_WEIGHTS[op].items():
            yield _Slot(name, shaped.child(number, schema.WeightParams), read_shape(shaped.shape))
        if op == "scale":
            scale = layer.parameters(schema.Scale)
            yield _Slot("bias", scale.bias, read_shape(scale.bias_shape))
    elif op in _RECURRENT:
        yield from _recurrent_slots(op, layer.parameters(schema.Recurrent))
    elif op == "activation":
        activation = layer.parameters(schema.Activation)
        for weights in (activation.prelu, activation.parametric_softplus):
            yield from (_Slot("alpha", weights.alpha), _Slot("beta", weights.beta))
    elif op == "custom":
        for index, stored in enumerate(layer.parameters(schema.Custom).weights):
            yield _Slot(f"weights.{index}", stored)


def _convolution_slots(layer: schema.Convolution | schema.Convolution3D) -> Iterator[_Slot]:
    groups, outputs = layer.groups or 1, layer.output_channels
    if isinstance(layer, schema.Convolution):
        kernel = read_shape(layer.kernel_size) or DEFAULT_KERNEL
        inputs = layer.kernel_channels
    else:
        kernel = (layer.kernel_depth, layer.kernel_height, layer.kernel_width)
        inputs = layer.input_channels // (1 if layer.is_deconvolution else groups)
    if layer.is_deconvolution:
        yield _Slot("weights", layer.weights, (inputs, outputs // groups, *kernel), channel_axis=1)
    else:
        yield _Slot("weights", layer.weights, (outputs, inputs, *kernel))
    yield _Slot("bias", layer.bias, (outputs,))


def _recurrent_slots(op: str, layer: schema.Recurrent) -> Iterator[_Slot]:
    size = layer.output_size
    shapes = {"WeightMatrix": (size, layer.input_size), "RecursionMatrix": (size, size)}

    def slots(
        holder: pb.Message, gates: Sequence[str], kinds: Mapping[str, int], prefix: str = ""
    ) -> Iterator[_Slot]:
        for kind, first in kinds.items():
            for number, gate in enumerate(gates, first):
                stored = holder.child(number, schema.WeightParams)
                yield _Slot(prefix + gate + kind, stored, shapes.get(kind, (size,)))

    if op == "simpleRecurrent":
        yield from slots(layer, [""], schema.SIMPLE_RECURRENT_WEIGHTS)
    elif op == "gru":
        yield from slots(layer, schema.GRU_GATES, schema.GRU_WEIGHTS)
    else:
        for prefix, direction in zip(("", "backward."), layer.directions, strict=False):
            yield from slots(direction, schema.LSTM_GATES, schema.LSTM_WEIGHTS, prefix)
            yield from slots(direction, schema.PEEPHOLE_GATES, schema.PEEPHOLE_WEIGHTS, prefix)
