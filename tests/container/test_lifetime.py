"""Files that are used late: after they are closed, or as the interpreter ends."""

import gc
import os
import subprocess
import sys

import pytest

import modelfmt
from modelfmt.collector import collector_paused
from tests.container.samples import write_small
from tests.support import FIXTURES

SAVE = """
import atexit, threading
import numpy as np
import modelfmt

def save():
    weights = {f"w{n}": np.full(1 << 19, n, np.float32) for n in range(4)}
    for compress in (False, True):
        with modelfmt.Writer("late.bin", compress=compress, sync=False) as writer:
            writer.add(modelfmt.Model(), weights=weights)
    with modelfmt.open("late.bin") as file:
        print([int(array[-1]) for array in file.weights().values()])
"""


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=lambda: (threading.main_thread().join(), save())).start()",
        "save(); atexit.register(save)",
    ],
)
def test_a_save_may_outlast_the_main_thread(tmp_path, start):
    command = [sys.executable, "-c", SAVE + start]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.stderr, set(done.stdout.splitlines())) == ("", {"[0, 1, 2, 3]"})


def test_two_loads_at_once_leave_the_garbage_collector_running(monkeypatch):
    first = collector_paused()
    first.__enter__()

    def look_just_before_the_first_ends():
        monkeypatch.undo()
        was_enabled = gc.isenabled()
        first.__exit__(None, None, None)
        return was_enabled

    monkeypatch.setattr(gc, "isenabled", look_just_before_the_first_ends)
    with collector_paused():
        pass
    assert gc.isenabled()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_child_that_is_forked_during_a_load_collects_garbage():
    with collector_paused():
        if (child := os.fork()) == 0:
            os._exit(0 if gc.isenabled() else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_reading_a_closed_file_names_it(tmp_path):
    with modelfmt.open(write_small(tmp_path / "model.bin")) as file:
        weights, files = file.weights(), file.files()
    for read in (lambda: list(weights.values()), next(iter(files.values())).read):
        with pytest.raises(ValueError, match=r"model\.bin is closed"):
            read()


@pytest.mark.parametrize("name", ["colors.tflite", "colors.onnx"])
def test_a_small_vendors_file_gives_its_report_once_it_is_closed(name):
    with modelfmt.open(FIXTURES / name) as closed, modelfmt.open(FIXTURES / name) as other:
        expected = modelfmt.to_report(other)
    assert modelfmt.to_report(closed) == expected
