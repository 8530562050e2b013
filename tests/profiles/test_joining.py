import pytest

from modelfmt.model.computation import GraphLayer
from modelfmt.model.measurements import Layer, Profile
from modelfmt.runtime.profiles.joining import join, locate_by_name
from tests.profiles.support import profile
from tests.support import FIXTURES, assert_refused, report, shared

BOARD = FIXTURES / "logs/board.log"


def node(name, op="CONV_2D", macs=100, target="NPU"):
    return GraphLayer(name, op, target, (), (name,), (None,), macs, None)


def joined(graph, *layers):
    run = Profile(layers=[Layer(name=name, op=op, time_us=time) for name, op, time in layers])
    return join(run, graph, locate_by_name)


def test_a_layer_takes_the_macs_and_the_target_of_its_node():
    found = joined([node("a"), node("b", macs=None)], ("b", "Conv2D", 1), ("a", "Conv2D", 998))
    assert [(found.macs(x), x.target) for x in found.profile.layers] == [
        (None, "NPU"),
        (100, "NPU"),
    ]


@pytest.mark.parametrize(
    ("graph", "layers"),
    [
        ([node("a")], [("A", "CONV_2D", 1)]),
        ([node("a")], [("a", "ADD", 1)]),
        ([node("a")], [("a", None, 1)]),
        ([node(None)], [(None, "CONV_2D", 1)]),
        ([node("a"), node("a")], [("a", "CONV_2D", 1)]),
        ([node("a")], [("a", "CONV_2D", 1), ("a", "CONV_2D", 2)]),
    ],
)
def test_nothing_is_joined_on_a_guess(graph, layers):
    assert joined(graph, *layers).to_json() == {"layers": 0, "time_us": 0, "share": 0}


def test_nearly_all_is_not_called_all():
    found = joined([node("a")], ("a", "CONV_2D", 999), ("b", "ADD", 1))
    assert found.describe().endswith("1 of 2 layers, 99% of their time (999 of 1,000 us).")


def test_an_rknn_log_and_its_model(tmp_path):
    model = shared("corpus/rknn/v2_lprnet_int8_rk3588.rknn")
    layers = report(model, "--layers")["layers"][:4]
    rows = [f"{i},{x['op']},NPU,10,{x['name']}" for i, x in enumerate(layers)]
    (log := tmp_path / "a.csv").write_text("\n".join(["ID,OpType,Target,Time(us),FullName", *rows]))
    (run,) = profile("import", log, "--graph", model, "--json").json["profiles"]
    assert [layer["macs"] for layer in run["layers"]] == [layer["macs"] for layer in layers]


def test_bad_arguments():
    assert_refused(profile("import", BOARD, "--graph", FIXTURES / "llm.bin"), "shows no layers")
    thrice = ["--graph", FIXTURES / "colors.onnx"] * 3
    assert_refused(profile("compare", BOARD, BOARD, *thrice), "once for each", code=2)
    log = FIXTURES / "logs/toolkit2.log"
    assert_refused(profile("import", log, f"{log.parent}/./{log.name}"), "memory figures", code=2)
