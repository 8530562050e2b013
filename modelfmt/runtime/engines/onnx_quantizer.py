"""onnxruntime's quantizer, with an entropy search of our own. It is imported only in the child.

Entropy calibration clips each tensor where its 8-bit codes lose the least information.
onnxruntime's own search has two faults. Its default histogram leaves only one threshold to try. It
also takes the width of the bins from the first photo, so a dark photo leads to millions of bins.

Here a first pass over the photos finds each tensor's range, and a second fills a histogram of a
fixed size. Both passes give the same result in any order, and hold one photo's tensors at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import version_converter
from onnxruntime import quantization

from modelfmt.buffers.elements import Array
from modelfmt.runtime.engines.calibration import Method, Samples

_PER_CHANNEL_OPSET = 13  # This is the first opset that allows a scale for each channel.
_PER_CHANNEL_IR_VERSION = 7
_PROBABILITY_OPS = ("Softmax", "Sigmoid")
_LOG_ERRORS = 3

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
    model = onnx.load(source, format="protobuf")
    skipped = method.skipped_operators([node.name for node in model.graph.node])
    _make_weights_constant(model)
    model, per_channel = _upgrade_opset(model)
    onnx.save(model, "float.onnx")
    # This folds batch norms and constants. Its symbolic pass needs sympy, and helps no image model.
    quantization.quant_pre_process("float.onnx", "folded.onnx", skip_symbolic_shape=True)
    overrides = _entropy_overrides("folded.onnx", samples) if method.name == "Entropy" else {}
    extra = {
        "CalibMovingAverage": method.name == "MovingAverage",
        "TensorQuantOverrides": overrides,
    }
    options = {"nodes_to_exclude": list(skipped), "extra_options": extra}
    calibrate = partial(quantization.quantize_static, "folded.onnx", target, **options)
    try:
        calibrate(_CalibrationDataReader(samples), per_channel=per_channel)
    except ValueError:  # Its per-channel code fails on some biases, such as one of shape [1, n].
        if not per_channel:
            raise
        per_channel = False
        calibrate(_CalibrationDataReader(samples), per_channel=False)
    return Method(method.name, {**method.options, "per_channel": per_channel})


class _CalibrationDataReader:
    def __init__(self, samples: Samples) -> None:
        self.feeds = ({samples.frame.tensor.name: array} for array in samples.arrays())

    def get_next(self) -> dict[str, Array] | None:
        return next(self.feeds, None)


def _make_weights_constant(model: onnx.ModelProto) -> None:
    """Remove weights from the inputs, where old files list them, so that they can be folded."""
    weights = {initializer.name for initializer in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, _PER_CHANNEL_IR_VERSION)


def _upgrade_opset(model: onnx.ModelProto) -> tuple[onnx.ModelProto, bool]:
    """Return the model, upgraded if it can be, and whether it now allows per-channel scales."""
    versions = [opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")]
    if max(versions, default=_PER_CHANNEL_OPSET) >= _PER_CHANNEL_OPSET:
        return model, True
    try:
        return version_converter.convert_version(model, _PER_CHANNEL_OPSET), True
    except (RuntimeError, version_converter.ConvertError):
        return model, False


def _entropy_overrides(source: str, samples: Samples) -> dict[str, list[dict[str, Any]]]:
    """Return the ranges that the entropy search finds, in the form of `TensorQuantOverrides`."""
    model = onnx.load(source)
    graph = model.graph
    # Probabilities and outputs are never clipped, since their largest values matter most.
    nodes = [node for node in graph.node if node.op_type not in _PROBABILITY_OPS]
    clippable = {name for node in nodes for name in node.output}
    clippable -= {value.name for value in graph.output}
    floats = [v for v in graph.value_info if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT]
    names = [value.name for value in floats if value.name in clippable]
    graph.output.extend(value for value in floats if value.name in clippable)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    providers = ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=providers)

    def activations() -> Iterator[tuple[str, Array]]:
        for feed in _CalibrationDataReader(samples).feeds:
            yield from feed.items()
            yield from zip(names, session.run(names, feed), strict=False)

    return {
        name: [{"rmin": np.float32(low), "rmax": np.float32(high)}]
        for name, (low, high) in entropy_ranges(activations).items()
    }


def entropy_ranges(
    activations: Callable[[], Iterable[tuple[str, Array]]],
) -> dict[str, tuple[float, float]]:
    """Return the range to quantize, for each tensor that has a finite value other than zero.

    Each call of `activations` yields the name and the values of every tensor, for every photo.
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
