"""Small ncnn models: a param file in either form, and the arrays of its `.bin`."""

import struct

import ml_dtypes
import numpy as np

TAGS = {"float32": 0, "float16": 0x01306B47, "bfloat16": 0x01348B83, "int8": 0x000D4B38}
TYPE_NUMBERS = {
    "BatchNorm": 2,
    "Convolution": 6,
    "InnerProduct": 15,
    "Input": 16,
    "Reshape": 27,
    "Split": 33,
    "ConvolutionDepthWise": 42,
    "Focus": 256,
}


def text_param(*lines):
    """Each line is a layer, as the file has it."""
    blob_count = sum(int(line.split()[3]) for line in lines)
    return "\n".join(["7767517", f"{len(lines)} {blob_count}", *lines, ""]).encode()


def binary_param(*lines):
    """The same layers as `ncnn2mem` converts them."""
    blobs, body = {}, b""
    for type_, _, reads, writes, *rest in map(str.split, lines):
        count = int(reads) + int(writes)
        indices = [blobs.setdefault(name, len(blobs)) for name in rest[:count]]
        body += words(TYPE_NUMBERS[type_], int(reads), int(writes), *indices)
        for key, value in (pair.split("=") for pair in rest[count:]):
            if value.startswith('"'):
                body += words(-23400 - int(key), len(value) - 2) + padded(value[1:-1].encode())
            else:
                numbers = (float(each) if "." in each else int(each) for each in value.split(","))
                body += words(int(key), *numbers)
        body += words(-233)
    return words(7767517, len(lines), len(blobs)) + body


def words(*numbers):
    return b"".join(struct.pack("<f" if isinstance(n, float) else "<i", n) for n in numbers)


def padded(data):
    return data + bytes(-len(data) % 4)


def ramp(*shape, dtype="float32"):
    values = np.arange(np.prod(shape)).reshape(shape) % 7 + 1
    return values.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def raw(array):
    return padded(array.tobytes())


def tagged(array):
    return words(TAGS[array.dtype.name]) + raw(array)


def floats(*values):
    return raw(np.array(values, "float32"))


CLASSIFIER = (
    "Input data 0 1 image -23330=4,3,8,8,3 0=8 1=8 2=3",
    "Convolution conv 1 1 image a -23330=4,3,6,6,4 0=4 1=3 5=1 6=108 9=2 -23310=1,0.1",
    "BatchNorm norm 1 1 a b -23330=4,3,6,6,4 0=4 1=1.0e-05",
    "Split fork 1 2 b features c -23330=8,3,6,6,4,3,6,6,4",
    'Reshape flat 1 1 c d -23330=4,1,144,1,1 6="*(*(0w,0h),0c)"',
    "InnerProduct fc 1 1 d scores -23330=4,1,5,1,1 0=5 1=1 2=720",
)
CLASSIFIER_BIN = b"".join(
    [
        tagged(ramp(4, 3, 3, 3, dtype="float16")),
        raw(ramp(4)) * 5,
        tagged(ramp(5, 144)),
        raw(ramp(5)),
    ]
)
QUANTIZED = (
    "Input data 0 1 image",
    "Convolution conv 1 1 image a 0=4 1=1 6=12 8=102",
    "ConvolutionDepthWise grouped 1 1 a scores 0=4 1=1 6=8 7=2 8=1",
)
QUANTIZED_BIN = b"".join(
    [
        tagged(ramp(4, 3, 1, 1, dtype="int8")) + floats(2, 4, 8, 16) + floats(2) + floats(4),
        tagged(ramp(4, 2, 1, 1, dtype="int8")) + floats(2, 8) + floats(4),
    ]
)
WITH_CUSTOM = (CLASSIFIER[0].replace("image", "x"), "Focus focus 1 1 x image", *CLASSIFIER[1:])
SEQUENCE = (
    "Input tokens 0 1 tokens 0=3",
    "Embed embed 1 1 tokens a 0=4 1=5 3=20 30=2,4,3,1",
    "LSTM lstm 1 1 a b 0=4 1=32 3=2 8=2 30=2,4,3,1",
    "MemoryData offset 0 1 c 0=4 21=0",
    "Gemm gemm 2 1 b c d 3=1 5=1 8=4 9=4 18=400 30=2,4,3,1",
)
SEQUENCE_BIN = b"".join(
    [
        tagged(ramp(5, 4)),
        tagged(ramp(8, 4, dtype="int8")) + tagged(ramp(4, 2)) + tagged(ramp(8, 4, dtype="int8")),
        tagged(ramp(4, 2)) + raw(ramp(8)) * 2,
        tagged(ramp(4)),
        raw(ramp(4, 2, dtype="uint8")) + raw(ramp(4)),
    ]
)


def samples():
    layers = (CLASSIFIER[0].replace("image", "c"), CLASSIFIER[4])
    return {"text.param": text_param(*layers), "binary.param.bin": binary_param(*layers)}


def bundles():
    return {
        "classifier": {"m.param": text_param(*CLASSIFIER), "m.bin": CLASSIFIER_BIN},
        "binary": {"m.param.bin": binary_param(*WITH_CUSTOM), "m.bin": CLASSIFIER_BIN},
        "quantized": {"m.param": text_param(*QUANTIZED), "m.bin": QUANTIZED_BIN},
        "sequence": {"m.param": text_param(*SEQUENCE), "m.bin": SEQUENCE_BIN},
    }
