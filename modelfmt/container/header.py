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

# The magic, major and minor version, length, checksum, digest algorithm and required features are
# followed by the first four fields of `Header`.
_FIELDS = struct.Struct("<8sHHIIIQQQQ32s")
_CHECKSUM, _FILE_LENGTH = slice(16, 20), slice(32, 40)
_MAGIC_AS_TEXT = rb"(?s).{0,5}M\0?F\0?T[\0\r\n]+(\x1a[\0\r\n]+|\Z)"


class Header(NamedTuple):
    """The fields that differ between containers. `length` is that of the header itself."""

    file_length: int
    metadata_offset: int
    metadata_length: int
    metadata_digest: bytes
    minor: int = 0
    length: int = LENGTH


def encode_header(header: Header) -> bytes:
    data = bytearray(header.length)
    *variable, minor, length = header
    _FIELDS.pack_into(data, 0, MAGIC, MAJOR, minor, length, 0, BLAKE3, 0, *variable)
    data[_CHECKSUM] = _checksum(data)
    return bytes(data)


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
    if len(head) < LENGTH:
        stated = int.from_bytes(head[_FILE_LENGTH], "little") if len(head) >= _FIELDS.size else 0
        raise TruncatedFileError(len(head), max(stated, LENGTH), at_least=stated < LENGTH)
    _, major, minor, length, _, algorithm, features, *fields = _FIELDS.unpack_from(head)
    if not LENGTH <= length <= len(head) or head[_CHECKSUM] != _checksum(head[:length]):
        raise DamagedFileError("it does not match its checksum", part="the header")
    _require_support(major, minor, algorithm, features)
    header = Header._make([*fields, minor, length])
    if file_size < header.file_length:
        raise TruncatedFileError(file_size, header.file_length)
    if (
        header.metadata_offset < length
        or header.metadata_offset % ALIGNMENT
        or header.metadata_offset + header.metadata_length != header.file_length
        or header.metadata_length > MAX_METADATA_BYTES
    ):
        raise DamagedFileError("the metadata cannot lie where it says", part="the header")
    return header


def _require_support(major: int, minor: int, algorithm: int, features: int) -> None:
    if major != MAJOR:
        needed = f"format version {major}.{minor}, and this release reads version {MAJOR}"
    elif features:
        bits = ", ".join(str(bit) for bit in range(64) if features >> bit & 1)
        needed = f"required feature {bits}, which this release does not have"
    elif algorithm != BLAKE3:
        needed = f"digest algorithm {algorithm}, which this release does not have"
    else:
        return
    raise UnsupportedFileError(f"it uses {needed}; upgrade modelfmt")


def _checksum(header: bytes | bytearray) -> bytes:
    blanked = header[: _CHECKSUM.start] + bytes(4) + header[_CHECKSUM.stop :]
    return crc32(blanked).to_bytes(4, "little")
