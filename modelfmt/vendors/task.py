"""MediaPipe's `.task`: a ZIP of TFLite models, of the files that they need, and of other bundles.

It has no manifest, so members are told apart by their content. MediaPipe maps them in place, and
refuses an archive with a compressed member. This reader refuses it too, and so never inflates
anything. Up to three zero bytes may come before the archive, to align its members.

There is no schema. This follows `mediapipe/tasks/cc/metadata/utils/zip_utils.cc` of
github.com/google-ai-edge/mediapipe.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from modelfmt.errors import (
    DamagedFileError,
    TruncatedFileError,
    UnknownFormatError,
    UnsupportedFileError,
)
from modelfmt.model.contents import Digest, Member, ReadResult, check_members
from modelfmt.model.names import data_file_name
from modelfmt.vendors import embedded, registry
from modelfmt.vendors.embedded import TFLITE, EmbeddedModel
from modelfmt.wire.archive import ZipArchive, is_stored, stored_entry_at
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import Extent, RangeSource, Source

MAX_DEPTH = 4  # The archives around a member. A real bundle has one or two.

_TASK = registry.by_name("task")
_MAGIC_BYTES = 8
_ENTRIES_SEEN = 16
_SUFFIX = ".task"
# The names that only a bundle's members have. Those of a language model have no extension.
_MEMBER_NAME = re.compile(r"(?i:\.(tflite|task)$|^TF_LITE_)|^TOKENIZER_MODEL$")


def read(bundle: Bundle) -> ReadResult:
    source, archive = bundle.entry, bundle.parse_once(_outer_archive)
    if archive is None:
        raise _truncation(source)
    contents = _Contents(source)
    contents.add_archive(archive, start=0, folder="", depth=1)
    check_members(contents.members, source.size)
    models = []
    for member in contents.members:
        if member.format == TFLITE.name:
            found = embedded.read_member(source, member)
            models.append(EmbeddedModel(member.name, member, found, {"format": _TASK.name}))
    if not models:
        raise UnknownFormatError("it is a ZIP in which no file is a TFLite model")
    described = embedded.describe(source, models, contents.members)
    warnings = [*contents.warnings, *described.warnings]
    return described._replace(digests=contents.digests, warnings=warnings)


class _Contents:
    """Collects the files of a bundle, with those of a nested one in a folder of its name."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._entry_count = 0
        self.members: list[Member] = []
        self.digests: list[Digest] = []
        self.warnings: list[str] = []

    def add_archive(self, archive: ZipArchive, start: int, folder: str, depth: int) -> None:
        """Add the files of the archive that begins at `start` in the bundle."""
        if depth > MAX_DEPTH:
            raise UnsupportedFileError(f"its archives nest deeper than the limit of {MAX_DEPTH}")
        self._entry_count += len(archive.entries)
        embedded.check_member_count(self._entry_count)
        # Each name is checked alone first, so that it cannot leave its own archive's folder.
        names = [data_file_name(folder + data_file_name(name)) for name in archive.names()]
        for name, entry in zip(names, archive.files(), strict=True):
            if not is_stored(entry):
                raise UnknownFormatError(
                    f"its member {name!r} is compressed or encrypted, and MediaPipe refuses that; "
                    "zip the files again without compression, as 'zip -0' does"
                )
            with embedded.in_member(name):
                offset, size = archive.stored_extent(entry)
            crc = entry.CRC.to_bytes(4, "big")
            self.digests.append(Digest(f"member {name!r}", "CRC-32", crc, start + offset, size))
            self._add_file(name, Extent(start + offset, size), depth)

    def _add_file(self, name: str, extent: Extent, depth: int) -> None:
        file = RangeSource(self._source, extent, name)
        head = file.head(_MAGIC_BYTES)
        if _TASK.has_magic_of(head):
            if (archive := _whole_archive(file)) is None:
                with embedded.in_member(name):
                    raise _truncation(file)
            if all(map(is_stored, archive.files())):
                self.add_archive(archive, extent.offset, f"{name}/", depth + 1)
                return
            self.warnings.append(f"{name}: it is a compressed ZIP, whose files are not read")
        is_model = TFLITE.has_magic_of(head) or name.lower().endswith(".tflite")
        format_ = TFLITE.name if is_model else registry.format_by_extension(name)
        self.members.append(Member(name, *extent, format_))


def _outer_archive(bundle: Bundle) -> ZipArchive | None:
    return _whole_archive(bundle.entry)


def _whole_archive(source: Source) -> ZipArchive | None:
    """Return the archive that fills a file, or None if its directory is lost.

    Finding a directory is not enough: a truncated file may end in that of one of its members.
    """
    with suppress(DamagedFileError):
        archive = ZipArchive(source)
        first_header = min((entry.header_offset for entry in archive.entries), default=None)
        if first_header == _leading_zeros(source.head(_MAGIC_BYTES)):
            return archive
    return None


def _truncation(source: Source) -> TruncatedFileError:
    end = max([source.size, *(file.extent.end for file in _leading_files(source))])
    return TruncatedFileError(source.size, end + 1, at_least=True)


def _leading_zeros(head: bytes) -> int:
    return len(head) - len(head.lstrip(b"\0"))


# Detection


def matches(bundle: Bundle) -> bool:
    """Whether a ZIP has only stored files, among which is a TFLite model or another bundle.

    An archive may have very many files, so only the first few are checked for a magic. Any ZIP
    whose name ends in `.task` matches too, so that `read` can say what is wrong with it.
    """
    source = bundle.entry
    if source.base_name.lower().endswith(_SUFFIX):
        return True
    leading = list(_leading_files(source))
    if archive := bundle.parse_once(_outer_archive):
        if not all(map(is_stored, archive.files())):
            return False
        names = archive.names()
    else:
        names = [file.name for file in leading]
    return any(map(_MEMBER_NAME.search, names)) or any(TFLITE.has_magic_of(f.head) for f in leading)


class _LeadingFile(NamedTuple):
    name: str
    extent: Extent
    head: bytes


def _leading_files(source: Source) -> Iterator[_LeadingFile]:
    """Yield what survives of the first few stored files, which are found without any directory."""

    def surviving(extent: Extent) -> bytes:
        start, end = min(extent.offset, source.size), min(extent.end, source.size)
        return source.read(start, end - start)

    position = _leading_zeros(source.head(_MAGIC_BYTES))
    for _ in range(_ENTRIES_SEEN):
        if (entry := stored_entry_at(source, position)) is None:
            return
        extent, head = entry.extent, surviving(Extent(entry.extent.offset, _MAGIC_BYTES))
        yield _LeadingFile(surviving(entry.name).decode(errors="replace"), extent, head)
        position = extent.offset + _leading_zeros(head) if _TASK.has_magic_of(head) else extent.end
