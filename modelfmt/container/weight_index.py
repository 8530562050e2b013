"""The list of a model's weights, held as columns and searched where it lies."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from modelfmt.container.descriptions import decode_tensor, encode_tensor
from modelfmt.container.segment_index import check_columns
from modelfmt.errors import DamagedFileError, SpecError, in_part
from modelfmt.limits import MAX_WEIGHTS
from modelfmt.model.tensor import Tensor
from modelfmt.model.values import text
from modelfmt.wire.flatbuffer import checked_index

NONE = 0xFFFFFFFF  # in the columns `segment` and `file`

_kind_key = attrgetter(*(f.name for f in fields(Tensor) if f.name not in ("name", "quant")))


class Place(NamedTuple):
    segment: int
    size: int
    offset: int = 0
    file: int = NONE
    file_offset: int = 0


class WeightIndex:
    """Reads the columns. Only their lengths are checked at once; an entry is, when it is used."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = columns
        self._pool = columns.get("names", b"")
        self._ends = columns.get("name_ends", ())
        self._kinds: dict[int, Tensor] = {}
        self._rows: dict[str, int] | None = None
        self._found: dict[str, int] = {}
        names = ["sorted_rows", "kind", "segment", "size"]
        names += ["offset"] * ("offset" in columns) + ["file", "file_offset"] * ("file" in columns)
        check_columns("weights", columns, dict.fromkeys(names, len(self)), MAX_WEIGHTS - len(self))

    def __len__(self) -> int:
        return len(self._ends)

    def rows(self) -> Mapping[str, int]:
        """Each name with its row, in the order in which they were written."""
        if self._rows is None:
            if any(start > end for start, end in pairwise([0, *self._ends, len(self._pool)])):
                raise DamagedFileError("its weights' names overlap", part="the metadata")
            pool = bytes(self._pool)
            spans = enumerate(pairwise([0, *self._ends]))
            rows = {
                pool[start:end].decode(errors="backslashreplace"): row
                for row, (start, end) in spans
            }
            if len(rows) != len(self):
                raise DamagedFileError("two weights have one name", part="the metadata")
            self._rows = rows
        return self._rows

    def row(self, name: str) -> int:
        """Return a weight's row, or raise `KeyError`. One lookup does not decode every name."""
        if self._rows is not None:
            return self._rows[name]
        if name not in self._found:
            key, order = name.encode(errors="surrogatepass"), self._columns.get("sorted_rows", ())
            at = bisect_left(order, key, key=self._name)
            if at == len(order) or self._name(order[at]) != key:
                raise KeyError(name)
            self._found[name] = order[at]
        return self._found[name]

    def tensor(self, row: int) -> Tensor:
        """The weight's description, without its name."""
        index = self._columns["kind"][row]
        if index not in self._kinds:
            kinds = self._columns.get("kinds", ())
            with in_part("the metadata"):
                self._kinds[index] = decode_tensor(kinds[checked_index(index, len(kinds))])
        return self._kinds[index]

    def place(self, row: int) -> Place:
        columns = self._columns
        offset = columns["offset"][row] if "offset" in columns else 0
        in_file = (columns["file"][row], columns["file_offset"][row]) if "file" in columns else ()
        return Place(columns["segment"][row], columns["size"][row], offset, *in_file)

    def check_order(self) -> None:
        """Raise unless a binary search finds every weight."""
        self.rows()
        names = map(self._name, self._columns.get("sorted_rows", ()))
        if any(before >= after for before, after in pairwise(names)):
            raise DamagedFileError("its weights are out of order", part="the metadata")

    def record(self) -> dict[str, Any] | None:
        """The columns as they are, to be written again."""
        with in_part("the metadata"):
            kinds = [decode_tensor(table) for table in self._columns.get("kinds", ())]
        return {**self._columns, "kinds": map(_encode_kind, kinds)} if len(self) else None

    def _name(self, row: int) -> bytes:
        end = self._ends[checked_index(row, len(self._ends))]
        return bytes(self._pool[self._ends[row - 1] if row else 0 : end])


class WeightList:
    """Gathers the columns."""

    def __init__(self) -> None:
        self._kinds: dict[object, int] = {}
        self.kinds: list[Tensor] = []
        self._rows: list[tuple[Any, ...]] = []

    def kind(self, tensor: Tensor) -> int:
        index = self._kinds.setdefault(_kind_key(tensor), len(self._kinds))
        if index == len(self.kinds):
            self.kinds.append(tensor)
        return index

    def add(self, name: str, kind: int, place: Sequence[int]) -> None:
        """`place` has the five fields of a `Place`; a plain tuple is quicker to make."""
        self._rows.append((name, kind, *place))

    def record(self) -> dict[str, Any] | None:
        if not self._rows:
            return None
        if len(self._rows) > MAX_WEIGHTS:
            raise SpecError("weights", f"expected at most {MAX_WEIGHTS} in a model")
        names, kind, segment, size, offset, file, file_offset = zip(*self._rows, strict=True)
        encoded = _encode_names(names)
        in_files = file.count(NONE) < len(file)
        return {
            "names": b"".join(encoded),
            "name_ends": list(accumulate(map(len, encoded))),
            "sorted_rows": sorted(range(len(encoded)), key=encoded.__getitem__),
            "kinds": map(_encode_kind, self.kinds),
            "kind": kind,
            "segment": segment,
            "size": size,
            "offset": offset if any(offset) else None,
            "file": file if in_files else None,
            "file_offset": file_offset if in_files else None,
        }


def _encode_kind(tensor: Tensor) -> dict[str, Any]:
    return {**encode_tensor(tensor), "name": None}


def _encode_names(names: Sequence[str]) -> list[bytes]:
    if len(set(names)) < len(names):
        ((repeated, _),) = Counter(names).most_common(1)
        raise SpecError("weights", f"expected unique names, found a duplicate of {repeated!r}")
    try:
        return list(map(str.encode, names))
    except (TypeError, UnicodeEncodeError):  # check one by one, to say which
        return [text("weights", name).encode() for name in names]
