"""Checks before a container is written: that no model is lost, and none is misdescribed."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing

from modelfmt.container.header import looks_like_container
from modelfmt.errors import UsageError, closest_match, warn
from modelfmt.loading.detection import format_name_of, holds_model_array
from modelfmt.model import dtypes
from modelfmt.model.model import Model, stated_preprocess
from modelfmt.model.tensor import Tensor
from modelfmt.vendors import file_names
from modelfmt.wire.source import FileSource

_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_SAMPLE_BYTES = 1 << 20


def require_replaceable(path: str | os.PathLike[str]) -> None:
    """Raise `UsageError` if writing a container to `path` could destroy a model.

    A container may be replaced, even a damaged one, and so may an empty file or a placeholder of
    text or zeros. Other binary data may not: an opaque program or a data file has no magic.
    """
    if not os.path.isfile(path):
        return
    with closing(FileSource(path)) as source:
        sample = source.head(_SAMPLE_BYTES)
        if not sample or looks_like_container(sample):
            return
        if format_ := format_name_of(source, name=""):
            finding = f"is a file of format {format_!r}, not a container"
        elif holds_model_array(source):
            finding = "holds a model as a C array"
        elif file_names.may_be_part_of_model(source.name) or not _is_placeholder(sample):
            finding = "is not a container, and may be a model or a part of one"
        else:
            return
    raise UsageError(f"the output {source.name} {finding}; choose another, or delete it first")


def _is_placeholder(sample: bytes) -> bool:
    if sample.startswith(codecs.BOM_UTF16_LE):  # as PowerShell's `>` writes text
        sample = sample.replace(b"\0", b"")
    return not _CONTROL_BYTE.search(sample) or not sample.strip(b"\0")


_KNOWN_DTYPES = (*dtypes.DTYPES, "STRING")
_MAX_WARNINGS = 8  # for one model


def warn_of_mistakes(
    model: Model, before: Model | None = None, *, weights: Iterable[Tensor] = ()
) -> None:
    """Warn of each likely mistake, except those that the model had `before` it was changed."""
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
            if meant := closest_match(spelt_out, _KNOWN_DTYPES, cutoff=0.7):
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
