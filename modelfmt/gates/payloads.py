"""Which weights and which files differ. None of that breaks a caller."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from modelfmt.gates.changes import Change, change, compare
from modelfmt.loading.store import Store, WeightTable
from modelfmt.model.contents import Weight


def compare_weights(old: Store, new: Store, old_model: str, new_model: str) -> Iterator[Change]:
    before, after = old.weights(old_model), new.weights(new_model)
    place = Change(model=old_model, section="weights")
    if not (before and after):
        yield from compare(replace(place, key="count"), len(before) or None, len(after) or None)
        return
    for name in dict.fromkeys([*before, *after]):
        if name not in after:
            yield change(replace(place, name=name), "removed", old=_described(before[name]))
        elif name not in before:
            yield change(replace(place, name=name), "added", new=_described(after[name]))
        else:
            same_bytes = _is_same_range(old, before[name], new, after[name])
            yield from _compare_weight(place, name, before, after, same_bytes)


def _described(weight: Weight) -> dict[str, Any]:
    return {"dtype": weight.tensor.dtype, "shape": weight.tensor.shape, "size": weight.size}


def _is_same_range(old: Store, before: Weight, new: Store, after: Weight) -> bool:
    """Whether two weights lie at one place in equal files, so that neither has to be read."""
    if before.offset is None or (before.offset, before.size) != (after.offset, after.size):
        return False
    if before.file is None or after.file is None:
        return False
    return old.file(before.file).size == new.file(after.file).size and (
        old.file_digest(before.file) == new.file_digest(after.file)
    )


def _compare_weight(
    place: Change, name: str, old: WeightTable, new: WeightTable, same_bytes: bool
) -> Iterator[Change]:
    before, after = _described(old[name]), _described(new[name])
    for key in ("dtype", "shape"):
        if before[key] != after[key]:
            yield from compare(replace(place, name=name, key=key), before[key], after[key])
            if None not in (before[key], after[key]):
                return
    if same_bytes:
        return
    old_digest, new_digest = old.digest(name), new.digest(name)
    if old_digest is None or new_digest is None:
        yield change(replace(place, name=name), "unreadable")
    elif old_digest != new_digest:
        at = replace(place, name=name, key="digest")
        yield change(at, "changed", old_digest.hex(), new_digest.hex())


def compare_files(old: Store, new: Store, models: Iterable[tuple[str, str]]) -> Iterator[Change]:
    """Two models' programs are compared whatever their names, and any other file by its name."""
    before, after = old.files(), new.files()
    place = Change(section="files")
    if not (before and after):
        yield from compare(replace(place, key="count"), len(before) or None, len(after) or None)
        return
    programs = ((old.program(old_model), new.program(new_model)) for old_model, new_model in models)
    pairs = list(dict.fromkeys((a.name, b.name) for a, b in programs if a and b))
    old_programs, new_programs = {a for a, _ in pairs}, {b for _, b in pairs}
    old_rest = [name for name in before if name not in old_programs]
    new_rest = dict.fromkeys(name for name in after if name not in new_programs)
    for name in old_rest:
        if name in new_rest:
            pairs.append((name, name))
            del new_rest[name]
        else:
            yield change(replace(place, name=name), "removed", old={"size": before[name].size})
    for name in new_rest:
        yield change(replace(place, name=name), "added", new={"size": after[name].size})
    for old_name, new_name in pairs:
        old_file, new_file = before[old_name], after[new_name]
        if old_file.size != new_file.size:
            at = replace(place, name=old_name, key="size")
            yield from compare(at, old_file.size, new_file.size)
        else:
            at = replace(place, name=old_name, key="digest")
            yield from compare(at, old.file_digest(old_name), new.file_digest(new_name))
