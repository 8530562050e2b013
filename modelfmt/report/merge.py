"""One model's sections of a spec, laid over what is already known of it.

A report is read in the same way, over a model of which nothing is known.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

from modelfmt.errors import SpecError, at_json_path, json_step
from modelfmt.model.measurements import Calibration, Layer, Profile
from modelfmt.model.memory import PARTS, MemUsage, declared_total
from modelfmt.model.model import Model, changed, with_info
from modelfmt.model.preprocess import CHANNELS, RESIZES, Preprocess
from modelfmt.model.quant import Quant
from modelfmt.model.tensor import INTERLEAVED_AXIS, STRIDED_FORMATS, Tensor, Tensors
from modelfmt.model.values import thaw

Json = Mapping[str, Any]
Value = TypeVar("Value", Quant, Preprocess, Calibration)

# What a spec may not contradict. Where we read the program, that is all that it states of its IO.
# Where we do not, the layout and the scales came from a spec too, and another may correct them.
FIXED_IN_ANY_FILE = ("dtype", "shape")
FIXED_BY_A_PROGRAM = (
    *FIXED_IN_ANY_FILE,
    *("stride", "block_layout", "format", "upper_bound", "scale", "zero_point", "axis"),
)

_QUANT_KEYS = frozenset(field.name for field in fields(Quant))
_KNOWN_WORDS = {
    "format": (*STRIDED_FORMATS, *INTERLEAVED_AXIS),
    "runtime_format": STRIDED_FORMATS,
    "color": tuple(CHANNELS),
    "resize": RESIZES,
    "layout": ("NCHW", "NHWC"),
    "yuv_format": ("YUV420SP",),
    "yuv_matrix": ("BT601", "BT709"),
    "yuv_range": ("full", "limited"),
}


def merge(model: Model, spec: Json, from_programs: Collection[str] = ()) -> Model:
    """`from_programs` names the models whose descriptions were read from their programs."""
    fixed = FIXED_BY_A_PROGRAM if model.name in from_programs else FIXED_IN_ANY_FILE
    spec = _stated(spec)
    model = with_info(model, _merge_info(model, spec.get("info", {})))
    inputs = _merge_tensors("input", model.inputs, spec.get("input", ()), fixed)
    outputs = _merge_tensors("output", model.outputs, spec.get("output", ()), fixed)
    quants, foreign = spec.get("quant_info", {}), spec.get("vendor_quant_info")
    if not _has_our_shape(quants):
        quants, foreign = {}, quants
    quant_info = _merge_each("quant_info", Quant(), model.quant_info, quants)
    for name in (tensor.name for tensor in model.inputs + model.outputs if tensor.quant):
        with at_json_path("quant_info"), at_json_path(json_step(name)):
            _require_agreement(model.quant_info[name], quant_info[name], fixed)
    calibration = model.calibration
    if "calibration" in spec:
        with at_json_path("calibration"):
            calibration = _updated(calibration or Calibration(), spec["calibration"])
    with at_json_path("mem_usage"):
        memory = _merge_memory(model.mem_usage, spec.get("mem_usage", {}))
    profiles = [_profile(index, entry) for index, entry in enumerate(spec.get("profiles", ()))]
    known_profiles = set(model.profiles)
    return changed(
        model,
        inputs=inputs,
        outputs=outputs,
        quant_info=quant_info,
        vendor_quant_info=model.vendor_quant_info if foreign is None else foreign,
        mem_usage=memory,
        preprocess=_merge_each(
            "preprocess", Preprocess(), model.preprocess, spec.get("preprocess", {})
        ),
        calibration=calibration,
        profiles=(*model.profiles, *(p for p in profiles if p not in known_profiles)),
    )


def _stated(values: Json) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _spelt_our_way(values: Json) -> dict[str, Any]:
    """`rgb` is `RGB`; a word that this release does not know stays as it came."""
    result = _stated(values)
    for key in result.keys() & _KNOWN_WORDS.keys():
        spellings = {word.casefold(): word for word in _KNOWN_WORDS[key]}
        result[key] = spellings.get(result[key].casefold(), result[key])
    return result


def _updated(value: Value, changes: Json) -> Value:
    return replace(value, **_spelt_our_way(changes))


def _merge_info(model: Model, changes: Json) -> dict[str, Any]:
    stated = _stated(changes)
    if stated.get("name") == "":  # it says no more than null, and a model needs one
        del stated["name"]
    # A name is all that a blank model has, and it must not move the spec's own from its place.
    is_blank = len(model.info) == 1 and "name" in stated
    return stated if is_blank else {**model.info, **stated}


def _merge_tensors(
    side: str, known: Tensors, entries: Iterable[Json], fixed: Collection[str]
) -> Tensors:
    # Their quantization comes back from `quant_info`, which the spec may change too.
    merged = {tensor.name: replace(tensor, quant=None) for tensor in known}
    seen = set()
    for index, entry in enumerate(entries):
        with at_json_path(f"{side}[{index}]"):
            name = entry["name"]
            if name in seen:
                raise SpecError("name", f"expected a unique name, found a duplicate of {name!r}")
            if known and name not in merged:
                names = ", ".join(repr(tensor.name) for tensor in known[:8])
                raise SpecError("name", f"expected an {side} of the file ({names}), found {name!r}")
            seen.add(name)
            before, changes = merged.get(name) or Tensor(name=name), _spelt_our_way(entry)
            identity: dict[str, Any] = {key: changes.get(key) for key in FIXED_IN_ANY_FILE}
            _require_agreement(before, Tensor(name=name, **identity), set(fixed) & identity.keys())
            merged[name] = replace(before, **changes)
            _require_agreement(before, merged[name], fixed)
    return Tensors(merged.values())


def _require_agreement(before: Tensor | Quant, after: Tensor | Quant, keys: Iterable[str]) -> None:
    for key in sorted(keys):
        old, new = getattr(before, key, None), getattr(after, key, None)
        if old not in (None, "FMT_ND") and new is not None and old != new:
            problem = f"contradicts the file: expected {thaw(old)!r:.80}, found {thaw(new)!r:.80}"
            raise SpecError(key, problem)


def _has_our_shape(quants: Any) -> bool:
    return isinstance(quants, dict) and all(
        entry is None
        or (
            isinstance(entry, dict)
            and entry.keys() <= _QUANT_KEYS
            and all(isinstance(entry.get(key), list | None) for key in ("scale", "zero_point"))
        )
        for entry in quants.values()
    )


def _merge_each(
    section: str, blank: Value, known: Mapping[str, Value], entries: Json
) -> dict[str, Value]:
    merged = dict(known)
    for name, changes in _stated(entries).items():
        with at_json_path(section), at_json_path(json_step(name)):
            merged[name] = _updated(merged.get(name, blank), changes)
    return merged


def _merge_memory(memory: MemUsage, changes: Json) -> MemUsage:
    stated = _stated(changes)
    figures = {key: stated[key] for key in (*PARTS, "total") if key in stated}
    bases = {key: stated.get("basis", {}).get(key) or "declared" for key in figures}
    figures.setdefault("total", declared_total(memory))
    return replace(memory, **figures, basis={**memory.basis, **bases})


def _profile(index: int, entry: Json) -> Profile:
    with at_json_path(f"profiles[{index}]"):
        layers = [Layer(**_stated(layer)) for layer in entry.get("layers") or ()]
        return Profile(**{**_stated(entry), "layers": layers})
