"""The lists of a container's segments and of a model's weights.

Either may have millions of rows, so each is stored as columns and used where it lies. Opening an
index checks only the lengths of its columns. A row is checked when it is used.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from modelfmt.container.records import read_dataclass, stored_fields
from modelfmt.container.workers import DIGEST_BYTES
from modelfmt.errors import DamagedFileError, SpecError, in_part
from modelfmt.limits import MAX_SEGMENTS, MAX_WEIGHTS
from modelfmt.model.tensor import Tensor
from modelfmt.model.values import text
from modelfmt.wire.flatbuffer import checked_index

METADATA = "the metadata"  # The name of this part in error messages.
RAW, ZSTD_PLANES, ZSTD_ROTATED_PLANES = range(3)  # The schema's `Codec`.
NO_INDEX = 0xFFFFFFFF  # This marks a weight that has no segment, or lies in no file.

# A smaller payload gets no checksums. BLAKE3 is quick enough, and the file can stay at format 1.0.
_CHECKSUMS_FROM_BYTES = 64 << 10
_ENCODING_COLUMNS = ("codec", "chunk_size", "element_width", "stored_size")
_type_key = attrgetter(*(f.name for f in fields(Tensor) if f.name not in ("name", "quant")))


class Encoding(NamedTuple):
    """How a compressed segment is stored."""

    codec: int
    chunk_size: int = 0
    element_width: int = 0  # This is in bytes, and is also the number of planes.
    stored_size: int = 0
    stored_digest: bytes = bytes(DIGEST_BYTES)


class Segment(NamedTuple):
    """A range of the payload. `size` and `digest` are those of its decoded bytes."""

    offset: int
    size: int
    digest: bytes
    encoding: Encoding | None = None
    checksum: int | None = None
    """The XXH3 of its stored bytes, if the container has checksums."""

    @property
    def stored_size(self) -> int:
        return self.encoding.stored_size if self.encoding else self.size


SegmentRow = tuple[int, int, bytes, Encoding | None, int]
"""The fields of a `Segment`. A plain tuple is quicker to make."""


class SegmentIndex:
    """A container's segments, in the order in which they lie in the file."""

    def __init__(self, columns: dict[str, Any]) -> None:
        self.columns = columns
        self.sizes: Sequence[int] = columns.get("size", ())
        self._count = count = len(columns.get("offset", ()))
        lengths = {"size": count, "digests": count * DIGEST_BYTES}
        if "codec" in columns:
            lengths |= dict.fromkeys(_ENCODING_COLUMNS, count)
            lengths["stored_digests"] = count * DIGEST_BYTES
        if "checksums" in columns:
            lengths["checksums"] = count
        _check_columns("segments", columns, lengths, over_limit=count > MAX_SEGMENTS)

    @classmethod
    def of(cls, segments: Sequence[SegmentRow]) -> SegmentIndex:
        """Return the index of these segments."""
        if len(segments) > MAX_SEGMENTS:
            raise SpecError("", f"expected at most {MAX_SEGMENTS} distinct weights and files")
        transposed = zip(*segments, strict=True) if segments else [()] * len(Segment._fields)
        offsets, sizes, digests, encodings, checksums = transposed
        columns: dict[str, Any] = {"offset": offsets, "size": sizes, "digests": b"".join(digests)}
        if any(encodings):
            rows = (given or Encoding(RAW, stored_size=size) for _, size, _, given, _ in segments)
            *numbers, stored_digests = zip(*rows, strict=True)
            columns |= zip(_ENCODING_COLUMNS, numbers, strict=True)
            columns["stored_digests"] = b"".join(stored_digests)
        if sum(sizes) >= _CHECKSUMS_FROM_BYTES:
            columns["checksums"] = checksums
        return cls(columns)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Segment]:
        return map(self.__getitem__, range(self._count))

    def __getitem__(self, index: int) -> Segment:
        columns, row = self.columns, checked_index(index, self._count)
        digest = slice(row * DIGEST_BYTES, (row + 1) * DIGEST_BYTES)
        encoding = None
        if "codec" in columns and columns["codec"][row] != RAW:
            numbers = (columns[name][row] for name in _ENCODING_COLUMNS)
            encoding = Encoding._make([*numbers, bytes(columns["stored_digests"][digest])])
        offset, size = columns["offset"][row], self.sizes[row]
        checksum = columns["checksums"][row] if "checksums" in columns else None
        return Segment(offset, size, bytes(columns["digests"][digest]), encoding, checksum)

    def stored_sizes(self) -> Sequence[int]:
        """Return the bytes that each segment takes in the file."""
        if "codec" not in self.columns:
            return self.sizes
        rows = zip(self.columns["codec"], self.sizes, self.columns["stored_size"], strict=True)
        return [size if codec == RAW else stored_size for codec, size, stored_size in rows]

    def is_filled_by(self, weight: WeightLocation) -> bool:
        """Return whether a weight has a segment, and is all that the segment holds."""
        return weight.segment < self._count and self.sizes[weight.segment] == weight.size


class WeightLocation(NamedTuple):
    """Where a weight lies in a segment's decoded bytes, and in a stored file if it is in one.

    `WeightIndex.locate` runs for every lookup, so it gives the fields by position, which is faster.
    """

    segment: int
    size: int
    offset_in_segment: int = 0
    file: int = NO_INDEX
    file_offset: int = 0


class WeightIndex:
    """A model's weights, in the order in which they were written.

    Weights of the same dtype, shape and layout share one *tensor type*, a `Tensor` without a name.
    The schema calls the tensor types `kinds`, and a weight's index into them its `kind`.
    """

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = columns
        self._names = columns.get("names", b"")
        self._name_ends = columns.get("name_ends", ())
        self._sorted_rows = columns.get("sorted_rows", ())
        self._tensor_types: dict[int, Tensor] = {}
        self._all_rows: dict[str, int] | None = None
        self._found_rows: dict[str, int] = {}
        needed = ["sorted_rows", "kind", "segment", "size"]
        if "offset" in columns:
            needed.append("offset")
        if "file" in columns:
            needed += ["file", "file_offset"]
        count = len(self._name_ends)
        lengths = dict.fromkeys(needed, count)
        _check_columns("weights", columns, lengths, over_limit=count > MAX_WEIGHTS)

    def __len__(self) -> int:
        return len(self._name_ends)

    def rows(self) -> Mapping[str, int]:
        """Return each name with its row, in order."""
        if self._all_rows is None:
            names, bounds = bytes(self._names), [0, *self._name_ends]
            if sorted(bounds) != bounds or bounds[-1] > len(names):
                raise DamagedFileError("its weights' names overlap", part=METADATA)
            rows = {
                names[start:end].decode("utf-8", "backslashreplace"): row
                for row, (start, end) in enumerate(pairwise(bounds))
            }
            if len(rows) != len(self):
                raise DamagedFileError("two weights have one name", part=METADATA)
            self._all_rows = rows
        return self._all_rows

    def row(self, name: str) -> int:
        """Return a weight's row, or raise `KeyError`. One lookup does not decode every name."""
        if self._all_rows is not None:
            return self._all_rows[name]
        if name not in self._found_rows:
            key, rows = name.encode(errors="surrogatepass"), self._sorted_rows
            position = bisect_left(rows, key, key=self._name)
            if position == len(rows) or self._name(rows[position]) != key:
                raise KeyError(name)
            self._found_rows[name] = rows[position]
        return self._found_rows[name]

    def tensor_type(self, row: int) -> Tensor:
        return self._tensor_type(self._columns["kind"][row])

    def tensor_type_counts(self) -> list[tuple[Tensor, int]]:
        """Return each tensor type that is in use, with the number of weights that have it."""
        counts = Counter(self._columns.get("kind", ()))
        return [(self._tensor_type(index), count) for index, count in counts.items()]

    def tensor_types(self) -> list[Tensor]:
        """Return every tensor type. The column `kind` has each weight's index into them."""
        count = len(self._columns.get("kinds", ()))
        if len(self):
            checked_index(max(self._columns["kind"]), count)
        return list(map(self._tensor_type, range(count)))

    def column(self, name: str) -> list[int]:
        """Return one number of each weight. An absent column is all zeros."""
        return list(self._columns[name]) if name in self._columns else [0] * len(self)

    def locate(self, row: int) -> WeightLocation:
        columns = self._columns
        segment, size = columns["segment"][row], columns["size"][row]
        offset_in_segment = columns["offset"][row] if "offset" in columns else 0
        file = columns["file"][row] if "file" in columns else NO_INDEX
        file_offset = columns["file_offset"][row] if "file" in columns else 0
        return WeightLocation(segment, size, offset_in_segment, file, file_offset)

    def check_order(self) -> None:
        """Raise unless a binary search finds every weight."""
        self.rows()
        if any(before >= after for before, after in pairwise(map(self._name, self._sorted_rows))):
            raise DamagedFileError("its weights are out of order", part=METADATA)

    def _tensor_type(self, index: int) -> Tensor:
        if index not in self._tensor_types:
            tables = self._columns.get("kinds", ())
            with in_part(METADATA):
                table = tables[checked_index(index, len(tables))]
                self._tensor_types[index] = read_dataclass(Tensor, table)
        return self._tensor_types[index]

    def _name(self, row: int) -> bytes:
        ends = self._name_ends
        end = ends[checked_index(row, len(ends))]
        return bytes(self._names[ends[row - 1] if row else 0 : end])


class WeightIndexBuilder:
    """Collects a model's weights as they are written."""

    def __init__(self) -> None:
        self.tensor_types: list[Tensor] = []
        self._type_indices: dict[object, int] = {}
        self._rows: list[tuple[Any, ...]] = []

    def add_tensor_type(self, tensor: Tensor) -> int:
        """Add this tensor's type unless it is already listed, and return its index."""
        index = self._type_indices.get(key := _type_key(tensor))
        if index is None:
            index = self._type_indices[key] = len(self.tensor_types)
            self.tensor_types.append(tensor)
        return index

    def add(self, name: str, type_index: int, location: Sequence[int]) -> None:
        """Add a weight. `location` is a `WeightLocation`, or a plain tuple, which is quicker."""
        self._rows.append((name, type_index, *location))

    def to_columns(self) -> dict[str, Any] | None:
        """Return the fields of the schema's `WeightIndex`, or None if there are no weights."""
        if not self._rows:
            return None
        if len(self._rows) > MAX_WEIGHTS:
            raise SpecError("weights", f"expected at most {MAX_WEIGHTS} in a model")
        names, indices, segments, sizes, offsets, files, starts = zip(*self._rows, strict=True)
        encoded = _encode_names(names)
        any_in_file = files.count(NO_INDEX) < len(files)
        return {
            "names": b"".join(encoded),
            "name_ends": list(accumulate(map(len, encoded))),
            "sorted_rows": sorted(range(len(encoded)), key=encoded.__getitem__),
            "kinds": _without_names(self.tensor_types),
            "kind": indices,
            "segment": segments,
            "size": sizes,
            "offset": offsets if any(offsets) else None,
            "file": files if any_in_file else None,
            "file_offset": starts if any_in_file else None,
        }


def _without_names(tensors: Iterable[Tensor]) -> list[dict[str, Any]]:
    return [stored_fields(tensor) | {"name": None} for tensor in tensors]


def _encode_names(names: Sequence[str]) -> list[bytes]:
    if len(set(names)) < len(names):
        ((repeated, _),) = Counter(names).most_common(1)
        raise SpecError("weights", f"expected unique names, found a duplicate of {repeated!r}")
    try:
        return list(map(str.encode, names))
    except (TypeError, UnicodeEncodeError):  # The slower check says which name is wrong.
        return [text("weights", name).encode() for name in names]


def _check_columns(
    noun: str, columns: Mapping[str, Any], lengths: Mapping[str, int], *, over_limit: bool
) -> None:
    if over_limit:
        raise DamagedFileError(f"it lists more {noun} than the limit", part=METADATA)
    for name, length in lengths.items():
        if (found := len(columns.get(name, ()))) != length:
            problem = f"column {name!r} of its {noun} has {found} entries, expected {length}"
            raise DamagedFileError(problem, part=METADATA)
