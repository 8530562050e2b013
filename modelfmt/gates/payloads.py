"""Which weights and which files differ. None of that breaks a caller."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from modelfmt.container.digests import digest_of_blocks
from modelfmt.errors import naming
from modelfmt.gates.changes import Change, change, compare
from modelfmt.gates.opening import weight_digest
from modelfmt.loading.store import FileFacts, Store


class _Weights:
    def __init__(self, store: Store, model: str) -> None:
        self._store = store
        with naming(store.source.name):
            self._table = store.weights(model)
            self.facts = {name: self._table.facts(row) for name, row in self._table.rows().items()}

    def described(self, name: str) -> dict[str, Any]:
        kind, size, _, _ = self.facts[name]
        return {"dtype": kind.dtype, "shape": kind.shape, "size": size}

    def digest(self, name: str) -> bytes | None:
        return weight_digest(self._store, self._table, name)


def compare_weights(old: Store, new: Store, old_model: str, new_model: str) -> Iterator[Change]:
    before, after = _Weights(old, old_model), _Weights(new, new_model)
    place = Change(model=old_model, section="weights")
    if not (before.facts and after.facts):
        counts = len(before.facts) or None, len(after.facts) or None
        yield from compare(replace(place, key="count"), *counts)
        return
    for name in {**before.facts, **after.facts}:
        if name not in after.facts:
            yield change(replace(place, name=name), "removed", old=before.described(name))
        elif name not in before.facts:
            yield change(replace(place, name=name), "added", new=after.described(name))
        else:
            yield from _compare_weight(place, name, before, after)


def _compare_weight(place: Change, name: str, old: _Weights, new: _Weights) -> Iterator[Change]:
    before, after = old.described(name), new.described(name)
    for key in ("dtype", "shape"):
        if before[key] != after[key]:
            yield from compare(replace(place, name=name, key=key), before[key], after[key])
            if None not in (before[key], after[key]):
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
            yield from compare(at, _digest(old, old_file), _digest(new, new_file))


def _digest(store: Store, file: FileFacts) -> str:
    return file.digest or digest_of_blocks(store.file_blocks(file.name)).hex()
