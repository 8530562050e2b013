"""The slots of a bmodel's tables, and the numbers of its enums."""

_DTYPES = {
    0: "FLOAT32", 1: "FLOAT16", 2: "INT8", 3: "UINT8", 4: "INT16", 5: "UINT16", 6: "INT32",
    7: "UINT32", 8: "BFLOAT16", 9: "INT4", 10: "UINT4", 12: "FLOAT8_E5M2",
    13: "FLOAT8_E4M3FN",
}  # fmt: skip
_STORE_MODES = {0: "FMT_ND", 1: "FMT_2N", 2: "FMT_4N"}


def dtype_name(code: int) -> str:
    return _DTYPES.get(code, f"BMODEL_{code}")


def format_name(store_mode: int) -> str:
    return _STORE_MODES.get(store_mode, f"FMT_BMODEL_{store_mode}")


class Model:
    VERSION, TIME, CHIP, NETS, _, KERNEL_MODULE, DEVICE_COUNT = range(1, 8)


class KernelModule:
    NAME, PAYLOAD = range(2)


class Net:
    NAME, OLD_STATIC, OLD_DYNAMIC, STAGES, CASCADE = range(5)


class Cascade:
    DEVICE, STEP, NAME = range(3)


class Stage:
    INPUTS, OUTPUTS, _, ACTIVATION_BYTES, COEFFICIENTS = range(5)
    IS_DYNAMIC, BATCH_VARIES, SIZE_VARIES, GROUPS = range(5, 9)
    SUBNETS, ACTIVATION_SIZES, CORE_COUNT, IO_BYTES = 12, 14, 16, 18


class Coefficients:
    SHA256, PAYLOAD, ENCRYPTION, DECRYPTED_BYTES = 1, 2, 4, 5


class Subnet:
    GROUPS, CPU_LAYERS, IS_DYNAMIC, INTERPRETED_WORDS, CORES = 1, 2, 5, 7, 14


class CpuLayer:
    CONSTANTS = 2


class CpuConstant:
    NAME, PAYLOAD, SHA256 = range(3)


class Core:
    GROUPS, PAYLOAD_LISTS = 0, (1, 2, 3)


class Group:
    PAYLOADS = (2, 3)


class Tensor:
    NAME, DTYPE, STORE_MODE, _, ALLOCATED_BYTES, SHAPES, _, SCALE, _, _, ZERO_POINT = range(11)
    # Within a shape:
    DIMENSIONS = 0
