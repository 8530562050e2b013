"""From what a user names to its bytes."""

from __future__ import annotations

import os

from modelfmt.wire.source import (
    FileSource,
    Location,
    MemorySource,
    Source,
    StreamSource,
    descriptor_of,
    is_url,
)


def open_source(location: Location) -> Source:
    if isinstance(location, bytes | bytearray | memoryview):
        return MemorySource(location)
    if is_url(location):
        from modelfmt.wire.remote import open_url

        return open_url(os.fspath(location))
    if (descriptor := descriptor_of(location)) is not None:
        return StreamSource(descriptor, os.fspath(location))
    return FileSource(location)
