"""How a command ends: with an exit code and a line of explanation, never a traceback."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from modelfmt.errors import ModelError, ModelWarning, UsageError, explain
from modelfmt.terminal.output import print_line
from modelfmt.wire.source import STDIN, descriptor_of

OK, GATE_SAID_NO, USAGE, BAD_FILE = range(4)
_BY_SIGNAL = 128
_SIGPIPE = 13
_MACOS_OPEN_MAX = 10240  # its hard limit is infinite, but a soft one may not be
_INPUT_FLAGS = ("spec", "policy", "config", "labels")

FILE_ERRORS = (ModelError, OSError, MemoryError)


class Parser(argparse.ArgumentParser):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(*arguments, **{**options, "allow_abbrev": False})

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Take flags before, between and after the other words, which `parse_args` does not."""
        has_subcommands = any(action.nargs == argparse.PARSER for action in self._actions)
        in_order = has_subcommands or "--" in arguments
        args = self.parse_args(arguments) if in_order else self.parse_intermixed_args(arguments)
        _read_stdin_once(getattr(args, name, None) for name in self._input_arguments())
        return args

    def _input_arguments(self) -> set[str]:
        """The arguments that may name a file to read, also those of subcommands."""
        names = set(_INPUT_FLAGS)
        for action in self._actions:
            if isinstance(action.choices, dict):
                names.update(*(parser._input_arguments() for parser in action.choices.values()))
            elif not action.option_strings:
                names.add(action.dest)
        return names

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see '{self.prog} --help'")


def _read_stdin_once(values: Iterable[object]) -> None:
    """Refuse arguments that name standard input twice, be it as `-` or as `NAME=-`."""
    words = (word for value in values for word in (value if isinstance(value, list) else [value]))
    paths = (word.rpartition("=")[2] for word in words if isinstance(word, str))
    if sum(descriptor_of(path) == STDIN for path in paths) > 1:
        raise UsageError("standard input can be read only once; give the others as files")


class _Terminated(BaseException):
    pass


def run_command(program: str, work: Callable[[], int]) -> int:
    _replace_closed_streams()
    _allow_many_open_files()
    try:
        with _warnings_as_lines(program), _termination_as_exception():
            try:
                code = work()
            except SystemExit:  # after --help or --version
                code = OK
            sys.stdout.flush()
            return code
    except BrokenPipeError:
        _drop_pending_output()
        return _BY_SIGNAL + _SIGPIPE
    except UsageError as error:
        complain(program, error)
        return USAGE
    except FILE_ERRORS as error:
        complain(program, explain(error))
        _drop_pending_output()
        return BAD_FILE
    except KeyboardInterrupt:
        complain(program, "interrupted")
        return _BY_SIGNAL + signal.SIGINT
    except _Terminated:
        complain(program, "terminated")
        return _BY_SIGNAL + signal.SIGTERM


def complain(program: str, message: object) -> None:
    from modelfmt.wire.urls import without_credentials

    with suppress(OSError):
        print_line(without_credentials(f"{program}: {message}"), file=sys.stderr)


def _replace_closed_streams() -> None:
    """Python has None for a stream that the caller closed, as with `2>&-`."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115 (for the process's life)


def _allow_many_open_files() -> None:
    """Every input and shard stays open, and the usual soft limit is as low as 256."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _MACOS_OPEN_MAX if hard == resource.RLIM_INFINITY else hard
        if 0 <= soft < wanted:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _drop_pending_output() -> None:
    """What cannot be written now would fail again at exit, with a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def _warnings_as_lines(program: str) -> Iterator[None]:
    with warnings.catch_warnings(action="always", category=ModelWarning):
        warnings.showwarning = lambda message, *_, **__: complain(program, f"warning: {message}")
        yield


@contextmanager
def _termination_as_exception() -> Iterator[None]:
    """So that a terminated command removes its temporary files, as an interrupted one does."""

    def terminate(*_: object) -> NoReturn:
        raise _Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
