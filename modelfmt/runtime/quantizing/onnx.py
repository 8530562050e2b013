"""onnxruntime's quantizer, for a child process."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import version_converter
from onnxruntime import quantization

from modelfmt.buffers.elements import Array
from modelfmt.runtime.quantizing.entropy import entropy_ranges
from modelfmt.runtime.quantizing.methods import Method
from modelfmt.runtime.quantizing.photos import Samples

_PER_CHANNEL_OPSET, _ITS_IR_VERSION = 13, 7
_PROBABILITIES = ("Softmax", "Sigmoid")
_ERRORS = 3

onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(_ERRORS)


def quantize(source: str, target: str, samples: Samples, method: Method) -> Method:
    model = onnx.load(source, format="protobuf")
    skipped = method.skipped([node.name for node in model.graph.node])
    _make_weights_constant(model)
    model, per_channel = _upgraded(model)
    onnx.save(model, "float.onnx")
    # Folds batch norms and constants. Its symbolic pass needs sympy, and helps only transformers.
    quantization.quant_pre_process("float.onnx", "folded.onnx", skip_symbolic_shape=True)
    calibrate = partial(
        quantization.quantize_static,
        "folded.onnx",
        target,
        nodes_to_exclude=list(skipped),
        extra_options={
            "CalibMovingAverage": method.name == "MovingAverage",
            "TensorQuantOverrides": _clipped("folded.onnx", samples)
            if method.name == "Entropy"
            else {},
        },
    )
    try:
        calibrate(_Reader(samples), per_channel=per_channel)
    except ValueError:  # its per-channel code trips over some biases, such as one of shape [1, n]
        if not per_channel:
            raise
        per_channel = False
        calibrate(_Reader(samples), per_channel=per_channel)
    return method._replace(options={**method.options, "per_channel": per_channel})


def _clipped(source: str, samples: Samples) -> dict[str, list[dict[str, Any]]]:
    """The ranges that the entropy search finds, as overrides of the quantizer's own."""
    model = onnx.load(source)
    graph = model.graph
    # The largest values of a probability or of an output are the ones that its user looks for.
    clippable = {name for n in graph.node if n.op_type not in _PROBABILITIES for name in n.output}
    clippable -= {value.name for value in graph.output}
    inner = [
        value
        for value in graph.value_info
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT and value.name in clippable
    ]
    graph.output.extend(inner)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    names = [value.name for value in inner]

    def activations() -> Iterator[tuple[str, Array]]:
        for feed in iter(_Reader(samples).get_next, None):
            yield from feed.items()
            yield from zip(names, session.run(names, feed), strict=False)

    return {
        name: [{"rmin": np.float32(low), "rmax": np.float32(high)}]
        for name, (low, high) in entropy_ranges(activations).items()
    }


class _Reader:
    """What the quantizer calls a `CalibrationDataReader`."""

    def __init__(self, samples: Samples) -> None:
        self._feeds = ({samples.frame.tensor.name: array} for array in samples.arrays())

    def get_next(self) -> dict[str, Array] | None:
        return next(self._feeds, None)


def _make_weights_constant(model: onnx.ModelProto) -> None:
    """Old files list weights among the inputs, which keeps them from being folded."""
    weights = {initializer.name for initializer in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, _ITS_IR_VERSION)


def _upgraded(model: onnx.ModelProto) -> tuple[onnx.ModelProto, bool]:
    """The model in an opset that has a scale for each channel, and whether that succeeded."""
    versions = [opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")]
    if max(versions, default=_PER_CHANNEL_OPSET) >= _PER_CHANNEL_OPSET:
        return model, True
    try:
        return version_converter.convert_version(model, _PER_CHANNEL_OPSET), True
    except (RuntimeError, version_converter.ConvertError):
        return model, False
