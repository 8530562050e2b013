"""An ML Program: functions in Apple's Model Intermediate Language (MIL).

A function is a block of operations, which take their arguments by name and may hold further
blocks. Every tensor has a stated type. Constants are operations too. A small one holds its numbers,
and any other refers to a *blob* in a file of weights. A compressed weight is a `constexpr_`
operation, which Core ML evaluates from constants such as indices and a table.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from modelfmt.errors import DamagedFileError
from modelfmt.limits import MAX_INLINE_SCALES
from modelfmt.model import dtypes
from modelfmt.model.graph import Graph, Node, Product, Value, matrix_product
from modelfmt.model.quant import Quant, ScaleLayout, finite_or_none, scale_layout, zero_point_fields
from modelfmt.model.tensor import element_count
from modelfmt.vendors.coreml import schema
from modelfmt.vendors.coreml.assembly import LOOKUP_TABLE, Assembly, Blob, Body, Stage
from modelfmt.vendors.coreml.features import Feature, Shape, read_shape

_CONSTEXPR = "constexpr_"
_CUSTOM = "custom_layer"


def read_function(function: schema.Function, stage: Stage, assembly: Assembly) -> None:
    """Add a function's operations, weights, labels and preprocessing to the assembly."""
    opset = function.opset
    entry = next((each for each in function.block_specializations if each.key == opset), None)
    if entry is None:
        raise DamagedFileError(f"its function {stage.signature.name!r} has no block for {opset!r}")
    reader = _Reader(stage, assembly)
    reader.read_main_block(function, entry.value)
    operations = reader.operations
    _follow_batch(assembly.values_of(stage.signature.inputs), operations)
    scaling = _read_scaling(stage.signature.images(), operations, assembly)
    for operation in operations:
        if operation.op == "const":
            continue
        operation.products = _products(operation)
        if operation.op.startswith(_CONSTEXPR):
            assembly.is_compressed = True
        elif operation not in scaling:
            _count_parameters(operation, assembly)
        if operation.op in _QUANTIZED_ARGUMENTS:
            _read_quant(operation, assembly)
    if classify := next((each for each in operations if each.op == "classify"), None):
        assembly.labels = _labels(classify.argument("classes"))


@dataclass(slots=True, eq=False, repr=False)
class _Constant(Value):
    is_constant: bool = True
    stored: schema.Value | None = None
    """It is None for a compressed weight, which Core ML computes."""
    numbers: list[float] | None = None
    """Its elements, once `_numbers` has decoded them."""


@dataclass(slots=True, eq=False, repr=False)
class _Operation(Node):
    arguments: Mapping[str, Sequence[Value]] = field(default_factory=dict)

    def argument(self, name: str) -> Value | None:
        return next(iter(self.arguments.get(name, ())), None)

    @property
    def output(self) -> Value | None:
        return next(iter(self.outputs), None)


class _Reader:
    """Reads one function. A name is defined once, before it is used, so one scope is enough."""

    def __init__(self, stage: Stage, assembly: Assembly) -> None:
        self._stage, self._assembly = stage, assembly
        self._scope: dict[str, Value] = {}
        self._output_names = {feature.tensor.name for feature in stage.signature.outputs}
        self.operations: list[_Operation] = []
        """Those of all blocks, each after the ones that it depends on."""

    def read_main_block(self, function: schema.Function, block: schema.Block) -> None:
        assembly, signature = self._assembly, self._stage.signature
        assembly.values_of(signature.inputs)
        assembly.values_of(signature.state, is_state=True)
        for named in function.inputs:
            if value := assembly.features.get(named.name):
                self._scope[named.name] = value
                if value.shape is None:
                    value.shape = _tensor_type(named.type)[1]
            else:
                self._define(named, assembly.body)
        outputs = self._read_block(block, assembly.body).outputs
        assembly.features.update(zip(block.outputs, outputs, strict=True))

    def _read_block(self, block: schema.Block, body: Body) -> Graph:
        inputs = [self._define(named, body) for named in block.inputs]
        for stored in block.operations:
            if stored.type == "const":
                operation = self._read_const(stored)
            else:
                operation = self._read_operation(stored, body)
            body.nodes.append(operation)
            self.operations.append(operation)
        return body.graph(inputs, [*map(self._look_up, block.outputs)])

    def _read_const(self, stored: schema.Operation) -> _Operation:
        value = next((entry.value for entry in stored.attributes if entry.key == "val"), None)
        outputs = [self._define_constant(named, value) for named in stored.outputs]
        return _Operation("const", (), outputs)

    def _read_operation(self, stored: schema.Operation, body: Body) -> _Operation:
        op, results = stored.type, list(stored.outputs)
        stem = self._stage.prefix + (results[0].name if results else op)
        arguments: dict[str, list[Value]] = {}
        for entry in stored.inputs:
            name = f"{stem}.{entry.key}"
            arguments[entry.key] = [self._bound(name, each) for each in entry.value.bindings]
        graphs = [self._read_block(block, body.inner()) for block in stored.blocks]
        outputs: Sequence[Value]
        if op.startswith(_CONSTEXPR):
            # Up to iOS 17, their arguments are attributes.
            for attribute in stored.attributes:
                if (key := attribute.key) != "name":
                    arguments[key] = [self._literal(f"{stem}.{key}", attribute.value)]
            outputs = [self._define_constant(named, None) for named in results]
        else:
            outputs = [self._define(named, body) for named in results]
        # A map has no order, so the main operand goes first and the others follow by name.
        order = sorted(arguments, key=lambda key: (key != "x", key))
        inputs = [value for key in order for value in arguments[key]]
        operation = _Operation(op, inputs, outputs, is_custom=op == _CUSTOM, arguments=arguments)
        if graphs:
            body.nest(operation, graphs)
        return operation

    def _bound(self, name: str, binding: schema.Binding) -> Value:
        if binding.has(schema.Binding.value):
            return self._literal(name, binding.value)
        return self._look_up(binding.name)

    def _look_up(self, name: str) -> Value:
        if name not in self._scope:
            raise DamagedFileError(f"it uses {name!r}, which it does not define")
        return self._scope[name]

    def _define(self, named: schema.NamedValueType, body: Body) -> Value:
        name = named.name
        value = self._assembly.named(Value(self._full_name(name), *_tensor_type(named.type)))
        self._scope[name] = value
        body.values.append(value)
        return value

    def _define_constant(self, named: schema.NamedValueType, stored: schema.Value | None) -> Value:
        name = named.name
        self._scope[name] = self._constant(self._full_name(name), named.type, stored)
        return self._scope[name]

    def _literal(self, name: str, stored: schema.Value) -> Value:
        return self._constant(name, stored.type, stored)

    def _constant(self, name: str, type_: bytes, stored: schema.Value | None) -> Value:
        constant = self._assembly.named(_Constant(name, *_tensor_type(type_), stored=stored))
        if stored and stored.has(schema.Value.blob):
            blob = stored.blob
            self._assembly.blobs[constant] = Blob(blob.file_name, blob.offset)
        return constant

    def _full_name(self, name: str) -> str:
        return name if name in self._output_names else self._stage.prefix + name


@lru_cache(maxsize=1024)
def _tensor_type(stored: bytes) -> tuple[str | None, Shape | None]:
    """Return the dtype and the shape of a `ValueType`. A list or a dictionary has neither."""
    type_ = schema.ValueType(stored)
    if not type_.has(schema.ValueType.tensor):
        return None, None
    tensor = type_.tensor
    shape = read_shape(
        each.constant.size if each.has(schema.Dimension.constant) else -1
        for each in tensor.dimensions
    )
    has_rank = tensor.rank >= 0 and not any(each.unknown.is_variadic for each in tensor.dimensions)
    return schema.MIL_DTYPES.get(tensor.data_type), shape if has_rank else None


def _numbers(value: Value | None, limit: int = 1) -> list[float]:
    """Return a constant's elements, or an empty list if they are in a blob or over `limit`."""
    if not isinstance(value, _Constant) or value.stored is None:
        return []
    count = element_count(value.shape)
    if count is None or count > limit:
        return []
    if value.numbers is None:
        value.numbers = _decode(value.stored.immediate.tensor, value.dtype, count)
    return value.numbers


def _decode(tensor: schema.TensorValue, dtype: str | None, count: int) -> list[float]:
    if data := tensor.bytes.values:
        return list(dtypes.decode(dtype, data, count) or ())
    lists = (tensor.floats, tensor.ints, tensor.bools, tensor.long_ints)
    numbers = list(islice(chain.from_iterable(each.values for each in lists), count + 1))
    return numbers if len(numbers) == count else []


def _labels(classes: Value | None) -> list[str | int]:
    if not isinstance(classes, _Constant) or classes.stored is None:
        return []
    labels: list[str | int] = []
    for item in classes.stored.immediate.list.values:
        tensor = item.immediate.tensor
        labels += [*tensor.strings.values, *tensor.long_ints.values, *tensor.ints.values]
    return labels


# Preprocessing


def _read_scaling(
    images: Mapping[str, Feature], operations: Sequence[_Operation], assembly: Assembly
) -> set[_Operation]:
    """Record the scale and the bias that come first for each image, and return their operations."""
    readers: dict[Value | None, list[_Operation]] = defaultdict(list)
    for operation in operations if images else ():
        for operand in operation.inputs:
            readers[operand].append(operation)

    def only_reader(value: Value | None, op: str) -> _Operation | None:
        found = readers[value]
        if len(found) == 1 and found[0].op == "cast":
            found = readers[found[0].output]
        return found[0] if len(found) == 1 and found[0].op == op else None

    used = set()
    for name, image in images.items():
        value: Value | None = assembly.features[name]
        scale: Sequence[float] = ()
        if (mul := only_reader(value, "mul")) and (scale := _numbers(mul.argument("y"))):
            value = mul.output
            used.add(mul)
        bias: Sequence[float] = ()
        if (add := only_reader(value, "add")) and (bias := _bias(add.argument("y"), image)):
            used.add(add)
        if scale or bias:
            assembly.add_scaling(image, scale[0] if scale else 1.0, bias or [0.0])
    return used


def _bias(value: Value | None, image: Feature) -> list[float]:
    """Return a constant's numbers, if it has one for the whole image or one for each channel."""
    if image.color != "GRAY" and value and tuple(value.shape or ())[-3:] == (3, 1, 1):
        return _numbers(value, 3)
    return _numbers(value)


# MACs and parameters

_BATCH = "batch"
_RESHAPES = ("expand_dims", "flatten2d", "reshape", "squeeze", "transpose")
# For these operations, a dynamic first dimension of the result is the batch of the operands.
_KEEPS_BATCH = re.compile(
    "conv(_transpose)?|linear|matmul|scaled_dot_product_attention|(de)?quantize|cast|identity|"
    "add|sub|mul|real_div|pow|r?sqrt|exp|erf|clip|m(ax|in)imum|softmax|tanh|sigmoid(_hard)?|"
    r"\w*elu6?|silu|\w+_(pool|norm)|reduce_\w+|(upsample|resize)_\w+"
)
_RECURRENT = ("gru", "lstm", "rnn")
_NOT_LEARNED = ("attn_mask", "initial_c", "initial_h", "scale", "zero_point")


def _follow_batch(inputs: Sequence[Value], operations: Sequence[_Operation]) -> None:
    """Follow a dynamic batch from the inputs, and name it. MIL's own dimensions have no names."""
    for value in inputs:
        _name_batch(value)
    if not any(value.dim_names for value in inputs):
        return
    for operation in operations:
        dynamic = [each for each in operation.inputs if each and element_count(each.shape) is None]
        is_batched = dynamic and all(value.dim_names for value in dynamic)
        output = operation.output
        if output and is_batched and _keeps_batch(operation, dynamic[0], output):
            _name_batch(output)


def _keeps_batch(operation: _Operation, operand: Value, output: Value) -> bool:
    """Return whether an output starts with the batch, given an operand that does."""
    if operation.op in _RESHAPES:
        return _sample_size(output) == _sample_size(operand)
    if operation.op == "concat":
        return _numbers(operation.argument("axis")) in ([1], [-1])
    return _KEEPS_BATCH.fullmatch(operation.op) is not None


def _name_batch(value: Value) -> None:
    """Name a value's first dimension as the batch, if it is the only dynamic one of several."""
    shape = value.shape or ()
    if len(shape) > 1 and shape[0] < 0 <= min(shape[1:]):
        value.dim_names = [_BATCH, *[""] * (len(shape) - 1)]


def _sample_size(value: Value) -> int:
    return math.prod((value.shape or ())[1:])


def _products(operation: _Operation) -> Sequence[Product] | None:
    op, argument, output = operation.op, operation.argument, operation.output
    if op in ("conv", "conv_quantized", "linear"):
        return [Product(output, argument("weight"), slice(1, None))]
    if op == "conv_transpose":
        return [Product(argument("x"), argument("weight"), slice(1, None))]
    if op == "matmul":
        is_transposed = any(_numbers(argument("transpose_x")))
        return [matrix_product(output, argument("x"), is_transposed=is_transposed)]
    if op == "einsum":  # MIL allows only equations that sum over the first operand's last axis.
        return [matrix_product(output, argument("values"), is_transposed=False)]
    if op == "scaled_dot_product_attention":
        keys = slice(-2, -1)
        return [Product(each, argument("key"), keys) for each in (argument("query"), output)]
    if op in _RECURRENT:
        return list(_recurrence(operation)) or None
    return None if op == _CUSTOM else ()


def _recurrence(operation: _Operation) -> Iterator[Product]:
    """Yield a product for each matrix. Each step of a sequence uses all of its elements once."""
    sequences = operation.argument("x")
    steps = Value("", shape=sequences.shape[:-1]) if sequences and sequences.shape else None
    for name in operation.arguments:
        if name.startswith("weight_"):
            yield Product(steps, operation.argument(name))


def _count_parameters(operation: _Operation, assembly: Assembly) -> None:
    """Count the constants that an operation takes as data. A scalar belongs to a formula."""
    for name, values in operation.arguments.items():
        for value in values:
            if value.is_constant and value.shape and name not in _NOT_LEARNED:
                place = assembly.blobs.get(value, value)  # Tied weights are one blob.
                if dtypes.is_float(value.dtype) or operation.op == "dequantize":
                    assembly.parameters[place] = element_count(value.shape)
                elif operation.is_custom and value in assembly.blobs:
                    assembly.parameters[place] = None


# Quantization

# For each operation, the argument that holds the stored numbers. None stands for its result.
_QUANTIZED_ARGUMENTS = {
    "constexpr_affine_dequantize": "quantized_data",
    "constexpr_blockwise_shift_scale": "data",
    "constexpr_sparse_blockwise_shift_scale": "nonzero_data",
    "constexpr_lut_to_dense": "indices",
    "constexpr_lut_to_sparse": "indices_nonzero_data",
    "dequantize": "input",
    "quantize": None,
}


def _read_quant(operation: _Operation, assembly: Assembly) -> None:
    name = _QUANTIZED_ARGUMENTS[operation.op]
    stored = operation.argument(name) if name else operation.output
    if stored is None or stored.name in assembly.quants:
        return
    if table := operation.argument("lut"):
        entries = finite_or_none(_listed(table, assembly))
        parameters = {"table": entries} if entries else {"table_from": table.name}
        quant = Quant(dtype=stored.dtype, scheme=LOOKUP_TABLE, parameters=parameters)
        assembly.quants[stored.name] = quant
    elif scale := operation.argument("scale"):
        assembly.quants[stored.name] = _linear_quant(operation, stored, scale, assembly)


def _linear_quant(operation: _Operation, stored: Value, scale: Value, assembly: Assembly) -> Quant:
    """Describe `real = (q - zero_point) * scale`. Scales in a blob are named, and not listed."""
    scales = finite_or_none(_listed(scale, assembly))
    quant: dict[str, Any] = {"scale": scales} if scales else {"scale_from": scale.name}
    if zero := operation.argument("zero_point") or operation.argument("offset"):
        quant |= zero_point_fields(finite_or_none(_listed(zero, assembly)), zero.name)
    else:
        quant["zero_point"] = [0]
    if layout := _scale_layout(operation, stored, scale):
        return Quant(dtype=stored.dtype, **layout._asdict(), **quant)
    quant["scheme"] = "blockwise"
    quant["parameters"] = {"scale_shape": scale.shape, **quant.get("parameters", {})}
    return Quant(dtype=stored.dtype, **quant)


def _scale_layout(operation: _Operation, stored: Value, scale: Value) -> ScaleLayout | None:
    """Return how the scales lie, or None if their blocks span several dimensions."""
    shape, grid = tuple(stored.shape or ()), tuple(scale.shape or ())
    if _count(scale) == 1:
        return ScaleLayout()
    if axes := _numbers(operation.argument("axis")):
        fits = axes[0] in range(-len(shape), len(shape)) and grid == (shape[int(axes[0])],)
        return ScaleLayout(int(axes[0]) % len(shape)) if fits else None
    return scale_layout(grid, shape)


def _listed(value: Value, assembly: Assembly) -> list[float]:
    """Return a constant's numbers if they are few. Many operations may share one constant."""
    if value in assembly.blobs or not assembly.budget.try_charge(_count(value)):
        return []
    return _numbers(value, MAX_INLINE_SCALES)


def _count(value: Value) -> int:
    return element_count(value.shape) or 0
