"""An MNN graph: its tensors, with the little that is stored about them, and its operators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from modelfmt.errors import DamagedFileError
from modelfmt.limits import MAX_RANK
from modelfmt.model.contents import Weight
from modelfmt.model.memory import peak_live_bytes
from modelfmt.model.tensor import dense_bytes
from modelfmt.vendors.mnn import schema
from modelfmt.vendors.mnn.schema import Blob, Description, Input, Op, OpType, Tag
from modelfmt.wire.flatbuffer import RawTable, Tables, checked_index

_FLOAT32, _NCHW, _NC4HW4 = 1, 0, 2  # the schema's defaults


@dataclass(slots=True, eq=False)
class Value:
    """A tensor. Only inputs and constants have a type and a shape, unless the model is static."""

    name: str
    dtype: str | None = None
    shape: Sequence[int] | None = None
    format: str | None = None
    quantization: RawTable | None = None

    @property
    def size(self) -> int | None:
        shape = self.shape
        if shape and self.format == "FMT_NC4HW4" and len(shape) > 1 and shape[1] > 0:
            shape = [shape[0], shape[1] + -shape[1] % 4, *shape[2:]]
        return dense_bytes(self.dtype, shape)


@dataclass(slots=True, eq=False)
class Operator:
    name: str
    type: int
    tag: int
    parameter: RawTable | None
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    table: RawTable
    weights: dict[str, Weight] = field(default_factory=dict)
    """By their role in the operator, such as `bias`."""


class Graph(NamedTuple):
    values: Sequence[Value]
    operators: Sequence[Operator]

    def inputs(self) -> list[Value]:
        made = (op.outputs for op in self.operators if op.type == OpType.INPUT)
        return list(dict.fromkeys(value for outputs in made for value in outputs))

    def outputs(self, names: Sequence[str]) -> list[Value]:
        """Those that are named; where none is, the tensors that no operator reads."""
        by_name = {value.name: value for value in self.values}
        if named := [by_name[name] for name in dict.fromkeys(names) if name in by_name]:
            return named
        read = {value for op in self.operators for value in op.inputs}
        unread = {value for op in self.operators for value in op.outputs} - read
        return [value for value in self.values if value in unread]

    def workspace(self, *, without: Sequence[Value] = ()) -> int | None:
        """The peak of the live tensors."""
        constants = [value for op in self.operators if op.tag == Tag.BLOB for value in op.outputs]
        sizes = {value: value.size for value in self.values}
        for value in (*without, *constants):
            sizes.pop(value, None)
        return peak_live_bytes(([*op.inputs, *op.outputs] for op in self.operators), sizes)


def read_graph(
    names: Sequence[str], operators: Tables[RawTable], descriptions: Tables[RawTable]
) -> Graph:
    values = [Value(name) for name in names]
    for description in descriptions:
        value = values[checked_index(description.integer(Description.TENSOR, "i"), len(values))]
        value.quantization = description.table(Description.QUANTIZATION) or value.quantization
        # Old converters describe every tensor as float, with no shape, whatever it is.
        if (blob := description.table(Description.BLOB)) and (shape := dims(blob, Blob.DIMS)):
            _describe(value, shape, blob.integer(Blob.DTYPE, "i", _FLOAT32))
            value.format = schema.FORMATS.get(blob.integer(Blob.FORMAT, "B", _NCHW))
    return Graph(values, [_operator(table, values) for table in operators])


def dims(table: RawTable, slot: int) -> Sequence[int]:
    extent = table.extent(slot, 4)
    if extent and extent.size > 4 * MAX_RANK:
        raise DamagedFileError(f"a tensor has {extent.size // 4} dimensions")
    return table.numbers(slot, "i")


def _operator(table: RawTable, values: Sequence[Value]) -> Operator:
    inputs, outputs = (
        [values[checked_index(i, len(values))] for i in table.numbers(slot, "i") if i != -1]
        for slot in (Op.INPUTS, Op.OUTPUTS)
    )
    type_, tag = table.integer(Op.TYPE, "i"), table.integer(Op.TAG, "B")
    parameter = table.table(Op.PARAMETER)
    if tag == Tag.INPUT and parameter and outputs:
        # A scalar and an unknown rank are written alike, and old converters write 0 for dynamic.
        shape = [length if length > 0 else -1 for length in dims(parameter, Input.DIMS)]
        _describe(outputs[0], shape or None, parameter.integer(Input.DTYPE, "i", _FLOAT32))
        outputs[0].format = schema.FORMATS.get(parameter.integer(Input.FORMAT, "B", _NC4HW4))
    elif type_ in (OpType.INT8_TO_FLOAT, OpType.FLOAT_TO_INT8) and outputs:
        outputs[0].dtype = "FLOAT32" if type_ == OpType.INT8_TO_FLOAT else "INT8"
    name = table.text(Op.NAME) or (outputs[0].name if outputs else "")
    return Operator(name, type_, tag, parameter, inputs, outputs, table)


def _describe(value: Value, shape: Sequence[int] | None, dtype: int) -> None:
    value.shape = shape and [max(length, -1) for length in shape]
    value.dtype = schema.dtype_name(dtype)
