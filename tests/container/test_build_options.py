"""Build options: our parser against Python's, and large ones through a container."""

import ast
import random
import tracemalloc
import warnings

import modelfmt
from modelfmt.container import records
from modelfmt.container.metadata import Metadata
from modelfmt.model import build_options
from modelfmt.model.values import python_literal
from tests.container.samples import metadata_of

NUMBERS = "0 -1 +2 007 1_0 0x1F 0b1 1. .5 -0.0 1e-3 1e999 2j 1-2j -1e-3+2e-3j 1+1 --1"
OTHERS = r"""'' "a" 'it\'s' '\n' '\d' r'\'' b'x' u'é' f'a' '''a'b''' '#' ... set() x ' """
WORDS = [
    *NUMBERS.split(),
    *OTHERS.split(),
    *("True", "None", "'a' \"b\"", "'a' b'b'", "- 1", '"""\n"""', "'a\\\nb'", "'''a' ''"),
]


def random_literal(rng, depth=0):
    if depth > 2 or rng.random() < 0.4:
        return rng.choice(WORDS[: rng.choice([2, 15, None])])
    brackets = rng.choice(["[]", "()", "{}"])
    usual = ":," if brackets == "{}" and rng.random() < 0.7 else ",,"
    text = ""
    for index in range(rng.randrange(5)):
        separator = usual[index % 2] if rng.random() < 0.95 else rng.choice([":", ",", " ", ",,"])
        text += random_literal(rng, depth + 1) + separator + rng.choice(["", " ", " # it's\r\n"])
    return brackets[0] + (text.rstrip(",: ") if rng.random() < 0.7 else text) + brackets[1]


def test_literals_are_read_as_python_reads_them():
    rng, accepted = random.Random(0), 0
    for _ in range(5000):
        source = random_literal(rng)
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = ast.literal_eval(source)
            accepted += 1
        except (ValueError, SyntaxError, TypeError):
            expected = None
        assert repr(python_literal(source)) == repr(expected), source
    assert 1000 < accepted < 4900


def test_a_dense_literal_takes_little_memory():
    source = "{'a':[" + "0," * 50_000 + "]}"
    tracemalloc.start()
    try:
        assert len(python_literal(source)["a"]) == 50_000
        assert tracemalloc.get_traced_memory()[1] < 20 * len(source)
    finally:
        tracemalloc.stop()


def test_many_values_are_stored_whole_and_a_report_does_not_parse_them(tmp_path, monkeypatch):
    row = [None, True, 0, -5, 2**70, -0.0, 1.5, "", "four", "é", [], {}, {"": {"k": [1]}}]
    values = {f"key{index}": row for index in range(400)} | {"real": 0.5, "text": "t"}
    model = modelfmt.Model(info={"values": values}, build_options=values)
    with modelfmt.Writer(tmp_path / "m") as writer:
        writer.add(model)
    table = Metadata(metadata_of((tmp_path / "m").read_bytes()))._tables["main"]
    assert repr(records.TABLES["Model"].read(table)["build_options"]) == repr(values)
    monkeypatch.delattr(build_options, "_parse")
    with modelfmt.open(tmp_path / "m") as file:
        assert modelfmt.from_report(modelfmt.to_report(file)) == model


def test_gates_do_not_multiply_a_long_key_by_its_members(tmp_path):
    def report(value):
        options = {"k" * 100_000: dict.fromkeys(range(1000), value), "debug": True}
        return modelfmt.pack([], tmp_path / value, spec={"info": {"build_option": repr(options)}})

    old, new = report("a").file, report("b").file
    assert [change.key for change in modelfmt.diff(old, new).changes] == [None]
    assert not modelfmt.check(old, policy={"forbidden_options": ["debug"]}).ok
