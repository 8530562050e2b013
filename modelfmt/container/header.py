"""The fixed header, which says where the metadata is and holds its digest."""

from __future__ import annotations

import re
import struct
from typing import NamedTuple
from zlib import crc32

from modelfmt.errors import DamagedFileError, TruncatedFileError, UnsupportedFileError
from modelfmt.limits import MAX_METADATA_BYTES

# Like PNG's, the magic has a byte with the top bit set, both line endings and DOS's end of file.
# Any transfer that treats the file as text therefore changes it.
MAGIC = b"\x89MFT\r\n\x1a\n"
MAJOR = 1
BLAKE3 = 1
LENGTH = 128
MAX_LENGTH = 512  # This is one sector, so that an edit replaces the header in one write.
ALIGNMENT = 64

TEXT_MODE = (
    "a text-mode transfer changed its line endings or encoding; "
    "copy it again as binary (in Git, mark it 'binary' in .gitattributes)"
)

_LAYOUT = struct.Struct("<8sHHIIIQQQQ32sQ")  # It has the fields of `Header`.
_MAGIC_AS_TEXT = rb"(?s).{0,5}M\0?F\0?T[\0\r\n]+(\x1a[\0\r\n]+|\Z)"


class Header(NamedTuple):
    """The header's fields, in the order in which they are stored. Reserved bytes follow them."""

    magic: bytes = MAGIC
    major: int = MAJOR
    minor: int = 0
    length: int = LENGTH  # This is the length of the header itself.
    checksum: int = 0
    digest_algorithm: int = BLAKE3
    required_features: int = 0
    file_length: int = 0
    metadata_offset: int = 0
    metadata_length: int = 0
    metadata_digest: bytes = b""
    signatures_offset: int = 0  # This is 0 if the file is not signed.

    @property
    def flatbuffer_length(self) -> int:
        """The length of the metadata without its signatures."""
        return (self.signatures_offset or self.file_length) - self.metadata_offset


def encode_header(header: Header) -> bytes:
    """Return the header's bytes, with its checksum filled in."""
    reserved = bytes(header.length - _LAYOUT.size)
    return _LAYOUT.pack(*header._replace(checksum=_checksum(header, reserved))) + reserved


def looks_like_container(head: bytes) -> bool:
    """Return whether a file starts as a container does, or as a damaged one would."""
    return (
        MAGIC.startswith(head[: len(MAGIC)])
        or sum(ours == found for ours, found in zip(MAGIC, head, strict=False)) >= len(MAGIC) - 1
        or re.match(_MAGIC_AS_TEXT, head) is not None
    )


def decode_header(head: bytes, file_size: int) -> Header:
    """Decode and check the header. `head` is the first `MAX_LENGTH` bytes of the file."""
    if not MAGIC.startswith(head[: len(MAGIC)]):
        if re.match(_MAGIC_AS_TEXT, head):
            raise DamagedFileError(TEXT_MODE, part="the file")
        raise DamagedFileError("its magic is wrong", part="the header")
    header = Header._make(_LAYOUT.unpack_from(head)) if len(head) >= _LAYOUT.size else Header()
    if len(head) < LENGTH:
        stated = header.file_length
        raise TruncatedFileError(len(head), max(stated, LENGTH), at_least=stated < LENGTH)
    reserved = head[_LAYOUT.size : header.length]
    if not LENGTH <= header.length <= len(head) or header.checksum != _checksum(header, reserved):
        raise DamagedFileError("it does not match its checksum", part="the header")
    _require_support(header)
    if file_size < header.file_length:
        raise TruncatedFileError(file_size, header.file_length)
    if (
        header.metadata_offset < header.length
        or header.metadata_offset % ALIGNMENT
        or header.metadata_offset + header.metadata_length != header.file_length
        or header.metadata_length > MAX_METADATA_BYTES
    ):
        raise DamagedFileError("the metadata cannot lie where it says", part="the header")
    if header.minor == 0:  # Version 1.0 reserves these bytes, and its readers ignore them.
        return header._replace(signatures_offset=0)
    if header.signatures_offset and not 0 < header.flatbuffer_length < header.metadata_length:
        raise DamagedFileError("the signatures cannot lie where it says", part="the header")
    return header


def _require_support(header: Header) -> None:
    if (major := header.major) != MAJOR:
        needed = f"format version {major}.{header.minor}, and this release reads version {MAJOR}"
    elif features := header.required_features:
        bits = ", ".join(str(bit) for bit in range(64) if features >> bit & 1)
        needed = f"required feature {bits}, which this release does not have"
    elif header.digest_algorithm != BLAKE3:
        needed = f"digest algorithm {header.digest_algorithm}, which this release does not have"
    else:
        return
    raise UnsupportedFileError(f"it uses {needed}; upgrade modelfmt")


def _checksum(header: Header, reserved: bytes) -> int:
    """Return the CRC-32 of the whole header, with zero in the place of the checksum."""
    return crc32(_LAYOUT.pack(*header._replace(checksum=0)) + reserved)
