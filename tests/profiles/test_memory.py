import pytest

from modelfmt.model.memory import MemUsage
from modelfmt.runtime.profiles import parse_log
from modelfmt.runtime.profiles.runs import fill_memory, read_log
from tests.support import FIXTURES

MEASURED = read_log(FIXTURES / "logs/toolkit2.log").mem_usage


def test_a_dump_gives_weights_workspace_and_total():
    basis = {"weights": "measured", "workspace": "measured", "total": "measured"}
    expected = MemUsage(weights=1280, workspace=[45056], total=65536, basis=basis)
    assert expected == MEASURED


@pytest.mark.parametrize(("text", "size"), [("2048", 2048), ("1.5KB", 1536), ("1e+06KB", 1024e6)])
def test_the_runtimes_units(text, size):
    usage = parse_log(f"D RKNN: Total Weight Memory Size: {text}", "log").mem_usage
    assert (usage.weights, usage.basis["weights"]) == (size, "measured")


def test_the_compilers_plan_is_no_measurement():
    text = "Total Weight Memory Size: 2KB\n<<<<<<<< end: rknn::RKNNMemStatisticsPass"
    assert parse_log(text, "log").mem_usage.basis["weights"] == "computed"


def test_two_models_in_one_log():
    log = parse_log("Total Weight Memory Size: 1KB\nTotal Weight Memory Size: 2KB", "log")
    assert log.mem_usage.weights == 2048
    assert "more than once" in log.warnings[0]


def test_only_what_was_unknown_is_filled():
    usage = fill_memory(MemUsage(kernel=10, weights=999, basis={"weights": "estimated"}), MEASURED)
    assert (usage.kernel, usage.weights, usage.inout, usage.workspace) == (10, 999, None, (45056,))
    assert list(usage.basis.values()) == [
        "declared",
        "estimated",
        "unknown",
        "measured",
        "measured",
    ]
    assert usage.total == 65536


@pytest.mark.parametrize(
    ("known", "total"),
    [
        (MemUsage(total=70000), 70000),
        (MemUsage(kernel=1, weights=2, inout=3, workspace=[4]), 10),
        (MemUsage(weights=10**6), None),
        (MemUsage(kernel=0, weights=10**6, inout=0), 10**6 + 45056),
    ],
)
def test_a_total_is_never_replaced_nor_below_its_parts(known, total):
    usage = fill_memory(known, MEASURED)
    assert usage.total == total
    assert fill_memory(usage, MEASURED) == usage
