"""The files inside a program, such as the models of a bundle, as users see them.

They are listed and extracted like the other files. The gates and `pack` look only at the program,
whose bytes they are.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from modelfmt.errors import SpecError
from modelfmt.loading.store import Store
from modelfmt.model.contents import MEMBER, Member, StoredFile
from modelfmt.model.names import check_file_names, folders_of, name_on_disk
from modelfmt.wire.source import Extent

_FOLDER_SUFFIX = ".members"


class MemberLocation(NamedTuple):
    """A range of one of a store's files. Its fields are the arguments of `Store.range_blocks`."""

    file: str
    extent: Extent


def files_and_members(store: Store, model: str | None = None) -> dict[str, StoredFile]:
    """Return what `store.files` does, followed by the members of those files."""
    files = dict(store.files(model))
    if not any(map(store.members, files)):
        return files
    for name, (outer, member) in _by_listed_name(store).items():
        if outer in files:
            start = files[outer].offset
            files[name] = StoredFile(
                name=name,
                role=MEMBER,
                format=member.format,
                size=member.size,
                offset=None if start is None else start + member.offset,
                _read=partial(_read, store, _location(outer, member)),
            )
    return files


def located_members(store: Store) -> dict[str, MemberLocation]:
    """Return where each member lies, by the name under which it is listed."""
    return {name: _location(*found) for name, found in _by_listed_name(store).items()}


def _by_listed_name(store: Store) -> dict[str, tuple[str, Member]]:
    """Return each member with its file. If any names clash, each file's members get a folder."""
    files = store.files()
    found = [(file, member) for file in files for member in store.members(file)]
    try:
        if found:
            check_file_names([*files, *(member.name for _, member in found)])
    except SpecError:
        suffix = _free_suffix(files)
        return {f"{file}{suffix}/{member.name}": (file, member) for file, member in found}
    return {member.name: (file, member) for file, member in found}


def _free_suffix(files: Collection[str]) -> str:
    """Return a suffix that turns the name of any of these files into that of a new folder."""
    taken = {name_on_disk(name) for file in files for name in (file, *folders_of(file))}
    suffix = _FOLDER_SUFFIX
    while any(name_on_disk(file + suffix) in taken for file in files):
        suffix += "_"
    return suffix


def _location(file: str, member: Member) -> MemberLocation:
    return MemberLocation(file, Extent(member.offset, member.size))


def _read(store: Store, location: MemberLocation) -> memoryview:
    outer, extent = store.file(location.file), location.extent
    if outer.offset is not None and store.source.may_map:
        return outer.read()[extent.offset : extent.end]
    return memoryview(b"".join(store.range_blocks(*location)))
