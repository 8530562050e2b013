"""Compression of real weights, beside ZipNN, which splits floats into planes as we do."""

import os
from functools import partial

import numpy as np
import safetensors.numpy
from zipnn import ZipNN

import modelfmt.numpy
from benchmarks import material
from benchmarks.harness import Row, interleaved, time_row

SIZE_TARGETS = {"ResNet-50": 0.84, "SmolLM2": 0.675}


def run(folder):
    for label, original in material.real_models().items():
        yield from _rows(label, original, folder / "net.bin", folder / "net.znn")


def _rows(label, original, path, peers_path):
    arrays = safetensors.numpy.load_file(original)
    dtype = max(arrays.values(), key=np.size).dtype
    joined = b"".join(array.tobytes() for array in arrays.values() if array.dtype == dtype)
    zipnn = ZipNN(bytearray_dtype=dtype.name, threads=os.cpu_count())
    scratch = bytearray(joined)

    def before():
        scratch[:] = joined  # ZipNN changes its input.
        path.unlink(missing_ok=True)
        peers_path.unlink(missing_ok=True)

    save = partial(modelfmt.numpy.save_file, arrays, path, compress=True)
    contenders = {
        "modelfmt": save,
        "ZipNN": lambda: peers_path.write_bytes(zipnn.compress(scratch)),
    }
    times = interleaved(contenders, rounds=9, before=before)
    work = f"compress and write {label}"
    yield time_row(work, times, ours="modelfmt", peer="ZipNN", at_most=1.1)

    frame, target = peers_path.read_bytes(), SIZE_TARGETS[label]
    ratio = modelfmt.pack(original, path, compress=True, sync=False).size / original.stat().st_size
    work, detail = f"compressed size of {label}, {dtype}", f"ZipNN {len(frame) / len(joined):.4f}"
    yield Row(work, f"≤ {target} of the original", f"{ratio:.4f}", ratio <= target, detail)

    contenders = {
        "modelfmt": partial(modelfmt.numpy.load_file, path),
        "ZipNN": partial(zipnn.decompress, frame),
    }
    times = interleaved(contenders, rounds=9)
    work = f"decompress and check {label}"
    yield time_row(work, times, ours="modelfmt", peer="ZipNN", at_most=1.25)
