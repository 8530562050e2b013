"""Removes from the metadata FlatBuffer whatever its root no longer leads to.

An edit does not decode and encode what it leaves alone. It builds a new root and the changed models
in front of the old buffer, and refers to the rest where it lies. The tables that they replace are
then garbage, which would pile up from edit to edit.

`compact` follows every offset by the schema, drops the bytes that it did not reach, and corrects
the offsets. It visits all the tables of one field together, as numpy arrays of their positions, so
ten thousand models take few more steps than one does.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from modelfmt.container.records import TABLES, Field, TableSchema
from modelfmt.errors import DamagedFileError
from modelfmt.wire.locations import Buffer

Positions = NDArray[np.int64]

_WORD = 8  # Bytes are dropped in whole words, so that whatever stays is still aligned.
_MAX_DEPTH = 64
_PREFIX_BYTES = 8  # These are the root's offset and the identifier.


def compact(data: Buffer, root: TableSchema) -> memoryview:
    """Return a FlatBuffer with the same content and no garbage. Its length is a multiple of 8."""
    reached = _Reachable(data)
    start = np.zeros(1, np.int64)
    reached.keep(start, _PREFIX_BYTES)
    reached.visit_tables(root, reached.follow(start), depth=0)

    starts, ends = _merge_ranges(np.concatenate(reached.starts), np.concatenate(reached.ends))
    whole = memoryview(data)
    kept = bytearray().join(whole[start:end] for start, end in zip(starts, ends, strict=True))
    dropped_before = np.cumsum(starts - np.concatenate([[0], ends[:-1]]))

    def moved(positions: Positions) -> Positions:
        runs = np.searchsorted(starts, positions, side="right") - 1
        shifts: Positions = dropped_before[runs]
        return positions - shifts

    numbers = _at_every_byte(kept, "<i4")
    slots, targets = (moved(np.concatenate(each)) for each in (reached.slots, reached.targets))
    numbers[slots] = targets - slots
    tables, vtables = (moved(np.concatenate(each)) for each in (reached.tables, reached.vtables))
    numbers[tables] = tables - vtables
    return memoryview(kept)


def _merge_ranges(starts: Positions, ends: Positions) -> tuple[Positions, Positions]:
    """Return the runs of words that these ranges touch, in order."""
    starts, ends = np.sort(starts) // _WORD * _WORD, -(-np.sort(ends) // _WORD) * _WORD
    is_gap = starts[1:] > ends[:-1]
    return starts[np.concatenate([[True], is_gap])], ends[np.concatenate([is_gap, [True]])]


def _at_every_byte(data: Buffer, dtype: str) -> NDArray[np.integer]:
    """Return a view whose element i is the number that starts at byte i."""
    return np.ndarray(len(data) - np.dtype(dtype).itemsize + 1, dtype, data, strides=(1,))


class _Reachable:
    """Collects the ranges that a root leads to, and the offsets in them. All of it is checked."""

    def __init__(self, data: Buffer) -> None:
        self.starts: list[Positions] = []
        self.ends: list[Positions] = []
        self.slots: list[Positions] = []  # Each holds the offset of one of the `targets`.
        self.targets: list[Positions] = []
        self.tables: list[Positions] = []  # Each starts with the offset of one of the `vtables`.
        self.vtables: list[Positions] = []
        self._size = len(data)
        self._views = {dtype: _at_every_byte(data, dtype) for dtype in ("<u2", "<u4", "<i4")}
        self._offsets_left = len(data) // 4  # There are no more, unless tables are shared.

    def visit_tables(self, schema: TableSchema, tables: Positions, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise DamagedFileError(f"its tables nest more than {_MAX_DEPTH} deep")
        vtables = tables - self._read("<i4", tables)
        vtable_sizes, table_sizes = self._read("<u2", vtables), self._read("<u2", vtables + 2)
        self.keep(vtables, np.maximum(vtable_sizes, 4))
        self.keep(tables, np.maximum(table_sizes, 4))
        self.tables.append(tables)
        self.vtables.append(vtables)
        for slot, field in enumerate(schema.fields.values()):
            entry = 4 + 2 * slot
            (rows,) = np.nonzero(vtable_sizes >= entry + 2)
            offsets = self._views["<u2"][vtables[rows] + entry]
            rows, offsets = rows[offsets > 0], offsets[offsets > 0]
            if len(rows) == 0:
                continue
            if (offsets > table_sizes[rows] - (4 if field.is_offset else field.item_size)).any():
                raise DamagedFileError(f"the field {field.name!r} lies outside its table")
            if field.is_offset:
                self._visit_field(field, self.follow(tables[rows] + offsets), depth)

    def follow(self, slots: Positions) -> Positions:
        """Return where the offsets at these positions lead."""
        self._offsets_left -= len(slots)
        targets = slots + self._read("<u4", slots)
        self.slots.append(slots)
        self.targets.append(targets)
        return targets

    def keep(self, starts: Positions, sizes: Positions | int) -> None:
        self._require(starts, sizes)
        self.starts.append(starts)
        self.ends.append(starts + sizes)

    def _visit_field(self, field: Field, targets: Positions, depth: int) -> None:
        if field.is_vector:
            counts = self._read("<u4", targets)
            self.keep(targets, 4 + counts * field.item_size)
            if field.type != "string" and field.type not in TABLES:
                return
            targets = self.follow(self._item_positions(targets, counts))
        if field.type == "string":
            self.keep(targets, 4 + self._read("<u4", targets) + 1)  # It ends with a NUL.
        elif len(targets):
            self.visit_tables(TABLES[field.type], targets, depth + 1)

    def _item_positions(self, vectors: Positions, counts: Positions) -> Positions:
        """Return the position of each item of some vectors of offsets."""
        total = int(counts.sum())
        if total > self._offsets_left:
            raise DamagedFileError("it describes far more than its size can hold")
        items_before = np.cumsum(counts) - counts
        return np.add(np.repeat(vectors + 4 - 4 * items_before, counts), 4 * np.arange(total))

    def _read(self, dtype: str, positions: Positions) -> Positions:
        view = self._views[dtype]
        self._require(positions, view.itemsize)
        return view[positions].astype(np.int64)

    def _require(self, starts: Positions, sizes: Positions | int) -> None:
        if ((starts < 0) | (starts + sizes > self._size)).any():
            raise DamagedFileError("an offset points outside its data")
