import json

import pytest

import modelfmt
from modelfmt.errors import DamagedFileError, UnknownFormatError
from modelfmt.vendors import registry
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import MemorySource
from tests.support import shared
from tests.vendors.builders import executorch as pte
from tests.vendors.builders.executorch import WEIGHT, constant, file, simple, tensor
from tests.vendors.builders.flat import build, scalar
from tests.vendors.reading import graph, model, models, operator_rows, program, weights
from tests.vendors.unmarked import operator_counts


def test_a_plain_method():
    data = file([simple()])
    found = model(data)
    assert (found.name, found.entry, found.build_options) == ("forward", "forward", None)
    assert (found.info["format"], found.info["format_version"]) == ("executorch", "ET12")
    io = [(t.name, t.dtype, t.shape, t.stride) for t in found.inputs + found.outputs]
    assert io == [("#0", "FLOAT32", (1, 3), (12, 4)), ("#1", "FLOAT32", (1, 2), (8, 4))]
    memory = found.mem_usage
    assert (memory.kernel, memory.weights, memory.inout) == (len(data), 0, 0)
    assert (memory.workspace, memory.basis["workspace"]) == ((64,), "declared")


def test_forward_is_the_default_and_getters_are_metadata():
    found = models(pte.with_getters())
    assert list(found) == ["forward", "encode"]
    assert found["encode"].info["metadata"] == {
        "get_bos_id": 0,
        "get_eos_ids": [2, 3],
        "get_floor": "-inf",
        "use_cache": False,
        "get_family": "tiny",
        "get_table": {"dtype": "FLOAT32", "shape": [4]},
    }


def test_a_method_that_computes_from_no_input_is_a_model():
    assert list(models(file([simple(), pte.method("next", [], [tensor([1])])]))) == [
        "forward",
        "next",
    ]


def test_a_file_of_only_getters_still_opens():
    assert model(file([pte.getter("get_size", pte.integer(3))])).outputs[0].dtype == "INT64"


def test_arguments_of_every_kind():
    found = model(pte.with_varied_arguments())
    image, tokens, number = found.inputs
    assert (image.shape, image.stride) == ((1, 3, 4, 5), (240, 4, 60, 12))
    assert (image.format, image.runtime_format) == ("FMT_NCHW", "FMT_NHWC")
    assert (tokens.shape, tokens.upper_bound, tokens.stride) == ((-1, -1), (2, 8), (-1, 8))
    assert (number.dtype, number.shape, number.stride) == ("INT64", (), None)
    unbounded, nothing = found.outputs
    assert (unbounded.shape, unbounded.upper_bound) == ((-1, -1), None)
    assert (nothing.dtype, nothing.shape) == (None, None)
    assert (found.mem_usage.inout, found.mem_usage.workspace) == (240 + 128, (128, 32))


@pytest.mark.parametrize("header_length", [24, 32])
def test_constants_that_share_their_data_count_once(header_length):
    data = pte.with_constants(header_length=header_length)
    assert weights(data) == {"fc.weight": WEIGHT, "constant#3": WEIGHT, "constant#4": WEIGHT[:8]}
    assert model(data).mem_usage.weights == 24 + 8


def test_data_inside_the_flatbuffer():
    data = pte.with_inline_data()
    assert weights(data) == {"constant#2": WEIGHT}
    assert model(data).mem_usage.kernel == len(data) - len(WEIGHT)


def test_an_external_constant_is_listed_and_a_permuted_one_has_a_stride():
    others = [constant([100], name="outside"), constant([2, 3], 1, name="turned", order=[1, 0])]
    data = file([simple(others=others)], [WEIGHT], constants=[0])
    assert weights(data) == {"outside": None, "turned": WEIGHT}
    assert program(data).submodels[0].weights[1].tensor.stride == (4, 8)
    assert (model(data).info["external_weights"], model(data).mem_usage.weights) == (1, 424)


def test_the_initial_values_of_mutable_tensors_are_weights():
    data = pte.with_mutable_tensors()
    assert weights(data) == {"frozen": WEIGHT[:8], "trained": WEIGHT[8:16], "state": WEIGHT[16:]}
    assert model(data).mem_usage.weights == 24


def test_a_delegates_weights_are_known_only_where_the_program_holds_them_all():
    whole, partial = pte.with_xnnpack("w"), pte.with_xnnpack("w", "outside")
    assert (model(whole).mem_usage.weights, len(program(whole).warnings)) == (24, 0)
    assert (model(partial).mem_usage.weights, model(partial).info["external_weights"]) == (None, 1)


def test_real_programs():
    with modelfmt.open(shared("cases/readers/et_mutable.pte")) as mutable:
        assert mutable.weights()["fc.weight"].nbytes == 64
    data = shared("corpus/pte/conv_xnnpack.pte").read_bytes()
    key = next(iter(weights(data))).encode()
    assert model(data.replace(key, key[::-1], 1)).info["external_weights"] == 1


def test_delegates_and_their_options():
    found = model(pte.delegated())
    assert found.info["delegates"] == ["Npu", "Cpu"]
    assert found.build_options == {
        "Npu": {"target": "npu-2", "level": b"\x02\0\0\0"},
        "Npu#1": {"target": "dsp", "table": "<1025 bytes>"},
    }


@pytest.mark.parametrize(("names", "basis"), [(["a"], "computed"), (["a", "b"], "estimated")])
def test_named_data_may_belong_to_any_delegate(names, basis):
    data = pte.delegated(names)
    assert weights(data) == {"w": WEIGHT, "w_again": WEIGHT}
    assert (model(data).mem_usage.weights, model(data).mem_usage.basis["weights"]) == (24, basis)


def test_weights_inside_a_delegate_are_unknown():
    assert model(pte.with_inline_data()).mem_usage.weights is None


def test_another_version_is_named():
    with pytest.raises(UnknownFormatError, match="ExecuTorch file has version 'ET13'"):
        program(file([simple()]).replace(b"ET12", b"ET13"))


def test_text_is_not_taken_for_a_program():
    assert registry.detect(Bundle(MemorySource(b"RESNET12 results\n"))) is None


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (constant([7], 1), "larger than its data"),
        (constant([1], 2), "entry 2 of a list of 2"),
        (constant([2, 3], 1, order=[0, 0]), "dimension order"),
        (constant([-2, -3], 1), "no plausible shape"),
    ],
)
def test_damaged_constants(value, cause):
    with pytest.raises(DamagedFileError, match=f"ExecuTorch file is damaged.*{cause}"):
        program(file([simple(others=[value])], [WEIGHT], constants=[0]))


@pytest.mark.parametrize(
    "data", [pte.with_constants(header_length=24), pte.delegated()], ids=["old", "new"]
)
def test_every_cut_is_truncated(data):
    for size in range(6, len(data)):
        with pytest.raises(DamagedFileError, match="ExecuTorch file is truncated"):
            program(data[:size])


def test_a_cut_inside_inline_weights_is_truncated():
    data = pte.with_inline_data()
    with pytest.raises(DamagedFileError, match="ExecuTorch file is truncated"):
        program(data[: data.index(WEIGHT) + 5])


def test_methods_cannot_multiply_what_they_all_repeat():
    getter = pte.getter("get_text", pte.value(6, {0: "x" * 50_000}))
    with pytest.raises(DamagedFileError, match="far more than its size"):
        program(file([getter, *[simple()] * 1000]))


@pytest.mark.parametrize("offset", [1 << 40, (1 << 64) - 1])
def test_an_empty_segment_cannot_lie_outside_the_file(offset):
    forward = simple(delegates=[pte.delegate("Npu", 0)])
    data = file([forward], named={"w": 0}, slots={4: [{0: scalar("Q", offset)}]})
    [weight] = program(data).submodels[0].weights
    assert (weight.offset, weight.size) == (len(data), 0)


def test_kernels_and_delegates_are_operators():
    data = pte.with_calls()
    assert operator_rows(data) == [
        ("EthosUBackend", 1, "NPU", True, None),
        ("aten::convolution.out", 1, "CPU", False, 2 * 25 * 3),
        ("aten::split_copy.out", 1, "CPU", False, 0),
        ("aten::mm.out", 1, "CPU", False, 125),
        ("mine::score.out", 1, "CPU", True, None),
    ]
    delegate, convolution, split, *_ = graph(data).layers()
    assert (delegate.inputs, delegate.outputs) == ((model(data).inputs[0].name,), ("tensor#2",))
    assert (convolution.inputs, convolution.shapes) == (("tensor#2", "filter"), ((1, 2, 5, 5),))
    assert (split.outputs, split.live_bytes) == (("tensor#6", "tensor#7"), 400)


def test_macs_of_a_transposed_convolution_and_behind_a_branch():
    assert graph(pte.with_calls(transposed=True)).layers()[1].macs == 3 * 16 * 3
    assert [row.macs for row in graph(pte.with_calls(jumps=True)).layers()[1:4]] == [None, 0, None]


def qnn_options(backend_type):
    return {"qnn_compile_spec": build({1: {0: scalar("i", backend_type)}})}


@pytest.mark.parametrize(
    ("backend", "options", "targets"),
    [
        ("XnnpackBackend", {}, [None, None]),
        ("VulkanBackend", {}, [None, "CPU"]),
        ("QnnBackend", qnn_options(2), ["NPU", "CPU"]),
        ("QnnBackend", qnn_options(1), [None, "CPU"]),
        ("QnnBackend", {"qnn_compile_spec": b"junk"}, [None, "CPU"]),
    ],
)
def test_targets_show_only_beside_an_accelerator(backend, options, targets):
    layers = graph(pte.with_calls(backend, options=options)).layers()
    assert [layer.target for layer in layers[:2]] == targets


def test_parameters_are_unknown_beside_a_delegate():
    assert graph(pte.with_constants()).parameters == 6 + 6 + 2
    assert graph(pte.with_calls()).parameters is None
    compute = graph(shared("corpus-runtimes/ptd/linear.pte").read_bytes()).computation().compute
    assert (compute.parameters, compute.macs) == (12, 27)


def test_options_lose_the_folders_of_the_builders_machine():
    options = {
        "flags": b"--config=/home/me/vela.ini --out C:\\me\\out a/b/c https://x.org/y/z",
        "binary": b"\0\1/home/me/lib.so\0",
    }
    assert model(pte.with_calls("Npu", options=options)).build_options["Npu"] == {
        "flags": "--config=vela.ini --out out a/b/c https://x.org/y/z",
        "binary": "<18 bytes>",
    }


def test_operators_of_the_corpus():
    listed = json.loads(shared("corpus/operators.json").read_text())
    expected = {name: facts for name, facts in listed.items() if name.startswith("pte/")}
    assert len(expected) == 4
    for name, facts in expected.items():
        submodels = program(shared(f"corpus/{name}").read_bytes()).submodels
        found = {each.model.name: operator_counts(each.graph()) for each in submodels}
        assert found == facts.get("models", {"forward": facts["operators"]})
