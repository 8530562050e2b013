"""Every sample log against the values that come with it."""

import json

import pytest

from modelfmt.runtime.profiles import parse_log
from modelfmt.runtime.profiles.comparison import compare
from modelfmt.runtime.profiles.runs import read_log
from tests.support import shared

TIMINGS = [
    "t2_build_table_no_time.log",
    "t2_runtime_log_level.log",
    "t2_v15_debug_lut.log",
    "t2_v15_eval_perf.csv",
    "t2_v2_debug.log",
    "t2_v2_summary.log",
    "v1_board_debug.log",
    "v1_board_summary.log",
    "v1_forum_paste_both.log",
    "v1_simulator.log",
]


def sample(name):
    return shared(f"samples/rknn-logs/{name}")


def expected_of(name):
    return json.loads(sample(name).with_suffix(".expected.json").read_text())


def flat(layer):
    fields = {key: getattr(layer, key) for key in ("id", "uid", "name", "op", "target", "time_us")}
    mac_usage = layer.details.get("mac_usage_percent", [None])
    return {**fields, **layer.details, "mac_usage_core0": mac_usage[0]}


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("name", TIMINGS)
def test_timings(name, aligned):
    text = sample(name).read_text()
    if not aligned:
        text = "\n".join(" ".join(line.split()) for line in text.splitlines())
    log, expected = parse_log(text, name), expected_of(name)
    assert bool(log.warnings) == (expected["kind"] == "build_table")
    for profile, run in zip(log.profiles, expected.get("reports", [expected]), strict=True):
        assert profile.total_us == run["total_us"]
        assert profile.context.get("debug") == run.get("debug")
        assert (profile.context.get("source") == "simulator") == (run["form"] == "v1_simulator")
        for layer, row in zip(profile.layers, run["layers"], strict=True):
            assert {key: flat(layer).get(key) for key in row} == row
        for key in ("fps", "fps_by_mhz"):
            assert profile.statistics.get(key) == run.get(key)
        for key in ("runtime_version", "driver_version"):
            assert profile.context.get(key) == expected.get(key)
        moved = run.get("total_rw_kb", run.get("total_rw_mb", 0) * 1024)
        assert profile.statistics.get("rw_kb", 0) == moved
        clocks = {key: value for key, value in profile.context.items() if "clock" in key}
        assert clocks == expected_clocks(run)


def expected_clocks(run):
    if rates := run.get("frequencies"):
        cpu = [khz / 1000 for khz in rates["cpu_khz"]]
        return {"cpu_clock_mhz": cpu, "npu_clock_mhz": rates["npu_hz"][0] / 1e6}
    return {"npu_clock_mhz": run["clock_mhz"]} if "clock_mhz" in run else {}


def size(figure):
    return figure and round(figure["value"] * {"KiB": 2**10, "MiB": 2**20}[figure["unit"]])


@pytest.mark.parametrize("name", ["mem_t2_v15.log", "mem_t2_v2.log"])
def test_memory_of_toolkit_2(name):
    log, expected = read_log(sample(name)), expected_of(name)
    assert log.mem_usage.weights == size(expected["weight"])
    assert log.mem_usage.workspace == (size(expected["internal"]),)
    assert log.mem_usage.total == size(expected["total"])
    assert log.memory_figures.get("other") == size(expected["other"])
    assert log.memory_figures["model_file"] == size(expected["model_size"])


def test_memory_of_toolkit_1():
    log, expected = read_log(sample("mem_v1.log")), expected_of("mem_v1.log")
    for ours, theirs in (("system", "system"), ("npu", "npu"), ("total", "overall")):
        assert log.memory_figures[f"{ours}_peak"] == size(expected[theirs]["maximum"])
        assert log.memory_figures[f"{ours}_allocated"] == size(expected[theirs]["total"])
    assert log.mem_usage.total == size(expected["overall"]["maximum"])
    assert log.mem_usage.weights is None


def test_memory_in_the_runtime_log():
    usage = read_log(sample("t2_runtime_log_level.log")).mem_usage
    expected = expected_of("t2_runtime_log_level.log")
    assert usage.weights == expected["weight_kb"] * 1024
    assert usage.workspace == (expected["internal_kb"] * 1024,)


@pytest.mark.parametrize("order", [("simulator", "board"), ("board", "simulator")])
def test_the_real_board_against_its_simulator(order):
    logs = [read_log(sample(f"real_mobilenet_{place}.log")) for place in order]
    assert [log.warnings for log in logs] == [[], []]
    result = compare(*(log.profiles[0] for log in logs))
    assert result.summary() == [
        "The board took 4.83x the simulator's time (22,826 against 4,722 us).",
        "Uids 9, 11 and 13 are most of the gap (14,672 of 18,104 us, 81%).",
    ]
    assert [caveat.rule for caveat in result.caveats] == ["debug", "source", "version", "clock"]
    assert result.caveats[0].message.startswith("the board ran with perf_debug on")
    assert result.caveats[0].message.endswith("measure again with it off")
    unmatched = {layer.name for layer in (*result.matching.only_a, *result.matching.only_b)}
    assert unmatched == {"Softmax2Layer_1", "softmaxlayer2.layer"}
