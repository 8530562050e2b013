"""MNN: a FlatBuffer of operators, which hold their own weights.

It has no magic, so every ONNX file is offered to `matches` first. This module rules those out by
their first bytes, and imports the reader only for a file that may be MNN.
"""

import struct

from modelfmt.model.contents import ReadResult
from modelfmt.wire.bundle import Bundle

_ROOT_WITHIN = 256  # a builder writes the root table last, which puts it first in the file


def matches(bundle: Bundle) -> bool:
    if len(bundle.head) < 8:
        return False
    root, identifier = struct.unpack_from("<I4s", bundle.head)
    if root > _ROOT_WITHIN or root % 4 or min(identifier) >= ord(" "):
        return False
    from modelfmt.vendors.mnn import reader

    return reader.is_net(bundle)


def read(bundle: Bundle) -> ReadResult:
    from modelfmt.vendors.mnn import reader

    return reader.read(bundle)
