"""An engine in a child process, where it may print or abort without harm to us."""

from __future__ import annotations

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

from modelfmt.buffers.elements import Array
from modelfmt.errors import ModelError, UsageError, in_file
from modelfmt.model.measurements import Layer
from modelfmt.model.tensor import Tensor
from modelfmt.runtime.engines import worker
from modelfmt.runtime.engines.session import Settings
from modelfmt.runtime.engines.worker import Failure, Request
from modelfmt.runtime.program import Runnable
from modelfmt.wording import shorten

_LOG_TAIL_BYTES = 1 << 16
_MAX_QUOTED_LINES = 4
_MAX_QUOTED_CHARS = 600
_PROGRESS = re.compile(r"^\w+: [\d.]+ %")  # MNN ends no line after it
# MNN's quantizer puts the time before every line of its log, its failed checks included.
_ROUTINE = re.compile(
    r"INFO|WARNING|The device supports|CPU Group|input: |Can't Find type="
    r"|\[[\d:]+\] (?!.*(?:Check failed|[Ee]rror))"
)


class EngineError(ModelError):
    """An engine refused a model or its inputs, or crashed on them."""


class EngineProcess:
    """Any failure ends the child, so after one there is nothing to do but close it."""

    def __init__(self, runnable: Runnable, child: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        self.runnable = runnable
        self._child = child
        self._log = log

    def load(self, settings: Settings) -> str:
        """Load the model, and return the engine's version."""
        runnable = self.runnable
        module = f"{__package__}.{runnable.engine.extra}"
        version: str = self._ask("load it", "load", module, runnable.path, runnable.model, settings)
        return version

    def optional_inputs(self) -> list[Tensor]:
        tensors: list[Tensor] = self._ask("list its inputs", "optional_inputs")
        return tensors

    def override(self, name: str, array: Array) -> None:
        self._ask("run it", "override", name, array)

    def run(self, arrays: Sequence[Array]) -> list[Array | None]:
        outputs: list[Array | None] = self._ask("run it", "run", arrays)
        return outputs

    def feed(self, arrays: Sequence[Array]) -> None:
        self._ask("run it", "feed", arrays)

    def time(self, loops: int, warmup: int) -> Sequence[float]:
        samples_us: Sequence[float] = self._ask("run it", "time", loops, warmup)
        return samples_us

    def layers(self, loops: int, warmup: int) -> list[Layer]:
        layers: list[Layer] = self._ask("time its layers", "layers", loops, warmup)
        return layers

    def quantize(self, module: str, *arguments: object) -> Any:
        return self._ask("quantize it", "quantize", module, *arguments)

    def printed(self) -> str:
        """The start and the end of what the engine has printed since it started."""
        end = self._log.seek(0, os.SEEK_END)
        self._log.seek(0)
        head = self._log.read(_LOG_TAIL_BYTES)
        self._log.seek(max(end - _LOG_TAIL_BYTES, self._log.tell()))
        return (head + self._log.read(_LOG_TAIL_BYTES)).decode(errors="backslashreplace")

    def remarks(self, *causes: str) -> str:
        """`causes`, then the last unusual lines that the engine printed, all on one line."""
        lines = dict.fromkeys(_PROGRESS.sub("", n).strip() for n in self.printed().splitlines())
        unusual = [line for line in lines if line and not _ROUTINE.match(line)]
        said = "; ".join([*causes, *unusual[-_MAX_QUOTED_LINES:]])
        said = " ".join(said.replace(self.runnable.path, self.runnable.file).split())
        return shorten(said, _MAX_QUOTED_CHARS)

    def error(self, event: str, *causes: str) -> EngineError:
        """An error that says what happened, then quotes the engine."""
        said = self.remarks(*causes)
        return EngineError(f"{self.runnable.engine.title} {event}" + (f": {said}" if said else ""))

    def _ask(self, purpose: str, name: str, *arguments: object) -> Any:
        requests, replies = self._child.stdin, self._child.stdout
        assert requests is not None
        assert replies is not None
        with in_file(self.runnable.file):
            try:
                pickle.dump(Request(name, arguments), requests, pickle.HIGHEST_PROTOCOL)
                requests.flush()
                reply = pickle.load(replies)
            except (EOFError, OSError, pickle.UnpicklingError) as error:
                raise self.error(f"crashed ({self._fate()}) trying to {purpose}") from error
            if isinstance(reply, Failure):
                raise self._translated(reply, purpose)
        return reply

    def _translated(self, failure: Failure, purpose: str) -> Exception:
        if failure.kind == ImportError.__name__:
            error = self.runnable.engine.missing()
            error.args = (f"{error.cause} ({failure.message})",)
            return error
        if failure.kind == UsageError.__name__:
            return UsageError(f"{self.runnable.file}: {failure.message}")
        return self.error(f"cannot {purpose}", failure.message or failure.kind)

    def _fate(self) -> str:
        code = self._child.wait()
        return (signal.strsignal(-code) or f"signal {-code}") if code < 0 else f"exit code {code}"


@contextmanager
def start_engine(runnable: Runnable) -> Iterator[EngineProcess]:
    with ExitStack() as cleanup:
        # Its folder takes what engines leave behind: traces, caches, scratch models.
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="modelfmt-"))
        log = cleanup.enter_context(open(os.path.join(folder, "engine.log"), "a+b", buffering=0))
        # Not multiprocessing, which would run the caller's main module again. -u also stops the
        # C library from holding back what an engine prints before it aborts.
        command = [sys.executable, "-P", "-u", "-c", f"from {worker.__name__} import main; main()"]
        child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=folder,
            env=_environment(folder),
        )
        cleanup.callback(_stop, child)
        yield EngineProcess(runnable, child, log)


def _environment(folder: str) -> dict[str, str]:
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "TMPDIR": folder,
        "ORT_DISABLE_TELEMETRY": "1",  # read before any call could say so
        "OPENBLAS_NUM_THREADS": "1",  # numpy's idle threads would compete with the engine's
    }


def _stop(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    child.wait()
    for pipe in filter(None, (child.stdin, child.stdout)):
        with suppress(OSError):  # a request may be left in its buffer
            pipe.close()
