"""Between a `Model` and the records that store it."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from modelfmt.container import records
from modelfmt.model import build_options
from modelfmt.model.measurements import Calibration, Layer, Profile
from modelfmt.model.memory import BASES, PARTS, MemUsage, declared_total
from modelfmt.model.model import Model
from modelfmt.model.preprocess import Preprocess
from modelfmt.model.quant import Quant
from modelfmt.model.tensor import Tensor
from modelfmt.model.values import EMPTY
from modelfmt.wire.flatbuffer import RawTable

# `build_options` and `entry` follow from `info`; they are stored for readers in other languages.
_DESCRIBING = (
    *("name", "info", "inputs", "outputs", "quant_info", "vendor_quant_info", "mem_usage"),
    *("preprocess", "calibration", "profiles", "device"),
)


def encode_model(model: Model) -> dict[str, Any]:
    return {
        **_fields(model),
        "build_options": build_options.as_json(model.build_options),
        "inputs": map(encode_tensor, model.inputs),
        "outputs": map(encode_tensor, model.outputs),
        "quant_info": [{"tensor": name, **_fields(q)} for name, q in model.quant_info.items()],
        "mem_usage": _encode_memory(model.mem_usage),
        "preprocess": [{"input": name, **_fields(p)} for name, p in model.preprocess.items()],
        "calibration": model.calibration and _fields(model.calibration),
        "profiles": [{**_fields(p), "layers": map(_fields, p.layers)} for p in model.profiles],
    }


def decode_model(table: RawTable) -> Model:
    values = records.MODEL.read(table, _DESCRIBING)
    for side in ("inputs", "outputs"):
        values[side] = map(decode_tensor, values.get(side, ()))
    quants = map(records.QUANT.read, values.get("quant_info", ()))
    values["quant_info"] = {quant.pop("tensor", ""): Quant(**quant) for quant in quants}
    steps = map(records.PREPROCESS.read, values.get("preprocess", ()))
    values["preprocess"] = {step.pop("input", ""): Preprocess(**step) for step in steps}
    values["profiles"] = map(_decode_profile, values.get("profiles", ()))
    if "mem_usage" in values:
        values["mem_usage"] = _decode_memory(values["mem_usage"])
    if "calibration" in values:
        values["calibration"] = Calibration(**records.CALIBRATION.read(values["calibration"]))
    return Model(**values)


def encode_tensor(tensor: Tensor) -> dict[str, Any]:
    return {**_fields(tensor), "format": None if tensor.format == "FMT_ND" else tensor.format}


def decode_tensor(table: RawTable) -> Tensor:
    return Tensor(**{"name": "", **records.TENSOR.read(table)})


def _encode_memory(memory: MemUsage) -> dict[str, Any]:
    bases = {f"{part}_basis": BASES.index(basis) for part, basis in memory.basis.items()}
    return {**_fields(memory), **bases, "total": declared_total(memory)}


def _decode_memory(table: RawTable) -> MemUsage:
    values = records.MEM_USAGE.read(table)
    codes = {part: values.pop(f"{part}_basis", 0) for part in (*PARTS, "total")}
    # Of a basis from a later version, we can only say that the figure is not known to be exact.
    basis = {p: BASES[code] if code < len(BASES) else "estimated" for p, code in codes.items()}
    return MemUsage(**values, basis=basis)


def _decode_profile(table: RawTable) -> Profile:
    values = records.PROFILE.read(table)
    values["layers"] = [Layer(**records.LAYER.read(layer)) for layer in values.get("layers", ())]
    return Profile(**values)


def _fields(value: Any) -> dict[str, Any]:
    """A dataclass's fields, less its empty maps: absent and empty mean the same for those."""
    items = ((field.name, getattr(value, field.name)) for field in fields(value))
    return {name: item for name, item in items if name == "vendor_quant_info" or item != EMPTY}
