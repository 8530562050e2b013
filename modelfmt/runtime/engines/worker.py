"""The child process: it answers requests until its parent goes, or until one of them fails."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import threading
from functools import partial
from importlib import import_module
from queue import SimpleQueue
from typing import Any, BinaryIO, NamedTuple, NoReturn

from modelfmt.errors import UsageError

_PR_SET_PDEATHSIG = 1


class Request(NamedTuple):
    name: str
    """A method of `_Host`, or else of the session that it has loaded."""
    arguments: tuple[Any, ...]


class Failure(NamedTuple):
    """An exception as text, since its class may be one that the parent must not import."""

    kind: str
    message: str


class _Host:
    session: object = None

    def load(self, module: str, *arguments: Any) -> str:
        engine = import_module(module)
        self.session = engine.open_session(*arguments)
        return str(engine.VERSION)

    def quantize(self, module: str, *arguments: Any) -> Any:
        return import_module(module).quantize(*arguments)


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends us
    _die_with_parent()
    # Engines print to descriptor 1, so the replies move out of their way.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.excepthook = partial(_fail, replies)
    inbox: SimpleQueue[Request] = SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    host = _Host()
    while True:
        name, arguments = inbox.get()
        _reply(replies, getattr(host if hasattr(host, name) else host.session, name)(*arguments))


def _die_with_parent() -> None:
    """`_listen` sees the parent go on every system, but not while an engine holds Python's lock."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _listen(requests: BinaryIO, inbox: SimpleQueue[Request]) -> None:
    try:
        while True:
            inbox.put(pickle.load(requests))
    finally:
        os._exit(1)


def _reply(replies: BinaryIO, value: object) -> None:
    pickle.dump(value, replies, pickle.HIGHEST_PROTOCOL)
    replies.flush()


def _fail(replies: BinaryIO, kind: type[BaseException], error: BaseException, _: object) -> None:
    if kind is SystemError:  # how Python passes on an error that an extension raised carelessly
        error = error.__cause__ or error
    ours = (known for known in (ImportError, UsageError) if isinstance(error, known))
    name = next(ours, type(error)).__name__
    message = str(error)
    if isinstance(error, UnicodeDecodeError):  # the engine's message, or a string that it gave
        message = f"{error.object.decode(errors='backslashreplace')} (which is not UTF-8)"
    _reply(replies, Failure(name, message))
    os._exit(1)
