"""Files that other people made, against what independent tools read from them."""

import json
import shutil

import pytest

import modelfmt
from tests.container.samples import decode_with_flatc, metadata_of
from tests.report.test_spec import exactly, without_payload
from tests.support import SHARED, report, shared

LISTING = SHARED / "corpus" / "expected.json"
EXPECTED = json.loads(LISTING.read_bytes()) if LISTING.exists() else {"expected.json": {}}
each_file = pytest.mark.parametrize("name", EXPECTED)


def assert_agrees(found, expected):
    for side in {"input", "output"} & expected.keys():
        tensors = found[side]
        if side == "output" and not expected.get("output_order_known", True):
            tensors = sorted(tensors, key=lambda tensor: tensor["name"])
        for tensor, wanted in zip(tensors, expected[side], strict=True):
            for key in wanted.keys() - {"scale", "zero_point"}:
                assert tensor[key] == wanted[key]
            if "scale" in wanted:
                quant = found["quant_info"][tensor["name"]]
                assert quant["scale"] == [pytest.approx(wanted["scale"], rel=1e-4)]
                assert quant["zero_point"] == [wanted["zero_point"]]
            elif tensor["dtype"] == "FLOAT32":
                assert tensor["name"] not in found["quant_info"]
    if "models" in expected:
        assert sorted(found["models"]) == sorted(expected["models"])
    if "target" in expected:
        assert found["info"]["target"] == expected["target"]
    if "weights" in expected:
        listed = [{k: w[k] for k in ("name", "shape", "dtype")} for w in found["weights"]]
        assert listed == expected["weights"]
    if "vendor_memory" in expected:
        memory = found["mem_usage"]
        memory = memory | {"inout_and_workspace": memory["inout"] + sum(memory["workspace"])}
        assert {key: memory[key] for key in expected["vendor_memory"]} == expected["vendor_memory"]


@each_file
def test_it_agrees_under_any_name_and_its_report_packs_back_equal(tmp_path, name):
    found = report("--all", "--weights", shutil.copy(shared(f"corpus/{name}"), tmp_path / "x.txt"))
    assert_agrees(found, EXPECTED[name])
    modelfmt.pack([], tmp_path / "m", spec=found)
    with modelfmt.open(tmp_path / "m") as file:
        assert exactly(without_payload(modelfmt.to_report(file))) == exactly(without_payload(found))


@each_file
@pytest.mark.filterwarnings("ignore:.*person_detect.tflite.*LiteRT refuses this file")
@pytest.mark.parametrize("options", [{}, {"compress": True}], ids=["plain", "compressed"])
def test_packing_changes_no_fact_and_no_byte(tmp_path, name, options):
    path = shared(f"corpus/{name}")
    modelfmt.pack(path, tmp_path / "m", sync=False, **options)
    assert modelfmt.verify(tmp_path / "m").ok
    with modelfmt.open(path) as direct, modelfmt.open(tmp_path / "m") as packed:
        found = modelfmt.to_report(packed, weights=True)
        assert_agrees(found, EXPECTED[name])
        assert found["weights"] == modelfmt.to_report(direct, weights=True)["weights"]
        assert dict(packed.models) == dict(direct.models)
        for weight in (w["name"] for w in found["weights"] if w["offset"] is not None):
            assert packed.weights()[weight].tobytes() == direct.weights()[weight].tobytes()
    modelfmt.extract(tmp_path / "m", tmp_path / "back")
    assert (tmp_path / "back" / path.name).read_bytes() == path.read_bytes()
    decoded = decode_with_flatc(metadata_of((tmp_path / "m").read_bytes()), tmp_path)
    for tensor, ours in zip(decoded["models"][0]["inputs"], found["input"], strict=True):
        assert all(ours[key] == value for key, value in tensor.items() if key != "dim_names")


@each_file
def test_a_cut_download_is_truncated(name):
    data = shared(f"corpus/{name}").read_bytes()
    for fraction in (0.3, 0.5, 0.9):
        with pytest.raises(modelfmt.DamagedFileError, match="file is truncated"):
            modelfmt.open(data[: int(len(data) * fraction)])
