"""How a tensor's stored numbers stand for real ones."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from modelfmt.errors import SpecError
from modelfmt.limits import MAX_INT64, MAX_RANK
from modelfmt.model import dtypes
from modelfmt.model.values import (
    EMPTY,
    ceil_div,
    coerce_field,
    integer,
    integers,
    known_values,
    reals,
    text,
)

FLOAT_ZERO_POINT = "float_zero_point"
"""The scheme whose zero points are not whole numbers, and so are among its parameters."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Quant:
    """How a tensor's stored numbers stand for real ones: `real = (q - zero_point) * scale`.

    Readers convert each vendor's convention to this one. What is not known is None.

    Attributes:
        dtype: The type of the stored numbers. A tensor fills in its own.
        scale: One scale for the whole tensor, one for each index along `axis`, or one for each
            block along it. The scales of blocks are listed with the outermost dimension first.
        zero_point: One zero point for each scale, or one for them all.
        axis: The dimension along which the scale varies.
        block_size: The number of neighbouring elements along `axis` that share a scale.
        scale_from: The input or weight that holds the scales, if they are not in `scale`.
        zero_point_from: The input or weight that holds the zero points.
        scheme: The name of another scheme. If it is given, the formula does not apply.
        parameters: The parameters of that scheme, as JSON values.

    Raises:
        SpecError: A value has the wrong type, or the counts of the values do not fit together.
    """

    dtype: str | None = None
    scale: Sequence[float] | None = None
    zero_point: Sequence[int] | None = None
    axis: int | None = None
    block_size: int | None = None
    scale_from: str | None = None
    zero_point_from: str | None = None
    scheme: str | None = None
    parameters: Mapping[str, Any] = EMPTY

    def __post_init__(self) -> None:
        for name in ("scale_from", "zero_point_from", "scheme"):
            coerce_field(self, name, text)
        coerce_field(self, "dtype", dtypes.name_of)
        coerce_field(self, "scale", reals)
        coerce_field(self, "zero_point", integers, -MAX_INT64 - 1)
        coerce_field(self, "axis", integer, -MAX_RANK)
        coerce_field(self, "block_size", integer, 1)
        coerce_field(self, "parameters", known_values)
        if self.axis is not None and self.axis >= MAX_RANK:
            raise SpecError("axis", f"expected an axis below {MAX_RANK}, found {self.axis}")
        if self.block_size is not None and self.axis is None:
            raise SpecError("axis", "expected the axis along which the blocks lie")
        if self.scale is None:
            return
        count = len(self.scale)
        if count == 0 or (count > 1 and self.axis is None and self.scheme is None):
            raise SpecError("scale", f"expected one value where there is no axis, found {count}")
        if self.zero_point is not None and len(self.zero_point) not in (1, count):
            found = len(self.zero_point)
            raise SpecError("zero_point", f"expected 1 or {count} values, as scale, found {found}")


def check_against_shape(quant: Quant, shape: Sequence[int] | None) -> None:
    """Raise unless `quant` has as many scales as a tensor of this shape needs."""
    if shape is None or quant.axis is None or quant.scheme is not None:
        return
    if not -len(shape) <= quant.axis < len(shape):
        raise SpecError("axis", f"expected an axis of shape {list(shape)}, found {quant.axis}")
    grid = scale_shape(quant, shape)
    if quant.scale is not None and -1 not in grid and len(quant.scale) != math.prod(grid):
        raise SpecError(
            "scale",
            f"expected {math.prod(grid)} values for axis {quant.axis} of shape {list(shape)}, "
            f"found {len(quant.scale)}",
        )


def scale_shape(quant: Quant, shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape in which the scales are listed. It has the same rank as the tensor."""
    grid = list(shape) if quant.block_size else [1] * len(shape)
    if quant.axis is not None:
        length = shape[quant.axis]
        grid[quant.axis] = -1 if length < 0 else ceil_div(length, quant.block_size or 1)
    return tuple(grid)


class ScaleLayout(NamedTuple):
    """How scales lie over a tensor, in the fields of `Quant`."""

    axis: int | None = None
    block_size: int | None = None


def scale_layout(grid: Sequence[int], shape: Sequence[int]) -> ScaleLayout | None:
    """Return the layout whose `scale_shape` is `grid`, or None if `Quant` has no such layout."""
    if len(grid) != len(shape) or 0 in shape or any(length < 1 for length in grid):
        return None
    varying = [axis for axis, length in enumerate(grid) if length > 1]
    shared = [axis for axis, length in enumerate(grid) if length != shape[axis]]
    if len(varying) == 1 and varying[0] not in shared:
        return ScaleLayout(varying[0])
    if len(shared) == 1 and shape[axis := shared[0]] > 0 and shape[axis] % grid[axis] == 0:
        return ScaleLayout(axis, shape[axis] // grid[axis])
    return None


def zero_point_fields(zero_points: Sequence[float] | None, holder: str | None) -> dict[str, Any]:
    """Return the fields of a `Quant` for some zero points, or else for the tensor that has them."""
    if not zero_points:
        return {"zero_point_from": holder}
    if all(abs(point) < 2**62 and point == int(point) for point in zero_points):
        return {"zero_point": list(map(int, zero_points))}
    return {"scheme": FLOAT_ZERO_POINT, "parameters": {"zero_point": zero_points}}


def finite_or_none(scales: Sequence[float]) -> Sequence[float] | None:
    """Return a file's scales, or None if any is NaN or infinite, as some converters write."""
    return scales if scales and all(map(math.isfinite, scales)) else None
