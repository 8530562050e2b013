"""LiteRT-LM's `.litertlm`: a language model's TFLite files, tokenizer and settings, in *sections*.

A FlatBuffer at the start lists the sections, each with a type and some key-value pairs. Sections
have no names, so a member is named after its `model_type` pair, or else after its type. A model may
keep its weights in a section of their own, which has the same `model_type`.

The tables follow `schema/core/litertlm_header_schema.fbs`, and the messages follow
`runtime/proto/llm_metadata.proto`, of github.com/google-ai-edge/LiteRT-LM, as litert-lm-builder
0.18.1 ships them.
"""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from modelfmt.errors import DamagedFileError, TruncatedFileError, UnsupportedFileError
from modelfmt.model.contents import Member, ReadResult, Repairs, Submodel, check_members
from modelfmt.model.model import Model
from modelfmt.vendors import embedded
from modelfmt.vendors.embedded import TFLITE, EmbeddedModel
from modelfmt.wire import flatbuffer as fb, protobuf as pb
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.cursor import Cursor
from modelfmt.wire.source import Bytes, Extent, Source

_FIRST_MINOR_WITH_NUMBER_TABLES = 2  # Older files may hold their numbers as structs.
_LONGEST_NAME = 100
_MAX_SETTINGS_BYTES = 1 << 22  # Most of it is a chat template, of some kilobytes.
_MODEL_TYPE, _BACKENDS = "model_type", "backend_constraint"
_DEFAULT_MODEL_TYPE = "tf_lite_prefill_decode"


def read(bundle: Bundle) -> ReadResult:
    source, repairs = bundle.entry, Repairs()
    version, header = _read_header(bundle.data)
    has_numbers = version.minor >= _FIRST_MINOR_WITH_NUMBER_TABLES
    sections = _read_sections(header, source, has_numbers)
    system = _read_pairs(header.system.entries if header.system else (), has_numbers)
    info = {
        "format": "litertlm",
        "format_version": ".".join(map(str, version)),
        **_read_settings(bundle.data, sections, repairs),
    }

    members = {index: section.member for index, section in enumerate(sections)}
    weights = {s.model_type: index for index, s in enumerate(sections) if s.type == _WEIGHTS}
    models = []
    for index, section in enumerate(sections):
        if section.type != _MODEL:
            continue
        found = embedded.read_member(source, section.member)
        if section.model_type in weights and len(found.data_files) == 1:
            # The two get a folder, in which the weights have the name that the model looks for.
            data = weights.pop(section.model_type)
            members[index] = _in_folder(members[index], section.stem, members[index].name)
            members[data] = _in_folder(members[data], section.stem, *found.data_files)
        pairs = {key: value for key, value in section.pairs.items() if key != _MODEL_TYPE}
        stated = {_BACKENDS: pairs.pop(_BACKENDS, None), "metadata": system | pairs or None}
        models.append(EmbeddedModel(section.stem, members[index], found, info | stated))

    described = embedded.describe(source, models, [*members.values()])
    # A file without a model is still described, as one that has no inputs and outputs.
    submodels = described.submodels or [Submodel(Model(info=info | {"metadata": system or None}))]
    warnings = [*repairs.warnings(), *described.warnings]
    return described._replace(submodels=submodels, warnings=warnings)


def _in_folder(member: Member, folder: str, name: str) -> Member:
    return member._replace(name=posixpath.join(folder, name))


# The header


class _Version(NamedTuple):
    major: int
    minor: int
    patch: int


class _Pair(fb.Table):
    key = fb.string(0)
    value_type = fb.u8(1)
    value = fb.table(2, fb.RawTable)


class _Pairs(fb.Table):
    entries = fb.tables(0, _Pair)


class _SectionTable(fb.Table):
    items = fb.tables(0, _Pair)
    begin_offset = fb.u64(1)
    end_offset = fb.u64(2)
    data_type = fb.u8(3)


class _SectionTables(fb.Table):
    objects = fb.tables(0, _SectionTable)


class _Header(fb.Table):
    system = fb.table(0, _Pairs)
    sections = fb.table(1, _SectionTables)


# A pair's value is a table with one field, of the type that its `value_type` selects.
_STRING = 9
_VALUE_FIELDS: Mapping[int, fb.Field[Any]] = {
    1: fb.u8(0), 2: fb.i8(0), 3: fb.u16(0), 4: fb.ScalarType("h", 0)(0), 5: fb.u32(0), 6: fb.i32(0),
    7: fb.f32(0), 8: fb.boolean(0), _STRING: fb.string(0), 10: fb.u64(0), 11: fb.i64(0),
    12: fb.f64(0),
}  # fmt: skip


def _read_header(data: Bytes) -> tuple[_Version, _Header]:
    cursor = Cursor(data)
    major, minor, patch, end = cursor.unpack("8xIII4xQ")
    if major != 1:
        raise UnsupportedFileError(f"it has version {major}.{minor}.{patch}, and we read only 1")
    header = fb.FlatBuffer(data, cursor.skip(end - cursor.position)).root(_Header)
    return _Version(major, minor, patch), header


def _read_pairs(pairs: Iterable[_Pair], has_numbers: bool) -> dict[str, Any]:
    """Return the values by their keys, without those that cannot be read for certain."""
    found = {}
    for pair in pairs:
        field = _VALUE_FIELDS.get(pair.value_type)
        if field and (has_numbers or pair.value_type == _STRING) and (table := pair.value):
            value = field.fget(table)
            is_json = not isinstance(value, float) or math.isfinite(value)
            found[pair.key or ""] = value if is_json else str(value)
    return found


# Sections


class _SectionType(NamedTuple):
    stem: str
    suffix: str
    format: str | None = None


_MODEL, _SETTINGS, _WEIGHTS = 3, 5, 7
_OTHER_TYPE = _SectionType("data", ".bin")
_SECTION_TYPES = {
    2: _SectionType("deprecated", ".bin"),
    _MODEL: _SectionType(_DEFAULT_MODEL_TYPE, ".tflite", TFLITE.name),
    4: _SectionType("tokenizer", ".model", "sentencepiece"),
    _SETTINGS: _SectionType("llm_metadata", ".binpb", "binpb"),
    6: _SectionType("tokenizer", ".zlib", "zlib"),  # A 64-bit size, and then compressed JSON.
    _WEIGHTS: _SectionType(_DEFAULT_MODEL_TYPE, ".weights"),
    8: _SectionType("embedding_metadata", ".binpb", "binpb"),
    9: _SectionType("executor_metadata", ".binpb", "binpb"),
    10: _SectionType("tts_metadata", ".binpb", "binpb"),
    11: _SectionType("asr_metadata", ".binpb", "binpb"),
}


class _Section(NamedTuple):
    type: int
    extent: Extent
    pairs: Mapping[str, Any]
    stem: str = ""
    """The name of its member, without the suffix."""

    @property
    def model_type(self) -> str:
        """The runtime ignores its case, and files for NPUs have it in capitals."""
        return str(self.pairs.get(_MODEL_TYPE) or _DEFAULT_MODEL_TYPE).lower()

    @property
    def member(self) -> Member:
        kind = _SECTION_TYPES.get(self.type, _OTHER_TYPE)
        return Member(self.stem + kind.suffix, *self.extent, kind.format)


def _read_sections(header: _Header, source: Source, has_numbers: bool) -> list[_Section]:
    if header.sections is None:
        raise DamagedFileError("its header has no list of sections")
    embedded.check_member_count(len(header.sections.objects))
    sections: list[_Section] = []
    taken: set[str] = set()
    for index, table in enumerate(header.sections.objects):
        extent = Extent(table.begin_offset, table.end_offset - table.begin_offset)
        if extent.size < 0:
            raise DamagedFileError(f"its section {index} ends before it begins")
        section = _Section(table.data_type, extent, _read_pairs(table.items, has_numbers))
        section = section._replace(stem=_stem(section))
        if section.member.name in taken:
            section = section._replace(stem=f"{section.stem}#{index}")
        taken.add(section.member.name)
        sections.append(section)
    end = max((section.extent.end for section in sections), default=0)
    if end > source.size:
        raise TruncatedFileError(source.size, end)
    check_members((section.member for section in sections), source.size)
    return sections


def _stem(section: _Section) -> str:
    if section.type in (_MODEL, _WEIGHTS):
        return re.sub(r"[^a-z0-9_-]", "_", section.model_type)[:_LONGEST_NAME]
    return _SECTION_TYPES.get(section.type, _OTHER_TYPE).stem


# The language model's settings


class _LlmMetadata(pb.Message):
    max_num_tokens = pb.integer(5)
    llm_model_type = pb.blob(6)
    min_runtime_version = pb.string(14)


# `LlmModelType` has one field for each family of models, of which one is set. Field 1 is for any.
_FAMILIES = {
    2: "gemma3n", 3: "function_gemma", 4: "gemma3", 5: "qwen3", 7: "qwen2p5", 8: "gemma4",
    9: "fast_vlm", 11: "lfm2", 12: "minicpm5", 13: "minicpmv4",
}  # fmt: skip


def _read_settings(data: Bytes, sections: Sequence[_Section], repairs: Repairs) -> dict[str, Any]:
    section = next((section for section in sections if section.type == _SETTINGS), None)
    if section is None:
        return {}
    try:
        if section.extent.size > _MAX_SETTINGS_BYTES:
            raise DamagedFileError("it is too large")
        settings = _LlmMetadata(data[section.extent.offset : section.extent.end])
        family = settings.llm_model_type
        field = next(pb.leading_fields(family, Extent(0, len(family))), None)
        return {
            "architecture": _FAMILIES.get(field.key >> 3) if field else None,
            "max_num_tokens": settings.max_num_tokens or None,
            "min_litertlm_version": settings.min_runtime_version or None,
        }
    except DamagedFileError:
        repairs.add("metadata that cannot be read is left out", section.member.name)
        return {}
