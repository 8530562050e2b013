"""The changes to the files that make up a model, and to the labels in them.

A file that differs never breaks a caller by itself. Labels that are reordered or lost do, since a
caller would give a class the wrong name, or none. A saved report lists its files without holding
them, and has their digests only if it describes a container.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache, partial
from itertools import product
from typing import NamedTuple

from modelfmt.container.workers import digest
from modelfmt.errors import ModelError, SpecError, describe_error, warn
from modelfmt.gates.changes import Address, Change
from modelfmt.gates.verify import is_remote
from modelfmt.loading.labels import (
    AssociatedFile,
    appended_labels,
    associated_files,
    attachments,
    parse_labels,
    stored_labels,
)
from modelfmt.loading.revision import RevisedStore, StoredSource
from modelfmt.loading.store import REPORT, Store
from modelfmt.model.contents import MEMBER, Member, StoredFile
from modelfmt.model.model import PREPROCESS_FROM, Model, changed
from modelfmt.report.spec import listed_files
from modelfmt.vendors import registry
from modelfmt.wire import text
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import Extent, RangeSource, Source

_IN_INFO = "info.labels"  # Labels that a program states go by this name, as if it were a file.
_ENCODINGS, _LINE_ENDS = ("utf-8", "utf-8-sig", "utf-16", "gb18030"), ("\n", "\r\n")


def with_listed_files(store: Store) -> Store:
    """If the store is a saved report, give it the files that it lists. Otherwise return it."""
    if store.format != REPORT:
        return store
    document = text.parse_json(text.decode_source(store.source))
    try:
        return _ListingStore(store, listed_files(document))
    except SpecError as error:  # Release 1.0 ignored this key, so a spec may use it otherwise.
        problem = describe_error(error)
        warn(f"{store.name}: files is ignored, since it is not as in a report: {problem}")
        return store


class _ListingStore(RevisedStore):
    """A saved report, whose files have names, roles and sizes, but cannot be read."""

    def __init__(self, report: Store, lists: Mapping[str | None, Sequence[StoredFile]]) -> None:
        super().__init__(report, {})
        # As in any store, the members of a program are compared only as a part of it.
        self._lists = {key: [f for f in files if f.role != MEMBER] for key, files in lists.items()}

    def files(self, model: str | None = None) -> Mapping[str, StoredFile]:
        if model is None:
            return {file.name: file for files in self._lists.values() for file in files}
        return {file.name: file for file in self._lists.get(model, self._lists[None])}


def compare_files(old: Store, new: Store, models: Iterable[tuple[str, str]]) -> Iterator[Change]:
    """Compare the programs of paired models, whatever their names, and other files by name."""
    before, after = old.files(), new.files()
    at = Address(None, "files")
    if not (before and after):
        yield from at.with_key("count").compare(len(before) or None, len(after) or None)
        return
    programs = ((old.program(old_model), new.program(new_model)) for old_model, new_model in models)
    pairs = list(dict.fromkeys((a.name, b.name) for a, b in programs if a and b))
    old_programs, new_programs = {a for a, _ in pairs}, {b for _, b in pairs}
    old_others = {name: file for name, file in before.items() if name not in old_programs}
    new_others = {name: file for name, file in after.items() if name not in new_programs}
    for name, file in old_others.items():
        if new_others.pop(name, None):
            pairs.append((name, name))
        else:
            yield at.with_name(name).change("removed", old={"size": file.size})
    for name, file in new_others.items():
        yield at.with_name(name).change("added", new={"size": file.size})
    for old_name, new_name in pairs:
        old_size, new_size = before[old_name].size, after[new_name].size
        if old_size != new_size:
            yield from at.with_name(old_name).with_key("size").compare(old_size, new_size)
        else:
            here = at.with_name(old_name).with_key("digest")
            yield from _compare_digests(here, old, new, old_name, new_name)


def _compare_digests(
    at: Address, old: Store, new: Store, old_name: str, new_name: str
) -> Iterator[Change]:
    old_has, new_has = _has_digest(old, old_name), _has_digest(new, new_name)
    if old_has and new_has:
        yield from at.compare(old.file_digest(old_name), new.file_digest(new_name))
    elif old_has or new_has:
        yield at.change("only_old" if old_has else "only_new")
    else:
        yield at.change("unreadable")


def _has_digest(store: Store, name: str) -> bool:
    return store.format != REPORT or store.file(name).digest is not None


def without_unseen_preprocess(
    old: Store, new: Store, before: Model, after: Model
) -> tuple[Model, Model]:
    """Return both models, without any preprocessing from metadata that only one side has read.

    Release 1.0 read no metadata, so its containers and reports have only a spec's preprocessing.
    The spec may disagree with the metadata though the program is the same. So the metadata's
    preprocessing is kept only if the programs are known to differ.
    """

    def is_unseen(model: Model, by: Model) -> bool:
        return PREPROCESS_FROM in model.info and bool(by.preprocess) and "metadata" not in by.info

    in_old, in_new = is_unseen(before, by=after), is_unseen(after, by=before)
    if not (in_old or in_new) or _programs_differ(old, new, before.name, after.name):
        return before, after
    if in_old:
        return changed(before, preprocess={}), after
    return before, changed(after, preprocess={})


def _programs_differ(old: Store, new: Store, old_model: str, new_model: str) -> bool | None:
    """Return whether two models have different programs, or None if that cannot be told."""
    before, after = old.program(old_model), new.program(new_model)
    if before is None or after is None:
        return None
    if before.size != after.size:
        return True
    if _has_digest(old, before.name) and _has_digest(new, after.name):
        return old.file_digest(before.name) != new.file_digest(after.name)
    return None


# Labels


class _LabelFile(NamedTuple):
    name: str
    source: str | None
    """Its text, or None if that is not at hand, as in a report."""
    listing: StoredFile | None
    """None if it is in the ZIP that follows a program, or in the model's info."""


class LabelFinder:
    """Finds the labels of a file's models. What many models share is read once."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.lists_files = bool(store.files())
        self._attached = [file for file in attachments(store) if file.role == "labels"]
        self._read_stored = cache(stored_labels)
        self._read_appended = cache(partial(_read_appended, store))

    def listed(self, model: str) -> dict[str, _LabelFile]:
        """Return the files of the role `labels` that serve a model, and the labels in its info."""
        own = [file for file in self.store.files(model).values() if file.role == "labels"]
        files = (*own, *self._attached)
        sources = {} if self.store.format == REPORT else dict(self._read_stored(files))
        found = {file.name: _LabelFile(file.name, sources.get(file.name), file) for file in files}
        if isinstance(names := self.store.outline(model).info.get("labels"), list | tuple):
            found[_IN_INFO] = _LabelFile(_IN_INFO, "\n".join(map(str, names)), None)
        return found

    def appended(self, model: str) -> dict[str, _LabelFile] | None:
        """Return the labels that follow a model's program, or None if they cannot be seen."""
        program, is_report = self.store.program(model), self.store.format == REPORT
        if program is None:
            return None if is_report else {}
        format_ = registry.by_name(program.format)
        if not (format_.may_append_labels or format_.holds_models):
            return {}
        if is_report or (program.offset is None and is_remote(self.store)):
            return None
        member = None
        if format_.holds_models:
            own = self.store.outline(model).info.get(MEMBER)
            member = next((m for m in self.store.members(program.name) if m.name == own), None)
            if member is None or not registry.by_name(member.format).may_append_labels:
                return None
        sources = self._read_appended(program, member)
        return {name: _LabelFile(name, source, None) for name, source in sources.items()}


def compare_labels(
    old: LabelFinder, new: LabelFinder, old_model: str, new_model: str
) -> Iterator[Change]:
    """Yield the changes to a model's labels, wherever each file keeps them."""
    before, after = old.listed(old_model), new.listed(new_model)
    shows_old = shows_new = True
    # Equal programs have equal labels appended. Those matter only if a listed file came or went.
    has_same_names = before.keys() == after.keys()
    if not (has_same_names and _same_program(old.store, new.store, old_model, new_model)):
        old_appended, new_appended = old.appended(old_model), new.appended(new_model)
        shows_old, shows_new = old_appended is not None, new_appended is not None
        before, after = (old_appended or {}) | before, (new_appended or {}) | after
    at = Address(old_model, "labels")
    unclaimed = {name: file for name, file in after.items() if name not in before}
    for name, was in before.items():
        if now := after.get(name) or _claim_successor(was, unclaimed):
            yield from _compare_label_files(at.with_name(name), was, now)
        elif shows_new or (was.listing and new.lists_files):
            yield at.with_name(name).change("removed", breaking=True)
        else:
            yield _not_compared(old_model, name, "only_old")
    for name, now in unclaimed.items():
        if shows_old or (now.listing and old.lists_files):
            yield at.with_name(name).change("added")
        else:
            yield _not_compared(old_model, name, "only_new")


def _same_program(old: Store, new: Store, old_model: str, new_model: str) -> bool:
    return _programs_differ(old, new, old_model, new_model) is False


def _read_appended(store: Store, program: StoredFile, member: Member | None) -> dict[str, str]:
    """Return the labels appended to a program, or to its `member` if one is given."""
    try:
        with closing(StoredSource(store, {}, program)) as whole:
            source: Source = whole
            if member:
                source = RangeSource(whole, Extent(member.offset, member.size), member.name)
            associated = _associated_files(Bundle(source), (member or program).format)
            return appended_labels(source, associated)
    except ModelError as error:  # No caller can read them either, so they count as absent.
        warn(f"{store.name}: the labels in its program cannot be read: {error.cause}")
        return {}


def _associated_files(bundle: Bundle, format_name: str | None) -> list[AssociatedFile]:
    """Return the files that a program names. A container may not have stored their list."""
    try:
        found = registry.read(registry.by_name(format_name), bundle)
    except ModelError:  # Only a spec describes it, but a ZIP may still follow it.
        return []
    return [file for submodel in found.submodels for file in associated_files(submodel.model)]


def _claim_successor(old: _LabelFile, unclaimed: dict[str, _LabelFile]) -> _LabelFile | None:
    """Take from `unclaimed` the file that replaces `old`, preferring one that keeps its labels."""

    def breaks(name: str) -> bool:
        changes = _compare_label_files(Address(None, "labels"), old, unclaimed[name])
        return any(change.breaking for change in changes)

    return unclaimed.pop(min(unclaimed, key=breaks)) if unclaimed else None


def _not_compared(model: str | None, name: str, kind: str) -> Change:
    return Address(model, "files", name, "labels").change(kind)


def _compare_label_files(at: Address, old: _LabelFile, new: _LabelFile) -> Iterator[Change]:
    old_digest, new_digest = (file.listing.digest if file.listing else None for file in (old, new))
    if old.source is not None and new.source is not None:
        if old.source != new.source:
            before, after = parse_labels(old.name, old.source), parse_labels(new.name, new.source)
            yield from _compare_names(at, before.by_index, after.by_index)
    elif (old.source is None and not old_digest) or (new.source is None and not new_digest):
        yield _not_compared(at.model, old.name, "unreadable")
    elif old_digest != new_digest and not _digest_shows_all_kept(old, new):
        # The labels differ, and nothing shows that they are still in order.
        yield at.with_key("digest").change("changed", old_digest, new_digest, breaking=True)


def _digest_shows_all_kept(old: _LabelFile, new: _LabelFile) -> bool:
    """Return whether one side's digest is that of the other's text, saved in some usual way.

    The old digest need only match the start of the new text, since labels may have been appended.
    """
    if new.source is not None and old.listing:
        starts = (data[: old.listing.size] for data in _ways_to_save(new.source))
        return any(digest(data).hex() == old.listing.digest for data in starts)
    if old.source is not None and new.listing:
        return any(digest(data).hex() == new.listing.digest for data in _ways_to_save(old.source))
    return False


def _ways_to_save(source: str) -> Iterator[bytes]:
    plain = source.replace("\r\n", "\n")
    endings = {plain, plain.rstrip("\n"), plain.rstrip("\n") + "\n"}
    for whole, line_end, encoding in product(endings, _LINE_ENDS, _ENCODINGS):
        yield whole.replace("\n", line_end).encode(encoding, "replace")


def _compare_names(at: Address, old: Mapping[int, str], new: Mapping[int, str]) -> Iterator[Change]:
    """Yield one change for each kind of difference, with the old and new names by index."""
    differing = [index for index in sorted({*old, *new}) if old.get(index) != new.get(index)]
    # A name may stand for two classes, so it has moved only if it has come to a new index.
    arrivals = {
        new[index].casefold()
        for index in differing
        if index in new and new[index].casefold() != old.get(index, "").casefold()
    }
    by_kind: dict[str, list[int]] = {"reordered": [], "removed": [], "renamed": [], "added": []}
    for index in differing:
        if index not in old:
            kind = "added"
        elif old[index].casefold() in arrivals:
            kind = "reordered"
        elif old[index].casefold() == new.get(index, "").casefold():
            kind = "renamed"
        else:  # Likeness proves nothing: "cat" is as near to "car" as to a corrected spelling.
            kind = "removed"
        by_kind[kind].append(index)
    for kind, indices in by_kind.items():
        if indices:
            before, after = ({str(i): side.get(i) for i in indices} for side in (old, new))
            yield at.change(kind, before, after, breaking=kind in ("reordered", "removed"))
