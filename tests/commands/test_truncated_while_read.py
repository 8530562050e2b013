"""A file that is truncated while it is read gives an error, and does not kill the process."""

import os
import random
import shutil
import subprocess
import sys
from itertools import count

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import modelfmt
from modelfmt.errors import DamagedFileError
from modelfmt.wire.source import FileSource, LocalSource
from tests.support import FIXTURES, ROOT, modelfmt_cli, readmodel

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Windows cannot truncate an open file")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Files that are too large to be read at once."""
    folder = tmp_path_factory.mktemp("models")
    values = np.random.default_rng(0).normal(size=(3, 1 << 18)).astype(np.float32)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1 << 18]) for name in "xy")
    weights = [numpy_helper.from_array(row, name) for row, name in zip(values, "abc", strict=True)]
    graph = helper.make_graph(
        [helper.make_node("Sum", list("xabc"), ["y"])], "g", [x], [y], weights
    )
    (folder / "onnx").write_bytes(helper.make_model(graph).SerializeToString())
    (folder / "tflite").write_bytes((FIXTURES / "colors.tflite").read_bytes() + bytes(3 << 20))
    modelfmt.pack(folder / "onnx", folder / "plain")
    modelfmt.pack(folder / "onnx", folder / "compressed", compress=True)
    with modelfmt.Writer(folder / "described", sync=False) as writer:
        writer.add(modelfmt.Model(info={"notes": "x" * (2 << 20)}), weights={"w": values})
    return folder


def run_with_truncations(original, words):
    """Truncate the file after the first access to it, then after the second, and so on."""
    accesses_left = 0

    def then_truncate(method):
        def access(*arguments):
            nonlocal accesses_left
            result = method(*arguments)
            accesses_left -= 1
            if accesses_left == 0:
                os.truncate("m", 0)
            return result

        return access

    def run():
        shutil.copy(original, "m")
        return readmodel(*words[1:]) if words[0] == "readmodel" else modelfmt_cli(*words)

    for name in ("head", "read", "view", "data"):
        setattr(LocalSource, name, then_truncate(getattr(LocalSource, name)))
    shutil.copy(original, "intact")
    expected, refusals = run(), 0
    assert expected.code == 0, expected
    for moment in count(1):
        accesses_left = moment
        outcome = run()
        if accesses_left > 0:
            break
        # All that the command needs may have been read before the truncation.
        assert outcome.code == 3 or (outcome == expected and words[0] != "edit"), (moment, outcome)
        refusals += outcome.code == 3
    assert refusals


@pytest.mark.parametrize(
    ("model", "command"),
    [
        ("onnx", "readmodel m --all --weights"),
        ("tflite", "readmodel m --all --weights"),
        ("described", "readmodel m --all --weights"),
        ("compressed", "verify m"),
        ("onnx", "pack m -o out"),
        ("described", "pack m -o out"),
        ("onnx", "extract m --weights -o out"),
        ("plain", "extract m --weights -o out"),
        ("compressed", "extract m --weights -o out"),
        ("onnx", "diff intact m"),
        ("plain", "diff intact m"),
        ("plain", "fit m"),
        ("plain", "check m"),
        ("described", "edit m --set a=b"),
    ],
)
def test_a_command_on_a_file_that_is_truncated_at_any_moment(models, tmp_path, model, command):
    script = f"""
import sys; sys.path.append({str(ROOT)!r})
from tests.commands.test_truncated_while_read import run_with_truncations
run_with_truncations({str(models / model)!r}, {command.split()!r})
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.parametrize("model", ["onnx", "plain", "compressed"])
@pytest.mark.parametrize("size", [0, 5000])
def test_the_library_raises_for_a_file_that_was_truncated_after_opening(
    models, tmp_path, model, size
):
    path = shutil.copy(models / model, tmp_path / "m")
    with modelfmt.open(path) as file:
        os.truncate(path, size)
        assert file.model.inputs[0].name == "x"
        with pytest.raises(DamagedFileError, match="truncated"):
            file.weights()["c"]


def test_pages_give_the_bytes_of_the_file(models):
    whole, chance = (models / "onnx").read_bytes(), random.Random(0)
    source = FileSource(models / "onnx")
    pages = source.data()
    for _ in range(2000):
        start = chance.choice([0, 1 << 14, 1 << 20, len(whole) - 9]) + chance.randrange(-8, 9)
        stop = start + chance.choice([-1, 0, 1, 4, 20, 1 << 15])
        assert pages[start:stop] == whole[start:stop]
        assert pages[abs(start)] == whole[abs(start)]
    with pytest.raises(IndexError):
        pages[len(whole)]
    source.close()
