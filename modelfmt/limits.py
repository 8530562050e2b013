"""Limits that readers and writers both enforce. `docs/format.md` lists them for users."""

MAX_INT64 = 2**63 - 1  # A size, an offset, a dimension or a count.
MAX_RANK = 32  # The dimensions of a tensor.
MAX_NESTING = 32  # The depth of lists, maps and graphs. The FlatBuffers Verifier stops at 64.
MAX_DIGITS = 4300  # The digits of an integer in a free-form value. Python prints no more.
MAX_MODELS = 1 << 16  # The models in one file.
MAX_FILES = 1 << 20  # The files in one container.
MAX_WEIGHTS = 1 << 24  # The weights of one model in a container.
MAX_SEGMENTS = 1 << 24  # The segments of one container: its distinct weights and pieces of files.
MAX_METADATA_BYTES = 1 << 30  # A container's metadata, which is held in memory.
MAX_CHUNK_BYTES = 1 << 24  # One chunk of a compressed segment, once it is decoded.
MAX_FILE_NAME_BYTES = 1024  # The name of a stored file or a data file, in UTF-8.
MAX_TEXT_BYTES = 1 << 28  # A report, a spec, a policy, a config or a log.
MAX_INFLATED_BYTES = 1 << 31  # A compressed member of a ZIP, which is held in memory.
MAX_LITERAL_CHARS = 1 << 20  # A Python literal that is parsed. A longer one is kept as text.
MAX_INLINE_SCALES = 1 << 16  # The scales listed for a tensor. A reader does not list more.


def repeats_too_much(file_size: int, distinct_bytes: int) -> bool:
    """Return whether a stored file is too large for the distinct segments that make it up.

    A file may list a segment many times, which could turn a few bytes into endless work.
    """
    return file_size > max(1 << 30, 1024 * distinct_bytes)
