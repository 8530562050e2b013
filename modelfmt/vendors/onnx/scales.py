"""The values of scales and zero points, as far as a report has room for them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from modelfmt.errors import DamagedFileError
from modelfmt.limits import MAX_INLINE_SCALES
from modelfmt.model import dtypes
from modelfmt.vendors.onnx import constants
from modelfmt.vendors.onnx.constants import Constant
from modelfmt.vendors.onnx.graph import Node, Value
from modelfmt.vendors.onnx.schema import dtype_name
from modelfmt.wire.bundle import Bundle

# Any number of tensors may share one long list of scales, so what is listed is rationed. An honest
# file spends many bytes of weights on each scale, and never comes near the ration.
_FREE_VALUES = 4 * MAX_INLINE_SCALES
_BYTES_PER_VALUE = 8


class Scales:
    def __init__(self, bundle: Bundle, nodes: Iterable[Node]) -> None:
        self._bundle = bundle
        self._ration = _FREE_VALUES + bundle.entry.size // _BYTES_PER_VALUE
        self._files_seen: set[str] = set()
        self._decoded: dict[Value, Sequence[Any] | None] = {}
        self._origins: dict[Value, Value] = {}
        for node in nodes:
            self._follow_copy(node)

    def origin(self, value: Value) -> Value:
        """The constant that a value is a copy of, or else the value itself."""
        return self._origins.get(value, value)

    def listed(self, value: Value) -> Sequence[Any] | None:
        """None where the values come at run time, cannot be reached, or are too many."""
        value = self.origin(value)
        if value.constant is None or not self.allows(math.prod(value.constant.shape)):
            return None
        if value not in self._decoded:
            self._decoded[value] = self._decode(value.constant)
        return self._decoded[value] or None

    def allows(self, count: int) -> bool:
        """Take so many values from the ration, if it has them. A single one is always listed."""
        if count > 1 and count > min(self._ration, MAX_INLINE_SCALES):
            return False
        self._ration -= count
        return True

    def _follow_copy(self, node: Node) -> None:
        """PyTorch passes shared scales through Identity, and zero points through Cast."""
        if node.op not in ("Identity", "Cast") or node.domain:
            return
        operand, result = node.input(0), node.output()
        if not (operand and result and self.origin(operand).constant):
            return
        dtype = dtype_name(node.integer("to")) if node.op == "Cast" else operand.dtype
        result.dtype = result.dtype or dtype
        stays_whole = dtypes.is_integer(dtype) and dtypes.is_integer(operand.dtype)
        if stays_whole or dtype in (operand.dtype, "FLOAT32"):
            self._origins[result] = self.origin(operand)

    def _decode(self, constant: Constant) -> Sequence[Any] | None:
        if constant.listed:
            return constants.listed_elements(constant, constant.listed)
        if constant.offset is None or dtypes.bits(constant.dtype) is None:
            return None
        if constant.file is None:
            return constants.elements(
                constant, self._bundle.entry.read(constant.offset, constant.size)
            )
        # A data file that is missing or cut is reported by whoever opens it for the weights.
        with suppress(OSError, DamagedFileError):
            file = self._bundle.open(constant.file)
            if constant.file not in self._files_seen:
                self._files_seen.add(constant.file)
                self._ration += file.size // _BYTES_PER_VALUE
            return constants.elements(constant, file.read(constant.offset, constant.size))
        return None
