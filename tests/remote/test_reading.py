"""A URL reads as the file does, in few requests and few bytes."""

import os
import random
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import helper, numpy_helper

import modelfmt
from modelfmt.container.header import MAX_LENGTH, decode_header
from modelfmt.wire.remote import open_url
from modelfmt.wire.source import Extent
from tests.remote.material import BIRDS, arrays, container, noise
from tests.support import FIXTURES, modelfmt_cli, readmodel, report, shared


def test_inspecting_a_container_fetches_header_and_metadata(server, tmp_path):
    data = container(tmp_path, arrays(300, 5000))
    header = decode_header(data[:MAX_LENGTH], len(data))
    assert report(server.add("made.bin", data), "--all") == report(tmp_path / "made.bin", "--all")
    assert [r.range for r in server.requests] == [(0, 512), (header.metadata_offset, len(data))]
    assert {r.headers["Accept-Encoding"] for r in server.requests} == {"identity"}


@pytest.mark.parametrize("name", ["w1", "w7", "w19"])
@pytest.mark.parametrize("size", [1000, 300_000])
def test_one_weight_fetches_its_segment(server, tmp_path, name, size):
    weights = arrays(20, size)
    with modelfmt.open(server.add("m.bin", container(tmp_path, weights))) as file:
        server.requests.clear()
        assert np.array_equal(file.weights()[name], weights[name])
    assert [request.body_bytes for request in server.requests] == [size]


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("size", [1000, 1024])
def test_thousands_of_segments_take_few_requests(server, tmp_path, compress, size):
    weights = arrays(3000, size)
    data = container(tmp_path, weights, compress=compress)
    url = server.add("m.bin", data)
    for command in (
        ["verify", url],
        ["extract", url, "--weights", "-o", tmp_path],
        ["pack", url, "-o", tmp_path / "again.bin", *["--compress"] * compress],
    ):
        server.requests.clear()
        assert modelfmt_cli(*command).code == 0
        assert len(server.requests) <= 12
        assert server.body_bytes <= 1.2 * len(data)
    assert (tmp_path / "again.bin").read_bytes() == data
    extracted = safetensors.numpy.load_file(tmp_path / "weights.safetensors")
    assert all(np.array_equal(extracted[name], weights[name]) for name in weights)


def test_verify_names_a_damaged_weight(server, tmp_path):
    weights = arrays(5, 1000)
    data = bytearray(container(tmp_path, weights))
    data[data.index(weights["w3"].tobytes())] ^= 1
    (problem,) = modelfmt.verify(server.add("m.bin", bytes(data))).problems
    assert "'w3'" in problem


@pytest.mark.parametrize("name", ["colors.onnx", "colors.tflite", "birds.bin", "llm.bin"])
def test_a_url_packs_as_its_file_does(server, tmp_path, name):
    modelfmt.pack(server.add(name, (FIXTURES / name).read_bytes()), tmp_path / "remote.bin")
    modelfmt.pack(FIXTURES / name, tmp_path / "local.bin")
    assert (tmp_path / "remote.bin").read_bytes() == (tmp_path / "local.bin").read_bytes()


@pytest.mark.parametrize("kind", ["bmodel", "mnn", "onnx", "pte", "rknn", "safetensors", "tflite"])
def test_the_corpus_reads_as_from_disk(server, kind):
    paths = [path for path in shared(f"corpus/{kind}").iterdir() if path.is_file()]
    urls = [server.add(path.name, path.read_bytes()) for path in paths]
    for path, url in zip(paths, urls, strict=True):
        assert readmodel(url, "--all")[:2] == readmodel(path, "--all")[:2]


def onnx_model(weights):
    value = helper.make_tensor_value_info("x", onnx.TensorProto.UINT8, [1])
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    return helper.make_model(helper.make_graph([], "g", [value], [value], tensors))


def test_vendor_files_are_inspected_without_their_weights(server):
    weights = arrays(8, 1 << 20)
    for data, most_requests in [
        (safetensors.numpy.save(weights), 2),
        (onnx_model(weights).SerializeToString(), 11),
    ]:
        server.requests.clear()
        with modelfmt.open(server.add("model", data)) as file:
            assert sorted(file.weights()) == sorted(weights)
            assert len(server.requests) <= most_requests
            assert server.body_bytes < len(data) / 40
            assert np.array_equal(file.weights()["w5"], weights["w5"])


def test_external_data_is_found_beside_the_url(server, tmp_path):
    weights = arrays(2, 5000)
    options = {"save_as_external_data": True, "location": "a b#1.data"}
    onnx.save(onnx_model(weights), tmp_path / "m.onnx", **options)
    url = server.add("v1/m.onnx", (tmp_path / "m.onnx").read_bytes()) + "?token=a/b"
    with pytest.warns(modelfmt.ModelWarning, match="missing data file"):
        modelfmt.open(url).close()
    server.add("v1/a b#1.data", (tmp_path / "a b#1.data").read_bytes())
    with modelfmt.open(url) as file:
        assert np.array_equal(file.weights()["w1"], weights["w1"])
    assert server.requests[-1].target == "/v1/a%20b%231.data?token=a/b"


@pytest.mark.parametrize("name", ["../x", "a/../../x", "/x", "//x", "..\\x", "a::memory://x"])
def test_a_sibling_cannot_leave_the_folder(server, name):
    with pytest.raises(modelfmt.UnsupportedFileError, match="leaves the model's folder"):
        open_url(server.add("a/m.bin", BIRDS)).sibling(name)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("a/caf%C3%A9%20au%20lait.onnx?x=1/y#z", "café au lait.onnx"),
        ("café au lait.onnx", "café au lait.onnx"),
        ("..%2F..%5Cx%00%0A.bin", ".._.._x__.bin"),
        ("a/%2E%2E", "model"),
        ("", "model"),
        ("é" * 200 + ".bin", "é" * 125 + ".bin"),
    ],
)
def test_the_base_name_is_a_safe_file_name(server, path, name):
    server.add("m", b"data")
    server.answer = lambda request: server.ranged(type(request)("/m", request.headers))
    assert open_url(server.url("") + path).base_name == name


def test_a_signed_url_is_sent_as_typed(server):
    server.add("a+b=/~m.bin", BIRDS)
    target = "/a%2Bb%3D/%7Em.bin?key=a%2Fb%3A&sig=x+y%3d"
    assert modelfmt.verify(f"HTTP://{server.address}{target}#part").ok
    assert {request.target for request in server.requests} == {target}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("manner", ["exact", "shortened", "widened"])
def test_any_reads_give_the_files_bytes(server, monkeypatch, seed, manner):
    for name, value in [("PAGE_BYTES", 64), ("WINDOW_BYTES", 4096), ("KEPT_BYTES", 8192)]:
        monkeypatch.setattr(f"modelfmt.wire.remote.{name}", value)
    spans = {
        "exact": lambda start, end: (start, end),
        "shortened": lambda start, end: (start, min(end, start + 700)),
        "widened": lambda start, end: (start // 1000 * 1000, end + 100),
    }
    server.answer = lambda request: server.ranged(request, spans[manner](*request.range))
    monkeypatch.setattr("modelfmt.wire.source.PAGE_BYTES", 64)
    data, rng = noise(30_000), random.Random(seed)
    remote, start, end = open_url(server.add("f", data)), 0, 0
    for _ in range(80):
        size = rng.choice([0, 1, 60, 200, 5000])
        start = rng.choice([end, max(start - size, 0), rng.randrange(len(data))])
        end = min(start + size, len(data))
        size, middle = end - start, (start + end) // 2
        reads = [
            (remote.read, start, size),
            (remote.view, start, size),
            (remote.data().__getitem__, slice(start, end)),
            (lambda *extent: b"".join(remote.blocks(*extent)), start, size),
            (
                lambda *extents: b"".join(remote.gather(extents)),
                *(Extent(start, middle - start), Extent(middle, end - middle)),
            ),
        ]
        read, *arguments = rng.choice(reads)
        assert read(*arguments) == data[start:end]
    pages = remote.data()
    assert (len(pages), pages[len(data) - 1], pages[-3:99_999]) == (len(data), data[-1], data[-3:])
    with pytest.raises(IndexError):
        pages[len(data)]
    with pytest.raises(modelfmt.DamagedFileError, match="truncated"):
        remote.read(len(data), 1)


@pytest.mark.parametrize("step", [4000, -4000])
def test_a_walk_in_either_direction_takes_few_requests(server, step):
    data = noise(4 << 20)
    pages = open_url(server.add("f", data)).data()
    assert bytes(pages[at] for at in range(len(data))[::step]) == data[::step]
    assert len(server.requests) <= 8
    assert server.body_bytes == len(data)


def test_what_is_kept_is_bounded(server, monkeypatch):
    monkeypatch.setattr("modelfmt.wire.remote.WINDOW_BYTES", 1 << 17)
    monkeypatch.setattr("modelfmt.wire.remote.KEPT_BYTES", 1 << 19)
    monkeypatch.setattr("modelfmt.wire.source._KEPT_PAGES", 32)
    data = noise(12 << 20)
    pages = open_url(server.add("f", data)).data()
    tracemalloc.start()
    try:
        assert bytes(pages[at] for at in range(0, len(data), 8000)) == data[::8000]
        assert tracemalloc.get_traced_memory()[1] < 3 << 20
    finally:
        tracemalloc.stop()


def test_threads_share_an_open_file(server, tmp_path):
    weights = arrays(200, 20_000)
    names = random.Random(0).sample(list(weights), len(weights))
    url = server.add("m.bin", container(tmp_path, weights))
    with modelfmt.open(url) as file, ThreadPoolExecutor(8) as pool:
        for name, array in zip(names, pool.map(file.weights().__getitem__, names), strict=True):
            assert np.array_equal(array, weights[name])


@pytest.mark.parametrize(("length", "requests"), [(100, 1), (65_536, 1), (70_000, 2), (900_000, 2)])
def test_a_shards_header_takes_one_or_two_requests(server, length, requests):
    data = noise(1 << 20)
    server.add("shard", data)
    index = open_url(server.add("index", b"{}"))
    server.requests.clear()
    shard = index.sibling("shard")
    for offset, size in [(0, 8), (8, min(length, 65_536)), (8, length)]:
        assert shard.read(offset, size) == data[offset : offset + size]
    assert len(server.requests) == requests


def test_sixteen_requests_run_at_once_and_keep_their_connections(server):
    index, all_arrived = open_url(server.add("f", b"data")), threading.Barrier(16, timeout=30)

    def answer(request):
        all_arrived.wait()
        return server.ranged(request)

    server.answer = answer
    with ThreadPoolExecutor(16) as pool:
        for _ in range(2):
            assert [shard.size for shard in pool.map(index.sibling, ["f"] * 16)] == [4] * 16
    assert len({request.client_port for request in server.requests}) == 16


READ_AROUND_A_FORK = """
import os, sys, modelfmt
weights = modelfmt.open(sys.argv[1]).weights()
if os.fork() == 0:
    print(weights.raw("w2")[0])
    sys.exit()
os.wait()
print(weights.raw("w4")[0])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_reads_and_leaves_its_parent_able_to(server, tmp_path):
    weights = arrays(6, 50_000)
    url = server.add("m.bin", container(tmp_path, weights))
    line = [sys.executable, "-W", "ignore:This process", "-c", READ_AROUND_A_FORK, url]
    done = subprocess.run(line, capture_output=True, text=True, timeout=60)
    assert (done.stdout.split(), done.stderr) == ([str(weights[n][0]) for n in ("w2", "w4")], "")
