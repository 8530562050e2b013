"""The shapes of an ONNX model's tensors. This module is imported only in the child process.

The model is never run, and its weights are not read. Each node's types come from onnx's shape
inference, or from onnxruntime's for the operators that only it knows. A small tensor that follows
from constants and shapes alone is also evaluated, so that a Reshape can use it. The inputs have no
values, so a shape that depends on them stays unknown.
"""

from __future__ import annotations

import math
import re
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from modelfmt.limits import MAX_NESTING
from modelfmt.model.dtypes import ONNX_DTYPES
from modelfmt.model.graph import Graph, Node, Value
from modelfmt.model.names import data_file_name
from modelfmt.model.tensor import dense_bytes
from modelfmt.runtime.engines import InferredNode, TensorType, may_steer_shapes

_MAX_STEPS = 1 << 20  # Functions that call each other could make a small file take forever.
_RANDOM = re.compile("Random|Bernoulli|Multinomial|Dropout")
_LOG_FATAL_ONLY = 4

onnxruntime.disable_telemetry_events()


class _Known(NamedTuple):
    """What is known of a tensor. It has a `value` only if that is the same in every run."""

    type: TypeProto
    value: TensorProto | None = None

    @property
    def tensor_type(self) -> TensorType:
        tensor = self.type.tensor_type
        dims = (max(d.dim_value, -1) if d.HasField("dim_value") else -1 for d in tensor.shape.dim)
        shape = tuple(dims) if tensor.HasField("shape") else None
        return TensorType(ONNX_DTYPES.get(tensor.elem_type), shape)

    @property
    def elements(self) -> int | None:
        shape = self.tensor_type.shape
        return None if shape is None or -1 in shape else math.prod(shape)


_UNKNOWN = _Known(TypeProto())
_Scope = MutableMapping[str, _Known]
_Attributes = Mapping[str, AttributeProto]


class _Step(NamedTuple):
    """An `InferredNode`, with all that is known of its outputs."""

    outputs: Sequence[_Known] = ()
    scratch: int | None = 0
    problem: str | None = None


def infer(path: str, shapes: Mapping[str, Sequence[int]]) -> list[InferredNode]:
    """Return what each node of the main graph gives, for inputs of these shapes."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    inputs = [value for value in model.graph.input if value.name in shapes]
    walker = _Walker(model, Path(path).parent)
    # A dynamic model may state the inner shapes of the run that exported it, which would mislead.
    if all(_declared(value.type).elements is not None for value in inputs):
        stated = [*model.graph.value_info, *model.graph.output]
        walker.stated = {value.name: _declared(value.type) for value in stated}
    scope = walker.initializers(model.graph)
    for value in inputs:
        element_type = value.type.tensor_type.elem_type
        scope[value.name] = _Known(helper.make_tensor_type_proto(element_type, shapes[value.name]))
    return walker.walk(model.graph.node, scope, {})


class _Walker:
    """Follows nodes in order, and into the bodies of branches and functions."""

    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        self.stated: Mapping[str, _Known] = {}
        """The types to take for the outputs of an operator that neither library knows."""
        self._folder = folder
        self._functions = {(each.domain, each.name): each for each in model.functions}
        opsets = [opset for each in (*model.functions, model) for opset in each.opset_import]
        self._opsets = {_domain(opset.domain): opset.version for opset in opsets} or {"": 1}
        self._imports = [helper.make_opsetid(*opset) for opset in self._opsets.items()]
        self._ir_version = max(model.ir_version, 4)  # Before that, an initializer was an input too.
        self._steps = self._depth = 0

    def initializers(self, graph: GraphProto) -> _Scope:
        scope = {tensor.name: self._constant(tensor) for tensor in graph.initializer}
        for sparse in graph.sparse_initializer:
            type_ = helper.make_tensor_type_proto(sparse.values.data_type, sparse.dims)
            scope[sparse.values.name] = _Known(type_)
        return scope

    def walk(
        self, nodes: Sequence[NodeProto], scope: _Scope, attributes: _Attributes
    ) -> list[InferredNode]:
        """Add each node's outputs to `scope`. `attributes` are those of the calling node."""
        self._steps += len(nodes)
        if self._steps > _MAX_STEPS or self._depth > MAX_NESTING:
            raise ValueError("it has too many nodes, or its functions call each other too deeply")
        results = []
        for node in nodes:
            step = self._step(_with_attributes(node, attributes), scope, attributes)
            outputs = [*step.outputs, *[_UNKNOWN] * len(node.output)][: len(node.output)]
            scope.update(zip(node.output, outputs, strict=True))
            types = [known.tensor_type for known in outputs]
            results.append(InferredNode(types, step.scratch, step.problem))
        return results

    def _step(self, node: NodeProto, scope: _Scope, attributes: _Attributes) -> _Step:
        inputs = {name: scope.get(name, _UNKNOWN) for name in node.input if name}
        first = next(iter(inputs.values()), _UNKNOWN)
        own = {attribute.name: attribute for attribute in node.attribute}
        if function := self._functions.get((node.domain, node.op_type)):
            passed = zip(function.input, node.input, strict=False)
            arguments = {name: inputs[given] for name, given in passed if given}
            settings = {default.name: default for default in function.attribute_proto} | own
            return self._body(function.node, function.output, arguments, settings)
        match node.op_type if _domain(node.domain) == "" else None:
            case "Constant" if "value" in own:
                return _Step([self._constant(own["value"].t)])
            case "If":
                return self._branches(own, first, scope, attributes)
            case "Dropout":  # Old versions leave the mask without a type. It is no larger.
                return _Step([_Known(first.type), _Known(first.type)])
            case "Range":  # Unlike engines, onnx's inference refuses an array of one element.
                inputs = {name: _as_scalar(known) for name, known in inputs.items()}
            case "Shape" | "Size" if first.elements is not None:
                return _Step([self._constant(_measure(node.op_type, own, first))])
        if any(each.HasField("g") or each.graphs for each in node.attribute):
            return _Step(scratch=None)  # A loop's shapes may change from one turn to the next.
        return self._operator(node, inputs)

    def _operator(self, node: NodeProto, inputs: Mapping[str, _Known]) -> _Step:
        if not all(known.type.WhichOneof("value") for known in inputs.values()):
            return _Step()
        outputs, problem = self._types(node, inputs)
        if problem := problem or _contradiction(node, [*inputs.values()], outputs):
            return _Step(problem=problem)
        is_constant = all(known.value is not None for known in inputs.values())
        types = (known.tensor_type for known in outputs)
        is_small = all(may_steer_shapes(type_.dtype, type_.shape) for type_ in types)
        # The result of NonZero has no shape until it is evaluated, but that of its input bounds it.
        if is_constant and (is_small or node.op_type == "NonZero"):
            outputs = self._evaluate(node, inputs) or outputs
        return _Step(outputs)

    def _types(
        self, node: NodeProto, inputs: Mapping[str, _Known]
    ) -> tuple[list[_Known], str | None]:
        """Return the types of a node's outputs, or else the reason why it refuses its inputs."""
        problem, domain = None, _domain(node.domain)
        try:
            schema = onnx.defs.get_schema(node.op_type, self._opsets.get(domain, 1), domain)
            types = {name: known.type for name, known in inputs.items()}
            values = {name: k.value for name, k in inputs.items() if k.value is not None}
            found = onnx.shape_inference.infer_node_outputs(
                schema, node, types, values, None, self._imports, self._ir_version
            )
            if found:
                return [_Known(found.get(name, _UNKNOWN.type)) for name in node.output], None
        except (onnx.defs.SchemaError, onnx.checker.ValidationError):
            pass  # onnxruntime has operators of its own, and knows more attributes.
        except onnx.shape_inference.InferenceError as error:
            problem = str(error)
        with suppress(Exception):  # Its errors have no common base.
            session = self._load(node, inputs)
            outputs = {output.name: _from_session(output) for output in session.get_outputs()}
            if all(known.elements is not None for known in outputs.values()):
                return [outputs.get(name, _UNKNOWN) for name in node.output], None
        stated = self.stated if self._depth == 0 and problem is None else {}
        return [stated.get(name, _UNKNOWN) for name in node.output], problem

    def _evaluate(self, node: NodeProto, inputs: Mapping[str, _Known]) -> list[_Known] | None:
        """Run one node whose inputs are all constant. Return None if onnxruntime cannot."""
        if _RANDOM.match(node.op_type) or not all(node.output):
            return None
        with suppress(Exception):  # Its errors have no common base.
            arrays = self._load(node, inputs).run(None, {})
            return [self._constant(numpy_helper.from_array(array)) for array in arrays]
        return None

    def _load(self, node: NodeProto, inputs: Mapping[str, _Known]) -> Any:
        """Return an onnxruntime session of one node. Creating it infers the node's types."""
        graph = GraphProto(name="node", node=[node])
        for name, known in inputs.items():
            if known.value is None:
                graph.input.add(name=name, type=known.type)
            else:
                graph.initializer.append(known.value)
                graph.initializer[-1].name = name
        for name in filter(None, node.output):
            graph.output.add(name=name)
        model = onnx.ModelProto(
            graph=graph, opset_import=self._imports, ir_version=self._ir_version
        )
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _LOG_FATAL_ONLY, 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        providers = ["CPUExecutionProvider"]
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers)

    def _branches(
        self, own: _Attributes, condition: _Known, scope: _Scope, attributes: _Attributes
    ) -> _Step:
        """An output of an If is known if only one branch can run, or if the two agree on it."""
        names = ["then_branch", "else_branch"]
        if condition.value is not None:
            names = names[:1] if numpy_helper.to_array(condition.value).any() else names[1:]
        steps = []
        for branch in (own[name].g for name in names):
            inner = ChainMap(self.initializers(branch), scope)
            output_names = [output.name for output in branch.output]
            steps.append(self._body(branch.node, output_names, inner, attributes))
        if len(steps) == 1:
            return steps[0]
        then, otherwise = steps
        if then.scratch is None or otherwise.scratch is None:
            return _Step(scratch=None)
        outputs = [
            _Known(one.type) if one.tensor_type == other.tensor_type else _UNKNOWN
            for one, other in zip(then.outputs, otherwise.outputs, strict=False)
        ]
        return _Step(outputs, max(then.scratch, otherwise.scratch))

    def _body(
        self,
        nodes: Sequence[NodeProto],
        output_names: Sequence[str],
        scope: _Scope,
        attributes: _Attributes,
    ) -> _Step:
        """Return the results of a branch or a function. Its own tensors are its scratch."""
        self._depth += 1
        results = self.walk(nodes, scope, attributes)
        self._depth -= 1
        problem = next(filter(None, (result.problem for result in results)), None)
        outputs = [scope.get(name, _UNKNOWN) for name in output_names]
        return _Step(outputs, _peak_bytes(nodes, results, output_names), problem)

    def _constant(self, tensor: TensorProto) -> _Known:
        known = _Known(helper.make_tensor_type_proto(tensor.data_type, tensor.dims))
        dtype, shape, _ = known.tensor_type
        if not may_steer_shapes(dtype, shape):
            return known
        if tensor.data_location != TensorProto.EXTERNAL:
            return known._replace(value=tensor)
        stated = {entry.key: entry.value for entry in tensor.external_data}
        with open(self._folder / data_file_name(stated["location"]), "rb") as file:
            file.seek(int(stated.get("offset") or 0))
            data = file.read(dense_bytes(dtype, shape) or 0)
        value = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data)
        return known._replace(value=value)


def _declared(stated: TypeProto) -> _Known:
    """Return a type that the file states. Exporters write a negative length for an unknown one."""
    known = _Known(TypeProto())
    known.type.CopyFrom(stated)
    for dim in known.type.tensor_type.shape.dim:
        if dim.dim_value < 0:
            dim.ClearField("dim_value")
    return known


def _domain(stated: str) -> str:
    return "" if stated == "ai.onnx" else stated


def _with_attributes(node: NodeProto, attributes: _Attributes) -> NodeProto:
    """Return a function's node with the caller's attributes in place of its references to them."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    bound = helper.make_node(node.op_type, node.input, node.output, domain=node.domain)
    for attribute in node.attribute:
        source = attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None:
            bound.attribute.append(source)
            bound.attribute[-1].name = attribute.name
    return bound


def _as_scalar(known: _Known) -> _Known:
    """Return a constant of one element as a scalar, and anything else as it is."""
    if known.value is None or known.elements != 1:
        return known
    value = numpy_helper.from_array(numpy_helper.to_array(known.value).reshape(()))
    return _Known(helper.make_tensor_type_proto(value.data_type, ()), value)


def _measure(op: str, attributes: _Attributes, operand: _Known) -> TensorProto:
    """Return the result of Shape or of Size, which need no more than their operand's shape."""
    start, end = (attributes[name].i if name in attributes else None for name in ("start", "end"))
    result = operand.elements if op == "Size" else (operand.tensor_type.shape or ())[start:end]
    return numpy_helper.from_array(np.array(result, np.int64))


def _contradiction(
    node: NodeProto, inputs: Sequence[_Known], outputs: Sequence[_Known]
) -> str | None:
    """Return a fault that onnx's inference lets pass, but that would stop a run."""
    dims = (dim for known in outputs for dim in known.type.tensor_type.shape.dim)
    if any(dim.dim_value < 0 for dim in dims):
        return "its input is too small"
    if node.op_type == "Reshape" and inputs and outputs:
        before, after = inputs[0].elements, outputs[0].elements
        if None not in (before, after) and before != after:
            return f"it would turn {before} elements into {after}"
    return None


def _from_session(output: Any) -> _Known:
    """onnxruntime lists no dimensions if the rank is unknown, so a scalar counts as unknown too."""
    element_type = TensorProto.DataType.Value(output.type[len("tensor(") : -1].upper())
    return _Known(helper.make_tensor_type_proto(element_type, output.shape or None))


def _peak_bytes(
    nodes: Sequence[NodeProto], results: Sequence[InferredNode], output_names: Sequence[str]
) -> int | None:
    """Return the peak bytes of a body's tensors, without its outputs, which its caller counts."""
    values: dict[str, Value] = {}
    steps, scratches = [], []
    for node, result in zip(nodes, results, strict=True):
        inputs = [values.get(name) for name in node.input]
        if any(attribute.HasField("g") for attribute in node.attribute):
            inputs = list(values.values())  # A branch may read any of them.
        for name, type_ in zip(node.output, result.outputs, strict=True):
            if name and name not in output_names and node.op_type != "Constant":
                values[name] = Value(name, type_.dtype, type_.shape)
        scratches.append(result.scratch_value())
        steps.append(Node(node.op_type, inputs, [*map(values.get, node.output)], scratches[-1:]))
    return Graph([*values.values(), *scratches], steps).peak_bytes()
