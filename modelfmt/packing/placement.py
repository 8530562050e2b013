"""Files of `pack`'s inputs that look alike: kept apart if they differ, stored once if not."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, count
from pathlib import Path

from blake3 import blake3

from modelfmt.container.writer import Piece
from modelfmt.loading.store import FileFacts
from modelfmt.model.names import name_on_disk
from modelfmt.packing.parts import OpenPart
from modelfmt.wire.source import Buffer, FileSource
from modelfmt.wire.stream import Stream

_MAX_FOLDER_CHARS = 60  # at four bytes each, a name that every file system takes
_COMPARED_BYTES = 1 << 20


def separate_clashing_files(parts: Sequence[OpenPart], attached: Mapping[str, Path]) -> None:
    """Give a folder to each part that has a file whose name another part uses for something else.

    All of a part's files move together, since a program finds its data by relative names.
    """
    clashing = _clashing_parts(parts)
    staying = (f.name for i, part in enumerate(parts) if i not in clashing for f in part.files)
    taken = {name_on_disk(name.partition("/")[0]) for name in staying}
    taken.update(map(name_on_disk, attached))
    for part in (parts[index] for index in sorted(clashing)):
        name = part.name or (part.stem if len(part.models) > 1 else None) or part.models[0][1].name
        stem = re.sub(r"[^\w#+.-]", "_", name)[:_MAX_FOLDER_CHARS].strip(".") or "model"
        candidates = chain([stem], (f"{stem}-{number}" for number in count(2)))
        part.folder = next(folder for folder in candidates if name_on_disk(folder) not in taken)
        taken.add(name_on_disk(part.folder))


def _clashing_parts(parts: Sequence[OpenPart]) -> set[int]:
    namesakes: dict[str, list[tuple[int, FileFacts]]] = defaultdict(list)
    for index, part in enumerate(parts):
        for file in part.files:
            namesakes[name_on_disk(file.name)].append((index, file))
    clashing: set[int] = set()
    for name, files in namesakes.items():
        if len(files) > 1 and (
            len({(file.name, file.size) for _, file in files}) > 1
            or len({_digest(parts[index], file) for index, file in files}) > 1
        ):
            clashing.update(index for index, _ in files)
        folder = name
        while folder := folder.rpartition("/")[0]:
            if folder in namesakes:  # it is a file in one part, and a folder in another
                clashing.update(index for index, _ in files + namesakes[folder])
    return clashing


def _digest(part: OpenPart, file: FileFacts) -> str:
    if file.digest:
        return file.digest
    hasher = blake3()
    for block in _part_blocks(part, file.name):
        hasher.update(block)
    return hasher.hexdigest()


def cut_copies_alike(
    cuts: dict[str, list[Piece]], parts: Sequence[OpenPart], attached: Mapping[str, Path]
) -> None:
    """Give a copy of a cut file the same cuts, so that all of its segments are stored already.

    A copy is told by its size and its first bytes. A file that only looks like one loses no byte
    by being cut, since segments are shared by their digests.
    """
    files: dict[str, tuple[int, Callable[[], Iterator[Buffer]]]] = {
        name: (path.stat().st_size, partial(_file_blocks, path)) for name, path in attached.items()
    }
    for part in parts:
        for file in part.files:
            name = part.packed_name(file.name)
            if name in cuts:
                files[name] = (file.size or 0, partial(_part_blocks, part, file.name))
            else:  # it has to stay whole, even if it is attached as well
                files.pop(name, None)

    def opening(name: str) -> tuple[int, bytes]:
        size, blocks = files[name]
        return size, blake3(Stream(blocks()).take(min(size, _COMPARED_BYTES))).digest()

    cut, whole = [n for n in files if cuts.get(n)], [n for n in files if not cuts.get(n)]
    sizes = {files[name][0] for name in cut} & {files[name][0] for name in whole}
    originals = {opening(name): cuts[name] for name in cut if files[name][0] in sizes}
    for name in whole:
        if files[name][0] in sizes:
            cuts[name] = originals.get(opening(name), [])


def _part_blocks(part: OpenPart, name: str) -> Iterator[Buffer]:
    return part.store.file_blocks(name) if part.store else iter(())


def _file_blocks(path: Path) -> Iterator[Buffer]:
    with closing(FileSource(path)) as source:
        yield from source.blocks(0, source.size)
