"""From what a user names to the `Store` that serves it. A format is found by content alone.

`open_store` tells three cases apart, and each has a section below: a folder that is one model, C
source that holds models as arrays, and any other file. An array is opened as such a file is.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from modelfmt.container import header
from modelfmt.errors import (
    WRAP_ADVICE,
    DamagedFileError,
    ModelError,
    SignatureError,
    UnknownFormatError,
    UnsupportedFileError,
    UsageError,
    describe_error,
    in_file,
    warn,
)
from modelfmt.loading.store import REPORT, Store
from modelfmt.loading.vendor_store import VendorStore
from modelfmt.model.contents import ReadResult, StoredFile, Submodel
from modelfmt.vendors import registry
from modelfmt.vendors.registry import Format
from modelfmt.wire import text
from modelfmt.wire.bundle import Bundle, open_source
from modelfmt.wire.locations import Location, PathLike, display_name
from modelfmt.wire.source import FileSource, LocalSource, Source

if TYPE_CHECKING:
    from modelfmt.loading.c_arrays import ArraySource

_JSON_OBJECT = re.compile(r'\{\s*("|\}|\Z)')
# C source starts with a comment, a directive, a declaration, or the values of an array.
_C_OPENING = (
    r"\s*(/[/*]|#\s*(include|if|ifn?def|define|undef|pragma|warning|line)\b|0[xX]\w\w?\s*,"
    r"|(\w[\w:]*<)?[\w\s(),.:\"[\]]*?"
    r"\b(const|constexpr|static|extern|namespace|using|typedef|char|int|void|u?int(8|32)_t|byte)\b)"
)
_C_SUFFIXES = (".c", ".cc", ".cpp", ".h", ".hpp", ".ino")
_OPENING_BYTES = 4096
_SAMPLE_BYTES = 1 << 18


def open_store(
    location: Location,
    *,
    verify: bool = True,
    keys: Collection[bytes] | None = None,
    may_wrap: bool = False,
    spec_needs_model: bool = False,
    may_map: bool = False,
    outline: bool = False,
    attached: Mapping[str, PathLike] | None = None,
) -> Store:
    """Open a file of any format.

    Args:
        location: A path, a URL, a standard stream or bytes.
        verify: Whether a container's payload is checked against its digests as it is read.
        keys: Public keys, of which one must have signed the file. It is then never mapped, since a
            mapping would show what is written to the file after it was checked.
        may_wrap: Whether a spec is at hand. A file that we cannot read then opens as a program
            that has no models yet.
        spec_needs_model: Whether that spec makes sense only as an addition to a model. With any
            other spec, C source is wrapped even if it holds a model, as it was by release 1.0.
        may_map: Whether weights and files may be views of the file itself; see `Source.may_map`.
        outline: Whether only the models' `info`, `inputs` and `outputs` will be used, so that a
            reader may skip the rest.
        attached: Files that the user gives with it, by name. If a model does not name the file of
            its weights, one of these comes before the file that lies beside it.
    """
    if keys is not None and not verify:
        raise UsageError("a key proves nothing with verify=False; give only one of them")
    open_file = partial(_open_file, verify=verify, keys=keys, outline=outline)
    with in_file(display_name(location)):
        folder = _find_folder_model(location)
        bundle = folder.bundle if folder else Bundle(open_source(location))
        bundle.entry.may_map = may_map and keys is None and isinstance(bundle.entry, LocalSource)
        try:
            if folder:
                _refuse_keys(keys)
                return _open_folder(folder, outline=outline)
            if attached and _may_attach_weights(bundle):
                bundle.stand_ins = attached
            if may_wrap and not spec_needs_model:
                _warn_of_wrapped_arrays(bundle)
            elif arrays := _model_arrays(bundle):
                store = _open_arrays(bundle, arrays, partial(open_file, may_wrap=False))
                if keys is not None:
                    warn(f"{bundle.name}: only its array is signed, and not the source around it")
                return store
            return open_file(bundle, may_wrap=may_wrap)
        except BaseException:
            bundle.close()
            raise


def describe_file(source: Source, name: str, role: str) -> StoredFile:
    """Return a file as a container will list it, under this name and with this role."""
    read = partial(source.view, 0, source.size)
    format_ = format_name_of(source, name)
    return StoredFile(name=name, role=role, format=format_, size=source.size, _read=read)


def format_name_of(source: Source, name: str) -> str | None:
    """Return a file's format for the listing of a container: by content, else by its extension."""
    if source.size and (format_ := registry.detect(Bundle(source))):
        return format_.name
    extension = registry.format_by_extension(name)
    return None if extension == REPORT else extension


def holds_model_array(source: Source) -> bool:
    """Whether a file is C source with a model in it. Source too long to search counts as such."""
    try:
        return bool(_model_arrays(Bundle(source)))
    except UnsupportedFileError:
        return True


def is_model_folder(path: PathLike) -> bool:
    """Whether a folder is one model. Any other folder is a collection of models."""
    if found := _find_folder_model(path):
        found.bundle.close()
    return found is not None


# Folders.


class _FolderModel(NamedTuple):
    format: Format
    bundle: Bundle


def _find_folder_model(location: Location) -> _FolderModel | None:
    """Return the format that claims a folder, with the folder's bundle, or else None."""
    if not isinstance(location, str | os.PathLike) or not os.path.isdir(location):
        return None
    for format_ in registry.FORMATS:
        path = format_.folder_entry and os.path.join(location, format_.folder_entry)
        if path and os.path.isfile(path):
            with ExitStack() as unless_claimed:
                bundle = Bundle(FileSource(path), os.fspath(location))
                unless_claimed.callback(bundle.close)
                if not format_.has_reader or format_.reader().matches_folder(bundle):
                    unless_claimed.pop_all()
                    return _FolderModel(format_, bundle)
    return None


def _open_folder(folder: _FolderModel, *, outline: bool) -> Store:
    format_ = folder.format
    if not format_.has_reader:
        raise UnknownFormatError(f"this is {format_.title} folder, which modelfmt does not read")
    return _read(format_, folder.bundle, outline=outline)


# C arrays.


def _is_c_source(head: bytes) -> bool:
    opening = text.peek(head)
    return "\0" not in opening and re.match(_C_OPENING, opening) is not None


def _model_arrays(bundle: Bundle) -> list[ArraySource]:
    """Return the models that a file holds as C arrays. Other files pay only for a glance."""
    if not _is_c_source(bundle.head):
        return []
    from modelfmt.loading.c_arrays import find_models

    return find_models(bundle.entry)


def _open_arrays(
    bundle: Bundle, arrays: Sequence[ArraySource], open_array: Callable[[Bundle], Store]
) -> Store:
    from modelfmt.loading.c_arrays import open_models

    return open_models(bundle, arrays, open_array)


def _warn_of_wrapped_arrays(bundle: Bundle) -> None:
    with suppress(ModelError):
        if _model_arrays(bundle):
            warn(
                f"{bundle.name}: its text is wrapped as it is, and only the spec describes it; to "
                "store the model in it, pack it without the spec, and then use edit --spec"
            )


# Files.


def _may_attach_weights(bundle: Bundle) -> bool:
    """Whether a file is of a format that does not name the file of its weights."""
    format_ = registry.detect(bundle)
    return format_ is not None and format_.weights_suffix is not None


def _open_file(
    bundle: Bundle, *, verify: bool, keys: Collection[bytes] | None, may_wrap: bool, outline: bool
) -> Store:
    if not bundle.head:
        raise DamagedFileError("the file is empty; download or copy it again")
    if header.looks_like_container(bundle.head):
        from modelfmt.container.reader import Container  # imported on demand, as readers are
        from modelfmt.loading.container_store import ContainerStore

        return ContainerStore(Container(bundle.entry, bundle.head, verify=verify, keys=keys))
    text.refuse_failed_download(bundle.head)
    _refuse_keys(keys)
    format_ = registry.detect(bundle)
    try:
        if format_ and format_.has_reader:
            if may_wrap and not format_.read_by_release_1_0:
                return _read_or_wrap(format_, bundle)
            return _read(format_, bundle, outline=outline)
        if _is_json_object(bundle.head):
            return _read_report(bundle)
    except UnknownFormatError:
        if not may_wrap:
            raise
    if may_wrap:
        return _wrap(bundle)
    raise UnknownFormatError(_why_unread(format_, bundle))


def _refuse_keys(keys: Collection[bytes] | None) -> None:
    """Raise if a signature is asked of what is not a container, before a reader parses it."""
    if keys is not None:
        raise SignatureError("it is not signed, and only a container can be")


def _wrap(bundle: Bundle) -> Store:
    """Open a file as a program that has no models until a spec describes them."""
    format_name = format_name_of(bundle.entry, bundle.entry.base_name) or ""
    if registry.by_name(format_name).weights_only:  # such a format holds no program
        format_name = ""
    return VendorStore(bundle, format_name, ReadResult([]))


def _read(format_: Format, bundle: Bundle, *, outline: bool = False) -> Store:
    try:
        found = registry.read(format_, bundle, outline=outline)
    except DamagedFileError as error:
        if not _is_json_object(bundle.head) and _went_through_text_mode(bundle.entry):
            raise DamagedFileError(header.TEXT_MODE, part=f"{format_.title} file") from error
        raise
    return VendorStore(bundle, format_.name, found)


def _read_or_wrap(format_: Format, bundle: Bundle) -> Store:
    """Release 1.0 wrapped any file of this format, so one that its reader refuses is wrapped."""
    try:
        store = _read(format_, bundle)
        problem = next(iter(store.verify().problems), None)
        if problem is None:
            return store
    except (ModelError, FileNotFoundError) as error:
        problem = describe_error(error, known_file=bundle.name)
    warn(f"{bundle.name}: {problem}; it is wrapped as it is, and only the spec describes it")
    return _wrap(bundle)


def _read_report(bundle: Bundle) -> Store:
    from modelfmt.report.spec import Spec, looks_like_report

    document = text.parse_json(text.decode_source(bundle.entry))
    if not looks_like_report(document):
        raise UnknownFormatError(
            "this JSON is not a report: it has no info, input, output or models"
        )
    models, overview = Spec.load(document, bundle.name).describe()
    submodels = [Submodel(found.model, computation=found.computation) for found in models]
    return VendorStore(bundle, REPORT, ReadResult(submodels), overview)


def _is_json_object(head: bytes) -> bool:
    opening = text.peek(head).lstrip()
    return _JSON_OBJECT.match(opening) is not None and "\0" not in opening


def _why_unread(format_: Format | None, bundle: Bundle) -> str:
    """Return the message for a file that no reader takes: what it is, and what to do with it."""
    source = bundle.entry
    if advice := _advice_for_weights(bundle):
        return f"unknown format; {advice}"
    if format_:
        finding = f"this is {format_.title} file, which modelfmt does not read"
    elif source.base_name.lower().endswith(_C_SUFFIXES) and _is_c_source(bundle.head):
        finding = "unknown format: it seems to be C source, but no model was found in its arrays"
    elif stray := text.text_before_json(text.peek(source.head(_OPENING_BYTES))):
        return f"unknown format; if it is a report, {stray}"
    else:
        finding = "unknown format"
    if source.base_name.lower().endswith(".hmm"):  # its layout is not public, so it has no magic
        return (
            f"{finding}; for a Houmo model, run 'readhmm --save_json' on it, then read that JSON, "
            "or wrap both with 'modelfmt pack FILE --spec JSON'"
        )
    return f"{finding}; {WRAP_ADVICE}"


def _advice_for_weights(bundle: Bundle) -> str | None:
    """Point from the weights of a model of two files to the other file, if that lies beside it."""
    stem, own_suffix = os.path.splitext(bundle.entry.base_name)
    for format_ in registry.FORMATS:
        for suffix in format_.suffixes if own_suffix.lower() == format_.weights_suffix else ():
            name = stem + (suffix.upper() if own_suffix.isupper() else suffix)
            with suppress(ModelError, OSError):
                if registry.detect(Bundle(bundle.open(name))) is format_:
                    subject = f"the {format_.title} model {name!r} beside it"
                    return f"it seems to hold the weights of {subject}, so give that file instead"
    return None


def _went_through_text_mode(source: Source) -> bool:
    """Whether a binary file was copied as text, which puts a CR before each of its line feeds."""
    sample = source.head(_SAMPLE_BYTES)
    return b"\0" in sample and sample.count(b"\n") == sample.count(b"\r\n") >= 3
