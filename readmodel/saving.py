"""The reports and pages that the inspector writes, which never take a model's place."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterable
from contextlib import closing

from modelfmt.errors import UsageError
from modelfmt.vendors import registry
from modelfmt.wire import text
from modelfmt.wire.atomic import atomic_write, stream_at
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.locations import STDIN, STDOUT, display_name, first_among, open_stream
from modelfmt.wire.source import FileSource

_SAMPLE_BYTES = 4096


def default_json_path(model: str) -> str:
    return ("stdin" if model == "-" else os.path.basename(display_name(model))) + ".json"


def destination(path: str) -> int | str:
    """What a path leads to, however it is spelt: a stream's descriptor, or a file's real path."""
    stream = stream_at(path)
    return os.path.realpath(path) if stream is None else stream


def require_replaceable(paths: Collection[str], being_read: Iterable[str]) -> None:
    advice = "and is not overwritten; choose another path"
    if path := first_among(paths, being_read):
        raise UsageError(f"{path} is being read, {advice}")
    for path in paths:
        stream = stream_at(path)
        if stream == STDIN:
            raise UsageError(f"{path} is standard input, {advice}")
        if stream is None and os.path.isfile(path) and _may_be_a_model(path):
            raise UsageError(f"{path} looks like a model, {advice}")


def save(path: str, content: str) -> None:
    """Write to a stream where it stands, or replace a file as a whole."""
    data, stream = content.encode(errors="backslashreplace"), stream_at(path)
    if stream == STDOUT and not hasattr(sys.stdout, "buffer"):  # a caller of `main` replaced it
        sys.stdout.write(data.decode())
        return
    output = atomic_write(path, sync=False) if stream is None else open_stream(stream, path, "wb")
    with output as file:
        file.write(data)


def _may_be_a_model(path: str) -> bool:
    """Any file that is not text may be a program, though we cannot read it."""
    with closing(FileSource(path)) as source:
        sample = text.peek(source.head(_SAMPLE_BYTES))[:-1]  # the last may be cut
        is_binary = "\N{REPLACEMENT CHARACTER}" in sample or any(c < "\t" for c in sample)
        return is_binary or (source.size > 0 and registry.detect(Bundle(source)) is not None)
