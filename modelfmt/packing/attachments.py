"""Files and folders that `pack` adds beside the models."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from modelfmt.container.writer import ContainerWriter, NewFile, Piece, name_clash
from modelfmt.errors import UsageError, warn
from modelfmt.loading.detection import format_label
from modelfmt.loading.meter import Meter
from modelfmt.model.contents import role_of
from modelfmt.wire.source import FileSource, is_same_file

PathLike = str | os.PathLike[str]


def find_attachments(attach: PathLike | Iterable[PathLike], output: PathLike) -> dict[str, Path]:
    """Each file by its name in the container. A folder's keep its name before theirs."""
    found: dict[str, Path] = {}
    for given in [attach] if isinstance(attach, str | os.PathLike) else attach:
        root = Path(given)
        files = [f for f in _walk(root) if not is_same_file(f, output)] if root.is_dir() else [root]
        if not files:
            raise UsageError(f"{root}: the folder has no file to attach")
        for path in files:
            name = Path(Path(os.path.abspath(root)).name, path.relative_to(root)).as_posix()
            if not is_same_file(found.setdefault(name, path), path) and found[name] != path:
                raise name_clash(name)
    return found


def _walk(root: Path) -> Iterator[Path]:
    """A folder's files in an order that does not depend on the file system."""
    for path in sorted(root.iterdir(), key=lambda path: path.name):
        if path.name == ".git":
            continue
        if not path.is_dir():
            yield path
        elif path.is_symlink():
            warn(f"{path} is a link to a folder, and is not attached")
        else:
            yield from _walk(path)


def add_attachment(
    name: str, path: Path, cuts: Iterable[Piece], container: ContainerWriter, meter: Meter
) -> None:
    with closing(FileSource(path)) as source:
        blocks = meter.through(source.blocks(0, source.size))
        role, label = role_of(name, "other"), format_label(source, name)
        container.add_file(NewFile(name, role, label, source.size, blocks, cuts))
