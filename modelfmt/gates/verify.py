"""`modelfmt.verify`: is this file what was written?"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from modelfmt.container import integrity
from modelfmt.errors import DamagedFileError, cause_in
from modelfmt.loading.container_store import ContainerStore
from modelfmt.loading.detection import open_store
from modelfmt.loading.meter import Meter, Progress
from modelfmt.loading.store import CheckedDigest, Store
from modelfmt.model.geometry import omits_row_padding
from modelfmt.vendors.registry import FORMATS
from modelfmt.wire.source import Location, display_name
from modelfmt.words import counted, listed


@dataclass(frozen=True, kw_only=True)
class Verification:
    file: str
    format: str | None
    """None where the file is too damaged to open."""
    checked: str
    """`every byte` of a container, or the `structure` of any other file."""
    digests: Sequence[CheckedDigest] = ()
    """Those that a vendor's file states, which were checked as well as its structure."""
    summary: str | None = None
    """What was checked, in words. None where the check could not be completed."""
    problems: Sequence[str] = ()
    warnings: Sequence[str] = ()

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> dict[str, Any]:
        lists = {"problems": list(self.problems), "warnings": list(self.warnings)}
        digests = [digest._asdict() for digest in self.digests]
        return {"file": self.file, "ok": self.ok, **vars(self), **lists, "digests": digests}


def verify(file: Location, *, progress: Progress | None = None) -> Verification:
    """Check every byte of a container, or a vendor's file's structure and stated digests.

    Damage is listed in the result. A file that cannot be judged at all raises, as for `open`.
    """
    try:
        store = open_store(file)
    except DamagedFileError as error:
        name = display_name(file)
        problem = error.cause if error.file == name else str(error)
        return Verification(file=name, format=None, checked="structure", problems=(problem,))
    with store:
        return verify_store(store, progress)


def verify_store(store: Store, progress: Progress | None = None) -> Verification:
    opened = Verification(
        file=store.source.name, format=store.format, checked="structure", warnings=store.warnings
    )
    if isinstance(store, ContainerStore):
        return _verify_container(store, opened, progress)
    sizes = {file.name: file.size for file in store.files().values() if file.size is not None}
    problems = [f"its data file {name!r} is missing" for name in store.files() if name not in sizes]
    try:
        digests = store.check_stated_digests(sizes, progress)
    except DamagedFileError as error:
        return replace(opened, problems=(*problems, cause_in(opened.file, error)))
    problems += [digest.mismatch() for digest in digests if not digest.ok]
    summary = None if len(sizes) < len(store.files()) else _summary(digests, sum(sizes.values()))
    return replace(opened, digests=tuple(digests), summary=summary, problems=tuple(problems))


def _verify_container(
    store: ContainerStore, result: Verification, progress: Progress | None
) -> Verification:
    container = store.container
    if (tail := store.source.size - container.header.file_length) > 0:
        warning = (
            f"{tail} bytes follow the container, as after an interrupted edit; "
            "readers ignore them, and the next edit cuts them"
        )
        result = replace(result, warnings=(warning,))
    try:
        integrity.check_structure(container)
        meter = Meter(integrity.bytes_to_check(container), progress)
        problems = tuple(integrity.find_damage(container, meter.advance))
    except DamagedFileError as error:
        return replace(result, problems=(error.cause,))
    for name in store.names:
        if any(map(omits_row_padding, store.model(name).inputs)):
            warning = (
                f"an input of {name!r} has the stride that release 1.0 gave it, without the "
                "padding of its rows; extract the program and pack it again"
            )
            result = replace(result, warnings=(*result.warnings, warning))
    summary = "every byte was checked"
    # Release 1.0 packed such a program without checking it, and a container does not say who did.
    held = {file.format for file in container.metadata.files}
    if titles := [f.title for f in FORMATS if f.always_has_digests and f.name in held]:
        summary += f" against what was packed, not against the {listed(titles)} file's own digests"
    return replace(result, checked="every byte", summary=summary, problems=problems)


def _summary(digests: Sequence[CheckedDigest], total_bytes: int) -> str:
    if not digests:
        return "no digests cover its bytes, so only the structure could be checked"
    covered = 0
    ends: dict[str, int] = {}  # how far each file has been counted, since ranges may overlap
    for file, start, end in sorted((d.file, d.offset, d.offset + d.size) for d in digests):
        counted_to = ends.get(file, 0)
        ends[file] = max(counted_to, end)
        covered += ends[file] - max(counted_to, start)
    counts = Counter(digest.algorithm for digest in digests)
    kinds = listed([counted(count, f"{algorithm} digest") for algorithm, count in counts.items()])
    return f"the structure was checked, and {kinds} covering {covered:,} of {total_bytes:,} bytes"
