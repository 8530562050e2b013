"""A new field needs only the schema and a dataclass. The tests add some to a copy of both."""

import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import modelfmt
from modelfmt.container import records
from tests.support import FIXTURES, ROOT, tool

TABLES = """
table Probe {
  label: string (id: 0);
  hits: ulong (id: 1);
  site: string (id: 2);
}

table Note {
  topic: string (id: 0);
  words: [string] (id: 1);
}
"""
FIELDS = [
    "rounds: int = 3 ({})",
    "tool: string ({})",
    "losses: [double] ({})",
    "extras: [Value] ({})",
    "best: Probe ({})",
    "probes: [Probe] ({})",
    'by_site: [Probe] ({}, keyed_by: "site")',
    'notes: [Note] ({}, keyed_by: "topic")',
]
DATACLASSES = """
@dataclass(frozen=True)
class Probe:
    label: str
    hits: int
    site: str | None = None

@dataclass(frozen=True)
class Note:
    words: list

@dataclass(frozen=True, kw_only=True)
class Calibration(Calibration):
    rounds: int = 3
    tool: str | None = None
    losses: tuple | None = None
    extras: dict = EMPTY
    best: Probe | None = None
    probes: tuple = ()
    by_site: dict = EMPTY
    notes: dict = EMPTY
"""
CHECK = """
import modelfmt
from {module} import Calibration, Note, Probe

def minor_version(**fields):
    model = modelfmt.Model(calibration=Calibration(**fields))
    with modelfmt.Writer("m.bin", sync=False) as writer:
        writer.add(model)
    modelfmt.edit("m.bin", set=dict(device=1))
    assert modelfmt.open("m.bin").model.calibration == model.calibration, fields
    return open("m.bin", "rb").read()[10]

assert minor_version(method="KL") == 0
for name, value in dict(
    rounds=0,
    tool="",
    losses=(),
    extras=dict(a=[1, None]),
    best=Probe("p", 0),
    probes=(Probe("p", 1), Probe("q", 2)),
    by_site=dict(s=Probe("p", 1, "s")),
    notes=dict(t=Note(["a", "b"])),
).items():
    assert minor_version(**dict([(name, value)])) == 7, name
"""


def run_with_fields(folder, fields):
    shutil.copytree(ROOT / "modelfmt", folder / "modelfmt")
    schema = shutil.copytree(ROOT / "schema", folder / "schema") / "model.fbs"
    first_id = len(records.TABLES["Calibration"].fields)
    lines = [f.format(f'id: {n}, since: "1.7"') + ";\n" for n, f in enumerate(fields, first_id)]
    table = r"(table Calibration \{[^}]*)"
    schema.write_text(re.sub(table, TABLES + r"\1" + "".join(lines), schema.read_text()))
    subprocess.run([tool("flatc"), "--python", "--gen-onefile", "-o", folder, schema], check=True)
    shutil.copy(folder / "model_generated.py", folder / "modelfmt" / "container")
    module = folder / Path(inspect.getfile(modelfmt.Calibration)).relative_to(ROOT)
    module.write_text(module.read_text("utf-8") + DATACLASSES, "utf-8")
    program = CHECK.format(module=modelfmt.Calibration.__module__)
    return subprocess.run(
        [sys.executable, "-c", program], cwd=folder, capture_output=True, text=True
    )


def test_new_fields_are_stored_and_raise_the_version_only_where_they_are_used(tmp_path):
    result = run_with_fields(tmp_path, FIELDS)
    assert result.returncode == 0, result.stderr


def test_a_field_that_the_schema_lacks_is_an_error_even_at_its_default(tmp_path):
    result = run_with_fields(tmp_path, FIELDS[:-1])
    assert "TypeError: table Calibration of schema/model.fbs lacks ['notes']" in result.stderr


def test_each_field_added_to_a_table_of_format_1_0_says_since_when():
    frozen = records._parse_schema((FIXTURES / "v1" / "frozen.fbs").read_text())
    for table, old in frozen.items():
        for name, field in records.TABLES[table].fields.items():
            assert (field.minor_version == 0) == (name in old.fields), f"{table}.{name}"


def test_a_declaration_that_is_not_understood_is_never_skipped():
    with pytest.raises(ValueError, match="expected field 1 of T"):
        records._parse_schema("table T {\n  a: int (id: 0);\n  b: int;\n}")
