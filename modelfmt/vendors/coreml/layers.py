"""The layers of a neural network, and the shapes of the tensors between them.

A file seldom states those shapes, but they follow from the inputs by the rules in the comments of
`NeuralNetwork.proto`. We know the rules of the layers that vision models use. After any other
layer, the shapes are unknown. Most layers take the last three axes as channels, height and width.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from typing import NamedTuple, TypeGuard

from modelfmt.errors import DamagedFileError
from modelfmt.limits import MAX_INT64
from modelfmt.model.values import ceil_div
from modelfmt.vendors.coreml import schema
from modelfmt.vendors.coreml.features import Feature, Shape, read_shape
from modelfmt.wire import protobuf as pb

DEFAULT_KERNEL = (3, 3)
_MAX_RANK = 5


class Layer(NamedTuple):
    """A layer's message, with its type."""

    stored: schema.Layer
    number: int
    op: str

    def parameters(self, type_: type[pb.MessageT]) -> pb.MessageT:
        return self.stored.child(self.number, type_)


def read_layers(network: schema.NeuralNetwork) -> Iterator[Layer]:
    for stored in network.layers:
        number = stored.one_of(schema.FIRST_LAYER_TYPE)
        if number is None:
            raise DamagedFileError(f"its layer {stored.name!r} has no type")
        yield Layer(stored, number, schema.LAYER_TYPES.get(number, f"layer_{number}"))


def derive_shapes(network: schema.NeuralNetwork, inputs: Sequence[Feature]) -> dict[str, Shape]:
    """Return the shape of each tensor that is static and follows from the inputs, by its name."""
    shapes = {}
    for feature in inputs:
        if shape := _input_shape(network, feature):
            shapes[feature.tensor.name] = shape
    for layer in read_layers(network):
        if layer.op in schema.NESTED_NETWORKS:  # It may give a tensor another shape.
            return {}
        rule, operands, outputs = _RULES.get(layer.op), layer.stored.input, layer.stored.output
        for name, tensor in zip(outputs, layer.stored.output_tensor, strict=False):
            if _is_usable(stated := read_shape(tensor.dim_value)):
                shapes[name] = stated
        if rule and len(outputs) == 1 and all(name in shapes for name in operands):
            with suppress(IndexError, ValueError, ZeroDivisionError):  # The layer is not valid.
                shape = rule(layer, [shapes[name] for name in operands])
                if _is_usable(shape):
                    shapes[outputs[0]] = shape
    return shapes


def _is_usable(shape: Shape | None) -> TypeGuard[Shape]:
    if not shape or len(shape) > _MAX_RANK:
        return False
    return min(shape) > 0 and math.prod(shape) <= MAX_INT64


def _input_shape(network: schema.NeuralNetwork, feature: Feature) -> Shape | None:
    """Older networks see every input as [sequence, batch, channels, height, width]."""
    shape = tuple(feature.tensor.shape or ())
    if not _is_usable(shape):
        return None
    if feature.color:
        return shape if network.has_images_of_rank_4 else (1, *shape)
    if network.has_exact_arrays:
        return shape
    return {1: (1, 1, *shape, 1, 1), 3: (1, 1, *shape), 5: shape}.get(len(shape))


def _pair(numbers: pb.Repeated, default: tuple[int, int]) -> Shape:
    return tuple(islice(numbers, 2)) or default


def _borders(stored: schema.BorderAmounts) -> Shape:
    """Return the padding of the height and of the width, each for both edges together."""
    return tuple(edges.start + edges.end for edges in islice(stored.amounts, 2)) or (0, 0)


def _convolution(layer: Layer, operands: Sequence[Shape]) -> Shape | None:
    if len(operands) > 1:  # Its filters are computed.
        return None
    stored, (*batch, _, height, width) = layer.parameters(schema.Convolution), operands[0]
    kernel, dilation = _pair(stored.kernel_size, DEFAULT_KERNEL), _pair(stored.dilation, (1, 1))
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]
    strides, borders = _pair(stored.stride, (1, 1)), _borders(stored.valid.padding)
    is_same, lengths = stored.has(schema.Convolution.same), []
    for length, span, stride, border in zip((height, width), spans, strides, borders, strict=True):
        if stored.is_deconvolution:
            lengths.append(length * stride if is_same else (length - 1) * stride + span - border)
        elif is_same:
            lengths.append(ceil_div(length, stride))
        else:
            lengths.append((length + border - span) // stride + 1)
    stated = read_shape(stored.output_shape) if stored.is_deconvolution else ()
    return (*batch, stored.output_channels, *(stated[:2] or lengths))


def _pooling(layer: Layer, operands: Sequence[Shape]) -> Shape | None:
    stored, (*outer, height, width) = layer.parameters(schema.Pooling), operands[0]
    if stored.is_global:
        return (*outer, 1, 1)
    kernel, strides = _pair(stored.kernel_size, DEFAULT_KERNEL), _pair(stored.stride, (1, 1))
    borders, edges = _borders(stored.valid.padding), _pair(stored.complete.padding, (0, 0))
    axes = zip((height, width), kernel, strides, borders, edges, strict=True)
    lengths = []
    for length, span, stride, border, edge in axes:
        if stored.has(schema.Pooling.same):
            lengths.append(ceil_div(length, stride))
        elif stored.has(schema.Pooling.complete):
            steps = ceil_div(length + 2 * edge - span, stride)
            starts_in_padding = any(edges) and steps * stride >= length + edge
            lengths.append(steps if starts_in_padding else steps + 1)
        else:
            lengths.append((length + border - span) // stride + 1)
    return (*outer, *lengths)


def _padding(layer: Layer, operands: Sequence[Shape]) -> Shape | None:
    *outer, height, width = operands[0]
    rows, columns = _borders(layer.parameters(schema.Padding).padding)
    return (*outer, height + rows, width + columns)


def _constant_pad(layer: Layer, operands: Sequence[Shape]) -> Shape | None:
    stored, [shape] = layer.parameters(schema.ConstantPad), operands
    if stored.pads_to_size:
        return None
    amounts = list(islice(stored.amounts, 2 * len(shape)))
    return tuple(map(sum, zip(shape, amounts[::2], amounts[1::2], strict=True)))


def _upsample(layer: Layer, operands: Sequence[Shape]) -> Shape | None:
    *outer, height, width = operands[0]
    rows, columns = read_shape(layer.parameters(schema.Upsample).factors)
    return (*outer, height * rows, width * columns)


def _inner_product(layer: Layer, operands: Sequence[Shape]) -> Shape | None:
    [shape], channels = operands, layer.parameters(schema.InnerProduct).output_channels
    return (*shape[:-1], channels) if len(shape) < 4 else (*shape[:-3], channels, 1, 1)


def _batched_matmul(layer: Layer, operands: Sequence[Shape]) -> Shape | None:
    stored = layer.parameters(schema.BatchedMatMul)
    if len(operands) == 1:
        return (*operands[0][:-1], stored.output_channels)
    left, right = operands
    if min(len(left), len(right)) < 2:
        return None
    rows, columns = left[-1 if stored.transpose_a else -2], right[-2 if stored.transpose_b else -1]
    return (*_broadcast(layer, [left[:-2], right[:-2]]), rows, columns)


def _broadcast(layer: Layer, operands: Sequence[Shape]) -> Shape:
    innermost_first = zip_longest(*(shape[::-1] for shape in operands), fillvalue=1)
    return tuple(map(max, innermost_first))[::-1]


def _concat(layer: Layer, operands: Sequence[Shape]) -> Shape | None:
    stored, shape = layer.parameters(schema.Concat), list(operands[0])
    axis = stored.axis
    if layer.op == "concat":
        axis = -5 if stored.joins_sequences else -3
    shape[axis] = sum(operand[axis] for operand in operands)
    return tuple(shape)


def _flatten(layer: Layer, operands: Sequence[Shape]) -> Shape | None:
    [shape] = operands
    if layer.op == "flatten":
        return (*shape[:-3], math.prod(shape[-3:]), 1, 1)
    axis = layer.parameters(schema.FlattenTo2D).axis
    return math.prod(shape[:axis]), math.prod(shape[axis:])


def _reshape(layer: Layer, operands: Sequence[Shape]) -> Shape | None:
    target, count = read_shape(layer.parameters(schema.Shaped).shape), math.prod(operands[0])
    if layer.op == "rankPreservingReshape":
        target = tuple(new or old for new, old in zip(target, operands[0], strict=True))
    shape = tuple(count // -math.prod(target) if length < 0 else length for length in target)
    return shape if math.prod(shape) == count else None


def _squeeze(layer: Layer, operands: Sequence[Shape]) -> Shape | None:
    stored, [shape] = layer.parameters(schema.Squeeze), operands
    if stored.squeezes_all:
        return tuple(length for length in shape if length > 1) or (1,)
    axes = {axis % len(shape) for axis in stored.axes}
    return tuple(length for axis, length in enumerate(shape) if axis not in axes) or (1,)


def _expand_dims(layer: Layer, operands: Sequence[Shape]) -> Shape | None:
    shape, axes = list(operands[0]), list(islice(layer.parameters(schema.Axes).axes, _MAX_RANK))
    for axis in sorted(axis % (len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return tuple(shape)


def _transpose(layer: Layer, operands: Sequence[Shape]) -> Shape | None:
    [shape] = operands
    return tuple(shape[axis] for axis in islice(layer.parameters(schema.Axes).axes, len(shape)))


def _reduce(layer: Layer, operands: Sequence[Shape]) -> Shape | None:
    stored, [shape] = layer.parameters(schema.Axes), operands
    axes = range(len(shape)) if stored.reduces_all else {axis % len(shape) for axis in stored.axes}
    if stored.keeps_dimensions:
        return tuple(1 if axis in axes else length for axis, length in enumerate(shape))
    return tuple(length for axis, length in enumerate(shape) if axis not in axes) or (1,)


def _constant(layer: Layer, operands: Sequence[Shape]) -> Shape | None:
    shape = read_shape(layer.parameters(schema.Shaped).shape)
    return shape if layer.op == "loadConstantND" else (1, 1, *shape)


_ELEMENTWISE = (
    "activation", "add", "addBroadcastable", "average", "batchnorm", "bias", "ceil", "clampedReLU",
    "clip", "copy", "cos", "divideBroadcastable", "erf", "exp2", "floor", "gelu", "l2normalize",
    "layerNormalization", "lrn", "max", "maxBroadcastable", "min", "minBroadcastable", "multiply",
    "multiplyBroadcastable", "mvn", "powBroadcastable", "round", "scale", "sign", "sin", "softmax",
    "softmaxND", "subtractBroadcastable", "tanh", "unary", "whereBroadcastable",
)  # fmt: skip
_REDUCTIONS = ("reduceL1", "reduceL2", "reduceMax", "reduceMean", "reduceMin", "reduceSum")
_RULES: Mapping[str, Callable[[Layer, Sequence[Shape]], Shape | None]] = {
    **dict.fromkeys(_ELEMENTWISE, _broadcast),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("concat", "concatND"), _concat),
    **dict.fromkeys(("flatten", "flattenTo2D"), _flatten),
    **dict.fromkeys(("loadConstant", "loadConstantND"), _constant),
    **dict.fromkeys(("rankPreservingReshape", "reshapeStatic"), _reshape),
    "batchedMatmul": _batched_matmul,
    "constantPad": _constant_pad,
    "convolution": _convolution,
    "expandDims": _expand_dims,
    "innerProduct": _inner_product,
    "padding": _padding,
    "pooling": _pooling,
    "squeeze": _squeeze,
    "transpose": _transpose,
    "upsample": _upsample,
}
