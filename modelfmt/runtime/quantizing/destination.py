"""Where a quantized program goes: into a container, or into a file of its own."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from modelfmt.errors import UsageError
from modelfmt.loading.store import Store
from modelfmt.model.measurements import Calibration
from modelfmt.model.model import Model
from modelfmt.model.preprocess import Preprocess
from modelfmt.packing.pack import pack
from modelfmt.packing.parts import Part
from modelfmt.packing.safeguards import require_replaceable
from modelfmt.report.sections import to_json
from modelfmt.runtime.program import Runnable, companions, write_files
from modelfmt.wire.atomic import atomic_write, stream_at
from modelfmt.wire.locations import is_same_file

_BARE_FORMATS = {".mnn": "mnn", ".onnx": "onnx"}


def check_destination(target: str, runnable: Runnable, sources: Iterable[object]) -> None:
    """Raise now what would otherwise show only after the work."""
    if any(is_same_file(source, target) for source in sources):
        raise UsageError(f"{target} is one of the inputs; choose another DST")
    if stream_at(target) is not None:
        raise UsageError(f"{target} is a stream, or one is redirected to it; choose another DST")
    if _bare_format(target) not in (None, runnable.format):
        raise UsageError(
            f"{target}: quantizing does not convert; end DST in .{runnable.format} for the bare "
            "program, or in .bin for a container"
        )
    folder = os.path.dirname(os.path.realpath(target))
    if os.path.isdir(target) or not os.path.basename(target):
        raise OSError(errno.EISDIR, "this is a folder; give the path of a file to write", target)
    if not os.path.isdir(folder):
        raise OSError(errno.ENOENT, "its folder does not exist", target)
    if not os.access(folder, os.W_OK):
        raise OSError(errno.EACCES, "its folder cannot be written to", target)
    if not _bare_format(target):
        require_replaceable(target)


def write_destination(
    target: str,
    quantized: Runnable,
    source: tuple[Store, Runnable],
    preprocess: Preprocess,
    calibration: Calibration,
) -> None:
    if _bare_format(target):
        with atomic_write(target) as file, open(quantized.path, "rb") as program:
            shutil.copyfileobj(program, file)
        return
    store, original = source
    model = original.model
    spec = {
        "info": _added_info(model, original.own),
        "preprocess": {model.inputs[0].name: to_json(preprocess)},
        "calibration": to_json(calibration),
    }
    pack(
        Part(file=quantized.path, spec=spec, name=model.name),
        target,
        attach=_attachments(store, model.name, Path(quantized.path).with_name("attached")),
        set={} if model.device is None else {"device": model.device},
    )


def _bare_format(target: str) -> str | None:
    return _BARE_FORMATS.get(os.path.splitext(target)[1].lower())


def _added_info(stated: Model, own: Model) -> dict[str, Any]:
    """What a container says beyond its program, such as a version that was set."""
    return {k: v for k, v in stated.info.items() if k != "name" and own.info.get(k) != v}


def _attachments(store: Store, name: str, folder: Path) -> list[Path]:
    """Labels and the like, which suit the quantized model as they did the float one."""
    names = [file.name for file in companions(store, name) if file.role in ("labels", "other")]
    write_files(store, names, folder)
    return sorted(folder.iterdir()) if names else []
