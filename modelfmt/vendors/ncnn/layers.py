"""What each type of layer loads from the `.bin`, what it multiplies, and the shapes that it states.

The ids of parameters and the order of arrays are those of `load_param` and `load_model` in
`src/layer/*.cpp` of Tencent/ncnn, release 20261020. Shapes here are outermost first.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from modelfmt.model.graph import Node, Product, Value
from modelfmt.model.values import ceil_div
from modelfmt.vendors.ncnn.param import LAYER_TYPES, Layer

INPUT, OUTPUT = "input", "output"
"""The values of `Array.scales_of` that stand for the layer's input and output blobs."""

_SHAPE_HINTS = 30
_DIMENSIONS = (2, 11, 1, 0)  # the parameters c, d, h and w of Input and MemoryData
_KERNEL_AXES = {1: (1,), 2: (11, 1), 3: (21, 11, 1)}  # the parameters d, h and w, by rank
_SECOND_INPUT = -233  # in place of a size: the data comes from a blob
_REQUANTIZED = 100  # This is added to a convolution's `int8_scale_term` if its output is INT8.
_BLOCK_QUANTIZED = "([468])([01])([012])"  # the digits of `quantize_term`
_CONVOLUTIONS = frozenset(name for name in LAYER_TYPES if "conv" in name.lower())
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_UNCOUNTED = ("Einsum", "MultiHeadAttention", "SDPA")


class Array(NamedTuple):
    """An array that a layer loads. It is FLOAT32, unless it is tagged or packed."""

    role: str
    shape: Sequence[int]
    is_tagged: bool = False
    """Whether it starts with a word that gives its type."""
    packed_bits: int | None = None
    """The bits of an element, if each row is packed into bytes."""
    is_learned: bool = True
    scales_of: str | None = None
    """If it holds INT8 multipliers, what they quantize: another array's role, `INPUT` or `OUTPUT`.

    A multiplier is the inverse of a scale: `q = real * multiplier`.
    """
    axis: int = 0
    """For multipliers: the axis of that array along which they vary."""


def arrays_of(layer: Layer) -> list[Array]:
    """Return the arrays that a layer loads, in their order. A custom layer may load others."""
    list_arrays = _ARRAY_LISTS.get(layer.type)
    arrays = list(list_arrays(layer)) if list_arrays else []
    for array in arrays:
        if min(array.shape) <= 0:
            raise layer.error(f"gives its {array.role} the shape {list(array.shape)}")
    return arrays


def output_shapes(layer: Layer) -> Sequence[Sequence[int] | None]:
    """Return the shape of each output: from the hints that ncnn's tools add, or as declared."""
    declared = _declared_shape(layer) if layer.type in ("Input", "MemoryData") else None
    hints, count = layer.parameters.get(_SHAPE_HINTS), len(layer.outputs)
    if not isinstance(hints, list) or not hints or len(hints) not in (4 * count, 5 * count):
        return [declared] * count
    step = len(hints) // count
    return [_hinted_shape(*hints[at : at + step]) or declared for at in range(0, len(hints), step)]


def _hinted_shape(rank: int, width: int, height: int, *outer: int) -> list[int] | None:
    """Return the shape in one hint. `outer` is the channels, after a depth in newer files."""
    by_rank = {1: [width], 2: [height, width], 3: [outer[-1], height, width]}
    shape = by_rank.get(rank, [*reversed(outer), height, width])
    return _with_unknowns(shape) if len(shape) == rank else None


def _declared_shape(layer: Layer) -> list[int] | None:
    """Return the shape in a layer's parameters. The outermost one that is set gives the rank."""
    channels, depth, height, width = map(layer.integer, _DIMENSIONS)
    if depth:
        return _with_unknowns([channels, depth, height, width])
    if channels:
        return _with_unknowns([channels, height, width])
    if height:
        return _with_unknowns([height, width])
    return _with_unknowns([width]) if width else None


def _with_unknowns(shape: Sequence[int]) -> list[int]:
    return [length if length > 0 else -1 for length in shape]


def products_of(layer: Layer, arrays: Sequence[Array], node: Node) -> list[Product] | None:
    """Return a layer's convolution or matrix products, or None if it may hide some."""
    if layer.is_custom or layer.type in _UNCOUNTED:
        return None
    first, second, *_ = *node.inputs, None, None
    output = node.outputs[0] if node.outputs else None
    weight = Value("", shape=arrays[0].shape) if arrays else second
    if layer.type.startswith("Deconvolution"):
        if arrays:  # Unlike a filter in a blob, a stored one has its output channels first.
            channels, _, *kernel = arrays[0].shape
            return [Product(first, Value("", shape=[channels // _groups(layer), *kernel]))]
        return [Product(first, weight, slice(1, None))]
    if layer.type in _CONVOLUTIONS or layer.type == "InnerProduct":
        return [Product(output, weight, slice(1, None))]
    if layer.type == "Gemm" and any(array.role in ("A", "B") for array in arrays):
        return [Product(output, Value("", shape=[layer.integer(9)]))]
    if layer.type in ("Gemm", "MatMul"):
        is_transposed = layer.type == "Gemm" and layer.integer(2)
        return [Product(output, first, slice(1) if is_transposed else slice(-1, None))]
    if layer.type in _GATES:
        steps = Value("", shape=first.shape[:-1] if first and first.shape else None)
        matrices = (array for array in arrays if array.is_learned and array.role != "bias")
        return [Product(steps, Value("", shape=matrix.shape)) for matrix in matrices]
    return []


def _convolution(layer: Layer) -> Iterator[Array]:
    if _has_filter_in_blob(layer):
        return
    channels, groups = layer.integer(0), _groups(layer)
    rank = {"1D": 1, "3D": 3}.get(layer.type[-2:], 2)
    kernel = [layer.integer(id_, default=layer.integer(1)) for id_ in _KERNEL_AXES[rank]]
    _divide(layer, channels, groups)
    input_channels = _divide(layer, layer.integer(6), channels, *kernel)
    yield Array("weight", [channels, input_channels, *kernel], is_tagged=True)
    if layer.integer(5):
        yield Array("bias", [channels])
    if layer.type in ("Convolution", "ConvolutionDepthWise") and (int8_term := layer.integer(8)):
        if layer.type == "Convolution":
            yield _scales("weight", channels)
        else:
            yield _scales("weight", groups if int8_term % _REQUANTIZED == 1 else 1)
        yield _scales(INPUT, 1)
        if int8_term > _REQUANTIZED:
            yield _scales(OUTPUT, 1)


def _has_filter_in_blob(layer: Layer) -> bool:
    if layer.type.endswith("3D") or layer.type == "DeformableConv2D":
        return False
    return bool(layer.integer(28 if layer.type.startswith("Deconvolution") else 19))


def _groups(layer: Layer) -> int:
    return layer.integer(7, default=1) if "DepthWise" in layer.type else 1


def _inner_product(layer: Layer) -> Iterator[Array]:
    rows = layer.integer(0)
    yield Array("weight", [rows, _divide(layer, layer.integer(2), rows)], is_tagged=True)
    if layer.integer(1):
        yield Array("bias", [rows])
    if layer.integer(8):
        yield _scales("weight", rows)
        yield _scales(INPUT, 1)


def _embed(layer: Layer) -> Iterator[Array]:
    width = layer.integer(0)
    yield Array("weight", [_divide(layer, layer.integer(3), width), width], is_tagged=True)
    if layer.integer(2):
        yield Array("bias", [width])
    if layer.integer(18):
        yield _scales("weight", 1)


def _recurrent(layer: Layer) -> Iterator[Array]:
    width = layer.integer(0)
    hidden = layer.integer(3, default=width) if layer.type == "LSTM" else width
    directions = 2 if layer.integer(2) == 2 else 1
    rows = _GATES[layer.type] * hidden
    input_width = _divide(layer, layer.integer(1), directions, rows)
    yield Array("weight_xc", [directions, rows, input_width], is_tagged=True)
    yield Array("bias", [directions, 1 if layer.type == "RNN" else 4, hidden], is_tagged=True)
    yield Array("weight_hc", [directions, rows, width], is_tagged=True)
    if hidden != width:
        yield Array("weight_hr", [directions, width, hidden], is_tagged=True)
    if layer.integer(8):
        yield _scales("weight_xc", directions, rows)
        yield _scales("weight_hc", directions, rows)


def _gemm(layer: Layer) -> Iterator[Array]:
    transposes_a, transposes_b, has_a, has_b, has_c, m, n, k = map(layer.integer, range(2, 10))
    blocks = _block_quantization(layer)
    if has_a:
        yield Array("A", [k, m] if transposes_a else [m, k], is_tagged=True)
    if has_b:
        yield _matrix("B", [n, k] if transposes_b else [k, n], blocks)
    shapes_by_broadcast = {0: [1], 1: [m], 2: [m, 1], 3: [m, n], 4: [1, n]}
    if has_c and (shape := shapes_by_broadcast.get(layer.integer(10))):
        yield Array("C", shape, is_tagged=True)
    if blocks:
        yield from blocks.scales({"B": [n, k]})
    elif layer.integer(18):
        if has_a:
            yield _scales("A", m)._replace(axis=1 if transposes_a else 0)
        if has_b:
            yield _scales("B", 1)


def _attention(layer: Layer) -> Iterator[Array]:
    width = layer.integer(0)
    query_width = _divide(layer, layer.integer(2), width)
    shapes = {
        "q_weight": [width, query_width],
        "k_weight": [width, layer.integer(3, default=width)],
        "v_weight": [width, layer.integer(4, default=width)],
        "out_weight": [query_width, width],
    }
    blocks = _block_quantization(layer)
    for role, shape in shapes.items():
        yield _matrix(role, shape, blocks)
        yield Array(role.replace("weight", "bias"), shape[:1])
    if blocks:
        yield from blocks.scales(shapes)
    elif layer.integer(18):
        yield from (_scales(role, 1 if role == "out_weight" else width) for role in shapes)


class _BlockQuantization(NamedTuple):
    bits: int
    block_size: int
    has_input_scales: bool

    def scales(self, matrices: dict[str, list[int]]) -> Iterator[Array]:
        """Yield the scales that follow these matrices, which are given by role and shape."""
        for role, (rows, columns) in matrices.items():
            shape = [rows, ceil_div(columns, self.block_size)]
            yield Array(f"{role}_scales", shape, is_learned=False)
        if self.has_input_scales:
            for role, (_, columns) in matrices.items():
                yield Array(f"{role}_input_scales", [columns], is_learned=False)


def _block_quantization(layer: Layer) -> _BlockQuantization | None:
    digits = re.fullmatch(_BLOCK_QUANTIZED, str(layer.integer(18)))
    if digits is None:
        return None
    bits, has_input_scales, size_code = map(int, digits.groups())
    return _BlockQuantization(bits, 32 << size_code, bool(has_input_scales))


def _matrix(role: str, shape: Sequence[int], blocks: _BlockQuantization | None) -> Array:
    if blocks:
        return Array(role, shape, packed_bits=blocks.bits)
    return Array(role, shape, is_tagged=True)


def _memory_data(layer: Layer) -> Iterator[Array]:
    if shape := _declared_shape(layer):
        load_type = layer.integer(21, default=1)
        yield Array(
            "data",
            shape,
            is_tagged=load_type == 0,
            packed_bits=8 if load_type > 1 else None,
            is_learned=math.prod(shape) > 1,  # As in other formats, a scalar is not a parameter.
        )


def _scale(layer: Layer) -> Iterator[Array]:
    if (size := layer.integer(0)) != _SECOND_INPUT:
        yield Array("scale", [size])
        if layer.integer(1):
            yield Array("bias", [size])


def _padding(layer: Layer) -> Iterator[Array]:
    if size := layer.integer(6):
        yield Array("values", [size], is_learned=False)


def _vectors(*roles: str, size_id: int = 0, affine_id: int | None = None) -> _ArrayList:
    """Return the rule for vectors of one size, which the parameter `affine_id` may turn off."""

    def list_arrays(layer: Layer) -> Iterator[Array]:
        if affine_id is None or layer.integer(affine_id, default=1):
            yield from (Array(role, [layer.integer(size_id)]) for role in roles)

    return list_arrays


def _conversion(*roles: str, may_have_bias: bool = True) -> _ArrayList:
    """Return the rule for a layer to or from INT8, whose parameters are its arrays' sizes."""

    def list_arrays(layer: Layer) -> Iterator[Array]:
        for id_, role in enumerate(roles):
            yield Array(role, [layer.integer(id_, default=1)], is_learned=False)
        if may_have_bias and (size := layer.integer(len(roles))):
            yield Array("bias", [size])

    return list_arrays


def _scales(target: str, *shape: int) -> Array:
    return Array(f"{target}_scales", shape, is_learned=False, scales_of=target)


def _divide(layer: Layer, total: int, *factors: int) -> int:
    """Return the dimension that remains of `total` elements, given all the others."""
    if min(factors) <= 0 or total % math.prod(factors):
        divisor = " x ".join(map(str, factors))
        raise layer.error(f"has sizes that do not fit: {total} is no multiple of {divisor}")
    return total // math.prod(factors)


_ArrayList = Callable[[Layer], Iterator[Array]]
_ARRAY_LISTS: dict[str, _ArrayList] = {
    **dict.fromkeys(_CONVOLUTIONS, _convolution),
    **dict.fromkeys(_GATES, _recurrent),
    "BatchNorm": _vectors("slope", "mean", "variance", "bias"),
    "Bias": _vectors("bias"),
    "Dequantize": _conversion("scales"),
    "Embed": _embed,
    "Gemm": _gemm,
    "GroupNorm": _vectors("gamma", "beta", size_id=1, affine_id=3),
    "InnerProduct": _inner_product,
    "InstanceNorm": _vectors("gamma", "beta", affine_id=2),
    "LayerNorm": _vectors("gamma", "beta", affine_id=2),
    "MemoryData": _memory_data,
    "MultiHeadAttention": _attention,
    "Normalize": _vectors("scale", size_id=3),
    "Padding": _padding,
    "PReLU": _vectors("slope"),
    "Quantize": _conversion("scales", may_have_bias=False),
    "Requantize": _conversion("input_scales", "output_scales"),
    "RMSNorm": _vectors("gamma", affine_id=2),
    "Scale": _scale,
}
