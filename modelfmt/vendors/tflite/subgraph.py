"""One TFLite subgraph: its tensors, their quantization, its constants and its operators."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from modelfmt.errors import DamagedFileError, at_json_path
from modelfmt.limits import MAX_RANK
from modelfmt.model.contents import Weight
from modelfmt.model.memory import peak_live_bytes, total_bytes
from modelfmt.model.names import unique_names
from modelfmt.model.quant import Quant
from modelfmt.model.tensor import Tensor, dense_bytes, with_packed_stride
from modelfmt.vendors.tflite import schema
from modelfmt.vendors.tflite.quantization import long_vectors, read_quant
from modelfmt.wire.flatbuffer import RawTable, checked_index
from modelfmt.wire.source import Extent

_UNNAMED_DATA_FILE = (
    "some of its constants lie in a file that it does not name, which is neither checked nor "
    "packed, unless it is added with --attach"
)


class Operator(NamedTuple):
    custom_code: str | None
    operands: Sequence[int]
    results: Sequence[int]
    callees: Sequence[int]
    table: RawTable

    def custom_options(self) -> bytes:
        return self.table.blob(schema.Operator.CUSTOM_OPTIONS)

    def large_options(self) -> Extent:
        """Options that lie after the FlatBuffer."""
        slots = (schema.Operator.LARGE_OPTIONS_OFFSET, schema.Operator.LARGE_OPTIONS_SIZE)
        return Extent(*(self.table.integer(slot, "Q") for slot in slots))


class ExternalBuffer(NamedTuple):
    """A constant's bytes in a data file."""

    file: str
    extent: Extent
    is_packed: bool
    """Whether they are arranged for some accelerator, and not as the tensor's shape says."""


@dataclass(slots=True)
class _Value:
    """A tensor as the file stores it."""

    dtype: str
    shape: Sequence[int] | None
    data: Extent | None
    external_id: int
    table: RawTable

    @property
    def is_constant(self) -> bool:
        return bool(self.data or self.external_id)


class Subgraph:
    def __init__(
        self,
        table: RawTable,
        buffers: Sequence[Extent | None],
        external_buffers: Mapping[int, ExternalBuffer],
        custom_codes: Sequence[str | None],
        first_tensor: int,
    ) -> None:
        self.first_tensor = first_tensor
        """How many tensors the subgraphs before this one have."""
        self.warnings: list[str] = []
        """What `weights` and `quant_info` have had to repair or assume."""
        self._table = table
        self._external_buffers = external_buffers
        self._values = [_value(tensor, buffers) for tensor in table.tables(schema.Subgraph.TENSORS)]
        _mark_unranked(self._values)
        self.inputs = self._indices(table, schema.Subgraph.INPUTS)
        self.outputs = self._indices(table, schema.Subgraph.OUTPUTS)
        self.io = sorted({*self.inputs, *self.outputs})
        self.operators = [
            self._operator(op, custom_codes) for op in table.tables(schema.Subgraph.OPERATORS)
        ]

    def __len__(self) -> int:
        return len(self._values)

    def stored_name(self) -> str | None:
        return self._table.text(schema.Subgraph.NAME)

    def stored_names(self) -> list[str | None]:
        return [value.table.text(schema.Tensor.NAME) for value in self._values]

    def size(self, index: int) -> int | None:
        """A tensor's bytes at its stored shape, in which a dynamic dimension is usually 1."""
        return dense_bytes(self._values[index].dtype, self._values[index].shape)

    def io_bytes(self) -> int | None:
        return total_bytes(map(self.size, self.io))

    def data(self, index: int) -> Extent | None:
        return self._values[index].data

    def external(self, index: int) -> ExternalBuffer | None:
        return self._external_buffers.get(self._values[index].external_id)

    def complexity(self) -> int:
        """How many tensors and operands a walk over the graph visits."""
        operands = sum(1 + len(op.operands) + len(op.results) for op in self.operators)
        return len(self) + len(self.inputs) + len(self.outputs) + operands

    def io_tensor(self, index: int, name: str, alias: str | None, quant: Quant | None) -> Tensor:
        value = self._values[index]
        shape = value.table.numbers(schema.Tensor.SHAPE_SIGNATURE, "i") or value.shape
        with at_json_path(name):
            tensor = Tensor(name=name, dtype=value.dtype, shape=shape, alias=alias, quant=quant)
        return with_packed_stride(tensor)

    def weights(self, names: Sequence[str]) -> Iterator[tuple[int, Weight]]:
        """The constants, and the scales that are too many to list, each with its tensor's index."""
        for index, (name, value) in enumerate(zip(names, self._values, strict=True)):
            if value.is_constant:
                yield index, self._weight(index, name)
            if table := value.table.table(schema.Tensor.QUANTIZATION):
                yield from ((index, vector) for vector in long_vectors(table, name))

    def quant_info(self, names: Sequence[str]) -> dict[str, Quant]:
        quants = {}
        for name, value in zip(names, self._values, strict=True):
            if table := value.table.table(schema.Tensor.QUANTIZATION):
                rank = len(value.shape or ())
                with at_json_path(name):
                    if quant := read_quant(table, name, value.dtype, rank, names, self.warnings):
                        quants[name] = quant
        return quants

    def workspace(self, *, without: Sequence[int] = ()) -> int | None:
        """The peak of the live tensors. State, such as an LSTM's, lives throughout."""
        sizes = {i: self.size(i) for i, value in enumerate(self._values) if not value.is_constant}
        for index in without:
            sizes.pop(index, None)
        state = [i for i in sizes if self._values[i].table.scalar(schema.Tensor.IS_VARIABLE, "?")]
        steps = ([*operator.operands, *operator.results] for operator in self.operators)
        return peak_live_bytes([state, *steps, state], sizes)

    def _weight(self, index: int, name: str) -> Weight:
        value, dense_size = self._values[index], self.size(index)
        tensor = Tensor(name=name, dtype=value.dtype, shape=value.shape)
        file, extent, is_packed = self.external(index) or (None, value.data, False)
        if extent is None:
            self.warnings.append(_UNNAMED_DATA_FILE)
            return Weight(tensor, dense_size or 0, None)
        is_plain = not (is_packed or dense_size is None or value.table.has(schema.Tensor.SPARSITY))
        if is_plain and extent.size != dense_size:
            self.warnings.append("constants whose bytes do not fit their shape are only listed")
            is_plain = False
        return Weight(tensor, extent.size, extent.offset if is_plain else None, file)

    def _indices(self, table: RawTable, slot: int) -> list[int]:
        """Tensor indices, less the -1 that marks an optional operand as absent."""
        return [checked_index(i, len(self)) for i in table.numbers(slot, "i") if i != -1]

    def _operator(self, table: RawTable, custom_codes: Sequence[str | None]) -> Operator:
        callees = []
        for (tag_slot, options_slot), slots_by_tag in schema.CALLS.items():
            if options := table.table(options_slot):
                slots = slots_by_tag.get(table.integer(tag_slot, "B"), [])
                callees += [options.integer(slot, "i") for slot in slots]
        # A compiled program lies here: see that it is all there.
        table.extent(schema.Operator.CUSTOM_OPTIONS)
        code = checked_index(table.integer(schema.Operator.CODE, "I"), len(custom_codes))
        operands = self._indices(table, schema.Operator.OPERANDS)
        results = self._indices(table, schema.Operator.RESULTS)
        return Operator(custom_codes[code], operands, results, callees, table)


def tensor_names(entry: Subgraph, callees: Sequence[Subgraph]) -> list[list[str]]:
    """For a model's subgraphs, the entry first, names that are unique among them all."""
    stored = [graph.stored_names() for graph in (entry, *callees)]
    flat = [name for names in stored for name in names]
    unique = iter(unique_names(flat, first=[*entry.inputs, *entry.outputs]))
    return [[next(unique) for _ in names] for names in stored]


def _mark_unranked(values: Sequence[_Value]) -> None:
    """An empty shape is a scalar's or an unknown one. Only newer converters say which."""
    ranked = [value.table.scalar(schema.Tensor.HAS_RANK, "?") for value in values]
    if any(ranked):
        for value, has_rank in zip(values, ranked, strict=True):
            if not (has_rank or value.shape or value.is_constant):
                value.shape = None


def _value(table: RawTable, buffers: Sequence[Extent | None]) -> _Value:
    code = table.integer(schema.Tensor.TYPE, "B")
    buffer = table.integer(schema.Tensor.BUFFER, "I")
    shape = table.numbers(schema.Tensor.SHAPE, "i")
    if len(shape) > MAX_RANK:
        raise DamagedFileError(f"a tensor has {len(shape)} dimensions")
    data = buffers[checked_index(buffer, len(buffers))] if buffer else None
    external_id = table.integer(schema.Tensor.EXTERNAL_BUFFER, "I")
    return _Value(schema.dtype_name(code), shape, data, external_id, table)
