"""Prints the table. Name modules, such as `loading`, to run only those."""

import compileall
import os
import platform
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import modelfmt
import readmodel

MODULES = (
    "inspection",
    "onnx_inspection",
    "gguf_inspection",
    "lookup",
    "loading",
    "writing",
    "compression",
    "sharing",
    "editing",
    "quantized_size",
    "remote",
    "pulling",
    "buffers",
    "quantization",
)


def print_rows(name):
    with tempfile.TemporaryDirectory(prefix="modelfmt-bench-") as folder:
        for row in import_module(f"benchmarks.{name}").run(Path(folder)):
            result = row.result if row.met else f"**{row.result}, missed**"
            print(f"| {row.work} | {row.target} | {result} | {row.detail} |", flush=True)


def main(names):
    os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # An installed peer has its bytecode; a checkout may not.
    for package in (modelfmt, readmodel):
        compileall.compile_dir(package.__path__[0], quiet=1)
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores\n")
    print("| Work | Target | Result | Detail |\n|---|---|---|---|", flush=True)
    # Each in a process of its own, since memory that one has freed is cheaper for the next.
    for name in names:
        program = f"from benchmarks.__main__ import print_rows; print_rows({name!r})"
        subprocess.run([sys.executable, "-c", program], check=True)


if __name__ == "__main__":
    main(sys.argv[1:] or MODULES)
