"""A method's values: tensors, numbers, text and lists."""

from __future__ import annotations

import math
from typing import Any

from modelfmt.errors import DamagedFileError, at_json_path
from modelfmt.limits import MAX_RANK
from modelfmt.model.tensor import CHANNELS_LAST, Tensor, dense_bytes, with_packed_stride
from modelfmt.vendors.executorch import schema
from modelfmt.wire.flatbuffer import RawTable

_CODES_AND_DEFAULTS = {
    schema.Tag.INT: ("q", 0),
    schema.Tag.BOOL: ("?", False),
    schema.Tag.DOUBLE: ("d", 0.0),
}
# A list of integers holds the indices of other values.
_LIST_CODES = {schema.Tag.DOUBLES: "d", schema.Tag.BOOLS: "?"}
_SCALAR_DTYPES = {
    schema.Tag.INT: "INT64",
    schema.Tag.BOOL: "BOOL",
    schema.Tag.DOUBLE: "FLOAT64",
    schema.Tag.STRING: "STRING",
}


class TensorValue:
    def __init__(self, table: RawTable) -> None:
        self._table = table
        self._extra = table.table(schema.Tensor.EXTRA)

    @property
    def name(self) -> str | None:
        return self._extra.text(schema.Tensor.NAME) if self._extra else None

    @property
    def is_external(self) -> bool:
        """Its data is in a `.ptd` file, which the program does not name."""
        return bool(self._extra and self._extra.integer(schema.Tensor.IS_EXTERNAL, "B"))

    @property
    def is_planned(self) -> bool:
        """It has a place in one of the method's arenas."""
        return self._table.has(schema.Tensor.ALLOCATION)

    @property
    def has_data(self) -> bool:
        """It is a constant or, if planned, a mutable tensor with an initial value."""
        return self.data_index > 0 or self.is_external

    @property
    def initial_values(self) -> int | None:
        """For a mutable tensor, the number of the program's list that `data_index` refers to."""
        if not self.is_planned:
            return None
        return self._extra.integer(schema.Tensor.INITIAL_VALUES, "Q") if self._extra else 0

    @property
    def data_index(self) -> int:
        return self._table.integer(schema.Tensor.DATA_INDEX, "I")

    @property
    def dtype(self) -> str:
        return schema.dtype_name(self._table.integer(schema.Tensor.DTYPE, "B"))

    def sizes(self) -> tuple[int, ...]:
        sizes = self._table.numbers(schema.Tensor.SIZES, "i")
        if len(sizes) > MAX_RANK or min(sizes, default=0) < 0:
            raise DamagedFileError("a tensor has no plausible shape")
        return sizes

    def order(self) -> tuple[int, ...] | None:
        """The dimensions from outermost to innermost in memory, where that is not their order."""
        order = self._table.numbers(schema.Tensor.DIM_ORDER, "B")
        natural = tuple(range(len(self.sizes())))
        if order in ((), natural):
            return None
        if len(order) != len(natural) or tuple(sorted(order)) != natural:
            raise DamagedFileError("a tensor's dimension order does not fit its shape")
        return order

    def largest_size(self) -> int | None:
        dynamism = self._table.integer(schema.Tensor.DYNAMISM, "B")
        is_bounded = dynamism in (schema.Dynamism.STATIC, schema.Dynamism.BOUNDED)
        return dense_bytes(self.dtype, self.sizes()) if is_bounded else None

    def io_tensor(self, name: str) -> Tensor:
        """Of a dynamic tensor, the file does not say which dimensions vary."""
        sizes, order = self.sizes(), self.order()
        dynamism = self._table.integer(schema.Tensor.DYNAMISM, "B")
        with at_json_path(name):
            tensor = Tensor(
                name=name,
                dtype=self.dtype,
                shape=sizes if dynamism == schema.Dynamism.STATIC else [-1] * len(sizes),
                upper_bound=sizes if dynamism == schema.Dynamism.BOUNDED and sizes else None,
                format="FMT_NCHW" if order == CHANNELS_LAST else "FMT_ND",
                runtime_format="FMT_NHWC" if order == CHANNELS_LAST else None,
            )
            return with_packed_stride(tensor, order)


def as_tensor(value: RawTable) -> TensorValue | None:
    is_tensor = value.integer(schema.Value.TAG, "B") == schema.Tag.TENSOR
    body = value.table(schema.Value.BODY) if is_tensor else None
    return TensorValue(body) if body else None


def io_tensor(value: RawTable, name: str) -> Tensor:
    """An argument that is no tensor keeps its place in the list, and has no layout."""
    if tensor := as_tensor(value):
        return tensor.io_tensor(name)
    dtype = _SCALAR_DTYPES.get(value.integer(schema.Value.TAG, "B"))
    return Tensor(name=name, dtype=dtype, shape=() if dtype else None)


def as_json(value: RawTable) -> Any:
    """What a constant holds; of a tensor, only its type and shape."""
    tag, body = value.integer(schema.Value.TAG, "B"), value.table(schema.Value.BODY)
    if body is None:
        return None
    if tensor := as_tensor(value):
        return {"dtype": tensor.dtype, "shape": tensor.sizes()}
    if tag in _CODES_AND_DEFAULTS:
        return _json_number(body.scalar(schema.Value.CONTENT, *_CODES_AND_DEFAULTS[tag]))
    if code := _LIST_CODES.get(tag):
        return [_json_number(item) for item in body.numbers(schema.Value.CONTENT, code)]
    return body.text(schema.Value.CONTENT) if tag == schema.Tag.STRING else None


def _json_number(number: float) -> float | str:
    return number if math.isfinite(number) else repr(number)
