"""A damaged container gives the right data or an error, and `verify` says where."""

import random
import struct

import numpy as np
import pytest
import zstandard
from blake3 import blake3

import modelfmt
from modelfmt import DamagedFileError, ModelError
from tests.container.samples import (
    forge,
    metadata_of,
    read_everything,
    small_weights,
    with_header,
    with_metadata,
    write_quantized,
    write_small,
)
from tests.support import FIXTURES, assert_refused, in_capped_process, modelfmt_cli, readmodel


@pytest.fixture(params=["plain", "compressed", "edited", "cut", "quantized"])
def container(request, tmp_path):
    path = tmp_path / "m.bin"
    if request.param == "cut":
        modelfmt.pack(FIXTURES / "colors.onnx", path, compress=True)
    elif request.param == "quantized":
        write_quantized(path, edited=True)
        modelfmt.edit(path, set={"stage": "edited"})  # This merges what the two edits replaced.
    else:
        write_small(path, compress=request.param == "compressed", edited=request.param == "edited")
    return path.read_bytes()


def flipped(data, position, mask=0xFF):
    return data[:position] + bytes([data[position] ^ mask]) + data[position + 1 :]


def test_every_changed_byte_is_found_and_never_read_as_data(container):
    expected, masks = read_everything(container), random.Random(0)
    for position in range(len(container)):
        damaged = flipped(container, position, masks.choice([1, 2, 16, 128, 255]))
        assert not modelfmt.verify(damaged).ok, position
        try:
            found = read_everything(damaged)
        except ModelError:
            continue
        assert found == expected, position


def test_every_cut_is_reported_as_truncated(container):
    for length in range(1, len(container)):
        with pytest.raises(DamagedFileError, match=f"truncated.*found {length} bytes") as caught:
            modelfmt.open(container[:length])
        assert length < 96 or f"expected {len(container)}" in str(caught.value)


def test_verify_names_each_damaged_weight_and_file(tmp_path):
    path = write_small(tmp_path / "m.bin")
    data = path.read_bytes()
    for content in (small_weights()["embedding"].tobytes(), bytes(range(200))):
        data = flipped(data, data.index(content) + 5)
    path.write_bytes(data)
    outcome = modelfmt_cli("verify", path)
    assert (outcome.code, outcome.stdout) == (3, "")
    assert [line.split(": ")[2] for line in outcome.stderr.splitlines()] == [
        "file 'table.dat' is damaged",
        "weight 'embedding' is damaged",
    ]
    with modelfmt.open(path) as file:
        np.testing.assert_array_equal(file.weights()["bias"], small_weights()["bias"])
        with pytest.raises(DamagedFileError, match=r"m\.bin: weight 'embedding' is damaged"):
            file.weights()["embedding"]
    with modelfmt.open(path, verify=False) as file:
        assert file.weights()["embedding"].shape == (320,)
    assert_refused(modelfmt_cli("extract", path, "-o", tmp_path / "out"), "table.dat")
    assert list((tmp_path / "out").iterdir()) == []
    assert_refused(modelfmt_cli("pack", path, "-o", tmp_path / "again"), "table.dat")


def test_one_compressed_weight_is_read_without_decoding_the_others(tmp_path):
    data = write_small(tmp_path / "m.bin", compress=True).read_bytes()
    with modelfmt.open(flipped(data, data.index(zstandard.FRAME_HEADER))) as file:
        assert file.weights()["embedding"].tobytes() == small_weights()["embedding"].tobytes()
        with pytest.raises(DamagedFileError, match=r"conv\.weight"):
            file.weights()["conv.weight"]


@pytest.mark.parametrize(
    "transfer",
    [
        lambda data: data.replace(b"\r\n", b"\n"),
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: bytes(byte & 0x7F for byte in data),
        lambda data: data.decode(errors="replace").encode(),
        lambda data: data.decode("latin-1").encode("utf-16"),
        lambda data: data.partition(b"\x1a")[0].replace(b"\r\n", b"\n"),
    ],
)
def test_a_text_mode_transfer_is_named(tmp_path, transfer):
    path = write_small(tmp_path / "m.bin")
    path.write_bytes(transfer(path.read_bytes()))
    assert_refused(readmodel(path), path, "text-mode")


@pytest.mark.parametrize(
    ("offset", "code", "value", "words"),
    [(8, "H", 2, "version 2.0"), (24, "Q", 1 << 5, "required feature 5"), (20, "I", 9, "digest")],
)
def test_what_a_later_release_needs_is_refused_by_name(tmp_path, offset, code, value, words):
    data = with_header(write_small(tmp_path / "m").read_bytes(), offset, code, value)
    with pytest.raises(modelfmt.UnsupportedFileError, match=words):
        modelfmt.open(data)


def column(table, name, index, value):
    def change(document):
        owner = document["models"][0]["weights"] if table == "weights" else document[table]
        owner[name][index] = value

    return change


FORGERIES = {
    "overlap": column("segments", "offset", 2, 384),
    "segment in the header": column("segments", "offset", 0, 0),
    "segment beyond the end": column("segments", "offset", 1, 2**62),
    "decoded size": column("segments", "size", 1, 2**60),
    "stored size": column("segments", "stored_size", 1, 2**64 - 1),
    "chunk size of 0": column("segments", "chunk_size", 1, 0),
    "huge chunks": column("segments", "chunk_size", 1, 2**32 - 4),
    "tiny chunks": column("segments", "chunk_size", 1, 4),
    "element width": column("segments", "element_width", 1, 3),
    "short column": lambda document: document["segments"]["size"].pop(),
    "weight's segment": column("weights", "segment", 0, 99),
    "weight's size": column("weights", "size", 0, 2**63),
    "weight's kind": column("weights", "kind", 0, 2**32 - 1),
    "weight's shape": column("weights", "kinds", 0, {"dtype": "FLOAT32", "shape": [2**62] * 8}),
    "name's end": column("weights", "name_ends", 0, 2**32 - 1),
    "order": column("weights", "sorted_rows", 0, 1),
    "no model": lambda document: document["models"].clear(),
    "two models of one name": lambda document: document["models"].append({"name": "net"}),
    "model's file": lambda document: document["models"][0].update(files=[7]),
    "file's size": lambda document: document["files"][0].update(size=2**50),
    "file's digest": lambda document: document["files"][0].update(digest=[0] * 32),
    "absent digest": lambda document: document["files"][0].pop("digest"),
}


def refuse_forgeries(paths):
    for path in paths:
        assert not modelfmt.verify(path).ok, path
        if not path.endswith("order"):  # reading by iteration does without the sorted order
            with pytest.raises(ModelError):
                read_everything(path)
        with pytest.raises(ModelError):
            modelfmt.pack(path, path + ".repacked")


def test_absurd_metadata_with_matching_digests_is_refused_in_little_memory(tmp_path):
    data = write_small(tmp_path / "m", compress=True).read_bytes()
    assert modelfmt.verify(forge(data, tmp_path, lambda document: None)).ok
    for name, change in FORGERIES.items():
        (tmp_path / name).write_bytes(forge(data, tmp_path, change))
    in_capped_process(refuse_forgeries, [str(tmp_path / name) for name in FORGERIES], megabytes=512)


@pytest.mark.parametrize("command", [["extract", "-o", "out"], ["edit", "--set", "a=b"]])
def test_overlap_stops_extract_and_edit(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    path = write_small(tmp_path / "m")
    path.write_bytes(forge(path.read_bytes(), tmp_path, FORGERIES["overlap"]))
    assert_refused(modelfmt_cli(command[0], path, *command[1:]), "overlap")


def refuse_bomb(path):
    with modelfmt.open(path) as file, pytest.raises(DamagedFileError, match="declared size"):
        file.weights()["w"]
    assert "weight 'w'" in modelfmt.verify(path).problems[0]


@pytest.mark.parametrize("declares", ["its true size", "no size", "the chunk's size"])
def test_a_chunk_that_decodes_to_more_than_it_declares_is_refused(tmp_path, declares):
    with modelfmt.Writer(tmp_path / "m", compress=True) as writer:
        weight = np.random.default_rng(0).integers(0, 4, 120_000, np.uint8)
        writer.add(modelfmt.Model(), weights={"w": weight})
    data = (tmp_path / "m").read_bytes()
    blocks = b"\x02\x00\x10\x00" * 8000 + b"\x03\x00\x10\x00"  # each repeats a byte for 128 KiB
    frame_header = {
        "its true size": b"\x80\x38" + struct.pack("<I", 8001 << 17),
        "no size": b"\x00\x38",
        "the chunk's size": b"\x80\x38" + struct.pack("<I", 120_000),
    }[declares]
    frame = zstandard.FRAME_HEADER + frame_header + blocks
    stored = struct.pack("<I", len(frame)) + frame
    (room,) = struct.unpack_from("<Q", data, 40)
    data = data[:128] + stored.ljust(room - 128, b"\0") + data[room:]

    def change(document):
        document["segments"]["stored_size"] = [len(stored)]
        document["segments"]["stored_digests"] = list(blake3(stored).digest())
        del document["segments"]["checksums"]

    (tmp_path / "m").write_bytes(forge(data, tmp_path, change))
    in_capped_process(refuse_bomb, str(tmp_path / "m"), megabytes=512)


def test_a_file_that_repeats_a_segment_endlessly_is_refused(tmp_path):
    with modelfmt.Writer(tmp_path / "m") as writer:
        writer.add(modelfmt.Model(), files={"f": bytes(1 << 20)})

    def change(document):
        document["files"][0].update(segments=[0] * 100_000, size=100_000 << 20)

    (problem,) = modelfmt.verify(forge((tmp_path / "m").read_bytes(), tmp_path, change)).problems
    assert "repeats" in problem


def survive_mutated_metadata(paths):
    rng = random.Random(0)
    for path in paths:
        with open(path, "rb") as file:
            data = file.read()
        for _ in range(700):
            metadata = bytearray(metadata_of(data))
            for _ in range(rng.randint(1, 3)):
                metadata[rng.randrange(len(metadata))] = rng.choice([0, 1, 4, 127, 128, 255])
            mutated = with_metadata(data, bytes(metadata))
            for use in (read_everything, modelfmt.verify):
                try:  # noqa: SIM105
                    use(mutated)
                except ModelError:
                    pass


def test_mutated_metadata_with_a_matching_digest_gives_only_model_errors(tmp_path):
    paths = [write_small(tmp_path / "m", compress=True), FIXTURES / "v1" / "edited.bin"]
    in_capped_process(survive_mutated_metadata, [str(path) for path in paths])


@pytest.mark.parametrize(
    "names",
    [["../x"], ["/tmp/x"], ["a/../../x"], ["..\\x"], ["C:x"], [""], ["a", "A"], ["a", "a/b"]],
)
def test_extraction_never_leaves_its_folder_or_writes_one_file_over_another(tmp_path, names):
    def change(document):
        document["files"] = [{**document["files"][0], "name": name} for name in names]

    path = write_small(tmp_path / "m")
    path.write_bytes(forge(path.read_bytes(), tmp_path, change))
    before = set(tmp_path.rglob("*"))
    assert_refused(modelfmt_cli("extract", path, "-o", tmp_path / "out"), path, repr(names[-1]))
    assert set(tmp_path.rglob("*")) == before
    with pytest.raises(modelfmt.SpecError), modelfmt.Writer(tmp_path / "new") as writer:
        writer.add(modelfmt.Model(), files=dict.fromkeys(names, b""))
