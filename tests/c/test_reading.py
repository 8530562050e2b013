"""The loader for boards finds in a sound container what the library does."""

import random
import re
import warnings

import numpy as np
import pytest
from blake3 import blake3
from hypothesis import given, settings

import modelfmt
from tests import strategies
from tests.c.loader import (
    CHECKSUMS,
    DIGESTS,
    MESSAGES,
    MINIMAL,
    NOTHING,
    SOURCE,
    assert_agrees,
    error,
    payload,
    write,
)
from tests.container.samples import SCHEMA, forge, with_header, write_quantized
from tests.support import FIXTURES, shared
from tests.vendors.test_corpus import listed

GOLDEN = [*sorted(FIXTURES.glob("v1*/**/*.bin")), FIXTURES / "birds.bin", FIXTURES / "llm.bin"]
CORPORA = ("corpus", "corpus-npu", "corpus-runtimes", "corpus-micro")


@pytest.mark.parametrize("check", [DIGESTS, CHECKSUMS, NOTHING])
@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.name)
def test_golden_files(driver, path, check):
    assert_agrees(driver, path, check=check)


@pytest.mark.parametrize("compress", [False, True], ids=["plain", "compressed"])
@pytest.mark.parametrize("name", [name for corpus in CORPORA for name in listed(corpus)])
def test_packed_corpus(driver, tmp_path, name, compress):
    with warnings.catch_warnings(action="ignore"):
        modelfmt.pack(shared(name), tmp_path / "m", compress=compress, sync=False)
        assert_agrees(driver, tmp_path / "m", eager=1, check=CHECKSUMS if compress else DIGESTS)


@pytest.mark.filterwarnings("ignore::modelfmt.ModelWarning")  # Its values are arbitrary.
@settings(max_examples=40)
@given(strategies.models())
def test_any_model(driver, tmp_path_factory, model):
    assert_agrees(driver, write(tmp_path_factory.getbasetemp() / "any.bin", model))


@pytest.mark.parametrize("step", [1, 63, 1024, 1 << 20])
def test_blake3_agrees_with_the_reference(driver, step):
    data = random.Random(step).randbytes(130 << 10)
    edges = {1024 * chunks + more for chunks in (*range(1, 10), 31, 128) for more in (-1, 0, 1)}
    inputs = [data[:size] for size in sorted({*range(130), *edges})]
    assert driver.each(inputs, hash=step) == [blake3(data).hexdigest() for data in inputs]


def test_field_ids_are_those_of_the_schema():
    schema = re.sub(r"//.*", "", SCHEMA.read_text())
    declared = {
        f"{re.sub(r'(?<=.)(?=[A-Z])', '_', table)}_{field}".upper(): number
        for table, body in re.findall(r"table (\w+)[^{]*\{([^}]*)\}", schema)
        for field, number in re.findall(r"(\w+):[^;]*?\(id: (\d+)", body)
    }
    used = dict(re.findall(r"(\w+) = (\d+)", (SOURCE / "src/schema.h").read_text()))
    assert len(used) > 60
    assert used.items() <= declared.items()


def test_only_raw_weights_are_in_place(driver):
    weights = driver((FIXTURES / "v1/compressed.bin").read_bytes())["models"][0]["weights"]
    in_place = {weight["name"] for weight in weights if weight["payload"]["in_place"]}
    assert in_place == {"nibbles", "empty", "padded", "blocks"}


def test_finds_weights_among_a_thousand(driver, tmp_path):
    # The last two sort one way as UTF-8 and the other way as UTF-16.
    awkward = ["a", "a.", "a.b", "a\0", "aa", "aé", "Z", "~", "é", "权", "权重", "\uff5e", "😀"]
    names = awkward + [f"layer.{number}" for number in range(1000 - len(awkward))]
    random.Random(1).shuffle(names)
    arrays = {name: np.full(1 + row % 7, row, np.int32) for row, name in enumerate(names)}
    path = write(tmp_path / "m", weights=arrays)
    assert_agrees(driver, path)
    for name in "", "A", "a.b.", "layer.", "è", "权重重", "😁", "ne", "nett":
        assert driver(path.read_bytes(), find=name) == [MESSAGES["NOT_FOUND"]] * 4


def test_a_scale_in_the_inner_quantization_is_never_reported_as_absent(driver, tmp_path):
    (model,) = driver(write_quantized(tmp_path / "m").read_bytes())["models"]
    assert model["inputs"][0]["quant"]["scale"] == [0.25]
    assert [weight["quant"] for weight in model["weights"]] == [error("INNER_QUANT")] * 2

    (model,) = driver(write_quantized(tmp_path / "m", edited=True).read_bytes())["models"]
    assert model["weights"][0]["quant"]["zero_point"] == [1]
    assert driver(MINIMAL)["models"][0]["weights"][0]["quant"] == error("NO_QUANT")


def test_what_is_not_stated_is_absent(driver, tmp_path):
    scaled = modelfmt.Tensor(name="x", dtype="INT8", quant=modelfmt.Quant(scale=[0.5]))
    usage = modelfmt.MemUsage(kernel=0, weights=5, workspace=[])
    path = write(tmp_path / "m", modelfmt.Model(name="net", inputs=[scaled], mem_usage=usage))
    assert_agrees(driver, path)
    (model,) = driver(path.read_bytes())["models"]
    (tensor,), memory = model["inputs"], model["memory"]
    assert [tensor[key] for key in ("shape", "stride", "format", "allocated_size")] == [None] * 4
    assert (tensor["quant"]["zero_point"], tensor["quant"]["axis"]) == (None, None)
    assert memory["kernel"] == memory["workspace"] == [0, "declared"]
    assert memory["inout"] is memory["total"] is model["device"] is None


def test_the_deepest_value_that_the_library_writes(driver, tmp_path):
    def nested(depth):
        return [nested(depth - 1)] if depth else 1

    def is_allowed(depth):
        try:
            return modelfmt.Model(info={"deep": nested(depth)}) is not None
        except modelfmt.SpecError:
            return False

    value = nested(max(filter(is_allowed, range(40))))
    assert_agrees(driver, write(tmp_path / "m", modelfmt.Model(info={"deep": value})))


def test_a_weight_may_have_a_dynamic_dimension(driver, tmp_path):
    weight = modelfmt.Tensor(name="w", dtype="INT16", shape=[-1, 3]), bytes(12)
    assert_agrees(driver, write(tmp_path / "m", weights={"w": weight}))


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int32", "float64"])
def test_any_range_of_a_compressed_segment(driver, tmp_path, dtype):
    """Our writer gives a compressed weight a whole segment, but the format allows a part of one."""
    array = (np.arange(300_000 // np.dtype(dtype).itemsize) % 251).astype(dtype)
    data = write(tmp_path / "m", compress=True, weights={"w": array}).read_bytes()
    ranges = [(0, 1), (3, 299_990), (149_999, 70), (299_999, 1), (200_000, 0), (0, 300_000)]

    def change(document):
        assert document["segments"]["chunk_size"][0] < array.nbytes
        rows = range(len(ranges))
        document["models"][0]["weights"] = {
            "names": list(b"abcdef"),
            "name_ends": [row + 1 for row in rows],
            "sorted_rows": list(rows),
            "kinds": [{}],
            "kind": [0] * len(rows),
            "segment": [0] * len(rows),
            "offset": [offset for offset, _ in ranges],
            "size": [size for _, size in ranges],
        }

    weights = driver(forge(data, tmp_path, change))["models"][0]["weights"]
    assert [weight["payload"] for weight in weights] == [
        payload(array.tobytes()[offset : offset + size]) | {"in_place": False}
        for offset, size in ranges
    ]


def test_ignores_a_newer_minor_version_and_bytes_past_the_end(driver):
    assert driver(with_header(MINIMAL, 10, "H", 7) + b"\xff" * 100) == driver(MINIMAL)


def test_the_core_reads_all_that_is_not_compressed(core_driver):
    for name in "v1/plain.bin", "v1/programs.bin", "v1/shared.bin", "llm.bin":
        assert_agrees(core_driver, FIXTURES / name, check=CHECKSUMS)
    found = core_driver((FIXTURES / "v1/compressed.bin").read_bytes(), eager=1)
    program, table, _ = found["files"]
    assert program["payload"] == error("BUILT_WITHOUT_DECOMPRESSION")
    assert table["payload"]["size"] == 5
