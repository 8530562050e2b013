"""Recognizes the XML file of an IR, and parses it into a tree within stated limits."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from modelfmt.errors import (
    WRAP_ADVICE,
    DamagedFileError,
    TruncatedFileError,
    UnknownFormatError,
    UnsupportedFileError,
)
from modelfmt.wire import text
from modelfmt.wire.bundle import Bundle

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

VERSIONS = (10, 11)
MAX_DEPTH = 32  # A model without loops has 8 levels, and each nested body adds 3.
MAX_ELEMENTS = 1 << 23  # A layer has about 15.

_OPENING_BYTES = 1 << 16  # The root may follow a licence.
# The declaration and any comments, and then a `<net>` whose version is a whole number. The version
# rules out SUMO's road networks, whose root is `<net>` too. An IR with a DOCTYPE also matches, so
# that the error can say why it is refused.
_OPENING = r"""(?sx)
    (?: \s+ | <\?.*?\?> | <!--.*?--> )*+
    (?: <!DOCTYPE \s++ net [\s[>]
      | (?: <!DOCTYPE \s .*? )?
        <net (?: \s+ (?!version\b) [\w:.-]+ \s*=\s* (?: "[^"<]*" | '[^'<]*' ) )*+
        \s+ version \s*=\s* ["'] \d{1,4} ["'] )
"""
# OpenVINO writes a control character as `&#01;`, which XML does not allow.
_CONTROL_CHARACTER = r"&#(0?[1-8]|1[124-9]|2[0-9]|3[01]);"


class Document(NamedTuple):
    """The XML file of an IR."""

    root: Element
    version: int
    size: int
    """Its length in characters, which is the same for any encoding and any line ends."""


def is_ir(bundle: Bundle) -> bool:
    """Return whether a file starts like an IR of any version."""
    if not text.peek(bundle.head).lstrip().startswith("<"):
        return False
    return re.match(_OPENING, text.peek(bundle.entry.head(_OPENING_BYTES))) is not None


def load(bundle: Bundle) -> Document:
    """Parse the entry, and raise unless it is an IR of a version that we read."""
    entry = bundle.entry
    source = text.decode_source(entry, lenient=True, name=entry.name)
    source = re.sub(_CONTROL_CHARACTER, lambda match: f"\\x{int(match[1]):02x}", source)
    root = _parse(source.lstrip(), entry.size)
    version = root.get("version", "")
    if version not in map(str, VERSIONS):
        raise UnknownFormatError(
            f"it is of version {version}, and modelfmt reads versions 10 and 11; {WRAP_ADVICE}"
        )
    return Document(root, int(version), len(source) - source.count("\r"))


def _parse(source: str, file_size: int) -> Element:
    """Return the root. `ElementTree`'s own parser has no limits, and would expand entities."""
    from xml.etree.ElementTree import TreeBuilder  # Detection does not need these.
    from xml.parsers import expat

    builder = TreeBuilder()
    depth = count = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth, count
        depth += 1
        count += 1
        if depth > MAX_DEPTH:
            raise UnsupportedFileError(f"its XML nests deeper than the limit of {MAX_DEPTH} levels")
        if count > MAX_ELEMENTS:
            raise UnsupportedFileError(f"it has more than the limit of {MAX_ELEMENTS} XML elements")
        builder.start(tag, attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartDoctypeDeclHandler = _refuse_doctype
    parser.StartElementHandler = start
    parser.EndElementHandler = end
    parser.CharacterDataHandler = builder.data
    try:
        parser.Parse(source, True)
    except expat.ExpatError as error:
        if depth and "</net>" not in source:
            raise TruncatedFileError(file_size, file_size + 1, at_least=True) from error
        raise DamagedFileError(f"its XML is not valid: {error}") from error
    return builder.close()


def _refuse_doctype(*_: object) -> NoReturn:
    raise UnsupportedFileError("it has a DOCTYPE, which could define entities; no IR has one")
