"""`modelfmt.torch`, against `safetensors.torch`."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import modelfmt

DTYPES = (
    *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "complex64", "bool"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)


@pytest.fixture
def torch():
    """It takes seconds to import, which collecting the tests should not pay."""
    import torch

    torch.manual_seed(0)
    return torch


def facts(tensors):
    return {
        name: (tensor.dtype, tensor.shape, tensor.to(dtype=complex_of(tensor)).tolist())
        for name, tensor in tensors.items()
    }


def complex_of(tensor):
    import torch

    return torch.complex128 if tensor.is_complex() else torch.float64


@pytest.mark.parametrize("compress", [False, True])
def test_every_dtype_crosses_to_safetensors_and_back(tmp_path, torch, compress):
    import safetensors.torch

    given = {name: (1 + 9 * torch.rand(20, 30)).to(getattr(torch, name)) for name in DTYPES}
    given |= {"scalar": torch.tensor(1.5).bfloat16(), "empty": torch.zeros(0, 3).bfloat16()}
    modelfmt.torch.save_file(given, tmp_path / "m", {"format": "pt"}, compress=compress)
    assert facts(modelfmt.torch.load_file(tmp_path / "m")) == facts(given)
    (extracted,) = modelfmt.extract(tmp_path / "m", tmp_path, weights=True).files
    assert facts(safetensors.torch.load_file(extracted)) == facts(given)
    safetensors.torch.save_file(given, tmp_path / "theirs")
    assert facts(modelfmt.torch.load_file(tmp_path / "theirs")) == facts(given)


@pytest.mark.filterwarnings("error")
def test_tied_sliced_and_trainable_tensors(tmp_path, torch):
    embedding = torch.nn.Parameter(torch.randn(1000, 600).bfloat16())
    waves = torch.randn(4, dtype=torch.complex64)
    given = {
        "embed": embedding,
        "head": embedding,
        "strided": embedding.T[1:50:2, :9],
        "broadcast": torch.tensor([2.0]).expand(3, 2),
        "conjugate": waves.conj(),
        "negated": waves.conj().imag,
    }
    modelfmt.torch.save_file(given, path := tmp_path / "m")
    assert path.stat().st_size < 1.05 * embedding.nbytes
    before, loaded = path.read_bytes(), modelfmt.torch.load_file(path, device="cpu")
    for name, tensor in loaded.items():
        assert torch.equal(tensor, given[name])
        tensor.zero_()
    assert path.read_bytes() == before


def test_the_device(tmp_path, torch):
    modelfmt.torch.save_file({"w": torch.ones(2)}, tmp_path / "m")
    for device in ("meta", torch.device("meta")):
        assert modelfmt.torch.load_file(tmp_path / "m", device)["w"].is_meta
    assert modelfmt.torch.load_file(tmp_path / "m", device=None)["w"].is_cpu


def test_float4_keeps_its_pairs_as_in_safetensors(tmp_path, torch):
    import safetensors.torch

    codes = torch.arange(256, dtype=torch.uint8).reshape(2, 8, 16)
    given = {"w": codes.view(torch.float4_e2m1fn_x2)}
    modelfmt.torch.save_file(given, ours := tmp_path / "ours")
    safetensors.torch.save_file(given, theirs := tmp_path / "theirs")
    for path in (ours, theirs):
        weights, loaded = modelfmt.open(path).weights(), modelfmt.torch.load_file(path)["w"]
        assert (weights["w"].shape, weights.raw("w")) == ((2, 8, 32), bytes(range(256)))
        assert loaded.dtype == torch.float4_e2m1fn_x2
        assert torch.equal(loaded.view(torch.uint8), codes)


def test_types_under_a_byte_are_widened(tmp_path, torch):
    modelfmt.numpy.save_file({"w": np.array([-8, 7, 1], ml_dtypes.int4)}, tmp_path / "m")
    loaded = modelfmt.torch.load_file(tmp_path / "m")["w"]
    assert (loaded.dtype, loaded.tolist()) == (torch.int8, [-8, 7, 1])


def test_what_cannot_be_stored_is_named_and_the_old_file_stays(tmp_path, torch):
    (path := tmp_path / "m").write_bytes(b"old")
    for value, words in [
        (np.ones(2), "found ndarray"),
        (torch.ones(2).to_sparse(), "dense"),
        (torch.ones(2, device="meta"), "dense"),
        (torch.ones(2, dtype=torch.uint8).view(torch.bits8), "bits8"),
    ]:
        with pytest.raises(modelfmt.SpecError, match=rf"weights\.bad.*{words}"):
            modelfmt.torch.save_file({"good": torch.ones(2), "bad": value}, path)
    assert path.read_bytes() == b"old"


def test_without_torch_the_error_says_what_to_install():
    program = "import sys; sys.modules['torch'] = None; import modelfmt.numpy, modelfmt.torch"
    outcome = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'modelfmt[torch]'" in outcome.stderr
