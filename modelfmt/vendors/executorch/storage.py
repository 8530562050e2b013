"""Where an ExecuTorch program keeps its bytes: in the FlatBuffer, or in segments after it."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TypeVar

from modelfmt.errors import DamagedFileError, TruncatedFileError, UnsupportedFileError
from modelfmt.model.contents import Weight, blob_weight
from modelfmt.vendors.executorch import schema
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.flatbuffer import FlatBuffer, RawTable, checked_index
from modelfmt.wire.source import Extent, Source

IDENTIFIER = "ET12"

# An optional header is spliced in after the identifier: its magic and length, the FlatBuffer's
# length and where the segments start. Newer files add the length of all segments.
_HEADER_OFFSET, _HEADER_MAGIC = 8, b"eh"
_HEADER = struct.Struct("<4xIQQ")
_SEGMENTS_LENGTH = struct.Struct("<Q")
# An XNNPACK program starts with its magic, then the offset and the length of its FlatBuffer.
_XNNPACK_HEADER = struct.Struct("<4x4s2xII")
# A `.ptd` file starts with two magics, and later says where its segments start and their length.
_PTD_MAGIC, _PTD_HEADER = b"FT01FH01", struct.Struct("<4x8s20xQQ")

_Item = TypeVar("_Item")


class Storage:
    """Making one checks that all of the program's data is in the file."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._keys: dict[Extent, list[str]] = {}
        flatbuffer_size, segments_start = _read_header(source)
        self.flatbuffer = FlatBuffer(source.data(), Extent(0, flatbuffer_size))
        self.root = root = self.flatbuffer.root()
        self._inline_constants = self._inline(schema.Program.INLINE_CONSTANTS)
        self._inline_delegates = self._inline(schema.Program.INLINE_DELEGATES)
        self._segments = [_segment(s, segments_start) for s in root.tables(schema.Program.SEGMENTS)]
        if filled := [segment for segment in self._segments if segment.size]:
            if segments_start < flatbuffer_size:
                raise DamagedFileError("its header does not say where its segments lie")
            source.require(0, max(segment.end for segment in filled))
        constants = root.table(schema.Program.CONSTANTS)
        self._constants = _subsegments(constants) if constants else (0, ())
        self._initial_values = list(map(_subsegments, root.tables(schema.Program.INITIAL_VALUES)))
        inline = {*self._inline_constants, *self._inline_delegates}
        self.graph_bytes = max(flatbuffer_size - sum(extent.size for extent in inline), 0)
        """The FlatBuffer less the data in it."""

    def constant(self, index: int, size: int, initial_values: int | None) -> Extent:
        """Where a constant lies, or an entry of one of the lists of initial values."""
        segment, offsets = self._constants
        if initial_values is not None and self._initial_values:
            segment, offsets = _pick(self._initial_values, initial_values)
        if offsets:
            holder, offset = _pick(self._segments, segment), _pick(offsets, index)
        else:
            holder, offset = _pick(self._inline_constants, index), 0
        if offset + size > holder.size:
            raise DamagedFileError(f"constant {index} is larger than its data")
        return Extent(holder.offset + offset, size)

    def delegate(self, reference: RawTable) -> Extent:
        in_segment = reference.integer(schema.Delegate.IS_IN_SEGMENT, "B")
        extents = self._segments if in_segment else self._inline_delegates
        return _pick(extents, reference.integer(schema.Delegate.INDEX, "I"))

    def keys_needed(self, delegate: RawTable) -> list[str]:
        """The keys under which a delegate looks its weights up. Only XNNPACK's form is known."""
        reference = delegate.table(schema.Delegate.COMPILED)
        if reference is None or delegate.text(schema.Delegate.BACKEND) != "XnnpackBackend":
            return []
        start, size = self.delegate(reference)
        head = self._source.read(start, min(size, _XNNPACK_HEADER.size))
        magic, offset, length = _XNNPACK_HEADER.unpack(head.ljust(_XNNPACK_HEADER.size))
        if magic != b"XH00":
            return []
        if (extent := Extent(start + offset, length)) not in self._keys:
            graph = FlatBuffer(self.flatbuffer.data, extent).root()
            constants = graph.tables(schema.Xnnpack.CONSTANTS)
            self._keys[extent] = [key for c in constants if (key := c.text(schema.Xnnpack.KEY))]
        self.flatbuffer.charge(sum(4 + len(key) // 8 for key in self._keys[extent]))
        return self._keys[extent]

    def named_data(self) -> list[Weight]:
        """What delegates store by key, mostly their weights. Only they know whose each is."""
        weights = []
        for entry in self.root.tables(schema.Program.NAMED_DATA):
            extent = _pick(self._segments, entry.integer(schema.NamedData.SEGMENT, "I"))
            weights.append(
                blob_weight(entry.text(schema.NamedData.KEY) or "", extent.size, extent.offset)
            )
        return weights

    def _inline(self, slot: int) -> list[Extent]:
        return [
            table.extent(schema.Inline.BYTES) or Extent(0, 0) for table in self.root.tables(slot)
        ]


def ptd_size(bundle: Bundle, name: str) -> int | None:
    """The size that the `.ptd` file `name` beside the program should have; None if it is absent."""
    if (ptd := bundle.find(name)) is None:
        return None
    head = ptd.head(_PTD_HEADER.size)
    if len(head) < _PTD_HEADER.size:
        return _PTD_HEADER.size
    magic, start, length = _PTD_HEADER.unpack(head)
    return start + length if magic == _PTD_MAGIC else None


def _segment(table: RawTable, segments_start: int) -> Extent:
    offset = segments_start + table.integer(schema.Segment.OFFSET, "Q")
    return Extent(offset, table.integer(schema.Segment.SIZE, "Q"))


def _subsegments(table: RawTable) -> tuple[int, Sequence[int]]:
    """A segment's index, and the offsets of the tensors in it."""
    slots = schema.Subsegments
    return table.integer(slots.SEGMENT, "I"), table.numbers(slots.OFFSETS, "Q")


def _pick(items: Sequence[_Item], index: int) -> _Item:
    return items[checked_index(index, len(items))]


def _read_header(source: Source) -> tuple[int, int]:
    """The FlatBuffer's length, and where the segments start: 0 if there are none."""
    head = source.read(0, _HEADER_OFFSET + 4)
    identifier = head[4:_HEADER_OFFSET].decode("ascii", "backslashreplace")
    if identifier != IDENTIFIER:
        raise UnsupportedFileError(
            f"this ExecuTorch file has version {identifier!r}, and only {IDENTIFIER!r} is known; "
            "`modelfmt pack --spec` can wrap it"
        )
    if not head.startswith(_HEADER_MAGIC, _HEADER_OFFSET):
        return source.size, 0
    length, flatbuffer_size, start = _HEADER.unpack(source.read(_HEADER_OFFSET, _HEADER.size))
    end, is_whole_length = max(flatbuffer_size, start), start == 0
    if start and length >= _HEADER.size + _SEGMENTS_LENGTH.size:
        field = source.read(_HEADER_OFFSET + _HEADER.size, _SEGMENTS_LENGTH.size)
        end, is_whole_length = end + _SEGMENTS_LENGTH.unpack(field)[0], True
    if source.size < end:
        raise TruncatedFileError(source.size, end, at_least=not is_whole_length)
    return flatbuffer_size, start
