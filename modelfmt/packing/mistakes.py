"""What a description may say, since a vendor's file might, but is most likely a slip."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from modelfmt.errors import nearest, warn
from modelfmt.model import dtypes
from modelfmt.model.model import Model, stated_preprocess
from modelfmt.model.tensor import Tensor

_KNOWN_DTYPES = (*dtypes.BITS, "STRING")
_MAX_WARNINGS = 8  # for one model


def warn_of_mistakes(
    model: Model, before: Model | None = None, *, weights: Iterable[Tensor] = ()
) -> None:
    """Warn of each likely mistake, but for those that the model had `before` it was changed."""
    if model is before:
        return
    old = set(_mistakes(before, ())) if before else set()
    new = [mistake for mistake in _mistakes(model, weights) if mistake not in old]
    if len(new) > _MAX_WARNINGS:
        new[_MAX_WARNINGS - 1 :] = [f"{len(new) - _MAX_WARNINGS + 1} more values look wrong"]
    for mistake in new:
        warn(f"model {model.name!r}: {mistake}")


def _mistakes(model: Model, weights: Iterable[Tensor]) -> Iterator[str]:
    typed = (*model.inputs, *model.outputs, *weights, *model.quant_info.values())
    for dtype in dict.fromkeys(value.dtype for value in typed):
        if dtype is not None and dtype not in _KNOWN_DTYPES:
            spelt_out = re.sub(r"(?i)^(B?)FP?(?=\d+$)", r"\1FLOAT", dtype)  # as in FP16 and BF16
            if meant := nearest(spelt_out, _KNOWN_DTYPES, cutoff=0.7):
                yield f"the dtype {dtype!r} is unknown; did you mean {meant!r}?"
    for name, quant in model.quant_info.items():
        if quant.scheme is not None:  # its numbers have another meaning
            continue
        if 0 in (quant.scale or ()):
            yield f"{name!r} has a scale of 0, which makes its values 0"
        held = dtypes.integer_range(quant.dtype)
        if held is not None and (strays := [z for z in quant.zero_point or () if z not in held]):
            bounds = f"{quant.dtype}, which holds {held[0]} to {held[-1]}"
            yield f"the zero point {strays[0]} of {name!r} is outside {bounds}"
    inputs = {name for tensor in model.inputs for name in (tensor.name, tensor.alias) if name}
    for name in stated_preprocess(model):
        if name not in inputs and not inputs.issuperset((f"{name}.y", f"{name}.uv")):
            yield f"the preprocessing of {name!r} is never used, since no input has that name"
