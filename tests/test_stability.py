"""What programs rely on, against the list in `stable.txt`.

No line of that list may go or change. To pin an addition: `python -m tests.test_stability`.
"""

import dataclasses
import inspect
import json
import os
import shutil
import tempfile
from pathlib import Path

import modelfmt
from modelfmt import buffers
from modelfmt.cli.main import COMMANDS, command_parser
from readmodel.main import build_parser
from scripts.api_reference import ONLY_RETURNED
from tests.container.samples import make_keys
from tests.support import FIXTURES, ROOT, modelfmt_cli, readmodel
from tests.vendors.builders import bmodel

PINNED = Path(__file__).with_name("stable.txt")

# Below these, keys are a model's own words and not ours.
NAME_KEYED = ("models", "devices", "quant_info", "preprocess", "cosine", "shapes")
NAME_KEYED += ("calibration.outputs",)
FREE = {"info", "vendor_quant_info", "parameters", "options", "details", "old", "new"}


def function_lines(name, function):
    """A line an argument, so that a new option changes no other line."""
    yield f"python {name}()"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        place = "*" if parameter.kind is parameter.KEYWORD_ONLY else position
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"python {name}({place}: {parameter.name}{default})"


def member_lines(name, kind):
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in {*fields, *vars(kind)}:
        if inspect.isfunction(vars(kind).get(member)) and member[0] != "_":
            yield from function_lines(f"{name}.{member}", vars(kind)[member])
        elif member[0] != "_":
            yield f"python {name}.{member}"


def python_lines():
    for module in (modelfmt, buffers, modelfmt.numpy, modelfmt.torch):
        for name in module.__all__:
            value, title = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value) and issubclass(value, Exception):
                yield from (f"python {title} is a {base.__name__}" for base in value.__bases__)
                continue
            if name not in ONLY_RETURNED:
                yield from function_lines(title, value)
            if inspect.isclass(value):
                yield from member_lines(title, value)
    birds = FIXTURES / "birds.bin"
    results = {
        "open().weights()": modelfmt.open(birds.read_bytes()).weights(),
        "open().files()[name]": modelfmt.open(birds.read_bytes()).files()["birds.hmm"],
        "pack()": modelfmt.pack(birds, "packed.bin"),
        "extract()": modelfmt.extract(birds, "extracted"),
        "verify()": modelfmt.verify(birds),
        "diff()": modelfmt.diff(birds, birds),
        "check()": modelfmt.check(birds),
        "fit()": modelfmt.fit(birds),
        "measure()": modelfmt.measure(int),
    }
    for name, result in results.items():
        yield from member_lines(f"modelfmt.{name}", type(result))
    yield from key_lines("json measure()", results["measure()"].to_json())


def flag_lines(parser):
    for action in parser._actions:
        yield from (f"flag {parser.prog} {flag}" for flag in action.option_strings)
        if isinstance(action.choices, dict):
            for subparser in action.choices.values():
                yield from flag_lines(subparser)


def key_lines(path, value):
    if isinstance(value, list):
        for item in value:
            yield from key_lines(f"{path}[]", item)
    elif isinstance(value, dict) and path.rpartition(".")[2] not in FREE:
        for key, item in value.items():
            is_a_name = any(path.endswith(f".{parent}") for parent in NAME_KEYED)
            inner = f"{path}.{'*' if is_a_name else key}"
            yield inner
            if not inner.endswith("models.*"):  # these repeat the top level
                yield from key_lines(inner, item)


def json_lines():
    Path("config.json").write_text(json.dumps({"format": "RGB", "path": str(FIXTURES / "photos")}))
    birds, llm, onnx = (FIXTURES / name for name in ("birds.bin", "llm.bin", "colors.onnx"))
    board, simulator = FIXTURES / "logs/board.log", FIXTURES / "logs/simulator.log"
    benchmark_log = FIXTURES / "logs/benchmark_model.log"
    for color in ("red", "green"):
        os.makedirs(f"classes/{color}")
        shutil.copy(FIXTURES / f"photos/{color}.png", f"classes/{color}")
    described = ("--spec", FIXTURES / "colors.json", "--labels", FIXTURES / "labels.txt")
    for name, *arguments in [
        ("pack", birds, "-o", "packed.bin"),
        ("extract", birds, "-o", "extracted"),
        ("sign", "packed.bin", "--key", make_keys(Path()).private),
        ("pull", "packed.bin", "-o", "pulled.bin"),
        ("verify", birds),
        ("diff", onnx, FIXTURES / "colors.tflite"),
        ("check", birds, "--target", "other"),
        ("fit", llm, "--memory", "1GB"),
        ("run", onnx, FIXTURES / "photos/red.png", "--spec", FIXTURES / "colors.json"),
        ("quantize", onnx, "int8.bin", "config.json"),
        ("compare", onnx, "int8.bin", "classes", "--layers", *described),
        ("bench", onnx, birds, "--layers", "--loops", "5"),
        ("profile import", FIXTURES / "logs/toolkit2.log"),
        ("profile compare", simulator, board),
        ("profile import", benchmark_log, "--graph", FIXTURES / "colors.tflite"),
        ("profile compare", benchmark_log, benchmark_log, "--graph", FIXTURES / "colors.tflite"),
    ]:
        outcome = modelfmt_cli(*name.split(), *arguments, "--json")
        yield from key_lines(f"json {name}", outcome.json)
    yield from key_lines("json verify", modelfmt_cli("verify", "packed.bin", "--json").json)
    Path("m.bmodel").write_bytes(next(iter(bmodel.samples().values())))
    yield from key_lines("json verify", modelfmt_cli("verify", "m.bmodel", "--json").json)
    reports = readmodel(
        "--all", "--layers", "--weights", FIXTURES / "v1/plain.bin", onnx, "absent"
    ).stdout
    for report in reports.splitlines():
        yield from key_lines("json readmodel", json.loads(report))
    for golden in ("v1/edited.bin", "v1.1/described.bin", "v1.1/bundle.bin"):
        yield from key_lines("json readmodel", readmodel("--all", FIXTURES / golden).json)


def schema_lines(path, schema):
    if isinstance(schema, dict):
        yield from (f"{path}.{key}" for key in schema.get("properties", ()))
        for key, inner in {**schema.get("properties", {}), **schema.get("$defs", {})}.items():
            yield from schema_lines(f"{path}.{key}", inner)


def current_lines():
    lines = {*python_lines(), *json_lines(), *flag_lines(build_parser())}
    for command in COMMANDS:
        lines.update(flag_lines(command_parser(command)))
    for name in ("policy", "quantize", "report"):
        schema = json.loads((ROOT / f"schema/{name}.schema.json").read_bytes())
        lines.update(schema_lines(f"json {name}" if name == "policy" else f"schema {name}", schema))
    return lines


def test_nothing_is_removed_or_changed_and_nothing_added_unawares(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pinned, current = set(PINNED.read_text().splitlines()), current_lines()
    assert sorted(pinned - current) == [], "this would break programs"
    assert sorted(current - pinned) == [], "pin these, if they are meant to be public for ever"


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        lines = current_lines() | set(PINNED.read_text().splitlines())
    PINNED.write_text("".join(f"{line}\n" for line in sorted(lines)))
