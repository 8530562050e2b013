"""With a key, nothing is returned from a file that the key's owner did not sign as it is."""

import base64
import contextlib
import hashlib
import io
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from blake3 import blake3
from xxhash import xxh3_64_intdigest

import modelfmt
from modelfmt import DamagedFileError, ModelError, ModelWarning, SignatureError
from modelfmt.container.keys import trusted_keys
from modelfmt.gates.check import check_files
from modelfmt.gates.policy import Policy
from modelfmt.loading.collection import Entry
from modelfmt.runtime.inference import Inference
from modelfmt.wire.source import LocalSource
from tests.container.samples import (
    forge,
    make_keys,
    metadata_of,
    openssl,
    read_everything,
    with_header,
    with_metadata,
    write_quantized,
    write_small,
)
from tests.support import FIXTURES, assert_refused, command_line, modelfmt_cli, run_process
from tests.vendors.builders import task

SIGNATURE_BYTES = 104


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return make_keys(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return make_keys(tmp_path_factory.mktemp("theirs"))


@pytest.fixture
def signed(tmp_path, ours):
    path = write_small(tmp_path / "m.bin")
    modelfmt.sign(path, ours.private)
    return path


def fingerprint(keys):
    der = openssl("pkey", "-pubin", "-in", keys.public, "-outform", "DER")
    return hashlib.sha256(der).hexdigest()


def split(data):
    """The container as it would be without its signatures, and those."""
    (start,) = struct.unpack_from("<Q", data, 88)
    unsigned = with_metadata(data, metadata_of(data)[: start - len(data)])
    return with_header(unsigned, 88, "Q", 0), data[start:]


def with_signatures(unsigned, signatures):
    data = with_metadata(unsigned, metadata_of(unsigned) + signatures)
    return with_header(data, 88, "Q", len(unsigned))


def assert_nothing_is_returned(path, key, reason, tmp_path):
    with pytest.raises(SignatureError, match=reason):
        modelfmt.open(path, key=key)
    result = modelfmt.verify(path, key=key)
    assert (result.ok, result.checked, result.content_digest) == (False, "nothing", None)
    assert not modelfmt.check(path, key=key)
    assert_refused(modelfmt_cli("verify", path, "--key", key), path, reason)
    assert_refused(modelfmt_cli("check", path, "--key", key), path, reason)
    assert_refused(modelfmt_cli("extract", path, "-o", tmp_path / "out", "--key", key), reason)
    assert not (tmp_path / "out").exists()


# The format.


def test_openssl_checks_a_signature_from_the_specification(signed, ours, tmp_path):
    data = signed.read_bytes()
    (metadata_offset,), (start,) = (struct.unpack_from("<Q", data, at) for at in (40, 88))
    assert struct.unpack_from("<II", data, start) == (1, 96)
    key, signature = data[start + 8 : start + 40], data[start + 40 :]
    der = openssl("pkey", "-pubin", "-in", ours.public, "-outform", "DER")
    assert der == bytes.fromhex("302a300506032b6570032100") + key

    content_digest = blake3(data[metadata_offset:start]).digest()
    message = b"modelfmt signature v1\0" + data[8:12] + data[20:32] + content_digest
    (tmp_path / "message").write_bytes(message)
    (tmp_path / "signature").write_bytes(signature)
    files = ("-in", tmp_path / "message", "-sigfile", tmp_path / "signature")
    printed = openssl("pkeyutl", "-verify", "-rawin", "-pubin", "-inkey", ours.public, *files)
    assert b"Verified Successfully" in printed
    assert modelfmt.verify(signed).content_digest == content_digest.hex()


def test_signing_appends_and_leaves_the_content_and_its_digest(tmp_path, ours):
    path = write_small(tmp_path / "m.bin", edited=True)
    before, content, verified = path.read_bytes(), read_everything(path), modelfmt.verify(path)
    result = modelfmt.sign(path, ours.private)
    assert path.read_bytes()[128:-SIGNATURE_BYTES] == before[128:]
    assert (before[10], path.read_bytes()[10]) == (0, 1)
    assert read_everything(path, key=ours.public) == read_everything(path) == content
    assert result.content_digest == verified.content_digest == before[56:88].hex()
    assert result.fingerprint == fingerprint(ours)
    modelfmt.extract(path, tmp_path, metadata=True)
    assert (tmp_path / "metadata.fb").read_bytes() == metadata_of(before)


def test_signing_reads_no_payload(tmp_path, ours, monkeypatch):
    with modelfmt.Writer(path := tmp_path / "m.bin", sync=False) as writer:
        writer.add(modelfmt.Model(), weights={"w": np.ones(8 << 20, np.uint8)})
    sizes, read = [], LocalSource.read
    monkeypatch.setattr(LocalSource, "read", lambda *call: sizes.append(call[2]) or read(*call))
    modelfmt.sign(path, ours.private)
    assert 0 < sum(sizes) < 32 << 10


def test_several_keys_sign_and_any_one_suffices(signed, ours, theirs, tmp_path):
    stranger = make_keys(tmp_path)
    modelfmt.sign(signed, theirs.private)
    twice = signed.read_bytes()
    modelfmt.sign(signed, ours.private)
    assert signed.read_bytes() == twice
    both = stranger.public.read_bytes() + theirs.public.read_bytes()
    for key in (theirs.public, [stranger.public, theirs.public], both):
        result = modelfmt.verify(signed, key=key)
        assert result.signers == ((fingerprint(ours), False), (fingerprint(theirs), True))


def test_a_signature_of_a_later_algorithm_is_skipped_and_kept(signed, ours, theirs):
    unsigned, signature = split(signed.read_bytes())
    later = struct.pack("<II", 7, 5) + b"later"
    signed.write_bytes(with_signatures(unsigned, later + signature))
    modelfmt.sign(signed, theirs.private)
    result = modelfmt.verify(signed, key=ours.public)
    assert (result.ok, len(result.signers)) == (True, 2)
    assert "algorithm 7" in result.warnings[0]
    with pytest.raises(SignatureError, match="unknown kind"):
        modelfmt.open(with_signatures(unsigned, later), key=ours.public)


def test_a_malformed_list_of_signatures_is_damage(signed, ours, theirs):
    unsigned, signature = split(signed.read_bytes())
    endless, short = struct.pack("<II", 2, 2**32 - 1), struct.pack("<II", 1, 0)
    for listed in (signature[:-1], signature + b"\0", endless, short, signature * 65):
        data = with_signatures(unsigned, listed)
        assert "the list of signatures is damaged" in modelfmt.verify(data).problems[0]
        with pytest.raises(DamagedFileError, match="the list of signatures"):
            modelfmt.open(data, key=ours.public)
    data = signed.read_bytes()
    for offset in (1, struct.unpack_from("<Q", data, 40)[0], len(data), 2**64 - 1):
        with pytest.raises(DamagedFileError, match="the signatures cannot lie"):
            modelfmt.open(with_header(data, 88, "Q", offset))
    signed.write_bytes(with_signatures(unsigned, signature * 64))
    assert_refused(modelfmt_cli("sign", signed, "--key", theirs.private), "limit")


# What a key refuses.


def test_an_unsigned_file_and_another_signer_are_refused(signed, ours, theirs, tmp_path):
    assert_nothing_is_returned(signed, theirs.public, fingerprint(ours), tmp_path)
    unsigned = write_small(tmp_path / "unsigned.bin")
    others = [FIXTURES / name for name in ("colors.tflite", "birds.hmm", "birds.json")]
    (folder := tmp_path / "hub").mkdir()
    (folder / "config.json").write_text('{"model_type": "bert"}')
    modelfmt.extract(unsigned, folder, weights=True)
    (folder / "weights.safetensors").rename(folder / "model.safetensors")
    assert modelfmt.open(folder).format == "huggingface"
    for path in (unsigned, folder, *others):
        assert_nothing_is_returned(path, ours.public, "not signed", tmp_path)


def test_a_container_in_a_c_array_needs_its_signature_too(signed, ours, tmp_path):
    def as_array(data):
        return f"const unsigned char model[] = {{{','.join(map(hex, data))}}};".encode()

    with pytest.warns(ModelWarning, match="not the source around it"):
        assert modelfmt.verify(as_array(signed.read_bytes()), key=ours.public).ok
    for data in (split(signed.read_bytes())[0], (FIXTURES / "colors.tflite").read_bytes()):
        with pytest.raises(SignatureError, match="is refused: it is not signed"):
            modelfmt.open(as_array(data), key=ours.public)


def test_each_file_of_a_folder_needs_a_signature(signed, ours):
    assert modelfmt.check(signed.parent, key=ours.public)
    shutil.copy(FIXTURES / "colors.onnx", signed.parent)
    assert [file.ok for file in modelfmt.check(signed.parent, key=ours.public).files] == [0, 1]


def test_a_forged_weight_with_matching_digests_is_refused(signed, ours, theirs, tmp_path):
    unsigned, signature = split(signed.read_bytes())
    old, new = (np.array(values, np.int16).tobytes() for values in ([1, -2, 3], [9, 9, 9]))
    changed = unsigned.replace(old, new).replace(blake3(old).digest(), blake3(new).digest())
    forged = with_metadata(changed, metadata_of(changed))
    assert modelfmt.verify(forged).ok
    assert list(modelfmt.open(forged).weights()["bias"]) == [9, 9, 9]

    signed.write_bytes(with_signatures(forged, signature))
    assert_nothing_is_returned(signed, ours.public, "changed after it was signed", tmp_path)
    result = modelfmt.verify(signed)
    assert (result.ok, result.signers, result.content_digest) == (False, (), None)
    assert_refused(modelfmt_cli("sign", signed, "--key", theirs.private), "changed after")


def test_a_colliding_checksum_does_not_pass_under_a_key(tmp_path, ours):
    old, new = (np.full(1 << 16, value, np.uint8) for value in (1, 2))
    with modelfmt.Writer(path := tmp_path / "m.bin", sync=False) as writer:
        writer.add(modelfmt.Model(), weights={"w": old})

    def collide(document):  # The signed checksum is then the forged bytes' own, as in a collision.
        document["segments"]["checksums"] = [xxh3_64_intdigest(new)]

    path.write_bytes(forge(path.read_bytes(), tmp_path, collide))
    modelfmt.sign(path, ours.private)
    path.write_bytes(path.read_bytes().replace(old.tobytes(), new.tobytes()))
    assert modelfmt.open(path).weights()["w"][0] == 2
    weights = modelfmt.open(path, key=ours.public).weights()
    for read in (weights.load, lambda: weights["w"], lambda: weights.raw("w")):
        with pytest.raises(DamagedFileError, match="digest"):
            read()


@pytest.mark.parametrize("write", [write_small, write_quantized])
def test_no_changed_byte_changes_what_a_key_returns(tmp_path, ours, write):
    path, key = write(tmp_path / "m.bin", compress=True), ours.public.read_bytes()
    modelfmt.sign(path, ours.private)
    data, refused = path.read_bytes(), 0
    expected = read_everything(data, key=key)
    for at in (*range(16), *range(20, 56), *range(88, len(data))):  # The rest is made to match.
        changed = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        changed = with_header(changed, 56, "32s", blake3(metadata_of(changed)).digest())
        try:
            assert read_everything(changed, key=key) == expected, at
        except ModelError:
            refused += 1
    assert refused > len(metadata_of(data))


def test_what_is_written_to_an_open_file_is_never_returned(tmp_path, ours):
    """A mapping, or a check that is remembered, would let such bytes through."""
    path, big = tmp_path / "m.bin", np.ones(2 << 20, np.uint8)
    with modelfmt.Writer(tmp_path / "big.bin", sync=False) as writer:
        writer.add(modelfmt.Model(name="big"), weights={"w": big})
    programs = [FIXTURES / "colors.onnx", task.samples()["nested"], tmp_path / "big.bin"]
    modelfmt.pack(programs, path, sync=False)
    modelfmt.sign(path, ours.private)
    with modelfmt.open(path, key=ours.public) as file:
        reads = [stored.read for stored in file.files().values()]
        reads += [lambda: file.weights()["bias"], lambda: file.weights("big")["w"]]
        reads += [lambda: file.weights("big").load()["w"]]
        views = [read() for read in reads]
        copies = [bytes(view) for view in views]
        with open(path, "r+b") as target:
            target.write(b"\x07" * path.stat().st_size)
        assert [bytes(view) for view in views] == copies
        for read, copy in zip(reads, copies, strict=True):
            with contextlib.suppress(DamagedFileError):
                assert bytes(read()) == copy


def test_check_judges_no_program_that_changes_after_it_was_verified(tmp_path, ours):
    modelfmt.pack(FIXTURES / "colors.onnx", path := tmp_path / "m.bin", sync=False)
    modelfmt.sign(path, ours.private)
    data, program = path.read_bytes(), (FIXTURES / "colors.onnx").read_bytes()
    forged = data.replace(program, program.replace(b"Conv", b"Evil"))

    def forge_and_infer(store):
        path.write_bytes(forged)
        return Inference({})(store)

    policy, keys = Policy(None, None, None), trusted_keys(ours.public)
    result = check_files([Entry(path)], policy, keys, None, forge_and_infer)
    assert "do not match their digest" in result.files[0].problems[0]


def test_what_is_written_to_a_buffer_is_never_returned(tmp_path, ours):
    note = "x" * (1 << 20)  # Without a key, so much metadata is used where it lies.
    with modelfmt.Writer(path := tmp_path / "m.bin", sync=False) as writer:
        model = modelfmt.Model(info={"note": note})
        writer.add(model, files={"a.dat": b"abc"}, program=None, weights={"w": np.ones(4)})
    modelfmt.sign(path, ours.private)
    buffer = bytearray(path.read_bytes())
    with modelfmt.open(buffer, key=ours.public) as file:
        weight, stored = file.weights()["w"], file.files()["a.dat"].read()
        buffer[:] = bytes(len(buffer))
        assert (list(weight), bytes(stored), file.model.info["note"]) == ([1] * 4, b"abc", note)


def test_signers_and_an_editor_at_once_lose_nothing(tmp_path):
    path = write_small(tmp_path / "m.bin")
    pairs = [make_keys(Path(tempfile.mkdtemp(dir=tmp_path))) for _ in range(6)]

    def sign(keys):
        return modelfmt.sign(path, keys.private)

    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(7) as pool:
        early = pool.map(sign, pairs[:3])
        edit = pool.submit(modelfmt.edit, path, set={"stage": "edited"})
        results = [*pool.map(sign, pairs[3:]), *early]
        edit.result()
    verified = modelfmt.verify(path)
    assert verified.ok
    assert modelfmt.open(path).model.info["stage"] == "edited"
    after_edit = {r.fingerprint for r in results if r.content_digest == verified.content_digest}
    assert {signer.fingerprint for signer in verified.signers} == after_edit


def test_extract_writes_nothing_of_a_file_with_any_damage(tmp_path, ours):
    path = shutil.copy(FIXTURES / "llm.bin", tmp_path / "m.bin")
    modelfmt.sign(path, ours.private)
    last = max(modelfmt.open(path.read_bytes()).files().values(), key=lambda file: file.offset)
    data = bytearray(path.read_bytes())
    data[last.offset] ^= 1
    path.write_bytes(data)
    outcome = modelfmt_cli("extract", path, "-o", tmp_path / "out", "--key", ours.public)
    assert_refused(outcome, last.name)
    assert not (tmp_path / "out").exists()


def test_arguments_that_would_turn_the_check_off_are_errors(signed, ours):
    with pytest.raises(ValueError, match="verify=False"):
        modelfmt.open(signed, key=ours.public, verify=False)
    for call in (modelfmt.open, modelfmt.verify, modelfmt.check):
        with pytest.raises(ValueError, match="at least one key"):
            call(signed, key=signed.parent.glob("*.pem"))
    assert_refused(modelfmt_cli("verify", signed, "--key", ""), "No such file")


# The commands.


def test_verify_lists_the_signers_and_says_whether_it_checked_them(signed, ours):
    unchecked = modelfmt_cli("verify", signed).stdout.splitlines()
    assert "who signed it was not checked" in unchecked[0]
    assert unchecked[1:] == [f"  signed by {fingerprint(ours)} (not checked)"]
    assert "not checked" in modelfmt_cli("check", signed).stdout
    for flags, trusted in (((), None), (("--key", ours.public), True)):
        result = modelfmt_cli("verify", signed, "--json", *flags).json
        assert result["signers"] == [{"fingerprint": fingerprint(ours), "trusted": trusted}]


def test_an_edit_and_a_repack_drop_the_signatures_and_say_so(signed, ours, tmp_path):
    modelfmt.edit(signed, set={"name": "net"})  # This changes nothing.
    assert modelfmt.verify(signed, key=ours.public).ok
    with pytest.warns(ModelWarning, match="signatures are not copied"):
        modelfmt.pack(signed, tmp_path / "again.bin")
    with pytest.warns(ModelWarning, match="drops its signatures"):
        modelfmt.edit(signed, set={"stage": "edited"})
    for path in (signed, tmp_path / "again.bin"):
        assert modelfmt.verify(path).ok
        assert modelfmt.verify(path, key=ours.public).problems == ("it is not signed",)
        modelfmt.sign(path, ours.private)
        assert modelfmt.verify(path, key=ours.public).ok


def test_only_a_local_container_is_signed(ours, tmp_path):
    model = shutil.copy(FIXTURES / "colors.onnx", tmp_path)
    assert_refused(modelfmt_cli("sign", model, "--key", ours.private), "can be signed", "pack")
    outcome = modelfmt_cli("sign", "http://127.0.0.1/m.bin", "--key", ours.private)
    assert_refused(outcome, "a URL cannot be signed", code=2)
    assert_refused(modelfmt_cli("sign", model, "--key", "a", "--key", "b"), "one --key", code=2)


# Keys.


@pytest.fixture
def encrypted(tmp_path):
    return make_keys(tmp_path, password="s3crét")


def test_an_encrypted_key_takes_its_password(signed, encrypted, monkeypatch):
    command = ("sign", signed, "--key", encrypted.private)
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    monkeypatch.delenv("MODELFMT_KEY_PASSWORD", raising=False)
    assert_refused(modelfmt_cli(*command), "MODELFMT_KEY_PASSWORD", code=2)
    with pytest.raises(ValueError, match="encrypted"):
        modelfmt.sign(signed, encrypted.private)
    for wrong in ("wrong", ""):
        with pytest.raises(ModelError, match="password does not decrypt"):
            modelfmt.sign(signed, encrypted.private, password=wrong)
    monkeypatch.setenv("MODELFMT_KEY_PASSWORD", "s3crét")
    result = modelfmt_cli(*command, "--json").json
    assert result == modelfmt.sign(signed, encrypted.private, password="s3crét").to_json()
    assert modelfmt.verify(signed, key=encrypted.public).ok


def test_a_terminal_is_asked_for_the_password(signed, encrypted):
    ours, theirs = pytest.importorskip("pty").openpty()
    command = command_line("modelfmt", "sign", signed, "--key", encrypted.private)
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen(command, start_new_session=True, **streams) as process:
        os.close(theirs)
        assert b"Password" in os.read(ours, 100)
        os.write(ours, "s3crét\n".encode())
        assert process.wait(60) == 0
    os.close(ours)
    assert modelfmt.verify(signed, key=encrypted.public).ok


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_are_read_as_people_save_them(tmp_path, ours, encoding):
    path, private, public = write_small(tmp_path / "m.bin"), tmp_path / "a", tmp_path / "b"
    for source, target in zip(ours, (private, public), strict=True):
        target.write_text("the release key\n" + source.read_text(), encoding, newline="\r\n")
    modelfmt.sign(path, private)
    assert modelfmt.verify(path, key=public).ok
    assert modelfmt.verify(path, key=public.read_bytes()).ok


def test_a_key_may_come_from_a_pipe_or_a_string_and_is_never_printed(tmp_path, ours, theirs):
    path, secret = write_small(tmp_path / "m.bin"), theirs.private.read_text()
    assert run_process("modelfmt", "sign", path, "--key", "-", input=secret).code == 0
    modelfmt.sign(path, ours.private.read_text())
    assert len(modelfmt.verify(path, key=ours.public.read_text()).signers) == 2
    for command, pem in (("verify", secret), ("sign", secret.replace("MC4C", "MC4"))):
        outcome = modelfmt_cli(command, path, f"--key={pem}")
        assert_refused(outcome, "the key: ")
        assert secret.splitlines()[1][-20:] not in outcome.stderr


def test_a_secret_in_another_form_or_place_is_not_printed(signed, ours):
    pem = ours.private.read_text()
    body = pem.splitlines()[1]
    encoded = (base64.b64encode(pem.encode()), base64.encodebytes(pem.encode()))
    for secret in (body, base64.b64decode(body)[-32:].hex(), *map(bytes.decode, encoded)):
        for command in ("sign", "verify"):
            outcome = modelfmt_cli(command, signed, "--key", secret)
            assert_refused(outcome, "the key: it is neither PEM nor the path")
            assert secret[-30:-10] not in outcome.stderr
    for stray in (f"--key={pem}".split(), ("--key", ours.private, "--password", body)):
        outcome = modelfmt_cli("sign", signed, *stray)
        assert_refused(outcome, "unrecognized arguments", code=2)
        assert body not in outcome.stderr
    swapped = modelfmt_cli("sign", pem, "--key", signed)
    assert "no private key" in swapped.stderr
    assert body not in swapped.stderr


def test_a_key_that_is_not_in_pem_is_told_how_to_be(signed, ours, tmp_path):
    der = openssl("pkey", "-pubin", "-in", ours.public, "-outform", "DER")
    (tmp_path / "key.der").write_bytes(der)
    for key in (der, tmp_path / "key.der"):
        with warnings.catch_warnings(action="ignore"), pytest.raises(ModelError, match="-pubout"):
            modelfmt.open(signed, key=key)


def test_the_wrong_kind_of_key_is_named(signed, ours, tmp_path):
    other = make_keys(tmp_path, algorithm="ed448")
    for command, key, reason in (
        ("sign", ours.public, "no private key"),
        ("sign", other.private, "not an Ed25519 key"),
        ("verify", ours.private, "-pubout"),
        ("verify", other.public, "not an Ed25519 key"),
        ("check", FIXTURES / "labels.txt", "no public key"),
    ):
        assert_refused(modelfmt_cli(command, signed, "--key", key), key, reason)
