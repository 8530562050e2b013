"""Outputs as an .npz, one .npy, or a folder of .npy files."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from modelfmt.errors import UsageError
from modelfmt.runtime.running.outputs import Output
from modelfmt.wire.atomic import atomic_write
from modelfmt.wire.locations import is_same_file

_MAX_STEM_CHARS = 100
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.I)
_STAYS_IN_FOLDER = re.compile(r"(?![A-Za-z]:)\w[^/\\\0]*(/\w[^/\\\0]*)*")


def save(outputs: Sequence[Output], target: str, sources: Iterable[object]) -> list[str]:
    """Write them, but never over one of `sources`. Returns the paths."""
    path, stems = Path(target), safe_stems(output.name for output in outputs)
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix == ".npy" and len(outputs) != 1:
        raise UsageError(f"{target} cannot hold {len(outputs)} outputs; give an .npz or a folder")
    paths = [path] if suffix in (".npy", ".npz") else [path / f"{stem}.npy" for stem in stems]
    for source in sources:
        if clash := next((p for p in paths if is_same_file(source, p)), None):
            raise UsageError(f"{clash} is one of the inputs; choose another output")
    if suffix == ".npz":
        _save_archive(outputs, stems, path)
    else:
        for output, file in zip(outputs, paths, strict=True):
            file.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(file, sync=False) as stream:
                np.save(stream, output.values, allow_pickle=False)
    return list(map(str, paths))


def safe_stems(names: Iterable[str]) -> list[str]:
    """File names that stay in their folder, and apart from each other, on every system."""
    stems: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"[^\w.-]|^[.-]", "_", name, flags=re.A)[:_MAX_STEM_CHARS] or "_"
        stem = f"_{stem}" if _WINDOWS_DEVICE.match(stem) else stem
        while stem.lower() in stems:
            stem = f"{stem}_{len(stems)}"
        stems[stem.lower()] = stem
    return list(stems.values())


def _save_archive(outputs: Sequence[Output], stems: Sequence[str], path: Path) -> None:
    # The keys are the outputs' names, unless one would lead `unzip` out of its folder.
    names = [output.name for output in outputs]
    are_safe = all(_STAYS_IN_FOLDER.fullmatch(name.lstrip("#")) for name in names)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not np.savez, to which an output named "file" is an argument.
    with atomic_write(path, sync=False) as stream, zipfile.ZipFile(stream, "w") as archive:
        for key, output in zip(names if are_safe else stems, outputs, strict=True):
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, output.values, allow_pickle=False)
