"""MediaPipe's `.task` and LiteRT-LM's `.litertlm`, whose models are TFLite files inside them."""

import io
import json
import re
import struct
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import modelfmt
from modelfmt import DamagedFileError, ModelWarning, UnsupportedFileError
from tests.support import FIXTURES, assert_refused, modelfmt_cli, readmodel, report, shared
from tests.vendors.builders import litertlm as lm, tflite
from tests.vendors.builders.flat import scalar
from tests.vendors.builders.task import archive, nested, samples
from tests.vendors.test_corpus import assert_agrees, listed

COLORS = (FIXTURES / "colors.tflite").read_bytes()
CORPUS = {
    name: entry
    for name, entry in listed("corpus-runtimes").items()
    if name.endswith((".task", ".litertlm", "expected.json"))
}
FORMS = {"direct": None, "plain": {}, "compressed": {"compress": True}}


def saved(folder, data, name="m.bin"):
    (folder / name).write_bytes(data)
    return folder / name


def members(data):
    with modelfmt.open(data) as file:
        files = file.files().values()
        return {each.name: bytes(each.read()) for each in files if each.role == "member"}


# Other people's files


@pytest.mark.parametrize("options", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("name", CORPUS)
def test_the_corpus(tmp_path, name, options):
    path, expected = shared(name), CORPUS[name]
    original = path.read_bytes()
    if options is not None:
        path = modelfmt.pack(path, tmp_path / "m", sync=False, **options).file
    assert modelfmt.verify(path).ok
    found = report(path, "--all", "--files")
    program, *inside = found["files"]
    models = [each for each in found.get("models", ()) if found["info"].get("member")]
    signatures = {k: v.get("models") for k, v in expected.get("submodels", {}).items()}
    assert models == [
        f"{model}/{signature}" if signature else model
        for model in expected["models"]
        for signature in signatures[model] or [None]
    ]
    for model, wanted in expected.get("submodels", {}).items():
        own = report(path, "--all", "--model", model)
        assert_agrees(own, {side: wanted[side] for side in ("input", "output")})
        assert {row["op"]: row["count"] for row in own["operators"]} == wanted["operators"]
        if stated := wanted.get("metadata"):
            (steps,) = own["preprocess"].values()
            assert own["info"]["metadata"]["name"] == stated["name"]
            assert steps["mean"] == stated["input"][0]["mean"]
            assert steps["scale"] == [1 / std for std in stated["input"][0]["std"]]

    modelfmt.extract(path, back := tmp_path / "back")
    assert (back / program["name"]).read_bytes() == original
    if "sections" in expected:
        assert found["info"]["format_version"] == expected["version"]
        assert found["info"].get("max_num_tokens") == expected.get("max_num_tokens")
        for file, section in zip(inside, expected["sections"], strict=True):
            start, items = section["offset"], section.get("items", {})
            assert (back / file["name"]).read_bytes() == original[start : start + section["bytes"]]
            if items:
                info = report(path, "--model", items["model_type"])["info"]
                assert info["member"] == file["name"]
                assert info.get("backend_constraint") == items.get("backend_constraint")
    else:
        names = [file["name"] for file in inside]
        assert names == expected["models"] + expected.get("other_members", [])
        for member in names:
            data = original
            for step in member.split("/"):
                data = zipfile.ZipFile(io.BytesIO(data)).read(step)
            assert (back / member).read_bytes() == data


# What the two formats share


def in_task(data):
    return archive({"first.txt": b"odd", "m.tflite": data}, zeros=2)


def in_litertlm(data):
    return lm.litertlm(lm.section(lm.DATA, b"odd"), lm.section(lm.MODEL, data))


each_format = pytest.mark.parametrize("wrap", [in_task, in_litertlm])


@each_format
@pytest.mark.filterwarnings("ignore::modelfmt.ModelWarning")
def test_a_member_is_described_as_it_is_alone(wrap):
    for data in tflite.samples().values():
        with modelfmt.open(data) as alone, modelfmt.open(wrap(data)) as bundle:
            for own, name in zip(alone.models, bundle.models, strict=True):
                model, inner = alone.models[own], bundle.models[name]
                assert replace(inner, name=own, info=model.info) == model
                facts = model.info.keys() - {"name", "format", "format_version"}
                assert all(inner.info[key] == model.info[key] for key in facts)
                assert inner.info["format"] == bundle.format
                assert bundle.layers(name) == alone.layers(own)
                ours, theirs = bundle.weights(name), alone.weights(own)
                assert {w: ours.raw(w) for w in ours} == {w: theirs.raw(w) for w in theirs}


@each_format
def test_signatures_share_their_weights(wrap):
    graph = tflite.subgraph([tflite.tensor("w", [1000], buffer=1)], [], [0])
    signatures = [tflite.signature("prefill", 0), tflite.signature("decode", 1)]
    data = tflite.model([graph, graph], [bytes(1000)], signatures=signatures)
    (device,), (alone,) = modelfmt.fit(wrap(data)).devices, modelfmt.fit(data).devices
    assert (device.shared.weights, device.unshared.weights) == (1000, 2000)
    assert (device.shared, device.unshared) == (alone.shared, alone.unshared)


def test_fit_adds_up_the_members_and_counts_no_other_file():
    other = tflite.with_outside_buffer()
    bundle = archive({"a.tflite": COLORS, "b.tflite": other, "vocab.txt": bytes(100_000)})
    assert modelfmt.fit(bundle).devices[0].shared == modelfmt.fit([COLORS, other]).devices[0].shared


@each_format
def test_a_model_with_several_signatures_also_goes_by_its_own_name(tmp_path, wrap):
    path = saved(tmp_path, wrap(tflite.two_signatures()))
    first, second = report(path, "--all")["models"]
    stem = first.removesuffix("/plain")
    assert second == f"{stem}/loop"
    assert report(path, "--model", stem)["info"]["name"] == first
    assert_refused(readmodel(path, "--model", stem[:-1]), first, code=2)


@each_format
@pytest.mark.parametrize("options", [{}, {"compress": True}])
def test_diff_sees_the_labels_of_a_member(tmp_path, wrap, options):
    old, new = (COLORS + archive({"labels.txt": text}) for text in (b"cat\ndog", b"dog\ncat"))
    packed = modelfmt.pack(wrap(new), tmp_path / "m", sync=False, **options).file
    changes = [each for each in modelfmt.diff(wrap(old), packed).changes if each.breaking]
    alone = [each for each in modelfmt.diff(old, new).changes if each.breaking]
    assert [each.section for each in changes] == [each.section for each in alone] == ["labels"]


@each_format
def test_a_damaged_member_is_named(tmp_path, wrap):
    path = saved(tmp_path, wrap(COLORS[:500]))
    assert_refused(readmodel(path), path, "its member", ".tflite' is truncated")
    path.write_bytes(wrap(b"no model"))
    assert_refused(readmodel(path), path, ".tflite' is damaged: it is not a TFLite model")


@each_format
def test_every_view_and_gate_takes_it(tmp_path, wrap):
    path = saved(tmp_path, wrap(COLORS))
    outcome = readmodel(path, "--all", "--weights", "--pretty", "--html", tmp_path / "page.html")
    assert (outcome.code, outcome.stderr) == (0, "")
    (first, *_) = report(FIXTURES / "colors.tflite", "--operators")["operators"]
    assert first["op"] in outcome.stdout
    packed = modelfmt.pack(path, tmp_path / "packed", share=True).file
    assert modelfmt.diff(path, packed).changes == ()
    assert not modelfmt.check(packed, policy={"forbidden_ops": [first["op"]]}).ok
    (ours,) = modelfmt.extract(packed, tmp_path / "ours", weights=True).files
    (theirs,) = modelfmt.extract(COLORS, tmp_path / "theirs", weights=True).files
    assert Path(ours).read_bytes() == Path(theirs).read_bytes()


@pytest.mark.parametrize(
    "data", [*samples().values(), *lm.samples().values(), nested(3)], ids=lambda data: len(data)
)
def test_a_download_that_is_cut_anywhere_is_truncated(data):
    """A cut `.task` often ends in the directory of one of its members."""
    first_name = re.search(rb"LITERTLM|\.task|\.tflite|TF_LITE_", data)
    for size in range(first_name.end(), len(data), 3):
        with pytest.raises(DamagedFileError, match="file is truncated"):
            modelfmt.open(data[:size])


# .task


def test_members_are_told_by_content_and_nested_ones_get_a_folder():
    inner = archive({"deep/": b"", "deep/net": COLORS, "notes.txt": b"n"})
    data = archive({"METADATA": b"m", "inner": inner, "TF_LITE_EMBEDDER": COLORS})
    assert list(modelfmt.open(data).models) == ["inner/deep/net", "TF_LITE_EMBEDDER"]
    assert members(data) == {
        "METADATA": b"m",
        "inner/deep/net": COLORS,
        "inner/notes.txt": b"n",
        "TF_LITE_EMBEDDER": COLORS,
    }


@pytest.mark.parametrize("zeros", range(4))
def test_zeros_may_come_first_whether_or_not_the_directory_counts_them(zeros):
    files = {"m.tflite": COLORS}
    assert members(archive(files, zeros=zeros)) == members(bytes(zeros) + archive(files)) == files


def test_zip64(monkeypatch):
    files = {"TOKENIZER_MODEL": b"t" * 100, "TF_LITE_PREFILL_DECODE": COLORS}
    with monkeypatch.context() as patched:
        patched.setattr(zipfile, "ZIP64_LIMIT", 10)  # So every size and offset counts as large.
        data = archive(files, zip64=True)
    assert b"PK\x06\x06" in data
    assert members(data) == files
    assert modelfmt.verify(data).ok


def test_a_streamed_archive():
    class Pipe(io.BytesIO):
        def seek(self, *_):
            raise OSError

    with zipfile.ZipFile(pipe := Pipe(), "w") as written:
        written.writestr("a.txt", "first")
        written.writestr("m.tflite", COLORS)
    assert members(pipe.getvalue()) == {"a.txt": b"first", "m.tflite": COLORS}


def test_each_crc_is_checked(tmp_path):
    data = archive({"inner.task": archive({"m.tflite": COLORS}), "notes.txt": b"some words"})
    subjects = [digest.subject for digest in modelfmt.verify(data).digests]
    assert subjects == [f"member {n!r}" for n in ("inner.task", "inner.task/m.tflite", "notes.txt")]
    path = saved(tmp_path, data.replace(b"some words", b"some wards"))
    (problem,) = modelfmt.verify(path).problems
    assert "CRC-32 of member 'notes.txt'" in problem
    assert_refused(modelfmt_cli("pack", path, "-o", tmp_path / "m"), "CRC-32")
    assert_refused(modelfmt_cli("extract", path, "notes.txt", "-o", tmp_path / "out"), "CRC-32")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["../m.tflite", "/m.tflite", "a/../../m", "C:m", "..\\m.tflite"])
def test_a_member_that_leaves_the_model_is_refused(name):
    inner = archive({name: COLORS})
    for data in (inner, archive({"a/inner.task": inner})):
        with pytest.raises(UnsupportedFileError, match="leaves the model's folder"):
            modelfmt.open(data)


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("other", ["m.tflite", "M.tflite", "./m.tflite", "m.tflite/x"])
def test_members_that_would_be_one_file_are_refused(other):
    with pytest.raises(DamagedFileError, match=r"one file on disk|is a file, and the folder"):
        modelfmt.open(archive([("m.tflite", COLORS), (other, COLORS)]))


def test_the_limits():
    assert list(members(nested(4))) == ["inner.task/" * 3 + "m.tflite"]
    for depth in (5, 200):
        with pytest.raises(UnsupportedFileError, match="nest deeper than the limit of 4"):
            modelfmt.open(nested(depth))
    many = {f"{number}.txt": b"" for number in range(255)} | {"m.tflite": COLORS}
    assert len(members(archive(many))) == 256
    with pytest.raises(UnsupportedFileError, match="limit of 256 members"):
        modelfmt.open(archive({"inner.task": archive(many)}))


def test_members_that_share_their_bytes_are_refused():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as written:
        written.writestr("a.tflite", COLORS)
        written.writestr("b.tflite", COLORS)
        written.filelist[1].header_offset = 0
    with pytest.raises(DamagedFileError, match="overlaps another"):
        modelfmt.open(data.getvalue())


def test_nothing_is_ever_inflated(tmp_path, monkeypatch):
    bomb = archive({"m.tflite": COLORS + bytes(1 << 22)}, zipfile.ZIP_DEFLATED)
    monkeypatch.delattr(zlib, "decompressobj")
    assert_refused(readmodel(saved(tmp_path, bomb)), "this is a ZIP file")
    with pytest.warns(ModelWarning, match="inner.task: it is a compressed ZIP"):
        assert members(archive({"m.tflite": COLORS, "inner.task": bomb}))["inner.task"] == bomb


def nested_without_suffix(depth):
    return archive({"inner": nested_without_suffix(depth - 1) if depth else COLORS})


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (archive({"m.tflite": COLORS}, zipfile.ZIP_DEFLATED), "'m.tflite' is compressed"),
        (archive({"m.tflite": COLORS}, zipfile.ZIP_DEFLATED, zeros=2), "'m.tflite' is compressed"),
        (archive({"m.tflite": COLORS, "../x": b""}, zipfile.ZIP_DEFLATED), "'../x', which leaves"),
        (archive({"../x": b""}), "'../x', which leaves"),
        (archive({"notes.txt": b""}), "no file is a TFLite model"),
        (nested_without_suffix(40), "nest deeper than the limit of 4"),
        (archive({"METADATA": bytes(100), "m": COLORS})[:50], "is truncated"),
        (archive({"m.tflite": COLORS}, zeros=2)[:9], "is truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_zip_that_is_named_as_a_bundle_is_told_why_it_is_none(tmp_path, data, reason):
    path = saved(tmp_path, data, "m.TASK")
    assert_refused(readmodel(path), "MediaPipe .task file", reason)
    assert modelfmt_cli("pack", path, "--spec", '{"info": {}}', "-o", tmp_path / "m").code == 0


def test_other_archives_are_only_named(tmp_path):
    np.savez(arrays := io.BytesIO(), a=np.zeros(3))
    others = [
        ("a ZIP", arrays.getvalue()),
        ("a ZIP", archive({"m/data.pkl": b"\x80\x02}.", "m/data/0": bytes(8), "m/version": b"3"})),
        ("a ZIP", archive({"m/archive_format": b"pt2", "m/data/x.pt": archive({"a": b""})})),
        ("a Qualcomm DLC", archive({"dlc.metadata": b"", "model": b"m"})),
    ]
    for title, data in others:
        assert_refused(readmodel(saved(tmp_path, data)), f"this is {title} file")
    assert modelfmt.open(saved(tmp_path, tflite.with_labels(), "m.task")).format == "tflite"


# .litertlm


def test_the_facts_of_a_language_model():
    with modelfmt.open(lm.language_model()) as file:
        assert list(file.models) == [
            "tf_lite_prefill_decode/plain",
            "tf_lite_prefill_decode/loop",
            "tf_lite_embedder",
        ]
        assert dict(file.model.info) == {
            "name": "tf_lite_prefill_decode/plain",
            "format": "litertlm",
            "format_version": "1.7.0",
            "architecture": "gemma3",
            "max_num_tokens": 4096,
            "min_litertlm_version": "0.9",
            "backend_constraint": "cpu,gpu",
            "metadata": {"author": "us", "revision": -7, "note": "fast"},
            "member": "tf_lite_prefill_decode.tflite",
            "entry": "plain",
        }
    assert members(lm.language_model())["tokenizer.model"] == b"pieces"


def test_every_type_of_value():
    values = [200, -100, 60000, -30000, 1 << 31, -5, 0.5, True, None, 1 << 63, -(1 << 62), 0.1]
    system = {
        code: (tag, scalar(code.replace("?", "B"), value))
        for tag, (code, value) in enumerate(zip("BbHhIif?sQqd", values, strict=True), 1)
        if value is not None
    }
    system |= {"nan": (7, scalar("f", np.nan)), "new": (99, "?"), "text": "t"}
    found = modelfmt.open(lm.litertlm(system=system)).model.info["metadata"]
    assert list(found.values()) == [*filter(None, values), "nan", "t"]
    early = modelfmt.open(lm.litertlm(system=system, version=(1, 1, 0)))
    assert early.model.info["metadata"] == {"text": "t"}


def test_sections_get_safe_and_distinct_names():
    names = ["../Up", "tf_lite_aux", "TF_LITE_AUX"]
    models = [lm.section(lm.MODEL, COLORS, model_type=name) for name in names]
    data = lm.litertlm(*models, lm.section(lm.DATA, b"a"), lm.section(77, b""))
    assert list(modelfmt.open(data).models) == ["___up", "tf_lite_aux", "tf_lite_aux#2"]
    assert list(members(data))[2:] == ["tf_lite_aux#2.tflite", "data.bin", "data#4.bin"]


def test_weights_in_a_section_of_their_own(tmp_path):
    weights = np.arange(20, dtype=np.float32)
    path = saved(tmp_path, lm.with_weights(weights.tobytes()))
    packed = modelfmt.pack(path, tmp_path / "m", share=True).file
    modelfmt.extract(packed, tmp_path / "back")
    for each in (path, packed, tmp_path / "back/tf_lite_embedder/tf_lite_embedder.tflite"):
        with modelfmt.open(each) as file:
            assert file.weights()["w"].tolist() == [[16, 17, 18, 19]]
            assert file.model.mem_usage.weights == 16
    with pytest.raises(DamagedFileError, match="tflite_weights' is truncated"):
        modelfmt.open(lm.with_weights(bytes(79)))


def test_a_missing_section_of_weights_is_named():
    with pytest.warns(ModelWarning, match="data file 'tflite_weights' is missing"):
        file = modelfmt.open(in_litertlm(tflite.with_data_file("tflite_weights")))
    with pytest.raises(UnsupportedFileError, match="elsewhere"):
        file.weights().raw("w")


def test_a_file_without_a_model(tmp_path):
    path = saved(tmp_path, lm.litertlm(lm.section(lm.HF_TOKENIZER, b"zz"), system={"arch": "all"}))
    found = report(packed := modelfmt.pack(path, tmp_path / "m").file, "--all")
    assert (found["info"]["metadata"], found["input"]) == ({"arch": "all"}, [])
    assert members(packed) == {"tokenizer.zlib": b"zz"}
    assert modelfmt.fit(packed, memory="1GB").fits is None


def test_settings_that_cannot_be_read_are_left_out():
    data = lm.litertlm(lm.section(lm.SETTINGS, b"\x32\x7f"), lm.section(lm.MODEL, COLORS))
    with pytest.warns(ModelWarning, match="'llm_metadata.binpb': metadata that cannot be read"):
        assert "max_num_tokens" not in modelfmt.open(data).model.info


TWO = lm.section(lm.DATA, bytes(100)), lm.section(lm.DATA, bytes(100))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (lm.litertlm(*TWO, version=(2, 0, 0)), "version 2.0.0"),
        (lm.litertlm(*TWO, extents=[(200, 300), (299, 310)]), "overlaps another"),
        (lm.litertlm(*TWO, extents=[(200, 100), (0, 0)]), "ends before it begins"),
        (lm.litertlm(*TWO, extents=[(200, 1 << 63), (0, 0)]), "truncated"),
        (lm.litertlm(*[lm.section(lm.DATA, b"")] * 257), "limit of 256 members"),
        (struct.pack("<8s3I4xQ", b"LITERTLM", 1, 0, 0, 0), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_impossible_header_is_refused(tmp_path, data, words):
    assert_refused(readmodel(saved(tmp_path, data)), "LiteRT-LM file", words)


@each_format
def test_a_spec_still_wraps_it_and_then_no_member_is_listed(tmp_path, wrap):
    spec = json.dumps({"input": [{"name": "text", "dtype": "INT32", "shape": [1]}]})
    for data in (wrap(COLORS), wrap(COLORS[:500])):
        path = saved(tmp_path, data)
        assert modelfmt_cli("pack", path, "--spec", spec, "-o", tmp_path / "m").code == 0
        found = report(tmp_path / "m", "--input", "--files")
        assert (found["input"][0]["name"], len(found["files"])) == ("text", 1)
