"""The formats that we read, and the one boundary at which their errors are put into words.

A reader is a module of this package with `read(source) -> Program`. One whose format has no magic
also has `matches(source) -> bool`, which is true of a cut file too, and of no other kind of file.
"""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from modelfmt.errors import DamagedFileError, SpecError, UnsupportedFileError
from modelfmt.limits import MAX_MODELS
from modelfmt.model.contents import Program
from modelfmt.wire.source import Source


class Format(NamedTuple):
    name: str
    """As reports give it, and the name of its module."""
    title: str
    magic: bytes | None = None
    magic_offset: int = 0
    always_has_digests: bool = False
    """Whether its vendor's tools state digests in every file that they write."""

    def module(self) -> ModuleType:
        return import_module(f"{__package__}.{self.name}")


# Those without a magic are tried in this order, the surest test first.
FORMATS = (
    Format("tflite", "TFLite", b"TFL3", 4),
    Format("rknn", "RKNN", b"RKNN\0\0\0\0"),
    Format("bmodel", "bmodel", b"\xee\xaa\x55\xff", always_has_digests=True),
    # Of any version, to name the others. The zeros end a small offset, and rule out "RESNET18".
    Format("executorch", "ExecuTorch", b"\0\0ET", 2),
    Format("safetensors", "safetensors"),
    Format("mnn", "MNN"),
    Format("onnx", "ONNX"),
)
FORMAT_NAMES = frozenset(format_.name for format_ in FORMATS)


def by_magic(head: bytes) -> Format | None:
    return next((f for f in FORMATS if f.magic and head.startswith(f.magic, f.magic_offset)), None)


def by_structure(source: Source) -> Format | None:
    return next((f for f in FORMATS if not f.magic and f.module().matches(source)), None)


def read(format_: Format, source: Source) -> Program:
    try:
        program: Program = format_.module().read(source)
    except SpecError as error:  # the file describes what cannot be
        raise DamagedFileError(f"{format_.title} file is damaged: {error.cause}") from None
    except DamagedFileError as error:
        joint = " is" if error.cause.startswith(("truncated", "damaged")) else ":"
        error.args = (f"{format_.title} file{joint} {error.cause}",)
        raise
    if not program.submodels:
        raise DamagedFileError(f"{format_.title} file is damaged: it holds no model")
    if len(program.submodels) > MAX_MODELS:
        raise UnsupportedFileError(f"it holds more than the limit of {MAX_MODELS} models")
    return program
