import random
import struct

import pytest

from modelfmt.errors import DamagedFileError, UnknownFormatError, UnsupportedFileError
from modelfmt.vendors import registry
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import MemorySource
from tests.support import shared
from tests.vendors.builders import bmodel
from tests.vendors.builders.bmodel import COEFFICIENTS, of_one_stage, tensor
from tests.vendors.builders.flat import inline, scalar, vector
from tests.vendors.reading import graph, model, models, operator_rows, program, weights


def test_info():
    assert model(of_one_stage()).info == {
        "name": "net",
        "entry": "net",
        "format": "bmodel",
        "format_version": "2.2",
        "producer": "TPU-MLIR",
        "version": "v1.20",
        "target": "BM1688",
        "core_num": 1,
        "build_time": "Mon Jan  5 10:00:00 2026",
        "build_option": "{'addr_mode': 'basic', 'dynamic': False}",
        "build_option_is_partial": True,
    }


def test_how_it_was_built_without_the_builders_folders():
    payload = bmodel.Payload()
    net = bmodel.net("net", [bmodel.stage(payload)]) | {5: scalar("i", 1)}
    kernels = {0: "/home/me/lib/kernels.so", 1: payload.add(b"k"), 2: scalar("i", 1)}
    slots = {6: kernels, 8: {0: "C:\\me\\cpuop.so"}, 9: scalar("I", 1)}
    found = model(bmodel.file(payload, [net], slots=slots))
    assert found.build_options == {"addr_mode": "io_alone", "dynamic": False}
    keys = ("kernel_module", "kernel_mode", "cpuop_module", "combined_weights")
    assert [found.info[key] for key in keys] == ["kernels.so", "rvti", "cpuop.so", True]
    assert model(bmodel.dynamic()).build_options["dynamic"] is True


def test_layers_that_fell_back_to_the_host_are_listed():
    data = bmodel.with_fallback()
    assert operator_rows(data) == [
        ("TPU_SUBNET", 2, "NPU", False, None),
        ("CPU_ONNX_NMS", 1, "CPU", False, 0),
        ("CPU_CUSTOM", 1, "CPU", True, None),
        ("SWITCH_SUBNET", 1, "CPU", False, 0),
    ]
    first, nms, *_, last = graph(data).layers()
    assert (first.inputs, nms.inputs, nms.shapes) == (("x",), ("boxes",), ((9, 3),))
    assert (first.live_bytes, last.shapes) == (None, ((-1, -1),))
    assert graph(data).parameters is None


def test_a_stage_without_subnets_and_each_corpus_file_run_on_the_tpu():
    on_the_tpu = [("TPU_SUBNET", 1, "NPU", False, None)]
    assert operator_rows(of_one_stage(slots={12: None})) == on_the_tpu
    found = [operator_rows(path.read_bytes()) for path in shared("corpus/bmodel").iterdir()]
    assert found == [on_the_tpu] * 4


def test_an_old_file_does_not_name_its_compiler():
    assert not {"producer", "version"} & model(of_one_stage(version="2.2")).info.keys()


def test_each_stage_of_each_net_is_a_model():
    data = bmodel.with_stages()
    found = [(m.name, m.entry, m.inputs[0].shape[0], m.device) for m in models(data).values()]
    assert found == [
        ("detect", "detect", 1, None),
        ("detect#1", "detect", 4, None),
        ("classify", "classify", 2, None),
    ]
    assert weights(data, 0) == weights(data, 2) == {"coefficients": COEFFICIENTS}


def test_a_cascade_says_where_and_when_each_net_runs():
    parts = models(bmodel.cascade()).values()
    assert [(m.device, m.info["cascade_step"]) for m in parts] == [(0, 0), (1, 0), (0, 1)]
    facts = {(m.info["cascade"], m.info["device_num"], m.info["kernel_module"]) for m in parts}
    assert facts == {("whole", 2, "kernels.so")}


def test_only_an_inputs_scale_is_a_multiplier():
    stored = {"shape": [2], "dtype": "UINT8", "scale": 4.0, "zero_point": 7}
    found = model(of_one_stage([tensor("x", **stored)], [tensor("y", **stored)]))
    quants = {name: (q.scale, q.zero_point) for name, q in found.quant_info.items()}
    assert quants == {"x": ((0.25,), (7,)), "y": ((4.0,), (7,))}


@pytest.mark.parametrize(
    ("dtype", "stored", "expected"),
    [
        ("FLOAT32", 0.5, "not quantized"),
        ("INT32", None, "not quantized"),
        ("INT16", 0.5, (2.0,)),
        ("INT8", None, (1.0,)),
        ("INT8", 0.0, None),
        ("INT8", float("nan"), None),
    ],
)
def test_which_scales_mean_something(dtype, stored, expected):
    quant = model(of_one_stage([tensor("x", [2], dtype, scale=stored)])).inputs[0].quant
    assert (quant.scale if quant else "not quantized") == expected


@pytest.mark.parametrize(
    ("dtype", "mode", "format_", "stride"),
    [
        ("INT8", 0, "FMT_ND", (12, 4, 2, 1)),
        ("INT16", 1, "FMT_2N", (48, 16, 8, 4)),
        ("INT8", 2, "FMT_4N", (48, 16, 8, 4)),
        ("INT8", 9, "FMT_BMODEL_9", None),
    ],
)
def test_store_modes(dtype, mode, format_, stride):
    x = model(of_one_stage([tensor("x", [5, 3, 2, 2], dtype, mode=mode, size=192)])).inputs[0]
    assert (x.format, x.stride, x.allocated_size) == (format_, stride, 192)


@pytest.mark.parametrize(
    ("batch", "size", "shape"),
    [(1, 0, (-1, 3, 8, 8)), (0, 1, (4, 3, -1, -1)), (1, 1, (-1, 3, -1, -1)), (0, 0, (-1,) * 4)],
)
def test_a_dynamic_stage_has_upper_bounds(batch, size, shape):
    found = model(bmodel.dynamic(batch, size))
    assert (found.inputs[0].shape, found.inputs[0].upper_bound) == (shape, (4, 3, 8, 8))
    assert (found.outputs[0].shape, found.outputs[0].upper_bound) == ((-1, -1), (1, 10))
    assert (found.mem_usage.kernel, found.mem_usage.inout) == (100, 4 * 768)


def test_memory_counts_the_commands_of_stage_and_subnet_once():
    memory = model(of_one_stage()).mem_usage
    assert (memory.kernel, memory.weights, memory.inout) == (64 + 32, 256, 4 * 48)
    assert (memory.workspace, memory.total) == ((4096,), 4640)


def test_each_core_loads_its_commands_even_if_they_are_stored_once():
    found = model(bmodel.on_two_cores())
    assert (found.info["core_num"], found.mem_usage.kernel) == (2, (64 + 32) + (64 + 16 + 8))


def test_separate_arenas_and_io():
    slots = {14: vector("Q", [4000, 96]), 18: scalar("Q", 1000)}
    memory = model(of_one_stage(slots=slots)).mem_usage
    assert (memory.workspace, memory.inout) == ((4000, 96), 4 * 48 + 1000)


def test_encrypted_coefficients_are_listed_but_not_readable():
    coefficients = {2: inline("QQ", 0, 96), 4: scalar("i", 1), 5: scalar("Q", 80)}
    data = of_one_stage(slots={4: coefficients})
    assert (weights(data), model(data).mem_usage.weights) == ({"coefficients": None}, 80)


def test_an_encrypted_file_is_named():
    data = of_one_stage()
    with pytest.raises(UnknownFormatError, match=r"bmodel file is encrypted.*can wrap it"):
        program(data[:8] + random.Random(0).randbytes(len(data) - 8))


def test_the_retired_layout_is_named():
    with pytest.raises(UnsupportedFileError, match="bmodel file has the retired layout"):
        program(bmodel.file(bmodel.Payload(), [{0: "net", 1: [{}]}]))


class Padded(MemorySource):
    """A file that claims to go on after its bytes, which a reader must never look at."""

    def __init__(self, data, size):
        super().__init__(data)
        self._whole, self.size = data, size

    def data(self):
        return self._whole


@pytest.mark.parametrize("length_bits", [32, 64])
def test_a_payload_above_4_gib(length_bits):
    size = (5 << 30) + 96
    coefficients = {2: inline("QQ", 96, 5 << 30)}
    data = of_one_stage(slots={4: coefficients}, length=size % (1 << length_bits))
    whole = 64 + struct.unpack_from("<I", data, 8)[0] + size
    format_ = registry.by_name("bmodel")
    assert (
        registry.read(format_, Bundle(Padded(data, whole))).submodels[0].weights[0].size == 5 << 30
    )
    for found in (whole - 1, 2 << 30, len(data)):
        with pytest.raises(DamagedFileError, match=f"found {found} bytes, expected {whole};"):
            registry.read(format_, Bundle(Padded(data, found)))


@pytest.mark.parametrize("data", bmodel.samples().values(), ids=bmodel.samples())
def test_every_cut_is_truncated(data):
    for size in range(4, len(data)):
        with pytest.raises(DamagedFileError, match="bmodel file is truncated"):
            program(data[:size])


def test_one_tensor_cannot_stand_for_millions():
    payload = bmodel.Payload()
    stage = bmodel.stage(payload, [tensor("x", [1])] * 1000)
    with pytest.raises(DamagedFileError, match="far more than its size"):
        program(bmodel.file(payload, [bmodel.net("net", [stage] * 1000)]))


@pytest.mark.parametrize(("code", "dtype"), [(12, "FLOAT8_E5M2"), (13, "FLOAT8_E4M3FN")])
def test_an_eight_bit_float_has_its_name_and_a_stride(code, dtype):
    [found] = model(of_one_stage([tensor("x", [2, 3]) | {1: scalar("I", code)}])).inputs
    assert (found.dtype, found.stride) == (dtype, (3, 1))


def _with_coefficients(slots):
    payload = bmodel.Payload()
    stage = bmodel.stage(payload, slots={4: payload.coefficients() | slots})
    return bmodel.file(payload, [bmodel.net("net", [stage])])


REPAIRED = {
    "'a' and 'b': the scale": of_one_stage([tensor(n, [1], "INT8", scale=0.0) for n in "ab"]),
    "'x#1': the name": of_one_stage([tensor("x", [1]), tensor("x", [2])]),
    "'net': the check code": _with_coefficients({1: b"short"}),
    "'net': the weights are assumed": _with_coefficients({4: scalar("i", 1)}),
}


@pytest.mark.parametrize("opening", REPAIRED)
def test_each_kind_of_repair_gives_one_warning(opening):
    [warning] = program(REPAIRED[opening]).warnings
    assert warning.startswith(opening)


def test_sound_files_give_no_warning():
    assert not any(program(data).warnings for data in bmodel.samples().values())
