"""Coverage-guided fuzzing with atheris, outside CI: `make fuzz [TARGETS=onnx] [FUZZ_SECONDS=60]`.

Anything but a result or a `ModelError`, within the limits of time and memory, is a finding. The
target `c` is the loader for boards, which clang builds with libFuzzer, ASan and UBSan. Each
target's corpus and findings stay in `build/fuzz/<target>`.
"""

import argparse
import json
import pkgutil
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import atheris
import numpy as np

from tests.support import FIXTURES, ROOT, report

with atheris.instrument_imports(include=["modelfmt"], enable_loader_override=False):
    import modelfmt

    for package in ("vendors", "container", "loading", "report", "gates", "buffers"):
        folder = import_module(f"modelfmt.{package}").__path__
        for module in pkgutil.walk_packages(folder, f"modelfmt.{package}."):
            import_module(module.name)

from tests.c.loader import build_fuzzer
from tests.container.samples import with_metadata, write_quantized
from tests.vendors.builders import task
from tests.vendors.test_mutation import READ_FORMATS, samples, try_sample

TARGETS = ("container", "c", "report", "c_array", *(format_.name for format_ in READ_FORMATS))
SEPARATOR = b"\n--next file--\n"
LIMITS = ("-timeout=10", "-rss_limit_mb=2048", "-malloc_limit_mb=1024", "-max_len=65536")


def seeds(target):
    if target == "c":
        # The last byte of the header chooses among the four sets of options in c/tests/fuzzer.c.
        return {
            f"{name}-{choice}": data[:127] + bytes([choice]) + data[128:]
            for name, data in seeds("container").items()
            for choice in range(4)
        }
    if target == "container":
        paths = FIXTURES.glob("v1*/*.bin")
        return {path.name: path.read_bytes() for path in paths} | newer_containers()
    if target == "report":
        paths = [*FIXTURES.glob("[!v]*/*.json"), FIXTURES / "birds.json"]
        with_layers = json.dumps(report("--all", "--layers", FIXTURES / "colors.tflite")).encode()
        return {path.name: path.read_bytes() for path in paths} | {"layers": with_layers}
    return {name: joined(name, files) for name, files in samples(target).items()}


def newer_containers():
    """Release 1.0's containers lack the fields of 1.1. Compression keeps these small."""
    with tempfile.TemporaryDirectory() as folder:
        write_quantized(Path(folder, "quantized"))
        modelfmt.pack(FIXTURES / "colors.tflite", Path(folder, "layers"), compress=True)
        modelfmt.pack(next(iter(task.samples().values())), Path(folder, "members"), compress=True)
        modelfmt.numpy.save_file({"w": np.zeros(1 << 16)}, Path(folder, "checksums"), compress=True)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def joined(name, files):
    """The fuzzer mutates one string, so a sample of several files is its name and their bytes."""
    return SEPARATOR.join([name.encode(), *files.values()] if len(files) > 1 else files.values())


def use_sample(data, known_samples):
    name, *contents = data.split(SEPARATOR)
    names = known_samples.get(name.decode("latin-1")) if contents else None
    try_sample(dict(zip(names, contents, strict=False)) if names else {"model": data})


def use_vendor_file(data):
    try_sample({"model": data})


def use_container(data):
    """Digests would stop nearly every mutation at the door, so they are also made to match."""
    use_vendor_file(data)
    if len(data) < 128 or struct.unpack_from("<I", data, 12)[0] != 128:
        return
    (offset,) = struct.unpack_from("<Q", data, 40)
    if 128 <= offset < len(data):
        data = with_metadata(data, data[offset:])
        use_vendor_file(data)
        with suppress(modelfmt.ModelError):
            modelfmt.verify(data)
        with suppress(modelfmt.ModelError), modelfmt.open(data, verify=False) as file:
            for stored in file.files().values():
                stored.read()


def fuzz(target, seconds):
    folder = ROOT / "build" / "fuzz" / target
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    for name, data in seeds(target).items():
        (folder / "corpus" / name).write_bytes(data)
    options = [f"-max_total_time={seconds}", f"-artifact_prefix={folder}/", *LIMITS]
    if target == "c":
        fuzzer = build_fuzzer(folder / "build")
        sys.exit(subprocess.run([fuzzer, folder / "corpus", *options]).returncode)
    use = {"container": use_container, "report": use_vendor_file}.get(target)
    use = use or partial(use_sample, known_samples=samples(target))
    atheris.Setup([sys.argv[0], str(folder / "corpus"), *options], use)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=TARGETS, help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=180)
    args = parser.parse_args()
    if len(args.targets) == 1:
        fuzz(args.targets[0], args.seconds)
    # atheris ends its process, so each target gets one of its own.
    line = [sys.executable, "-m", "tests.fuzz", f"--seconds={args.seconds}"]
    failed = [target for target in args.targets if subprocess.run([*line, target]).returncode]
    sys.exit(f"findings in: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
