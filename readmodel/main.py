"""The `readmodel` command."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from typing import NamedTuple

from modelfmt.errors import UnknownNameError, UsageError, describe_error
from modelfmt.loading.detection import open_store
from modelfmt.loading.reporting import ALL, build_report
from modelfmt.loading.store import Store
from modelfmt.report.sections import Json
from modelfmt.terminal import (
    BAD_FILE,
    FILE_ERRORS,
    OK,
    Parser,
    complain,
    format_json,
    print_json,
    run_command,
)
from modelfmt.vendors import registry
from modelfmt.version import VERSION
from modelfmt.wire import text
from modelfmt.wire.atomic import atomic_write, stream_at
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.locations import (
    STDIN,
    STDOUT,
    descriptor_of,
    display_name,
    first_among,
    open_stream,
)
from modelfmt.wire.source import FileSource


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(
        PROGRAM, lambda: _run(parse(sys.argv[1:] if arguments is None else arguments))
    )


def _run(request: Request) -> int:
    targets = _json_targets(request)
    outputs = list(dict.fromkeys(targets.values()))
    if request.html is not None:
        if destination(request.html) in map(destination, outputs):
            raise UsageError(f"--html and --save_json would both write {request.html}")
        outputs.append(request.html)
    require_replaceable(outputs, request.models)
    # A report or page that is saved to standard output takes the place of what would be printed.
    prints = STDOUT not in map(destination, outputs)
    if request.pretty and not prints:
        raise UsageError("--pretty needs standard output; save to a file instead")
    if len(request.models) > 1:
        return _inspect_several(request, targets, prints)
    with open_store(request.models[0]) as store:
        for path in targets.values():
            save(path, format_json(_full_report(store, request)) + "\n")
        if request.html is not None:
            from readmodel.html.page import render_page

            save(request.html, render_page(store, request.model))
        if prints:
            _show(store, request)
    return OK


def _inspect_several(request: Request, targets: dict[str, str], prints: bool) -> int:
    """JSON Lines, in which a file that fails does not stop the others."""
    code, saved = OK, []
    for model in request.models:
        name = {"file": display_name(model)}
        try:
            with open_store(model) as store:
                if request.save_json:
                    saved.append(name | _full_report(store, request))
                elif targets:
                    save(targets[model], format_json(_full_report(store, request)) + "\n")
                if prints:
                    _show(store, request, name)
        except BrokenPipeError:
            raise
        except (*FILE_ERRORS, UnknownNameError) as error:
            code, failure = BAD_FILE, name | {"error": describe_error(error)}
            saved.append(failure)
            complain(PROGRAM, failure["error"])
            if prints and not request.pretty:
                print_json(failure, one_line=True)
    if request.save_json:
        save(request.save_json, "".join(json.dumps(report) + "\n" for report in saved))
    return code


def _json_targets(request: Request) -> dict[str, str]:
    """Where each MODEL's report is to be saved."""
    if request.save_json is None:
        return {}
    targets = {m: request.save_json or default_json_path(m) for m in request.models}
    if not request.save_json and len(set(targets.values())) < len(targets):
        raise UsageError("two MODELs have one file name; give --save_json a PATH for them all")
    return targets


def _full_report(store: Store, request: Request) -> Json:
    return build_report(store, [ALL], request.model)


def _show(store: Store, request: Request, name: Json | None = None) -> None:
    if request.pretty:
        from readmodel.pretty.view import print_pretty

        print_pretty(store, request.sections, request.model)
    else:
        report = build_report(store, request.sections, request.model)
        print_json((name or {}) | report, one_line=name is not None)


PROGRAM = "readmodel"
DEFAULT_MODEL = "model.bin"

_SECTIONS = {
    "info": "name, target, version, build options (always shown)",
    "all": "everything but the list of weights",
    "input": "input tensors",
    "output": "output tensors",
    "quant_info": "scales and zero points of every quantized tensor",
    "mem_usage": "device memory, in bytes",
    "models": "each model in the file, with the sections asked for",
    "weights": "the list of weights",
    "files": "programs, data files and attachments",
    "profiles": "stored timings",
}
_SAVE_FLAGS = ("--save_json", "--save-json")


class Request(NamedTuple):
    models: Sequence[str]
    sections: Sequence[str]
    model: str | None
    save_json: str | None
    """A path; empty for one that is named after the model."""
    pretty: bool
    html: str | None


def build_parser() -> Parser:
    parser = Parser(
        prog=PROGRAM,
        description="Print what a compiled model's file says about it, as JSON.",
        epilog="Exit codes: 0 success, 2 usage, 3 a file could not be read or written.",
    )
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="MODEL",
        help="a container, a vendor's file, a JSON report, a URL, or - for standard input "
        f"(default: ./{DEFAULT_MODEL})",
    )
    parser.add_argument("-v", "--version", action="version", version=f"{PROGRAM} {VERSION}")
    for section, words in _SECTIONS.items():
        flags = dict.fromkeys([f"--{section}", f"--{section.replace('_', '-')}"])
        parser.add_argument(
            *flags, dest="sections", action="append_const", const=section, help=words
        )
    parser.add_argument("--model", metavar="NAME", help="describe this model, not the default")
    parser.add_argument(
        *_SAVE_FLAGS,
        nargs="?",
        const="",
        metavar="PATH",
        help="save all that --all shows; - is standard output (default: <model's file name>.json)",
    )
    parser.add_argument("--pretty", action="store_true", help="tables for people, not JSON")
    parser.add_argument("--html", metavar="PATH", help="also write one self-contained page")
    return parser


def parse(arguments: Sequence[str]) -> Request:
    args = build_parser().parse(arguments)
    models, save_json = args.paths or [], args.save_json
    # The word after the flag may be the model. `--save_json=PATH` is never that.
    is_separate_word = any(flag in arguments for flag in _SAVE_FLAGS)
    if save_json and is_separate_word and not models and not _is_an_output(save_json):
        models, save_json = [save_json], ""
    if not models and not os.path.lexists(DEFAULT_MODEL):
        raise UsageError(
            f"no MODEL is given, and there is no ./{DEFAULT_MODEL}; see '{PROGRAM} --help'"
        )
    if args.html is not None and len(models) > 1:
        raise UsageError("--html describes one MODEL at a time")
    sections = args.sections or []
    return Request(
        models or [DEFAULT_MODEL], sections, args.model, save_json, args.pretty, args.html
    )


def _is_an_output(word: str) -> bool:
    return word.lower().endswith(".json") or descriptor_of(word, dash=STDOUT) not in (None, STDIN)


_SAMPLE_BYTES = 4096


def default_json_path(model: str) -> str:
    return ("stdin" if model == "-" else os.path.basename(display_name(model))) + ".json"


def destination(path: str) -> int | str:
    """What a path leads to, however it is spelt: a stream's descriptor, or a file's real path."""
    stream = stream_at(path)
    return os.path.realpath(path) if stream is None else stream


def require_replaceable(paths: Collection[str], being_read: Iterable[str]) -> None:
    advice = "and is not overwritten; choose another path"
    if path := first_among(paths, being_read):
        raise UsageError(f"{path} is being read, {advice}")
    for path in paths:
        stream = stream_at(path)
        if stream == STDIN:
            raise UsageError(f"{path} is standard input, {advice}")
        if stream is None and os.path.isfile(path) and _may_be_a_model(path):
            raise UsageError(f"{path} looks like a model, {advice}")


def save(path: str, content: str) -> None:
    """Write to a stream where it stands, or replace a file as a whole."""
    data, stream = content.encode(errors="backslashreplace"), stream_at(path)
    if stream == STDOUT and not hasattr(sys.stdout, "buffer"):  # a caller of `main` replaced it
        sys.stdout.write(data.decode())
        return
    output = atomic_write(path, sync=False) if stream is None else open_stream(stream, path, "wb")
    with output as file:
        file.write(data)


def _may_be_a_model(path: str) -> bool:
    """Any file that is not text may be a program, though we cannot read it."""
    with closing(FileSource(path)) as source:
        sample = text.peek(source.head(_SAMPLE_BYTES))[:-1]  # the last may be cut
        is_binary = "\N{REPLACEMENT CHARACTER}" in sample or any(c < "\t" for c in sample)
        return is_binary or (source.size > 0 and registry.detect(Bundle(source)) is not None)
