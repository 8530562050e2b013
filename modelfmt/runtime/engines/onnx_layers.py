"""The error that each layer of a quantized ONNX model adds. It is imported only in the child.

A model in QDQ form is the float model with some tensors rounded: a `QuantizeLinear` and a
`DequantizeLinear` follow an activation, and a `DequantizeLinear` stands in for a weight. Each such
rounding belongs to one layer. To measure a layer, we copy its roundings alone into the float model,
and see how far the model's outputs move. So a layer inherits no error, and its weights count too.

onnxruntime's `qdq_loss_debug` computes the ratios, and its quantizer's naming rules match the
tensors. But its two figures for each tensor cannot rank the layers. One compares a tensor with its
rounded self, which does not tell how much the outputs depend on it. The other compares it with the
float model's, which includes the error of all earlier layers. On ResNet-50 and MobileNetV2, the
layers that are worst by their own tensors cause no more of the outputs' error than any others.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import GraphProto, ModelProto, NodeProto
from onnxruntime.quantization.onnx_model import ONNXModel
from onnxruntime.quantization.qdq_loss_debug import compute_signal_to_quantization_noice_ratio
from onnxruntime.quantization.quant_utils import (
    DEQUANT_OP_NAME,
    DEQUANT_OUTPUT_SUFFIX,
    QUANT_INPUT_SUFFIX,
    QUANT_OP_NAME,
    TENSOR_NAME_QUANT_SUFFIX,
)

from modelfmt.buffers.elements import Array
from modelfmt.model.dtypes import ONNX_DTYPES
from modelfmt.runtime.engines import LayerError, onnx_folding
from modelfmt.runtime.engines.onnx_folding import QUANTIZABLE_OPS, name_nodes, tensor_names
from modelfmt.wording import shorten

Feeds = Mapping[str, Array]

_QDQ_OPS = (QUANT_OP_NAME, DEQUANT_OP_NAME)
# Quantized models of other forms have operators such as QLinearConv, QGemm and MatMulInteger.
_INTEGER_OP_PREFIXES = ("QLinear", "QGemm", "QAttention", "DynamicQuantize", "MatMulNBits")
_INTEGER_OP_SUFFIX = "Integer"
# A fusion may put three nodes in place of a layer, of which only the last keeps its output's name.
_MIN_SHARED_OUTPUTS = 0.25
_MAX_QUOTED_CHARS = 200
_LOG_FATAL_ONLY = 4

onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(_LOG_FATAL_ONLY)


def find_obstacle(float_path: str, quantized_path: str, float_name: str) -> str | None:
    """Return the reason why the quantized model's layers cannot be ranked, if there is one."""
    original, quantized = (
        onnx.load(path, format="protobuf", load_external_data=False).graph
        for path in (float_path, quantized_path)
    )
    if not _is_quantized(quantized):
        if _is_quantized(original):
            return f"it is in float, and {float_name} is quantized; give the float model first"
        return "nothing in it is quantized"
    if _is_quantized(original):
        return f"{float_name} is quantized too; give the float model first"
    if op := next(filter(_is_integer_op, _ops(quantized)), None):
        return f"it has {op} operators, and only a model in QDQ form can be taken apart"
    if not _judged_outputs(original):
        return "none of its outputs is an array of numbers"
    if not _are_related(original, quantized):
        return f"its tensors do not match those of {float_name}; give the model that it came from"
    return None


def _is_quantized(graph: GraphProto) -> bool:
    return any(op == DEQUANT_OP_NAME or _is_integer_op(op) for op in _ops(graph))


def _is_integer_op(op: str) -> bool:
    return op.startswith(_INTEGER_OP_PREFIXES) or op.endswith(_INTEGER_OP_SUFFIX)


def _ops(graph: GraphProto) -> Iterator[str]:
    """Yield the type of each node, also of those in the bodies of loops and branches."""
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from _ops(attribute.g)


def _judged_outputs(graph: GraphProto) -> list[str]:
    """Return the outputs that hold floats, or else those of integers, such as class indices."""
    dtypes = {v.name: ONNX_DTYPES.get(v.type.tensor_type.elem_type, "") for v in graph.output}
    floats = [name for name, dtype in dtypes.items() if dtype.startswith("FLOAT")]
    return floats or [name for name, dtype in dtypes.items() if dtype.startswith(("INT", "UINT"))]


def _are_related(original: GraphProto, quantized: GraphProto) -> bool:
    """Return whether two graphs share enough tensor names, and agree on their weights' shapes."""
    shapes = {each.name + TENSOR_NAME_QUANT_SUFFIX: each.dims for each in original.initializer}
    if any(shapes.get(each.name, each.dims) != each.dims for each in quantized.initializer):
        return False
    known = tensor_names(original)
    layers = [node for node in quantized.node if node.op_type not in _QDQ_OPS]
    outputs = [name.removesuffix(QUANT_INPUT_SUFFIX) for node in layers for name in node.output]
    return sum(name in known for name in outputs) >= _MIN_SHARED_OUTPUTS * len(outputs)


class _Rounding(NamedTuple):
    """How the quantized model rounds one tensor.

    Attributes:
        tensor: The name of the tensor's float values.
        nodes: Its `QuantizeLinear`, unless it is stored as integers, and its `DequantizeLinear`.
        writer: The quantized model's node that computes the tensor, if any does.
        readers: Its nodes that read the rounded values.
    """

    tensor: str
    nodes: Sequence[NodeProto]
    writer: NodeProto | None
    readers: Sequence[NodeProto]

    @property
    def scale(self) -> str:
        return str(self.nodes[-1].input[1])


class _Detour(NamedTuple):
    """A rounded input of one node, which the float model does not have under that name.

    SmoothQuant makes these. It scales a product's input with a `Mul`, and its weight the other way.

    Attributes:
        reader: The name of the node.
        position: The index of the input.
        nodes: The nodes that compute the rounded input, from the float one or from stored integers.
    """

    reader: str
    position: int
    nodes: Sequence[NodeProto]


@dataclass
class _Layer:
    """A layer and its roundings. `skip` and `problem` are those of a `LayerError`."""

    name: str
    op: str
    skip: list[str]
    roundings: list[_Rounding] = field(default_factory=list)
    detours: list[_Detour] = field(default_factory=list)
    problem: str | None = None


class Ranking:
    """Measures the layers of a quantized model one at a time, on the same few inputs."""

    def __init__(self, float_path: str, quantized_path: str, samples: Sequence[Feeds]) -> None:
        quantized = onnx.load(quantized_path, format="protobuf")
        name_nodes(quantized.graph)
        roundings = _find_roundings(quantized)
        self._model, origins = _float_model(float_path, quantized, roundings)
        self._parameters = {tensor.name: tensor for tensor in quantized.graph.initializer}
        self._samples = samples
        self._outputs = _judged_outputs(self._model.graph)
        self.layers = _Layers(self._model, origins).find(quantized.graph, roundings)
        # From here on, the model only refers to its weights, so a copy of it costs little.
        onnx.save(self._model, "reference.onnx", save_as_external_data=True)
        self._expected = _run(self._model, samples, self._outputs)

    def measure(self, index: int) -> LayerError:
        layer = self.layers[index]
        result = LayerError(layer.name, layer.op, tuple(layer.skip), problem=layer.problem)
        if layer.problem:
            return result
        probe = _Probe(deepcopy(self._model), self._parameters)
        for rounding in layer.roundings:
            probe.add_rounding(rounding)
        for detour in layer.detours:
            probe.add_detour(detour)
        activations = [name for pair in probe.activations for name in pair]
        weights = [name for pair in probe.weights for name in pair]
        try:
            found = _run(probe.model, self._samples, [*self._outputs, *activations], weights)
        except Exception as error:  # onnxruntime's exceptions have no base class of their own.
            reason = shorten(" ".join(str(error).split()), _MAX_QUOTED_CHARS)
            return replace(result, problem=f"the float model does not run with it: {reason}")

        ratios = []
        for name in self._outputs:
            if (ratio := _snr(self._expected[name], found[name])) is None:
                problem = f"output {name!r} changes its shape, or holds NaN or infinity"
                return replace(result, problem=problem)
            ratios.append(ratio)
        return replace(
            result,
            snr_db=min(ratios),
            weight_snr_db=_lowest_snr(probe.weights, found),
            activation_snr_db=_lowest_snr(probe.activations, found),
        )


def _find_roundings(model: ModelProto) -> dict[str, _Rounding]:
    """Return the roundings of a quantized model by tensor. Of several for one, the first counts."""
    writers, readers = _writers_and_readers(model)
    roundings: dict[str, _Rounding] = {}
    for dequantize in model.graph.node:
        if dequantize.op_type != DEQUANT_OP_NAME:
            continue
        quantize = writers.get(dequantize.input[0])
        if quantize is not None and quantize.op_type == QUANT_OP_NAME:
            nodes = [quantize, dequantize]
            tensor = quantize.input[0].removesuffix(QUANT_INPUT_SUFFIX)
        else:
            nodes = [dequantize]
            tensor = dequantize.input[0].removesuffix(TENSOR_NAME_QUANT_SUFFIX)
        writer = writers.get(nodes[0].input[0])
        rounding = _Rounding(tensor, nodes, writer, readers[dequantize.output[0]])
        roundings.setdefault(tensor, rounding)
    return roundings


def _float_model(
    path: str, quantized: ModelProto, roundings: Mapping[str, _Rounding]
) -> tuple[ModelProto, Mapping[str, Sequence[str]]]:
    """Return the float model in the form that was quantized, and the origins of its nodes.

    We fold a model before we quantize it, but others may not have.
    """
    folding = onnx_folding.fold(path)
    candidates = (onnx.load(file) for file in (folding.path, folding.unfolded_path))
    model = max(candidates, key=lambda model: len(roundings.keys() & tensor_names(model.graph)))
    model, _ = onnx_folding.upgrade_opset(model, onnx_folding.opset_of(quantized) or 0)
    name_nodes(model.graph)
    domains = {opset.domain for opset in model.opset_import}
    model.opset_import.extend(o for o in quantized.opset_import if o.domain not in domains)
    model.ir_version = max(model.ir_version, quantized.ir_version)
    return model, onnx_folding.find_origins(model.graph, folding.original)


class _Layers:
    """Assigns each rounding to a layer of the float graph, and names the layers as the user did."""

    def __init__(self, model: ModelProto, origins: Mapping[str, Sequence[str]]) -> None:
        graph = model.graph
        self._graph, self._origins = graph, origins
        self._nodes = {node.name: node for node in graph.node}
        self._writers, self._readers = _writers_and_readers(model)
        self._scalars = {each.name for each in graph.initializer if math.prod(each.dims) == 1}
        self._layers: dict[str, _Layer] = {}
        self._owners: dict[tuple[str, str], _Layer] = {}  # by tensor and scale

    def find(self, quantized: GraphProto, roundings: Mapping[str, _Rounding]) -> list[_Layer]:
        used = (name for node in self._graph.node for name in (*node.input, *node.output))
        in_order = dict.fromkeys(name for name in used if name in roundings)
        for name in in_order:
            self._add_shared(roundings[name])
        constants = {tensor.name for tensor in quantized.initializer}
        for name, rounding in roundings.items():
            if name not in in_order:
                self._add_unshared(rounding, constants)
        for node in quantized.node:
            if any(_is_quantized(attribute.g) for attribute in node.attribute):
                layer = self._layer_of(self._twin_of(node) or node)
                layer.problem = "its body is quantized, and only the main graph is measured"
        return list(self._layers.values())

    def _add_shared(self, rounding: _Rounding) -> None:
        """Give the rounding of a float tensor to its writer, or else to its first reader.

        The quantizer rounds it for the writer and for each reader, so all of them must be skipped.
        """
        writer = self._writer_of(rounding.tensor, rounding.writer)
        neighbours = [*filter(None, [writer]), *self._readers[rounding.tensor]]
        causes = [node for node in neighbours if node.op_type in QUANTIZABLE_OPS]
        if rounding.tensor in self._scalars:  # Many layers may share one, and it loses nothing.
            del causes[1:]
        # An operator such as Reshape passes on its input's integers, along with their scale.
        source = writer.input[0] if writer and writer.input else ""
        layer = self._owners.get((source, rounding.scale))
        layer = layer or self._layer_of([*causes, *neighbours, rounding.nodes[0]][0])
        layer.roundings.append(rounding)
        layer.skip = list(dict.fromkeys([*layer.skip, *self._user_names(causes)]))
        self._owners[rounding.tensor, rounding.scale] = layer

    def _add_unshared(self, rounding: _Rounding, constants: Collection[str]) -> None:
        """Give the rounding of a tensor that the float model lacks to each of its readers."""
        writer = rounding.writer
        problem = f"the float model has no tensor {rounding.tensor!r}"
        if writer:
            twin = self._twin_of(writer)
            if twin or writer.op_type != "Mul" or writer.input[1] not in constants:
                self._layer_of(twin or writer).problem = problem
                return
        nodes = [*filter(None, [writer]), *rounding.nodes]
        for reader in rounding.readers:
            twin = self._twin_of(reader)
            if twin and len(twin.input) == len(reader.input):
                position = list(reader.input).index(nodes[-1].output[0])
                self._layer_of(twin).detours.append(_Detour(twin.name, position, nodes))
            else:
                self._layer_of(twin or reader).problem = problem

    def _writer_of(self, tensor: str, quantized_writer: NodeProto | None) -> NodeProto | None:
        """Return the float node that does the work of a tensor's writer in the quantized model.

        The quantizer may drop a Relu or a Clip, and narrow the range of the node before it instead.
        """
        op = quantized_writer and quantized_writer.op_type
        writer = self._writers.get(tensor)
        while writer and writer.op_type in ("Relu", "Clip") and writer.op_type != op:
            writer = self._writers.get(writer.input[0])
        return writer

    def _twin_of(self, node: NodeProto) -> NodeProto | None:
        """Return the float model's form of a quantized node, found by its output or its name."""
        output = node.output[0].removesuffix(QUANT_INPUT_SUFFIX)
        candidates = self._writer_of(output, node), self._nodes.get(node.name)
        return next((each for each in candidates if each and each.op_type == node.op_type), None)

    def _layer_of(self, node: NodeProto) -> _Layer:
        skip = self._user_names([node])
        name = skip[0] if skip else node.name
        return self._layers.setdefault(name, _Layer(name, node.op_type, skip))

    def _user_names(self, nodes: Iterable[NodeProto]) -> list[str]:
        return [name for node in nodes for name in self._origins.get(node.name, ())[:1]]


def _writers_and_readers(
    model: ModelProto,
) -> tuple[Mapping[str, NodeProto], Mapping[str, Sequence[NodeProto]]]:
    """Return, by the name of a tensor, the node that computes it and the nodes that read it."""
    wrapped = ONNXModel(model)
    return wrapped.output_name_to_node(), defaultdict(list, wrapped.input_name_to_nodes())


class _Probe:
    """A copy of the float model, into which one layer's roundings are put.

    `weights` and `activations` name each tensor before and after it is rounded. The new nodes go
    at the end of the graph, since onnxruntime sorts a graph as it loads it.
    """

    def __init__(self, model: ModelProto, parameters: Mapping[str, onnx.TensorProto]) -> None:
        self.model, self._parameters = model, parameters
        self.weights: list[tuple[str, str]] = []
        self.activations: list[tuple[str, str]] = []

    def add_rounding(self, rounding: _Rounding) -> None:
        """Round a tensor for all its readers."""
        model, name = ONNXModel(self.model), rounding.tensor
        before, after = f"{name}{QUANT_INPUT_SUFFIX}", name
        weight = model.get_initializer(name)
        if weight is not None:
            weight.name = before
        elif writer := model.output_name_to_node().get(name):
            model.replace_node_output(writer, name, before)
        else:  # An input keeps its name, so that it can be fed.
            before, after = name, f"{name}{DEQUANT_OUTPUT_SUFFIX}"
            model.replace_input_of_all_nodes(before, after)
        self._append(rounding.nodes, before, after)
        (self.activations if weight is None else self.weights).append((before, after))

    def add_detour(self, detour: _Detour) -> None:
        reader = next(node for node in self.model.graph.node if node.name == detour.reader)
        first, after = detour.nodes[0], detour.nodes[-1].output[0]
        is_weight = first.input[0] in self._parameters
        source = first.input[0] if is_weight else reader.input[detour.position]
        reader.input[detour.position] = after
        if after not in tensor_names(self.model.graph):
            self._append(detour.nodes, source, after)
            if first.op_type == "Mul":
                self.activations.append((first.output[0], after))

    def _append(self, chain: Sequence[NodeProto], source: str, result: str) -> None:
        """Copy a chain of nodes, with the scales and the stored integers that they read."""
        graph, nodes = self.model.graph, deepcopy(chain)
        if nodes[0].op_type != DEQUANT_OP_NAME:
            nodes[0].input[0] = source
        nodes[-1].output[0] = result
        graph.node.extend(nodes)
        missing = {name for node in nodes for name in node.input} - tensor_names(graph)
        graph.initializer.extend(self._parameters[n] for n in missing if n in self._parameters)


def _run(
    model: ModelProto,
    samples: Sequence[Feeds],
    tensors: Sequence[str],
    constants: Sequence[str] = (),
) -> dict[str, list[Array]]:
    """Return the values of `tensors` for each sample, and those of `constants` for the first."""
    names = list(dict.fromkeys([*tensors, *constants]))
    outputs = {value.name for value in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in outputs)
    onnx.save(model, "probe.onnx")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_FATAL_ONLY
    # Otherwise onnxruntime moves the roundings about, and quantizes weights that lie between two.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(
        "probe.onnx", options, providers=["CPUExecutionProvider"]
    )
    values = defaultdict(list)
    for sample in samples:
        for name, value in zip(names, session.run(names, sample), strict=True):
            values[name].append(value)
        names = list(dict.fromkeys(tensors))
    return values


def _lowest_snr(
    pairs: Iterable[tuple[str, str]], values: Mapping[str, list[Array]]
) -> float | None:
    ratios = (_snr(values[before], values[after]) for before, after in pairs)
    return min((ratio for ratio in ratios if ratio is not None), default=None)


def _snr(expected: Sequence[Array], found: Sequence[Array]) -> float | None:
    """Return the signal-to-noise ratio in decibels, or None if the values cannot be compared."""
    pairs = list(zip(expected, found, strict=True))
    if all(np.array_equal(a, b) for a, b in pairs):
        return math.inf
    if any(a.shape != b.shape for a, b in pairs):
        return None
    # The squares of an attention mask, which holds the lowest float, need double precision.
    x, y = (np.concatenate(side, axis=None, dtype=np.float64) for side in (expected, found))
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        return None
    return float(compute_signal_to_quantization_noice_ratio(x, y))
