"""Limits that readers and writers both enforce. `docs/format.md` lists them for users."""

MAX_INT64 = 2**63 - 1
MAX_RANK = 32
MAX_NESTING = 32  # of lists and maps; the FlatBuffers Verifier stops at 64 tables deep
MAX_DIGITS = 4300  # of an integer in a value; Python prints and parses no more
MAX_MODELS = 1 << 16
MAX_FILES = 1 << 20
MAX_WEIGHTS = 1 << 24  # in one model
MAX_SEGMENTS = 1 << 24
MAX_METADATA_BYTES = 1 << 30
MAX_CHUNK_BYTES = 1 << 24
MAX_FILE_NAME_BYTES = 1024
MAX_TEXT_BYTES = 1 << 28  # a report, spec, policy, config or log
MAX_INFLATED_BYTES = 1 << 31  # a compressed member of a ZIP, which is held in memory
MAX_LITERAL_CHARS = 1 << 20  # a longer Python literal is kept as text, and not parsed
MAX_INLINE_SCALES = 1 << 16  # beyond it a reader names the weight that holds them


def repeats_too_much(file_size: int, distinct_bytes: int) -> bool:
    """A file may list a segment many times, but not so as to make endless work of a few bytes."""
    return file_size > max(1 << 30, 1024 * distinct_bytes)
