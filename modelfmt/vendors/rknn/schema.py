"""The slots of toolkit 2's tables, and the numbers of its enums.

Its schema is not public: these are the ones that agree with the compiler's and the devices' logs.
"""

from modelfmt.model.dtypes import ONNX_DTYPES


def dtype_name(code: int) -> str | None:
    return ONNX_DTYPES.get(code, f"RKNN_{code}") if code else None


class Model:
    GRAPHS, ATTRIBUTES, OLD_BUFFERS, COMPILER, CHIP = 2, 3, 4, 7, 8
    CUSTOM_STRING, INPUT_LAYOUTS, OUTPUT_LAYOUTS, BATCH, BUFFERS = 11, 12, 13, 14, 20


class Graph:
    TENSORS, _, INPUTS, OUTPUTS = range(4)


class Tensor:
    DTYPE, _, KIND, NATIVE_SHAPE, SHAPE, NAME = range(6)
    SCALES, ZERO_POINTS, PADDED_BYTES, ARENA_OFFSET, BUFFER = 10, 11, 12, 13, 18


class Kind:
    ACTIVATIONS, CONSTANTS, COMMANDS = (1, 2, 3), (4, 5, 8), (7, 9, 10)


class Buffer:
    DATA = 0
