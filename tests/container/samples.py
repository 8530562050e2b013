"""Containers for the tests, and a forger that changes one while keeping its digests right."""

import json
import struct
import subprocess
import zlib
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from blake3 import blake3

import modelfmt
from tests.support import ROOT, tool

SCHEMA = ROOT / "schema" / "model.fbs"
PROGRAM = bytes(range(200))


def small_weights():
    steps = np.arange(320) % 7 - 3
    return {
        "conv.weight": (steps / 8).astype(np.float32).reshape(4, 80),
        "embedding": (steps[::-1] / 4).astype(ml_dtypes.bfloat16),
        "bias": np.array([1, -2, 3], np.int16),
    }


def write_small(path, *, compress=False, edited=False):
    """With no program, which would bring 16 KiB of padding for a test of every byte to cross."""
    with modelfmt.Writer(path, compress=compress, sync=False) as writer:
        model = modelfmt.Model(name="net", inputs=[modelfmt.Tensor(name="x", shape=[1])])
        writer.add(model, files={"table.dat": PROGRAM}, program=None, weights=small_weights())
    if edited:
        modelfmt.edit(path, set={"stage": "edited"})
    return Path(path)


def write_quantized(path, *, compress=False, edited=False):
    """A small container with inner quantization. The scales of `w` are borrowed from a weight."""
    scales = (np.arange(1, 17) / 64).astype(np.float32)
    per_row = modelfmt.Quant(dtype="INT8", scale=scales, zero_point=[0], axis=0)
    quants = {
        "w": per_row,
        "x": modelfmt.Quant(dtype="INT8", scale=[0.25], zero_point=[-3]),
        "bias": modelfmt.Quant(dtype="INT32", scale=np.arange(256) % 5 + 0.1, axis=0),
    }
    inputs = [modelfmt.Tensor(name="x", dtype="INT8", shape=[1])]
    with modelfmt.Writer(path, compress=compress, sync=False) as writer:
        model = modelfmt.Model(name="net", inputs=inputs, quant_info=quants)
        writer.add(model, weights={"w": np.ones((16, 2), np.int8), "w.scale": scales})
    if edited:
        modelfmt.edit(path, spec={"quant_info": {"w": {"zero_point": [1]}}})
    return Path(path)


def int4_onnx(scale_type=np.float32, *, matrices=4):
    """The bytes of a model of MatMulNBits nodes, with a scale for each block of 32 weights."""
    from tests.vendors.builders import onnx

    rng, constants, nodes = np.random.default_rng(0), {}, []
    sizes = {"K": 576, "N": 576, "bits": 4, "block_size": 32}
    for number in range(matrices):
        operands = {
            f"w{number}": rng.integers(0, 256, (576, 18, 16), np.uint8),
            f"s{number}": rng.normal(0, 0.03, 576 * 18).astype(scale_type),
            f"z{number}": rng.integers(0, 256, 576 * 9, np.uint8),
        }
        ends = [f"x{number}", *operands], [f"x{number + 1}"]
        nodes.append(onnx.node("MatMulNBits", *ends, domain="com.microsoft", **sizes))
        constants |= operands
    first, last = (onnx.info(f"x{n}", onnx.FLOAT, [1, 576]) for n in (0, matrices))
    return onnx.model(nodes, [first], [last], constants).SerializeToString()


class KeyPair(NamedTuple):
    private: Path
    public: Path


def openssl(*arguments):
    return subprocess.check_output([tool("openssl"), *map(str, arguments)])


def make_keys(folder, *, password=None, algorithm="ed25519"):
    """A new pair of PEM files, made as the manual says."""
    keys = KeyPair(folder / "private.pem", folder / "public.pem")
    encryption = ("-aes256", "-pass", f"pass:{password}") if password else ()
    openssl("genpkey", "-algorithm", algorithm, *encryption, "-out", keys.private)
    decryption = ("-passin", f"pass:{password}") if password else ()
    openssl("pkey", "-in", keys.private, *decryption, "-pubout", "-out", keys.public)
    return keys


def read_everything(location, key=None):
    def content(weights, name):
        try:
            return weights[name].tobytes()
        except modelfmt.UnsupportedFileError as error:  # of a foreign type, or not stored plainly
            return error.cause

    with modelfmt.open(location, key=key) as file:
        return (
            modelfmt.to_report(file, weights=True),
            {(m, n): content(file.weights(m), n) for m in file.models for n in file.weights(m)},
            {name: bytes(stored.read()) for name, stored in file.files().items()},
        )


def metadata_of(data):
    offset, length = struct.unpack_from("<QQ", data, 40)
    return data[offset : offset + length]


def decode_with_flatc(metadata, folder, schema=SCHEMA):
    (folder / "metadata.fb").write_bytes(metadata)
    options = ["--json", "--strict-json", "--raw-binary", "-o", folder]
    subprocess.run([tool("flatc"), *options, schema, "--", folder / "metadata.fb"], check=True)
    return json.loads((folder / "metadata.json").read_bytes())


def encode_with_flatc(document, folder, schema=SCHEMA):
    (folder / "forged.json").write_text(json.dumps(document))
    subprocess.run([tool("flatc"), "-b", "-o", folder, schema, folder / "forged.json"], check=True)
    return (folder / "forged.bin").read_bytes()


def with_header(data, offset, code, *values):
    """The container with one field of its header changed, and the checksum made to match."""
    data = bytearray(data)
    struct.pack_into("<" + code, data, offset, *values)
    data[16:20] = bytes(4)
    (length,) = struct.unpack_from("<I", data, 12)
    struct.pack_into("<I", data, 16, zlib.crc32(data[:length]))
    return bytes(data)


def with_metadata(data, metadata):
    (offset,) = struct.unpack_from("<Q", data, 40)
    fields = (offset + len(metadata), offset, len(metadata), blake3(metadata).digest())
    return with_header(data[:offset] + metadata, 32, "QQQ32s", *fields)


def forge(data, folder, change, schema=SCHEMA):
    """The container after `change` has had its way with the metadata, as flatc's JSON."""
    document = decode_with_flatc(metadata_of(data), folder)
    change(document)
    return with_metadata(data, encode_with_flatc(document, folder, schema))
