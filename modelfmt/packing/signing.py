"""`modelfmt.sign`: a signature added to a container in place, without a read of its payload."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from modelfmt.container.editor import add_signature
from modelfmt.container.keys import Key, read_private_key
from modelfmt.container.signatures import fingerprint
from modelfmt.errors import UsageError, in_file
from modelfmt.model.values import result_to_json
from modelfmt.packing.editing import refuse_other_formats
from modelfmt.wire.locations import PathLike


@dataclass(frozen=True, kw_only=True)
class Signed:
    """The result of `sign`.

    Attributes:
        file: The path of the container.
        fingerprint: The SHA-256 of the public key in DER, in hexadecimal.
        content_digest: What was signed, as `Verification.content_digest` gives it.
    """

    file: str
    fingerprint: str
    content_digest: str

    def to_json(self) -> dict[str, Any]:
        """Return what `modelfmt sign --json` prints."""
        return result_to_json(self)


def sign(file: PathLike, key: Key, *, password: str | bytes | None = None) -> Signed:
    """Add an Ed25519 signature to a container in place, as `modelfmt sign` does.

    The signature covers the digests that the file states, so no payload is read. Other keys'
    signatures are kept, and signing twice with one key changes nothing. If the process is killed,
    the file is either as it was or signed.

    Args:
        file: The path of the container.
        key: The path of a private key's PEM file, or the PEM itself.
        password: The key's password, if it is encrypted.

    Returns:
        The key's fingerprint, and the digest that it signed.

    Raises:
        DamagedFileError: The metadata is altered, or an earlier signature does not match it.
        UnsupportedFileError: The file is not a container, or is newer than this release.
        ModelError: The key is not a private Ed25519 key, or the password is wrong.
        ValueError: The key needs a password, or `file` is a URL or a stream.
        OSError: A file cannot be read or written.
    """

    def get_password() -> bytes:
        if password is None:
            raise UsageError("the key is encrypted; give its password")
        return password.encode() if isinstance(password, str) else password

    return sign_file(file, key, get_password)


def sign_file(file: PathLike, key: Key, get_password: Callable[[], bytes]) -> Signed:
    """Do the work of `sign`. `get_password` is called only if the key is encrypted."""
    # The key is read first. If a caller swaps the arguments, an error about the file would
    # otherwise quote the private key as its name.
    private_key = read_private_key(key, get_password)
    refuse_other_formats(file, "signed")
    with in_file(os.fspath(file)):
        content_digest = add_signature(file, private_key)
    return Signed(
        file=os.fspath(file),
        fingerprint=fingerprint(private_key.public_key().public_bytes_raw()),
        content_digest=content_digest.hex(),
    )
