"""Measures the loader's code and stack on a Cortex-M, for docs/c.md: `python -m tests.c.footprint`.

The code is the text of the library's objects. The stack is the deepest chain of calls, from GCC's
call graph and frame sizes. Neither counts the C library, libgcc, zstd or libsodium.
"""

import graphlib
import re
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from tests.c.loader import CORE_ONLY, SOURCE, build, output_of
from tests.support import tool

FLAGS = "-Os -mthumb -ffunction-sections -fdata-sections -fcallgraph-info=su"
HEADERS = ("zstd.h", "zstd_errors.h", "xxhash.h")
CONFIGURATIONS = {
    "The core": (),
    "With signatures": ("SIGNATURES",),
    "With decompression": ("DECOMPRESSION",),
    "With checksums": ("CHECKSUMS",),
    "With all three": ("SIGNATURES", "DECOMPRESSION", "CHECKSUMS"),
}


class Footprint(NamedTuple):
    code: int
    static_data: int
    stack: int
    imports: set[str]


def measure(folder, processor, features=()):
    tool("arm-none-eabi-gcc")
    options = CORE_ONLY | {f"MODELFMT_WITH_{feature}": "ON" for feature in features}
    if features:
        options |= borrowed_headers(folder / "include")
    toolchain = SOURCE / "cortex-m.cmake"
    build(folder, f"{FLAGS} -mcpu={processor}", CMAKE_TOOLCHAIN_FILE=toolchain, **options)

    library = folder / "libmodelfmt.a"
    totals = output_of("arm-none-eabi-size", "--totals", library).splitlines()[-1]
    text, data, bss = map(int, totals.split()[:3])
    symbols = output_of("arm-none-eabi-nm", library)
    imports = set(re.findall(r" U (\w+)", symbols)) - set(re.findall(r" T (\w+)", symbols))
    return Footprint(text, data + bss, deepest_stack(folder), imports)


def borrowed_headers(folder):
    """The host's packages supply the headers, and a static library needs nothing to link with."""
    shutil.copytree("/usr/include/sodium", folder / "sodium")
    for name in HEADERS:
        shutil.copy(f"/usr/include/{name}", folder)
    paths = {f"{name}_INCLUDE_DIR": folder for name in ("ZSTD", "SODIUM", "XXHASH")}
    return paths | {"ZSTD_LIBRARY": "zstd", "SODIUM_LIBRARY": "sodium"}


def deepest_stack(folder):
    """It fails if there is recursion, a call through a pointer, or a frame of varying size."""
    graph = "".join(path.read_text() for path in folder.glob("CMakeFiles/modelfmt.dir/**/*.ci"))
    assert "(dynamic" not in graph
    assert "__indirect_call" not in graph
    frames = dict(re.findall(r'title: "([^"]+)" label: "[^"]*\\n(\d+) bytes', graph))
    callees = defaultdict(set)
    for caller, callee in re.findall(r'sourcename: "([^"]+)" targetname: "([^"]+)"', graph):
        callees[caller].add(callee)
    depths = {}
    for function in graphlib.TopologicalSorter(callees).static_order():
        below = max((depths[callee] for callee in callees[function]), default=0)
        depths[function] = int(frames.get(function, 0)) + below
    return max(depths.values())


def main():
    for name, features in CONFIGURATIONS.items():
        cells = [name]
        for processor in "cortex-m4", "cortex-m0plus":
            with tempfile.TemporaryDirectory() as folder:
                footprint = measure(Path(folder), processor, features)
            cells += [f"{footprint.code:,}", f"{footprint.stack:,}"]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
