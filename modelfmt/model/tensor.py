"""A tensor's description, and an ordered set of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, SupportsIndex, overload

from modelfmt.errors import SpecError, under, unknown_name
from modelfmt.limits import MAX_RANK
from modelfmt.model import dtypes, geometry
from modelfmt.model.quant import Quant, check_against_shape
from modelfmt.model.values import integer, integers, text


@dataclass(frozen=True, kw_only=True, slots=True)
class Tensor:
    """An input, an output or a weight. What is not known is None; a dynamic dimension is -1."""

    name: str
    dtype: str | None = None
    """An upper-case name such as `FLOAT32`. A numpy or ml_dtypes type is turned into its name."""
    shape: Sequence[int] | None = None
    """Outermost first. A scalar's is empty; None is an unknown rank."""
    stride: Sequence[int] | None = None
    """Bytes between neighbours along each dimension, in the buffer that the device takes."""
    block_layout: Sequence[int] | None = None
    """The multiple to which each dimension is padded."""
    format: str = "FMT_ND"
    mem_type: str | None = None
    quant: Quant | None = None
    dim_names: Sequence[str | None] | None = None
    upper_bound: Sequence[int] | None = None
    """The largest shape that a dynamic tensor may take."""
    allocated_size: int | None = None
    """The bytes that the runtime sets aside, where the file states them."""
    runtime_format: str | None = None
    """The order that `stride` describes, where it is not that of `format`."""
    alias: str | None = None
    """The name by which a signature calls it."""
    sharing_tag: str | None = None
    """Tensors of one tag are one buffer on a device, as a KV cache is."""

    def __post_init__(self) -> None:
        text("name", self.name)
        text("format", self.format)
        for name, convert in _CONVERSIONS:
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, convert(name, value))
        self._check_ranks()
        geometry.check_stride(self)
        if self.quant is not None:
            with under("quant"):
                check_against_shape(self.quant, self.shape)
            if self.quant.dtype is None:
                object.__setattr__(self, "quant", replace(self.quant, dtype=self.dtype))

    def _check_ranks(self) -> None:
        if self.shape is not None and len(self.shape) > MAX_RANK:
            found = len(self.shape)
            raise SpecError("shape", f"expected at most {MAX_RANK} dimensions, found {found}")
        for name in ("stride", "block_layout", "dim_names", "upper_bound"):
            values = getattr(self, name)
            if values is None:
                continue
            if self.shape is None:
                raise SpecError("shape", f"expected a shape, since {name} is given")
            if len(values) != len(self.shape):
                raise SpecError(
                    name,
                    f"expected {len(self.shape)} values, the rank of shape {list(self.shape)}, "
                    f"found {len(values)}",
                )


def _dim_names(path: str, names: Sequence[str | None]) -> tuple[str | None, ...]:
    return tuple(text(path, name) if name else None for name in names)


_dimensions = partial(integers, minimum=-1)
_CONVERSIONS: Sequence[tuple[str, Callable[[str, Any], object]]] = (
    ("dtype", dtypes.name_of),
    ("shape", _dimensions),
    ("stride", _dimensions),
    ("block_layout", partial(integers, minimum=1)),
    ("mem_type", text),
    ("dim_names", _dim_names),
    ("upper_bound", _dimensions),
    ("allocated_size", integer),
    ("runtime_format", text),
    ("alias", text),
    ("sharing_tag", text),
)


class Tensors(tuple[Tensor, ...]):
    """Tensors in order, found by position, by name or by alias."""

    __slots__ = ()

    @overload
    def __getitem__(self, key: SupportsIndex | str, /) -> Tensor: ...
    @overload
    def __getitem__(self, key: slice, /) -> tuple[Tensor, ...]: ...
    def __getitem__(self, key: Any, /) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        matches = [t for t in self if t.name == key] or [t for t in self if t.alias == key]
        if not matches:
            raise unknown_name("tensor", key, (tensor.name for tensor in self))
        return matches[0]

    def __contains__(self, key: object) -> bool:
        return any(key in (t, t.name, t.alias or t.name) for t in self)


def with_packed_stride(tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """The tensor laid out with no gap but its blocks' padding; see `geometry.packed_stride`."""
    stride = geometry.packed_stride(tensor, order)
    if stride is None:
        return tensor
    axis, block = geometry.interleaving(tensor) or (None, 1)
    blocks = tensor.block_layout or [block if i == axis else 1 for i in range(len(stride))]
    return replace(tensor, stride=stride, block_layout=blocks)
