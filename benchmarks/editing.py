"""An edit or a signature, synced to the disk, in large containers and many times over."""

import itertools
import os
from functools import partial

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import modelfmt
from benchmarks import material
from benchmarks.harness import Row, interleaved, time_row


def run(folder):
    yield from large_payload(folder)
    yield many_edits(folder)
    yield many_models(folder)


def large_payload(folder):
    sizes = {"5 GB": 5 * 10**9, "5 MB": 5 * 10**6}
    files = {name: material.write_sized(folder / name, size) for name, size in sizes.items()}
    for path in files.values():  # or the first edit would pay for syncing the payload
        with open(path, "r+b") as file:
            os.fsync(file.fileno())
    serial = itertools.count()

    def edit(path):
        modelfmt.edit(path, set={"serial": next(serial)})

    times = interleaved({name: partial(edit, path) for name, path in files.items()}, rounds=31)
    yield time_row("`edit` of a 5 GB file", times, ours="5 GB", peer="5 MB", at_most=1.2)

    def sign(path):  # A key that has signed already would write nothing.
        modelfmt.sign(path, new_private_key())

    times = interleaved({name: partial(sign, path) for name, path in files.items()}, rounds=31)
    yield time_row("`sign` of a 5 GB file", times, ours="5 GB", peer="5 MB", at_most=1.2)


def new_private_key():
    pem = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8)
    return Ed25519PrivateKey.generate().private_bytes(*pem, serialization.NoEncryption())


def many_edits(folder):
    path = write_models(folder / "one.bin", 1)
    sizes = [path.stat().st_size]
    for serial in range(1, 2001):
        modelfmt.edit(path, set={"serial": serial})
        if serial % 1000 == 0:
            sizes.append(path.stat().st_size)
    first, second = (after - before for before, after in itertools.pairwise(sizes))
    work = "what the second 1,000 edits add to a file"
    detail = f"{second:,} bytes against {first:,}"
    ratio = second / first
    return Row(work, "≤ 1.05x the first 1,000", f"{ratio:.2f}x", ratio <= 1.05, detail)


def many_models(folder):
    path, serial = write_models(folder / "many.bin", 10_000), itertools.count()
    contenders = {
        "edit": lambda: modelfmt.edit(path, set={"serial": next(serial)}, model="model5000"),
        "writing it": lambda: write_models(folder / "again.bin", 10_000),
    }
    times = interleaved(contenders, rounds=3)
    work = "`edit` of one model among 10,000"
    return time_row(work, times, ours="edit", peer="writing it", at_most=0.25)


def write_models(path, count):
    inputs = [modelfmt.Tensor(name="image", dtype="UINT8", shape=[1, 224, 224, 3])]
    outputs = [modelfmt.Tensor(name="scores", dtype="FLOAT32", shape=[1, 1000])]
    with modelfmt.Writer(path) as writer:
        for number in range(count):
            info = {"name": f"model{number}", "target": "npu", "version": "1.2.0"}
            model = modelfmt.Model(info=info, inputs=inputs, outputs=outputs)
            files = {f"{number}.dat": number.to_bytes(4)}
            writer.add(model, files=files, program=None, weights={"bias": [number]})
    return path
