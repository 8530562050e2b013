"""OpenVINO IR: a graph in XML, whose constants lie in a `.bin` file of the same stem.

An IR is not compiled for any device. `document` parses the XML, `graph` reads its layers, and
`metadata` reads what follows them. `reader` makes a model of these, with `quantization` and
`operators`. Every file that starts like text is offered to `matches`, so all but `document` are
imported on demand.
"""

from __future__ import annotations

from modelfmt.model.contents import ReadResult
from modelfmt.vendors.openvino import document
from modelfmt.wire.bundle import Bundle


def matches(bundle: Bundle) -> bool:
    return document.is_ir(bundle)


def read(bundle: Bundle) -> ReadResult:
    from modelfmt.vendors.openvino.reader import Reader

    return Reader(bundle).read()


def read_outline(bundle: Bundle) -> ReadResult:
    from modelfmt.vendors.openvino.reader import Reader

    return Reader(bundle).read_outline()
