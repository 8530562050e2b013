"""From bytes to the `Store` that reads them. A file's name plays no part."""

from __future__ import annotations

import os

from modelfmt.container import header
from modelfmt.errors import DamagedFileError, UnsupportedFileError, naming
from modelfmt.loading import diagnosis
from modelfmt.loading.plain_store import REPORT, PlainStore
from modelfmt.loading.store import Store
from modelfmt.model.contents import Program, Submodel
from modelfmt.vendors import registry
from modelfmt.wire import text
from modelfmt.wire.opening import open_source
from modelfmt.wire.source import LocalSource, Location, Source, display_name


class NotAModelError(UnsupportedFileError):
    """The file is of no format that we read, so a spec may describe it."""


def open_store(
    location: Location, *, verify: bool = True, opaque: bool = False, may_map: bool = False
) -> Store:
    """With `opaque`, a file that we do not read is a program that has no models yet.

    With `may_map`, weights and files are views of the file itself; see `Source.may_map`.
    """
    source = None
    try:
        source = open_source(location)
        source.may_map = may_map and isinstance(source, LocalSource)
        return _detect(source, verify)
    except BaseException as error:
        if source and opaque and isinstance(error, NotAModelError):
            return PlainStore(source, format_label(source, source.base_name) or "", Program([]))
        if source:
            source.close()
        with naming(display_name(location)):
            raise


def format_label(source: Source, name: str) -> str | None:
    """A file's format for the listing of a container: by content, else by its extension."""
    head = source.head(header.MAX_LENGTH)
    if head and (vendor := _vendor_format(source, head)):
        return vendor.name
    if known := diagnosis.unread_format(head):
        return known[0]
    extension = os.path.splitext(name)[1][1:].lower()
    # A name does not make a file a model that an engine could be handed.
    claims_too_much = extension == REPORT or extension in registry.FORMAT_NAMES
    return None if claims_too_much else extension or None


def _detect(source: Source, verify: bool) -> Store:
    head = source.head(header.MAX_LENGTH)
    if not head:
        raise DamagedFileError("the file is empty; download or copy it again")
    if header.looks_like_container(head):
        from modelfmt.container.reader import Container  # as with vendors, only on demand
        from modelfmt.loading.container_store import ContainerStore

        return ContainerStore(Container(source, head, verify=verify))
    text.refuse_failed_download(head)
    if vendor := _vendor_format(source, head):
        try:
            program = registry.read(vendor, source)
        except DamagedFileError:
            if not diagnosis.is_json_object(head) and diagnosis.went_through_text_mode(source):
                raise DamagedFileError(f"{vendor.title} file is {header.TEXT_MODE}") from None
            raise
        return PlainStore(source, vendor.name, program)
    if diagnosis.is_json_object(head):
        return _report_store(source)
    raise NotAModelError(diagnosis.why_unread(source))


def _vendor_format(source: Source, head: bytes) -> registry.Format | None:
    by_magic = registry.by_magic(head)
    return by_magic if by_magic or diagnosis.unread_format(head) else registry.by_structure(source)


def _report_store(source: Source) -> Store:
    from modelfmt.report.spec import Spec, looks_like_report

    text.check_text_size(source.size)
    document = text.parse_json(text.decode(source.read(0, source.size)))
    if not looks_like_report(document):
        raise NotAModelError("this JSON is not a report: it has no info, input, output or models")
    models, overview = Spec.load(document, source.name).describe()
    return PlainStore(source, REPORT, Program([Submodel(model) for _, model in models]), overview)
