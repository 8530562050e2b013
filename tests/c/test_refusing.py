"""The loader for boards refuses what is damaged, malformed or not signed by a trusted key."""

import struct

import flatbuffers
import numpy as np
import pytest
import zstandard
from blake3 import blake3
from xxhash import xxh3_64_intdigest

import modelfmt
from modelfmt.container import model_generated as schema
from tests.c.loader import CHECKSUMS, DIGESTS, MESSAGES, MINIMAL, NOTHING, error, raw_key, write
from tests.container.samples import (
    forge,
    make_keys,
    metadata_of,
    with_header,
    with_metadata,
    write_small,
)
from tests.support import FIXTURES

SIGNATURE_SIZE = 104


def errors_in(found):
    """The statuses in a description, except those that a sound file has too."""
    if isinstance(found, dict) and "error" in found:
        return {found["error"]} - {"NO_QUANT", "NOT_FOUND"}
    parts = found.values() if isinstance(found, dict) else found if isinstance(found, list) else ()
    return set().union(*map(errors_in, parts))


def is_right_or_refused(found, right):
    if found == right:
        return True
    if isinstance(found, dict) and "error" in found:
        return bool(errors_in(found))
    if isinstance(right, dict):
        return all(is_right_or_refused(found[key], right[key]) for key in right)
    if isinstance(right, list):
        return len(found) == len(right) and all(map(is_right_or_refused, found, right))
    return False


def flipped(data, position, mask=1):
    return data[:position] + bytes([data[position] ^ mask]) + data[position + 1 :]


def resealed(data):
    return with_metadata(data, metadata_of(data))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return [make_keys(tmp_path_factory.mktemp("keys")) for _ in range(2)]


@pytest.fixture(scope="module")
def ours(pairs):
    return raw_key(pairs[0].public)


@pytest.fixture(scope="module")
def theirs(pairs):
    return raw_key(pairs[1].public)


@pytest.fixture
def signed(tmp_path, pairs):
    path = write_small(tmp_path / "signed", compress=True)
    modelfmt.sign(path, pairs[0].private)
    return path.read_bytes()


@pytest.mark.parametrize("kind", ["plain", "compressed", "edited", "cut"])
def test_every_changed_byte_is_refused_or_harmless(driver, tmp_path, kind):
    path = write_small(tmp_path / "m", compress=kind == "compressed", edited=kind == "edited")
    if kind == "cut":
        modelfmt.pack(FIXTURES / "colors.tflite", path, share=True, sync=False)
    data = path.read_bytes()
    right = driver(data)
    assert errors_in(right) == set()
    results = driver.each(flipped(data, at, 1 + at * 37 % 255) for at in range(len(data)))
    assert [at for at, found in enumerate(results) if not is_right_or_refused(found, right)] == []
    expected = {"DAMAGED_HEADER", "DAMAGED_METADATA", "DAMAGED_PAYLOAD"}
    assert errors_in([found for found in results if found != right]) >= expected


def test_every_changed_byte_is_refused_under_a_key_even_if_the_header_matches(driver, signed, ours):
    right = driver(signed, keys=ours)
    (start,) = struct.unpack_from("<Q", signed, 40)
    in_header = [with_header(signed, at, "B", signed[at] ^ 1) for at in range(128)]
    assert all(is_right_or_refused(found, right) for found in driver.each(in_header, keys=ours))
    in_metadata = [resealed(flipped(signed, at)) for at in range(start, len(signed))]
    refusals = {found.get("error") for found in driver.each(in_metadata, keys=ours)}
    assert refusals == {"BAD_SIGNATURE", "UNTRUSTED_SIGNER", "MALFORMED_SIGNATURES"}


@pytest.mark.parametrize("name", ["v1/shared.bin", "v1.1/quantized.bin"])
def test_no_change_under_matching_digests_trips_a_sanitizer(driver, name):
    data = (FIXTURES / name).read_bytes()
    (start,) = struct.unpack_from("<Q", data, 40)
    masks = (1, 4, 0x80, 0xFF, 0x10)
    changed = (flipped(data, at, masks[at % 5]) for at in range(start, len(data), 3))
    assert "MALFORMED_METADATA" in errors_in(driver.each(map(resealed, changed), check=NOTHING))


def test_every_cut_is_refused(driver):
    results = driver.each(MINIMAL[:length] for length in range(len(MINIMAL)))
    assert results == [error("NOT_A_CONTAINER")] * 8 + [error("TRUNCATED")] * (len(MINIMAL) - 8)


@pytest.mark.parametrize(
    ("offset", "layout", "value", "status"),
    [
        (0, "B", 9, "NOT_A_CONTAINER"),
        (8, "H", 2, "NEWER_FORMAT"),
        (12, "I", 127, "DAMAGED_HEADER"),
        (12, "I", 513, "DAMAGED_HEADER"),
        (12, "I", 192, "MALFORMED_METADATA"),  # The segment then lies inside the header.
        (12, "I", 256, "MALFORMED_HEADER"),
        (20, "I", 2, "NEWER_FORMAT"),
        (24, "Q", 1 << 63, "NEWER_FORMAT"),
        (32, "Q", 2**64 - 1, "TRUNCATED"),
        (32, "Q", 2**32 + 688, "TRUNCATED"),
        (40, "Q", 2**64 - 64, "MALFORMED_HEADER"),
        (40, "Q", 2**32 + 192, "MALFORMED_HEADER"),
        (48, "Q", 2**64 - 1, "MALFORMED_HEADER"),
        (56, "B", 0, "DAMAGED_METADATA"),
    ],
)
def test_a_wrong_field_of_the_header(driver, offset, layout, value, status):
    assert errors_in(driver(with_header(MINIMAL, offset, layout, value))) == {status}


@pytest.mark.parametrize(
    ("offset", "layout", "value"),
    [
        # The offsets are those of the example in docs/format.md.
        (0xC0, "I", 2**32 - 4),
        (0xC4, "B", 0),
        (0x100, "I", 31),
        (0x124, "I", 0),
        (0x124, "I", 2**29 + 1),
        *((0x128, "Q", size) for size in (5, 65, 2**32 + 6, 2**64 - 1)),
        *((0x138, "Q", offset) for offset in (64, 129, 192, 2**32 + 128, 2**64 - 64)),
        *((0x218, "q", length) for length in (-2, 4, 2**32 + 3, 2**63 - 1)),
        (0x23C, "I", 0),
    ],
)
def test_a_wrong_number_in_the_metadata(driver, offset, layout, value):
    data = resealed(with_header(MINIMAL, offset, layout, value))
    assert errors_in(driver(data)) == {"MALFORMED_METADATA"}


def deep_value(depth):
    return {"key": "k", "kind": "Map", "items": [deep_value(depth - 1)] if depth else []}


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("models", []),
        ("models.0.files.0", 3),
        ("models.0.info.0", {"key": "k", "kind": 8}),
        ("models.0.info.0", {"key": "k", "kind": "Real"}),
        ("models.0.info.0", {"kind": "Integer"}),
        ("models.0.info.0", deep_value(32)),
        ("models.0.inputs.0.stride", [1]),
        ("models.0.inputs.0.shape.0", -2),
        ("models.0.inputs.0.block_layout.0", 0),
        ("models.0.outputs.1.shape", [1] * 33),
        ("models.0.quant_info.0.axis", 2),
        ("models.0.quant_info.0.block_size", 0),
        ("models.0.mem_usage.kernel", 2**63),
        ("models.0.mem_usage.workspace", [2**63 - 1] * 3),
        ("models.0.weights.kind.0", 9),
        ("models.0.weights.segment.0", 12),
        ("models.0.weights.sorted_rows.4", 9),
        ("models.0.weights.name_ends.8", 57),
        ("models.0.weights.size", [1]),
        ("models.1.weights.offset", [1]),
        ("models.1.weights.offset", [2**64 - 1]),
        ("files.0.size", 1023),
        ("files.0.size", 1025),
        ("files.0.segments", [0, 0]),
        ("files.0.digest", [0] * 32),
        ("files.0.digest", []),
        ("segments.checksums", [0]),
        ("segments.stored_size", [0]),
        ("segments.stored_size.1", 4),
        ("segments.stored_size.2", 8),
        ("segments.chunk_size.3", 0),
        ("segments.chunk_size.3", 1202),
        ("segments.chunk_size.3", 2**24 + 4),
        ("segments.element_width.3", 0),
        ("segments.element_width.3", 3),
    ],
    ids=lambda value: str(value)[:32],
)
def test_metadata_that_breaks_a_rule(driver, tmp_path, place, value):
    assert errors_in(driver(with_value(tmp_path, place, value))) == {"MALFORMED_METADATA"}


def with_value(folder, place, value):
    """The golden file compressed.bin, with one value of its metadata replaced."""

    def change(node):
        *steps, last = (int(step) if step.isdigit() else step for step in place.split("."))
        for step in steps:
            node = node[step]
        node[last] = value

    return forge((FIXTURES / "v1/compressed.bin").read_bytes(), folder, change)


def test_overlapping_segments_fail_the_check_of_all_segments(driver, tmp_path):
    data = with_value(tmp_path, "segments.offset.8", 128)  # This segment is empty.
    assert driver(data, eager=1) == error("MALFORMED_METADATA")


def test_an_empty_compressed_segment_has_no_stored_bytes(driver, tmp_path):
    """A file that repeated it would otherwise take any time to read into an empty buffer."""
    nothing = list(blake3(b"").digest())

    def change(root):
        root["segments"]["size"][0] = 0
        root["files"][0] |= {"size": 0, "digest": nothing, "segments": [0] * 100}

    data = forge((FIXTURES / "v1/compressed.bin").read_bytes(), tmp_path, change)
    assert driver(data)["files"][0] == error("MALFORMED_METADATA")


def test_a_search_does_not_compare_one_long_name_again_and_again(driver, tmp_path):
    def search(last_letters):
        builder = flatbuffers.Builder()
        models = []
        for letter in last_letters:
            name = builder.CreateSharedString("n" * 1000 + letter)
            schema.ModelStart(builder)
            schema.ModelAddName(builder, name)
            models.append(schema.ModelEnd(builder))
        schema.ContainerStartModelsVector(builder, len(models))
        for model in models:
            builder.PrependUOffsetTRelative(model)
        vector = builder.EndVector()
        schema.ContainerStart(builder)
        schema.ContainerAddModels(builder, vector)
        builder.Finish(schema.ContainerEnd(builder), b"MFT1")
        return driver(with_metadata(MINIMAL, bytes(builder.Output())), find="n" * 1001)[0]

    assert search("abcde") == MESSAGES["NOT_FOUND"]
    assert search("aaaaa") == MESSAGES["MALFORMED_METADATA"]


def test_an_unknown_codec_spoils_only_its_segments(driver, tmp_path):
    found = driver(with_value(tmp_path, "segments.codec.0", 9), eager=1)
    assert found["files"][0]["payload"] == error("UNKNOWN_CODEC")
    assert errors_in([found["models"], found["files"][1:]]) == set()


def test_decoded_bytes_must_match_their_digest(driver, tmp_path):
    found = driver(with_value(tmp_path, "segments.codec.3", "ZstdPlanes"), eager=1)
    assert found["models"][1]["weights"][0]["payload"] == error("DAMAGED_PAYLOAD")


def test_a_cut_file_must_match_its_own_digest(driver, tmp_path):
    data = (FIXTURES / "v1/shared.bin").read_bytes()
    found = driver(forge(data, tmp_path, lambda root: root["files"][0]["segments"].reverse()))
    assert found["files"][0]["payload"] == error("DAMAGED_PAYLOAD")


def plane(*frames):
    return struct.pack("<I", sum(map(len, frames))) + b"".join(frames)


def frame(size, **options):
    return zstandard.ZstdCompressor(**options).compress(bytes(size))


@pytest.mark.parametrize(
    "stored",
    [
        b"\1\0",
        plane(),
        plane(frame(1024))[:-1],
        plane(frame(1024)[:-1]),
        plane(frame(1024)) + b"\0",
        plane(frame(1023)),
        plane(frame(1025)),
        plane(frame(1024), frame(0)),
        plane(frame(1024, write_content_size=False)),
    ],
    ids=range(9),
)
def test_a_malformed_compressed_segment(driver, tmp_path, stored):
    def program(content):
        data = with_value(tmp_path, "segments.stored_size.0", len(content))
        data = data[:16384] + content + data[16384 + len(content) :]
        return driver(data, check=NOTHING)["files"][0]["payload"]

    assert program(plane(frame(1024)))["size"] == 1024
    assert program(stored) == error("MALFORMED_PAYLOAD")


def test_only_the_caller_can_weaken_the_check(driver, core_driver, tmp_path):
    array = np.zeros(1 << 16, np.uint8)
    data = write(tmp_path / "m", weights={"w": array}).read_bytes()
    damaged = flipped(data, 128)
    checksums = [xxh3_64_intdigest(b"\1" + array.tobytes()[1:])]
    forged = forge(damaged, tmp_path, lambda root: root["segments"].update(checksums=checksums))

    assert errors_in(driver(damaged, check=CHECKSUMS)) == {"DAMAGED_PAYLOAD"}
    assert errors_in(driver(damaged, check=NOTHING)) == set()
    assert errors_in(driver(forged, check=CHECKSUMS)) == set()
    assert errors_in(core_driver(forged, check=CHECKSUMS)) == {"DAMAGED_PAYLOAD"}
    assert errors_in(driver(forged)) == {"DAMAGED_PAYLOAD"}
    assert driver(forged, eager=1) == error("DAMAGED_PAYLOAD")
    assert driver(data, eager=1, check=NOTHING) == error("INVALID_OPTIONS")


def test_any_trusted_key_suffices(driver, signed, ours, theirs):
    right = driver(signed)
    assert errors_in(right) == set()
    assert driver(signed, keys=ours) == driver(signed, keys=theirs + ours) == right
    assert driver(signed, keys=theirs) == error("UNTRUSTED_SIGNER")
    assert driver(MINIMAL, keys=ours) == error("UNSIGNED")


@pytest.mark.parametrize("key", ["1.pem", "2.pem"])
def test_the_golden_signatures(driver, key):
    data = (FIXTURES / "v1.1/signed.bin").read_bytes()
    assert driver(data, keys=raw_key(FIXTURES / "v1.1" / key))["models"] == driver(data)["models"]


def test_the_list_of_signatures(driver, signed, ours):
    flatbuffer, valid = metadata_of(signed)[:-SIGNATURE_SIZE], signed[-SIGNATURE_SIZE:]
    invalid, unknown = flipped(valid, 50), struct.pack("<II", 2, 3) + b"abc"

    def status(signatures):
        return driver(with_metadata(signed, flatbuffer + signatures), keys=ours).get("error")

    assert (
        status(unknown * 63 + valid) is status(invalid + valid) is status(valid + invalid) is None
    )
    assert status(invalid) == "BAD_SIGNATURE"
    assert status(unknown) == status(flipped(valid, 0, 3)) == "UNTRUSTED_SIGNER"
    assert status(b"") == "MALFORMED_HEADER"
    for tail in (
        unknown * 64,
        b"\0",
        unknown[:-1],
        b"\2\0\0\0\xff\xff\xff\xff",
        flipped(unknown, 0, 3),
    ):
        assert status(valid + tail) == "MALFORMED_SIGNATURES"


def test_the_signature_covers_the_version(driver, signed, ours):
    assert driver(with_header(signed, 10, "H", 2), keys=ours) == error("BAD_SIGNATURE")
    assert driver(with_header(signed, 10, "H", 0), keys=ours) == error("UNSIGNED")


def test_the_signature_is_checked_before_the_metadata_is_parsed(driver, signed, ours):
    data = with_metadata(signed, flipped(metadata_of(signed), 4))
    assert driver(data) == error("MALFORMED_METADATA")
    assert driver(data, keys=ours) == error("BAD_SIGNATURE")


def test_a_key_is_never_ignored_or_weakened(driver, core_driver, signed, ours):
    assert core_driver(signed, keys=ours) == error("BUILT_WITHOUT_SIGNATURES")
    assert driver(signed, keys="") == driver(signed, check=3) == error("INVALID_OPTIONS")
    for check in CHECKSUMS, NOTHING:
        assert driver(signed, keys=ours, check=check) == error("INVALID_OPTIONS")


def test_a_pinned_digest_needs_no_signatures(core_driver, signed):
    pin = blake3(metadata_of(signed)[:-SIGNATURE_SIZE]).hexdigest()
    assert core_driver(signed, pin=pin, check=DIGESTS)["content_digest"] == pin
    assert core_driver(MINIMAL, pin=pin) == error("WRONG_CONTENT")
    assert core_driver(signed, pin=pin, check=CHECKSUMS) == error("INVALID_OPTIONS")
