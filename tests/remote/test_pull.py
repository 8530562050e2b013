"""`modelfmt pull`: the copy is exact, little is fetched, and no fault costs more than bytes."""

import errno
import os
import random
import shutil
import subprocess
import sys
import time
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import modelfmt
from modelfmt.packing.pull import pull_in_stages
from tests.container.samples import forge, metadata_of, with_header
from tests.http_server import Answer
from tests.remote.material import BIRDS, arrays, container, noise
from tests.support import FIXTURES, assert_refused, command_line, modelfmt_cli

HEAD = 512
WEIGHT = 40_000
PARTIAL = "model.bin.modelfmt-partial"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "board").mkdir()
    return tmp_path / "board" / "model.bin"


def floats(changed=(), count=30):
    def weight(n):
        rng = np.random.default_rng([n, n in changed])
        return rng.normal(size=WEIGHT // 4).astype(np.float32)

    return {f"w{n}": weight(n) for n in range(count)} | {"steps": np.arange(9000, dtype=np.int32)}


@pytest.fixture
def old(tmp_path):
    return container(tmp_path, floats())


@pytest.fixture
def new(tmp_path):
    return container(tmp_path, floats(changed={3, 4, 20}))


def pulled(server, data, out, **options):
    """Serve `data`, pull it, and check what must hold of every pull."""
    server.requests.clear()
    result = modelfmt.pull(server.add("m.bin", data), out, **options)
    assert out.read_bytes() == data
    assert os.listdir(out.parent) == [out.name]
    assert result.size == len(data)
    return result


def overhead(data):
    return HEAD + len(metadata_of(data))


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


def key_pair():
    private, pem = Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    return (
        private.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        private.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo),
    )


def changed_by(change, data, folder, **options):
    path = folder / "changing.bin"
    path.write_bytes(data)
    change(path, **options)
    return path.read_bytes()


# What is fetched.


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("v1/*.bin")), ids=lambda path: path.name)
def test_every_golden_file_is_copied_exactly(server, out, path):
    result = pulled(server, path.read_bytes(), out)
    assert result.content_digest == modelfmt.verify(path).content_digest


def test_a_first_pull_takes_three_requests_on_one_connection(server, out, new):
    result = pulled(server, new, out)
    assert (result.changed, result.reused_bytes) == (True, 0)
    assert result.fetched_bytes == server.body_bytes <= len(new)
    assert len(server.requests) == 3
    assert len({request.client_port for request in server.requests}) == 1


@pytest.mark.parametrize("old_is_compressed", [False, True])
@pytest.mark.parametrize("new_is_compressed", [False, True])
def test_only_changed_segments_are_fetched(
    server, out, tmp_path, old_is_compressed, new_is_compressed
):
    out.write_bytes(container(tmp_path, floats(), compress=old_is_compressed))
    new = container(tmp_path, floats(changed={3, 4, 20}), compress=new_is_compressed)
    result = pulled(server, new, out)
    assert result.fetched_bytes == server.body_bytes <= 3 * WEIGHT + overhead(new)
    assert len(server.requests) == 4
    assert 0.99 * len(new) < result.fetched_bytes + result.reused_bytes < len(new) + HEAD


def test_segments_are_found_wherever_they_lie_in_any_file(server, out, tmp_path):
    weights = floats()
    halves = [tmp_path / "a.bin", tmp_path / "b.bin"]
    for start, path in enumerate(halves):
        path.write_bytes(container(tmp_path, dict(list(weights.items())[start::2][::-1])))
    new = container(tmp_path, weights)
    assert pulled(server, new, out, reuse=halves).fetched_bytes == overhead(new)


def test_an_identical_output_is_left_alone(server, out, new):
    out.write_bytes(new)
    (out.parent / PARTIAL).write_bytes(b"left by an earlier pull")
    before = out.stat()
    result = pulled(server, new, out)
    assert (result.changed, result.fetched_bytes, result.reused_bytes) == (False, HEAD, len(new))
    assert (out.stat().st_ino, out.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_edits_fetch_only_metadata(server, out, tmp_path, old):
    out.write_bytes(old)
    edited = changed_by(modelfmt.edit, old, tmp_path, set={"stage": "1"})
    assert pulled(server, edited, out).fetched_bytes == overhead(edited)
    for stage in "234":
        edited = changed_by(modelfmt.edit, edited, tmp_path, set={"stage": stage})
    assert pulled(server, edited, out).fetched_bytes < 5 * overhead(edited)


def test_many_small_segments_share_requests(server, out, tmp_path):
    rows = np.frombuffer(noise(10_000 * 200), np.uint8).reshape(-1, 200)
    weights = {f"w{n}": row for n, row in enumerate(rows)}
    pulled(server, container(tmp_path, weights), out)
    assert len(server.requests) == 3
    changed = [n for n in range(2000, 8000) if n % 1000 >= 5]  # in six runs
    new = container(tmp_path, weights | {f"w{n}": ~rows[n] for n in (*changed, 9999)})
    result = pulled(server, new, out)
    assert result.fetched_bytes < 1.01 * (256 * len(changed) + overhead(new))
    assert len(server.requests) <= 9


def test_requests_are_planned_in_batches(server, out, new, monkeypatch):
    monkeypatch.setattr("modelfmt.packing.pull._BATCH_PIECES", 8)
    pulled(server, new, out)
    assert len(server.requests) == 2 + 4


def test_a_small_gap_is_fetched_only_within_the_budget(server, out, tmp_path):
    def version(seed, gap):
        sizes = {"a": (100_000, seed), "kept": (gap, 0), "b": (100_000, seed + 1)}
        return container(tmp_path, {k: np.frombuffer(noise(*v), "u1") for k, v in sizes.items()})

    for gap, requests in ((1500, 3), (2500, 4)):
        out.write_bytes(version(1, gap))
        pulled(server, version(3, gap), out)
        assert len(server.requests) == requests


def test_a_path_a_file_url_and_fsspec_serve_too(out, tmp_path, old, new):
    fsspec = pytest.importorskip("fsspec")
    (path := tmp_path / "new.bin").write_bytes(new)
    fsspec.filesystem("memory").pipe("/pull/new.bin", new)
    for source in (path, path.as_uri(), "memory://pull/new.bin"):
        out.write_bytes(old)
        assert modelfmt.pull(source, out).fetched_bytes == 3 * WEIGHT + overhead(new)
        assert out.read_bytes() == new
    assert not modelfmt.pull(out, out).changed


def test_progress_rises_to_the_size(server, out, old, new):
    out.write_bytes(old)
    calls = []
    pulled(server, new, out, progress=lambda *call: calls.append(call))
    assert len(calls) > 30
    assert calls == sorted(calls)
    assert calls[-1] == (len(new), len(new))


def test_verifying_is_a_stage_with_progress_of_its_own(server, out, new):
    stages = []

    @contextmanager
    def watch(name):
        calls = []
        yield lambda *call: calls.append(call)
        stages.append(name)
        assert calls[0][0] < calls[-1][0] == calls[-1][1]

    for _ in range(2):
        pull_in_stages(server.add("m.bin", new), out, [], None, watch)
    assert stages == ["pull", "verify", "verify"]


def test_the_command(server, out, tmp_path, old, new):
    (tmp_path / "old.bin").write_bytes(old)
    arguments = ("pull", server.add("m.bin", new), "-o", out, "--from", tmp_path / "old.bin")
    assert modelfmt_cli(*arguments, "--json").json == {
        "file": str(out),
        "size": len(new),
        "content_digest": modelfmt.verify(new).content_digest,
        "changed": True,
        "fetched_bytes": 3 * WEIGHT + overhead(new),
        "reused_bytes": 27 * WEIGHT + 36_000,
    }
    assert modelfmt_cli(*arguments).stdout == f"{out}: up to date; fetched 512 B, reused 1.2 MiB\n"


# Local files that cannot be trusted.


@pytest.mark.filterwarnings("ignore::modelfmt.ModelWarning")
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("name", ["model.bin", PARTIAL])
def test_any_damage_to_a_local_file_costs_only_bytes(server, out, tmp_path, name, compress):
    data, rng = container(tmp_path, floats(count=3), compress=compress), random.Random(0)
    data = changed_by(modelfmt.edit, data, tmp_path, set={"stage": "edited"})
    padding = data.index(bytes(16), 128) + 8
    for position in (0, 20, 100, padding, len(data) - 1, *rng.sample(range(len(data)), 8)):
        for damaged in (flipped(data, position), data[:position], data + b"tail"):
            out.unlink(missing_ok=True)
            (out.parent / name).write_bytes(damaged)
            result = pulled(server, data, out)
            assert result.fetched_bytes <= len(data) - len(damaged) + 2 * WEIGHT + overhead(data)


def test_junk_in_the_partial_file_does_not_reach_the_copy(server, out):
    (out.parent / PARTIAL).write_bytes(noise(2 * len(BIRDS)))
    assert pulled(server, BIRDS, out).reused_bytes == 0


def test_a_seed_that_is_overwritten_meanwhile(server, out, tmp_path, old, new):
    (seed := tmp_path / "old.bin").write_bytes(old)
    pulled(server, new, out, reuse=seed, progress=lambda *_: seed.write_bytes(noise(100_000)))


def test_a_useless_seed_is_a_warning(server, out, tmp_path, new):
    seeds = ["--from", tmp_path / "gone", "--from", tmp_path, "--from", __file__]
    outcome = modelfmt_cli("pull", server.add("m.bin", new), "-o", out, *seeds)
    assert (outcome.code, outcome.stderr.count("warning")) == (0, 3)
    assert out.read_bytes() == new


def test_an_output_that_is_not_a_container(server, out, new):
    url = server.add("m.bin", new)
    out.write_bytes(noise(1000))
    assert_refused(modelfmt_cli("pull", url, "-o", out), "not a container", code=2)
    assert (out.read_bytes(), server.body_bytes) == (noise(1000), HEAD)
    assert os.listdir(out.parent) == [out.name]
    out.write_text("a placeholder")
    assert "it will be replaced" in modelfmt_cli("pull", url, "-o", out).stderr
    assert_refused(modelfmt_cli("pull", url, "-o", out.parent), "folder")


def test_an_output_whose_first_sector_is_lost_is_repaired(server, out, old, new):
    out.write_bytes(bytes(HEAD) + new[HEAD:])
    with pytest.warns(modelfmt.ModelWarning, match="header is damaged"):
        assert pulled(server, new, out).fetched_bytes <= HEAD + WEIGHT
    out.write_bytes(bytes(HEAD) + old[HEAD:])  # Nothing shows that this is a container.
    with pytest.raises(ValueError, match="may be a model"):
        modelfmt.pull(server.url("m.bin"), out)


def test_a_missing_folder_is_blamed_on_the_output(server, tmp_path, new):
    with pytest.raises(FileNotFoundError) as raised:
        modelfmt.pull(server.add("m.bin", new), tmp_path / "gone" / "model.bin")
    assert raised.value.filename == str(tmp_path / "gone" / "model.bin")


@posix_only
def test_the_output_keeps_its_permissions_and_its_link(server, out, tmp_path, old, new):
    out.write_bytes(old)
    out.chmod(0o400)
    (link := tmp_path / "current.bin").symlink_to(out)
    modes = set()
    partial = out.parent / PARTIAL
    url = server.add("m.bin", new)
    modelfmt.pull(url, link, progress=lambda *_: modes.add(partial.stat().st_mode & 0o777))
    assert link.is_symlink()
    assert out.read_bytes() == new
    assert (modes, out.stat().st_mode & 0o777) == ({0o600}, 0o400)


@posix_only
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_in_the_place_of_the_partial_file_is_not_followed(server, out, tmp_path, new, link):
    (precious := tmp_path / "precious").write_bytes(b"precious")
    link(precious, out.parent / PARTIAL)
    assert_refused(modelfmt_cli("pull", server.add("m.bin", new), "-o", out), PARTIAL, "delete")
    assert precious.read_bytes() == b"precious"


def test_the_longest_name(server, out, new):
    pulled(server, new, out.with_name("é" * 127))


# Interruptions.

LARGE = 3_000_000


@pytest.fixture
def large(tmp_path):
    return container(tmp_path, arrays(1, LARGE))


@contextmanager
def stalled_pull(server, data, out, sent):
    """Yield once a process has written `sent` bytes of the payload, and then kill it."""

    def answer(request):
        answer = server.ranged(request)
        return server.broken_off(answer, sent, stall=True) if len(answer.body) > sent else answer

    def has_arrived():
        end = server.requests[-1].range[0] + sent
        return end < len(data) and partial.read_bytes()[end - 64 : end] == data[end - 64 : end]

    server.answer, partial = answer, out.parent / PARTIAL
    server.requests.clear()
    line = command_line("modelfmt", "pull", server.add("m.bin", data), "-o", out)
    with subprocess.Popen(line) as process:
        try:
            while len(server.requests) < 2 or not has_arrived():
                assert process.poll() is None
                time.sleep(0.02)
            yield
        finally:
            process.kill()
    server.answer = server.ranged


def test_a_killed_pull_resumes_within_a_segment(server, out, old, large):
    out.write_bytes(old)
    for _ in range(2):
        with stalled_pull(server, large, out, 1_000_000):
            assert_refused(modelfmt_cli("pull", server.url("m.bin"), "-o", out), "another process")
        assert out.read_bytes() == old
    assert not (out.parent / PARTIAL).read_bytes().startswith(old[:8])
    result = pulled(server, large, out)
    assert result.fetched_bytes < 1_600_000  # A kill may come before the last block's bookmark.
    assert result.reused_bytes > 1_400_000


def interrupt(server, data, out, end):
    """Let a pull fail once it has the payload up to `end`."""

    def answer(request):
        start, stop = request.range
        if start == end:
            return Answer(503)
        answer = server.ranged(request)
        return server.broken_off(answer, end - start) if start < end < stop else answer

    server.answer = answer
    with pytest.raises(OSError, match="503"):
        modelfmt.pull(server.add("m.bin", data), out)
    server.answer = server.ranged


def test_a_failed_pull_resumes_at_the_byte_that_it_reached(server, out, large):
    # This damaged seed must not overwrite what has been fetched.
    out.write_bytes(flipped(flipped(large, 100_000), 2_500_000))
    interrupt(server, large, out, 2_000_000)
    rest = len(large) - len(metadata_of(large)) - 2_000_000
    assert pulled(server, large, out).fetched_bytes == HEAD + rest


def test_a_damaged_beginning_of_a_segment_is_fetched_again(server, out, large):
    interrupt(server, large, out, 2_000_000)
    partial = out.parent / PARTIAL
    partial.write_bytes(flipped(partial.read_bytes(), 100_000))
    assert pulled(server, large, out).reused_bytes == len(metadata_of(large))


def test_a_pull_of_another_version_keeps_what_fits(server, out, old, new):
    interrupt(server, old, out, 25 * WEIGHT)
    assert pulled(server, new, out).reused_bytes > 21 * WEIGHT


def test_dropped_connections_cost_no_byte_twice(server, out, new):
    server.answer = lambda request: server.broken_off(server.ranged(request), 50_001)
    assert pulled(server, new, out).fetched_bytes <= len(new)
    assert len(server.requests) > 20


def test_a_server_that_chooses_its_own_ranges(server, out, old, new):
    def answer(request):
        start = request.range[0] // 4096 * 4096
        return server.ranged(request, (start, start + 8192))

    out.write_bytes(old)
    server.answer = answer
    pulled(server, new, out)


@pytest.mark.parametrize("has_etag", [True, False])
@pytest.mark.parametrize("after", [1, 2, 3])
def test_a_file_that_changes_is_not_mixed_in(server, out, tmp_path, old, new, has_etag, after):
    newer = container(tmp_path, floats(changed={5}))

    def answer(request):
        if len(server.requests) > after:
            server.add("m.bin", newer)
        answer = server.ranged(request)
        if not has_etag:
            del answer.headers["ETag"]
        return answer

    out.write_bytes(old)
    server.answer = answer
    outcome = modelfmt_cli("pull", server.add("m.bin", new), "-o", out)
    assert "changed while it was being read" in outcome.stderr
    assert (outcome.code, out.read_bytes()) == ((0, newer) if has_etag else (3, old))
    server.answer = server.ranged
    pulled(server, newer, out)


def test_a_restart_keeps_what_was_fetched_and_happens_once(server, out, tmp_path, old, new):
    def answer(request):
        if version := changes.get(len(server.requests)):
            server.add("m.bin", version)
        return server.broken_off(server.ranged(request), 25 * WEIGHT)

    server.answer, changes = answer, {4: new}
    url = server.add("m.bin", old).replace("//", "//me:secret@") + "?token=secret"
    with pytest.warns(modelfmt.ModelWarning, match="pulling the new version"):
        result = modelfmt.pull(url, out)
    assert out.read_bytes() == new
    assert len(new) < result.fetched_bytes < len(new) + 5 * WEIGHT
    out.unlink()
    server.requests.clear()
    changes = {2: old, 4: new}
    with pytest.warns(modelfmt.ModelWarning), pytest.raises(OSError, match="changed while"):
        modelfmt.pull(url, out)
    assert not out.exists()


@pytest.mark.parametrize("states_length", [True, False])
def test_a_server_without_range_sends_the_file_once(server, out, large, states_length):
    def answer(request):
        return server.whole(request) if states_length else Answer(200, {}, [large])

    server.answer = answer
    result = pulled(server, large, out)
    assert (result.fetched_bytes, result.reused_bytes, len(server.requests)) == (len(large), 0, 1)
    assert pulled(server, large, out).fetched_bytes == HEAD


def test_a_server_without_range_is_a_warning_if_it_wastes_a_local_file(server, out, old, new):
    out.write_bytes(old)
    server.answer = server.whole
    with pytest.warns(modelfmt.ModelWarning, match="ignores Range"):
        assert pulled(server, new, out).reused_bytes == 0


def test_a_server_that_stops_heeding_range(server, out, old, new):
    def answer(request):
        return server.ranged(request) if len(server.requests) < 3 else Answer(200, {}, [new])

    out.write_bytes(old)
    server.answer = answer
    pulled(server, new, out)
    assert len(server.requests) == 3


def test_a_redirect_is_followed_once(server, other_server, out, new):
    server.answer = lambda _: Answer(302, {"Location": other_server.add("m.bin", new)})
    pulled(server, new, out)
    assert (len(server.requests), len(other_server.requests)) == (1, 3)


def test_a_server_without_range_that_drops_the_connection(server, out, large):
    def answer(request):
        return server.broken_off(server.whole(request), 1_200_000 * len(server.requests))

    server.answer = answer
    assert pulled(server, large, out).fetched_bytes == 3_600_000 + len(large)
    out.unlink()
    server.answer = lambda request: server.broken_off(server.whole(request), 1_000_000)
    with pytest.raises(ConnectionError):
        modelfmt.pull(server.url("m.bin"), out)


# Files that must be refused.


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"<html>Sign in</html>", "HTML"),
        (noise(5000), "not a container"),
        (BIRDS[:-1], "truncated"),
        (flipped(BIRDS, 40), "header"),
    ],
    ids=["empty", "page", "other", "truncated", "header"],
)
def test_what_is_not_a_container_is_refused_at_once(server, out, data, words):
    url = server.add("m.bin", data)
    assert_refused(modelfmt_cli("pull", url, "-o", out), url, words)
    assert (os.listdir(out.parent), len(server.requests)) == ([], 1)


def test_a_damaged_file_does_not_replace_the_output(server, out, old, new):
    out.write_bytes(old)
    url = server.add("m.bin", flipped(new, 4 * WEIGHT))
    assert_refused(modelfmt_cli("pull", url, "-o", out), url, "digest")
    assert out.read_bytes() == old


@pytest.mark.parametrize(
    ("column", "value", "requests"),
    [("offset", 0, 2), ("offset", 2**62, 2), ("size", 2**62, 2), ("checksums", 1, 3)],
)
def test_forged_metadata_leaves_nothing(server, out, tmp_path, new, column, value, requests):
    def change(document):
        document["segments"][column][1] = value

    with pytest.raises(modelfmt.DamagedFileError):
        modelfmt.pull(server.add("m.bin", forge(new, tmp_path, change)), out)
    assert (os.listdir(out.parent), len(server.requests)) == ([], requests)


def test_a_file_larger_than_the_disk_is_refused_at_once(server, out):
    size = (shutil.disk_usage(out.parent).total // 64 + 1) * 128
    head = with_header(BIRDS, 32, "QQQ", size, size - 64, 64)[:HEAD]
    server.answer = lambda _: Answer(206, {"Content-Range": f"bytes 0-511/{size}"}, head)
    with pytest.raises(OSError, match="the copy needs") as raised:
        modelfmt.pull(server.url("m.bin"), out)
    assert (raised.value.errno, os.listdir(out.parent)) == (errno.ENOSPC, [])


def test_memory_is_bounded(server, out, tmp_path):
    data = container(tmp_path, {"w": np.zeros(40 << 20, np.uint8)})

    def answer_without_a_copy(request):
        start, end = request.range
        headers = {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}
        return Answer(206, headers, [memoryview(data)[start:end]])

    server.answer, pull = answer_without_a_copy, modelfmt.pull
    tracemalloc.start()
    try:
        assert pull(server.url("m.bin"), out).fetched_bytes > 40 << 20
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_a_key_is_checked_before_any_payload_is_fetched(server, out, tmp_path, old, new):
    (private, public), (stranger, _) = key_pair(), key_pair()
    out.write_bytes(old)
    for refused in (old, new, changed_by(modelfmt.sign, new, tmp_path, key=stranger)):
        server.requests.clear()
        with pytest.raises(modelfmt.SignatureError, match=server.url("m.bin")):
            modelfmt.pull(server.add("m.bin", refused), out, key=public)
        assert server.body_bytes <= overhead(refused)
        assert (out.read_bytes(), os.listdir(out.parent)) == (old, [out.name])
    signed = changed_by(modelfmt.sign, new, tmp_path, key=private)
    assert pulled(server, signed, out, key=public).fetched_bytes == 3 * WEIGHT + overhead(signed)
    assert not pulled(server, signed, out, key=public).changed


def test_a_key_is_checked_without_range_too(server, out, tmp_path, new):
    (key := tmp_path / "public.pem").write_bytes(key_pair()[1])
    server.answer = server.whole
    outcome = modelfmt_cli("pull", server.add("m.bin", new), "-o", out, "--key", key)
    assert_refused(outcome, "not signed")
    assert os.listdir(out.parent) == []


def test_credentials_are_neither_printed_nor_stored(server, out, new):
    url = server.add("m.bin", flipped(new, WEIGHT)).replace("//", "//me:secret@") + "?token=secret"
    for arguments in (["-o", out], ["-o", url], ["-o", out, "--from", url]):
        outcome = modelfmt_cli("pull", url, *arguments)
        assert outcome.code
        assert "secret" not in outcome.stderr
    with pytest.raises(modelfmt.DamagedFileError) as raised:
        modelfmt.pull(url, out)
    assert "secret" not in str(raised.value)
    assert b"secret" not in (out.parent / PARTIAL).read_bytes()
    assert server.requests[-1].headers["Authorization"]
