"""The signatures that may follow a container's FlatBuffer, as `docs/format.md` specifies them.

A signature covers the digest of the FlatBuffer, and the FlatBuffer holds the digest of every
segment. Neither making a signature nor checking one has to read the payload.
"""

from __future__ import annotations

import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

from modelfmt.container.header import Header
from modelfmt.errors import DamagedFileError, SignatureError
from modelfmt.limits import MAX_SIGNATURES
from modelfmt.wire.locations import Buffer
from modelfmt.wording import join_names

ED25519 = 1
SINCE_MINOR = 1

_CONTEXT = b"modelfmt signature v1\0"  # No other protocol's message starts like this.
_SIGNED_FIELDS = struct.Struct("<HHIQ")
_PREFIX = struct.Struct("<II")  # These are the algorithm, and the length of what follows.
_KEY_BYTES, _SIGNATURE_BYTES = 32, 64
_DER_BEFORE_KEY = bytes.fromhex("302a300506032b6570032100")  # See RFC 8410, section 4.
_PART = "the list of signatures"


class Signature(NamedTuple):
    """One stored signature. If its algorithm is not Ed25519, its other fields are empty."""

    algorithm: int
    public_key: bytes = b""
    value: bytes = b""

    def encode(self) -> bytes:
        body = self.public_key + self.value
        return _PREFIX.pack(self.algorithm, len(body)) + body

    def signs(self, message: bytes) -> bool:
        """Return whether the holder of its key made it, and for this message."""
        from cryptography.exceptions import InvalidSignature
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

        try:
            Ed25519PublicKey.from_public_bytes(self.public_key).verify(self.value, message)
        except InvalidSignature:
            return False
        return True

    def describe_mismatch(self) -> str:
        signer = fingerprint(self.public_key)
        return f"it was changed after it was signed, or its signature by {signer} is forged"


def decode_signatures(data: Buffer) -> list[Signature]:
    """Return the signatures that fill these bytes."""
    signatures: list[Signature] = []
    rest = memoryview(data)
    while rest:
        if len(signatures) == MAX_SIGNATURES:
            raise DamagedFileError(f"it has more than the limit of {MAX_SIGNATURES}", part=_PART)
        if len(rest) < _PREFIX.size:
            raise DamagedFileError("it ends inside a signature", part=_PART)
        algorithm, length = _PREFIX.unpack_from(rest)
        end = _PREFIX.size + length
        if end > len(rest) or (algorithm == ED25519 and length != _KEY_BYTES + _SIGNATURE_BYTES):
            raise DamagedFileError("a signature has the wrong length", part=_PART)
        body = bytes(rest[_PREFIX.size : end]) if algorithm == ED25519 else b""
        signatures.append(Signature(algorithm, body[:_KEY_BYTES], body[_KEY_BYTES:]))
        rest = rest[end:]
    return signatures


def signed_message(header: Header, content_digest: bytes) -> bytes:
    """Return the bytes that a signature is made for."""
    fields = (header.major, header.minor, header.digest_algorithm, header.required_features)
    return _CONTEXT + _SIGNED_FIELDS.pack(*fields) + content_digest


def fingerprint(public_key: bytes) -> str:
    """Return the SHA-256 of a key in DER, which is the form that openssl can write."""
    from hashlib import sha256  # It loads OpenSSL, which an unsigned file has no need of.

    return sha256(_DER_BEFORE_KEY + public_key).hexdigest()


def require_signer(
    signatures: Sequence[Signature], message: bytes, trusted_keys: Collection[bytes]
) -> None:
    """Raise unless one of the trusted keys signed this message."""
    candidates = [each for each in signatures if each.public_key in trusted_keys]
    if any(candidate.signs(message) for candidate in candidates):
        return
    if candidates:
        raise SignatureError(candidates[0].describe_mismatch())
    if not signatures:
        raise SignatureError("it is not signed")
    others = [
        fingerprint(each.public_key) if each.algorithm == ED25519 else "a key of an unknown kind"
        for each in signatures
    ]
    raise SignatureError(f"no given key signed it; its signatures name {join_names(others)}")
