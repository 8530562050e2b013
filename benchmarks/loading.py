"""From a path to every weight, and then one pass over every byte. We check them all on the way."""

import os
from functools import partial

import safetensors.numpy
import safetensors.torch
import torch
import ztensor

import modelfmt.numpy
import modelfmt.torch
from benchmarks import material
from benchmarks.harness import interleaved, speed_row


def run(folder):
    for label, original in material.real_models().items():
        yield from _real_model(label, original, folder)
    yield _small_weights(folder, 300, at_least=1, calls=20)
    yield _small_weights(folder, 100_000, at_least=1.5, calls=1)


def _real_model(label, original, folder):
    tensors = safetensors.torch.load_file(original)
    paths = container, safe, zt = [folder / f"net.{end}" for end in ("bin", "safetensors", "zt")]
    modelfmt.torch.save_file(tensors, container)
    safetensors.torch.save_file(tensors, safe)
    ztensor.convert(str(safe), str(zt))
    contenders = {
        "modelfmt": lambda: _read_every_byte(modelfmt.torch.load_file(container)),
        "safetensors": lambda: _read_every_byte(safetensors.torch.load_file(safe)),
        "ztensor": lambda: _read_every_byte(_load_with_ztensor(zt)),
    }
    # The first load after a write finds the pages as the writer left them. Later ones do not.
    _evict(paths)
    warm = interleaved(contenders, rounds=21)
    work = f"load {label}, warm"
    yield speed_row(work, warm, ours="modelfmt", peer="safetensors", at_least=1.1)
    yield speed_row(work, warm, ours="modelfmt", peer="ztensor", at_least=1.3)
    cold = interleaved(contenders, rounds=9, before=partial(_evict, paths))
    fastest = min(("safetensors", "ztensor"), key=cold.get)
    yield speed_row(f"load {label}, cold", cold, ours="modelfmt", peer=fastest, at_least=1)


def _load_with_ztensor(path):
    with ztensor.open(str(path)) as source:
        assert all(tensor.verify() for tensor in source.values())
        return {name: torch.from_dlpack(source[name]) for name in source}


def _read_every_byte(tensors):
    """A loader that only maps the file has not yet paid for its pages."""
    for tensor in tensors.values():
        tensor.reshape(-1).view(torch.uint8).numpy().max(initial=0)
    return tensors


def _evict(paths):
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _small_weights(folder, count, *, at_least, calls):
    weights = material.small_weights(count)
    container = material.write_container(folder / "small.bin", weights)
    safe = material.write_safetensors(folder / "small.safetensors", weights)
    contenders = {
        "modelfmt": partial(modelfmt.numpy.load_file, container),
        "safetensors": partial(safetensors.numpy.load_file, safe),
    }
    times = interleaved(contenders, rounds=11, calls=calls)
    work = f"load all of {count:,} small weights"
    return speed_row(work, times, ours="modelfmt", peer="safetensors", at_least=at_least)
