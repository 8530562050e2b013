"""The digests that a vendor's file states, in every command that vouches for its bytes."""

import hashlib
import random
import tracemalloc
import zlib

import numpy as np
import pytest

import modelfmt
from modelfmt.loading.vendor_store import VendorStore
from modelfmt.model.contents import Digest, ReadResult, Submodel
from modelfmt.wire import source
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import MemorySource
from tests.support import assert_refused, modelfmt_cli, readmodel, shared
from tests.vendors.builders import bmodel, onnx
from tests.vendors.builders.flat import scalar

ALGORITHMS = {
    "SHA-256": lambda data: hashlib.sha256(data).digest(),
    "SHA-1": lambda data: hashlib.sha1(data).digest(),
    "MD5": lambda data: hashlib.md5(data).digest(),
    "CRC-32": lambda data: zlib.crc32(data).to_bytes(4, "big"),
}
DATA = np.arange(8, dtype=np.float32).tobytes()


def store_of(data, digests):
    program = ReadResult([Submodel(modelfmt.Model())], digests=digests)
    return VendorStore(Bundle(MemorySource(data)), "made-up", program)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def bmodel_with(coefficients):
    payload = bmodel.Payload()
    stage = bmodel.stage(payload, slots={4: payload.coefficients() | coefficients})
    return bmodel.file(payload, [bmodel.net("net", [stage])])


def write_onnx(folder, *checksums, data=DATA):
    """A model with a tensor of two floats for each checksum, all in one data file."""
    tensors = [
        onnx.external(f"w{i}", np.float32([0, 0]), location="k.bin", offset=8 * i, checksum=value)
        for i, value in enumerate(checksums)
    ]
    (folder / "m.onnx").write_bytes(onnx.holding(*tensors).SerializeToString())
    (folder / "k.bin").write_bytes(data)
    return folder / "m.onnx"


@pytest.fixture(params=["bmodel", "onnx"])
def damaged(request, tmp_path):
    """A file with one wrong bit, and the algorithm that shows it."""
    if request.param == "onnx":
        return write_onnx(tmp_path, hashlib.sha1(DATA).hexdigest(), data=flipped(DATA, 31)), "SHA-1"
    data = bmodel.with_stages()
    (tmp_path / "m.bmodel").write_bytes(flipped(data, data.index(bmodel.COEFFICIENTS) + 255))
    return tmp_path / "m.bmodel", "SHA-256"


@pytest.mark.parametrize(
    "command",
    [
        "verify FILE",
        "check FILE",
        "fit FILE",
        "diff FILE FILE",
        "pack FILE -o OUT",
        "pack FILE -o OUT --share",
        "pack FILE -o OUT --compress",
        "extract FILE -o OUT",
        "extract FILE -o OUT --weights",
    ],
)
def test_no_command_vouches_for_damaged_bytes(damaged, tmp_path, command):
    file, algorithm = damaged
    out = tmp_path / "out"
    outcome = modelfmt_cli(*({"FILE": file, "OUT": out}.get(w, w) for w in command.split()))
    assert_refused(outcome, "damaged", algorithm)
    assert not out.is_file()
    assert {path.name for path in out.glob("*")} <= {"m.onnx"}  # which is sound


def test_inspection_hashes_nothing(damaged, monkeypatch):
    monkeypatch.delattr(hashlib, "new")
    outcome = readmodel("--all", "--weights", damaged[0])
    assert (outcome.code, outcome.stderr) == (0, "")


def test_verify_and_check_say_what_was_checked(tmp_path):
    data, path = bmodel.with_stages(), tmp_path / "m.bmodel"  # three stages share their weights
    path.write_bytes(data)
    summary = f"the structure was checked, and 1 SHA-256 digest covering 256 of {len(data):,} bytes"
    digest = {"subject": "the weights of 'detect'", "algorithm": "SHA-256", "file": "m.bmodel"}
    digest |= {"offset": data.index(bmodel.COEFFICIENTS), "size": 256, "ok": True}
    for command in ("verify", "check"):
        assert modelfmt_cli(command, path) == (0, f"{path}: ok; {summary}\n", "")
        result = modelfmt_cli(command, path, "--json").json
        result = result["files"][0] if command == "check" else result
        found = (result["checked"], result["digests"], result["summary"])
        assert found == ("structure", [digest], summary)


def test_a_container_does_not_claim_to_have_checked_its_bmodels_digests(tmp_path):
    modelfmt.pack(bmodel.with_stages(), tmp_path / "m")
    result = modelfmt.verify(tmp_path / "m")
    assert (result.ok, result.checked, result.digests) == (True, "every byte", ())
    assert result.summary.endswith("not against the bmodel file's own digests")


@pytest.mark.parametrize(
    "coefficients",
    [{1: None}, {1: bytes(32)}, {1: b"1" * 32, 4: scalar("i", 1), 5: scalar("Q", 240)}],
    ids=["absent", "zero", "encrypted"],
)
def test_a_bmodel_whose_digest_cannot_be_used_passes_and_says_so(coefficients):
    result = modelfmt.verify(bmodel_with(coefficients))
    assert (result.ok, result.digests) == (True, ())
    assert "only the structure" in result.summary


def test_a_bmodels_cpu_constants_are_checked():
    payload, constant = bmodel.Payload(), b"anchor boxes"
    table = {0: "anchors", 1: payload.add(constant), 2: hashlib.sha256(constant).digest()}
    stage = bmodel.stage(payload, slots={12: [{2: [{2: [table]}]}]})
    data = bmodel.file(payload, [bmodel.net("net", [stage])])
    assert [digest.ok for digest in modelfmt.verify(data).digests] == [True, True]
    [problem] = modelfmt.verify(flipped(data, data.index(constant))).problems
    assert "the CPU constant 'anchors'" in problem


def test_an_onnx_checksum_is_of_the_whole_data_file_in_either_letter_case(tmp_path):
    sha1 = hashlib.sha1(DATA).hexdigest()
    path = write_onnx(tmp_path, sha1, sha1.upper(), "")
    [digest] = modelfmt.verify(path).digests
    assert (digest.file, digest.offset, digest.size, digest.ok) == ("k.bin", 0, 32, True)
    assert modelfmt.pack(path, tmp_path / "m").files == ("m.onnx", "k.bin")
    (tmp_path / "k.bin").unlink()
    with pytest.warns(modelfmt.ModelWarning, match="missing data file"):
        assert modelfmt.verify(path).problems == ("its data file 'k.bin' is missing",)


def test_onnx_checksums_that_differ_within_a_file_are_each_of_their_tensor(tmp_path):
    checksums = [hashlib.sha1(DATA[at : at + 8]).hexdigest() for at in (0, 8)]
    with pytest.warns(modelfmt.ModelWarning, match="different checksums"):
        result = modelfmt.verify(write_onnx(tmp_path, *checksums, data=flipped(DATA, 8)))
    assert [(d.offset, d.size, d.ok) for d in result.digests] == [(0, 8, True), (8, 8, False)]


@pytest.mark.parametrize("command", ["verify", "check"])
def test_a_readers_warning_is_listed_and_printed_once(tmp_path, command):
    outcome = modelfmt_cli(command, write_onnx(tmp_path, "beef", "cafe"), "--json")
    result = outcome.json["files"][0] if command == "check" else outcome.json
    warning = "'w0' and 'w1': the checksum is not a SHA-1, and is ignored"
    assert (outcome.code, result["warnings"], result["digests"]) == (0, [warning], [])
    assert outcome.stderr == f"modelfmt: warning: {tmp_path / 'm.onnx'}: {warning}\n"


@pytest.mark.parametrize("command", ["verify", "check"])
def test_a_warning_that_the_result_does_not_list_is_printed_once_too(tmp_path, command):
    path = write_onnx(tmp_path, "beef", "cafe")
    (tmp_path / "k.bin").unlink()
    lines = modelfmt_cli(command, path).stderr.splitlines()
    assert len(lines) == len(set(lines)) == 3
    assert f"modelfmt: warning: {path}: missing data file 'k.bin'" in lines


@pytest.mark.parametrize("seed", range(40))
def test_exactly_the_ranges_around_a_wrong_byte_fail(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(source, "BLOCK_BYTES", rng.choice([1, 7, 64, 1000]))
    data, wrong = rng.randbytes(200), rng.randrange(200)
    ranges = list({tuple(sorted(rng.choices(range(201), k=2))) for _ in range(8)})
    digests = [
        Digest("a part", name, ALGORITHMS[name](data[start:end]), start, end - start)
        for (start, end), name in zip(ranges, rng.choices([*ALGORITHMS], k=8), strict=False)
    ]
    calls = []
    store = store_of(flipped(data, wrong), digests * 2)
    result = store.verify(lambda *call: calls.append(call))
    assert [d.ok for d in result.digests] == [not start <= wrong < end for start, end in ranges]
    covered = len({byte for start, end in ranges for byte in range(start, end)})
    assert result.summary.endswith(f"covering {covered} of 200 bytes")
    assert calls[-1] == (200, 200)


def test_work_and_memory_are_bounded():
    data = bytes(32 << 20)
    store = store_of(data, [Digest("it", "MD5", hashlib.md5(data).digest())] * 1000)
    tracemalloc.start()
    try:
        assert store.verify().ok
        assert tracemalloc.get_traced_memory()[1] < 3 * source.BLOCK_BYTES
    finally:
        tracemalloc.stop()
    overlapping = [Digest("it", "MD5", b"", offset) for offset in range(1000)]
    assert "times over" in store_of(data, overlapping).verify().problems[0]
    outside = [Digest("it", "MD5", b"", 1, len(data))]
    assert "outside the file" in store_of(data, outside).verify().problems[0]


def test_the_vendors_own_files_match_their_digests():
    paths = sorted(shared("corpus/bmodel").glob("*.bmodel"))
    results = [modelfmt.verify(path) for path in paths]
    assert results
    assert all(result.ok and result.digests for result in results)
