"""`modelfmt.diff`: what changed between two files, and would a caller of the old one break?

This module pairs up the files' models, and compares their weights, a change to which never breaks a
caller. The descriptions of each pair are compared in `changes`, their operators and accelerators in
`operators`, and their files and labels in `files`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from modelfmt.gates.changes import Address, Change, compare_section, pair_up, section_keys
from modelfmt.gates.files import (
    LabelFinder,
    compare_files,
    compare_labels,
    with_listed_files,
    without_unseen_preprocess,
)
from modelfmt.gates.operators import (
    compare_accelerators,
    compare_added_models,
    compare_computations,
    with_operators,
)
from modelfmt.gates.verify import open_verified, with_build_info
from modelfmt.loading.store import Progress, Store
from modelfmt.model.contents import Weight
from modelfmt.model.values import result_to_json
from modelfmt.wire.locations import Location

_UNCOMPARED_KINDS = ("only_old", "only_new", "unreadable")


@dataclass(frozen=True, kw_only=True)
class Diff:
    """The result of `diff`. It is true if no change would break a caller.

    Attributes:
        old: The name of the old file.
        new: The name of the new file.
        changes: Every difference that was found.
        not_compared: The facts that only one file knows, and those that cannot be read.
    """

    old: str
    new: str
    changes: Sequence[Change]
    not_compared: Sequence[Change]

    @property
    def breaking(self) -> Sequence[Change]:
        """The changes that would break a caller of the old file."""
        return tuple(change for change in self.changes if change.breaking)

    @property
    def ok(self) -> bool:
        """Whether no change would break a caller of the old file."""
        return not self.breaking

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> dict[str, Any]:
        """Convert the result to JSON.

        Returns:
            What `modelfmt diff --json` prints.
        """
        return result_to_json(self, "ok")


def diff(old: Location, new: Location, *, progress: Progress | None = None) -> Diff:
    """Compare two model files of any formats, or saved reports.

    Args:
        old: The path or URL of the file that callers use now.
        new: The path or URL of the file that is to replace it.
        progress: Called with the bytes done and the total, while each file is verified.

    Returns:
        The changes, and whether any of them would break a caller.

    Raises:
        DamagedFileError: A file is truncated or altered.
        UnsupportedFileError: A file is not in a format that this release reads.
        SpecError: A saved report breaks a rule.
        OSError: A file cannot be read.
    """
    with open_verified(old, progress) as before, open_verified(new, progress) as after:
        stores = with_operators(with_listed_files(before), with_listed_files(after))
        found = list(_compare_stores(*stores))
    return Diff(
        old=before.name,
        new=after.name,
        changes=tuple(entry for entry in found if entry.kind not in _UNCOMPARED_KINDS),
        not_compared=tuple(entry for entry in found if entry.kind in _UNCOMPARED_KINDS),
    )


def _compare_stores(old: Store, new: Store) -> Iterator[Change]:
    positions = pair_up(old.names, new.names)
    if len(old.names) > 1 or len(new.names) > 1:
        yield from _compare_model_names(old.names, new.names, positions)
    yield from _compare_overviews(old, new)
    pairs = [(old.names[before], new.names[after]) for before, after in positions.items()]
    old_labels, new_labels = LabelFinder(old), LabelFinder(new)
    for old_name, new_name in pairs:
        before, after = old.model(old_name), new.model(new_name)
        # If one model lacks a target, its file may state one for the whole build.
        if ("target" in before.info) != ("target" in after.info):
            before, after = with_build_info(old, before), with_build_info(new, after)
        before, after = without_unseen_preprocess(old, new, before, after)
        yield from compare_accelerators(old, new, old_name, new_name)
        for key in section_keys():
            yield from compare_section(Address(old_name, key), before, after)
        yield from Address(old_name, "device").compare(before.device, after.device)
        yield from compare_labels(old_labels, new_labels, old_name, new_name)
        yield from compare_computations(old, new, old_name, new_name)
        yield from _compare_weights(old, new, old_name, new_name)
    # A runtime loads a program whole, so a model that is added to one can break the others.
    kept = {name for _, name in pairs}
    programs = {new.program(name) for name in kept} - {None}
    added = [name for name in new.names if name not in kept and new.program(name) in programs]
    yield from compare_added_models(old, new, added)
    yield from compare_files(old, new, pairs)


def _compare_model_names(
    old: Sequence[str], new: Sequence[str], positions: Mapping[int, int]
) -> Iterator[Change]:
    """Compare names, positions and the default, since a caller may find a model by any of them."""
    at = Address(None, "models")
    for index, name in enumerate(old):
        if index not in positions:
            yield at.with_name(name).change("removed", breaking=True)
        elif name != (successor := new[positions[index]]):
            yield at.with_name(name).change("renamed", name, successor, breaking=True)
    order = list(positions.values())
    for index in sorted(set(range(len(new))).difference(order)):
        yield at.with_name(new[index]).change("added")
    if order != sorted(order):
        yield at.change("reordered", old, new, breaking=True)
    if positions.get(0) != 0:
        yield at.with_key("default").change("changed", old[0], new[0], breaking=True)


def _compare_overviews(old: Store, new: Store) -> Iterator[Change]:
    """Compare what files of several models say of themselves as a whole."""
    for key in section_keys():
        before, after = (
            overview.model if overview and key in overview.sections else None
            for overview in (old.overview, new.overview)
        )
        if before and after:
            yield from compare_section(Address(None, key), before, after)
        elif before or after:
            yield Address(None, key).change("only_old" if before else "only_new")


def _compare_weights(old: Store, new: Store, old_model: str, new_model: str) -> Iterator[Change]:
    before, after = old.weights(old_model), new.weights(new_model)
    if not (before and after):
        at = Address(old_model, "weights", key="count")
        yield from at.compare(len(before) or None, len(after) or None)
        return
    for name in dict.fromkeys([*before, *after]):
        at = Address(old_model, "weights", name)
        if name not in after:
            yield at.change("removed", old=_weight_to_json(before[name]))
        elif name not in before:
            yield at.change("added", new=_weight_to_json(after[name]))
        else:
            was, now = before[name], after[name]
            changes = list(_compare_dtype_and_shape(at, was, now))
            yield from changes
            # If those differ, the bytes are not worth reading.
            if all(c.kind != "changed" for c in changes) and not _same_range(old, was, new, now):
                yield from _compare_digests(at, before.digest(name), after.digest(name))


def _weight_to_json(weight: Weight) -> dict[str, Any]:
    return {"dtype": weight.tensor.dtype, "shape": weight.tensor.shape, "size": weight.size}


def _compare_dtype_and_shape(at: Address, old: Weight, new: Weight) -> Iterator[Change]:
    """Compare the dtypes, and then the shapes unless the dtypes are known to differ."""
    for key in ("dtype", "shape"):
        before, after = getattr(old.tensor, key), getattr(new.tensor, key)
        if before != after:
            yield from at.with_key(key).compare(before, after)
            if None not in (before, after):
                return


def _same_range(old: Store, before: Weight, new: Store, after: Weight) -> bool:
    """Return whether two weights are the same range of equal files, and so need not be read."""
    if before.offset is None or (before.offset, before.size) != (after.offset, after.size):
        return False
    if before.file is None or after.file is None:
        return False
    is_same_size = old.file(before.file).size == new.file(after.file).size
    return is_same_size and old.file_digest(before.file) == new.file_digest(after.file)


def _compare_digests(at: Address, old: bytes | None, new: bytes | None) -> Iterator[Change]:
    if old is None or new is None:
        yield at.change("unreadable")
    elif old != new:
        yield at.with_key("digest").change("changed", old.hex(), new.hex())
