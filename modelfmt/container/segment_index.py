"""The list of a container's segments, held as columns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from modelfmt.container.digests import DIGEST_BYTES
from modelfmt.errors import DamagedFileError
from modelfmt.limits import MAX_SEGMENTS
from modelfmt.wire.flatbuffer import checked_index

RAW, ZSTD_PLANES, ZSTD_ROTATED_PLANES = range(3)
_NO_DIGEST = bytes(DIGEST_BYTES)


class Encoding(NamedTuple):
    """How a compressed segment is stored."""

    codec: int
    stored_size: int
    chunk_size: int
    element_width: int
    stored_digest: bytes


class Segment(NamedTuple):
    offset: int
    size: int
    digest: bytes
    encoding: Encoding | None = None

    @property
    def stored_size(self) -> int:
        return self.encoding.stored_size if self.encoding else self.size


class SegmentIndex:
    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.columns = columns
        self._count = count = len(columns.get("offset", ()))
        lengths = {"size": count, "digests": count * DIGEST_BYTES}
        if "codec" in columns:
            lengths |= dict.fromkeys(("codec", "stored_size", "chunk_size", "element_width"), count)
            lengths["stored_digests"] = count * DIGEST_BYTES
        check_columns("segments", columns, lengths, MAX_SEGMENTS - count)

    @classmethod
    def of(cls, segments: Sequence[tuple[int, int, bytes, Encoding | None]]) -> SegmentIndex:
        offsets, sizes, digests, encodings = zip(*segments, strict=True) if segments else [()] * 4
        columns: dict[str, Any] = {"offset": offsets, "size": sizes, "digests": b"".join(digests)}
        if any(encodings):
            rows = (
                encoding or (RAW, size, 0, 0, _NO_DIGEST)
                for encoding, size in zip(encodings, sizes, strict=True)
            )
            *numbers, stored_digests = zip(*rows, strict=True)
            columns |= zip(Encoding._fields, numbers, strict=False)
            columns["stored_digests"] = b"".join(stored_digests)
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
            numbers = (columns[name][row] for name in Encoding._fields[:-1])
            encoding = Encoding._make([*numbers, bytes(columns["stored_digests"][digest])])
        offset, size = columns["offset"][row], columns["size"][row]
        return Segment(offset, size, bytes(columns["digests"][digest]), encoding)


def check_columns(
    what: str, columns: Mapping[str, Any], lengths: Mapping[str, int], rows_to_spare: int
) -> None:
    if rows_to_spare < 0:
        raise DamagedFileError(f"it lists more {what} than the limit", part="the metadata")
    for name, length in lengths.items():
        if (found := len(columns.get(name, ()))) != length:
            raise DamagedFileError(
                f"column {name!r} of its {what} has {found} entries, expected {length}",
                part="the metadata",
            )
