"""What a file is, where it is not a model that we read."""

from __future__ import annotations

import re

from modelfmt.wire import text
from modelfmt.wire.source import Source

# By magic: the format's label in a container, and its name for people.
_KNOWN_BUT_UNREAD = {
    b"CYPTRKNN": ("rknn", "an encrypted RKNN"),
    b"RKNX": ("rknn3", "an RKNN3"),
    b"GGUF": ("gguf", "a GGUF"),
    b"LITERTLM": ("litertlm", "a LiteRT-LM"),
    b"\x01HEF": ("hef", "a Hailo HEF"),
    b"PK\x03\x04": ("zip", "a ZIP"),
    b"PK\x05\x06": ("zip", "a ZIP"),
    b"\x89HDF\r\n\x1a\n": ("hdf5", "an HDF5"),
    b"\x1f\x8b\x08": ("gzip", "a gzip"),
    b"\x7fELF": ("elf", "an ELF"),
}
_JSON_OBJECT = re.compile(r'\{\s*("|\}|\Z)')
_OPENING_BYTES = 4096
_SAMPLE_BYTES = 1 << 18


def is_json_object(head: bytes) -> bool:
    opening = text.peek(head).lstrip()
    return _JSON_OBJECT.match(opening) is not None and "\0" not in opening


def unread_format(head: bytes) -> tuple[str, str] | None:
    return next((v for magic, v in _KNOWN_BUT_UNREAD.items() if head.startswith(magic)), None)


def why_unread(source: Source) -> str:
    """What to tell of a file that no reader takes. Its name may choose the advice."""
    head = source.read(0, min(source.size, _OPENING_BYTES))
    known = unread_format(head)
    if not known and (stray := text.text_before_json(text.peek(head))):
        return f"unknown format; if it is a report, {stray}"
    what = f"this is {known[1]} file, which modelfmt does not read" if known else "unknown format"
    if source.base_name.lower().endswith(".hmm"):  # its layout is not public
        return (
            f"{what}; for a Houmo model, run 'readhmm --save_json' on it, then read that JSON, "
            "or wrap both with 'modelfmt pack FILE --spec JSON'"
        )
    return f"{what}; 'modelfmt pack FILE --spec JSON' can wrap it"


def went_through_text_mode(source: Source) -> bool:
    """In a binary file, a carriage return before every line feed is no accident."""
    sample = source.read(0, min(source.size, _SAMPLE_BYTES))
    return b"\0" in sample and sample.count(b"\n") == sample.count(b"\r\n") >= 3
