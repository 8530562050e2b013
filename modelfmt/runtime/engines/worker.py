"""The child process. It answers requests until its parent goes away, or until one of them fails.

Each engine's module defines `VERSION`, and `open_session(path, model, settings)`, which returns a
`Session`. Each quantizer's module defines `quantize(source, target, samples, method)`, and each
module for shapes defines `infer(path, shapes)`. A module that ranks layers defines `find_obstacle`
and `Ranking`.
"""

from __future__ import annotations

import ctypes
import os
import pickle
import signal
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from importlib import import_module
from queue import SimpleQueue
from typing import Any, BinaryIO, NoReturn

from modelfmt.buffers.elements import Array
from modelfmt.errors import UsageError
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor
from modelfmt.runtime.engines import Failure, Placement, Settings
from modelfmt.runtime.timing import measure

_Request = tuple[str, tuple[Any, ...]]  # the name of a method, and its arguments
_PR_SET_PDEATHSIG = 1


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets it too, and then kills us.
    # `_listen` notices on every system that the parent has gone, but not while an engine holds the
    # interpreter's lock. Linux can kill us even then.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # Engines print to standard output, so the pipes move to other descriptors.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.excepthook = partial(_report_failure, replies)
    inbox: SimpleQueue[_Request] = SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    worker = _Worker()
    while True:
        method, arguments = inbox.get()
        receiver = worker if hasattr(worker, method) else worker.session
        _reply(replies, getattr(receiver, method)(*arguments))


def _listen(requests: BinaryIO, inbox: SimpleQueue[_Request]) -> None:
    """Queue each request, and end the process as soon as the parent closes the pipe."""
    try:
        while True:
            inbox.put(pickle.load(requests))
    finally:
        os._exit(1)


def _reply(replies: BinaryIO, value: object) -> None:
    pickle.dump(value, replies, pickle.HIGHEST_PROTOCOL)
    replies.flush()


def _report_failure(replies: BinaryIO, _type: object, error: BaseException, _trace: object) -> None:
    """Send an uncaught exception to the parent, and end the process."""
    if type(error) is SystemError:  # Python wraps an error that an extension raised carelessly.
        error = error.__cause__ or error
    known_bases = (base for base in (ImportError, UsageError) if isinstance(error, base))
    message = str(error)
    if isinstance(error, UnicodeDecodeError):  # The bytes are the engine's message, or a name.
        message = f"{error.object.decode(errors='backslashreplace')} (which is not UTF-8)"
    _reply(replies, Failure(next(known_bases, type(error)).__name__, message))
    os._exit(1)


def _import_sibling(module: str) -> Any:
    return import_module(f"{__package__}.{module}")


class _Worker:
    """The requests that need no loaded model. `module` names a module of this package."""

    session: Session | None = None
    ranking: Any = None

    def load(self, module: str, *arguments: Any) -> str:
        engine = _import_sibling(module)
        self.session = engine.open_session(*arguments)
        return str(engine.VERSION)

    def quantize(self, module: str, *arguments: Any) -> Any:
        return _import_sibling(module).quantize(*arguments)

    def infer(self, module: str, *arguments: Any) -> Any:
        return _import_sibling(module).infer(*arguments)

    def find_ranking_obstacle(self, module: str, *arguments: Any) -> Any:
        return _import_sibling(module).find_obstacle(*arguments)

    def start_ranking(self, module: str, *arguments: Any) -> int:
        self.ranking = _import_sibling(module).Ranking(*arguments)
        return len(self.ranking.layers)

    def measure_layer(self, index: int) -> Any:
        return self.ranking.measure(index)


class Session(ABC):
    """A loaded model. Arrays are in the order of its tensors, and have their logical shapes.

    The session of an engine that `times_layers` also has the method `layers(loops, warmup)`, which
    returns each layer with its median time.
    """

    def __init__(self, path: str, model: Model, settings: Settings) -> None:
        self.path, self.model, self.settings = path, model, settings
        self.overrides: Mapping[str, Array] = {}

    @abstractmethod
    def feed(self, arrays: Sequence[Array]) -> None:
        """Set the inputs of every later call."""

    @abstractmethod
    def call(self) -> None:
        """Run the model once. This is what gets timed, so it must do as little else as it can."""

    @abstractmethod
    def outputs(self) -> list[Array | None]:
        """Return the outputs of the last call, with None for one that is not an array."""

    def optional_inputs(self) -> list[Tensor]:
        """Return the inputs that have a default value, which the model's description omits."""
        return []

    def placement(self) -> Placement:
        """Return where the model runs, for the inputs that it has been fed."""
        return Placement()

    def run(self, arrays: Sequence[Array], overrides: Mapping[str, Array]) -> list[Array | None]:
        """Run the model once, and return its outputs. `overrides` sets optional inputs by name."""
        self.overrides = overrides
        self.feed(arrays)
        self.call()
        return self.outputs()

    def time(self, loops: int, warmup: int) -> Sequence[float]:
        """Return the microseconds of each of `loops` calls, which follow `warmup` untimed ones."""
        return measure(self.call, loops=loops, warmup=warmup).samples_us


def no_such_backend(engine: str, backend: str, available: Iterable[str]) -> UsageError:
    return UsageError(f"{engine} has no backend {backend!r} here; it has {', '.join(available)}")
