"""Format version 1 is frozen: these tests may be added to, and never loosened."""

import hashlib
import json
import re
import subprocess

import pytest

import modelfmt
from fixtures import make_golden_1_1
from fixtures.make_golden import expectation, write_minimal
from tests.container.samples import (
    SCHEMA,
    decode_with_flatc,
    forge,
    metadata_of,
    read_everything,
    with_header,
)
from tests.support import FIXTURES, ROOT, assert_refused, modelfmt_cli, tool

V1, V1_1 = FIXTURES / "v1", FIXTURES / "v1.1"
GOLDEN, GOLDEN_1_1 = sorted(V1.glob("*.bin")), sorted(V1_1.glob("*.bin"))
each_golden = pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.stem)


def test_the_golden_files_were_not_made_again():
    names = [f"{path.stem}{suffix}" for path in GOLDEN for suffix in (".bin", ".json")]
    content = b"".join((V1 / name).read_bytes() for name in [*names, "frozen.fbs"])
    assert hashlib.sha256(content).hexdigest() == (
        "57e1afdd05ca8d14180ddb94673c0f50e049a12adfa9abf4673cae26264c7284"
    )


def test_the_golden_files_of_version_1_1_were_not_made_again():
    content = b"".join(path.read_bytes() for path in sorted(V1_1.iterdir()))
    assert hashlib.sha256(content).hexdigest() == (
        "4f80f5d3af5794e6df18ca37cb5ac19d6be6a121873406327f55d7664eb42c76"
    )


def assert_includes(found, expected):
    """Later releases may add keys, and nothing else."""
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert [key for key in found if key in expected] == list(expected)
        for key, value in expected.items():
            assert_includes(found[key], value)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_includes(*pair)
    else:
        assert found == expected


@each_golden
def test_a_golden_file_opens_whole_and_repacks(tmp_path, path):
    expected = json.loads(path.with_suffix(".json").read_bytes())
    assert modelfmt.verify(path).ok
    assert_includes(expectation(path), expected)
    modelfmt.pack(path, tmp_path / "m")
    repacked = expectation(tmp_path / "m")
    assert (repacked["files"], repacked["weights"]) == (expected["files"], expected["weights"])


@pytest.mark.filterwarnings("ignore:.*signatures are not copied")
@pytest.mark.parametrize("path", GOLDEN_1_1, ids=lambda path: path.stem)
def test_a_golden_file_of_version_1_1_opens_whole_and_repacks(tmp_path, path):
    expected = json.loads(path.with_suffix(".json").read_bytes())
    assert path.read_bytes()[8:12] == b"\1\0\1\0"
    assert modelfmt.verify(path).ok
    assert_includes(make_golden_1_1.expectation(path), expected)
    modelfmt.pack(path, tmp_path / "m")
    repacked = make_golden_1_1.expectation(tmp_path / "m")
    for key in ("files", "weights", "layers"):
        assert_includes(repacked[key], expected[key])


@pytest.mark.parametrize("key", ["1.pem", "2.pem"])
def test_the_golden_signatures_hold(key):
    assert modelfmt.verify(V1_1 / "signed.bin", key=V1_1 / key).ok


@pytest.mark.parametrize(("folder", "paths"), [(V1, GOLDEN), (V1_1, GOLDEN + GOLDEN_1_1)])
def test_the_golden_files_use_every_field_and_every_codec(tmp_path, folder, paths):
    schema = re.sub(r"//.*", "", (folder / "frozen.fbs").read_text())
    tables = {
        table: dict(re.findall(r"(\w+): \[?(\w+)", re.sub(r"\(.*\)", "", body)))
        for table, body in re.findall(r"table (\w+) [^{]*\{(.*?)\}", schema, re.S)
    }
    used, words = set(), set()

    def walk(kind, value):
        if isinstance(value, list):
            for item in value:
                walk(kind, item)
        elif kind in tables:
            for field, item in value.items():
                used.add((kind, field))
                walk(tables[kind][field], item)
        else:
            words.add(value)

    for path in paths:
        walk("Container", decode_with_flatc(metadata_of(path.read_bytes()), tmp_path))
    assert used == {(table, field) for table, fields in tables.items() for field in fields}
    assert {"Raw", "ZstdPlanes", "ZstdRotatedPlanes", "BigInteger", "Measured"} <= words


@pytest.mark.parametrize("folder", [V1, V1_1], ids=lambda folder: folder.name)
def test_the_schema_only_adds_to_the_frozen_one(folder):
    subprocess.run([tool("flatc"), "--conform", folder / "frozen.fbs", SCHEMA], check=True)


def test_a_newer_minor_version_is_read_but_not_rewritten(tmp_path):
    def add_field(table):
        next_id = len(re.findall(r"\(id:", table[0]))
        return f"{table[0][:-1]}  from_the_future: [string] (id: {next_id});\n}}"

    def fill(value):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, dict | list):
                fill(item)
        if isinstance(value, dict):
            value["from_the_future"] = ["news"]

    (tmp_path / "future.fbs").write_text(
        re.sub(r"(?ms)^table .*?^\}", add_field, SCHEMA.read_text())
    )
    data = forge((V1 / "edited.bin").read_bytes(), tmp_path, fill, tmp_path / "future.fbs")
    assert b"news" in data
    path = tmp_path / "newer.bin"
    path.write_bytes(with_header(with_header(data, 10, "H", 7), 96, "Q", 42))
    assert read_everything(path) == read_everything(V1 / "edited.bin")
    assert modelfmt.verify(path).ok
    assert modelfmt_cli("extract", path, "-o", tmp_path / "out").code == 0
    assert_refused(modelfmt_cli("edit", path, "--set", "a=b"), "1.7", "newer")
    assert_refused(modelfmt_cli("pack", path, "-o", tmp_path / "again"), "1.7", "newer")


def test_the_hex_dump_of_the_specification_is_true(tmp_path):
    write_minimal(tmp_path / "m")
    data = (V1 / "minimal.bin").read_bytes()
    assert (tmp_path / "m").read_bytes() == data
    page = (ROOT / "docs" / "format.md").read_text()
    lines = re.findall(r"(?m)^0x(\w{4})  ((?:\w\w ?)+)(?:\* (\d+))?", page)
    assert len(lines) == len(re.findall(r"(?m)^0x", page)) > 20
    for offset, digits, repeats in lines:
        assert data.startswith(bytes.fromhex(digits) * int(repeats or 1), int(offset, 16)), offset
