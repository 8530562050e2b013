"""Tests that confirm a format which we only name, where its magic alone would not be enough."""

from __future__ import annotations

from modelfmt.errors import ModelError
from modelfmt.wire.archive import ZipArchive
from modelfmt.wire.bundle import Bundle

_TENSORRT_MAGICS = (b"ptrt", b"ftrt")


def is_binary(bundle: Bundle) -> bool:
    """Rule out text, since a magic of four letters could also start a list of labels."""
    return b"\0" in bundle.head or not bundle.head.isascii()


def is_tensorrt_after_json(bundle: Bundle) -> bool:
    """Ultralytics puts a 32-bit length, and that much JSON, before a TensorRT engine."""
    start = 4 + int.from_bytes(bundle.head[:4], "little")
    return start + 4 <= bundle.entry.size and bundle.entry.read(start, 4) in _TENSORRT_MAGICS


def is_dlc(bundle: Bundle) -> bool:
    """Qualcomm's container is a ZIP. Newer SDKs add a version to the names of some members."""
    try:
        names = ZipArchive(bundle.entry).names()
    except ModelError:
        return False
    has_metadata = any(name.startswith("dlc.metadata") for name in names)
    return has_metadata or {"model", "model.params"} <= set(names)


def is_coreml(bundle: Bundle) -> bool:
    return False
