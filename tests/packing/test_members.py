"""The files inside a program, which are listed, read and extracted wherever the program is."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import modelfmt
from modelfmt import DamagedFileError, Part
from tests.http_server import Server
from tests.support import FIXTURES, assert_refused, modelfmt_cli, readmodel, report
from tests.vendors.builders import litertlm as lm, tflite
from tests.vendors.builders.task import archive

COLORS = (FIXTURES / "colors.tflite").read_bytes()
NOISE = np.random.default_rng(0).bytes(300_000)


def holding(weight):
    graph = tflite.subgraph([tflite.tensor("w", [len(weight)], buffer=1)], [], [0])
    return tflite.model([graph], [weight])


INNER = {"large.tflite": holding(NOISE), "empty": b""}
MEMBERS = {
    "colors.tflite": COLORS,
    **{f"inner.task/{name}": data for name, data in INNER.items()},
    "vocab.txt": b"some words\n" * 1000,
}
BUNDLE = archive(
    {"colors.tflite": COLORS, "inner.task": archive(INNER), "vocab.txt": MEMBERS["vocab.txt"]}
)
FORMS = {"direct": None, "plain": {}, "shared": {"share": True}, "compressed": {"compress": True}}


@pytest.fixture
def bundle(tmp_path):
    (path := tmp_path / "m.task").write_bytes(BUNDLE)
    return path


@pytest.fixture(params=FORMS)
def form(request):
    return request.param


@pytest.fixture
def path(bundle, form):
    """The bundle itself, or a container of it."""
    if FORMS[form] is None:
        return bundle
    return Path(modelfmt.pack(bundle, bundle.with_name("packed"), sync=False, **FORMS[form]).file)


@pytest.fixture
def server():
    with Server() as running:
        yield running


def read_all(location, model=None):
    with modelfmt.open(location) as file:
        return {name: bytes(each.read()) for name, each in file.files(model).items()}


def extracted(location, folder, *names):
    files = map(Path, modelfmt.extract(location, folder, names=names).files)
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def test_they_are_listed_after_their_program(path, form):
    program, *listed = report(path, "--files")["files"]
    assert (program["name"], program["role"]) == ("m.task", "program")
    assert [(f["name"], f["role"], f["size"]) for f in listed] == [
        (name, "member", len(data)) for name, data in MEMBERS.items()
    ]
    assert [f["format"] for f in listed] == ["tflite", "tflite", None, "txt"]
    data = path.read_bytes()
    for file in listed:
        if form in ("direct", "plain"):
            assert data[file["offset"] :][: file["size"]] == MEMBERS[file["name"]]
        else:
            assert file["offset"] is None
    assert "inner.task/large.tflite" in readmodel(path, "--files", "--pretty").stdout


def test_they_are_read_from_a_path_from_bytes_and_from_a_url(path, server):
    for location in (path, path.read_bytes(), server.add(path.name, path.read_bytes())):
        program, *found = read_all(location).items()
        assert (program[1], dict(found)) == (BUNDLE, MEMBERS)


def test_a_view_is_read_only_and_outlives_the_file(path):
    with modelfmt.open(path) as file:
        view = file.files()["colors.tflite"].read()
    assert view.readonly
    assert view == COLORS


def test_they_are_extracted_by_name_or_with_all_else(path, tmp_path, server):
    assert extracted(path, tmp_path / "all") == {"m.task": BUNDLE, **MEMBERS}
    assert extracted(path, tmp_path / "program", "m.task") == {"m.task": BUNDLE}
    assert extracted(path, tmp_path / "one", "colors.tflite") == {"colors.tflite": COLORS}
    url = server.add(path.name, path.read_bytes())
    assert list(extracted(url, tmp_path / "folder", "inner.task").values()) == [*INNER.values()]
    assert_refused(modelfmt_cli("extract", path, "nothing", "-o", tmp_path), "vocab.txt", code=2)


def test_a_member_of_a_bundle_on_a_server_is_fetched_alone(server):
    data = lm.litertlm(lm.section(lm.DATA, NOISE * 30), lm.section(lm.MODEL, COLORS))
    with modelfmt.open(server.add("m", data)) as file:
        assert file.files()["tf_lite_prefill_decode.tflite"].read() == COLORS
    assert server.body_bytes < len(data) // 10


def test_a_member_may_span_many_chunks_and_segments(tmp_path):
    weight = bytes(range(256)) * 40_000 + NOISE
    files = {"a": NOISE, "m.tflite": holding(weight), "z": b"last"}
    modelfmt.pack(archive(files), tmp_path / "m", compress=True, sync=False)
    assert read_all(tmp_path / "m").items() >= files.items()


def test_damage_to_a_member_is_found_and_nothing_is_left(path, tmp_path, server):
    data = bytearray(path.read_bytes())
    data[data.index(NOISE[1000:1016])] ^= 1
    path.write_bytes(data)
    for location in (path, bytes(data), server.add("m", bytes(data))):
        with pytest.raises(DamagedFileError):
            modelfmt.extract(location, tmp_path / "out", names="inner.task/large.tflite")
        assert not list(tmp_path.glob("out/**/*.tflite"))
        if path.name == "packed":
            with modelfmt.open(location) as file, pytest.raises(DamagedFileError):
                file.files()["inner.task/large.tflite"].read()


@pytest.mark.parametrize("options", [{}, {"compress": True}])
def test_they_survive_repacking_and_editing(path, tmp_path, options):
    again = modelfmt.pack(path, tmp_path / "again", sync=False, **options).file
    modelfmt.edit(again, set={"stage": "beta"})
    assert read_all(again) == {"m.task": BUNDLE, **MEMBERS}
    assert modelfmt.verify(again).ok


def test_they_are_stored_only_once(bundle, tmp_path):
    modelfmt.pack(bundle, tmp_path / "m")
    assert (tmp_path / "m").stat().st_size < len(BUNDLE) + 20_000


def test_a_saved_report_lists_no_change(path, tmp_path):
    (saved := tmp_path / "m.json").write_text(readmodel(path, "--all", "--files").stdout)
    assert modelfmt.diff(saved, path).changes == ()


def test_members_of_one_name_get_a_folder_for_each_program(bundle, tmp_path):
    (other := tmp_path / "n.task").write_bytes(archive({"colors.tflite": INNER["large.tflite"]}))
    packed = modelfmt.pack([bundle, other], tmp_path / "m").file
    found = extracted(packed, tmp_path / "back")
    assert found == read_all(packed)
    assert found["m.task.members/colors.tflite"] == COLORS
    assert read_all(packed, "n") == {
        "n.task": other.read_bytes(),
        "n.task.members/colors.tflite": INNER["large.tflite"],
    }


@pytest.mark.parametrize("names", [["VOCAB.txt"], ["inner.task"], ["vocab.txt", "m.task.members"]])
def test_a_member_gives_way_to_an_attachment(bundle, tmp_path, names):
    for name in names:
        (tmp_path / name).write_bytes(b"attached")
    packed = modelfmt.pack(bundle, tmp_path / "m", attach=[tmp_path / n for n in names]).file
    found = extracted(packed, tmp_path / "back")
    assert [found[name] for name in names] == [b"attached"] * len(names)
    assert list(found.values())[-len(MEMBERS) :] == list(MEMBERS.values())


def test_a_member_may_have_the_name_of_its_bundle(bundle, tmp_path):
    renamed = shutil.copy(bundle, tmp_path / "inner.task")
    found = extracted(renamed, tmp_path / "back")
    assert (found["inner.task"], found["inner.task.members/colors.tflite"]) == (BUNDLE, COLORS)


def test_one_bundle_packed_under_two_names_lists_its_members_once(bundle, tmp_path):
    packed = modelfmt.pack([Part(file=bundle, name=name) for name in "ab"], tmp_path / "m").file
    assert read_all(packed) == read_all(packed, "b/colors.tflite") == {"m.task": BUNDLE, **MEMBERS}


def test_an_attached_bundle_is_only_a_file(bundle, tmp_path):
    packed = modelfmt.pack(FIXTURES / "colors.onnx", tmp_path / "m", attach=bundle).file
    assert list(read_all(packed)) == ["colors.onnx", "m.task"]
