"""The GGUF reader, against the corpus, the `gguf` package, and files that are wrong on purpose."""

import json
import math
import shutil
import struct

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import modelfmt
from modelfmt.errors import ModelWarning
from tests.http_server import Server
from tests.support import assert_refused, modelfmt_cli, readmodel, report, shared
from tests.vendors import reading
from tests.vendors.builders import gguf as made
from tests.vendors.builders.gguf import Stored, Typed, build
from tests.vendors.test_corpus import listed
from tests.vendors.test_mutation import save
from tests.views.output import headings, page_of, words

CORPUS = {
    name: entry
    for name, entry in listed("corpus-runtimes").items()
    if "/gguf/" in name and "houmo" not in name
}
PACKINGS = {"plain": {}, "shared": {"share": True}, "compressed": {"compress": True}}


def saved(folder, data, name="m.gguf"):
    return save({name: data}, folder)


def written_by_gguf(path, arrays, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_name("tiny")
    for name, (array, type_) in arrays.items():
        writer.add_tensor(name, array, raw_dtype=type_)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def assert_agrees(path, expected):
    context = ["--context", expected["kv_cache"]["context"]] if "kv_cache" in expected else []
    found = report(path, "--all", "--weights", *context)
    weights = [{key: w[key] for key in ("name", "shape", "dtype")} for w in found["weights"]]
    assert (weights, len(weights)) == (expected["weights"], expected["weight_count"])
    info, memory = found["info"], found["mem_usage"]
    assert memory["weights"] == sum(info["bytes_by_dtype"].values()) == expected["weight_bytes"]
    if "architecture" in expected:
        assert info["architecture"] == expected["architecture"]
    assert found["compute"]["parameters"] == sum(math.prod(w["shape"]) for w in weights)
    if context:
        assert expected["kv_cache"].items() <= info["kv_cache"].items()
        assert memory["inout"] == expected["kv_cache"]["bytes"]


@pytest.mark.parametrize("options", PACKINGS.values(), ids=PACKINGS)
@pytest.mark.parametrize("name", CORPUS)
def test_the_corpus_agrees_directly_and_packed(tmp_path, name, options):
    path, expected = shared(name), CORPUS[name]
    assert_agrees(path, expected)
    modelfmt.pack(path, tmp_path / "m", sync=False, **options)
    assert_agrees(tmp_path / "m", expected)
    assert modelfmt.verify(tmp_path / "m").ok
    with modelfmt.open(path) as direct, modelfmt.open(tmp_path / "m") as packed:
        assert direct.model == packed.model
        for weight in direct.weights():
            assert direct.weights().raw(weight) == packed.weights().raw(weight)
    modelfmt.extract(tmp_path / "m", tmp_path / "back")
    names = [path.name, *(each.rpartition("/")[2] for each in expected.get("companions", ()))]
    back = {file.name: file.read_bytes() for file in (tmp_path / "back").iterdir()}
    assert back == {each: path.with_name(each).read_bytes() for each in names}


@pytest.mark.parametrize("name", ["dummy-00001-of-00002", "made_big_endian", "made_deepseek2_mla"])
def test_the_keys_and_bytes_are_those_that_the_gguf_package_reads(name):
    path = shared(f"corpus-runtimes/gguf/{name}.gguf")
    theirs = gguf.GGUFReader(path)
    keys = {key: f.contents() for key, f in theirs.fields.items() if not key.startswith("GGUF.")}
    with modelfmt.open(path) as file:
        assert file.model.info["metadata"] == keys
        for tensor in theirs.tensors:
            assert file.weights().raw(tensor.name) == tensor.data.tobytes()


# Keys.


def test_a_vocabulary_and_any_long_value_are_given_by_their_length():
    keys = {
        "tokenizer.ggml.tokens": ["a", "bc"],
        "words": ["w" * (number % 300) for number in range(3000)],  # longer than several reads
        "numbers": [0.5] * 513,
        "rows": [["x"]] * 513,
        "text": "t" * 200_000,
        "layers": [1] * 512,
        "nested": [[1], [], [2, 3]],
    }
    for order in "<>":
        assert reading.model(build(keys, order=order)).info["metadata"] == keys | {
            "tokenizer.ggml.tokens": {"dtype": "STRING", "length": 2},
            "words": {"dtype": "STRING", "length": 3000},
            "numbers": {"dtype": "FLOAT32", "length": 513},
            "rows": {"dtype": "ARRAY", "length": 513},
            "text": {"length": 200_000},
        }


def test_values_that_json_lacks_become_text_and_survive_packing(tmp_path):
    keys = [("floats", [math.nan, math.inf, -math.inf]), (b"k\xff", b"\xed\xa0\x80!")]
    path = saved(tmp_path, build([*keys, ("largest", Typed(10, 2**64 - 1))]))
    modelfmt.pack(path, tmp_path / "m")
    for each in (path, tmp_path / "m"):
        assert report(each)["info"]["metadata"] == {
            "floats": ["NaN", "Infinity", "-Infinity"],
            "k\\xff": "\\xed\\xa0\\x80!",
            "largest": 2**64 - 1,
        }


def test_a_repeated_key_is_read_with_a_warning():
    found = reading.program(build([("general.architecture", name) for name in ("a", "b")]))
    assert found.submodels[0].model.info["architecture"] == "a"
    assert "repeated key" in found.warnings[0]


@pytest.mark.parametrize("version", [2, 3])
def test_the_stated_alignment_places_the_weights(version):
    tensors = [Stored("a", (3,)), Stored("scalar", ()), Stored("empty", (0, 2))]
    data = build({"general.alignment": 256}, tensors, alignment=256, version=version)
    assert reading.weights(data) == {tensor.name: tensor.payload() for tensor in tensors}


# Weights.


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_weights_have_their_values_in_either_byte_order(tmp_path, order):
    arrays = {t: np.arange(6, dtype=t).reshape(2, 3) for t in ("f2", "f4", "f8", "i1", "i4")}
    path = tmp_path / "m.gguf"
    written_by_gguf(path, {name: (a.copy(), None) for name, a in arrays.items()}, endianess=order)
    modelfmt.pack(path, tmp_path / "m", compress=True)
    for each in (path, tmp_path / "m"):
        with modelfmt.open(each) as file:
            np.testing.assert_equal(dict(file.weights()), arrays)
            np.testing.assert_equal(file.weights().load(), arrays)
        modelfmt.extract(each, tmp_path / "out", weights=True)
        np.testing.assert_equal(load_file(tmp_path / "out/weights.safetensors"), arrays)


def test_an_unknown_type_is_listed_and_bounded_by_the_next_tensor(tmp_path):
    tensors = [
        Stored("new", (64,), 77, bytes(40)),
        Stored("w", (2,)),
        Stored("last", (8,), 4, b"abc"),
    ]
    path = saved(tmp_path, build({}, tensors))
    outcome = readmodel(path, "--all", "--weights")
    assert "'new' and 'last': of an unknown type" in outcome.stderr
    assert outcome.json["info"]["bytes_by_dtype"] == {
        "GGML_TYPE_77": 64,
        "FLOAT32": 8,
        "GGML_TYPE_4": 3,
    }
    assert outcome.json["mem_usage"]["basis"]["weights"] == "estimated"
    assert modelfmt_cli("pack", path, "-o", tmp_path / "m", "--compress").code == 0
    with modelfmt.open(tmp_path / "m") as file:
        assert file.weights().raw("last") == b"abc"


def test_blocks_are_read_raw_and_are_never_written_as_safetensors(tmp_path):
    path, (blocks, norm) = saved(tmp_path, made.language_model()), made.WEIGHTS
    with modelfmt.open(path) as file:
        assert file.weights().raw(blocks.name) == blocks.payload()
        with pytest.raises(modelfmt.UnsupportedFileError, match="Q4_0"):
            file.weights()[blocks.name]
    assert_refused(
        modelfmt_cli("extract", path, "--weights", "-o", tmp_path / "out"), "Q4_0", "raw"
    )
    assert not (tmp_path / "out").exists()
    modelfmt.extract(path, tmp_path / "out", weights=True, names=norm.name)
    assert list(load_file(tmp_path / "out/weights.safetensors")) == [norm.name]


def test_blocks_are_shared_and_compared_and_otherwise_the_file_stays_whole(tmp_path):
    common, size = Stored("common", (4096, 256), made.Q8_0), 4096 * 8 * 34
    a, b = (
        saved(tmp_path, build({}, [common, Stored("own", (32,), made.Q4_0, fill * 18)]), name)
        for name, fill in (("a.gguf", b"a"), ("b.gguf", b"b"))
    )
    modelfmt.pack([a, b], tmp_path / "shared", share=True)
    assert size < (tmp_path / "shared").stat().st_size < 1.2 * size
    changes = json.dumps(modelfmt.diff(a, b).to_json())
    assert ("own" in changes, "common" in changes) == (True, False)
    modelfmt.pack(a, tmp_path / "whole")
    [file] = report(tmp_path / "whole", "--files")["files"]
    assert (tmp_path / "whole").read_bytes()[file["offset"] :][: file["size"]] == a.read_bytes()


def test_policies_see_blocks_as_quantization_and_count_parameters():
    def failures(data, **policy):
        return [each.message for each in modelfmt.check(data, policy=policy).files[0].failures]

    blocks, floats = made.language_model(), build({}, made.WEIGHTS[1:])
    assert not failures(blocks, quantized=True, max_parameters=32 * 64 + 64)
    assert failures(blocks, max_parameters=32 * 64)
    assert failures(floats, quantized=True) == ["the model is not quantized"]
    assert "cannot tell" in failures(made.houmo(), quantized=False)[0]
    assert "does not state its operators" in failures(blocks, forbidden_ops=["IF"])[0]


# Split models.


def test_a_model_that_the_gguf_package_split_is_the_same_from_any_part(tmp_path):
    arrays = {f"w{index}": np.full(4, index, np.float32) for index in range(5)}
    typed = {name: (array, None) for name, array in arrays.items()}
    written_by_gguf(tmp_path / "m.gguf", typed, split_max_tensors=2, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 4
    for part in parts:
        with modelfmt.open(part) as file:
            assert file.model.info["model_name"] == "tiny"
            assert list(file.weights()) == list(arrays)
            np.testing.assert_equal(dict(file.weights()), arrays)
    modelfmt.pack(parts[2], tmp_path / "packed")
    modelfmt.extract(tmp_path / "packed", tmp_path / "back")
    assert all((tmp_path / "back" / p.name).read_bytes() == p.read_bytes() for p in parts)


FIRST, SECOND = made.bundles()["split"]


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (None, [SECOND, "missing"]),
        (made.bundles()["split"][SECOND][:-9], [SECOND, "truncated"]),
        (made.bundles()["split"][FIRST], [SECOND, "is not part 2"]),
        (made.split({}, [], made.WEIGHTS[:1])[SECOND], [SECOND, "is not part 2"]),
        (made.split({}, made.WEIGHTS[1:], made.WEIGHTS[:1])[SECOND], ["several tensors named"]),
        (made.split({}, [], made.WEIGHTS)[SECOND], ["several tensors named"]),
        (made.split({}, made.WEIGHTS, [])[SECOND], ["hold 1 tensor", "state 2"]),
        (b"<html>Not found</html>", [SECOND, "HTML"]),
    ],
    ids=range(8),
)
def test_a_part_that_is_missing_or_wrong_is_named(tmp_path, second, words):
    first = save(made.bundles()["split"], tmp_path)
    (tmp_path / SECOND).unlink()
    if second:
        (tmp_path / SECOND).write_bytes(second)
    assert_refused(readmodel(first), *words)


def test_a_renamed_part_is_refused_but_a_spec_still_wraps_it(tmp_path):
    path = saved(tmp_path, made.bundles()["split"][FIRST])
    assert_refused(readmodel(path), "NAME-00001-of-00002.gguf")
    with pytest.warns(ModelWarning, match="wrapped as it is"):
        modelfmt.pack(path, tmp_path / "m", spec={"info": {"target": "board"}})
    assert report(tmp_path / "m")["info"]["target"] == "board"


def test_a_server_is_asked_only_a_few_times_for_a_large_vocabulary(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    keys = made.model_keys() | {"tokenizer.ggml.tokens": ["t" * 100] * 50_000}
    files = made.split(keys, [Stored("large", (1 << 22,))], made.WEIGHTS[:1])
    with Server() as server:
        urls = [server.add(name, data) for name, data in files.items()]
        assert report(urls[0], "--all")["compute"]["parameters"] == 32 * 64 + (1 << 22)
    assert len(server.requests) <= 8
    assert server.body_bytes < 10 << 20  # The header has 5 MiB, and the weights 16 more.


# Houmo.


@pytest.mark.parametrize("options", PACKINGS.values(), ids=PACKINGS)
def test_houmos_programs_are_files_and_not_weights(tmp_path, options):
    path = shared("corpus-runtimes/gguf/made_houmo_standin.gguf")
    files = {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}
    modelfmt.pack(path, tmp_path / "m", **options)
    for each in (path, tmp_path / "m"):
        found = report(each, "--all", "--weights")
        stated = {"target": "xh2", "core_num": 2, "batch_num": 1, "context_length": 8192}
        assert stated.items() <= found["info"].items()
        assert (found["weights"], found["mem_usage"]["weights"]) == ([], None)
        assert not {"compute", "kv_cache"} & {*found, *found["info"]}
        assert [file["name"] for file in found["files"]] == [path.name, *files]
        modelfmt.extract(each, tmp_path / "out")
        back = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
        assert back == files | {path.name: path.read_bytes()}
        shutil.rmtree(tmp_path / "out")


@pytest.mark.parametrize(
    ("info", "warning"),
    [
        (None, ""),
        ("{", "not a JSON object"),
        ("[]", "not a JSON object"),
        (made.HMM_INFO | {"version": "", "context_length": 0}, "only guesses"),
    ],
)
def test_houmos_target_is_unknown_unless_its_converter_read_it(info, warning):
    found = reading.program(made.houmo(info=info))
    assert not {"target", "core_num"} & found.submodels[0].model.info.keys()
    assert (warning in "".join(found.warnings), len(found.members)) == (True, 3)


@pytest.mark.parametrize("names", [["../a.hmm"], ["/a.hmm"], ["a.hmm", "A.hmm"], ["a", "a/b"]])
def test_a_file_of_houmos_that_could_not_be_extracted_safely_is_refused(tmp_path, names):
    path = saved(tmp_path, made.houmo(dict.fromkeys(names, b"x")))
    assert_refused(modelfmt_cli("extract", path, "-o", tmp_path / "out"), names[-1])


# Bad input.


def after_counts(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


def array_of(type_, length):
    return after_counts(0, 1, struct.pack("<Q1sIIQ", 1, b"k", 9, type_, length))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (build(version=1), "version 1"),
        (build(version=4, order=">"), "version 4"),
        (made.language_model()[:-1], "truncated"),
        (after_counts(1 << 60, 0), "truncated"),
        (after_counts(0, 1 << 60), "truncated"),
        (after_counts(1 << 19, 0, bytes(1 << 19)), "limit"),
        (after_counts(0, 1 << 19, bytes(1 << 19)), "limit"),
        (after_counts(0, 1, struct.pack("<Q", 1 << 40)), "the name at offset"),
        (array_of(8, 1 << 60), "truncated"),
        (array_of(8, 600) + b"\xff" * 4800, "truncated"),
        (array_of(4, 1 << 62), "truncated"),
        (array_of(13, 0), "unknown type 13"),
        (build({"k": [[[[[[[[[1]]]]]]]]]}), "nest"),
        (build({"general.alignment": 0}), "alignment"),
        (build({}, [Stored("w", (1,) * 33)]), "33 dimensions"),
        (build({}, [Stored("w", (1 << 40, 1 << 40), data=b"")]), "impossible shape"),
        (build({}, [Stored("w", (32, 3), made.Q4_0)]), "not whole blocks"),
        (build({}, [Stored("w", (16,)), Stored("v", (1,), offset=32)]), "overlaps"),
        (build({}, [Stored("w", (1,))] * 2), "several tensors named 'w'"),
    ],
    ids=range(19),
)
def test_a_bad_file_is_refused_with_its_name_and_the_reason(tmp_path, data, reason):
    assert_refused(readmodel(saved(tmp_path, data)), "m.gguf", reason)


# The views.


def test_the_views_are_short_and_say_which_context_they_count(tmp_path):
    keys = made.model_keys() | {"tokenizer.chat_template": "{{ message }}\n" * 100}
    path = saved(tmp_path, build(keys, made.WEIGHTS))
    modelfmt.pack(path, tmp_path / "m")
    for each in (path, tmp_path / "m"):
        text = words(each)
        assert "KV cache 256.0 KiB (for 1,024 tokens, the file's context length" in text
        assert "Q4_0" in text
        assert not [word for word in ("Input", "message", "Warning", "groups") if word in text]
    assert "message" in words(path, "--info")
    assert "for 512 tokens, as --context asked" in words(path, "--context", 512)
    page = page_of(path, tmp_path).read_text()
    assert ("context length" in page, "Inputs and outputs" in page) == (True, False)


def test_the_view_of_houmos_file_lists_its_programs(tmp_path):
    path = saved(tmp_path, made.houmo())
    assert "Inputs" not in headings(path)
    assert all(word in words(path) for word in ("Target xh2", "prefill.hmm", "decoder.hmm"))
