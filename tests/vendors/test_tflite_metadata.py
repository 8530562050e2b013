"""TFLite Metadata: what is read from it, and how photos, labels, specs and `diff` then behave."""

import json
import math
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import modelfmt
from modelfmt import Preprocess, buffers
from modelfmt.loading.detection import open_store
from modelfmt.runtime.program import open_runnable
from tests.support import assert_refused, modelfmt_cli, report, shared
from tests.vendors.builders import tflite
from tests.vendors.builders.flat import build, scalar, vector
from tests.vendors.builders.tflite import (
    FLOAT32,
    INT8,
    SCORE_LABELS,
    UINT8,
    VALUE_LABELS,
    VOCABULARY,
    archive,
    authors_metadata,
    image_entry,
    output_entry,
    pixel_classifier,
    quant,
)
from tests.vendors.reading import model, program
from tests.vendors.test_corpus import assert_agrees, listed

EXPECTED = {name: each for name, each in listed("corpus-runtimes").items() if "metadata/" in name}
PIXEL = np.array([[[10, 200, 90]]], np.uint8)
CENTERED = image_entry([127.5], [127.5])
each_packing = pytest.mark.parametrize("compress", [False, True])


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(PIXEL).save(tmp_path / "green.png")
    return tmp_path / "green.png"


def saved(folder, data, name="m.tflite"):
    (folder / name).write_bytes(data)
    return folder / name


def as_release_1_0_packed(path, output, *, compress=False, **changes):
    """It read no metadata, so the model has only what a spec gave it."""
    read = model(path.read_bytes())
    info = {key: read.info[key] for key in read.info.keys() - {"metadata", "preprocess_from"}}
    with modelfmt.Writer(output, compress=compress, sync=False) as writer:
        writer.add(
            replace(read, **{"info": info, "preprocess": {}} | changes), files={path.name: path}
        )
    return output


def run(*arguments, warning=""):
    outcome = modelfmt_cli("run", *arguments, "--json")
    assert outcome.code == 0, outcome.stderr
    assert warning in outcome.stderr
    assert len(outcome.stderr.splitlines()) == bool(warning), outcome.stderr
    return outcome.json["outputs"]


def best_labels(*arguments, **options):
    return [output["top"] and output["top"][0]["label"] for output in run(*arguments, **options)]


# Reading


@each_packing
@pytest.mark.parametrize("name", EXPECTED)
def test_real_files_directly_and_packed(tmp_path, name, compress):
    path, expected = shared(name), EXPECTED[name]
    stated = expected["metadata"]
    modelfmt.pack(path, tmp_path / "m", compress=compress, sync=False)
    for found in (report("--all", each) for each in (path, tmp_path / "m")):
        assert_agrees(found, expected)
        assert {row["op"]: row["count"] for row in found["operators"]} == expected["operators"]
        metadata = found["info"]["metadata"]
        for key in ("name", "version", "author", "license", "min_parser_version"):
            assert metadata.get(key) == (stated.get(key) or None)
        files = metadata.get("associated_files", [])
        assert [file["name"] for file in files] == stated["files"]
        for side in ("input", "output"):
            for tensor, wanted in zip(found[side], stated[side], strict=True):
                facts = metadata.get(side, {}).get(tensor["name"], {})
                assert facts.get("name") == wanted.get("name")
                own = [(f["name"], f["type"]) for f in files if f.get(side) == tensor["name"]]
                assert own == [(each["file"], each["type"]) for each in wanted.get("labels", [])]
                if "mean" in wanted:
                    step = found["preprocess"][tensor["name"]]
                    assert step["color"] == wanted["color_space"]
                    assert step["mean"] == facts["mean"] == pytest.approx(wanted["mean"])
                    assert 1 / np.array(step["scale"]) == pytest.approx(wanted["std"])
                    assert facts["std"] == pytest.approx(wanted["std"])
    modelfmt.extract(tmp_path / "m", tmp_path / "back")
    assert [file.read_bytes() for file in (tmp_path / "back").iterdir()] == [path.read_bytes()]


def test_the_facts_leave_the_models_own_name_alone():
    found = model(tflite.with_authors_metadata())
    assert found.name == "main"
    assert json.loads(json.dumps(found.info["metadata"], default=dict)) == {
        "name": "Pets",
        "version": "v2",
        "license": "MIT",
        "input": {"image": {"name": "photo", "content": "image", "mean": [1, 2, 3], "std": [2]}},
        "output": {"y0": {"name": "probability"}},
        "associated_files": [
            {"name": "names", "type": "TENSOR_AXIS_LABELS", "locale": "en", "output": "y0"}
        ],
    }
    step = Preprocess(color="RGB", mean=[1, 2, 3], scale=[0.5], size=[6, 8], compiled_in=False)
    assert found.preprocess == {"image": step}


def test_audio_and_boxes():
    audio = {3: {0: scalar("B", 4), 1: {0: scalar("I", 16000), 1: scalar("I", 1)}}, 4: CENTERED[4]}
    boxes = {3: {0: scalar("B", 3), 1: {0: vector("I", [1, 0, 3, 2]), 1: scalar("b", 1)}}}
    found = model(pixel_classifier(authors_metadata([audio], [boxes])))
    assert found.info["metadata"]["input"]["image"]["sample_rate"] == 16000
    assert found.info["metadata"]["output"]["y0"] == {
        "content": "bounding_box",
        "index": [1, 0, 3, 2],
        "type": "BOUNDARIES",
        "coordinate_type": "RATIO",
    }
    assert not found.preprocess


def test_each_signature_gets_its_own_subgraphs_entry():
    graph = tflite.subgraph([tflite.tensor("x", [1, 2, 2, 3], FLOAT32)], [0], [0])
    metadata = authors_metadata(slots={3: [{2: [image_entry([n], [1])]} for n in (1, 2)]})
    signatures = [tflite.signature(key, index) for key, index in (("b", 1), ("a", 0), ("c", 2))]
    data = tflite.model([graph] * 3, signatures=signatures, metadata={"TFLITE_METADATA": metadata})
    means = {
        found.name: [step.mean for step in found.preprocess.values()]
        for found, *_ in program(data).submodels
    }
    assert means == {"b": [(2,)], "a": [(1,)], "c": []}


@pytest.mark.parametrize(
    ("metadata", "warning"),
    [
        (build({}, b"M001"), None),
        (authors_metadata(), None),
        (authors_metadata([{}], [{}]), None),
        (authors_metadata([image_entry()]), None),  # floats may run to 1 or to 255
        (b"abc", "cannot be read"),
        (authors_metadata([CENTERED]).replace(b"M001", b"M002"), "cannot be read"),
        (authors_metadata([CENTERED])[:-20], "cannot be read"),
        (authors_metadata([CENTERED] * 2), "it describes 2 and the model has 1"),
        (authors_metadata([image_entry([0], [0])]), "normalization"),
        (authors_metadata([image_entry([0], None)]), "normalization"),
        (authors_metadata([image_entry([math.nan], [1])]), "normalization"),
        (authors_metadata([image_entry([1, 2], [1])]), "expected 1 or 3 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_partial_or_damaged_metadata_states_no_preprocessing(tmp_path, metadata, warning):
    data = pixel_classifier(metadata)
    assert [warning in each for each in program(data).warnings] == ([True] if warning else [])
    assert "preprocess" not in report("--all", saved(tmp_path, data))


def test_no_damage_to_the_metadata_makes_the_file_unreadable():
    metadata = authors_metadata([CENTERED], [output_entry(("names", SCORE_LABELS, "en"))])
    expected = model(pixel_classifier(None))
    for position in range(len(metadata)):
        for byte in (b"\0", b"\x7f", b"\xff"):
            found = model(pixel_classifier(metadata[:position] + byte + metadata[position + 1 :]))
            assert (found.name, found.inputs) == (expected.name, expected.inputs)


# Photos


@pytest.mark.parametrize(
    ("dtype", "scaling", "entry", "expected"),
    [
        (FLOAT32, None, image_entry([10, 100, 0], [1, 4, 2]), [0, 25, 45]),
        (UINT8, quant([1 / 127], [128]), image_entry([0], [1]), [10, 200, 90]),
        (UINT8, quant([1 / 64], [100]), CENTERED, [10, 200, 90]),
        (UINT8, None, image_entry(), [10, 200, 90]),
        (INT8, quant([1 / 255], [-128]), image_entry([0], [255]), [-118, 72, -38]),
        (INT8, quant([1 / 64], [0]), image_entry([128], [128]), [-59, 36, -19]),
    ],
)
def test_uint8_takes_the_pixels_and_other_types_are_normalized(dtype, scaling, entry, expected):
    found = model(pixel_classifier(authors_metadata([entry]), dtype, scaling))
    assert buffers.prepare(found, PIXEL)["image"].ravel().tolist() == expected


@pytest.mark.parametrize(
    ("name", "size", "mean", "std"),
    [
        ("automl_labeler_model", 224, None, None),
        ("made_per_channel", 32, [125.3, 123, 113.9], [63, 62.1, 66.7]),
    ],
)
def test_real_classifiers_agree_with_litert_fed_by_hand(tmp_path, name, size, mean, std):
    from ai_edge_litert.interpreter import Interpreter

    path = shared(f"corpus-runtimes/tflite-metadata/{name}.tflite")
    photo = shared("corpus/images/gb82_flowers.jpg")
    with Image.open(photo) as image:
        pixels = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))[None]
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    interpreter.set_tensor(
        interpreter.get_input_details()[0]["index"],
        pixels if mean is None else np.float32((pixels - mean) / std),
    )
    interpreter.invoke()
    (details,) = interpreter.get_output_details()
    scores = interpreter.get_tensor(details["index"]) * (details["quantization"][0] or 1)
    with zipfile.ZipFile(path) as files:
        label = files.read("labels.txt").decode().split()[scores.argmax()]
    modelfmt.pack(path, tmp_path / "m", compress=True, sync=False)
    for file in (path, tmp_path / "m"):
        (output,) = run(file, photo)
        assert output["values"] == pytest.approx(scores, abs=1e-4)
        assert output["top"][0]["label"] == label


# Labels


def labelled(folder, entries, files):
    metadata = authors_metadata([CENTERED], entries)
    ending = b"" if files is None else archive(files)
    return saved(folder, pixel_classifier(metadata, outputs=len(entries)) + ending)


def test_labels_go_to_the_output_that_names_them(tmp_path, photo):
    entries = [
        output_entry(),
        output_entry(("b.map", SCORE_LABELS)),
        output_entry(("a.txt", SCORE_LABELS)),
        output_entry(("labels.txt", VALUE_LABELS)),
    ]
    path = labelled(
        tmp_path, entries, {"labels.txt": "1\n2\n3", "a.txt": "r\ng\nb", "b.map": "R\nG\nB"}
    )
    old = as_release_1_0_packed(path, tmp_path / "old", compress=True)
    assert best_labels(path, photo) == best_labels(old, photo) == [None, "G", "g", None]


def test_the_first_locale_is_the_default(tmp_path, photo):
    files = [(f"{locale}.txt", SCORE_LABELS, locale) for locale in ("en", "fr", "de")]
    texts = {"fr.txt": "rouge\nvert\nbleu", "en.txt": "red\ngreen\nblue"}
    path = labelled(tmp_path, [output_entry(*files)], texts)
    assert best_labels(path, photo) == ["green"]
    assert best_labels(path, photo, "--labels", "fr") == ["vert"]
    assert best_labels(path, photo, "--labels", saved(tmp_path, b"x\ny\nz", "own.txt")) == ["y"]
    assert_refused(modelfmt_cli("run", path, photo, "--labels", "de"), "not in the file", code=2)


@pytest.mark.parametrize("files", [None, {}], ids=["lost", "empty"])
def test_labels_that_are_gone_are_warned_of_unless_others_are_given(tmp_path, photo, files):
    path = labelled(tmp_path, [output_entry(("names", SCORE_LABELS))], files)
    assert best_labels(path, photo, warning="'names', which is not in the file") == [None]
    modelfmt.pack(path, tmp_path / "m", attach=saved(tmp_path, b"x\ny\nz", "labels.txt"))
    assert best_labels(tmp_path / "m", photo) == ["y"]


def test_labels_of_another_count_are_warned_of(tmp_path, photo):
    entries = [output_entry(), output_entry(("names", SCORE_LABELS))]
    path = labelled(tmp_path, entries, {"names": "a\nb"})
    assert best_labels(path, photo, warning="names has 2 labels and output 'y1'") == [None, None]


def test_a_text_that_the_metadata_does_not_explain_may_hold_labels(tmp_path, photo):
    entries, files = [output_entry(("vocab.txt", VOCABULARY))], {"vocab.txt": "a\nb\nc"}
    assert best_labels(labelled(tmp_path, entries, files), photo) == [None]
    assert best_labels(labelled(tmp_path, entries, files | {"x.txt": "r\ng\nb"}), photo) == ["g"]


def test_diff_compares_the_labels_that_the_metadata_names(tmp_path):
    entries = [output_entry(("names", SCORE_LABELS))]
    path = labelled(tmp_path, entries, {"names": "r\ng\nb"})
    old = as_release_1_0_packed(path, tmp_path / "old", compress=True)
    changes = modelfmt.diff(old, labelled(tmp_path, entries, {"names": "g\nr\nb"})).breaking
    assert [(change.section, change.kind) for change in changes] == [("labels", "reordered")]


# Specs, and what release 1.0 wrote

HALVED = {"preprocess": {"image": {"color": "BGR", "scale": [0.5]}}}


@pytest.fixture
def quantized(tmp_path):
    metadata = authors_metadata([CENTERED])
    return saved(tmp_path, pixel_classifier(metadata, UINT8, quant([1], [0])))


def test_a_spec_replaces_the_metadatas_preprocessing_whole(tmp_path, quantized, photo):
    def pixels(path):
        with modelfmt.open(path) as file:
            return buffers.prepare(file.models["main"], PIXEL)["image"].ravel().tolist()

    assert run(quantized, photo, "--spec", json.dumps(HALVED))[0]["values"] == [[45, 100, 5]]
    modelfmt.pack(quantized, packed := tmp_path / "packed", spec=HALVED)
    modelfmt.pack(quantized, edited := tmp_path / "edited")
    spec = saved(tmp_path, json.dumps(HALVED).encode(), "spec.json")
    assert modelfmt_cli("edit", edited, "--spec", spec).code == 0
    assert pixels(packed) == pixels(edited) == [45, 100, 5]
    # It is now the user's, so a further spec adds to it.
    modelfmt.pack(packed, packed, spec={"preprocess": {"image": {"mean": [10]}}})
    assert pixels(packed) == [40, 95, 0]


def test_other_specs_and_the_files_own_report_keep_it(tmp_path, quantized):
    expected = report("--all", quantized)
    for spec in (expected, {"info": {"format": "tflite"}}, {"preprocess": {}}):
        modelfmt.pack(quantized, tmp_path / "m", spec=spec)
        found = report("--all", tmp_path / "m")
        assert (found["info"], found["preprocess"]) == (expected["info"], expected["preprocess"])


@pytest.mark.parametrize("steps", [{}, {"image": Preprocess(color="BGR", mean=[0], scale=[0.5])}])
def test_newly_read_facts_break_nothing(tmp_path, quantized, steps):
    old = as_release_1_0_packed(quantized, tmp_path / "old", preprocess=steps)
    old_report = {key: value for key, value in report("--all", old).items() if key != "files"}
    for path in (old, saved(tmp_path, json.dumps(old_report).encode(), "old.json")):
        assert modelfmt.diff(path, quantized).changes == ()
        assert modelfmt.diff(quantized, path).changes == ()


def test_every_command_gets_the_preprocessing_that_release_1_0_did_not_store(tmp_path, quantized):
    old = as_release_1_0_packed(quantized, tmp_path / "old")
    with open_store(old) as store, open_runnable(store, "main") as runnable:
        assert runnable.model.preprocess == model(quantized.read_bytes()).preprocess != {}


def test_another_programs_preprocessing_does_break(tmp_path, quantized):
    steps = {"image": Preprocess(mean=[0])}
    plain = saved(tmp_path, pixel_classifier(None, UINT8, quant([1], [0])), "plain.tflite")
    old = as_release_1_0_packed(plain, tmp_path / "old", preprocess=steps)
    assert [change.key for change in modelfmt.diff(old, quantized).breaking] == ["mean"]
