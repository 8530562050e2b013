"""onnxruntime's quantizer, with two steps of our own. It is imported only in the child.

**Transformers.** By default, onnxruntime quantizes nearly every tensor. That ruins a transformer:
its attention mask adds -3e38 to scores of about 1, and its layer norms square their inputs. So only
the operators that have weights are quantized, and their results stay in float. A few channels of
their inputs are far larger than the rest, and are scaled down first, as in SmoothQuant.

**Entropy calibration** clips each tensor where its 8-bit codes lose the least information.
onnxruntime's own search has two faults. Its default histogram leaves only one threshold to try. It
also takes the width of the bins from the first sample, so a dark photo leads to millions of bins.
Here a first pass over the samples finds each tensor's range, and a second fills a histogram of a
fixed size. Both passes give the same result in any order, and hold one sample's tensors at a time.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import quantization

from modelfmt.buffers.elements import Array
from modelfmt.runtime.engines import onnx_folding
from modelfmt.runtime.engines.calibration import SMOOTHING, Method, Samples

_PROBABILITY_OPS = ("Softmax", "Sigmoid")
_LOG_ERRORS = 3

_WEIGHTED_OPS = ("Conv", "Gather", "Gemm", "MatMul")
_PRODUCT_OPS = ("Einsum", "MatMul")
_ALPHA = 0.8  # In SmoothQuant, this is how much of the channels' spread moves into the weights.

_CODES = 128  # There are this many on each side of zero.
_BINS = 2048
_BINS_PER_STEP = 8
# A value that recurs, as on a flat background, can make the divergence favour clipping the rest.
_MAX_CLIPPED_SHARE = 0.001
_EMPTY_BIN_COUNT = 1e-4  # The logarithm of a true zero would be infinite.

onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(_LOG_ERRORS)


def quantize(source: str, target: str, samples: Samples, method: Method) -> Method:
    """Write the quantized `source` to `target`, and return the method with the options it used."""
    folding = onnx_folding.fold(source)
    skipped = folding.folded_names(method.skipped_operators(folding.names))
    model, per_channel = onnx.load(folding.path), folding.per_channel
    used = dict(method.options)
    extra: dict[str, Any] = {"CalibMovingAverage": method.name == "MovingAverage"}
    options: dict[str, Any] = {"nodes_to_exclude": skipped, "extra_options": extra}
    if _is_transformer(model.graph):
        options["nodes_to_exclude"] = _prepare_transformer(model, samples, skipped)
        options["op_types_to_quantize"] = list(_WEIGHTED_OPS)
        # With signed activations, a product that gives floats has no fast kernel on x86.
        options["activation_type"] = quantization.QuantType.QUInt8
        extra["OpTypesToExcludeOutputQuantization"] = ["Conv", "Gemm", "MatMul"]
        used[SMOOTHING] = _ALPHA
        onnx.save(model, folding.path)
    if method.name == "Entropy":
        extra["TensorQuantOverrides"] = _entropy_overrides(model, samples)
    calibrate = partial(quantization.quantize_static, folding.path, target, **options)
    try:
        calibrate(_CalibrationDataReader(samples), per_channel=per_channel)
    except ValueError:  # Its per-channel code fails on some biases, such as one of shape [1, n].
        if not per_channel:
            raise
        per_channel = False
        calibrate(_CalibrationDataReader(samples), per_channel=False)
    return Method(method.name, {**used, "per_channel": per_channel})


class _CalibrationDataReader:
    def __init__(self, samples: Samples) -> None:
        self.feeds = samples.feeds()

    def get_next(self) -> dict[str, Array] | None:
        return next(self.feeds, None)


def _observe(
    model: onnx.ModelProto, names: Sequence[str], samples: Samples
) -> Callable[[], Iterator[tuple[str, Array]]]:
    """Return a function that yields the name and the values of these tensors, for every sample."""
    outputs = model.graph.output
    output_count, known = len(outputs), {value.name for value in outputs}
    outputs.extend(helper.make_empty_tensor_value_info(name) for name in names if name not in known)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    providers = ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=providers)
    del outputs[output_count:]

    def activations() -> Iterator[tuple[str, Array]]:
        for feed in samples.feeds():
            yield from zip(names, session.run(names, feed), strict=False)

    return activations


# Transformers


def _is_transformer(graph: onnx.GraphProto) -> bool:
    """Return whether a graph has attention, and is not an image model that mostly convolves."""
    weights = _find_weights(graph)
    layers = Counter(node.op_type for node in graph.node if _weight_of(node) in weights)
    mostly_convolves = layers["Conv"] >= layers["MatMul"] + layers["Gemm"]
    return _has_attention(graph) and not (mostly_convolves and len(graph.input) == 1)


def _has_attention(graph: onnx.GraphProto) -> bool:
    """Return whether a softmax leads to a product of two activations, or that is one operator."""
    constants = {initializer.name for initializer in graph.initializer}
    after_softmax: set[str] = set()
    for node in graph.node:
        follows_softmax = not after_softmax.isdisjoint(node.input)
        if node.op_type.endswith("Attention") or (
            follows_softmax and node.op_type in _PRODUCT_OPS and constants.isdisjoint(node.input)
        ):
            return True
        if follows_softmax or node.op_type == "Softmax":
            after_softmax.update(filter(None, node.output))
    return False


def _find_weights(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    floats = (each for each in graph.initializer if each.data_type == onnx.TensorProto.FLOAT)
    return {weight.name: weight for weight in floats if len(weight.dims) >= 2}


def _weight_of(node: onnx.NodeProto) -> str | None:
    """Return the name of the input in which a node of this type would have its weight."""
    if node.op_type not in _WEIGHTED_OPS:
        return None
    return str(node.input[0 if node.op_type == "Gather" else 1])


def _prepare_transformer(
    model: onnx.ModelProto, samples: Samples, skipped: Collection[str]
) -> list[str]:
    """Smooth the inputs of the matrix products, and return the names of the nodes to leave out."""
    graph = model.graph
    weights = _find_weights(graph)
    weighted = [node for node in graph.node if _weight_of(node) in weights]
    chosen = {node.name: node for node in weighted if node.name not in skipped}

    # Smoothing would turn a weight that several nodes share into a copy for each.
    uses = Counter(name for node in graph.node for name in node.input)
    products = defaultdict(list)
    for node in chosen.values():
        if _is_plain_product(node, weights) and uses[node.input[1]] == 1:
            products[node.input[0]].append(node)
    peaks: dict[str, Array] = {}
    for name, array in _observe(model, list(products), samples)():
        rows = np.abs(array).reshape(-1, array.shape[-1])
        peaks[name] = np.fmax(peaks.get(name, 0), rows.max(axis=0, initial=0))
    for name, nodes in products.items():
        _smooth(graph, name, peaks[name], nodes, weights)
    return [node.name for node in graph.node if node.name not in chosen]


def _is_plain_product(node: onnx.NodeProto, weights: dict[str, onnx.TensorProto]) -> bool:
    """Return whether a node multiplies the last axis of its first input by a matrix."""
    is_product = node.op_type in ("MatMul", "Gemm") and not _has_flag(node, "transA")
    return is_product and len(weights[node.input[1]].dims) == 2


def _has_flag(node: onnx.NodeProto, name: str) -> bool:
    return any(attribute.name == name and attribute.i for attribute in node.attribute)


def _smooth(
    graph: onnx.GraphProto,
    name: str,
    peaks: Array,
    products: Sequence[onnx.NodeProto],
    weights: dict[str, onnx.TensorProto],
) -> None:
    """Divide each channel of the tensor `name` by a factor, and multiply its weights by the same.

    The products give the same results, but the channels come closer to sharing one range.

    Args:
        graph: The graph to change.
        name: The first input of all the products.
        peaks: The greatest magnitude of each of its channels.
        products: The nodes that multiply it by a weight, in the order of the graph.
        weights: The graph's weights by name.
    """
    matrices = []  # Each has a row for each channel.
    for node in products:
        matrix = numpy_helper.to_array(weights[node.input[1]])
        matrices.append(matrix.T if _has_flag(node, "transB") else matrix)
    weight_peaks = np.max([np.abs(matrix).max(axis=1) for matrix in matrices], axis=0)
    with np.errstate(all="ignore"):
        factors = peaks**_ALPHA / weight_peaks ** (1 - _ALPHA)
    factors = np.where(np.isfinite(factors) & (factors > 0), factors, 1).astype(np.float32)

    smoothed, multipliers = f"{name}_smoothed", f"{name}_smoothing"
    graph.initializer.append(numpy_helper.from_array(1 / factors, multipliers))
    graph.value_info.append(helper.make_tensor_value_info(smoothed, onnx.TensorProto.FLOAT, None))
    for node, matrix in zip(products, matrices, strict=True):
        scaled = matrix * factors[:, np.newaxis]
        scaled = scaled.T if _has_flag(node, "transB") else scaled
        node.input[:2] = smoothed, f"{node.input[1]}_smoothed"
        graph.initializer.append(numpy_helper.from_array(scaled, node.input[1]))
    first = next(index for index, node in enumerate(graph.node) if smoothed in node.input)
    graph.node.insert(first, helper.make_node("Mul", [name, multipliers], [smoothed], smoothed))


# Entropy calibration


def _entropy_overrides(model: onnx.ModelProto, samples: Samples) -> dict[str, list[dict[str, Any]]]:
    """Return the ranges that the entropy search finds, in the form of `TensorQuantOverrides`."""
    graph = model.graph
    # Probabilities and outputs are never clipped, since their largest values matter most.
    nodes = [node for node in graph.node if node.op_type not in _PROBABILITY_OPS]
    clippable = {name for node in nodes for name in node.output} | {v.name for v in graph.input}
    clippable -= {value.name for value in graph.output}
    values = [*graph.input, *graph.value_info]
    floats = [v.name for v in values if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT]
    names = [name for name in dict.fromkeys(floats) if name in clippable]
    return {
        name: [{"rmin": np.float32(low), "rmax": np.float32(high)}]
        for name, (low, high) in entropy_ranges(_observe(model, names, samples)).items()
    }


def entropy_ranges(
    activations: Callable[[], Iterable[tuple[str, Array]]],
) -> dict[str, tuple[float, float]]:
    """Return the range to quantize, for each tensor that has a finite value other than zero.

    Each call of `activations` yields the name and the values of every tensor, for every sample.
    """
    extremes: dict[str, tuple[float, float]] = {}
    for name, array in activations():
        if (values := _finite_nonzero(array)).size:
            low, high = extremes.get(name, (0.0, 0.0))
            extremes[name] = min(low, float(values.min())), max(high, float(values.max()))
    peaks = {name: max(-low, high) for name, (low, high) in extremes.items()}

    histograms = {name: np.zeros(_BINS) for name in peaks}
    for name, array in activations():
        if name in peaks:
            bins = (np.abs(_finite_nonzero(array)) / peaks[name] * _BINS).astype(np.intp)
            histograms[name] += np.bincount(bins.clip(max=_BINS - 1), minlength=_BINS)

    ranges = {}
    for name, (low, high) in extremes.items():
        threshold = peaks[name] * _bins_to_keep(histograms[name]) / _BINS
        ranges[name] = max(low, -threshold), min(high, threshold)
    return ranges


def _finite_nonzero(array: Array) -> Array:
    """Leave out zero, which is exact in any range, and after a ReLU outweighs all other values."""
    return np.asarray(array[np.isfinite(array) & (array != 0)])


def _bins_to_keep(histogram: Array) -> int:
    """Return where to clip a histogram of magnitudes. Of two equal choices, the wider one wins."""
    max_clipped = histogram.sum() * _MAX_CLIPPED_SHARE
    widths = range(_BINS, _CODES - 1, -_BINS_PER_STEP)
    allowed = [width for width in widths if histogram[width:].sum() <= max_clipped]
    return min(allowed, key=lambda width: _divergence(histogram[:width], histogram[width:].sum()))


def _divergence(kept: Array, clipped_count: float) -> float:
    """Return the Kullback-Leibler divergence of the clipped values from their quantized form."""
    reference = kept.copy()
    reference[-1] += clipped_count
    # A code stands for a run of bins, and spreads their count evenly over those that have any.
    codes = np.arange(len(kept)) * _CODES // len(kept)
    shares = np.bincount(codes, kept) / np.bincount(codes, kept > 0).clip(1)
    quantized = np.where(kept > 0, shares[codes], _EMPTY_BIN_COUNT)
    p, q = (counts[reference > 0] for counts in (reference, quantized))
    p, q = p / p.sum(), q / q.sum()
    return float(p @ np.log(p / q))
