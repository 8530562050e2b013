"""Limits that readers and writers both enforce. `docs/format.md` lists them for users."""

from modelfmt.errors import DamagedFileError

MAX_INT64 = 2**63 - 1  # A size, an offset, a dimension or a count.
MAX_RANK = 32  # The dimensions of a tensor.
MAX_NESTING = 32  # The depth of lists, maps and graphs. The FlatBuffers Verifier stops at 64.
MAX_DIGITS = 4300  # The digits of an integer in a free-form value. Python prints no more.
MAX_MODELS = 1 << 16  # The models in one file.
MAX_FILES = 1 << 20  # The files in one container.
MAX_WEIGHTS = 1 << 24  # The weights of one model in a container.
MAX_SEGMENTS = 1 << 24  # The segments of one container: its distinct weights and pieces of files.
MAX_SIGNATURES = 64  # The signatures of one container.
MAX_METADATA_BYTES = 1 << 30  # A container's metadata, which is held in memory.
MAX_CHUNK_BYTES = 1 << 24  # One chunk of a compressed segment, once it is decoded.
MAX_FILE_NAME_BYTES = 1024  # The name of a stored file or a data file, in UTF-8.
MAX_TEXT_BYTES = 1 << 28  # A report, a spec, a policy, a config or a log.
MAX_LITERAL_CHARS = 1 << 20  # A Python literal that is parsed. A longer one is kept as text.
MAX_QUANT_BYTES = 1 << 28  # A model's inner quantization in a container, once it is decoded.
MAX_QUANT_RATIO = 256  # The same, as a multiple of its stored size.
MAX_INLINE_SCALES = 1 << 16  # The scales listed for a tensor. A reader does not list more.


def repeats_too_much(file_size: int, distinct_bytes: int) -> bool:
    """Return whether a stored file is too large for the distinct segments that make it up.

    A file may list a segment many times, which could turn a few bytes into endless work.
    """
    return file_size > max(1 << 30, 1024 * distinct_bytes)


class WorkBudget:
    """Keeps a reader's work in proportion to the size of its files. Costs are roughly in bytes.

    A small file can describe endless work by referring to one thing many times. A real model is
    read only a few times over, so the defaults are far above what it needs.
    """

    def __init__(self, file_size: int, *, per_byte: int = 8, free: int = 1 << 20) -> None:
        self._per_byte = per_byte
        self._left = free + per_byte * file_size

    def add_file(self, size: int) -> None:
        self._left += self._per_byte * size

    def try_charge(self, cost: int) -> bool:
        """Pay for work that can be left out. Return False, and pay nothing, if it is too much."""
        if cost > self._left:
            return False
        self._left -= cost
        return True

    def charge(self, cost: int) -> None:
        """Pay for work that must be done, and raise `DamagedFileError` if it is too much."""
        self._left -= cost
        if self._left < 0:
            raise DamagedFileError("it describes far more than its size can hold")
