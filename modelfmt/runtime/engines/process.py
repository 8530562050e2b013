"""The parent's handle on an engine in a child process, where it may print or abort without harm.

Each method of `EngineProcess` pickles a method's name and arguments to the child's standard input,
and waits for the reply. All that the engine prints goes to a log, which is quoted if it fails.
"""

from __future__ import annotations

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any, cast

from modelfmt.buffers.elements import Array
from modelfmt.errors import ModelError, UsageError, in_file
from modelfmt.model.measurements import Layer
from modelfmt.model.tensor import Tensor
from modelfmt.runtime.engines import Failure, InferredNode, LayerError, Placement, Settings
from modelfmt.runtime.engines.calibration import Method, Samples
from modelfmt.runtime.inputs import Feed, Shape
from modelfmt.runtime.program import Runnable
from modelfmt.wording import shorten

_LOG_EXCERPT_BYTES = 1 << 16
_MAX_QUOTED_LINES = 4
_MAX_QUOTED_CHARS = 600
_PROGRESS = re.compile(r"^\w+: [\d.]+ %")  # MNN prints no line break after its progress.
# MNN's quantizer puts the time before every line of its log, its failed checks included.
_ROUTINE_LINE = re.compile(
    r"INFO|WARNING|The device supports|CPU Group|input: |Can't Find type="
    r"|\[[\d:]+\] (?!.*(?:Check failed|[Ee]rror))"
)


class EngineError(ModelError):
    """An engine refused a model or its inputs, or crashed on them."""


@contextmanager
def start_engine(runnable: Runnable) -> Iterator[EngineProcess]:
    """Start a child process for a model. On leaving, kill it and delete all that it wrote."""
    with ExitStack() as cleanup:
        # The child works in this folder, which collects traces, caches and scratch models.
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="modelfmt-"))
        log = cleanup.enter_context(open(os.path.join(folder, "engine.log"), "a+b", buffering=0))
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "TMPDIR": folder,
            "ORT_DISABLE_TELEMETRY": "1",  # onnxruntime reads this as it is imported.
            "OPENBLAS_NUM_THREADS": "1",  # numpy's idle threads would compete with the engine's.
        }
        # multiprocessing would run the caller's main module again. The flag -u also stops the
        # C library from holding back what an engine prints before it aborts.
        command = [sys.executable, "-P", "-u", "-c", f"import {__package__}.worker as w; w.main()"]
        pipe = subprocess.PIPE
        child = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, cwd=folder, env=environment
        )
        cleanup.callback(_kill, child)
        yield EngineProcess(runnable, child, log)


def _kill(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    child.wait()
    for pipe in filter(None, (child.stdin, child.stdout)):
        with suppress(OSError):  # A request may be left in the pipe's buffer.
            pipe.close()


@dataclass(eq=False)
class EngineProcess:
    """A running child. Most methods call the method of the same name in `worker.Session`.

    Any failure ends the child, so no further request can follow one.
    """

    runnable: Runnable
    _child: subprocess.Popen[bytes]
    _log: IO[bytes]

    def load(self, settings: Settings) -> str:
        """Load the model, and return the engine's version."""
        engine, path, model = self.runnable.engine, self.runnable.path, self.runnable.model
        return cast(str, self._request("load it", "load", engine.extra, path, model, settings))

    def optional_inputs(self) -> list[Tensor]:
        return cast(list[Tensor], self._request("list its inputs", "optional_inputs"))

    def run(self, arrays: Sequence[Array], overrides: Iterable[Feed] = ()) -> list[Array | None]:
        by_name = {feed.name: feed.array for feed in overrides}
        return cast(list[Array | None], self._request("run it", "run", arrays, by_name))

    def feed(self, arrays: Sequence[Array]) -> None:
        self._request("run it", "feed", arrays)

    def placement(self) -> Placement:
        return cast(Placement, self._request("run it", "placement"))

    def time(self, loops: int, warmup: int) -> Sequence[float]:
        return cast(Sequence[float], self._request("run it", "time", loops, warmup))

    def layers(self, loops: int, warmup: int) -> list[Layer]:
        return cast(list[Layer], self._request("time its layers", "layers", loops, warmup))

    def quantize(self, module: str, target: str, samples: Samples, method: Method) -> Method:
        """Write the quantized program to `target`, and return the method that the child reports."""
        arguments = module, self.runnable.path, target, samples, method
        return cast(Method, self._request("quantize it", "quantize", *arguments))

    def infer(self, shapes: Mapping[str, Shape]) -> list[InferredNode]:
        """Return what each node of the model's own graph gives, for inputs of these shapes."""
        arguments = self.runnable.engine.shapes_module, self.runnable.path, shapes
        return cast(list[InferredNode], self._request("infer its shapes", "infer", *arguments))

    def find_ranking_obstacle(self, original: Runnable) -> str | None:
        """Return the reason why its layers cannot be measured against `original`, if any."""
        module = self.runnable.engine.ranking_module
        arguments = module, original.path, self.runnable.path, original.file
        return cast(str | None, self._request("read it", "find_ranking_obstacle", *arguments))

    def start_ranking(self, original: Runnable, samples: Sequence[Mapping[str, Array]]) -> int:
        """Match the model with its float `original`, and return its number of quantized layers."""
        module = self.runnable.engine.ranking_module
        arguments = module, original.path, self.runnable.path, samples
        return cast(int, self._request("rank its layers", "start_ranking", *arguments))

    def measure_layer(self, index: int) -> LayerError:
        return cast(LayerError, self._request("rank its layers", "measure_layer", index))

    def read_log(self) -> str:
        """Return the start and the end of what the engine has printed."""
        size = self._log.seek(0, os.SEEK_END)
        self._log.seek(0)
        head = self._log.read(_LOG_EXCERPT_BYTES)
        self._log.seek(max(size - _LOG_EXCERPT_BYTES, self._log.tell()))
        return (head + self._log.read(_LOG_EXCERPT_BYTES)).decode(errors="backslashreplace")

    def quote_log(self, *causes: str) -> str:
        """Return `causes` and the last unusual lines of the log, joined into one short line."""
        lines = (_PROGRESS.sub("", line).strip() for line in self.read_log().splitlines())
        unusual = [line for line in dict.fromkeys(lines) if line and not _ROUTINE_LINE.match(line)]
        quote = "; ".join([*causes, *unusual[-_MAX_QUOTED_LINES:]])
        quote = quote.replace(self.runnable.path, self.runnable.file)
        return shorten(" ".join(quote.split()), _MAX_QUOTED_CHARS)

    def error(self, event: str, *causes: str) -> EngineError:
        """Return an error that says what happened to the engine, and then quotes it."""
        message, quote = f"{self.runnable.engine.title} {event}", self.quote_log(*causes)
        return EngineError(f"{message}: {quote}" if quote else message)

    def _request(self, purpose: str, method: str, *arguments: object) -> Any:
        """Call a method in the child. In an error, `purpose` follows "cannot" or "trying to"."""
        requests, replies = cast(IO[bytes], self._child.stdin), cast(IO[bytes], self._child.stdout)
        with in_file(self.runnable.file):
            try:
                pickle.dump((method, arguments), requests, pickle.HIGHEST_PROTOCOL)
                requests.flush()
                reply = pickle.load(replies)
            except (EOFError, OSError, pickle.UnpicklingError) as error:
                raise self.error(f"crashed ({self._exit_reason()}) trying to {purpose}") from error
            if isinstance(reply, Failure):
                raise self._to_exception(reply, purpose)
        return reply

    def _to_exception(self, failure: Failure, purpose: str) -> Exception:
        if failure.class_name == ImportError.__name__:
            error = self.runnable.engine.not_installed()
            error.args = (f"{error.cause} ({failure.message})",)
            return error
        if failure.class_name == UsageError.__name__:
            return UsageError(f"{self.runnable.file}: {failure.message}")
        return self.error(f"cannot {purpose}", failure.message or failure.class_name)

    def _exit_reason(self) -> str:
        code = self._child.wait()
        return (signal.strsignal(-code) or f"signal {-code}") if code < 0 else f"exit code {code}"
