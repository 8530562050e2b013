"""Which existing files a new container may replace."""

from __future__ import annotations

import codecs
import os
import re
from contextlib import closing

from modelfmt.container.header import looks_like_container
from modelfmt.errors import UsageError
from modelfmt.loading.detection import format_label
from modelfmt.wire.source import FileSource

# Of models and their parts, for those that are text, or whose content tells us nothing.
_MODEL_SUFFIXES = (
    *(".bmodel", ".data", ".hmm", ".json", ".mnn", ".onnx", ".onnx_data", ".param", ".ptd"),
    *(".pte", ".rknn", ".safetensors", ".tflite", ".weight", ".xml"),
)
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_SAMPLE_BYTES = 1 << 20


def require_replaceable(path: str | os.PathLike[str]) -> None:
    """Raise `UsageError` if writing a container to `path` could destroy a model.

    A container may be replaced, even a damaged one, and so may an empty file or a placeholder of
    text or zeros. Other binary data may not: an opaque program or a data file has no magic.
    """
    if not os.path.isfile(path):
        return
    with closing(FileSource(path)) as source:
        sample = source.head(_SAMPLE_BYTES)
        if not sample or looks_like_container(sample):
            return
        if label := format_label(source, name=""):
            finding = f"is a file of format {label!r}, not a container"
        elif source.name.lower().endswith(_MODEL_SUFFIXES) or not _is_placeholder(sample):
            finding = "is not a container, and may be a model or a part of one"
        else:
            return
    raise UsageError(f"the output {source.name} {finding}; choose another, or delete it first")


def _is_placeholder(sample: bytes) -> bool:
    if sample.startswith(codecs.BOM_UTF16_LE):  # as PowerShell's `>` writes text
        sample = sample.replace(b"\0", b"")
    return not _CONTROL_BYTE.search(sample) or not sample.strip(b"\0")
