"""A float ONNX model as the quantizer sees it, and the names by which users know its nodes.

Before a model is quantized, onnxruntime folds its constants and fuses some of its nodes: a batch
norm joins its convolution, and a `MatMul` and an `Add` become a `Gemm` with a new name. Users know
only the nodes of their own file, so `Folding` translates between the two. As in a report's layers,
a node without a name goes by that of its first output. This module is imported only in the child.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import onnx
from onnx import version_converter
from onnxruntime import quantization
from onnxruntime.quantization.registry import QDQRegistry, QLinearOpsRegistry

from modelfmt.model.names import unique_names

QUANTIZABLE_OPS = QDQRegistry.keys() | QLinearOpsRegistry.keys()

_UNFOLDED, _FOLDED = "float.onnx", "folded.onnx"
_PER_CHANNEL_OPSET = 13  # This is the first opset that allows a scale for each channel.
_PER_CHANNEL_IR_VERSION = 7


class Folding(NamedTuple):
    """A float model that is ready to be quantized.

    Attributes:
        path: The folded model.
        unfolded_path: The same model before it was folded.
        per_channel: Whether its opset allows a scale for each channel.
        original: The nodes of the user's file, each with a name.
    """

    path: str
    unfolded_path: str
    per_channel: bool
    original: onnx.GraphProto

    @property
    def names(self) -> list[str]:
        return [node.name for node in self.original.node]

    def folded_names(self, names: Collection[str]) -> list[str]:
        """Return the folded nodes that do the work of these nodes of the user's file."""
        origins = find_origins(onnx.load(self.path).graph, self.original)
        return [node for node in origins if any(origin in names for origin in origins[node])]


def fold(source: str) -> Folding:
    """Prepare the model at `source`, and write the results to the current folder."""
    model = onnx.load(source, format="protobuf")
    name_nodes(model.graph)
    original = onnx.GraphProto(node=model.graph.node)
    _make_weights_constant(model)
    model, per_channel = upgrade_opset(model, _PER_CHANNEL_OPSET)
    name_nodes(model.graph)  # An upgrade may add nodes.
    onnx.save(model, _UNFOLDED)
    # The symbolic pass would need sympy.
    quantization.quant_pre_process(_UNFOLDED, _FOLDED, skip_symbolic_shape=True)
    return Folding(_FOLDED, _UNFOLDED, per_channel, original)


def name_nodes(graph: onnx.GraphProto) -> None:
    """Give each node that has no name that of its first output."""
    named = [index for index, node in enumerate(graph.node) if node.name]
    wanted = [node.name or next(filter(None, node.output), None) for node in graph.node]
    for node, name in zip(graph.node, unique_names(wanted, first=named), strict=True):
        node.name = name


def _make_weights_constant(model: onnx.ModelProto) -> None:
    """Remove weights from the inputs, where old files list them, so that they can be folded."""
    weights = {initializer.name for initializer in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, _PER_CHANNEL_IR_VERSION)


def opset_of(model: onnx.ModelProto) -> int | None:
    """Return the version of the standard operators, or None if the model uses none of them."""
    versions = (opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))
    return max(versions, default=None)


def upgrade_opset(model: onnx.ModelProto, version: int) -> tuple[onnx.ModelProto, bool]:
    """Return the model, upgraded if it can be, and whether its opset is now at least `version`."""
    if (opset_of(model) or version) >= version:
        return model, True
    try:
        return version_converter.convert_version(model, version), True
    except (RuntimeError, version_converter.ConvertError):
        return model, False


def find_origins(graph: onnx.GraphProto, original: onnx.GraphProto) -> dict[str, list[str]]:
    """Return, for each node of a rewritten graph, the original nodes whose work it does.

    The main one comes first. A fusion keeps the name of its result, so two nodes belong together if
    they lead to the same tensor, through tensors that only one of the graphs has.
    """
    shared = tensor_names(graph) & tensor_names(original)
    results, original_results = _results(graph, shared), _results(original, shared)
    leading_to = defaultdict(list)
    for node in sorted(original.node, key=lambda node: node.op_type not in QUANTIZABLE_OPS):
        for tensor in original_results[node.name]:
            leading_to[tensor].append(node.name)
    origins = {}
    for name, tensors in results.items():
        related = [origin for tensor in sorted(tensors) for origin in leading_to[tensor]]
        absorbed = [origin for origin in related if origin not in results]
        origins[name] = [name, *absorbed] if name in original_results else absorbed or related
    return origins


def tensor_names(graph: onnx.GraphProto) -> set[str]:
    given = {value.name for values in (graph.input, graph.initializer) for value in values}
    return given | {name for node in graph.node for name in node.output if name}


def _results(graph: onnx.GraphProto, shared: Collection[str]) -> dict[str, set[str]]:
    """Return, for each node, the first of the `shared` tensors that its outputs lead to."""
    results = {}
    ahead: dict[str, set[str]] = defaultdict(set)
    for node in reversed(graph.node):
        reached = ({name} if name in shared else ahead[name] for name in node.output if name)
        results[node.name] = set().union(*reached)
        for name in node.input:
            ahead[name] |= results[node.name]
    return results
