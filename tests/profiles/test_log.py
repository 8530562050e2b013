import csv
import io
import random
import re
import runpy
from dataclasses import replace
from itertools import product

import pytest

from modelfmt.errors import ModelWarning, UnsupportedFileError
from modelfmt.runtime.profiles import parse_log
from modelfmt.runtime.profiles.runs import read_log
from tests.support import FIXTURES, shared

LOGS = {path.stem: path.read_text() for path in sorted((FIXTURES / "logs").glob("*.log"))}

# A layer as toolkit 1.5 prints it, by heading.
CONV = {
    "ID": "2", "OpType": "Conv", "DataType": "INT8", "Target": "NPU",
    "InputShape": "(1,3,8,8),(4)", "OutputShape": "(1,4,8,8)",
    "DDR Cycles": "11", "NPU Cycles": "12", "Total Cycles": "13", "Time(us)": "1250",
    "MacUsage(%)": "2.50", "WorkLoad(0/1/2)-ImproveTherical": "50.0%/50.0%/0.0% - Up:50.0%",
    "Task Number": "3", "Task Size": "4", "Regcmd Size": "5", "RW(KB)": "6.25",
    "FullName": "Conv:a",
}  # fmt: skip
POOL = CONV | {"ID": "3", "OpType": "Pool", "Time(us)": "70", "MacUsage(%)": "", "FullName": "P:b"}


def parse(text):
    return parse_log(text, "log")


def only(text):
    (profile,) = parse(text).profiles
    return profile


def table(headings, rows, total=1320):
    lines = [headings, *([row[heading] for heading in headings] for row in rows)]
    text = "".join("".join(f"{cell:<36}" for cell in line) + "\n" for line in lines)
    return f"{text}Total Operator Elapsed Time(us): {total}\n"


def each_line(change):
    return lambda text: "\n".join(change(n, line) for n, line in enumerate(text.splitlines()))


collapsed = each_line(lambda n, line: " ".join(line.split()))

DISGUISES = {
    "collapsed": collapsed,
    "tabs": lambda text: re.sub(" {2,}", "\t", text),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "adb": lambda text: text.replace("\n", "\r\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "double spaced": lambda text: text.replace("\n", "\n\n"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "c string": lambda text: text.rstrip() + "\0",
    "indented": each_line(lambda n, line: f"    {line}"),
    "quoted": each_line(lambda n, line: f"> {line}"),
    "numbered": each_line(lambda n, line: f"{n + 5:6}\t{line}"),
    "colours": each_line(lambda n, line: f"\x1b[1;32mD\x1b[0m {line}\x1b[K"),
    "runtime": each_line(lambda n, line: f"D RKNN: [09:59:{n:02}.{n * 7:03}] {line}"),
    "logcat": each_line(lambda n, line: f"03-01 08:00:{n:02}.1  {990 + n:4}  17 D RKNN  : {line}"),
    "journal": each_line(lambda n, line: f"[{n * 1.5:9.4f}] camera[412]: {line}"),
    "logging": each_line(lambda n, line: f"2025-03-01 08:00:00,{n:03} | INFO | {line}"),
}


def test_the_committed_logs_are_what_the_generator_writes(tmp_path):
    runpy.run_path(str(FIXTURES / "make_logs.py"))["write"](tmp_path)
    assert {path.stem: path.read_text() for path in (tmp_path / "logs").iterdir()} == LOGS


def test_board():
    profile = only(LOGS["board"])
    assert (profile.total_us, profile.context) == (3600, {"source": "device", "debug": True})
    assert [(layer.uid, layer.op, layer.time_us) for layer in profile.layers[-2:]] == [
        (8, "FULLYCONNECTED", 260),
        (None, "SOFTMAX", 60),
    ]
    assert profile.layers[1].name == "kite/trunk/stage_one/depthwise_filter/batch_norm/Relu_3_2"


def test_simulator():
    profile = only(LOGS["simulator"])
    assert profile.context == {"source": "simulator", "debug": False, "npu_clock_mhz": 800}
    assert profile.statistics == {"fps_by_mhz": {"600": 937.5, "800": 1250}}


def test_toolkit_2():
    profile = only(LOGS["toolkit2"])
    assert profile.context == {
        "source": "device", "debug": True, "toolkit_version": "2.3.0",
        "cpu_clock_mhz": 1800, "npu_clock_mhz": 1000,
    }  # fmt: skip
    assert [layer.time_us for layer in profile.layers] == [6, 140, 820, 75, 19]
    assert profile.layers[1].details["npu_cycles"] == 9216
    assert "mac_usage_percent" not in profile.layers[2].details


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("name", LOGS)
def test_a_log_reads_the_same_however_it_was_captured(name, disguise, aligned):
    text = DISGUISES[disguise](LOGS[name] if aligned else collapsed(LOGS[name]))
    assert parse(text) == parse(LOGS[name])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "gbk"])
def test_encodings(tmp_path, encoding):
    text = LOGS["board"].replace("entry", "入口")
    (tmp_path / "log").write_bytes(text.encode(encoding))
    log = read_log(tmp_path / "log")
    assert log == parse(text)
    assert log.profiles[0].layers[0].name == "kite/入口/Relu_1_2"


def test_the_shared_log_in_gbk():
    assert "入口" in read_log(shared("cases/text/gbk_name.log")).profiles[0].layers[0].name


def test_bytes_that_are_no_text_are_replaced_with_a_warning(tmp_path):
    (tmp_path / "log").write_bytes(LOGS["board"].encode().replace(b"entry", b"\xff"))
    with pytest.warns(ModelWarning, match="U\\+FFFD"):
        assert read_log(tmp_path / "log").profiles[0].layers[0].name == "kite/\ufffd/Relu_1_2"


@pytest.mark.parametrize("seed", range(40))
def test_columns_go_by_their_headings(seed):
    chance = random.Random(seed)
    needed = ["ID", "OpType", "Time(us)", "FullName", "RW(KB)"]
    headings = needed + [h for h in CONV if h not in needed and chance.random() < 0.7]
    chance.shuffle(headings)
    text = table(headings, [CONV, POOL])
    for log in map(parse, (text, collapsed(text))):
        assert log.warnings == []
        assert [
            (layer.id, layer.op, layer.time_us, layer.name, layer.details["rw_kb"])
            for layer in log.profiles[0].layers
        ] == [(2, "Conv", 1250, "Conv:a", 6.25), (3, "Pool", 70, "P:b", 6.25)]


@pytest.mark.parametrize("change", [str, collapsed])
def test_an_unknown_column_is_kept_and_shifts_nothing(change):
    headings = [*list(CONV)[:9], "Stall Count", *list(CONV)[9:]]
    rows = [row | {"Stall Count": "7"} for row in (CONV, POOL)]
    layers = only(change(table(headings, rows))).layers
    assert [(x.time_us, x.details["stall_count"]) for x in layers] == [(1250, "7"), (70, "7")]


def test_milliseconds():
    profile = only("ID OpType Time(ms)\n1 Conv 1.001\nTotal Time(ms): 1.001")
    assert (profile.total_us, profile.layers[0].time_us) == (1001, 1001)


def test_a_cell_that_overflows_and_a_row_that_a_terminal_broke():
    wide = CONV | {"InputShape": ",".join(["(1,256,20,20)"] * 4) + " ", "FullName": "my layer 1"}
    text = table(list(CONV), [wide, POOL])
    log = parse(re.sub(r"(?<= 12) +", "\n", text))
    assert log == parse(text)
    assert [(x.name, x.time_us) for x in log.profiles[0].layers] == [
        ("my layer 1", 1250),
        ("P:b", 70),
    ]


def as_csv(rows, delimiter=","):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows(rows)
    return stream.getvalue()


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "dropped",
    [[], ["Task Size"], ["Task Size", "Regcmd Size"], ["Task Size", list(CONV)[11]]],
    ids=["19 fields", "18 fields", "17 fields", "15 fields"],
)
def test_csv_without_headings(dropped, delimiter):
    rows = [" ".join(v for k, v in row.items() if k not in dropped).split() for row in (CONV, POOL)]
    log = parse(as_csv(rows * 2, delimiter))
    assert (len(log.profiles), log.warnings) == (2, [])
    for profile in log.profiles:
        assert profile.total_us is None
        found = [(x.name, x.time_us, x.details["rw_kb"]) for x in profile.layers]
        assert found == [("Conv:a", 1250, 6.25), ("P:b", 70, 6.25)]


@pytest.mark.parametrize(
    ("delimiter", "time", "moved"),
    [(",", "1250", "6.25"), (",", "1,250", "6.25"), (";", "1.250", "6,25"), ("|", "1250", "6.25")],
)
def test_delimited_with_headings(delimiter, time, moved):
    rows = [CONV, (CONV | {"Time(us)": time, "RW(KB)": moved}).values(), POOL.values()]
    assert only(as_csv(rows, delimiter)).layers == only(table(list(CONV), [CONV, POOL])).layers


def test_a_blank_time_is_not_taken_from_the_next_column():
    rows = [POOL, CONV | {"Time(us)": ""}]
    split = [[word for cell in row.values() for word in cell.split(" ")] for row in rows]
    for text in (table(list(CONV), rows), as_csv(split)):
        assert [layer.time_us for layer in only(text).layers] == [70, None]


def test_a_first_row_that_cannot_be_read_is_reported():
    log = parse(as_csv([(CONV | {"Target": "?"}).values(), POOL.values()]))
    assert log.warnings == ["left out rows with no headings above them, at line 1"]


# The three widths of eval_perf.csv. The toolkit splits a row at every space.
CSV_COLUMNS = [
    [heading for heading in CONV if heading not in dropped]
    for dropped in ([], ["Task Size"], ["Task Size", "Regcmd Size"])
]


def three_rows(headings, row, heading, cell):
    """Return three rows of layers, with `cell` put into one of them."""
    rows = [{key: CONV[key] for key in headings} | {"ID": str(n)} for n in (1, 2, 3)]
    rows[row][heading] = cell
    return rows


def toolkit_csv(rows):
    return as_csv([" ".join(row.values()).split(" ") for row in rows])


TABLE_FORMS = {
    "toolkit's csv": toolkit_csv,
    "csv with headings": lambda rows: as_csv([rows[0], *(row.values() for row in rows)]),
    "aligned": lambda rows: table(list(rows[0]), rows),
    "collapsed": lambda rows: collapsed(table(list(rows[0]), rows)),
}


def values(layer):
    fields = {key: getattr(layer, key) for key in ("id", "op", "target", "time_us", "name")}
    return {key: value for key, value in fields.items() if value is not None} | dict(layer.details)


@pytest.mark.parametrize("cell", ["n/a", "N/A", "#N/A", "NaN", "null", "-", "--", "#DIV/0!", "\\"])
@pytest.mark.parametrize("form", TABLE_FORMS)
def test_a_cell_without_a_value_loses_nothing_else(form, cell):
    for headings, row in product(CSV_COLUMNS, (0, 1)):
        whole = only(TABLE_FORMS[form](three_rows(headings, 0, "ID", "1"))).layers
        for heading in headings[1:-1]:
            layers = only(TABLE_FORMS[form](three_rows(headings, row, heading, cell))).layers
            assert (len(layers), layers[1 - row], layers[2]) == (3, whole[1 - row], whole[2])
            found, expected = values(layers[row]), values(whole[row])
            assert len(found) == len(expected) - 1, heading
            assert found == {key: expected[key] for key in found}, heading


@pytest.mark.parametrize("form", TABLE_FORMS)
def test_a_row_whose_id_is_not_available_is_kept(form):
    layers = only(TABLE_FORMS[form](three_rows(list(CONV), 0, "ID", "n/a"))).layers
    assert [layer.id for layer in layers] == [None, 2, 3]


@pytest.mark.parametrize("form", ["toolkit's csv", "csv with headings", "aligned"])
def test_a_blank_last_figure_keeps_its_row(form):
    layers = only(TABLE_FORMS[form](three_rows(CSV_COLUMNS[1], 0, "RW(KB)", ""))).layers
    assert [(x.name, x.details.get("rw_kb")) for x in layers] == [
        ("Conv:a", None),
        *[("Conv:a", 6.25)] * 2,
    ]


@pytest.mark.parametrize("headings", CSV_COLUMNS)
def test_a_bad_first_row_does_not_decide_the_columns_of_a_csv(headings):
    log = parse(toolkit_csv(three_rows(headings, 0, "RW(KB)", "oops")))
    assert [(x.id, x.details["rw_kb"]) for x in log.profiles[0].layers] == [(2, 6.25), (3, 6.25)]
    assert log.warnings == ["left out rows with no headings above them, at line 1"]


@pytest.mark.parametrize("form", TABLE_FORMS)
def test_whole_numbers_may_have_a_decimal_point(form):
    rows = three_rows(list(CONV), 0, "ID", "1")
    floats = [row | {key: f"{row[key]}.0" for key in ("ID", "NPU Cycles")} for row in rows]
    assert parse(TABLE_FORMS[form](floats)) == parse(TABLE_FORMS[form](rows))


def test_a_missing_time_is_reported_where_no_total_would_show_it():
    log = parse(toolkit_csv(three_rows(list(CONV), 1, "Time(us)", "n/a")))
    assert log.warnings == ["the sum of the layers leaves out 1 layer with no time"]


def test_the_shared_csv_with_a_missing_cell():
    layers = read_log(shared("cases/text/na_cell.csv")).profiles[0].layers
    assert [layer.time_us for layer in layers] == [9, 233, 61, 118, 1404, 25]
    assert (layers[0].name, layers[0].details.get("rw_kb")) == ("InputOperator:frame", None)


def test_a_markdown_table():
    text = "| ID | OpType | Time(us) |\n|---|---|---|\n| 1 | Conv | 30 |\n| 2 | Add | 4 |\n"
    assert [(x.op, x.time_us) for x in only(text).layers] == [("Conv", 30), ("Add", 4)]


def test_a_kernel_without_a_number_is_a_layer():
    text = LOGS["simulator"].replace("\n7    ", "\n     ")
    log = parse(text)
    assert ([layer.id for layer in log.profiles[0].layers], log.warnings) == (
        [1, 3, 5, None, 8, 9],
        [],
    )


@pytest.mark.parametrize("headings", [list(CONV), [h for h in CONV if h != "Time(us)"]])
def test_the_compilers_table_has_no_times(headings):
    rows = [row | {"Time(us)": "0"} for row in (CONV, POOL)]
    built = table(headings, rows).rpartition("Total")[0]
    log = parse(f"{built}Total Time(us): 900\n")
    assert [profile.total_us for profile in log.profiles] == [None, 900]
    assert [layer.time_us for layer in log.profiles[0].layers] == [None, None]
    assert log.profiles[0].context == {}
    assert "no times" in log.warnings[0]


@pytest.mark.parametrize("order", [("board", "simulator"), ("simulator", "toolkit2", "board")])
def test_runs_in_one_paste_keep_their_own_context(order):
    texts = [LOGS[name] for name in order]
    texts[0] = "D RKNNAPI: API: 1.7.1\n" * (order[0] == "board") + texts[0]
    texts[-1] = "--> Init runtime environment\n" * (len(order) == 3) + texts[-1]
    profiles = parse("".join(texts)).profiles
    assert [profile.name for profile in profiles] == [f"log#{n + 1}" for n in range(len(order))]
    assert [replace(profile, name="log") for profile in profiles] == [only(text) for text in texts]


def test_versions_hold_for_every_frame():
    preamble = (
        "I RKNN: RKNN Runtime Information: librknnrt version: 1.5.2 (abc@2023)\n"
        "I RKNN: RKNN Driver Information: version: 0.9.3\n"
        "I RKNN: RKNN Model Information: version: 6, toolkit version: 1.6.0+81f(compiler "
        "version: 1.6.0 (def@2023)), target: RKNPU v2, target platform: rk3588, framework\n"
    )
    frame = table(list(CONV), [CONV, POOL]) + "FPS: 30\n"
    first, second = parse(preamble + frame * 2).profiles
    assert first.context == second.context == {
        "source": "device", "runtime_version": "1.5.2", "driver_version": "0.9.3",
        "compiler_version": "1.6.0", "platform": "rk3588",
    }  # fmt: skip
    assert first.statistics == {}  # that frame rate is the application's


def test_a_bare_total_tells_nothing_of_its_context():
    assert only("Total Time(us): 1500").context == {}
    summary = only("Performance\n========\nTotal Time(us): 2000\nFPS: 500.00")
    assert summary.context == {"source": "device", "debug": False}


def test_warnings():
    board = LOGS["board"]
    assert parse(board.replace("3600", "3700")).warnings == [
        "the layers sum to 3,600 us, but the total is 3,700 us"
    ]
    assert parse(board.replace("1270", "12?0")).warnings == [
        "left out rows that do not fit their table's headings, at line 9",
        "the layers sum to 2,330 us, but the total is 3,600 us",
    ]
    assert "may be truncated" in parse(board.partition("Total")[0]).warnings[0]
    headless = re.sub(r"ID +OpType.*", "", LOGS["toolkit2"])
    assert "no headings above them, at lines 12, 13" in parse(headless).warnings[0]


def test_text_that_is_no_log():
    with pytest.raises(UnsupportedFileError, match="found no timings and no memory figures"):
        parse("ID Name Score\n1 conv 30\nTotal Memory: 4 MiB\n")


def test_damage_never_raises_anything_else():
    chance = random.Random(0)
    pieces = ["", "\n", " ", ",", '"', "\\", "9" * 400, "1e99", "-1", ".", "/", "²", "ID ", "İ"]
    read = 0
    for _ in range(400):
        text = list(chance.choice([*LOGS.values(), as_csv([CONV, CONV.values()])]))
        for _ in range(chance.randrange(1, 12)):
            text[chance.randrange(len(text))] = chance.choice(pieces)
        try:
            read += bool(parse("".join(text)).profiles)
        except UnsupportedFileError:
            continue
    assert read > 300
