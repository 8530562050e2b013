"""GGUF: the keys and the weights of a model for llama.cpp, or for another user of ggml.

The file has no graph, and so no inputs, outputs or operators. The engine builds them in code, from
`general.architecture` and the keys that start with its value. `header` parses one file, and
`memory` works out what llama.cpp allocates for it.

A large model is split into parts, each a whole GGUF, which are found by their names. Only the
first has the model's keys. Houmo uses the format as an archive: each tensor is then a file.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from modelfmt.errors import DamagedFileError, ModelError, SpecError, in_file
from modelfmt.model.computation import Computation, Compute
from modelfmt.model.contents import Member, ReadResult, Submodel, Weight
from modelfmt.model.memory import memory_with_basis
from modelfmt.model.model import Model
from modelfmt.model.names import check_file_names, data_file_name
from modelfmt.model.tensor import element_count
from modelfmt.model.values import freeze
from modelfmt.vendors import registry
from modelfmt.vendors.gguf.header import MAGIC, Header, read_header
from modelfmt.vendors.gguf.memory import with_engine_memory
from modelfmt.wire import text
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import HEAD_BYTES
from modelfmt.wording import join_names, pluralize

_PART_NAME = re.compile(r"(?is)(.*-)(\d{5})(-of-(\d{5})\.gguf)")

# Keys of `info`, each with the key that it comes from.
_GENERAL_KEYS = {
    "architecture": "general.architecture",
    "model_name": "general.name",
    "description": "general.description",
    "author": "general.author",
    "license": "general.license",
}
_HOUMO_TEXTS = {"target": "target", "version": "version"}
_HOUMO_COUNTS = {
    "core_num": "core_num",
    "batch_num": "batch",
    "device_num": "device_num",
    "context_length": "context_length",
}


def read(bundle: Bundle) -> ReadResult:
    parts = _read_parts(bundle)
    first = next(iter(parts.values()))
    weights = [w._replace(file=name) for name, part in parts.items() for w in part.weights]
    _check_names(weights, first.metadata.get("split.tensors.count") if len(parts) > 1 else None)
    if first.metadata.get("is_hmm") is True:
        found = _read_houmo(first, weights)
    else:
        has_exact_sizes = all(part.has_exact_sizes for part in parts.values())
        found = ReadResult([_submodel(first, weights, has_exact_sizes)])
    return found._replace(
        data_files={name: 0 for name in parts if name is not None},
        data_format="gguf",
        warnings=[*found.warnings, *(each for part in parts.values() for each in part.warnings)],
    )


def _submodel(header: Header, weights: Sequence[Weight], has_exact_sizes: bool) -> Submodel:
    bytes_by_dtype: Counter[str | None] = Counter()
    for weight in weights:
        bytes_by_dtype[weight.tensor.dtype] += weight.size
    info = _info(header, {"bytes_by_dtype": dict(bytes_by_dtype.most_common()) or None})
    memory = memory_with_basis(
        kernel=(0, "computed"),
        weights=(bytes_by_dtype.total(), "computed" if has_exact_sizes else "estimated"),
    )
    model = with_engine_memory(Model(info=info, mem_usage=memory), header.metadata, weights)
    parameters = sum(element_count(weight.tensor.shape) or 0 for weight in weights)
    return Submodel(model, weights, computation=Computation(compute=Compute(parameters=parameters)))


def _info(header: Header, facts: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "format": "gguf",
        "format_version": header.version,
        "byte_order": "big" if header.is_big_endian else None,
        **_texts(header.metadata, _GENERAL_KEYS),
        **facts,
        "metadata": header.metadata or None,
    }


def _texts(values: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, str]:
    """Return the values that are text, under our keys for them."""
    found = {ours: values.get(theirs) for ours, theirs in keys.items()}
    return {key: value for key, value in found.items() if value and isinstance(value, str)}


def _check_names(weights: Sequence[Weight], stated_count: object) -> None:
    counts = Counter(weight.tensor.name for weight in weights)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise DamagedFileError(f"it has several tensors named {repeated[0]!r}")
    if stated_count not in (None, len(weights)):
        found = pluralize(len(weights), "tensor")
        raise DamagedFileError(f"its parts hold {found}, but state {stated_count}")


# Split models.


def _read_parts(bundle: Bundle) -> dict[str | None, Header]:
    """Return each part's header by its file's name, in order. The entry's name is None."""
    entry = read_header(bundle.entry)
    count = entry.metadata.get("split.count")
    if type(count) is not int or count < 2:  # A file that was merged again states 0.
        return {None: entry}
    own_name = bundle.entry.base_name
    names = _part_names(own_name, count)
    others = [name for name in names if name != own_name]
    headers = {own_name: entry, **_read_other_parts(bundle, others)}
    for number, name in enumerate(names):
        stated = headers[name].metadata
        is_same_split = all(
            stated.get(key) == entry.metadata.get(key)
            for key in ("split.count", "split.tensors.count")
        )
        if stated.get("split.no") != number or not is_same_split:
            raise DamagedFileError(f"{name!r} is not part {number + 1} of this model")
    return {None if name == own_name else name: headers[name] for name in names}


def _part_names(name: str, count: int) -> list[str]:
    match = _PART_NAME.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[4]) == count:
        raise DamagedFileError(
            f"it is one of {count} parts, which are found by their names; "
            f"keep them together, named as in NAME-00001-of-{count:05}.gguf"
        )
    return [f"{match[1]}{number:05}{match[3]}" for number in range(1, count + 1)]


def _read_other_parts(bundle: Bundle, names: Sequence[str]) -> dict[str, Header]:
    def read_part(name: str) -> Header:
        if (source := bundle.find(name)) is None:
            raise DamagedFileError(f"its part {name!r} is missing; put it beside the others")
        with in_file(source.name):
            if not (head := source.head(HEAD_BYTES)).startswith(MAGIC):
                text.refuse_failed_download(head)
                raise DamagedFileError("this part does not start as a GGUF does")
            return read_header(source)

    return dict(zip(names, bundle.for_each(read_part, names), strict=True))


# Houmo's GGUF, as `convert_hm_to_gguf.py` of github.com/houmo-ai/llama.cpp writes it.


def _read_houmo(header: Header, tensors: Sequence[Weight]) -> ReadResult:
    """Describe an archive of compiled programs, which keep their weights and memory to themselves.

    Its other keys are those of the model before it was compiled, so no figure follows from them.
    """
    facts, warnings = _houmo_facts(header.metadata.get("hmm.info"))
    members, weights = [], []
    for tensor in tensors:
        if tensor.tensor.dtype != "INT8" or len(tensor.tensor.shape or ()) != 1:
            weights.append(tensor)
        elif tensor.file is None:
            name = data_file_name(tensor.tensor.name)
            format_ = registry.format_by_extension(name)
            members.append(Member(name, tensor.offset or 0, tensor.size, format_))
    if parts := sorted({tensor.file for tensor in tensors if tensor.file}):
        warnings.append(f"the files inside {join_names(parts)} are listed when that is opened")
    try:
        check_file_names(member.name for member in members)
    except SpecError as error:
        raise DamagedFileError(error.cause) from error
    model = Model(info=_info(header, {"target_vendor": "Houmo", **facts}))
    return ReadResult([Submodel(model, weights)], warnings=warnings, members=members)


def _houmo_facts(stated: object) -> tuple[dict[str, Any], list[str]]:
    """Return what `hmm.info` says, under readhmm's keys, and any warnings about it."""
    if stated is None:
        return {}, []
    info = None
    with suppress(ModelError):
        info = freeze(text.parse_json(stated)) if isinstance(stated, str) else None
    if not isinstance(info, Mapping):
        return {}, ["its hmm.info is not a JSON object, so its target is unknown"]
    if info.get("version") == "" and info.get("context_length") == 0:
        return {}, ["it was converted without readhmm, so hmm.info only guesses target and cores"]
    found = {ours: info.get(theirs) for ours, theirs in _HOUMO_COUNTS.items()}
    counts = {key: count for key, count in found.items() if type(count) is int and count > 0}
    return {**_texts(info, _HOUMO_TEXTS), **counts}, []
