"""The changes between two descriptions of a model, and which of them would break a caller.

Each section of a report is compared by its function in `_COMPARISONS`, or else by its JSON. A fact
that is None is unknown. If only one side knows a fact, that is reported, but not as a change.
"""

from __future__ import annotations

import json
import re
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from operator import lt
from typing import Any, NamedTuple

from modelfmt.gates.verify import chips
from modelfmt.limits import MAX_LITERAL_CHARS
from modelfmt.loading.revision import INFERRED_FOR
from modelfmt.model.build_options import as_json
from modelfmt.model.measurements import is_estimate
from modelfmt.model.memory import PARTS
from modelfmt.model.model import Model
from modelfmt.model.preprocess import Preprocess
from modelfmt.model.quant import Quant
from modelfmt.model.tensor import Tensor
from modelfmt.model.values import freeze, result_to_json
from modelfmt.report.sections import SECTIONS, quant_to_json, tensor_to_json, to_json

_BREAKING_KEYS = ("dtype", "shape", "stride", "block_layout", "runtime_format", "alias")
_HARMLESS_KEYS = ("mem_type", "allocated_size", "dim_names", "sharing_tag")
# Each of these holds one value for all channels, or a value for each.
_PER_CHANNEL_KEYS = ("scale", "zero_point", "mean", "pad_value", "crop")
_GENERATED_NAME = re.compile(r"#\d+")


@dataclass(frozen=True, kw_only=True)
class Change:
    """One difference between two files, or one fact that could not be compared.

    Attributes:
        model: The model's name in the old file, or None for the file as a whole.
        section: A key of the report, or `build_options`, `device`, `accelerator` or `labels`.
        name: The name of the tensor, operator, weight, file or model, if the change is to one.
        key: The fact that differs, such as `shape`. Nested keys are joined by dots.
        kind: `changed`, `added`, `removed`, `renamed` or `reordered`. For a fact that was not
            compared, it is `only_old`, `only_new` or `unreadable`.
        breaking: Whether a caller of the old file would break.
        old: The old value as JSON, or None.
        new: The new value as JSON, or None.
    """

    model: str | None = None
    section: str
    name: str | None = None
    key: str | None = None
    kind: str = "changed"
    breaking: bool = False
    old: Any = None
    new: Any = None

    def to_json(self) -> dict[str, Any]:
        """Convert the change to JSON.

        Returns:
            Its entry in `modelfmt diff --json`, with a key for each attribute.
        """
        return result_to_json(self)


class Address(NamedTuple):
    """Where a fact is in a report. The fields are those of `Change`."""

    model: str | None
    section: str
    name: str | None = None
    key: str | None = None

    def with_name(self, name: str) -> Address:
        return self._replace(name=name)

    def with_key(self, key: str) -> Address:
        return self._replace(key=key if self.key is None else f"{self.key}.{key}")

    def change(self, kind: str, old: Any = None, new: Any = None, breaking: bool = False) -> Change:
        old, new = freeze(old), freeze(new)
        return Change(**self._asdict(), kind=kind, old=old, new=new, breaking=breaking)

    def compare(self, old: Any, new: Any, breaking: bool = False) -> Iterator[Change]:
        """Yield the difference between two values of this fact, if there is one."""
        if (old is None) != (new is None):
            yield self.change("only_new" if old is None else "only_old", old, new)
        elif not identical(old, new):
            yield self.change("changed", old, new, breaking)


def identical(old: Any, new: Any) -> bool:
    """Return whether two JSON values are equal. Unlike `==`, this tells 1 from 1.0 and True."""
    return bool(old == new) and json.dumps(old, sort_keys=True) == json.dumps(new, sort_keys=True)


def pair_up(old: Sequence[str | None], new: Sequence[str | None]) -> dict[int, int]:
    """Map old positions to new ones: first by name, and then the rest by equal position."""
    positions = {name: index for index, name in enumerate(new) if name is not None}
    by_name = {index: positions[name] for index, name in enumerate(old) if name in positions}
    free = set(range(len(new))).difference(by_name.values())
    return {i: by_name.get(i, i) for i in range(len(old)) if i in by_name or i in free}


def section_keys() -> list[str]:
    """Return the sections to compare, with those that can break a caller first."""
    # The vendor's form of the quantization is compared as a part of `quant_info`.
    return [key for key in {**_COMPARISONS, **SECTIONS} if key != "vendor_quant_info"]


def compare_section(at: Address, old: Model, new: Model) -> Iterator[Change]:
    """Yield the changes to the section that `at` names."""
    return _COMPARISONS.get(at.section, _compare_json)(at, old, new)


def _compare_json(at: Address, old: Model, new: Model) -> Iterator[Change]:
    """Compare a section that has no rules of its own. No change to it counts as breaking."""
    section = SECTIONS[at.section]
    before, after = (section.render(m) if section.is_in(m) else None for m in (old, new))
    if before and after and isinstance(before, Mapping):
        return _compare_maps(at, before, after)
    return at.compare(before, after)


def _compare_maps(
    at: Address, old: Mapping[str, Any], new: Mapping[str, Any], *, complete: bool = False
) -> Iterator[Change]:
    """Compare key by key. With `complete`, None is a value, and a key can be added or removed."""
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            yield from _compare_maps(at.with_key(key), before, after, complete=complete)
        elif not complete:
            yield from at.with_key(key).compare(before, after)
        elif key not in old or key not in new:
            yield at.with_key(key).change("added" if key in new else "removed", before, after)
        elif not identical(before, after):
            yield at.with_key(key).change("changed", before, after)


# Inputs, outputs and preprocessing, on which callers rely.


def _compare_tensors(at: Address, old_model: Model, new_model: Model) -> Iterator[Change]:
    is_input = at.section == "input"
    old, new = (model.inputs if is_input else model.outputs for model in (old_model, new_model))
    old_names, new_names = [t.name for t in old], [t.name for t in new]
    if not (old and new):
        yield from at.compare(old_names or None, new_names or None)
        return
    # A compiler's report states FMT_ND. In a vendor's file, it means that no format is named.
    unknown = "FMT_ND" if "format" in old_model.info or "format" in new_model.info else None
    old_is_filled, new_is_filled = _inferred_sides(old_model, new_model)
    positions = pair_up([_given_name(t) for t in old], [_given_name(t) for t in new])
    for index, tensor in enumerate(old):
        here = at.with_name(tensor.name)
        if index in positions:
            successor = new[positions[index]]
            # A new input that is fixed may really be so, and would then refuse other shapes.
            is_refined = (old_is_filled and _is_instance(tensor, successor)) or (
                new_is_filled and not is_input and _is_instance(successor, tensor)
            )
            yield from _compare_tensor(here, tensor, successor, is_refined=is_refined)
            before, after = (None if t.format == unknown else t.format for t in (tensor, successor))
            yield from here.with_key("format").compare(before, after, breaking=True)
        else:
            yield here.change("removed", old=tensor_to_json(tensor), breaking=True)
    added = sorted(set(range(len(new))).difference(positions.values()))
    for index in added:
        described = tensor_to_json(new[index])
        yield at.with_name(new[index].name).change("added", new=described, breaking=is_input)
    # Callers also find tensors by position, so an output may only be added after the others.
    order = [*positions.values(), *([] if is_input else added)]
    if order != sorted(order):
        yield at.change("reordered", old_names, new_names, breaking=True)


def _given_name(tensor: Tensor) -> str | None:
    """Return a tensor's name, or None if a reader made it up because the file has none."""
    return None if _GENERATED_NAME.fullmatch(tensor.name) else tensor.name


def _inferred_sides(old: Model, new: Model) -> tuple[bool, bool]:
    """Return whether inference may have filled in dimensions in the old model only, and in the new.

    Both may be inferred, as when the old is a report for one shape and the new is a container.
    """
    was_inferred, is_inferred = INFERRED_FOR in old.info, INFERRED_FOR in new.info
    if was_inferred and is_inferred:
        return any(map(_is_instance, old.inputs, new.inputs)), False
    return was_inferred, is_inferred


def _is_instance(special: Tensor, general: Tensor) -> bool:
    """Return whether one shape follows from another by filling in dimensions that are open."""
    if special.shape is None or general.shape is None or len(special.shape) != len(general.shape):
        return False
    lengths = zip(special.shape, general.shape, strict=True)
    return special.shape != general.shape and all(b in (a, -1) for a, b in lengths)


def _compare_tensor(at: Address, old: Tensor, new: Tensor, *, is_refined: bool) -> Iterator[Change]:
    """If `is_refined`, inference has only filled in one of the shapes, which breaks no caller."""
    if _given_name(old) is None or _given_name(new) is None:
        yield from at.with_key("name").compare(_given_name(old), _given_name(new))
    elif old.name != new.name:
        yield at.change("renamed", old.name, new.name, breaking=True)
    for key in (*_BREAKING_KEYS, *_HARMLESS_KEYS):
        before, after = getattr(old, key), getattr(new, key)
        breaking = key in _BREAKING_KEYS and not (is_refined and key in ("shape", "stride"))
        yield from at.with_key(key).compare(before, after, breaking=breaking)
    # A caller relies on an input taking as much as before, and on an output giving no more.
    exceeded = _exceeds(old, new) if at.section == "input" else _exceeds(new, old)
    yield from at.with_key("upper_bound").compare(old.upper_bound, new.upper_bound, exceeded)
    if old.quant and new.quant:
        yield from _compare_quant(at, _plain_axis(old.quant, old), _plain_axis(new.quant, new))
    else:
        yield from at.with_key("quant").compare(quant_to_json(old.quant), quant_to_json(new.quant))


def _exceeds(tensor: Tensor, limit: Tensor) -> bool:
    """Return whether `tensor` may be longer than `limit` allows. A bound of -1 is no bound."""
    bounds = zip(tensor.upper_bound or (), limit.upper_bound or (), strict=False)
    return any(allowed >= 0 and (length < 0 or length > allowed) for length, allowed in bounds)


def _plain_axis(quant: Quant, tensor: Tensor) -> Quant:
    """Normalize the axis: count it from the front, and drop it if there is only one scale."""
    if quant.axis is None or quant.scheme:
        return quant
    if quant.scale and len(quant.scale) == 1:
        return replace(quant, axis=None, block_size=None)
    return replace(quant, axis=quant.axis % len(tensor.shape)) if tensor.shape else quant


def _compare_quant(at: Address, old: Quant, new: Quant) -> Iterator[Change]:
    for key in ("scale", "zero_point"):
        yield from _compare_setting(at, key, old, new)
    # If both say how they scale, None is a fact too: no axis, no blocks, or no other scheme.
    both_stated = all(quant.scale or quant.scale_from or quant.scheme for quant in (old, new))
    for key in ("axis", "block_size", "scale_from", "zero_point_from", "scheme", "parameters"):
        before, after = (getattr(q, key) if getattr(q, key) != {} else None for q in (old, new))
        if both_stated and before != after:
            yield at.with_key(key).change("changed", before, after, breaking=True)
        else:
            yield from at.with_key(key).compare(before, after, breaking=True)


def _compare_preprocess(at: Address, old: Model, new: Model) -> Iterator[Change]:
    for name in {**old.preprocess, **new.preprocess}:
        before, after = old.preprocess.get(name), new.preprocess.get(name)
        if before and after:
            for field in fields(Preprocess):
                yield from _compare_setting(at.with_name(name), field.name, before, after)
        else:
            yield from at.with_name(name).compare(to_json(before), to_json(after))


def _compare_setting(at: Address, key: str, old: object, new: object) -> Iterator[Change]:
    """Compare one field of a `Quant` or a `Preprocess`. Values of the same effect are equal."""
    before, after = getattr(old, key), getattr(new, key)
    if not (key in _PER_CHANNEL_KEYS and before and after and _effect(before) == _effect(after)):
        yield from at.with_key(key).compare(before, after, breaking=True)


def _effect(values: Sequence[Any]) -> list[Any]:
    """Return numbers as they act: rounded to float32, and as one value if all channels agree."""
    rounded = list(array("f", values) if isinstance(values[0], float) else values)
    return rounded[:1] if len(set(rounded)) == 1 else rounded


# The other sections.


def _compare_info(at: Address, old: Model, new: Model) -> Iterator[Change]:
    old_target, new_target = old.info.get("target"), new.info.get("target")
    is_other_chip = chips(old_target) != chips(new_target)
    yield from at.with_key("target").compare(old_target, new_target, breaking=is_other_chip)
    compared = {"target", "build_option"}
    # In a vendor's file, these say how the model is called. A compiler's report may have any keys.
    if "format" in old.info and "format" in new.info:
        for key, compare in _INFO_COMPARISONS.items():
            before, after = _entries(old, key, new), _entries(new, key, old)
            if before is not None and after is not None:
                compared.add(key)
                yield from compare(at.with_key(key), before, after, old)
    if at.model and all(isinstance(m.info.get("labels"), list | tuple) for m in (old, new)):
        compared.add("labels")  # They have a section of their own.
    before, after = ({k: v for k, v in m.info.items() if k not in compared} for m in (old, new))
    yield from _compare_maps(at, before, after)
    yield from _compare_build_options(Address(at.model, "build_options"), old, new)


def _entries(model: Model, key: str, other: Model) -> Mapping[str, Any] | None:
    """Return what a key of the info says of each tensor, or None if that is unknown.

    A reader leaves out a key that would be empty. So a missing key means that there are no such
    tensors if `other` has the same format, and is unknown if it has another.
    """
    value = model.info.get(key)
    if value is None:
        return {} if model.info["format"] == other.info["format"] else None
    if isinstance(value, list | tuple) and all(isinstance(each, Mapping) for each in value):
        return {str(each.get("name")): each for each in value}
    return value if isinstance(value, Mapping) else None


def _compare_state(
    at: Address, old: Mapping[str, Any], new: Mapping[str, Any], _: Model
) -> Iterator[Change]:
    """A caller provides or resets the state, and finds it by name. So any change breaks."""
    changes = _compare_maps(at, old, new, complete=True)
    return (replace(change, breaking=True) for change in changes)


def _compare_lower_bounds(
    at: Address, old: Mapping[str, Any], new: Mapping[str, Any], _: Model
) -> Iterator[Change]:
    """A caller may pass the smallest shape that an input allowed. So a higher bound breaks."""
    for name in {**old, **new}:
        before, after = old.get(name), new.get(name)
        is_raised = False
        with suppress(TypeError):  # One is missing, or a spec has put something else there.
            is_raised = any(map(lt, before or (), after or ()))
        yield from at.with_key(name).compare(before, after, breaking=is_raised)


def _compare_features(
    at: Address, old: Mapping[str, Any], new: Mapping[str, Any], old_model: Model
) -> Iterator[Change]:
    """A caller breaks if an input accepts less than it did, or if an output may give more."""
    inputs = {tensor.name for tensor in old_model.inputs}
    outputs = {tensor.name for tensor in old_model.outputs}
    for name in {**old, **new}:
        before, after = old.get(name, {}), new.get(name, {})
        if not (isinstance(before, Mapping) and isinstance(after, Mapping)):
            yield from at.with_key(name).compare(before, after)
            continue
        breaking = _narrowed(before, after) if name in inputs else set()
        breaking |= _narrowed(after, before) if name in outputs else set()
        for key in {**before, **after}:
            if not identical(was := before.get(key), now := after.get(key)):
                kind = "added" if was is None else "removed" if now is None else "changed"
                yield at.with_key(name).with_key(key).change(kind, was, now, key in breaking)


def _narrowed(wide: Mapping[str, Any], narrow: Mapping[str, Any]) -> set[str]:
    """Return the keys in which the feature `narrow` refuses a value that `wide` allows."""
    given, allowed = wide.get("shapes"), narrow.get("shapes")
    lacks_a_shape = isinstance(allowed, list | tuple) and not (
        isinstance(given, list | tuple) and {*map(json.dumps, given)} <= {*map(json.dumps, allowed)}
    )
    refuses = {
        "type": wide.get("type") != narrow.get("type"),
        "optional": wide.get("optional") and not narrow.get("optional"),
        "shapes": lacks_a_shape,
    }
    return {key for key, is_refused in refuses.items() if is_refused}


_INFO_COMPARISONS = {
    "state": _compare_state,
    "lower_bounds": _compare_lower_bounds,
    "features": _compare_features,
}


def _compare_build_options(at: Address, old: Model, new: Model) -> Iterator[Change]:
    """Compare key by key, or as text if they are not dicts or the list would be too long."""
    literals = old.info.get("build_option"), new.info.get("build_option")
    if identical(*literals) or old.build_options is None or new.build_options is None:
        return at.compare(*literals)
    before, after = as_json(old.build_options), as_json(new.build_options)
    same = {key for key in before.keys() & after.keys() if identical(before[key], after[key])}
    before, after = ({k: v for k, v in side.items() if k not in same} for side in (before, after))
    length = len(json.dumps([before, after]))
    changes: list[Change] = []
    remaining = _compare_maps(at, before, after, complete=True)
    while length <= MAX_LITERAL_CHARS:
        if (change := next(remaining, None)) is None:
            return iter(changes)
        changes.append(change)
        length += len(change.key or "")  # A nested key repeats the keys of the maps around it.
    return at.compare(*literals)


def _compare_memory(at: Address, old: Model, new: Model) -> Iterator[Change]:
    for key in ("total", *PARTS):
        before, after = getattr(old.mem_usage, key), getattr(new.mem_usage, key)
        yield from at.with_key(key).compare(before, after)


def _compare_quant_info(at: Address, old: Model, new: Model) -> Iterator[Change]:
    """Compare the inner tensors' quantization. `_compare_tensor` does the inputs and outputs."""
    outer = {tensor.name for model in (old, new) for tensor in model.inputs + model.outputs}
    before, after = (
        {name: quant for name, quant in model.quant_info.items() if name not in outer}
        for model in (old, new)
    )
    if not (before and after):
        yield from at.with_key("count").compare(len(before) or None, len(after) or None)
    else:
        for name in {**before, **after}:
            was, now = before.get(name), after.get(name)
            if was != now:
                kind = "added" if was is None else "removed" if now is None else "changed"
                yield at.with_name(name).change(kind, quant_to_json(was), quant_to_json(now))
    at = Address(at.model, "vendor_quant_info")
    before, after = old.vendor_quant_info, new.vendor_quant_info
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        # Whatever its form, an entry under an input's or output's name is its quantization.
        for name in {**before, **after}:
            was, now = before.get(name), after.get(name)
            yield from at.with_name(name).compare(was, now, breaking=name in outer)
    else:
        yield from at.compare(before, after)


def _compare_profiles(at: Address, old: Model, new: Model) -> Iterator[Change]:
    """Compare only the total times, and estimates only with estimates.

    `modelfmt profile compare` goes into the layers.
    """
    for key, estimated in (("total_us", False), ("estimated_us", True)):
        before, after = (
            [p.total_us for p in model.profiles if is_estimate(p) == estimated] or None
            for model in (old, new)
        )
        yield from at.with_key(key).compare(before, after)


# Changes are listed in this order, and then those of every other section.
_COMPARISONS: Mapping[str, Callable[[Address, Model, Model], Iterator[Change]]] = {
    "input": _compare_tensors,
    "output": _compare_tensors,
    "preprocess": _compare_preprocess,
    "info": _compare_info,
    "mem_usage": _compare_memory,
    "quant_info": _compare_quant_info,
    "calibration": _compare_json,
    "profiles": _compare_profiles,
}
