"""MNN: a bare FlatBuffer of operators, which hold their own weights."""

from modelfmt.model.contents import Program
from modelfmt.vendors.mnn.detection import matches
from modelfmt.wire.bundle import Bundle

__all__ = ["matches", "read"]


def read(bundle: Bundle) -> Program:
    # Every ONNX file is offered to `matches` first, and should not pay for this import.
    from modelfmt.vendors.mnn import file

    return file.read(bundle)
