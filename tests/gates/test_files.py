"""What `diff` says of labels, and of the files that a saved report lists."""

import io
import json
import random
import zipfile

import pytest

from modelfmt import Model, ModelWarning, Writer, diff, pack
from tests.http_server import Server
from tests.support import modelfmt_cli, report
from tests.vendors.builders import tflite

LABELS = "cat\ncrane\ndog\ncrane\n老虎\n"


def summary(entries):
    return [" ".join(filter(None, (c.section, c.name, c.key, c.kind))) for c in entries]


def of_labels(result):
    return [(c.kind, c.breaking) for c in result.changes if c.section == "labels"]


def saved(path):
    return json.dumps(report(path, "--all")).encode()


@pytest.fixture
def packed(tmp_path):
    def make(labels, name="labels.txt", program=b"program", models=("main",)):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.bin"
        data = labels.encode() if isinstance(labels, str) else labels
        contents = {"kernel.bin": program} | ({} if data is None else {name: data})
        with Writer(path, sync=False) as writer:
            for model in models:
                writer.add(Model(name=model), files=contents)
        return path

    return make


def with_zip(labels):
    archive = io.BytesIO(tflite.two_signatures())
    with zipfile.ZipFile(archive, "a") as file:
        file.writestr("names.txt", labels)
    return archive.getvalue()


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("dog\ncrane\ncat\ncrane\n老虎\n", [("reordered", True)]),
        ("DOG\ncrane\nCAT\ncrane\n老虎\n", [("reordered", True)]),
        ("background\n" + LABELS, [("reordered", True), ("added", False)]),
        ("cat\ncrane\ndog\ncrane\n", [("removed", True)]),
        (LABELS.replace("dog", ""), [("removed", True)]),
        (LABELS.replace("dog", "truck"), [("removed", True)]),
        ("", [("removed", True)]),
        (None, [("removed", True)]),
        (LABELS.replace("cat", "car"), [("removed", True)]),
        (LABELS.replace("cat", "Cat"), [("renamed", False)]),
        (LABELS + "fox\n", [("added", False)]),
        ("4 老虎\n0 cat\n1 crane\n2 dog\n3 crane\n", []),
    ],
)
def test_changes_of_labels(packed, new, expected):
    assert of_labels(diff(packed(LABELS), packed(new))) == expected


def test_any_other_order_breaks(packed):
    names = [f"class_{index}" for index in range(30)]
    old, rng = packed("\n".join(names)), random.Random(0)
    for _ in range(10):
        first, second = rng.sample(range(30), 2)
        swapped = names.copy()
        swapped[first], swapped[second] = names[second], names[first]
        (change,) = diff(old, packed("\n".join(swapped))).breaking
        assert change.new == {str(first): names[second], str(second): names[first]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_labels_that_are_saved_in_another_way_are_the_same(packed, encoding):
    plain, other = packed(LABELS), packed(LABELS.strip().replace("\n", "\r\n").encode(encoding))
    for old, new in ((plain, other), (other, plain)):
        for pair in ((old, new), (saved(old), new), (old, saved(new))):
            assert of_labels(diff(*pair)) == []


def test_labels_are_followed_to_another_file(packed):
    assert of_labels(diff(packed(LABELS), packed(LABELS, "classes.txt"))) == []
    assert not diff(packed("a\nb"), packed("b\na", "classes.txt"))
    assert of_labels(diff(packed(None), packed(LABELS))) == [("added", False)]


def test_labels_after_a_program(tmp_path):
    old, new = with_zip("cat\ndog\n"), with_zip("dog\ncat\n")
    assert set(of_labels(diff(old, new))) == {("reordered", True)}
    assert set(of_labels(diff(old, tflite.two_signatures()))) == {("removed", True)}
    pack(new, compressed := tmp_path / "new.bin", compress=True, sync=False)
    assert set(of_labels(diff(old, compressed))) == {("reordered", True)}
    assert of_labels(diff(new, compressed)) == []
    with Server() as server:
        remote = server.add("new.bin", compressed.read_bytes())
        for unseen in (saved(compressed), remote):
            result = diff(old, unseen)
            assert of_labels(result) == []
            assert "files names.txt labels only_old" in summary(result.not_compared)


@pytest.mark.parametrize("models", [["main"], ["a", "b"]])
def test_a_report_of_a_container_has_digests(packed, models):
    def against_report(labels, **options):
        return diff(saved(packed(LABELS, models=models)), packed(labels, models=models, **options))

    same = against_report(LABELS)
    assert same.changes == same.not_compared == ()
    rebuilt = against_report(LABELS, program=b"PROGRAM")
    assert rebuilt.ok
    assert summary(rebuilt.changes) == ["files kernel.bin digest changed"]
    assert against_report(LABELS + "fox\n").ok
    assert set(summary(against_report(None).breaking)) == {"labels labels.txt removed"}
    swapped = against_report("dog\ncrane\ncat\ncrane\n老虎\n")
    assert set(summary(swapped.breaking)) == {"labels labels.txt digest changed"}


def test_a_report_of_a_vendors_file_has_only_sizes(tmp_path):
    path = tmp_path / "m.tflite"
    path.write_bytes(tflite.compiled("Mine"))
    old = saved(path)
    assert summary(diff(old, path).not_compared) == ["files m.tflite digest only_new"]
    assert summary(diff(old, old).not_compared) == ["files m.tflite digest unreadable"]
    path.write_bytes(tflite.compiled("Mine", b"options"))
    assert "files m.tflite size changed" in summary(diff(old, path).changes)


@pytest.mark.parametrize("listing", ["model.bin", [{"name": 3}], [{"name": "a", "role": []}]])
def test_files_that_are_no_listing_are_ignored(packed, listing):
    with pytest.warns(ModelWarning, match="files is ignored"):
        result = diff(packed(LABELS), json.dumps({"info": {}, "files": listing}).encode())
    assert result.changes == ()


def test_the_command_shows_a_label_that_moved(packed):
    outcome = modelfmt_cli("diff", packed("cat\ndog"), packed("dog\ncat"))
    assert outcome.code == 1
    assert '2 labels reordered; at 0, "cat" -> "dog"' in outcome.stdout


def test_labels_in_the_info_are_compared_like_a_file_of_them(tmp_path):
    def with_labels(*names):
        path = tmp_path / "".join(names)
        pack([], path, spec={"info": {"name": "net", "labels": list(names)}})
        return path

    old = with_labels("cat", "dog")
    assert diff(old, with_labels("cat", "dog", "owl")).ok
    breaks = [c for c in diff(old, with_labels("dog", "cat")).changes if c.breaking]
    assert [(change.section, change.name) for change in breaks] == [("labels", "info.labels")]
