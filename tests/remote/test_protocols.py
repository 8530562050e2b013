"""Protocols other than HTTP, and packages that are not installed."""

import json
import sys

import fsspec
import numpy as np
import pytest
import safetensors.numpy
from fsspec.implementations.memory import MemoryFileSystem

import modelfmt
from modelfmt.wire.remote import open_url
from tests.remote.material import BIRDS, arrays, noise
from tests.support import FIXTURES, modelfmt_cli, readmodel, report


@pytest.fixture
def memory(monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    return fsspec.filesystem("memory")


def test_a_container_in_memory(memory):
    memory.pipe("/models/birds.bin", BIRDS)
    assert report("memory://models/birds.bin", "--all") == report(FIXTURES / "birds.bin", "--all")
    assert modelfmt.verify("memory://models/birds.bin").ok


@pytest.mark.parametrize("folder", ["", "a%20b/"])
def test_shards_are_found_beside_their_index(memory, folder):
    weights = arrays(2, 3000)
    for name, array in weights.items():
        memory.pipe(f"/{folder}{name} .safetensors", safetensors.numpy.save({name: array}))
    index = {"weight_map": {name: f"{name} .safetensors" for name in weights}}
    memory.pipe(f"/{folder}index.json", json.dumps(index).encode())
    with modelfmt.open(f"memory://{folder}index.json") as file:
        assert all(np.array_equal(file.weights()[name], weights[name]) for name in weights)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("memory://a/gone", "No such file"),
        ("memory://a", "Is a directory"),
        ("memory://a/empty", "the file is empty"),
        ("nonesuch://a/b", "no protocol 'nonesuch'"),
        ("zip://b::memory://a/empty", "chained URLs are not read"),
    ],
)
def test_what_cannot_be_read(memory, url, cause):
    memory.pipe("/a/empty", b"")
    code, _, stderr = readmodel(url)
    assert code == 3
    assert stderr.startswith(f"readmodel: {url}: ")
    assert cause in stderr


def test_a_replaced_file_is_noticed(memory):
    memory.pipe("/f", noise(1000))
    remote = open_url("memory://f")
    memory.pipe("/f", noise(1000, seed=1))
    with pytest.raises(OSError, match="changed while it was being read"):
        remote.read(600, 10)


def test_a_short_read_is_refused(memory, monkeypatch):
    memory.pipe("/f", noise(1000))
    monkeypatch.setattr(MemoryFileSystem, "cat_file", lambda *_, **__: b"short")
    with pytest.raises(OSError, match="asked for 512 bytes, and received 5"):
        open_url("memory://f")


@pytest.mark.parametrize(
    ("url", "cause"), [("memory://a/f", "KeyError: '/a/f'"), ("memory://me:pw@a/f?pw", "KeyError")]
)
def test_a_packages_own_error_becomes_an_oserror(monkeypatch, url, cause):
    monkeypatch.setattr(MemoryFileSystem, "info", lambda _, path: {}[path])
    with pytest.raises(OSError, match="cannot be read") as caught:
        open_url(url)
    error = caught.value
    assert (error.strerror, error.filename) == (f"cannot be read: {cause}", "memory://a/f")
    assert error.__context__ is None


def test_a_file_url_is_a_local_file(tmp_path):
    path = tmp_path / "a b.onnx"
    path.write_bytes((FIXTURES / "colors.onnx").read_bytes())
    assert report(path.as_uri()) == report(path)
    assert "is one of the inputs" in modelfmt_cli("pack", path.as_uri(), "-o", path).stderr


@pytest.mark.parametrize(("scheme", "package"), [("s3", "s3fs"), ("gs", "gcsfs")])
def test_a_missing_package_gives_its_install_command(monkeypatch, scheme, package):
    monkeypatch.setitem(sys.modules, package, None)  # so no client can be made, installed or not
    with pytest.raises(modelfmt.UnsupportedFileError, match=f"pip install {package}$"):
        modelfmt.open(f"{scheme}://bucket/m.bin")


def test_only_other_protocols_need_the_extra(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    assert modelfmt.verify(server.add("m.bin", BIRDS)).ok
    code, _, stderr = readmodel("memory://m.bin")
    assert code == 3
    assert "pip install '.[remote]'" in stderr


@pytest.mark.parametrize("scheme", ["s3", "gs", "hf"])
@pytest.mark.parametrize("key", ["run#1/m#2.bin", "why?/m?2.bin"])
def test_a_key_may_hold_any_character(memory, monkeypatch, scheme, key):
    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda _: MemoryFileSystem)
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url: (memory, url.partition(":/")[2]))
    memory.pipe({f"/bucket/{key}": b"model", f"/bucket/{key[: key.index('/')]}/a#?": b"data"})
    remote = open_url(f"{scheme}://bucket/{key}")
    assert (remote.name, remote.head(9)) == (f"{scheme}://bucket/{key}", b"model")
    assert remote.base_name in ("m#2.bin", "m_2.bin")
    assert remote.sibling("a#?").head(9) == b"data"
