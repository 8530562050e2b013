"""This format is recognised, but not read."""

from modelfmt.errors import WRAP_ADVICE, UnknownFormatError
from modelfmt.model.contents import ReadResult
from modelfmt.wire.bundle import Bundle


def read(bundle: Bundle) -> ReadResult:
    raise UnknownFormatError(f"modelfmt does not read it; {WRAP_ADVICE}")
