"""How a command ends: with an exit code and a line of explanation, never a traceback."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TextIO
from unicodedata import combining, east_asian_width

from modelfmt.errors import ModelError, ModelWarning, UsageError, describe_error
from modelfmt.loading.store import Progress
from modelfmt.wire.locations import STDIN, descriptor_of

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
        complain(program, describe_error(error))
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


_ONE_ITEM_A_LINE_FROM = 64


def printable(text: object) -> str:
    """Escape what a terminal would act on: control codes, line breaks, changes of direction."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_line(text: object = "", *, file: TextIO | None = None) -> None:
    """One line, whatever `text` holds and whatever the stream can encode."""
    file = file or sys.stdout
    print(encodable(text, file), file=file)


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, right: Sequence[int] = ()
) -> None:
    """Plain columns; those numbered in `right` are aligned as numbers."""
    lines = [
        [encodable("" if cell is None else cell, sys.stdout) for cell in row]
        for row in (headers, *rows)
    ]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for column, (cell, width) in enumerate(zip(line, widths, strict=True)):
            gap = " " * (width - _width(cell))
            cells.append(gap + cell if column in right else cell + gap)
        print_line("  ".join(cells).rstrip())


def print_json(value: Any, *, one_line: bool = False) -> None:
    sys.stdout.write(
        (json.dumps(value, allow_nan=False) if one_line else format_json(value)) + "\n"
    )


def format_json(value: Any, indent: str = "") -> str:
    """Strict, ASCII and indented, but with a shape or a list of scales on one line."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        items = [f"{json.dumps(key)}: {format_json(item, inner)}" for key, item in value.items()]
        brackets = "{}"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        is_long = len(value) >= _ONE_ITEM_A_LINE_FROM
        items = [
            json.dumps(v, allow_nan=False) if is_long else format_json(v, inner) for v in value
        ]
        brackets = "[]"
    else:
        return json.dumps(value, allow_nan=False)
    body = f",\n{inner}".join(items)
    return f"{brackets[0]}\n{inner}{body}\n{indent}{brackets[1]}"


def encodable(text: object, file: TextIO) -> str:
    """`printable`, and with what the stream cannot encode escaped too."""
    encoding = getattr(file, "encoding", None) or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def _width(text: str) -> int:
    return sum(0 if combining(c) else 2 if east_asian_width(c) in "WF" else 1 for c in text)


_COLUMNS = 80
_NARROWEST = 30


def print_wrapped(head: str, text: str) -> None:
    """`text` after `head`, continued under itself. A name is never cut, however long."""
    head = printable(head)
    width = max(_COLUMNS - len(head), _NARROWEST)
    lines = textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)
    for line in lines or [""]:
        print_line((head + line).rstrip())
        head = " " * len(head)


@contextmanager
def progress_bar(label: str, *, counts_bytes: bool = True) -> Iterator[Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    amounts = (
        (progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn())
        if counts_bytes
        else (progress.MofNCompleteColumn(),)
    )
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *amounts,
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(printable(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
