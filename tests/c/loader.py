"""Builds the loader for boards, runs its driver, and says what the driver should print."""

import json
import os
import re
import struct
import subprocess
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import modelfmt
from tests.container.samples import openssl
from tests.support import FIXTURES, ROOT, Outcome, tool

SOURCE = ROOT / "c"
WARNINGS = "-Wall -Wextra -Wpedantic -Wconversion -Wshadow -Wvla -Werror"
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
FEATURES = ("DECOMPRESSION", "SIGNATURES", "CHECKSUMS", "PATHS")
CORE_ONLY = {f"MODELFMT_WITH_{feature}": "OFF" for feature in FEATURES}

MINIMAL = (FIXTURES / "v1/minimal.bin").read_bytes()
DIGESTS, CHECKSUMS, NOTHING = range(3)  # These are the values of `modelfmt_check`.

MESSAGES = dict(
    re.findall(r'case MODELFMT_(\w+):\s+return "(.*)";', (SOURCE / "src/messages.c").read_text())
)
STATUSES = {message: name for name, message in MESSAGES.items()}

TENSOR_FIELDS = (
    *("name", "dtype", "shape", "stride", "block_layout", "upper_bound", "runtime_format"),
    *("mem_type", "alias", "sharing_tag", "allocated_size"),
)
QUANT_FIELDS = (
    *("dtype", "scale", "zero_point", "axis", "block_size", "scale_from", "zero_point_from"),
    "scheme",
)


def run(*line):
    # The search for leaks needs ptrace, which containers often forbid.
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    done = subprocess.run(line, capture_output=True, text=True, env=environment, timeout=240)
    return Outcome(done.returncode, done.stdout, done.stderr)


def output_of(*line):
    outcome = run(*line)
    assert outcome.code == 0, outcome.stdout[-2000:] + outcome.stderr[-4000:]
    return outcome.stdout


def build(folder, flags, source=SOURCE, **variables):
    variables = {"CMAKE_C_FLAGS": f"-std=c99 {WARNINGS} {flags}"} | variables
    definitions = [f"-D{name}={value}" for name, value in variables.items()]
    output_of(tool("cmake"), "-S", source, "-B", folder, *definitions)
    output_of(tool("cmake"), "--build", folder, "--parallel", "2")
    return folder


def build_fuzzer(folder):
    options = {"MODELFMT_BUILD_FUZZER": "ON", "MODELFMT_BUILD_EXAMPLE": "OFF"}
    return build(folder, "-O2 -g", CMAKE_C_COMPILER="clang", **options) / "fuzzer"


def write(path, model=None, *, compress=False, **contents):
    with modelfmt.Writer(path, compress=compress, sync=False) as writer:
        writer.add(model or modelfmt.Model(name="net"), **contents)
    return path


def raw_key(public):
    """The 32 bytes of a PEM file's key, in hexadecimal."""
    return openssl("pkey", "-pubin", "-in", public, "-outform", "DER")[-32:].hex()


def error(status):
    """What the driver gives for a call that failed."""
    assert status in MESSAGES
    return {"error": status}


def named_statuses(found):
    return error(STATUSES[found["error"]]) if "error" in found else found


class Driver:
    """c/tests/driver.c, which describes the options."""

    def __init__(self, program):
        self.program = program

    def __call__(self, data, **options):
        return self.each([data], **options)[0]

    def each(self, inputs, **options):
        with tempfile.NamedTemporaryFile() as file:
            file.writelines(struct.pack("<I", len(data)) + data for data in inputs)
            file.flush()
            arguments = [str(word) for option in options.items() for word in option]
            printed = output_of(self.program, file.name, *arguments)
        return [json.loads(line, object_hook=named_statuses) for line in printed.splitlines()]


def plain(value):
    """The value as the driver prints it, with a character for each byte of a string."""
    if isinstance(value, str):
        return value.encode().decode("latin-1")
    return list(value) if isinstance(value, tuple) else value


def free_form(value):
    if isinstance(value, Mapping):
        return {"map": [free_form(part) for item in value.items() for part in item]}
    if isinstance(value, list | tuple):
        return {"list": [free_form(item) for item in value]}
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return {"hexadecimal": hex(value)}
    return plain(value)


def payload(data):
    return {"crc32": zlib.crc32(data), "size": len(data)}


def expected_tensor(model, tensor):
    quant = error("NO_QUANT")
    if stated := model.quant_info.get(tensor.name):
        quant = {field: plain(getattr(stated, field)) for field in QUANT_FIELDS}
        quant["parameters"] = free_form(stated.parameters)
    layout = None if tensor.format == "FMT_ND" else tensor.format
    fields = {field: plain(getattr(tensor, field)) for field in TENSOR_FIELDS}
    return fields | {"format": layout, "quant": quant}


def expected_weight(model, weights, name):
    try:
        data = payload(weights.raw(name))
    except modelfmt.UnsupportedFileError:
        data = error("NOT_STORED_PLAINLY")
    return expected_tensor(model, weights.tensor(name)) | {"payload": data}


def expected_memory(usage):
    workspace = None if usage.workspace is None else sum(usage.workspace)
    parts = {"kernel": usage.kernel, "weights": usage.weights, "inout": usage.inout}
    parts["workspace"] = workspace
    bases = {"total": "declared", **usage.basis}
    if None not in parts.values() and sum(parts.values()) == usage.total:
        bases["total"] = "estimated" if "estimated" in usage.basis.values() else "computed"
    figures = parts | {"total": usage.total}
    shown = {name: None if size is None else [size, bases[name]] for name, size in figures.items()}
    return shown | {"workspace_areas": plain(usage.workspace)}


def own_files(file, model=None):
    return [stored for stored in file.files(model).values() if stored.role != "member"]


def expected_model(file, model):
    files, weights = own_files(file, model.name), file.weights(model.name)
    programs = [plain(stored.name) for stored in files if stored.role == "program"]
    return {
        "name": plain(model.name),
        "entry": plain(model.entry),
        "info": free_form(model.info),
        "build_options": free_form(model.build_options),
        "vendor_quant_info": free_form(model.vendor_quant_info),
        "device": model.device,
        "memory": expected_memory(model.mem_usage),
        "inputs": [expected_tensor(model, tensor) for tensor in model.inputs],
        "outputs": [expected_tensor(model, tensor) for tensor in model.outputs],
        "weights": [expected_weight(model, weights, name) for name in weights],
        "program": programs[0] if programs else error("NOT_FOUND"),
        "files": [plain(stored.name) for stored in files],
    }


def expected_file(stored):
    fields = {field: plain(getattr(stored, field)) for field in ("name", "role", "format")}
    return fields | {"payload": payload(stored.read()) | {"in_place": stored.offset is not None}}


def assert_agrees(driver, path, **options):
    """The driver finds in a container all that the library does, bar the inner quantization."""
    found = driver(Path(path).read_bytes(), **options)
    assert "error" not in found
    assert found["content_digest"] == modelfmt.verify(path).content_digest
    with modelfmt.open(path) as file:
        assert found["files"] == [expected_file(stored) for stored in own_files(file)]
        for model, described in zip(file.models.values(), found["models"], strict=True):
            expected = expected_model(file, model)
            for weight, known in zip(described["weights"], expected["weights"], strict=True):
                weight["payload"].pop("in_place", None)  # The library does not say.
                if weight["quant"] == error("INNER_QUANT"):
                    known["quant"] = weight["quant"]
            assert described == expected
