"""Toolkit 1, for the RK1808, RK3399Pro, RV1109 and RV1126. All that can be known is in the JSON."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from modelfmt.errors import at_json_path
from modelfmt.model import dtypes
from modelfmt.model.contents import Submodel, blob_weight
from modelfmt.model.memory import memory_with_basis, total_bytes
from modelfmt.model.model import Model
from modelfmt.model.preprocess import Preprocess
from modelfmt.model.quant import Quant
from modelfmt.model.tensor import Tensor, dense_bytes
from modelfmt.vendors.rknn import normalization
from modelfmt.vendors.rknn.manifest import Manifest, Port, numbers_member, text_member
from modelfmt.wire.source import Extent, Source

_BINARY_GRAPH = b"VPMN"  # commands and weights in one; any other body holds just the constants
_BUILT_IN_OPERATOR = "VSI_NN_OP_"
_INPUT_FORMATS = {0: "FMT_NCHW", 1: "FMT_NHWC"}
_SWAPPED = [2, 1, 0]


def submodel(source: Source, body: Extent, manifest: Manifest) -> Submodel:
    codes = numbers_member(manifest.members, "input_fmt")
    format_ = _INPUT_FORMATS.get(int(codes[0])) if codes else None
    if codes and format_ is None:
        manifest.warnings.append(f"its input_fmt, {codes[0]}, is unknown, and was ignored")
    inputs = [_tensor(port, format_) for port in manifest.inputs]
    outputs = [_tensor(port, None) for port in manifest.outputs]
    is_opaque = source.read(body.offset, min(body.size, len(_BINARY_GRAPH))) == _BINARY_GRAPH
    model = Model(
        info=manifest.info(),
        inputs=inputs,
        outputs=outputs,
        preprocess=dict(_preprocessing(manifest, inputs)),
        mem_usage=memory_with_basis(
            weights=(None if is_opaque else body.size, "computed"),
            inout=(
                total_bytes(dense_bytes(t.dtype, t.shape) for t in inputs + outputs),
                "computed",
            ),
        ),
    )
    has_constants = body.size and not is_opaque
    constants = [blob_weight("constants", body.size, body.offset)] if has_constants else []
    return Submodel(model, constants)


def has_custom_operators(manifest: Manifest) -> bool:
    nodes = manifest.members.get("nodes")
    return isinstance(nodes, list) and any(
        not (text_member(node, "op") or _BUILT_IN_OPERATOR).startswith(_BUILT_IN_OPERATOR)
        for node in nodes
        if isinstance(node, dict)
    )


def _tensor(port: Port, image_format: str | None) -> Tensor:
    tensor = port.tensor
    if image_format and len(tensor.shape or ()) == 4:
        tensor = replace(tensor, format=image_format)
    with at_json_path(tensor.name):
        return replace(tensor, quant=_quant(port) if dtypes.is_integer(tensor.dtype) else None)


def _quant(port: Port) -> Quant | None:
    stored = port.stored_type
    scheme = (text_member(stored, "qnt_type") or "").removeprefix("VSI_NN_QNT_TYPE_")
    if scheme in ("", "NONE"):
        return None
    if scheme == "DFP":  # dynamic fixed point, with `fl` bits after the point
        bits = numbers_member(stored, "fl")
        is_known = len(bits) == 1 and abs(bits[0]) < 128
        return Quant(scale=[2.0 ** -bits[0]] if is_known else None, zero_point=[0])
    if scheme in ("AFFINE_ASYMMETRIC", "AFFINE_SYMMETRIC"):
        zero_point: Any = numbers_member(stored, "zero_point")
        implied = [0] if scheme == "AFFINE_SYMMETRIC" else None
        return Quant(
            scale=numbers_member(stored, "scale") or None, zero_point=zero_point or implied
        )
    return Quant(scheme=f"rknn_{scheme.lower()}")


def _preprocessing(
    manifest: Manifest, inputs: Sequence[Tensor]
) -> Iterator[tuple[str, Preprocess]]:
    """Each list runs through all inputs: `mean_value_chns` values of each, and three to reorder."""
    members, warnings = manifest.members, manifest.warnings
    means, stds = numbers_member(members, "mean_value"), numbers_member(members, "std_value")
    if (members.get("mean_value") and not means) or (members.get("std_value") and not stds):
        warnings.append("its mean_value or std_value is not a list of numbers; both were ignored")
        return
    counts = numbers_member(members, "mean_value_chns") or [len(means)]
    reorder, end = numbers_member(members, "reorder"), 0
    for index, (tensor, count) in enumerate(zip(inputs, counts, strict=False)):
        start, end = end, end + max(int(count), 0)
        mean, std = means[start:end], stds[start:end]
        if not stds:  # at first, one divisor followed the means
            mean, std = mean[:-1], mean[-1:]
        # The host supplies RGB either way. The model swaps the channels, then subtracts its mean.
        if len(mean) == 3 and reorder[3 * index : 3 * index + 3] == _SWAPPED:
            mean, std = mean[::-1], std[::-1]
        if step := normalization.compiled_in(tensor, mean, std, order="RGB", warnings=warnings):
            yield tensor.name, step
