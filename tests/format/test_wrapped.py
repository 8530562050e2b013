"""What release 1.0 let users do with a program that it could not read, whatever we read today."""

import hashlib
import json
import shutil
import warnings

import pytest

import modelfmt
from fixtures.make_golden import expectation
from fixtures.make_golden_wrapped import spec_of
from tests.format.test_version_1 import V1, assert_includes

WRAPPED = sorted((V1 / "wrapped").glob("*.bin"))
each_wrapped = pytest.mark.parametrize("path", WRAPPED, ids=lambda path: path.stem)
CORRECTION = {
    "input": [{"name": "frame", "stride": [128, 32, 3, 1]}],
    "quant_info": {"scores": {"scale": [0.25]}},
}


def test_the_golden_files_were_not_made_again():
    files = [path.with_suffix(suffix) for path in WRAPPED for suffix in (".bin", ".json")]
    assert hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest() == (
        "d929602f3a328db8c094beec9457ef9e5cb60827eb108c867d4471448c559639"
    )


@each_wrapped
def test_it_opens_whole_and_repacks(tmp_path, path):
    expected = json.loads(path.with_suffix(".json").read_bytes())
    assert modelfmt.verify(path).ok
    assert_includes(expectation(path), expected)
    modelfmt.pack(path, tmp_path / "m")
    assert_includes(expectation(tmp_path / "m"), expected)


@each_wrapped
def test_a_spec_may_still_correct_its_stride_and_scale(tmp_path, path):
    edited, repacked = shutil.copy(path, tmp_path / "edited"), tmp_path / "repacked"
    modelfmt.edit(edited, spec=CORRECTION)
    modelfmt.pack(path, repacked, spec=CORRECTION)
    for corrected in (edited, repacked):
        with modelfmt.open(corrected) as file:
            assert file.model.inputs["frame"].stride == (128, 32, 3, 1)
            assert file.model.outputs["scores"].quant.scale == (0.25,)


@each_wrapped
def test_its_program_is_wrapped_again_as_its_spec_says(tmp_path, path):
    (program,) = modelfmt.extract(path, tmp_path).files
    with warnings.catch_warnings(action="ignore", category=modelfmt.ModelWarning):
        modelfmt.pack(program, tmp_path / "m", spec=spec_of(path.stem))
    expected = json.loads(path.with_suffix(".json").read_bytes())
    found = expectation(tmp_path / "m")
    assert found["files"] == expected["files"]
    for section in ("info", "input", "output", "quant_info", "mem_usage"):
        assert_includes(found["report"][section], expected["report"][section])
