"""Text as people save it, and text inside models that is not UTF-8."""

import json
import os
import random
import sys

import pytest
from onnx import TensorProto, helper

import modelfmt
from modelfmt.errors import DamagedFileError, ModelWarning
from modelfmt.wire import text
from tests.support import FIXTURES, assert_refused, modelfmt_cli, readmodel, report

WORDS = ["红色", "人", "狗", "鹦鹉", "自行车", "人脸检测", "入口", "yolov5人脸", "检测_v2", "A类"]
REPORT = '{\n  "info": {"name": "a"}\n}\n'


@pytest.mark.parametrize("encoding", ["gbk", "utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("form", ["{}", "{}\r\n", "0 {}\n1 蓝色\n", '{{"info":{{"name":"{}"}}}}'])
def test_short_texts(encoding, form):
    for word in WORDS:
        assert text.decode(form.format(word).encode(encoding)) == form.format(word)


def test_valid_utf8_is_never_misread():
    chance = random.Random(1)
    for _ in range(2000):
        codes = [chance.randrange(1, chance.choice([0x80, 0x800, 0xD000])) for _ in range(6)]
        written = "".join(map(chr, codes[: chance.randint(1, 6)]))
        assert text.decode(written.encode()) == written


@pytest.mark.parametrize("start", [b"\0", b"\0\0", b"W\0"])
def test_a_zero_from_a_serial_console_does_not_make_utf16(start):
    data = start + "Layer 入口 took 12 us, and the next one 7\n".encode() * 2
    assert text.decode(data, lenient=True) == data.decode()
    assert text.decode(data + b"\n", lenient=True) == data.decode() + "\n"


def test_garbage_is_refused_or_replaced_with_a_warning(tmp_path):
    (tmp_path / "log").write_bytes(b"boot \xff\n" + "入口 12 us\n".encode())
    with pytest.raises(DamagedFileError, match=r"log: byte 5 .* save the file as UTF-8"):
        text.read_text(tmp_path / "log")
    with pytest.warns(ModelWarning, match="log: byte 5"):
        assert text.read_text(tmp_path / "log", lenient=True) == "boot \ufffd\n入口 12 us\n"


@pytest.mark.parametrize(
    "written",
    ["数字（零）\n数字（一）\n", "限速（30）\n停止\n", "【人】\n【车】\n"],  # noqa: RUF001
)
def test_gbk_with_full_width_punctuation(written):
    assert text.decode(written.encode("gbk")) == written


def test_random_lists_of_chinese_words_in_gbk():
    chance = random.Random(2)
    common = [bytes([high, low]) for high in range(0xB0, 0xD7) for low in range(0xA1, 0xFF)]
    for _ in range(500):
        data = b"\n".join(
            b"".join(chance.choices(common, k=2)) for _ in range(chance.randint(4, 9))
        )
        assert text.decode(data) == data.decode("gbk")


@pytest.mark.parametrize(("encoding", "stray"), [("utf-8", b"\xfeA"), ("gbk", b"\xff")])
def test_a_stray_byte_damages_only_itself(encoding, stray):
    data = b"boot " + stray + "\nlayer 入口 12 us\n".encode(encoding)
    with pytest.warns(ModelWarning, match="byte 5"):
        assert text.decode(data, lenient=True).endswith("\nlayer 入口 12 us\n")


def test_a_report_in_gbk(tmp_path):
    (tmp_path / "r").write_bytes(REPORT.replace('"a"', '"人脸检测"').encode("gbk"))
    assert report(tmp_path / "r")["info"]["name"] == "人脸检测"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (f"$ readhmm a.hmm\n{REPORT}", ["first line, '$ readhmm a.hmm'", "before line 2"]),
        (f"[me@board ~]$ readhmm\n{REPORT}$ ", ["first line, '[me@board ~]$ readhmm'"]),
        (f"{REPORT}root@board:~# ", ["'root@board:~#' follows its end, at line 4"]),
        (REPORT.replace('"}', '"},'), ["trailing comma at line 2"]),
        ('{"input": [\n{"shape": [1, 2,\n]}]}', ["trailing comma at line 2"]),
    ],
)
def test_a_slip_in_json_is_named(tmp_path, content, words):
    (file := tmp_path / "r").write_text(content)
    assert_refused(readmodel(file), file, *words)
    assert_refused(modelfmt_cli("pack", "--spec", file, "-o", tmp_path / "o"), file, *words)


def test_onnx_names_that_are_not_utf8_stay_distinct(tmp_path):
    a, b, y = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, [1]) for n in ("in@", "in#", "y")
    )
    graph = helper.make_graph([helper.make_node("Add", ["in@", "in#"], ["y"])], "g", [a, b], [y])
    data = helper.make_model(graph).SerializeToString()
    (tmp_path / "m").write_bytes(data.replace(b"in@", b"in\xfe").replace(b"in#", b"in\xff"))
    assert [t["name"] for t in report(tmp_path / "m", "--input")["input"]] == [r"in\xfe", r"in\xff"]


def test_a_flatbuffer_name_that_is_not_utf8(tmp_path):
    name = report(FIXTURES / "colors.tflite", "--input")["input"][0]["name"].encode()
    data = (FIXTURES / "colors.tflite").read_bytes()
    (tmp_path / "m").write_bytes(data.replace(name + b"\0", name[:-1] + b"\xff\0"))
    found = report(tmp_path / "m", "--input")["input"][0]["name"]
    assert found == name[:-1].decode() + r"\xff"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have only Unicode file names")
def test_a_file_name_that_is_not_utf8(tmp_path):
    path = tmp_path / os.fsdecode(b"a\xba\xec.tflite")
    path.write_bytes((FIXTURES / "colors.tflite").read_bytes())
    assert modelfmt.pack(path, tmp_path / "o").files == ("a%BA%EC.tflite",)


def test_the_name_of_an_hmm_chooses_the_hint_and_not_the_format(tmp_path):
    for name in ("a.HMM", "a.other"):
        (tmp_path / name).write_bytes(bytes(range(200, 256)))
    assert_refused(readmodel(tmp_path / "a.HMM"), "readhmm --save_json")
    assert "readhmm" not in readmodel(tmp_path / "a.other").stderr
    (tmp_path / "b.hmm").write_text(json.dumps({"info": {"name": "b"}}))
    assert report(tmp_path / "b.hmm")["info"]["name"] == "b"
