"""Text and JSON as people save them: with a BOM, as UTF-16 or GBK, with CRLF."""

from __future__ import annotations

import json
import math
import os
import re
from collections import Counter
from functools import partial
from typing import Any, NoReturn

from modelfmt.errors import DamagedFileError, SpecError, UnsupportedFileError, in_file, warn
from modelfmt.limits import MAX_TEXT_BYTES
from modelfmt.wire.locations import STDIN, PathLike, display_name, is_url, open_stream
from modelfmt.wire.source import HEAD_BYTES, Source

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "gb18030"]  # The last includes GBK.
_LFS_POINTER = r"version https://git-lfs\.github\.com/spec/"
_WEB_PAGE = r"(?is)(<\?xml.*?>\s*|<!--.*?-->\s*)?<(!doctype\s+html|html|head|body)\b"
_OBJECT_ON_A_LINE = r'(?m)^\{\s*"'


def decode(data: bytes, *, lenient: bool = False, name: str = "") -> str:
    """Return the text that these bytes hold. Valid Unicode is taken as it is, with no guessing.

    With `lenient`, bytes that are not text are replaced, with a warning about the file `name`.
    """
    try:
        return data.decode(_unicode_encoding(data))
    except UnicodeDecodeError as error:
        problem = f"byte {error.start} is not valid {error.encoding.upper()} text"
    text = peek(data)
    # Read as UTF-8, GBK gives mostly errors. UTF-8 with a few stray bytes gives mostly characters.
    if text.count("\ufffd") >= len(re.findall("[\u0800-\ufffc]", text)):
        from charset_normalizer import from_bytes

        # Its default threshold takes full-width punctuation for garbage.
        if match := from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf).best():
            return str(match)
        text = min(text, data.decode("gb18030", "replace"), key=lambda t: t.count("\ufffd"))
    if not lenient:
        raise DamagedFileError(f"{problem}; save the file as UTF-8")
    warn(f"{name or 'a file'}: {problem}; such bytes are shown as U+FFFD")
    return text


def decode_source(source: Source, *, lenient: bool = False, name: str = "") -> str:
    """Do as `decode` does for all of an open file. Raise first if it is too long to be text."""
    check_text_size(source.size)
    return decode(source.read(0, source.size), lenient=lenient, name=name)


def peek(head: bytes) -> str:
    """Return the start of any file as text, to detect its format. It is not fit to be shown."""
    return head.decode(_unicode_encoding(head), "replace")


def _unicode_encoding(data: bytes) -> str:
    """Detect as `json.loads` does, but do not take a serial console's stray zeros for UTF-16."""
    encoding = json.detect_encoding(data)
    has_no_bom = encoding.endswith(("-le", "-be"))
    return "utf-8" if has_no_bom and data.count(0) < len(data) // 8 else encoding


def refuse_failed_download(head: bytes) -> None:
    """Raise for the text that a download or a clone can leave in a file's place."""
    opening = peek(head[:HEAD_BYTES]).lstrip()
    if re.match(_LFS_POINTER, opening):
        raise DamagedFileError("this is a Git LFS pointer, not the file itself; run 'git lfs pull'")
    if re.match(_WEB_PAGE, opening):
        raise DamagedFileError(
            "this is an HTML page saved in its place; download the raw file, signed in if need be"
        )


def read_text(path: PathLike, *, lenient: bool = False) -> str:
    """Return the text of a file or a pipe, decoded by `decode`. `-` is standard input."""
    if is_url(path):
        problem = "only a model can be a URL; download this file"
        raise UnsupportedFileError(problem, file=display_name(path))
    name = os.fspath(path)
    with in_file(name), open_stream(STDIN, name, "rb") if path == "-" else open(path, "rb") as file:
        data = bytearray()
        while block := file.read(1 << 20):
            data += block
            check_text_size(len(data))
        if not data:
            raise DamagedFileError("the file is empty")
        refuse_failed_download(bytes(data[:HEAD_BYTES]))
        return decode(bytes(data), lenient=lenient, name=name)


def read_json(path: PathLike) -> Any:
    with in_file(os.fspath(path)):
        return parse_json(read_text(path))


def check_text_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise UnsupportedFileError(f"its text is longer than the limit of {MAX_TEXT_BYTES} bytes")


def parse_json(source: str) -> Any:
    """Parse strict JSON. A repeated key is an error, since one of its values would be lost."""
    refuse_constant = partial(_refuse_constant, source)
    try:
        return json.loads(source, object_pairs_hook=_unique_keys, parse_constant=refuse_constant)
    except json.JSONDecodeError as error:
        raise DamagedFileError(_syntax_problem(error)) from error
    except SpecError:
        raise
    except (RecursionError, ValueError) as error:
        raise DamagedFileError("its JSON nests too deep, or holds too long a number") from error


def text_before_json(source: str) -> str | None:
    """Return what to tell a user who copied JSON from a terminal with its command, or None."""
    start = re.search(_OBJECT_ON_A_LINE, source)
    stray = source[: start.start()].strip() if start else ""
    if not start or not stray or stray[0] == "{" or "\0" in stray:
        return None
    line = 1 + source.count("\n", 0, start.start())
    return f"its first line, {_excerpt(stray)}, is not JSON; remove the text before line {line}"


def _syntax_problem(error: json.JSONDecodeError) -> str:
    source, position = error.doc, f"line {error.lineno}, column {error.colno}"
    before, rest = source[: error.pos].rstrip(), source[error.pos :].rstrip()
    if stray := text_before_json(source):
        return stray
    if not rest or error.msg.startswith("Unterminated"):
        return f"truncated JSON: it ends after {len(source)} characters, inside a value"
    # Python points at the bracket, and from 3.13 on at the comma before it.
    if (before.endswith(",") and rest[0] in "]}") or "trailing comma" in error.msg:
        line = error.lineno if rest[0] == "," else 1 + before.count("\n")
        return f"not valid JSON: remove the trailing comma at line {line}"
    if error.msg == "Extra data":
        return f"not valid JSON: {_excerpt(rest)} follows its end, at {position}"
    return f"not valid JSON: {error.msg} at {position}"


def _excerpt(text: str) -> str:
    return repr(text[:60].splitlines()[0]).replace("\N{REPLACEMENT CHARACTER}", r"\ufffd")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        ((repeated, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise SpecError("", f"expected unique keys, found a duplicate of {repeated!r}")
    return result


def _refuse_constant(source: str, name: str) -> NoReturn:
    """Raise for NaN or Infinity. The parser gives no line, so find the word outside any string."""
    words = re.finditer(rf'"(?:[^"\\]++|\\.)*+"|{name}', source)
    line = 1 + source.count("\n", 0, next(word.start() for word in words if word[0] == name))
    raise SpecError("", f"expected a finite number, found {name} at line {line}")
