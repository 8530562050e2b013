"""Whatever is done to a vendor's files, out comes a model or a clear error, in little memory.

The samples of a format come from its module in `builders`. There, `samples()` gives models of one
file as bytes. `bundles()`, if it exists, gives models of several as `{file name: bytes}`, with the
file to open first.
"""

import json
import random
import tempfile
import warnings
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import pytest

import modelfmt
from modelfmt.vendors.registry import FORMATS
from tests.support import in_capped_process

READ_FORMATS = [format_ for format_ in FORMATS if format_.has_reader]
# These formats are found only by their folders.
FOLDER_ENTRIES = [format_.folder_entry for format_ in READ_FORMATS if format_.magic == ()]
WORDS = [b"\0", b"\1", b"\x7f", b"\x80", b"\xff", b"\xff" * 4, b"\xff\xff\xff\x7f", bytes(4)]


def samples(format_name):
    """Every sample of a format, as `{file name: bytes}`."""
    builder = import_module(f"tests.vendors.builders.{format_name}")
    single = {name: {name: data} for name, data in builder.samples().items()}
    return single | getattr(builder, "bundles", dict)()


def save(files, folder):
    """Write a sample's files, and return the path to open."""
    for name, data in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(data)
    first = next(iter(files))
    return Path(folder) if first in FOLDER_ENTRIES else Path(folder, first)


def use_fully(location):
    """Open a file, report on it, list its layers, and read each weight that can be read."""
    with warnings.catch_warnings(action="ignore"), modelfmt.open(location) as file:
        json.dumps(modelfmt.to_report(file, weights=True), allow_nan=False)
        for name in file.models:
            json.dumps(file.layers(name), allow_nan=False)
        for weights in map(file.weights, file.models):
            for name in weights:
                with suppress(modelfmt.ModelError):
                    weights[name]
            with suppress(modelfmt.ModelError):
                weights.load()


def try_sample(files):
    """Return whether the sample was read. Any error that a command would not explain escapes."""
    try:
        if len(files) == 1:
            use_fully(*files.values())
            return True
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            use_fully(path := save(files, folder))
            return modelfmt.verify(path).ok
    except modelfmt.ModelError:
        return False
    except OSError:  # a changed name may be that of no file, or too long for one
        if len(files) == 1:
            raise
        return False


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        word, at = rng.choice([*WORDS, rng.randbytes(1)]), rng.randrange(len(data))
        data[at : at + len(word)] = word
    return bytes(data[: rng.choice([None, None, None, rng.randrange(len(data))])])


def mutate_all(format_name):
    rng, outcomes = random.Random(format_name), set()
    originals = list(samples(format_name).values())
    for _ in range(2500):
        files = dict(rng.choice(originals))
        name = rng.choice(list(files))
        files[name] = mutated(files[name], rng)
        outcomes.add(try_sample(files))
    assert outcomes == {True, False}


@pytest.mark.parametrize("format_name", [format_.name for format_ in READ_FORMATS])
def test_mutations(format_name):
    in_capped_process(mutate_all, format_name, megabytes=256)


@pytest.mark.filterwarnings("ignore::modelfmt.ModelWarning")
@pytest.mark.parametrize("format_", READ_FORMATS, ids=lambda format_: format_.name)
def test_each_sample_is_found_by_content_and_each_cut_file_is_named(tmp_path, format_):
    for number, files in enumerate(samples(format_.name).values()):
        folder = tmp_path / str(number)
        with modelfmt.open(save(files, folder)) as file:
            listed = {name for name, each in file.files().items() if each.role != "member"}
            assert (file.format, listed) == (format_.name, set(files))
        for name, data in files.items():
            path = save({**files, name: data[: len(data) * 3 // 4]}, folder)
            words = f"{format_.title} file is" if len(files) == 1 else "truncated"
            with pytest.raises(modelfmt.DamagedFileError, match=words) as caught:
                modelfmt.open(path)
            assert caught.value.file == str(folder / name)
