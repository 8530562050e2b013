"""The frame that both of Rockchip's toolkits write around their own kind of body."""

from __future__ import annotations

import struct

from modelfmt.model.contents import Program
from modelfmt.vendors.rknn import toolkit1, toolkit2
from modelfmt.vendors.rknn.manifest import Manifest
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import Extent, Source
from modelfmt.wire.text import check_text_size

_HEADER = struct.Struct("<8xQQ")  # the magic; the frame's version; the body's length
_PADDED_HEADER_SIZE = 64
_LENGTH = struct.Struct("<Q")
_FRAME_WITH_CUSTOM_OPERATORS = 2


def read(bundle: Bundle) -> Program:
    source = bundle.entry
    version, length = _HEADER.unpack(source.read(0, _HEADER.size))
    body = Extent(_PADDED_HEADER_SIZE if version & 0xFF > 1 and length else _HEADER.size, length)
    text = _section(source, body.end)
    check_text_size(text.size)
    manifest = Manifest(source.read(*text), version)
    if not manifest.is_of_toolkit1:
        return Program(toolkit2.submodels(source, body, manifest), warnings=manifest.warnings)
    if version == _FRAME_WITH_CUSTOM_OPERATORS and toolkit1.has_custom_operators(manifest):
        descriptions = _section(source, text.end)
        _section(source, descriptions.end)  # their libraries
    return Program([toolkit1.submodel(source, body, manifest)], warnings=manifest.warnings)


def _section(source: Source, offset: int) -> Extent:
    """The bytes that follow their own length."""
    (length,) = _LENGTH.unpack(source.read(offset, _LENGTH.size))
    section = Extent(offset + _LENGTH.size, length)
    source.require(*section)
    return section
