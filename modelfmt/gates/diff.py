"""`modelfmt.diff`: what changed, and would a caller of the old file break?"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from modelfmt.gates.changes import (
    UNCOMPARED_KINDS,
    Change,
    change,
    compare,
    compare_maps,
    identical,
)
from modelfmt.gates.interfaces import compare_preprocess, compare_tensors, pair_up
from modelfmt.gates.opening import chips, open_verified
from modelfmt.gates.payloads import compare_files, compare_weights
from modelfmt.limits import MAX_LITERAL_CHARS
from modelfmt.loading.store import Progress, Store
from modelfmt.model.build_options import as_json
from modelfmt.model.memory import PARTS
from modelfmt.model.model import Model
from modelfmt.report.sections import SECTIONS, quant_to_json
from modelfmt.wire.locations import Location


@dataclass(frozen=True, kw_only=True)
class Diff:
    old: str
    new: str
    changes: Sequence[Change]
    not_compared: Sequence[Change]
    """Facts that are known on one side only, and weights that cannot be read."""

    @property
    def breaking(self) -> Sequence[Change]:
        return tuple(change for change in self.changes if change.breaking)

    @property
    def ok(self) -> bool:
        return not self.breaking

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "old": self.old,
            "new": self.new,
            "changes": [change.to_json() for change in self.changes],
            "not_compared": [fact.to_json() for fact in self.not_compared],
        }


def diff(old: Location, new: Location, *, progress: Progress | None = None) -> Diff:
    """Compare two files of any formats, or saved reports. It is `ok` where no caller would break.

    A file that is damaged or cannot be read raises, as for `open`.
    """
    with open_verified(old, progress) as before, open_verified(new, progress) as after:
        found = list(_compare_stores(before, after))
    return Diff(
        old=before.name,
        new=after.name,
        changes=tuple(entry for entry in found if entry.kind not in UNCOMPARED_KINDS),
        not_compared=tuple(entry for entry in found if entry.kind in UNCOMPARED_KINDS),
    )


def _compare_stores(old: Store, new: Store) -> Iterator[Change]:
    positions = pair_up(old.names, new.names)
    if len(old.names) > 1 or len(new.names) > 1:
        yield from _compare_names(old.names, new.names, positions)
    yield from _compare_overviews(old, new)
    pairs = [(old.names[before], new.names[after]) for before, after in positions.items()]
    for old_name, new_name in pairs:
        before, after = old.model(old_name), new.model(new_name)
        for section, comparison in _COMPARISONS.items():
            yield from comparison(Change(model=old_name, section=section), before, after)
        yield from compare(Change(model=old_name, section="device"), before.device, after.device)
        yield from compare_weights(old, new, old_name, new_name)
    yield from compare_files(old, new, pairs)


def _compare_names(
    old: Sequence[str], new: Sequence[str], positions: Mapping[int, int]
) -> Iterator[Change]:
    place = Change(section="models")
    for index, name in enumerate(old):
        if index not in positions:
            yield change(replace(place, name=name), "removed", breaking=True)
        elif name != (successor := new[positions[index]]):
            yield change(replace(place, name=name), "renamed", name, successor, breaking=True)
    order = list(positions.values())
    for index in sorted(set(range(len(new))).difference(order)):
        yield change(replace(place, name=new[index]), "added")
    if order != sorted(order):
        yield change(place, "reordered", old, new, breaking=True)
    if positions.get(0) != 0:
        yield change(replace(place, key="default"), "changed", old[0], new[0], breaking=True)


def _compare_overviews(old: Store, new: Store) -> Iterator[Change]:
    """What files of several models say of themselves as a whole."""
    for section, comparison in _COMPARISONS.items():
        place = Change(section=section)
        before, after = (
            overview.model if overview and section in overview.sections else None
            for overview in (old.overview, new.overview)
        )
        if before and after:
            yield from comparison(place, before, after)
        elif before or after:
            yield change(place, "only_old" if before else "only_new")


def _compare_info(place: Change, old: Model, new: Model) -> Iterator[Change]:
    targets = old.info.get("target"), new.info.get("target")
    other_chips = chips(targets[0]) != chips(targets[1])
    yield from compare(replace(place, key="target"), *targets, breaking=other_chips)
    before, after = (
        {key: value for key, value in model.info.items() if key not in ("target", "build_option")}
        for model in (old, new)
    )
    yield from compare_maps(place, before, after)
    yield from _compare_options(replace(place, section="build_options"), old, new)


def _compare_options(place: Change, old: Model, new: Model) -> Iterable[Change]:
    """Key by key, unless they have no keys, or differ in more than anyone would read."""
    literals = old.info.get("build_option"), new.info.get("build_option")
    if identical(*literals) or old.build_options is None or new.build_options is None:
        return compare(place, *literals)
    before, after = as_json(old.build_options), as_json(new.build_options)
    same = {key for key in before.keys() & after.keys() if identical(before[key], after[key])}
    before, after = ({k: v for k, v in side.items() if k not in same} for side in (before, after))
    changes: list[Change] = []
    chars = len(json.dumps([before, after]))
    found = compare_maps(place, before, after, complete=True)
    while chars <= MAX_LITERAL_CHARS:
        if (difference := next(found, None)) is None:
            return changes
        changes.append(difference)
        chars += len(difference.key or "")  # which repeats the keys of the maps around it
    return compare(place, *literals)


def _compare_quant_info(place: Change, old: Model, new: Model) -> Iterator[Change]:
    """Of inner tensors: that of an input or output is compared with it."""
    outer = {t.name for model in (old, new) for t in model.inputs + model.outputs}
    before, after = (
        {name: quant for name, quant in model.quant_info.items() if name not in outer}
        for model in (old, new)
    )
    if not (before and after):
        yield from compare(replace(place, key="count"), len(before) or None, len(after) or None)
    else:
        for name in (name for name in {**before, **after} if before.get(name) != after.get(name)):
            kind = "added" if name not in before else "removed" if name not in after else "changed"
            quants = [
                quant and quant_to_json(quant) for quant in (before.get(name), after.get(name))
            ]
            yield change(replace(place, name=name), kind, quants[0], quants[1])
    foreign = old.vendor_quant_info, new.vendor_quant_info
    place = replace(place, section="vendor_quant_info")
    if isinstance(foreign[0], Mapping) and isinstance(foreign[1], Mapping):
        # Whatever its form, what stands under an input's or output's name is its quantization.
        for name in {**foreign[0], **foreign[1]}:
            entries = foreign[0].get(name), foreign[1].get(name)
            yield from compare(replace(place, name=name), *entries, breaking=name in outer)
    else:
        yield from compare(place, *foreign)


def _compare_memory(place: Change, old: Model, new: Model) -> Iterator[Change]:
    for key in ("total", *PARTS):
        figures = getattr(old.mem_usage, key), getattr(new.mem_usage, key)
        yield from compare(replace(place, key=key), *figures)


def _compare_calibration(place: Change, old: Model, new: Model) -> Iterator[Change]:
    before, after = (SECTIONS["calibration"].render(model) for model in (old, new))
    return compare_maps(place, before, after) if before and after else compare(place, before, after)


def _compare_profiles(place: Change, old: Model, new: Model) -> Iterator[Change]:
    """Their totals; `profile compare` goes into the layers."""
    before, after = ([p.total_us for p in model.profiles] or None for model in (old, new))
    return compare(replace(place, key="total_us"), before, after)


_COMPARISONS: dict[str, Callable[[Change, Model, Model], Iterator[Change]]] = {
    "input": compare_tensors,
    "output": compare_tensors,
    "preprocess": compare_preprocess,
    "info": _compare_info,
    "mem_usage": _compare_memory,
    "quant_info": _compare_quant_info,
    "calibration": _compare_calibration,
    "profiles": _compare_profiles,
}
