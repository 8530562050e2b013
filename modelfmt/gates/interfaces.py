"""The changes that a model's callers feel: to its inputs, outputs and preprocessing."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

from modelfmt.gates.changes import Change, change, compare
from modelfmt.model.model import Model
from modelfmt.model.preprocess import Preprocess
from modelfmt.model.quant import Quant
from modelfmt.model.tensor import Tensor
from modelfmt.report.sections import quant_to_json, tensor_to_json, to_json

_BREAKING_FACTS = ("dtype", "shape", "stride", "block_layout", "runtime_format", "alias")
_OTHER_FACTS = ("mem_type", "allocated_size", "dim_names", "sharing_tag")
_ONE_OR_EACH = ("scale", "zero_point", "mean", "pad_value", "crop")
_NAMELESS = re.compile(r"#\d+")


def pair_up(old: Sequence[str | None], new: Sequence[str | None]) -> dict[int, int]:
    """Each old position with its new one: by name, and what is left by staying in place."""
    positions = {name: index for index, name in enumerate(new) if name is not None}
    by_name = {index: positions[name] for index, name in enumerate(old) if name in positions}
    free = set(range(len(new))).difference(by_name.values())
    return {i: by_name.get(i, i) for i in range(len(old)) if i in by_name or i in free}


def compare_tensors(place: Change, before: Model, after: Model) -> Iterator[Change]:
    """The inputs or the outputs, as `place` says."""
    old, new = (m.inputs if place.section == "input" else m.outputs for m in (before, after))
    old_names, new_names = [t.name for t in old], [t.name for t in new]
    if not (old and new):
        yield from compare(place, old_names or None, new_names or None)
        return
    pairs = pair_up([_given_name(t) for t in old], [_given_name(t) for t in new])
    for index, tensor in enumerate(old):
        at = replace(place, name=tensor.name)
        if index in pairs:
            successor = new[pairs[index]]
            yield from _compare_tensor(at, tensor, successor)
            yield from _compare_format(at, tensor.format, successor.format, (before, after))
        else:
            yield change(at, "removed", old=tensor_to_json(tensor), breaking=True)
    added = sorted(set(range(len(new))).difference(pairs.values()))
    for index in added:
        at, is_input = replace(place, name=new[index].name), place.section == "input"
        yield change(at, "added", new=tensor_to_json(new[index]), breaking=is_input)
    # Callers go by position too, so an output may only be added after the others.
    order = [*pairs.values(), *(added if place.section == "output" else ())]
    if order != sorted(order):
        yield change(place, "reordered", old_names, new_names, breaking=True)


def compare_preprocess(place: Change, old: Model, new: Model) -> Iterator[Change]:
    for name in {**old.preprocess, **new.preprocess}:
        at = replace(place, name=name)
        before, after = old.preprocess.get(name), new.preprocess.get(name)
        if before and after:
            for field in fields(Preprocess):
                yield from _compare_setting(at, field.name, before, after)
        else:
            yield from compare(at, before and to_json(before), after and to_json(after))


def _given_name(tensor: Tensor) -> str | None:
    return None if _NAMELESS.fullmatch(tensor.name) else tensor.name


def _compare_tensor(place: Change, old: Tensor, new: Tensor) -> Iterator[Change]:
    names = _given_name(old), _given_name(new)
    if None in names:
        yield from compare(replace(place, key="name"), *names)
    elif old.name != new.name:
        yield change(place, "renamed", *names, breaking=True)
    for key in (*_BREAKING_FACTS, *_OTHER_FACTS):
        facts = getattr(old, key), getattr(new, key)
        yield from compare(replace(place, key=key), *facts, breaking=key in _BREAKING_FACTS)
    bounds = old.upper_bound, new.upper_bound
    # A caller relies on an input taking as much as before, and on an output giving no more.
    needed, granted = bounds if place.section == "input" else bounds[::-1]
    exceeded = any(
        0 <= g < n or n < 0 <= g for n, g in zip(needed or (), granted or (), strict=False)
    )
    yield from compare(replace(place, key="upper_bound"), *bounds, breaking=exceeded)
    if old.quant and new.quant:
        yield from _compare_quant(place, _plain_axis(old.quant, old), _plain_axis(new.quant, new))
    else:
        quants = [tensor.quant and quant_to_json(tensor.quant) for tensor in (old, new)]
        yield from compare(replace(place, key="quant"), quants[0], quants[1])


def _compare_format(place: Change, old: str, new: str, models: Sequence[Model]) -> Iterator[Change]:
    """A compiler's report states FMT_ND. From a vendor's file, it means that none is named."""
    is_stated = not any("format" in model.info for model in models)
    before, after = (name if is_stated or name != "FMT_ND" else None for name in (old, new))
    return compare(replace(place, key="format"), before, after, breaking=True)


def _compare_quant(place: Change, old: Quant, new: Quant) -> Iterator[Change]:
    for key in ("scale", "zero_point"):
        yield from _compare_setting(place, key, old, new)
    # Where both say how they scale, None is a fact too: no axis, no blocks, no other scheme.
    both_stated = all(quant.scale or quant.scale_from or quant.scheme for quant in (old, new))
    for key in ("axis", "block_size", "scale_from", "zero_point_from", "scheme", "parameters"):
        before, after = (getattr(q, key) if getattr(q, key) != {} else None for q in (old, new))
        if both_stated and before != after:
            yield change(replace(place, key=key), "changed", before, after, breaking=True)
        else:
            yield from compare(replace(place, key=key), before, after, breaking=True)


def _plain_axis(quant: Quant, tensor: Tensor) -> Quant:
    """One spelling for an axis: counted from the front, and none for a single scale."""
    if quant.axis is None or quant.scheme:
        return quant
    if quant.scale and len(quant.scale) == 1:
        return replace(quant, axis=None, block_size=None)
    return replace(quant, axis=quant.axis % len(tensor.shape)) if tensor.shape else quant


def _compare_setting(place: Change, key: str, old: object, new: object) -> Iterator[Change]:
    before, after = getattr(old, key), getattr(new, key)
    if not (key in _ONE_OR_EACH and before and after and _effect(before) == _effect(after)):
        yield from compare(replace(place, key=key), before, after, breaking=True)


def _effect(values: Sequence[Any]) -> list[Any]:
    """Numbers as they act: reals as float32, and one for each channel as one for all."""
    acting = list(array("f", values) if isinstance(values[0], float) else values)
    return acting[:1] if len(set(acting)) == 1 else acting
