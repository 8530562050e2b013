"""safetensors: a 64-bit length, a JSON header of that length, and then the tensors' bytes.

The tensors follow each other without a gap. A sharded model is read through its *index*, a JSON
file whose `weight_map` gives each tensor's shard. The format is described in the README of
github.com/huggingface/safetensors.
"""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from modelfmt import errors
from modelfmt.model.contents import ReadResult, Repairs, Submodel, Weight
from modelfmt.model.memory import memory_with_basis
from modelfmt.model.model import Model
from modelfmt.model.names import data_file_name
from modelfmt.model.tensor import Tensor, dense_bytes
from modelfmt.wire import text
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import HEAD_BYTES, Source
from modelfmt.wording import pluralize

SUFFIX = ".safetensors"
DTYPES = {
    "BOOL": "BOOL", "U8": "UINT8", "I8": "INT8", "U16": "UINT16", "I16": "INT16",
    "U32": "UINT32", "I32": "INT32", "U64": "UINT64", "I64": "INT64",
    "F16": "FLOAT16", "BF16": "BFLOAT16", "F32": "FLOAT32", "F64": "FLOAT64", "C64": "COMPLEX64",
    "F8_E4M3": "FLOAT8_E4M3FN", "F8_E4M3FNUZ": "FLOAT8_E4M3FNUZ", "F8_E5M2": "FLOAT8_E5M2",
    "F8_E5M2FNUZ": "FLOAT8_E5M2FNUZ", "F8_E8M0": "FLOAT8_E8M0FNU",
    "F6_E2M3": "FLOAT6_E2M3FN", "F6_E3M2": "FLOAT6_E3M2FN", "F4": "FLOAT4_E2M1FN",
}  # fmt: skip

_LENGTH = struct.Struct("<Q")
_LONGEST_HEADER = 100_000_000  # the format's own limit
_LONGEST_PLAUSIBLE_HEADER = 1 << 40  # any eight bytes of text, read as a length, exceed this
_OBJECT_START = re.compile(rb'\s*\{\s*("|\}|\Z)')
_SAMPLE_BYTES = 1 << 16  # enough to recognize a header, an index, or a copy made in text mode


class _Header(NamedTuple):
    """What the header of one file says."""

    weights: list[Weight]
    """They are sorted by name, as the format's own library lists them."""
    metadata: Any
    warnings: list[str]


def matches(bundle: Bundle) -> bool:
    return _starts_with_header(bundle.entry) or bundle.parse_once(_parse_index) is not None


def read(bundle: Bundle) -> ReadResult:
    if not _starts_with_header(bundle.entry):
        return _read_sharded(bundle, bundle.parse_once(_parse_index))
    header = _read_header(bundle.entry)
    return ReadResult([_submodel(header.weights, header.metadata)], warnings=header.warnings)


def read_neighbour(bundle: Bundle, name: str) -> ReadResult:
    """Read the safetensors, or the index of shards, that lies beside a bundle's entry."""
    source = bundle.open(name)
    if name.lower().endswith(SUFFIX):
        header = _read_shard(source)
        submodel = _submodel([weight._replace(file=name) for weight in header.weights], None)
        warnings = [f"{name}: {warning}" for warning in header.warnings]
        return ReadResult([submodel], {name: 0}, warnings, data_format="safetensors")
    with errors.in_file(source.name):
        index = read_json(source)
        if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
            raise errors.DamagedFileError("the index of its shards has no weight_map")
        if not index["weight_map"]:
            raise errors.DamagedFileError("the index of its shards lists no weights")
        return _read_sharded(bundle, index)._replace(other_files=[name])


def _read_sharded(bundle: Bundle, index: Any) -> ReadResult:
    locations = index["weight_map"]
    if not all(isinstance(location, str) for location in locations.values()):
        raise errors.DamagedFileError("its weight_map gives something other than file names")
    file_names = {location: data_file_name(location) for location in set(locations.values())}
    shard_of = {name: file_names[location] for name, location in locations.items()}
    shards = sorted(set(shard_of.values()))
    headers = bundle.for_each(lambda shard: _read_shard(bundle.open(shard)), shards)
    weights, repairs = {}, Repairs()
    for shard, header in zip(shards, headers, strict=True):
        for warning in header.warnings:
            repairs.add(warning, shard)
        for weight in header.weights:
            if weight.tensor.name not in shard_of:
                repairs.add("not in the index, but listed from its shard", weight.tensor.name)
            if shard_of.get(weight.tensor.name, shard) == shard:
                weights[weight.tensor.name] = weight._replace(file=shard)
    if missing := shard_of.keys() - weights.keys():
        name = min(missing)
        raise errors.DamagedFileError(f"{shard_of[name]} does not hold {name!r}")
    submodel = _submodel([weights[name] for name in sorted(weights)], index.get("metadata"))
    return ReadResult(
        [submodel], dict.fromkeys(shards, 0), repairs.warnings(), data_format="safetensors"
    )


def encode_header(tensors: Sequence[tuple[Tensor, int]]) -> bytes:
    """Return all that comes before the bytes of these tensors. Each is given with its size."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    entries, end = {}, 0
    for tensor, size in tensors:
        code, offsets = codes[tensor.dtype or ""], [end, end + size]
        entries[tensor.name] = {"dtype": code, "shape": tensor.shape, "data_offsets": offsets}
        end += size
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return _LENGTH.pack(len(header)) + header


def read_json(source: Source) -> Any:
    """Parse an index or a config as Python does. NaN and Infinity are allowed, and become text."""
    text.refuse_failed_download(source.head(HEAD_BYTES))
    document = text.decode_source(source)
    try:
        return json.loads(document, parse_constant=str)
    except (ValueError, RecursionError):
        return text.parse_json(document)  # It is stricter, so it raises too, and explains why.


def _submodel(weights: Sequence[Weight], metadata: Any) -> Submodel:
    memory = memory_with_basis(weights=(sum(weight.size for weight in weights), "computed"))
    info = {"format": "safetensors", "metadata": metadata or None}
    return Submodel(Model(info=info, mem_usage=memory), weights)


def _starts_with_header(source: Source) -> bool:
    if source.size <= _LENGTH.size:
        return False
    (length,) = _LENGTH.unpack(source.read(0, _LENGTH.size))
    if not 2 <= length <= _LONGEST_PLAUSIBLE_HEADER:
        return False
    head = source.read(_LENGTH.size, min(length, _SAMPLE_BYTES, source.size - _LENGTH.size))
    return _OBJECT_START.match(head) is not None


def _parse_index(bundle: Bundle) -> Any:
    """Return the JSON of a sharded model's index, or None if the entry is not one."""
    source = bundle.entry
    if text.peek(bundle.head).lstrip()[:1] not in ("{", ""):  # A photo is spared the larger read.
        return None
    opening = text.peek(source.head(_SAMPLE_BYTES))
    if not opening.lstrip().startswith("{") or '"weight_map"' not in opening:
        return None
    try:
        index = read_json(source)
    except errors.ModelError:
        return None  # it will be reported as the broken JSON that it is
    return index if isinstance(index.get("weight_map"), dict) else None


def _read_shard(shard: Source) -> _Header:
    with errors.in_file(shard.name):
        if _starts_with_header(shard):
            return _read_header(shard)
        text.refuse_failed_download(shard.head(HEAD_BYTES))
        if shard.base_name.lower().endswith(SUFFIX):
            raise errors.DamagedFileError("it does not start with a header")
        # PyTorch's pickled shards have an index of the same form.
        reason = "this shard is not safetensors, and no other kind is read"
        raise errors.UnsupportedFileError(reason)


def _read_header(source: Source) -> _Header:
    (length,) = _LENGTH.unpack(source.read(0, _LENGTH.size))
    if length > _LONGEST_HEADER:
        raise errors.UnknownFormatError(  # as in release 1.0, which could then wrap the file
            f"its safetensors header of {length:,} bytes is over the format's limit "
            f"of {_LONGEST_HEADER:,}"
        )
    header = text.parse_json(text.decode(source.read(_LENGTH.size, length)))
    metadata = header.pop("__metadata__", None)
    end = start = _LENGTH.size + length
    weights = [_weight(name, header[name], start) for name in sorted(header)]
    for weight in sorted(weights, key=lambda weight: (weight.offset, weight.size)):
        if weight.offset != end:
            name = weight.tensor.name
            raise errors.DamagedFileError(f"{name!r} does not follow the tensor before it")
        end += weight.size
    if source.size < end:
        raise errors.TruncatedFileError(source.size, end)
    if not (trailing := source.size - end):
        return _Header(weights, metadata, [])
    # A copy in text mode also makes a file longer, by a carriage return before each line feed.
    sample = source.read(start, min(end - start, _SAMPLE_BYTES))
    if sample.count(b"\n") == sample.count(b"\r\n") >= min(trailing, 3):
        raise errors.DamagedFileError(f"found {source.size} bytes, expected {end}")
    found = f"found {pluralize(trailing, 'byte')} after the last tensor, which modelfmt ignores"
    return _Header(weights, metadata, [f"{found}; the safetensors library refuses such a file"])


def _weight(name: str, entry: Any, data_start: int) -> Weight:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(begin), int(end)]}:
            with errors.at_json_path(name):
                tensor = Tensor(name=name, dtype=DTYPES.get(code, code), shape=shape)
        case _:
            raise errors.DamagedFileError(f"{name!r} lacks a dtype, a shape or offsets")
    size = end - begin
    if size < 0 or -1 in shape or dense_bytes(tensor.dtype, tensor.shape) not in (size, None):
        raise errors.DamagedFileError(f"the {size} bytes of {name!r} do not fit its shape")
    return Weight(tensor, size, data_start + begin)
