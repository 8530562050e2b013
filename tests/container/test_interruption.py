"""Failed, killed and concurrent writes leave the old content or the new."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import modelfmt
from modelfmt import Model, Tensor, Writer
from modelfmt.wire import atomic
from tests.container.samples import make_keys, read_everything, write_small
from tests.support import FIXTURES, ROOT, assert_refused, command_line, modelfmt_cli, run_process

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


@pytest.fixture
def old(tmp_path):
    path = write_small(tmp_path / "m.bin")
    content = path.read_bytes()
    yield path
    assert path.read_bytes() == content
    assert os.listdir(tmp_path) == ["m.bin"]


def failing():
    yield "a", np.zeros(1 << 20)
    raise KeyboardInterrupt


@pytest.mark.parametrize("unnamed", [True, False], ids=["unnamed file", "fallback"])
@pytest.mark.parametrize(
    ("weights", "error", "words"),
    [
        (failing, KeyboardInterrupt, None),
        (lambda: [("a", [1]), ("a", [2])], modelfmt.SpecError, "duplicate of 'a'"),
        (lambda: {"a": np.array(["text"])}, modelfmt.SpecError, r"weights\.a: expected an array"),
        (lambda: {1: [1]}, modelfmt.SpecError, "expected text"),
        (lambda: {"a": (Tensor(name="a", dtype="INT8", shape=[2]), b"1")}, ValueError, "1 bytes"),
    ],
)
def test_a_failed_write_leaves_the_old_file(old, monkeypatch, unnamed, weights, error, words):
    if not unnamed:
        monkeypatch.setattr(atomic, "_open_unnamed", lambda folder: None)
    with pytest.raises(error, match=words), Writer(old) as writer:
        writer.add(Model(), weights=weights())


def test_a_writer_whose_error_was_caught_does_not_go_on(old):
    writer = Writer(old)
    writer.add(Model())
    with pytest.raises(modelfmt.SpecError, match="duplicate of 'main'"):
        writer.add(Model())
    with pytest.raises(ValueError, match="has failed"):
        writer.close()


def test_a_container_needs_a_model(old):
    with pytest.raises(modelfmt.SpecError, match="found 0"), Writer(old):
        pass


def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path):
    target = write_small(tmp_path / "target")
    target.chmod(0o640)
    mode = target.stat().st_mode
    (tmp_path / "link").symlink_to(target)
    write_small(tmp_path / "link", compress=True)
    assert (tmp_path / "link").is_symlink()
    assert target.stat().st_mode == mode


@posix_only
@pytest.mark.parametrize("command", ["pack", "edit"])
def test_a_full_disk_leaves_the_old_file(old, command):
    import resource

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (old.stat().st_size + 100,) * 2)

    arguments = {"pack": [FIXTURES / "birds.bin", "-o", old], "edit": [old, "--set", "a=b"]}
    outcome = run_process("modelfmt", command, *arguments[command], preexec_fn=small_disk)
    assert_refused(outcome, old, "too large")


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_ends_pack_without_a_traceback(old, tmp_path_factory, name):
    pipe = tmp_path_factory.mktemp("spec") / "pipe"
    os.mkfifo(pipe)
    line = command_line("modelfmt", "pack", "--spec", pipe, "-o", old)
    process = subprocess.Popen(
        line,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with open(pipe, "wb"):  # returns once pack has begun its file, and waits for the spec
        process.send_signal(getattr(signal, name))
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 128 + getattr(signal, name)
    assert len(errors.splitlines()) == 1


# Runs the work once for each call that it makes to the system, and is killed before that call.
KILLED_AT_EACH_STEP = """
import itertools, os, shutil, signal, sys
import modelfmt
from tests.container.samples import write_small

original, kind, key = sys.argv[1:]
work = {"write": lambda path: write_small(path, compress=True),
        "edit": lambda path: modelfmt.edit(path, set={"stage": "edited"}),
        "sign": lambda path: modelfmt.sign(path, key),
        "repack": lambda path: modelfmt.pack(path, path, set={"stage": "edited"})}[kind]
STEPS = {"write", "flush", "truncate", "fsync", "link", "replace", "chmod"}
work(shutil.copy(original, original + ".new"))
for step in itertools.count():
    os.mkdir(folder := f"{original}.{step}")
    path = shutil.copy(original, folder)
    if os.fork() == 0:
        calls = itertools.count()
        def watch(frame, event, function):
            if event == "c_call" and function.__name__ in STEPS and next(calls) == step:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.setprofile(watch)
        work(path)
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""


@posix_only
@pytest.mark.parametrize("kind", ["write", "edit", "sign", "repack"])
def test_a_kill_at_each_step_leaves_the_old_or_the_new(tmp_path, kind):
    def content(path):
        return read_everything(path), modelfmt.verify(path).signers

    original, key = write_small(tmp_path / "m.bin"), make_keys(tmp_path).private
    script = [sys.executable, "-W", "ignore", "-c", KILLED_AT_EACH_STEP, original, kind, key]
    subprocess.run(script, cwd=ROOT, check=True, timeout=120)
    versions = [content(original), content(tmp_path / "m.bin.new")]
    results = list(tmp_path.glob("m.bin.*/m.bin"))
    assert len(results) >= 5
    for path in results:
        assert content(path) in versions
        assert modelfmt.verify(path).ok
    assert kind == "write" or {versions.index(content(p)) for p in results} == {0, 1}


def test_the_tail_of_an_interrupted_edit_is_ignored_then_cut(tmp_path):
    path, clean = write_small(tmp_path / "m.bin"), write_small(tmp_path / "clean.bin", edited=True)
    before = read_everything(path)
    path.write_bytes(path.read_bytes() + b"\xff" * 9000)
    assert read_everything(path) == before
    outcome = modelfmt_cli("verify", path)
    assert outcome.code == 0
    assert "warning" in outcome.stderr
    assert "9000 bytes" in outcome.stderr
    modelfmt.edit(path, set={"stage": "edited"})
    assert path.read_bytes() == clean.read_bytes()


CHANGE_MANY_TIMES = """
import sys, modelfmt
path, who = sys.argv[1:]
for n in range(15):
    values = {f"{who}{n}": n, "first": f"{who}{n}", "second": f"{who}{n}"}
    modelfmt.pack(path, path, set=values) if who == "repacker" else modelfmt.edit(path, set=values)
"""


def test_editors_and_a_repacker_lose_no_change_and_a_reader_sees_each_version_whole(tmp_path):
    path, names = write_small(tmp_path / "m.bin"), ["one", "two", "repacker"]
    weights = read_everything(path)[1]
    writers = [subprocess.Popen([sys.executable, "-c", CHANGE_MANY_TIMES, path, n]) for n in names]
    while any(writer.poll() is None for writer in writers):
        report, found, _ = read_everything(path)
        assert report["info"].get("first") == report["info"].get("second")
        assert found == weights
    assert [writer.returncode for writer in writers] == [0, 0, 0]
    assert {f"{who}{n}" for who in names for n in range(15)} <= set(
        read_everything(path)[0]["info"]
    )
    assert modelfmt.verify(path).ok


def test_threads_that_edit_lose_no_change(tmp_path):
    path = write_small(tmp_path / "m.bin")
    edits = [{"file": path, "set": {f"key{n}": n}} for n in range(8)]
    threads = [threading.Thread(target=modelfmt.edit, kwargs=edit) for edit in edits]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(read_everything(path)[0]["info"]) == 1 + 8


def test_a_header_caught_in_mid_write_is_read_again(tmp_path):
    from modelfmt.container.reader import Container
    from modelfmt.wire.source import FileSource

    before, after = write_small(tmp_path / "a"), write_small(tmp_path / "b", edited=True)
    torn = after.read_bytes()[:40] + before.read_bytes()[40:512]
    source = FileSource(after)
    assert Container(source, torn).metadata.outline("net").info["stage"] == "edited"
    source.close()
