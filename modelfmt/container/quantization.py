"""The quantization of a model's inner tensors, if it is too bulky for the metadata.

The FlatBuffer spends eight bytes on each scale and zero point, and every edit copies it. A
quantized language model has millions of them. They therefore go into the payload, as one zstd
frame: JSON that describes each tensor, followed by the numbers in the narrowest types that hold
them exactly. A list that a weight already holds is not stored again, but *borrowed* from it.

The frame lies in raw segments. The segments' own codecs need numpy, which takes longer to import
than `readmodel --all` takes to run. `docs/format.md` has the layout.
"""

from __future__ import annotations

import json
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import chain
from typing import Any, NamedTuple

import zstandard

from modelfmt.container.indexes import WeightIndex
from modelfmt.container.reader import Container, verified
from modelfmt.container.workers import digest, digest_of_blocks
from modelfmt.errors import DamagedFileError, at_json_path, json_step
from modelfmt.limits import MAX_QUANT_BYTES, MAX_QUANT_RATIO, WorkBudget
from modelfmt.model import dtypes
from modelfmt.model.model import Model, changed
from modelfmt.model.quant import Quant
from modelfmt.model.values import EMPTY, ceil_div, integer, text
from modelfmt.wire.flatbuffer import checked_index
from modelfmt.wire.locations import Buffer
from modelfmt.wire.source import Extent
from modelfmt.wire.text import parse_json

InnerQuants = Mapping[str, Quant | None]
"""A model's whole `quant_info`, in its order, with None for each entry that the metadata holds."""

# The types of each list, narrowest first, with their codes in `struct`. It has none for BFLOAT16,
# whose bits are handled as an integer. The numbers are stored in this order of types.
_SCALE_TYPES = {"FLOAT16": "e", "BFLOAT16": "H", "FLOAT32": "f", "FLOAT64": "d"}
_ZERO_TYPES = {"UINT8": "B", "INT8": "b", "UINT16": "H", "INT16": "h", "INT32": "i", "INT64": "q"}
_TYPES = {"scale": _SCALE_TYPES, "zero_point": _ZERO_TYPES}
_CODES = _SCALE_TYPES | _ZERO_TYPES
_WIDTHS = {dtype: struct.calcsize("<" + code) for dtype, code in _CODES.items()}
_FIELDS = [field.name for field in fields(Quant)]
_LENGTH = struct.Struct("<I")

_BULKY_FROM_BYTES = 2048  # Less stays in the metadata, where a reader of format 1.0 sees it.
_BYTES_PER_TABLE = 72  # This is about what a `Quant` table takes, without its name and numbers.
_BORROW_FROM_VALUES = 16
_SLOW_LEVEL_UP_TO_BYTES = 256 << 10


# Dividing a model between the metadata and the payload.


def outline_of(model: Model, stored: InnerQuants | None = None) -> Model:
    """Return what the metadata is to hold of a model whose inner quantization is in the payload.

    That is the model without it, except for entries which differ from those already `stored`.
    """
    outer = _outer_names(model)
    kept = {
        name: quant
        for name, quant in model.quant_info.items()
        if name in outer or (stored is not None and not _is_same(quant, stored.get(name)))
    }
    return changed(model, quant_info=kept)


def completed(outline: Model, stored: InnerQuants) -> Model:
    """Return the whole model. An entry of the metadata overrules a stored one, in its place."""
    outer = _outer_names(outline)  # The metadata alone describes these.
    merged = {name: None if name in outer else quant for name, quant in stored.items()}
    merged |= outline.quant_info
    return changed(outline, quant_info={name: quant for name, quant in merged.items() if quant})


def _outer_names(model: Model) -> set[str]:
    return {tensor.name for tensor in model.inputs + model.outputs}


def _is_same(quant: Quant, other: Quant | None) -> bool:
    # The parameters are compared as text too, since 1, 1.0 and True are equal as values.
    return quant == other and repr(quant.parameters) == repr(other and other.parameters)


# Writing.


def encode(
    model: Model, weight_sizes: Sequence[int], weight_digest: Callable[[int], bytes | None]
) -> bytes | None:
    """Return a model's inner quantization as it is stored, or None to keep it in the metadata.

    `weight_digest` is given a weight's row. It returns None if the weight cannot be read.
    """
    outer = _outer_names(model)
    inner = {name: quant for name, quant in model.quant_info.items() if name not in outer}
    if sum(map(_size_in_metadata, inner, inner.values())) < _BULKY_FROM_BYTES:
        return None
    numbers = _NumberWriter(weight_sizes, weight_digest)
    entries = dict.fromkeys(model.quant_info)
    entries |= {name: numbers.describe(quant) for name, quant in inner.items()}
    document = {"tensors": entries, "borrowed_digest": digest_of_blocks(numbers.borrowed).hex()}
    described = json.dumps(document, separators=(",", ":")).encode()
    parts = [_LENGTH.pack(len(described)) + described, *numbers.planes()]
    size = sum(map(len, parts + numbers.borrowed))
    if size > MAX_QUANT_BYTES:
        return None
    # A reader bounds its work by the stored size, so a frame that is very small is padded.
    return _compress(parts).ljust(ceil_div(size, MAX_QUANT_RATIO), b"\0")


def _size_in_metadata(name: str, quant: Quant) -> int:
    return _BYTES_PER_TABLE + len(name) + 8 * (len(quant.scale or ()) + len(quant.zero_point or ()))


def _compress(parts: Sequence[bytes]) -> bytes:
    """Return one frame. Each part ends a block, so that it gets an entropy code of its own."""
    size = sum(map(len, parts))
    level = 19 if size <= _SLOW_LEVEL_UP_TO_BYTES else 1
    stream = zstandard.ZstdCompressor(level).compressobj(size)
    end_block = zstandard.COMPRESSOBJ_FLUSH_BLOCK
    return b"".join(
        [*(stream.compress(p) + stream.flush(end_block) for p in parts), stream.flush()]
    )


class _NumberWriter:
    """Finds a place for each list of scales or zero points: in a weight, or after the JSON."""

    def __init__(
        self, weight_sizes: Sequence[int], weight_digest: Callable[[int], bytes | None]
    ) -> None:
        self.borrowed: list[bytes] = []
        self._stored = {dtype: bytearray() for dtype in _CODES}
        self._weight_digest = weight_digest
        self._unhashed_rows: dict[int, list[int]] = defaultdict(list)  # The keys are sizes.
        self._row_by_digest: dict[bytes | None, int] = {}
        for row, size in enumerate(weight_sizes):
            self._unhashed_rows[size].append(row)

    def describe(self, quant: Quant) -> dict[str, Any]:
        """Return a tensor's entry in the JSON."""
        return {
            name: self._place(value, _TYPES[name]) if name in _TYPES else value
            for name in _FIELDS
            if (value := getattr(quant, name)) not in (None, EMPTY)
        }

    def planes(self) -> Iterator[bytes]:
        for dtype, data in self._stored.items():
            width = _WIDTHS[dtype]
            yield from (bytes(data[byte::width]) for byte in range(width))

    def _place(self, values: Sequence[float], types: Mapping[str, str]) -> dict[str, Any]:
        forms = _exact_forms(values, types)
        narrowest = next(forms)
        if len(values) >= _BORROW_FROM_VALUES:
            for dtype, data in chain([narrowest], forms):
                if (row := self._weight_with(data)) is not None:
                    self.borrowed.append(data)
                    return {"dtype": dtype, "weight": row}
        dtype, data = narrowest
        self._stored[dtype] += data
        return {"dtype": dtype, "count": len(values)}

    def _weight_with(self, data: bytes) -> int | None:
        """Return the row of a weight with these bytes. Only weights of that size are hashed."""
        for row in self._unhashed_rows.pop(len(data), ()):
            self._row_by_digest.setdefault(self._weight_digest(row), row)
        return self._row_by_digest.get(digest(data))


def _exact_forms(values: Sequence[float], types: Mapping[str, str]) -> Iterator[tuple[str, bytes]]:
    """Yield the values as each type that holds them exactly. The last of the types always does."""
    import numpy as np

    *_, widest = types.values()
    exact = np.array(values, widest)
    for dtype, code in types.items():
        with np.errstate(all="ignore"):
            if dtype == "BFLOAT16":
                narrow = exact.astype("<f").view("<H")[1::2]
                restored = (narrow.astype(np.uint32) << 16).view(np.float32)
            else:
                narrow = restored = exact.astype("<" + code)
        if (restored == exact).all():
            yield dtype, narrow.tobytes()


# Reading.


class _Encoded(NamedTuple):
    """A model's inner quantization as it was read from the file, with its numbers still packed."""

    entries: Mapping[str, Mapping[str, Any] | None]
    planes: memoryview
    borrowed: Mapping[int, Buffer]  # The keys are the rows of the weights.


class QuantReader:
    """Reads the inner quantization of a container's models. What they share is decoded once."""

    def __init__(self, container: Container) -> None:
        self._container = container
        self._fetched: dict[Sequence[int], _Encoded] = {}
        self._decoded: dict[Sequence[int], InnerQuants] = {}
        # Lists that repeat a segment could have the same few bytes decoded without end.
        metadata = container.metadata
        listed = chain.from_iterable(set(map(metadata.inner_quant, metadata.names)))
        budget = WorkBudget(container.source.size, per_byte=2, free=0)
        budget.charge(sum(metadata.segments.sizes[index] for index in listed))

    def read(self, model: str) -> InnerQuants:
        segments = self._container.metadata.inner_quant(model)
        if segments not in self._decoded:
            encoded = self._fetched.get(segments) or _fetch(self._container, model)
            self._decoded[segments] = _decode(encoded)
        return self._decoded[segments]

    def prefetch(self, model: str) -> None:
        """Take from the file what `read` will need. This is far quicker than decoding it."""
        segments = self._container.metadata.inner_quant(model)
        if segments not in self._decoded and segments not in self._fetched:
            self._fetched[segments] = _fetch(self._container, model)


def _fetch(container: Container, model: str) -> _Encoded:
    content, allowed_bytes = _decompress(container, container.metadata.inner_quant(model))
    end = _LENGTH.size + int.from_bytes(content[: _LENGTH.size], "little")
    document = parse_json(content[_LENGTH.size : end].decode(errors="replace"))
    entries = _checked_entries(document)

    weights, places = container.metadata.weights[model], _places(entries)
    rows = [checked_index(place["weight"], len(weights)) for place in places if "weight" in place]
    if len(content) + sum(weights.locate(row).size for row in rows) > allowed_bytes:
        raise DamagedFileError("it refers to more numbers than its size allows")
    borrowed = _read_weights(container, weights, rows)
    if digest_of_blocks(borrowed[row] for row in rows).hex() != document.get("borrowed_digest"):
        raise DamagedFileError("the weights that hold its numbers do not match their digest")
    return _Encoded(entries, memoryview(content)[end:], borrowed)


def _decode(encoded: _Encoded) -> InnerQuants:
    stored = _join_planes(encoded.planes, _places(encoded.entries))

    def take_numbers(place: Mapping[str, Any]) -> tuple[Any, ...]:
        dtype = place["dtype"]
        if "weight" in place:
            return _unpack(encoded.borrowed[place["weight"]], dtype)
        size = place["count"] * _WIDTHS[dtype]
        data, stored[dtype] = stored[dtype][:size], stored[dtype][size:]
        return _unpack(data, dtype)

    quants: dict[str, Quant | None] = dict.fromkeys(encoded.entries)
    for name, entry in encoded.entries.items():
        if entry is not None:
            numbers = {key: take_numbers(entry[key]) for key in _TYPES if key in entry}
            quants[name] = _quant(name, {**entry, **numbers})
    return quants


def _places(entries: Mapping[str, Mapping[str, Any] | None]) -> list[Mapping[str, Any]]:
    """Return where each list of numbers is, in the order in which they are stored."""
    return [entry[key] for entry in entries.values() if entry for key in _TYPES if key in entry]


def _decompress(container: Container, segments: Sequence[int]) -> tuple[bytes, int]:
    """Return the frame's content, and the bytes to which it and the borrowed lists may add up."""
    frame = b"".join(chain.from_iterable(_checked_blocks(container, index) for index in segments))
    allowed_bytes = min(len(frame) * MAX_QUANT_RATIO, MAX_QUANT_BYTES)
    try:
        if not 0 < zstandard.frame_content_size(frame) <= allowed_bytes:
            raise DamagedFileError("it does not declare a size that is allowed")
        return zstandard.ZstdDecompressor().decompress(frame), allowed_bytes
    except zstandard.ZstdError as error:
        raise DamagedFileError("it is not a zstd frame of its declared size") from error


def _checked_blocks(container: Container, index: int) -> Iterator[Buffer]:
    """Return a segment's bytes. Like the metadata, they are checked even with `verify=False`."""
    blocks = container.segment_blocks(index)
    return blocks if container.verifies else verified(blocks, container.segment(index).digest)


def _checked_entries(document: Any) -> dict[str, dict[str, Any] | None]:
    entries = document.get("tensors") if isinstance(document, dict) else None
    if not isinstance(entries, dict) or not all(
        isinstance(e, dict | None) for e in entries.values()
    ):
        raise DamagedFileError("it does not list its tensors")
    return {
        text("tensors", name): entry and _known_fields(entry) for name, entry in entries.items()
    }


def _known_fields(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return a tensor's entry, without the keys that a later version may have added."""
    return {
        key: _checked_place(value, key) if key in _TYPES else value
        for key in _FIELDS
        if (value := entry.get(key)) is not None
    }


def _checked_place(place: Any, key: str) -> dict[str, Any]:
    if not isinstance(place, dict) or str(place.get("dtype")) not in _TYPES[key]:
        raise DamagedFileError(f"a {key} has no type that it may have")
    where = "weight" if "weight" in place else "count"
    return {"dtype": place["dtype"], where: integer(f"{key}.{where}", place.get(where))}


def _read_weights(
    container: Container, weights: WeightIndex, rows: Sequence[int]
) -> dict[int, Buffer]:
    """Return some weights by row. Of a raw segment, which may be huge, no other byte is read."""
    data: dict[int, Buffer] = {}
    extents = {}
    for row in sorted(set(rows), key=weights.locate):
        location = weights.locate(row)
        segment = container.segment(location.segment)
        if segment.encoding or location.offset_in_segment + location.size > segment.size:
            data[row] = container.read_weight(location)
        else:
            extents[row] = Extent(segment.offset + location.offset_in_segment, location.size)
    return data | dict(zip(extents, container.source.gather([*extents.values()]), strict=True))


def _join_planes(planes: memoryview, places: Sequence[Mapping[str, Any]]) -> dict[str, Buffer]:
    """Return the stored numbers of each type, from the byte planes that follow the JSON."""
    counts = dict.fromkeys(_CODES, 0)
    for place in places:
        counts[place["dtype"]] += place.get("count", 0)
    if sum(count * _WIDTHS[dtype] for dtype, count in counts.items()) != len(planes):
        raise DamagedFileError("its numbers are not as many as its tensors have")
    joined: dict[str, Buffer] = {}
    for dtype, count in counts.items():
        width = _WIDTHS[dtype]
        data = bytearray(count * width)
        for byte in range(width):
            data[byte::width], planes = planes[:count], planes[count:]
        joined[dtype] = memoryview(data)
    return joined


def _unpack(data: Buffer, dtype: str) -> tuple[Any, ...]:
    count, rest = divmod(len(data), _WIDTHS[dtype])
    if rest:
        raise DamagedFileError(f"a weight of {len(data)} bytes cannot hold numbers of {dtype}")
    return tuple(dtypes.decode(dtype, bytes(data), count) or ())


def _quant(name: str, entry: Mapping[str, Any]) -> Quant:
    if not isinstance(entry.get("parameters", EMPTY), dict):
        raise DamagedFileError(f"the parameters of {name!r} are not an object")
    with at_json_path(json_step(name)):
        return Quant(**entry)
