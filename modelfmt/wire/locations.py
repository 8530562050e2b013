"""The ways to say where a file is: a path, a URL, a standard stream, or the bytes themselves."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import BinaryIO, Literal, TypeAlias

Buffer: TypeAlias = bytes | bytearray | memoryview
PathLike: TypeAlias = str | os.PathLike[str]
Location: TypeAlias = PathLike | Buffer

STDIN, STDOUT, STDERR = range(3)
IN_MEMORY = "<bytes>"  # The name of a file that was given as bytes.
_MAX_LINKS = 40  # Linux follows no more.


def descriptor_of(path: PathLike, dash: int = STDIN) -> int | None:
    """Return the open stream that a path such as `/dev/stdout` or `/dev/fd/3` names, or None.

    The string `-` stands for `dash`. A file of that name is `./-`, or `Path("-")`.
    """
    if path == "-":
        return dash
    for _ in range(_MAX_LINKS):  # `realpath` would go on to the file behind the stream.
        folder, name = os.path.split(path)
        if name.isascii() and name.isdigit():
            folders = map(os.path.realpath, ("/dev/fd", "/proc/self/fd", "/proc/thread-self/fd"))
            if os.path.realpath(folder) in folders and os.path.lexists(path):
                return int(name)
        if not os.path.islink(path):
            break
        path = os.path.join(folder, os.readlink(path))
    return None


def open_stream(descriptor: int, name: str, mode: Literal["rb", "wb"]) -> BinaryIO:
    """Open a stream at its present position. Closing the result leaves the stream open."""
    try:
        return open(descriptor, mode, closefd=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from error


def is_inside(folder: str, path: str) -> bool:
    """Return whether `path` is `folder` or lies under it. Both must be resolved already."""
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def is_same_file(location: object, path: PathLike) -> bool:
    return first_same_file([path], [location]) is not None


def first_same_file(paths: Iterable[PathLike], locations: Iterable[object]) -> str | None:
    """Return the first of `paths` that is one of these files, under whatever name or link."""
    known = set(map(_identity, locations)) - {None}
    return next((os.fspath(path) for path in paths if _identity(path) in known), None)


def _identity(location: object) -> tuple[int, int] | None:
    if isinstance(location, str | os.PathLike):
        with suppress(OSError):
            status = os.stat(location)
            return status.st_dev, status.st_ino
    return None


def is_url(location: object) -> bool:
    if not isinstance(location, str) or "://" not in location:
        return False
    from modelfmt.wire import urls  # Its patterns are slow to compile, and few runs need them.

    return urls.START.match(location) is not None


def display_name(location: Location) -> str:
    """Return a location as messages and reports give it. A URL loses its credentials and query."""
    if isinstance(location, bytes | bytearray | memoryview):
        return IN_MEMORY
    name = os.fspath(location)
    if "://" not in name:
        return name
    from modelfmt.wire import urls

    return urls.shown(name) if is_url(name) else urls.without_credentials(name)


def read_schema(name: str) -> str:
    """Return a file of `schema/`, which is inside an installed package and beside a checkout's."""
    package = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    parent = package if os.path.isdir(os.path.join(package, "schema")) else os.path.dirname(package)
    with open(os.path.join(parent, "schema", name), encoding="utf-8") as file:
        return file.read()
