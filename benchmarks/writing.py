"""From arrays to a new file, without waiting for the disk."""

from functools import partial

from benchmarks import material
from benchmarks.harness import interleaved, time_row

WRITERS = {
    "modelfmt": material.write_container,
    "safetensors": material.write_safetensors,
    "gguf": material.write_gguf,
}


def run(folder):
    path = folder / "net"
    for label, weights, rounds, at_most in (
        ("ResNet-50", material.resnet50(), 15, 1.3),
        ("100,000 small weights", material.small_weights(100_000), 5, 1.2),
    ):
        contenders = {name: partial(write, path, weights) for name, write in WRITERS.items()}
        times = interleaved(contenders, rounds=rounds, before=partial(path.unlink, missing_ok=True))
        work = f"write {label}"
        yield time_row(work, times, ours="modelfmt", peer="safetensors", at_most=at_most)
