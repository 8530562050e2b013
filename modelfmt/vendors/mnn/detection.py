"""Telling MNN from other files. It has no identifier, and other formats are FlatBuffers too."""

from __future__ import annotations

import struct
from contextlib import suppress

from modelfmt.errors import DamagedFileError
from modelfmt.vendors.mnn.schema import Net, Op, OpType, Tag
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.flatbuffer import FlatBuffer, RawTable
from modelfmt.wire.source import Source

_ROOT_WITHIN = 256  # a builder writes the root last, which puts it first
_OFFSETS = (
    Net.BIZ_CODE,
    Net.DESCRIPTIONS,
    Net.EXTRA_INFO,
    Net.OUTPUT_NAMES,
    Net.SUBGRAPHS,
    Net.UUID,
)
_ENUMS = (Net.BACKEND, Net.FRAMEWORK, Net.USAGE)
_LARGEST_ENUM = 15
_NAME_BYTES_SEEN = 64
# Every graph starts from one of these operators, each with its own kind of parameter.
_ORIGINS = {(OpType.INPUT, Tag.INPUT), (OpType.CONST, Tag.BLOB), (OpType.TRAINABLE, Tag.BLOB)}


def matches(bundle: Bundle) -> bool:
    source = bundle.entry
    if source.size < 8:
        return False
    root, identifier = struct.unpack("<I4s", source.read(0, 8))
    if root > _ROOT_WITHIN or root % 4 or min(identifier) >= ord(" "):
        return False
    with suppress(DamagedFileError):
        buffer = FlatBuffer(bundle.data)
        net = buffer.root()
        return _has_the_form_of_a_net(net) and _holds_a_graph(source, buffer, net)
    return False


def _has_the_form_of_a_net(net: RawTable) -> bool:
    slots = [Net.OPS, *filter(net.has, (Net.TENSOR_NAMES, *_OFFSETS))]
    offsets = [net.integer(slot, "I") for slot in slots]
    return all(0 < offset < 1 << 31 and offset % 4 == 0 for offset in offsets) and all(
        net.integer(slot, "B") <= _LARGEST_ENUM for slot in _ENUMS
    )


def _holds_a_graph(source: Source, buffer: FlatBuffer, net: RawTable) -> bool:
    try:
        kinds = ((op.integer(Op.TYPE, "i"), op.integer(Op.TAG, "B")) for op in net.tables(Net.OPS))
        return any(kind in _ORIGINS for kind in kinds)
    except DamagedFileError:  # the operators lie far back, so a cut takes them first
        return _may_name_tensors(source, buffer, net)


def _may_name_tensors(source: Source, buffer: FlatBuffer, net: RawTable) -> bool:
    """Whether the first tensor name is text, if the file reaches that far."""
    if not net.has(Net.TENSOR_NAMES):
        return False
    try:
        names = net.extent(Net.TENSOR_NAMES, 4)
        if names is None or names.size == 0:
            return False
        start = buffer.follow(names.offset)
        (length,) = struct.unpack("<I", buffer.take(start, 4))
    except DamagedFileError:
        return net.has(Net.BIZ_CODE) or net.has(Net.FRAMEWORK) or net.has(Net.EXTRA_INFO)
    seen = source.read(start + 4, min(length, _NAME_BYTES_SEEN, source.size - start - 4))
    return start % 4 == 0 and length < 1 << 16 and seen.decode(errors="replace").isprintable()
