"""`modelfmt verify`."""

from __future__ import annotations

import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from modelfmt.cli import options
from modelfmt.errors import describe_error, warn
from modelfmt.gates.opening import verify
from modelfmt.loading.store import Verification
from modelfmt.terminal import (
    BAD_FILE,
    FILE_ERRORS,
    OK,
    complain,
    print_json,
    print_line,
    progress_bar,
)
from modelfmt.wire.locations import display_name


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE")
    options.add_json(parser)


@contextmanager
def each_warning_once() -> Iterator[None]:
    """A reader's warning is raised as its file opens, and is listed in the result as well."""
    show, shown = warnings.showwarning, set()

    def show_if_new(message: Warning | str, *details: Any, **options: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            show(message, *details, **options)

    with warnings.catch_warnings():
        warnings.showwarning = show_if_new
        yield


@each_warning_once()
def run(args: Namespace) -> int:
    code = OK
    for file in args.files:
        result = _verify(file)
        for warning in result.warnings:
            warn(f"{result.file}: {warning}")
        for problem in result.problems:
            complain("modelfmt", f"{result.file}: {problem}")
        if args.json:
            print_json(result.to_json(), one_line=len(args.files) > 1)
        elif result.ok:
            print_line(f"{result.file}: ok; {result.summary}")
        code = code if result.ok else BAD_FILE
    return code


def _verify(file: str) -> Verification:
    """A file that cannot be judged must not stop the others from being checked."""
    name = display_name(file)
    try:
        with progress_bar(f"verify {name}") as progress:
            return verify(file, progress=progress)
    except FILE_ERRORS as error:
        problem = describe_error(error, known_file=name)
        return Verification(file=name, format=None, checked="nothing", problems=(problem,))
