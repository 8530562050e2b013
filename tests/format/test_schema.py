"""Our builders and our reader against flatc."""

import ast
import json
import subprocess
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from jsonschema import Draft202012Validator

import modelfmt
from tests import strategies
from tests.container.samples import SCHEMA, decode_with_flatc, forge, metadata_of, read_everything
from tests.support import FIXTURES, ROOT, tool


def builder_calls(path):
    """What each builder does. Versions of flatc differ in all else: layout, hints and aliases."""
    calls = {}
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef):
            call = ast.unparse(node.body[-1]).removeprefix("return ")
            if call.startswith(("builder.StartObject", "builder.Prepend", "builder.StartVector")):
                calls[node.name] = call
    return calls


def test_the_generated_builders_are_not_stale(tmp_path):
    subprocess.run([tool("flatc"), "--python", "--gen-onefile", "-o", tmp_path, SCHEMA], check=True)
    committed = builder_calls(ROOT / "modelfmt" / "container" / "model_generated.py")
    assert len(committed) > 100
    assert committed == builder_calls(tmp_path / "model_generated.py"), "run 'make generate'"


def as_value(entry):
    kind = entry.get("kind", "Null")
    if kind == "Map":
        return as_map(entry["items"])
    return {
        "Null": lambda: None,
        "Boolean": lambda: bool(entry.get("integer")),
        "Integer": lambda: entry.get("integer", 0),
        "BigInteger": lambda: int(entry["text"], 16),
        "Real": lambda: pytest.approx(entry["real"], abs=1e-11),  # flatc prints 12 decimals
        "Text": lambda: entry["text"],
        "List": lambda: [as_value(item) for item in entry["items"]],
    }[kind]()


def as_map(entries):
    return {entry["key"]: as_value(entry) for entry in entries}


def assert_same(theirs, ours):
    """A table as flatc decodes it, and the value that our reader made of it."""
    for field, value in asdict(ours).items():
        if field == "outputs":
            tables = theirs.get(field, [])
            assert [table["output"] for table in tables] == list(value)
            for table, accuracy in zip(tables, ours.outputs.values(), strict=True):
                assert_same({"identical": False, **table}, accuracy)
        elif isinstance(value, dict):
            assert field == "quant" or field == "basis" or as_map(theirs.get(field, [])) == value
        elif field == "dim_names" and value is not None:
            assert theirs[field] == [name or "" for name in value]
        elif field == "format":
            assert theirs.get(field, "FMT_ND") == value
        elif field not in ("layers", "total"):
            expected = list(value) if isinstance(value, tuple) else value
            assert theirs.get(field) == pytest.approx(expected, abs=1e-11), field


@pytest.mark.filterwarnings("ignore::modelfmt.ModelWarning")  # random models hold likely mistakes
@settings(max_examples=40)
@given(strategies.models())
def test_flatc_decodes_what_our_reader_does(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("flatc")
    with modelfmt.Writer(folder / "m", sync=False) as writer:
        writer.add(model)
    data = (folder / "m").read_bytes()
    ours, (theirs,) = (
        modelfmt.open(data).model,
        decode_with_flatc(metadata_of(data), folder)["models"],
    )
    assert (theirs["name"], theirs.get("device")) == (ours.name, ours.device)
    assert (as_map(theirs["info"]), theirs.get("entry")) == (ours.info, ours.entry)
    assert as_map(theirs.get("build_options", [])) == (ours.build_options or {})
    assert [quant["tensor"] for quant in theirs["quant_info"]] == list(ours.quant_info)
    bases = {
        part: theirs["mem_usage"].get(f"{part}_basis", "Unknown") for part in ours.mem_usage.basis
    }
    assert {part: basis.lower() for part, basis in bases.items()} == ours.mem_usage.basis
    for tables, values in [
        (theirs["inputs"] + theirs["outputs"], ours.inputs + ours.outputs),
        (theirs["quant_info"], ours.quant_info.values()),
        (theirs["preprocess"], ours.preprocess.values()),
        (theirs["profiles"], ours.profiles),
        *((t["layers"], p.layers) for t, p in zip(theirs["profiles"], ours.profiles, strict=True)),
        ([theirs["mem_usage"]], [ours.mem_usage]),
        ([theirs["calibration"]], [ours.calibration]) if ours.calibration else ([], []),
    ]:
        for table, value in zip(tables, values, strict=True):
            assert_same(table, value)


@pytest.mark.parametrize("name", ["edited.bin", "shared.bin"])
def test_our_reader_reads_what_flatc_encodes(tmp_path, name):
    data = (FIXTURES / "v1" / name).read_bytes()
    rebuilt = forge(data, tmp_path, lambda document: None)
    assert rebuilt != data
    assert modelfmt.verify(rebuilt).ok
    assert read_everything(rebuilt)[1:] == read_everything(data)[1:]


@pytest.mark.parametrize("name", ["report", "policy"])
def test_the_json_schemas_are_valid(name):
    Draft202012Validator.check_schema(
        json.loads((ROOT / f"schema/{name}.schema.json").read_bytes())
    )
