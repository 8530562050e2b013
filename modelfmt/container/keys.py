"""Ed25519 keys, read from the PEM that `openssl genpkey -algorithm ed25519` writes.

`cryptography` is slow to import, so it is imported only once there is a key to read.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeAlias

from modelfmt.errors import ModelError, UsageError, in_file
from modelfmt.wire import text
from modelfmt.wire.locations import PathLike

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

Key: TypeAlias = PathLike | bytes
"""The path of a PEM file, or the PEM itself."""
Keys: TypeAlias = Key | Iterable[Key]

_BEGIN = "-----BEGIN "
_PEM_BLOCK = rf"{_BEGIN}([A-Z0-9 ]+)-----[^-]*-----END \1-----"
_BASE64 = r"[A-Za-z0-9+/=\s]{43,}"  # The 32 bytes of a bare key take 43 characters.
_MAKE_PRIVATE = "make one with: openssl genpkey -algorithm ed25519 -out private.pem"
_MAKE_PUBLIC = "get it with: openssl pkey -in private.pem -pubout -out public.pem"


def trusted_keys(key: Keys | None) -> frozenset[bytes] | None:
    """Return the 32 bytes of each public key in a `key=` argument, or None if none was given."""
    if key is None:
        return None
    given = [key] if isinstance(key, str | bytes | os.PathLike) else list(key)
    if not given:  # A glob that matched nothing must not turn the check off.
        raise UsageError("expected at least one key")
    return frozenset(public_key for each in given for public_key in _public_keys(each))


def read_private_key(key: Key, get_password: Callable[[], bytes]) -> Ed25519PrivateKey:
    """Return a private key. `get_password` is called only if the key is encrypted."""
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    with in_file(_name(key)):
        blocks = _pem_blocks(key, "PRIVATE KEY", "ENCRYPTED PRIVATE KEY")
        if len(blocks) != 1:
            found = f"{len(blocks)} private keys" if blocks else "no private key in PKCS #8 PEM"
            raise ModelError(f"it holds {found}, and signing needs one; {_MAKE_PRIVATE}")
        is_encrypted = blocks[0].startswith(f"{_BEGIN}ENCRYPTED")
        password = get_password() if is_encrypted else None
        try:
            private_key = load_pem_private_key(blocks[0].encode(), password)
        except (ValueError, TypeError, UnsupportedAlgorithm) as error:
            reason = "the password does not decrypt it" if is_encrypted else "it is not a valid key"
            raise ModelError(reason) from error
        if not isinstance(private_key, Ed25519PrivateKey):
            raise ModelError(f"it is not an Ed25519 key; {_MAKE_PRIVATE}")
    return private_key


def _public_keys(key: Key) -> list[bytes]:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import load_pem_public_key

    found = []
    with in_file(_name(key)):
        for block in _pem_blocks(key, "PUBLIC KEY"):
            try:
                public_key = load_pem_public_key(block.encode())
            except (ValueError, UnsupportedAlgorithm) as error:
                raise ModelError("it is not a valid key") from error
            if not isinstance(public_key, Ed25519PublicKey):
                raise ModelError("it is not an Ed25519 key")
            found.append(public_key.public_bytes_raw())
        if not found:
            raise ModelError(f"it holds no public key in PEM; {_MAKE_PUBLIC}")
    return found


def _pem_blocks(key: Key, *labels: str) -> list[str]:
    """Return those blocks of a PEM file that have one of these labels."""
    # Binary data is decoded leniently, so that a key in DER gets the error that asks for PEM.
    if isinstance(key, bytes):
        pem = text.peek(key)
    elif not _is_inline(key):
        pem = text.read_text(key, lenient=True)
    elif _BEGIN not in (pem := os.fspath(key)):
        raise ModelError("it is neither PEM nor the path of a file; if it is base64, decode it")
    return [block[0] for block in re.finditer(_PEM_BLOCK, pem) if block[1] in labels]


def _is_inline(key: Key) -> bool:
    """Return whether this is a key itself and not a path. Errors quote a path, but never a key."""
    if isinstance(key, bytes) or _BEGIN in os.fspath(key):
        return True
    return isinstance(key, str) and bool(re.fullmatch(_BASE64, key)) and not os.path.exists(key)


def _name(key: Key) -> str:
    return "the key" if _is_inline(key) else str(key)
