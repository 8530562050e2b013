"""The slots of ExecuTorch's tables, and the numbers of its enums and of its union of values."""

_DTYPES = {
    0: "UINT8", 1: "INT8", 2: "INT16", 3: "INT32", 4: "INT64", 5: "FLOAT16", 6: "FLOAT32",
    7: "FLOAT64", 9: "COMPLEX64", 10: "COMPLEX128", 11: "BOOL", 12: "INT8", 13: "UINT8",
    14: "INT32", 15: "BFLOAT16", 16: "QUINT4X2", 17: "QUINT2X4", 22: "BITS16", 23: "FLOAT8_E5M2",
    24: "FLOAT8_E4M3FN", 25: "FLOAT8_E5M2FNUZ", 26: "FLOAT8_E4M3FNUZ", 27: "UINT16", 28: "UINT32",
    29: "UINT64",
}  # fmt: skip


def dtype_name(code: int) -> str:
    return _DTYPES.get(code, f"EXECUTORCH_{code}")


class Program:
    METHODS, INLINE_CONSTANTS, INLINE_DELEGATES, SEGMENTS, CONSTANTS = range(1, 6)
    INITIAL_VALUES, NAMED_DATA = 6, 7


class Inline:
    BYTES = 0


class Segment:
    OFFSET, SIZE = range(2)


class Subsegments:
    SEGMENT, OFFSETS = range(2)


class NamedData:
    KEY, SEGMENT = range(2)


class Method:
    NAME, _, VALUES, INPUTS, OUTPUTS, CHAINS, _, DELEGATES, ARENA_SIZES = range(9)


class Chain:
    INSTRUCTIONS = 2


class Delegate:
    BACKEND, COMPILED, OPTIONS = range(3)
    # Within its reference to what was compiled:
    IS_IN_SEGMENT, INDEX = range(2)


class Xnnpack:
    """The graph that this delegate compiles to."""

    CONSTANTS = 8
    # Within each of those:
    KEY = 2


class Option:
    KEY, VALUE = range(2)


class Value:
    TAG, BODY = range(2)
    # Within a body that is no tensor:
    CONTENT = 0


class Tag:
    INT, BOOL, DOUBLE, TENSOR, STRING, INTS, DOUBLES, BOOLS = range(2, 10)


class Tensor:
    DTYPE, _, SIZES, DIM_ORDER, _, DATA_INDEX, ALLOCATION, _, DYNAMISM, EXTRA = range(10)
    # Within its extra:
    INITIAL_VALUES, NAME, IS_EXTERNAL = range(3)


class Dynamism:
    STATIC, BOUNDED = range(2)
