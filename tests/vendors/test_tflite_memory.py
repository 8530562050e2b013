"""The workspace of a TFLite file against the arena of the real TFLite Micro.

`python -m tests.vendors.test_tflite_memory [FILE...]` prints the figures of docs/memory.md.
"""

import json
import random
import re
import statistics
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

import modelfmt
from modelfmt.limits import WorkBudget
from modelfmt.vendors.tflite import arena, kernels
from tests.support import shared
from tests.vendors import reading
from tests.vendors.builders import tflite as built
from tests.vendors.builders.flat import scalar
from tests.vendors.builders.tflite import model, operator, subgraph, tensor
from tests.vendors.micro_models import LAYERS, Net, engine_arenas, one_operator, random_graph
from tests.vendors.test_mutation import mutated


def workspace(data):
    sizes = reading.model(data).mem_usage.workspace
    return sizes and arena.Arena(*sizes)


def is_close_above(ours, total):
    return total <= sum(ours) <= 1.25 * total + 2048


def save(folder, models):
    for name, data in models.items():
        (folder / name).write_bytes(data)
    return [folder / name for name in models]


def assert_the_engine_agrees(folder, models, *, with_loading=False):
    """Each model is loaded into an arena of just the size that we give, so that must suffice."""
    pytest.importorskip("tflite_micro")
    estimates = list(map(workspace, models.values()))
    sizes = list(map(sum, estimates))
    if with_loading:
        extras = (reading.model(data).info.get("loading_bytes", 0) for data in models.values())
        sizes = list(map(sum, estimates, extras))
    measured = engine_arenas(save(folder, models), sizes)
    for name, ours, theirs in zip(models, estimates, measured, strict=True):
        assert not isinstance(theirs, str), f"{name}: {theirs}"
        assert ours.tensors + ours.scratch == theirs.head, name
        assert is_close_above(ours, theirs.total), name


def test_every_model_of_the_corpus_is_within_bounds_of_its_measured_arena():
    expected = json.loads(shared("corpus-micro/expected.json").read_text())
    assert len(expected) == 24
    for name, entry in expected.items():
        for found in reading.models(shared(f"corpus-micro/{name}").read_bytes()).values():
            ours = arena.Arena(*found.mem_usage.workspace)
            assert ours.tensors + ours.scratch == entry["arena"]["head"], name
            assert is_close_above(ours, entry["arena"]["total"]), name


def test_the_corpus_loads_into_the_estimated_arena(tmp_path):
    names = json.loads(shared("corpus-micro/expected.json").read_text())
    models = {Path(name).name: shared(f"corpus-micro/{name}").read_bytes() for name in names}
    assert_the_engine_agrees(tmp_path, models)


def test_every_operator_of_the_engine_in_each_dtype(tmp_path):
    assert {name for name, _ in LAYERS} == kernels.RECORD_BYTES.keys() - {"ethos-u"}
    assert_the_engine_agrees(tmp_path, {f"{n} {d}": one_operator(n, d) for n, d in LAYERS})


def test_random_graphs(tmp_path):
    assert_the_engine_agrees(tmp_path, {f"seed {seed}": random_graph(seed) for seed in range(40)})


def with_stale_output(name):
    net = Net(random.Random(0))
    y = LAYERS[name, "INT8"](net, name, net.input([2, 10, 12, 30], "INT8"))
    net.graph.tensors[y.index].shape = [1] * len(y.shape)
    return net.save()


def gathering(axis, batch_dims):
    net = Net(random.Random(0))
    x = net.input([3, 10, 12, 30], "FLOAT32")
    inputs = [x, net.integers([[0] * 7] * 3)]
    net.op("GATHER", inputs, net.like(x, []), "Gather", axis=axis, batchDims=batch_dims)
    return net.save()


def test_outputs_whose_kernels_ignore_the_stored_shape(tmp_path):
    names = "GATHER", "GATHER_ND", "SPACE_TO_DEPTH", "DEPTH_TO_SPACE"
    models = {name: with_stale_output(name) for name in names}
    models |= {str(each): gathering(*each) for each in [(2, 0), (-1, 0), (2, 1), (-2, -1)]}
    assert_the_engine_agrees(tmp_path, models)


def test_unusual_tensors(tmp_path):
    nets = {name: Net(random.Random(0)) for name in ("INT4", "RESOURCE", "inputs", "channels")}
    for unused in ("INT4", "RESOURCE"):
        nets[unused].tensor([10_000], unused)
        nets[unused].op("NEG", [x := nets[unused].input([4], "FLOAT32")], nets[unused].like(x))
    net = nets["inputs"]
    inputs = [net.input([1, 4], "FLOAT32") for _ in range(10)]
    net.op("CONCATENATION", inputs, net.like(inputs[0], [1, 40]), "Concatenation", axis=1)
    net = nets["channels"]
    x, weights = net.input([1, 1], "INT8"), net.zeros([900, 1], "INT8", channels=900)
    bias = net.zeros([900], "INT32", 2**-15, channels=900)
    net.op("FULLY_CONNECTED", [x, weights, bias], net.like(x, [1, 900]), "FullyConnected")
    assert_the_engine_agrees(
        tmp_path, {name: net.save() for name, net in nets.items()}, with_loading=True
    )


def test_no_kernel_keeps_more_than_we_count(tmp_path, monkeypatch):
    """Without the margins, which would hide a few bytes too few in each of many nodes."""
    pytest.importorskip("tflite_micro")
    monkeypatch.setattr(arena, "_loading_limit", lambda _: 0)
    monkeypatch.setattr(arena, "_INTERPRETER", 464 + 16)
    dtypes = {
        name: dtype for name, dtype in LAYERS if dtype == "INT8" or (name, "INT8") not in LAYERS
    }
    models = {name: one_operator(name, dtype, copies=4) for name, dtype in dtypes.items()}
    for name, theirs in zip(models, engine_arenas(save(tmp_path, models)), strict=True):
        ours = workspace(models[name])
        assert theirs.tail <= ours.state + ours.persistent, name


def test_what_loading_takes_beyond_the_bounds_is_a_warning(tmp_path):
    pytest.importorskip("tflite_micro")
    net = Net(random.Random(0))
    x = net.input([4], "FLOAT32")
    for _ in range(200):
        x = net.op("NEG", [x], net.like(x))
    (path,) = save(tmp_path, {"chain": net.save()})
    with pytest.warns(modelfmt.ModelWarning, match="more than the workspace") as caught:
        ours = modelfmt.open(path).model.mem_usage.workspace
    shortfall = int(re.search(r"up to (\d+) bytes", str(caught[0].message))[1])
    refused, loaded = engine_arenas([path] * 2, [sum(ours), sum(ours) + shortfall])
    assert isinstance(refused, str)
    assert is_close_above(ours, loaded.total)
    with pytest.warns(modelfmt.ModelWarning, match="more than the workspace"):
        fit = modelfmt.fit(path, memory=sum(ours), parts="workspace")
    assert (fit.fits, fit.devices[0].unshared.total) == (False, sum(ours) + shortfall)


def test_the_parts_are_tensors_state_scratch_and_persistent_data():
    ours = workspace(shared("corpus/tflite/keyword_scrambled.tflite").read_bytes())
    assert ours[:3] == (288, 10_240, 672 - 288)
    assert ours.persistent >= 14_480 - 10_240


def signatures_of(code):
    """Each of two signatures has one operator, with 320 bytes of tensors and then 640."""
    graphs = [
        subgraph([tensor("x", [size]), tensor("y", [size])], [0], [1], [operator([0], [1])])
        for size in (160, 320)
    ]
    signatures = [built.signature(key, index) for index, key in enumerate("fg")]
    data = model(graphs, signatures=signatures, slots={1: [{3: scalar("i", code)}]})
    return [arena.Arena(*each.mem_usage.workspace) for each in reading.models(data).values()]


def test_each_signature_needs_the_arena_of_the_whole_file():
    first, second = signatures_of(19)  # RELU
    assert first == second
    assert first[:3] == (640, 0, 0)


def test_an_operator_that_the_engine_lacks_gets_an_allowance_and_separate_signatures():
    first, second = signatures_of(150)  # GELU
    assert (first[:3], second[:3]) == ((320, 0, 4 * 160), (640, 0, 4 * 320))


@pytest.mark.parametrize("unknown", [tensor("t", [2, -1]), tensor("t", [2], built.STRING)])
def test_an_unknown_size_leaves_the_workspace_unknown_if_the_tensor_is_used(unknown):
    def with_steps(*steps):
        graph = subgraph([tensor("x", [4]), tensor("y", [4]), unknown], [0], [1], steps)
        return workspace(model([graph]))

    assert with_steps(operator([0], [2]), operator([2], [1])) is None
    assert with_steps(operator([0], [1])).tensors == 32


@pytest.mark.parametrize(
    "data",
    [
        built.compiled("SignalDelay"),
        built.compiled("SignalDelay", b"\xff\x24\x01"),
        built.compiled(None, metadata={"COMPRESSION_METADATA": b"?"}),
    ],
    ids=["no options", "damaged options", "compressed weights"],
)
def test_a_kernel_s_needs_that_the_file_does_not_show_leave_the_workspace_unknown(data):
    assert workspace(data) is None


@pytest.mark.parametrize("work", [0, 1_000, 2_000])
def test_past_its_budget_a_workspace_is_close_or_unknown(monkeypatch, work):
    models = [random_graph(seed) for seed in range(6)]
    exact = [sum(workspace(data)) for data in models]
    monkeypatch.setattr(arena, "WorkBudget", lambda *_, **__: WorkBudget(0, free=work))
    found = [workspace(data) for data in models]
    assert None in found
    for data, ours, wanted in zip(models, found, exact, strict=True):
        if ours is None:
            assert "the workspace is unknown" in reading.program(data).warnings[0]
        else:
            assert is_close_above(ours, wanted)


def chain(length):
    operators = [operator([index, index], [index + 1]) for index in range(length)]
    return subgraph([tensor("", [1024])] * (length + 1), [0], [length], operators)


def test_subgraphs_whose_tensors_share_nothing_are_pointed_out():
    assert not any("LiteRT" in each for each in reading.program(model([chain(99)])).warnings)
    data = model([chain(1), chain(99)])
    assert workspace(data).tensors == 100 * 1024
    assert "LiteRT reuses their memory" in reading.program(data).warnings[0]


def test_tensors_that_are_all_live_together_do_not_take_quadratic_work(monkeypatch):
    compared, lowest_gap, count = [], arena._lowest_gap, 5_000
    monkeypatch.setattr(
        arena,
        "_lowest_gap",
        lambda taken, size: compared.append(len(taken)) or lowest_gap(taken, size),
    )
    data = model([subgraph([tensor("", [16])] * count, range(count), [])])
    assert workspace(data).tensors == 16 * count
    assert sum(compared) < count * count / 10


@pytest.mark.parametrize("depth", [None, 30, 100], ids=["recursive", "exponential", "deep"])
def test_calls_that_cannot_be_followed_leave_the_workspace_unknown(depth):
    nets = [first := Net(random.Random(0)), *(Net(None, first) for _ in range(depth or 0))]
    for net, callee in zip(nets, nets[1:] if depth else nets, strict=False):
        fields = {"thenSubgraphIndex": callee.index, "elseSubgraphIndex": callee.index}
        net.op("IF", [net.input([1], "BOOL")], net.tensor([16], "INT8"), "If", **fields)
    assert workspace(first.save()) is None


def test_a_damaged_operator_is_estimated_or_clearly_refused():
    rng, estimated = random.Random(0), 0
    models = [one_operator(name, dtype) for name, dtype in dict(LAYERS.keys()).items()]
    for data in [each for each in models if len(each) < 3000] * 10:
        with suppress(modelfmt.ModelError):
            if (damaged := mutated(data, rng))[4:8] == b"TFL3":
                estimated += workspace(damaged) is not None
                reading.program(damaged).submodels[0].graph().computation()
    assert estimated > 100


def print_agreement(title, paths):
    rows = [
        (path, workspace(path.read_bytes()), theirs)
        for path, theirs in zip(paths, engine_arenas(paths), strict=True)
        if not isinstance(theirs, str)
    ]
    known = [(path, ours, theirs) for path, ours, theirs in rows if ours]
    loaded = engine_arenas([path for path, _, _ in known], [sum(ours) for _, ours, _ in known])
    same = sum(ours.tensors + ours.scratch == theirs.head for _, ours, theirs in known)
    close = sum(is_close_above(ours, theirs.total) for _, ours, theirs in known)
    ratio = statistics.median(sum(ours) / theirs.total for _, ours, theirs in known)
    loads = sum(not isinstance(each, str) for each in loaded)
    print(f"{title}: {len(rows)} models, {same} with the same plan, {close} within bounds,")
    print(f"    {loads} load into the estimate, median ratio {ratio:.2f}")


if __name__ == "__main__":
    if files := sys.argv[1:]:
        print_agreement("files", list(map(Path, files)))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            single = {f"{n} {d} {s}": one_operator(n, d, s) for n, d in LAYERS for s in (100, 101)}
            print_agreement("one operator", save(Path(scratch), single))
            graphs = {str(seed): random_graph(seed) for seed in range(1000, 2000)}
            print_agreement("random graphs", save(Path(scratch), graphs))
