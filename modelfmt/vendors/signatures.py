"""Tests that confirm a format whose magic alone is not enough, without importing its reader."""

from __future__ import annotations

import re
from itertools import islice

from modelfmt.errors import ModelError
from modelfmt.wire import text
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import Extent

_TENSORRT_MAGICS = (b"ptrt", b"ftrt")

# The keys of a Core ML model's version, description and `isUpdatable`. Its type follows them.
_COREML_LEADING_KEYS = (0x08, 0x12, 0x50)
_COREML_TYPES = range(200, 4096)
# A version, and a description that starts with the name of an input, an output or a function.
_COREML_START = rb"(?s)\x08.\x12[\x80-\xff]{,4}.(\x0a|\x52|\xa2\x01)[\x80-\xff]{,4}.\x0a"
# A JSON object in which only strings come before `itemInfoEntries`. It may be cut off there.
_COREML_MANIFEST = r'\s*\{(\s*"\w+"\s*:\s*"[^"]*"\s*,)*\s*"itemInfoEntries"\s*(:\s*)?(\{|\Z)'


def is_binary(bundle: Bundle) -> bool:
    """Rule out text, since a magic of four letters could also start a list of labels."""
    return b"\0" in bundle.head or not bundle.head.isascii()


def is_tensorrt_after_json(bundle: Bundle) -> bool:
    """Ultralytics puts a 32-bit length, and that much JSON, before a TensorRT engine."""
    start = 4 + int.from_bytes(bundle.head[:4], "little")
    return start + 4 <= bundle.entry.size and bundle.entry.read(start, 4) in _TENSORRT_MAGICS


def is_dlc(bundle: Bundle) -> bool:
    """Qualcomm's container is a ZIP. Newer SDKs add a version to the names of some members."""
    from modelfmt.wire.archive import ZipArchive  # an ONNX file or a JSON report does not need it

    try:
        names = ZipArchive(bundle.entry).names()
    except ModelError:
        return False
    has_metadata = any(name.startswith("dlc.metadata") for name in names)
    return has_metadata or {"model", "model.params"} <= set(names)


def is_coreml(bundle: Bundle) -> bool:
    """Recognize a Core ML model, or the manifest of a package.

    Core ML and ONNX both start with a version and then field 2, which is a description in Core ML
    and the producer's name in ONNX. The next field tells them apart. If the file ends before that
    field, we look at the first bytes of field 2 instead.
    """
    if not bundle.head.startswith(b"\x08"):
        opening = text.peek(bundle.head)
        return "itemInfoEntries" in opening and re.match(_COREML_MANIFEST, opening) is not None
    from modelfmt.wire.protobuf import DELIMITED, leading_fields  # a JSON report does not need it

    fields = leading_fields(bundle.data, Extent(0, bundle.entry.size))
    for index, (key, _) in enumerate(islice(fields, len(_COREML_LEADING_KEYS) + 1)):
        if key not in _COREML_LEADING_KEYS:
            return index > 1 and key & 7 == DELIMITED and key >> 3 in _COREML_TYPES
    return re.match(_COREML_START, bundle.head) is not None
