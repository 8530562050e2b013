"""Rules for the names of tensors and of files."""

from __future__ import annotations

import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from modelfmt.errors import DamagedFileError, SpecError, UnsupportedFileError
from modelfmt.limits import MAX_FILE_NAME_BYTES
from modelfmt.model.values import text


def unique_names(names: Sequence[str | None], first: Iterable[int] = ()) -> list[str]:
    """Return unique names. A missing name becomes `#<index>`, and a repeat `<name>#<index>`.

    `first` has the indices of a model's inputs and outputs. When names clash, those keep theirs.
    """
    unique = [""] * len(names)
    taken = set()
    order = list(dict.fromkeys([*first, *range(len(names))]))
    for index in order:
        if (name := names[index]) and name not in taken:
            unique[index] = name
            taken.add(name)
    for index in order:
        if not unique[index]:
            name = f"{names[index] or ''}#{index}"
            while name in taken:
                name += f"#{index}"
            unique[index] = name
            taken.add(name)
    return unique


def name_on_disk(name: str) -> str:
    """Return a name without the differences of case and Unicode form that some disks ignore."""
    return unicodedata.normalize("NFC", name).casefold()


def folders_of(name: str) -> Iterator[str]:
    """Yield the folders that a file is in, innermost first: `a/b` and `a` for `a/b/c`."""
    while name := name.rpartition("/")[0]:
        yield name


def check_file_names(names: Iterable[str]) -> None:
    """Raise unless each name stays inside a folder, and apart from the others, on every system."""
    files: dict[str, str] = {}
    for name in names:
        check_file_name(name)
        key = name_on_disk(name)
        if key in files:
            raise SpecError("", f"file names {files[key]!r} and {name!r} would be one file on disk")
        files[key] = name
    for key, name in files.items():
        for folder in folders_of(key):
            if folder in files:
                raise SpecError("", f"{files[folder]!r} is a file, and the folder of {name!r}")


def check_file_name(name: str) -> None:
    """Raise unless `name` is a relative name that stays inside its folder on every system."""
    if len(text("", name).encode()) > MAX_FILE_NAME_BYTES:
        raise SpecError("", f"a file name is longer than {MAX_FILE_NAME_BYTES} bytes")
    # Windows drops the dots and spaces that end a component, so ".. " would leave the folder too.
    has_bad_end = any(part[-1:] in ("", ".", " ") for part in name.split("/"))
    if has_bad_end or re.search(r"^[A-Za-z]:|[\\\x00]", name):
        raise SpecError("", f"file name {name!r} is not a plain relative name such as 'dir/file'")


def data_file_name(location: str) -> str:
    """Return a path from a model as a plain relative name: `./a` is `a`, and `a\\b` is `a/b`."""
    name = posixpath.normpath(location.replace("\\", "/"))
    if name == ".":
        raise DamagedFileError("it refers to a data file that has no name")
    if re.match(r"/|[A-Za-z]:|\.\.(/|$)", name) or "://" in location:
        raise UnsupportedFileError(f"it refers to {location!r}, which leaves the model's folder")
    try:
        check_file_name(name)
    except SpecError as error:
        raise UnsupportedFileError(f"its data file cannot be used: {error.cause}") from error
    return name
