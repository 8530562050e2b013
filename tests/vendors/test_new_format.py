"""A new format is one module and one line of the registry, however its files are kept."""

import gc
import io
import json
import shutil
import struct
import sys
import types
import zipfile

import pytest

import modelfmt
from fixtures.make_golden import expectation
from fixtures.make_golden_wrapped import spec_of
from modelfmt import Model, ModelWarning, Tensor
from modelfmt.errors import DamagedFileError
from modelfmt.model.contents import Digest, Member, ReadResult, Submodel, Weight
from modelfmt.vendors import embedded, registry
from modelfmt.vendors.registry import Format
from modelfmt.wire.archive import ZipArchive
from modelfmt.wire.source import MemorySource
from tests.format.test_version_1 import assert_includes
from tests.format.test_wrapped import CORRECTION, WRAPPED
from tests.support import FIXTURES, assert_refused, modelfmt_cli, readmodel, report

COLORS = (FIXTURES / "colors.tflite").read_bytes()
FRAME = Tensor(name="frame", dtype="UINT8", shape=(1, 4, 6, 3), stride=(72, 18, 3, 1))
SCORES = Tensor(name="scores", dtype="INT8", shape=(1, 10))


@pytest.fixture
def add_format(monkeypatch):
    def add(format_, **functions):
        module = types.ModuleType(f"modelfmt.vendors.{format_.name}")
        vars(module).update(functions)
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setattr(registry, "FORMATS", (format_, *registry.FORMATS))

    return add


def read_toy(bundle):
    weight = Weight(Tensor(name="w", dtype="UINT8", shape=[4]), 4, 4)
    bundle.entry.require(weight.offset, weight.size)
    model = Model(name="own", info={"target": "chip"}, inputs=[FRAME], outputs=[SCORES])
    return ReadResult([Submodel(model, [weight])])


def assert_every_command_works(path, format_name, tmp_path):
    assert readmodel(path, "--all", "--pretty", "--html", tmp_path / "page.html").code == 0
    packed = modelfmt.pack(path, tmp_path / "packed.bin", share=True).file
    assert report(packed, "--files")["files"][0]["format"] == format_name
    assert modelfmt.verify(path).ok
    assert modelfmt.check(packed).ok
    assert modelfmt.fit(path).ok
    assert modelfmt.diff(path, packed).changes == ()
    return modelfmt.extract(packed, tmp_path / "back").files


def test_a_file(add_format, tmp_path):
    add_format(Format("toy", "Toy", b"TOY1", chip="a toy NPU"), read=read_toy)
    (path := tmp_path / "m").write_bytes(b"TOY1abcd")
    assert_every_command_works(path, "toy", tmp_path)
    assert bytes(modelfmt.open(tmp_path / "packed.bin").weights()["w"]) == b"abcd"
    path.write_bytes(b"TOY1ab")
    assert_refused(readmodel(path), path, "Toy file is truncated")


def test_a_folder(add_format, tmp_path):
    parsed = []

    def parse(bundle):
        parsed.append(bundle)
        return json.loads(bundle.head) if bundle.head.startswith(b'{"toy"') else None

    def read(bundle):
        names = [name for name in bundle.names() if name.endswith(".w")]
        tensors = [Tensor(name=name, dtype="UINT8", shape=[2]) for name in names]
        model = Model(name=bundle.parse_once(parse)["toy"])
        return ReadResult([Submodel(model, [Weight(t, 2, 0, t.name) for t in tensors])])

    def matches(bundle):
        return bundle.parse_once(parse) is not None

    add_format(Format("toy", "Toy", (), folder_entry="toy.json"), read=read, matches_folder=matches)
    (tmp_path / "m/deep").mkdir(parents=True)
    (tmp_path / "m/toy.json").write_text('{"toy": "bear"}')
    (tmp_path / "m/deep/a.w").write_bytes(b"ab")
    with modelfmt.open(tmp_path / "m") as file:
        assert (file.name, file.model.name, len(parsed)) == (str(tmp_path / "m"), "bear", 1)
    assert_every_command_works(tmp_path / "m", "toy", tmp_path)
    assert (tmp_path / "back/deep/a.w").read_bytes() == b"ab"
    assert_refused(readmodel(tmp_path / "m/deep"), "this is a folder")


def test_a_model_in_a_range_of_a_file(add_format, tmp_path):
    def read(bundle):
        member = Member("inner.tflite", 7, len(COLORS), "tflite")
        found = embedded.read_member(bundle.entry, member)
        model = embedded.EmbeddedModel("inner", member, found, {"format": "toy"})
        return embedded.describe(bundle.entry, [model], [member])

    add_format(Format("toy", "Toy", b"TOY1", holds_models=True), read=read)
    (path := tmp_path / "m").write_bytes(b"TOY1..." + COLORS + b"...")
    assert_every_command_works(path, "toy", tmp_path)
    assert (tmp_path / "back/inner.tflite").read_bytes() == COLORS
    with modelfmt.open(path) as file, modelfmt.open(COLORS) as plain:
        assert file.model.inputs == plain.model.inputs
        assert all(
            file.weights().raw(name) == plain.weights().raw(name) for name in plain.weights()
        )


def test_a_damaged_zip_is_named():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a", bytes(1000))
    whole = data.getvalue()
    for damaged in (whole[:-5], whole[:33] + b"\xff" + whole[34:]):
        with pytest.raises(DamagedFileError, match="ZIP archive is damaged"):
            ZipArchive(MemorySource(damaged)).read("a", 1 << 20)


@pytest.fixture(params=WRAPPED, ids=lambda path: path.stem)
def wrapped(request, tmp_path):
    """A container that release 1.0 wrote, its program, and a `Format` for that."""
    (program,) = modelfmt.extract(request.param, tmp_path).files
    magic = registry.by_name(request.param.stem).magic
    return request.param, program, Format(request.param.stem, "New", magic)


def assert_described_as_by_release_1_0(path, golden):
    expected = json.loads(golden.with_suffix(".json").read_bytes())
    found = expectation(path)
    assert found["files"] == expected["files"]
    for section in ("input", "output", "quant_info", "mem_usage"):
        assert_includes(found["report"][section], expected["report"][section])
    assert found["report"]["info"].items() >= expected["report"]["info"].items()
    modelfmt.edit(path, spec=CORRECTION)
    assert modelfmt.open(path).model.inputs["frame"].stride == (128, 32, 3, 1)


def test_a_container_of_1_0_keeps_its_answer_when_its_format_is_read(add_format, wrapped, tmp_path):
    golden, _, format_ = wrapped
    add_format(format_, read=read_toy)
    assert_described_as_by_release_1_0(shutil.copy(golden, tmp_path / "m"), golden)
    modelfmt.pack(golden, tmp_path / "again")
    assert_described_as_by_release_1_0(tmp_path / "again", golden)


def refuse(bundle):
    raise DamagedFileError("it makes no sense")


def with_wrong_digest(bundle):
    return read_toy(bundle)._replace(digests=[Digest("all", "CRC-32", bytes(4))])


def describing(**changes):
    model = Model(**{"inputs": [FRAME], "outputs": [SCORES], **changes})
    return lambda bundle: ReadResult([Submodel(model)])


@pytest.mark.parametrize(
    ("read", "words"),
    [
        (read_toy, r"spec wins .* info\.target and input\[0\]\.stride"),
        (refuse, "New file is damaged: it makes no sense; it is wrapped"),
        (with_wrong_digest, "CRC-32 of all differs .* it is wrapped"),
        (describing(inputs=[Tensor(name="other")]), "only the spec describes it"),
        (describing(outputs=[Tensor(name="scores", dtype="UINT8")]), "only the spec .*dtype"),
        (describing(outputs=[Tensor(name="first"), SCORES]), "only the spec .*in that order"),
    ],
)
def test_a_spec_wins_over_a_new_reader(add_format, wrapped, tmp_path, read, words):
    golden, program, format_ = wrapped
    add_format(format_, read=read)
    with pytest.warns(ModelWarning, match=words) as caught:
        modelfmt.pack(program, tmp_path / "m", spec=spec_of(golden.stem))
    assert len(caught) == 1
    assert_described_as_by_release_1_0(tmp_path / "m", golden)


def test_a_spec_that_agrees_with_a_new_reader_adds_to_it(add_format, tmp_path):
    add_format(Format("toy", "Toy", b"TOY1"), read=read_toy)
    modelfmt.pack(b"TOY1abcd", tmp_path / "m", spec={"info": {"owner": "vision"}})
    with modelfmt.open(tmp_path / "m") as file:
        assert file.model.info == {"name": "main", "target": "chip", "owner": "vision"}
        assert (file.model.inputs[0], list(file.weights())) == (FRAME, ["w"])


def minor_version(path):
    return struct.unpack_from("<H", path.read_bytes(), 10)[0]


def test_a_container_records_that_a_new_reader_described_its_model(add_format, tmp_path):
    add_format(Format("toy", "Toy", b"TOY1"), read=read_toy)
    modelfmt.pack(b"TOY1abcd", tmp_path / "m")
    modelfmt.edit(tmp_path / "m", set={"stage": "beta"})
    modelfmt.pack(tmp_path / "m", tmp_path / "again")
    for path in (tmp_path / "m", tmp_path / "again"):
        assert minor_version(path) == 1
        outcome = modelfmt_cli("edit", path, "--spec", json.dumps({"input": CORRECTION["input"]}))
        assert_refused(outcome, "contradicts the file")
    modelfmt.pack(b"opaque", tmp_path / "old", spec={"info": {}})
    assert minor_version(tmp_path / "old") == 0


@pytest.mark.parametrize("is_enabled", [True, False])
def test_reading_leaves_the_garbage_collector_as_it_was(is_enabled):
    try:
        gc.enable() if is_enabled else gc.disable()
        modelfmt.open(COLORS).close()
        with pytest.raises(modelfmt.DamagedFileError):
            modelfmt.open(COLORS[:100])
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
