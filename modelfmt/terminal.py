"""What both commands need of a terminal: arguments, exit codes, printing and progress.

`run_command` ends a command with an exit code and a line of explanation, never with a traceback.
Text from a model is untrusted, so whatever is printed here has its control codes escaped. So are
the commands that a CI runner would obey if it found them in its log.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any, NoReturn, TextIO
from unicodedata import combining, east_asian_width

from modelfmt.errors import ModelError, ModelWarning, UsageError, describe_error
from modelfmt.loading.store import Progress
from modelfmt.wire.locations import STDIN, descriptor_of

OK, GATE_SAID_NO, USAGE, BAD_FILE = range(4)
_BY_SIGNAL = 128  # Shells add a signal's number to this for the exit code.
_SIGPIPE = 13  # Windows has no `signal.SIGPIPE`.
_MACOS_OPEN_MAX = 10240  # Its hard limit is infinite, but a soft limit may not be.
INPUT_FLAGS = ("spec", "policy", "labels", "key", "graph")  # These flags can read standard input.
_ONE_ITEM_A_LINE_FROM = 64  # In a list of at least this many JSON objects, each gets a single line.
_COLUMNS, _MIN_COLUMNS = 80, 30
FILE_ERRORS = (ModelError, OSError, MemoryError)
_one_line_json = json.JSONEncoder(allow_nan=False).encode


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `UsageError` rather than exiting.

    It refuses to read standard input twice, whether that is named as `-` or as `NAME=-`. It cannot
    tell which flags name a file to read, so it looks at positional arguments and `INPUT_FLAGS`.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # Descriptions are wrapped by hand. With a fixed width, argparse need not import shutil.
        formatter = partial(argparse.RawDescriptionHelpFormatter, width=_COLUMNS)
        # An abbreviation that works today would break when a later release adds a flag.
        options |= {"formatter_class": formatter, "allow_abbrev": False}
        super().__init__(*arguments, **options)

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Take flags before, between and after the other words, which `parse_args` does not."""
        has_subcommands = any(action.nargs == argparse.PARSER for action in self._actions)
        in_order = has_subcommands or "--" in arguments
        args = self.parse_args(arguments) if in_order else self.parse_intermixed_args(arguments)
        values = (getattr(args, name, None) for name in self._input_arguments())
        words = chain.from_iterable(each if isinstance(each, list) else [each] for each in values)
        paths = (word.rpartition("=")[2] for word in words if isinstance(word, str))
        if sum(descriptor_of(path) == STDIN for path in paths) > 1:
            raise UsageError("standard input can be read only once; give the others as files")
        return args

    def _input_arguments(self) -> set[str]:
        """Return the arguments that may name a file to read, including those of subcommands."""
        names = set(INPUT_FLAGS)
        for action in self._actions:
            if isinstance(action.choices, dict):
                names.update(*(parser._input_arguments() for parser in action.choices.values()))
            elif not action.option_strings:
                names.add(action.dest)
        return names

    def error(self, message: str) -> NoReturn:
        if self.get_default("takes_secrets") and message.startswith("unrecognized arguments"):
            message = "unrecognized arguments, which are not shown since they may be secret"
        raise UsageError(f"{message}; see '{self.prog} --help'")


def add_sizing_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--infer`, `--shape` and `--context`, which `readmodel` shares with some subcommands."""
    parser.add_argument(
        "--infer",
        action="store_true",
        help="find the shapes that a file omits, and so its memory and MACs, with its engine",
    )
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="[NAME=]1,3,...",
        help="infer for this shape of a dynamic input; may be repeated",
    )
    parser.add_argument(
        "--context",
        type=_token_count,
        metavar="N",
        help="count a language model's KV cache for N tokens, as in 32768 or 32k",
    )


def _token_count(word: str) -> int:
    """Return the number in `--context`. A `k` stands for 1,024, as it does on model cards."""
    digits = word.lower().removesuffix("k")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 10 and int(digits)):
        raise argparse.ArgumentTypeError(f"expected a number of tokens, found {word!r}")
    return int(digits) * (1024 if digits != word else 1)


class _Terminated(BaseException):
    """SIGTERM arrived."""


def run_command(program: str, work: Callable[[], int]) -> int:
    """Run a command, and return its exit code. Errors and warnings become lines on stderr."""
    _replace_closed_streams()
    _allow_many_open_files()
    all_warnings = warnings.catch_warnings(action="always", category=ModelWarning)
    try:
        with all_warnings, _termination_as_exception():
            warnings.showwarning = lambda text, *_, **__: complain(program, f"warning: {text}")
            code = OK
            with suppress(SystemExit):  # argparse exits after --help or --version.
                code = work()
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
    """Print a line on stderr, without the credentials of any URL in it."""
    from modelfmt.wire.urls import without_credentials

    with suppress(OSError):
        print_line(without_credentials(f"{program}: {message}"), file=sys.stderr)


def _replace_closed_streams() -> None:
    """Put the null device in place of a stream that the caller closed, as with `2>&-`."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115 (for the process's life)


def _allow_many_open_files() -> None:
    """Raise the soft limit, which may be as low as 256, since every input and shard stays open."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _MACOS_OPEN_MAX if hard == resource.RLIM_INFINITY else hard
        if 0 <= soft < wanted:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _drop_pending_output() -> None:
    """Discard output that cannot be written. It would fail again at exit, with a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def _termination_as_exception() -> Iterator[None]:
    """Turn SIGTERM into an exception, so that a terminated command removes its temporary files."""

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


def printable(text: object) -> str:
    """Escape what a terminal or a CI runner would act on.

    A terminal acts on control codes, line breaks and changes of direction. GitHub Actions obeys
    `::command::` at the start of a line and `##[command]` anywhere, and Azure Pipelines obeys
    `##vso[command]`. So text that is wrapped or joined afterwards must be escaped again.
    """
    text = str(text)
    if not text.isprintable():
        text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    if text.lstrip().startswith("::"):
        text = text.replace("::", r":\x3a", 1)
    return text.replace("##[", r"#\x23[").replace("##vso[", r"#\x23vso[")


def print_line(text: object = "", *, file: TextIO | None = None) -> None:
    """Print one line, whatever `text` holds and whatever the stream can encode."""
    file = file or sys.stdout
    print(encodable(text, file), file=file)


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, right: Sequence[int] = ()
) -> None:
    """Print plain columns. Those whose indices are in `right` are aligned to the right."""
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
    print(_one_line_json(value) if one_line else format_json(value))


def format_json(value: Any, indent: str = "") -> str:
    """Return strict, indented ASCII JSON. A shape or a list of scales stays on one line."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        items = [f"{json.dumps(key)}: {format_json(item, inner)}" for key, item in value.items()]
        brackets = "{}"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        is_long = len(value) >= _ONE_ITEM_A_LINE_FROM
        items = [_one_line_json(item) if is_long else format_json(item, inner) for item in value]
        brackets = "[]"
    else:
        return _one_line_json(value)
    body = f",\n{inner}".join(items)
    return f"{brackets[0]}\n{inner}{body}\n{indent}{brackets[1]}"


def encodable(text: object, file: TextIO) -> str:
    """Escape as `printable` does, and also escape what the stream cannot encode."""
    encoding = getattr(file, "encoding", None) or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def _width(text: str) -> int:
    """Return the columns that text takes in a terminal, where a Chinese character takes two."""
    return sum(0 if combining(c) else 2 if east_asian_width(c) in "WF" else 1 for c in text)


def print_wrapped(head: str, text: str) -> None:
    """Print `text` after `head`, with a hanging indent. A word is never split, however long."""
    import textwrap

    head = printable(head)
    width = max(_COLUMNS - len(head), _MIN_COLUMNS)
    lines = textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)
    for line in lines or [""]:
        print_line((head + line).rstrip())
        head = " " * len(head)


@contextmanager
def progress_bar(label: str, *, counts_bytes: bool = True) -> Iterator[Progress | None]:
    """Yield a callback that draws a bar on stderr, or None if that is not a terminal."""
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
