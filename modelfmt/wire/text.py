"""Text and JSON as people save them: with a BOM, as UTF-16, with CRLF."""

from __future__ import annotations

import codecs
import json
import os
import re
from functools import partial
from typing import Any, NoReturn

from modelfmt.errors import DamagedFileError, SpecError, UnsupportedFileError, naming
from modelfmt.limits import MAX_TEXT_BYTES
from modelfmt.wire.source import STDIN, display_name, is_url, open_stream

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LFS_POINTER = re.compile(r"version https://git-lfs\.github\.com/spec/")
_WEB_PAGE = re.compile(r"(?is)(<\?xml.*?>\s*|<!--.*?-->\s*)?<(!doctype\s+html|html|head|body)\b")
HEAD_BYTES = 512  # enough to tell those


def encoding_of(head: bytes) -> str:
    for bom, encoding in _BOMS:
        if head.startswith(bom):
            return encoding
    zeros = [byte == 0 for byte in head[:4]]  # UTF-16 without a BOM, starting with ASCII
    if zeros == [False, True, False, True]:
        return "utf-16-le"
    return "utf-16-be" if zeros == [True, False, True, False] else "utf-8-sig"


def decode(data: bytes, *, lenient: bool = False) -> str:
    """`lenient` replaces what cannot be decoded, for text that is searched rather than kept."""
    encoding = encoding_of(data)
    try:
        return data.decode(encoding, "replace" if lenient else "strict")
    except UnicodeDecodeError as error:
        raise DamagedFileError(
            f"byte {error.start} is not valid {encoding.removesuffix('-sig').upper()} text; "
            "save the file as UTF-8"
        ) from None


def refuse_failed_download(head: bytes) -> None:
    """Raise for the text that a download or a clone can leave in a file's place."""
    opening = decode(head[:HEAD_BYTES], lenient=True).lstrip()
    if _LFS_POINTER.match(opening):
        raise DamagedFileError("this is a Git LFS pointer, not the file itself; run 'git lfs pull'")
    if _WEB_PAGE.match(opening):
        raise DamagedFileError(
            "this is an HTML page saved in its place; download the raw file, signed in if need be"
        )


def read_text(path: str | os.PathLike[str], *, lenient: bool = False) -> str:
    """The text of a file or a pipe; `-` is standard input."""
    if is_url(path):
        with naming(display_name(path)):
            raise UnsupportedFileError("only a model can be a URL; download this file")
    name = os.fspath(path)
    with naming(name), open_stream(STDIN, name, "rb") if path == "-" else open(path, "rb") as file:
        data = bytearray()
        while block := file.read(1 << 20):
            data += block
            check_text_size(len(data))
        if not data:
            raise DamagedFileError("the file is empty")
        refuse_failed_download(bytes(data[:HEAD_BYTES]))
        return decode(bytes(data), lenient=lenient)


def read_json(path: str | os.PathLike[str]) -> Any:
    with naming(os.fspath(path)):
        return parse_json(read_text(path))


def check_text_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise UnsupportedFileError(f"its text is longer than the limit of {MAX_TEXT_BYTES} bytes")


def parse_json(source: str) -> Any:
    """Strict JSON. A repeated key is an error, since one of its values would be lost."""
    refuse_constant = partial(_refuse_constant, source)
    try:
        return json.loads(source, object_pairs_hook=_object, parse_constant=refuse_constant)
    except json.JSONDecodeError as error:
        if error.pos >= len(source.rstrip()) or error.msg.startswith("Unterminated"):
            cause = f"truncated JSON: it ends after {len(source)} characters, inside a value"
        else:
            cause = f"not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}"
        raise DamagedFileError(cause) from None
    except SpecError:
        raise
    except (RecursionError, ValueError):
        raise DamagedFileError("its JSON nests too deep, or holds too long a number") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise SpecError("", f"expected unique keys, found a duplicate of {key!r}")
            seen.add(key)
    return result


def _refuse_constant(source: str, name: str) -> NoReturn:
    """The parser does not say where it is: at the first such word outside a string."""
    words = re.finditer(rf'"(?:[^"\\]++|\\.)*+"|{name}', source)
    line = 1 + source.count("\n", 0, next(word.start() for word in words if word[0] == name))
    raise SpecError("", f"expected a finite number, found {name} at line {line}")
