"""Release 1.0, as Git has it, opens and verifies every kind of file that this release writes."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from blake3 import blake3

import modelfmt
from tests.container.samples import (
    decode_with_flatc,
    int4_onnx,
    make_keys,
    metadata_of,
    write_quantized,
)
from tests.support import FIXTURES, ROOT
from tests.vendors.builders import task

COMMIT = "0343431"

# Both releases run this. It prints what format 1.1 promises to a reader of format 1.0.
DESCRIBE = """
import json, sys, modelfmt
from blake3 import blake3

def describe(file, name):
    model, weights = file.models[name], file.weights(name)
    shown = modelfmt.to_report(file, model=name)
    return {
        **{key: shown[key] for key in ("info", "input", "output", "mem_usage")},
        "scales": [repr(tensor.quant) for tensor in model.inputs + model.outputs],
        "files": {n: blake3(f.read()).hexdigest() for n, f in file.files(name).items()},
        "weights": {n: blake3(weights.raw(n)).hexdigest() for n in weights},
        "types": [(tensor.dtype, tensor.shape) for tensor in map(weights.tensor, weights)],
    }

found = {}
for path in sys.argv[1:]:
    result = modelfmt.verify(path)
    with modelfmt.open(path) as file:
        models = {name: describe(file, name) for name in file.models}
    found[path] = {"verified": [result.checked, *result.problems], "models": models}
print(json.dumps({"source": modelfmt.__file__, "files": found}))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The folder with the source of release 1.0."""
    folder = tmp_path_factory.mktemp("release")
    command = ["git", "archive", "-o", folder / "source.zip", COMMIT, "modelfmt", "schema"]
    if not shutil.which("git") or subprocess.run(command, cwd=ROOT).returncode:
        pytest.skip(f"needs commit {COMMIT}, which a shallow clone or an archive lacks")
    shutil.unpack_archive(folder / "source.zip", folder)
    return folder


def run(source, script, *arguments):
    """Run a script with the package that lies in the folder `source`."""
    command = [sys.executable, "-W", "ignore", "-c", script, *arguments]
    environment = {**os.environ, "PYTHONPATH": str(source)}
    return subprocess.check_output(command, cwd=source, env=environment, text=True)


def describe(source, paths):
    printed = json.loads(run(source, DESCRIBE, *paths))
    assert os.path.samefile(printed["source"], source / "modelfmt" / "__init__.py")
    return printed["files"]


def write_each_kind(folder, key):
    program, int4 = FIXTURES / "colors.tflite", int4_onnx()
    both = [modelfmt.Part(name=name, file=program) for name in "ab"]
    modelfmt.pack(program, folder / "plain", sync=False)
    modelfmt.pack(both, folder / "shared", share=True, sync=False)
    modelfmt.pack(int4, folder / "compressed", compress=True, sync=False)
    modelfmt.pack(int4, folder / "borrowed scales", sync=False)
    modelfmt.pack(task.samples()["nested"], folder / "members", sync=False)
    write_quantized(folder / "changed scale", edited=True)
    with modelfmt.Writer(folder / "checksums", sync=False) as writer:
        writer.add(modelfmt.Model(), weights={"w": np.arange(1 << 14, dtype=np.float32)})
    for path in list(folder.iterdir()):
        edited = shutil.copy(path, folder / f"{path.name}, edited")
        for serial in range(20):
            modelfmt.edit(edited, set={"serial": serial})
    modelfmt.sign(shutil.copy(folder / "plain", folder / "signed"), key)
    modelfmt.sign(shutil.copy(FIXTURES / "v1" / "edited.bin", folder / "signed 1.0"), key)
    return sorted(folder.iterdir())


def test_it_verifies_each_new_kind_of_file_and_sees_what_we_see(release, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    paths = write_each_kind(tmp_path_factory.mktemp("new"), make_keys(scratch).private)
    assert {path.read_bytes()[10] for path in paths} == {1}
    metadata = {p.name: decode_with_flatc(metadata_of(p.read_bytes()), scratch) for p in paths}
    assert "checksums" in metadata["checksums"]["segments"]
    assert len(metadata["borrowed scales"]["models"][0]["inner_quant"]) == 2
    assert len(metadata["plain, edited"]["superseded"]) <= 2
    members = {member["name"] for member in metadata["members"]["files"][0]["members"]}

    theirs, ours = describe(release, paths), describe(ROOT, paths)
    for path, found in ours.items():
        assert found["verified"] == ["every byte"]
        for model in found["models"].values():  # Release 1.0 sees only the file that holds them.
            model["files"] = {n: digest for n, digest in model["files"].items() if n not in members}
        assert theirs[path] == found, path
    (model,) = theirs[str(paths[0].with_name("changed scale"))]["models"].values()
    assert "scale=(0.25,), zero_point=(-3,)" in model["scales"][0]
    assert model["weights"]["w"] == blake3(b"\1" * 32).hexdigest()


def test_its_verify_covers_every_byte_of_an_edited_file(release, tmp_path):
    path = write_quantized(tmp_path / "m", edited=True)
    modelfmt.edit(path, set={"stage": "edited"})
    script = """
import sys, modelfmt
data = open(sys.argv[1], "rb").read()
flipped = (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data)))
print(modelfmt.verify(data).ok, sum(modelfmt.verify(damaged).ok for damaged in flipped))
"""
    assert run(release, script, path).split() == ["True", "0"]


def test_both_releases_take_turns_at_editing_a_file_that_it_wrote(release, tmp_path):
    script = """
import json, os, sys, modelfmt
path, key = sys.argv[1:]
if not os.path.exists(path):
    quants = {"w": modelfmt.Quant(scale=range(1, 400), axis=0)}
    with modelfmt.Writer(path) as writer:
        writer.add(modelfmt.Model(quant_info=quants), weights={"w": [1, 2]})
for serial in range(5):
    modelfmt.edit(path, set={key: serial})
assert modelfmt.verify(path).ok
print(json.dumps(modelfmt.to_report(modelfmt.open(path))))
"""
    for key, source in zip("abc", (release, ROOT, release), strict=True):
        found = json.loads(run(source, script, tmp_path / "m", key))
    assert found["info"] == {"name": "main", "a": 4, "b": 4, "c": 4}
    assert found["quant_info"]["w"]["scale"] == list(range(1, 400))
