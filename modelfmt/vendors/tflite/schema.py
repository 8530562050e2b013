"""The slots of TFLite's tables, and the numbers of its enums and unions."""

_DTYPES = (
    "FLOAT32", "FLOAT16", "INT32", "UINT8", "INT64", "STRING", "BOOL", "INT16", "COMPLEX64",
    "INT8", "FLOAT64", "COMPLEX128", "UINT64", "RESOURCE", "VARIANT", "UINT32", "UINT16", "INT4",
    "BFLOAT16", "INT2", "UINT4", "FLOAT8_E4M3FN", "FLOAT8_E5M2",
)  # fmt: skip


def dtype_name(code: int) -> str:
    return _DTYPES[code] if code < len(_DTYPES) else f"TFLITE_{code}"


class Model:
    VERSION, OPERATOR_CODES, SUBGRAPHS, DESCRIPTION, BUFFERS, _, METADATA, SIGNATURES = range(8)
    EXTERNAL_GROUPS, EXTERNAL_BUFFERS = 8, 9


class OperatorCode:
    CUSTOM_CODE = 1


class Buffer:
    DATA, OFFSET, SIZE = range(3)


class ExternalBuffer:
    ID, GROUP, OFFSET, LENGTH, PACKING = range(5)
    # Within its group:
    FILE = 0


class Metadata:
    NAME, BUFFER = range(2)


class Signature:
    INPUTS, OUTPUTS, KEY, _, SUBGRAPH = range(5)
    # Within each of its inputs and outputs:
    ALIAS, TENSOR = range(2)


class Subgraph:
    TENSORS, INPUTS, OUTPUTS, OPERATORS, NAME = range(5)


class Tensor:
    SHAPE, TYPE, BUFFER, NAME, QUANTIZATION, IS_VARIABLE, SPARSITY, SHAPE_SIGNATURE = range(8)
    HAS_RANK, EXTERNAL_BUFFER = 8, 10


class Quantization:
    SCALE, ZERO_POINT, DETAILS_TAG, DETAILS, AXIS = range(2, 7)


class Details:
    SCALES, ZERO_POINTS, BLOCK_SIZE, DIMENSIONS = range(4)
    # The tags of those that have these slots:
    BLOCKWISE, MULTI_AXIS = 2, 3


class Operator:
    CODE, OPERANDS, RESULTS, OPTIONS_TAG, OPTIONS, CUSTOM_OPTIONS = range(6)
    LARGE_OPTIONS_OFFSET, LARGE_OPTIONS_SIZE, OPTIONS2_TAG, OPTIONS2 = range(9, 13)


# For each union of options: its tags that call subgraphs (CALL, IF, WHILE, CALL_ONCE; StableHLO's
# reduce, scatter, reduce_window, sort, while, composite), and the slots that number them.
CALLS = {
    (Operator.OPTIONS_TAG, Operator.OPTIONS): {16: [0], 92: [0, 1], 93: [0, 1], 103: [0]},
    (Operator.OPTIONS2_TAG, Operator.OPTIONS2): {
        6: [1], 7: [6], 13: [5], 14: [2], 15: [0, 1], 21: [1],
    },
}  # fmt: skip
