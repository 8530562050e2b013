"""A model held as a C array, against `xxd`, a C++ compiler, and the same model as a binary file."""

import random
import shutil
import subprocess

import pytest

import modelfmt
from modelfmt import DamagedFileError, ModelWarning, UnsupportedFileError
from modelfmt.errors import UnknownFormatError
from modelfmt.vendors.registry import FORMATS
from modelfmt.wire import text
from modelfmt.wire.c_source import byte_arrays
from tests.support import (
    FIXTURES,
    assert_refused,
    in_capped_process,
    modelfmt_cli,
    readmodel,
    report,
    tool,
)
from tests.vendors.builders import ncnn
from tests.vendors.builders.c_array import hexadecimal, in_words, styles, xxd
from tests.vendors.test_mutation import mutate_all, samples, save

TFLITE, ONNX = FIXTURES / "colors.tflite", FIXTURES / "colors.onnx"
MODEL = TFLITE.read_bytes()
STYLES = styles(MODEL)
EVERYTHING = ("--all", "--weights", "--layers")


@pytest.fixture
def saved(tmp_path):
    return lambda source: save({"model.cc": source.encode()}, tmp_path)


def contents(location):
    with modelfmt.open(location) as file:
        return {name: bytes(stored.read()) for name, stored in file.files().items()}


# Decoding


@pytest.mark.parametrize("style", STYLES)
def test_each_style_gives_the_models_bytes(style):
    assert contents(STYLES[style].encode()) == {"g_model.tflite": MODEL}


def test_each_style_gives_what_the_compiler_makes_of_it(tmp_path):
    data = bytes(range(256)) + bytes(random.Random(1).choices(b"\\\"'?/*,}\n\0\1a0x", k=2000))
    sources = styles(data).values()
    program = "#include <array>\n#include <cstdint>\n#include <cstdio>\n"
    program += "".join(f"namespace n{i} {{\n{source}\n}}\n" for i, source in enumerate(sources))
    calls = (f"fwrite(&n{i}::g_model[0], 1, {len(data)}, stdout);" for i in range(len(sources)))
    (tmp_path / "m.cc").write_text(f"{program}int main() {{ {''.join(calls)} }}", "utf-8")
    subprocess.run([tool("g++"), "-std=c++17", "-w", "m.cc", "-o", "m"], cwd=tmp_path, check=True)
    compiled = subprocess.run([tmp_path / "m"], capture_output=True, check=True).stdout
    ours = [array for array in byte_arrays(program, "") if array.name == "g_model"]
    assert [array.problem for array in ours] == [None] * len(sources)
    assert b"".join(array.data for array in ours) == compiled == data * len(sources)


@pytest.mark.parametrize("flags", [[], ["-u"], ["-C"], ["-c", "1"], ["-c", "256"]], ids=" ".join)
def test_what_xxd_writes(tmp_path, flags):
    line = [tool("xxd"), "-i", *flags]
    named = subprocess.check_output([*line, TFLITE.name], cwd=FIXTURES)
    assert contents(named) == {"COLORS.tflite" if "-C" in flags else "colors.tflite": MODEL}
    bare = save({"colors.inc": subprocess.check_output(line, input=MODEL)}, tmp_path)
    assert contents(bare) == {"colors.tflite": MODEL}


def test_an_array_of_several_chunks():
    data = random.Random(2).randbytes(400_000)
    assert [array.data for array in byte_arrays(xxd("big", data), "")] == [data]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "gbk"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_source_saved_otherwise(encoding, newline):
    source = ("// 模型数据\n" + STYLES["string"]).replace("\n", newline).encode(encoding)
    assert contents(source) == {"g_model.tflite": MODEL}


def test_a_length_that_is_filled_in_at_run_time_is_no_statement():
    source = STYLES["signed"] + "\nunsigned g_model_size = 0;"
    assert contents(source.encode()) == {"g_model.tflite": MODEL}


def test_a_constant_of_a_like_name_may_mean_something_else():
    source = "const int g_model_size = 96;\n" + STYLES["xxd"]
    assert contents(source.encode()) == {"g_model.tflite": MODEL}


@pytest.mark.parametrize("opening", ["#warning don't edit\nchar", "std::vector<uint8_t>"])
def test_other_openings(opening):
    source = f"{opening} m = {{{hexadecimal(MODEL)}}};"
    assert contents(source.encode()) == {"m.tflite": MODEL}


def test_32_bit_words_are_little_endian(saved):
    padded = MODEL + bytes(-len(MODEL) % 4)
    source = in_words("_k7", padded)
    assert contents(source.encode()) == {"_k7.tflite": padded}
    assert_refused(readmodel(saved(source[:2000])), "array '_k7' is truncated")
    assert_refused(readmodel(saved(source.replace("\n};", ", 1};"))), "'1', which is not a word")


def test_a_zero_that_ends_a_text_need_not_be_counted():
    param = ncnn.samples()["text.param"]
    source = xxd("m", param + b"\0").replace(f"= {len(param) + 1};", f"= {len(param)};")
    assert contents(source.encode()) == {"m.param": param}


@pytest.mark.filterwarnings("ignore::modelfmt.ModelWarning")
@pytest.mark.parametrize("name", [f.name for f in FORMATS if f.has_reader and f.magic != ()])
def test_any_format_reads_as_its_binary_does(name):
    singles = [files for files in samples(name).values() if len(files) == 1]
    data = max((data for files in singles for data in files.values()), key=len)
    with modelfmt.open(data) as binary, modelfmt.open(xxd("model", data).encode()) as source:
        assert (source.format, dict(source.models)) == (binary.format, dict(binary.models))


def test_ncnn2mems_header_has_the_weights_in_another_array(tmp_path, saved):
    files = {"net.param.bin": ncnn.binary_param(*ncnn.CLASSIFIER), "net.bin": ncnn.CLASSIFIER_BIN}
    source = "".join(xxd(name.replace(".", "_"), data) for name, data in files.items())
    assert report(*EVERYTHING, saved(source)) == report(*EVERYTHING, save(files, tmp_path / "b"))
    assert contents(modelfmt.pack(saved(source), tmp_path / "m").file) == files
    assert_refused(readmodel(saved(source[:-500])), "model.cc", "array 'net_bin' is truncated")
    assert_refused(readmodel(saved(source + xxd("net_bin", b"1"))), "any of the arrays 'net_bin'")


# Commands


def test_the_commands_treat_it_as_the_binary(tmp_path, saved):
    path = saved(xxd("colors_tflite", MODEL))
    assert report(*EVERYTHING, path) == report(*EVERYTHING, TFLITE)
    assert modelfmt_cli("diff", TFLITE, path).code == 0
    assert modelfmt.verify(path).ok
    (extracted,) = modelfmt.extract(path, tmp_path).files
    assert extracted == str(tmp_path / "colors.tflite")
    assert (tmp_path / "colors.tflite").read_bytes() == MODEL
    for name, source in (("a", path), ("b", TFLITE)):
        modelfmt.pack(source, tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_it_runs(saved):
    photo, spec = next((FIXTURES / "photos").iterdir()), FIXTURES / "colors.json"
    ours, theirs = (
        modelfmt_cli("run", path, photo, "--spec", spec) for path in (saved(STYLES["xxd"]), TFLITE)
    )
    assert (ours.code, ours.stdout) == (0, theirs.stdout)


def test_a_container_is_read_but_neither_edited_nor_packed_onto(tmp_path, saved):
    modelfmt.pack(TFLITE, container := tmp_path / "packed")
    path = saved(source := xxd("g_packed", container.read_bytes()))
    assert report(*EVERYTHING, path) == report(*EVERYTHING, container)
    assert modelfmt.verify(path).checked == "every byte"
    assert_refused(modelfmt_cli("edit", path, "--set", "a=b"), "only a container can be edited")
    assert_refused(modelfmt_cli("pack", path, "-o", path), "one of the inputs", code=2)
    assert path.read_text() == source


def test_the_source_is_never_overwritten(tmp_path, saved):
    path = saved(STYLES["xxd"])
    assert_refused(modelfmt_cli("pack", path, "-o", path), "one of the inputs", code=2)
    same_name = shutil.copy(path, tmp_path / "g_model.tflite")
    assert_refused(modelfmt_cli("extract", same_name, "-o", tmp_path), "is being read", code=2)
    assert path.read_text() == same_name.read_text() == STYLES["xxd"]


def test_a_spec_that_stands_alone_wraps_the_text_as_release_1_0_did(tmp_path, saved):
    spec = {"info": {"name": "x"}, "input": [{"name": "in", "dtype": "INT8", "shape": [4]}]}
    for source in (STYLES["xxd"], STYLES["xxd"][:999]):
        with pytest.warns(ModelWarning, match="its text is wrapped as it is"):
            packed = modelfmt.pack(saved(source), tmp_path / "m", spec=spec).file
        assert contents(packed) == {"model.cc": source.encode()}
        assert report("--input", packed)["input"][0]["name"] == "in"


def test_a_spec_that_only_adds_to_the_model_is_packed_with_it(tmp_path, saved):
    for name, source in (("a", saved(xxd("colors_tflite", MODEL))), ("b", TFLITE)):
        modelfmt.pack(source, tmp_path / name, spec=FIXTURES / "colors.json")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_no_output_replaces_source_that_holds_a_model(saved):
    path = saved(STYLES["xxd"])
    assert_refused(modelfmt_cli("pack", ONNX, "-o", path), "a model as a C array", code=2)
    assert_refused(readmodel(ONNX, "--html", path), "looks like a model", code=2)
    assert path.read_text() == STYLES["xxd"]


def test_a_folder_of_source_lists_the_files_that_hold_models(tmp_path, saved):
    saved(STYLES["micro"])
    save({"main.cc": b"int main() {}", "model.h": b"extern const char g_model[];"}, tmp_path)
    (line,) = readmodel(tmp_path).stdout.splitlines()
    assert "model.cc" in line


# Several models


@pytest.mark.filterwarnings("ignore:.*each hold a model")
def test_several_arrays_are_several_models(tmp_path, saved):
    image = xxd("g_image", bytes(range(200)))
    path = saved(xxd("g_small", MODEL) + image + xxd("large_onnx", ONNX.read_bytes()))
    packed = modelfmt.pack(path, tmp_path / "m", compress=True).file
    for location in (path, packed):
        assert contents(location) == {"g_small.tflite": MODEL, "large.onnx": ONNX.read_bytes()}
        assert list(report("--all", location)["models"]) == ["g_small", "large_onnx"]
        assert modelfmt.verify(location).ok
        for model, binary in (("g_small", TFLITE), ("large_onnx", ONNX)):
            sections = ("--input", "--operators", "--weights")
            ours, theirs = report(*sections, "--model", model, location), report(*sections, binary)
            assert all(ours[key] == theirs[key] for key in ("input", "operators", "weights"))
    assert readmodel(path, "--html", tmp_path / "page.html").code == 0


def test_arrays_of_one_name_in_two_branches_are_both_listed():
    other = min(samples("tflite").values(), key=len).popitem()[1]
    source = f"#if SMALL\n{xxd('g_model', MODEL)}#else\n{xxd('g_model', other)}#endif\n"
    with pytest.warns(ModelWarning, match="'g_model' and 'g_model#1' each hold a model"):
        found = contents(source.encode())
    assert found == {"g_model.tflite": MODEL, "g_model#1.tflite": other}


def test_a_container_beside_another_model_is_refused(tmp_path):
    modelfmt.pack(TFLITE, tmp_path / "m")
    with pytest.raises(UnsupportedFileError, match="container beside other models"):
        modelfmt.open((xxd("a", MODEL) + xxd("b", (tmp_path / "m").read_bytes())).encode())


# Bad input


@pytest.mark.parametrize("style", STYLES)
def test_a_cut_array_is_truncated(saved, style):
    source = STYLES[style]
    middle = len(source) * 4 // 5
    for length in range(middle, middle + 12):
        path = saved(source[:length])
        with pytest.raises(DamagedFileError, match="array 'g_model' is truncated") as caught:
            modelfmt.open(path)
        assert caught.value.file == str(path)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (STYLES["xxd"].replace(f"= {len(MODEL)};", f"= {len(MODEL) - 1};"), "g_model_len says"),
        (STYLES["micro"].replace(f"= {len(MODEL)};", "= 0x100;"), "but g_model_size says 256"),
        (STYLES["arduino"].replace(f"({len(MODEL)}u)", "99"), "but G_MODEL_LEN says 99"),
        (STYLES["xxd"].replace("[]", "[99999]"), "but its declaration says 99999"),
        (xxd("m", MODEL[:24]).replace("= 24", "= 900"), "has 24 bytes, but m_len says 900"),
        (STYLES["xxd"].replace("\n};", ", 0x100};"), "'0x100', which is not a byte"),
        (STYLES["xxd"].replace("\n};", ", ...};"), f"not a byte, after {len(MODEL)} bytes"),
        (STYLES["xxd"].replace("\n};", ", 1 2};"), "'1 2', which is not a byte"),
        (STYLES["escapes"].replace('"};', '" "\\x100"};'), "which is not a byte"),
        (xxd("m", MODEL)[:100], "array 'm' is truncated: it breaks off after 12 bytes"),
        (xxd("m", MODEL[:400]), "TFLite file in array 'm' is truncated"),
        (xxd("whole", MODEL) + xxd("cut", MODEL)[:2000], "array 'cut' is truncated"),
    ],
    ids=range(12),
)
def test_damage_is_named(saved, source, cause):
    assert_refused(readmodel(saved(source)), "model.cc: ", cause)


@pytest.mark.parametrize(
    "source",
    [
        "int main(void) { return 0; }",
        "extern const unsigned char g_model[];\nextern const int g_model_len;",
        'static const char magic[] = "GGUF";\nconst char id[] = {0, 0, 0, 0, 84, 70, 76, 51};',
        'const unsigned char g_model[] = {\n#include "model.inc"\n};',
        xxd("g_image", random.Random(3).randbytes(5000)),
        xxd("g_image", random.Random(3).randbytes(5000))[:9000],
        f"const int numbers[] = {{{hexadecimal(MODEL)}}};",
        f"/* {STYLES['xxd']} */",
        f"# How to convert a model\n\n```c\n{STYLES['xxd'][:900]}\n```\n",
        "// x\n" + '"\\' * 50_000,
        "// x\n" + "/* " * 50_000,
        "// x\n" + "char a[] = {" * 20_000,
        "// x\n" + "= " + " " * 100_000 + "] " * 50_000,
    ],
    ids=range(13),
)
def test_source_without_a_model_is_of_an_unknown_format(source):
    with pytest.raises(UnknownFormatError, match="unknown format"):
        modelfmt.open(source.encode())


def test_a_header_that_only_declares_the_array_is_named_as_c_source(saved):
    outcome = readmodel(saved("extern const unsigned char g_model[];"))
    assert_refused(outcome, "C source, but no model was found in its arrays")


def test_source_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 1000)
    with pytest.raises(UnsupportedFileError, match="limit of 1000 bytes"):
        modelfmt.open(STYLES["xxd"].encode())


def test_mutations():
    in_capped_process(mutate_all, "c_array", megabytes=256)
