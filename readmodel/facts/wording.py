"""Values in words. What is not known reads "unknown", never as a blank or a zero."""

from __future__ import annotations

import math
from collections.abc import Sequence

from modelfmt.loading.store import REPORT, Store
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor
from modelfmt.wording import format_size, pluralize

UNKNOWN = "unknown"
_MAX_CHARACTERS = 2000


def known(value: object) -> str:
    return UNKNOWN if value is None else str(value)


def percent(part: float, whole: float) -> str:
    """Only nothing is 0%, and only everything is 100%."""
    if not 0 <= part <= whole < math.inf or whole == 0:
        return ""
    text = f"{part / whole:.0%}"
    return {"0%": "<1%", "100%": ">99%"}.get(text, text) if 0 < part < whole else text


def clipped(text: str) -> str:
    if len(text) <= _MAX_CHARACTERS:
        return text
    return f"{text[:_MAX_CHARACTERS]}... ({len(text):,} characters; the JSON has them all)"


def left_out(count: int, noun: str, flags: str) -> str:
    return f"{pluralize(count, f'more {noun}')} not shown; the JSON of `readmodel {flags}` has all."


def dimensions(values: Sequence[int] | None, names: Sequence[str | None] | None = None) -> str:
    """A shape or a stride, in which what is dynamic is its name or a question mark."""
    if values is None:
        return UNKNOWN
    pairs = zip(values, names or [None] * len(values), strict=True)
    return f"[{', '.join(str(value) if value >= 0 else name or '?' for value, name in pairs)}]"


def traits(tensor: Tensor) -> list[str]:
    """What there is to say of a tensor beside its name, type, shape and size."""
    blocks = tensor.block_layout
    found = (
        f"stride {dimensions(tensor.stride)}",
        blocks and max(blocks) > 1 and f"blocks {dimensions(blocks)}",
        tensor.upper_bound and f"up to {dimensions(tensor.upper_bound)}",
        tensor.format != "FMT_ND" and tensor.format,
        tensor.runtime_format and f"runs as {tensor.runtime_format}",
        tensor.mem_type,
        tensor.alias not in (None, tensor.name) and f"alias {tensor.alias}",
        tensor.sharing_tag and f"shared as {tensor.sharing_tag}",
    )
    return [trait for trait in found if isinstance(trait, str) and trait]


def io_counts(model: Model) -> str:
    if not model.inputs and not model.outputs:
        return "none listed"
    return f"{len(model.inputs):,} in, {len(model.outputs):,} out"


def file_summary(store: Store) -> list[str]:
    kind = {"modelfmt": "modelfmt container", REPORT: "JSON report"}.get(store.format, store.format)
    return [kind, format_size(store.source.size), pluralize(len(store.names), "model")]
