"""The `readmodel` command.

`readmodel --all MODEL` takes four steps, and `_inspect` and `_print_report` show them:

1. `_options` turns the flags into `Options`. Here its `asked` is `["all"]`.
2. `open_store` detects the file's format and opens it as a `Store`, whatever the format is.
3. `build_report` collects the sections from the store, as a dict.
4. `print_json` prints that.

The rest of the module handles several MODELs or a folder of them, and `--save_json` and `--html`,
which must never overwrite a model. The views and the search of a folder are imported on demand, so
that printing JSON starts quickly.
"""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, NamedTuple

from modelfmt import terminal
from modelfmt.errors import UnknownNameError, UsageError, describe_error
from modelfmt.loading.detection import holds_model_array, open_store
from modelfmt.loading.reporting import ALL, build_report
from modelfmt.loading.store import Store
from modelfmt.report.sections import SECTIONS
from modelfmt.vendors import registry
from modelfmt.version import VERSION
from modelfmt.wire import locations, text
from modelfmt.wire.atomic import atomic_write, descriptor_at
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.locations import STDIN, STDOUT, display_name
from modelfmt.wire.source import FileSource

if TYPE_CHECKING:
    from modelfmt.loading.revision import Reviser
    from modelfmt.markdown import Summary
    from readmodel.rows import ModelTable

COMMAND_NAME = "readmodel"
DEFAULT_PATH = "model.bin"

# The flags that choose what a report holds, each with its help text.
_SECTION_FLAGS = {
    ALL: "everything but the lists of layers and weights",
    **{key: section.help for key, section in SECTIONS.items() if section.help},
    "operators": "operator counts, where they run, parameters and MACs",
    "layers": "the list of layers, with their shapes, MACs and live memory",
    "models": "each model in the file, with the sections asked for",
    "weights": "the list of weights",
    "files": "programs, data files and attachments",
}
_OUTLINE_FLAGS = {"info", "input", "output", "models"}
_SAVE_FLAGS = ("--save_json", "--save-json")
_OVERWRITE_ADVICE = "and is not overwritten; choose another path"
_SAMPLE_BYTES = 4096  # read from an existing output file, to tell whether it is text


class Options(NamedTuple):
    """What the command line asks for.

    Attributes:
        paths: The MODEL arguments, of which there is at least one. A collection, which is a folder
            that is not itself a model, is replaced by the models in it.
        errors: The errors that the search of a collection found, by their paths.
        has_collection: Whether any path comes from a collection.
        asked: The flags that choose what is shown, such as `input`, `files` or `all`.
        model: The name of the model to describe, or None for each file's default model.
        pretty: Whether to print tables instead of JSON.
        summary: What `--markdown` will print instead of JSON, or None without that flag.
        save_json: The PATH of `--save_json`. It is "" without a PATH, and None without the flag.
        html: The PATH of `--html`, or None.
        revise: What `--infer` and `--context` do to each open file, or None without them.
    """

    paths: Sequence[str]
    errors: Mapping[str, Exception]
    has_collection: bool
    asked: Sequence[str]
    model: str | None
    pretty: bool
    summary: "Summary | None"
    save_json: str | None
    html: str | None
    revise: "Reviser | None"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit code. An error becomes one line on standard error."""
    words = sys.argv[1:] if arguments is None else arguments
    return terminal.run_command(COMMAND_NAME, lambda: _run(words))


def _run(words: Sequence[str]) -> int:
    args = build_parser().parse(words)
    if not args.markdown:
        return _inspect(_options(args, words))
    from modelfmt.markdown import summarize

    with summarize(COMMAND_NAME) as summary:
        return _inspect(_options(args, words, summary))


def _inspect(options: Options) -> int:
    outputs = _checked_outputs(options)
    # A report or a page that is saved to standard output replaces what would be printed there.
    should_print = STDOUT not in map(_destination, outputs)
    if (options.pretty or options.summary) and not should_print:
        flag = "--pretty" if options.pretty else "--markdown"
        raise UsageError(f"{flag} needs standard output; save to a file instead")
    if options.has_collection or len(options.paths) > 1:
        return _inspect_several(options, outputs, should_print)

    [path] = options.paths
    with _open(path, options, outputs) as store:
        if options.save_json is not None:
            _save_report(store, path, options)
        if options.html is not None:
            from readmodel.page import render_page

            _save(options.html, render_page(store, options.model))
        if should_print:
            _print_report(store, options)
    return terminal.OK


def _open(path: str, options: Options, outputs: Sequence[str]) -> Store:
    """Open a MODEL. Its graph may be skipped if no more than its outline will be shown."""
    if path in options.errors:
        raise options.errors[path]
    shows_more = options.pretty or options.summary or outputs or options.revise
    is_outline = not shows_more and set(options.asked) <= _OUTLINE_FLAGS
    with ExitStack() as on_error:
        store = on_error.enter_context(open_store(path, outline=is_outline))
        if outputs and (own := locations.first_same_file(outputs, store.local_paths())):
            raise UsageError(f"{own} is being read, {_OVERWRITE_ADVICE}")
        if options.revise:
            store = options.revise(store)
        on_error.pop_all()
    return store


def _print_report(store: Store, options: Options, file_name: str | None = None) -> None:
    """Print the requested sections. With `file_name`, the JSON is one line that names the file."""
    if options.pretty:
        from readmodel.pretty import print_pretty

        print_pretty(store, options.asked, options.model)
        return
    if options.summary:
        from readmodel.markdown_view import summarize_file

        summarize_file(options.summary, store, options.asked, options.model)
        return
    report = build_report(store, options.asked, options.model)
    if file_name is None:
        terminal.print_json(report)
    else:
        terminal.print_json({"file": file_name} | report, one_line=True)


def _inspect_several(options: Options, outputs: Sequence[str], should_print: bool) -> int:
    """Report on each MODEL as a line of JSON or a row. One that fails does not stop the others."""
    exit_code, records, table = terminal.OK, [], _table(options)
    for path in options.paths:
        label = display_name(path)
        try:
            with _open(path, options, outputs) as store:
                if options.save_json:  # one PATH for all the reports, which is written below
                    records.append({"file": label} | build_report(store, [ALL], options.model))
                elif options.save_json == "":
                    _save_report(store, path, options)
                if table:
                    table.add(store, options.model)
                elif should_print:
                    _print_report(store, options, label)
        except BrokenPipeError:  # this is about our output, not about the file
            raise
        except (*terminal.FILE_ERRORS, UnknownNameError) as error:
            exit_code, failure = terminal.BAD_FILE, {"file": label, "error": describe_error(error)}
            records.append(failure)
            terminal.complain(COMMAND_NAME, failure["error"])
            if table:
                table.add_failure(label, failure["error"])
            elif should_print and not options.pretty:
                terminal.print_json(failure, one_line=True)
    if table:
        table.print()
    if options.save_json:
        _save(options.save_json, "".join(json.dumps(record) + "\n" for record in records))
    return exit_code


def _table(options: Options) -> "ModelTable | None":
    """Return a table with a row for each file, or None if each gets a report of its own."""
    if options.summary:
        from readmodel.markdown_view import SummaryTable

        return SummaryTable(options.summary)
    if not (options.has_collection and options.pretty) or options.asked:
        return None
    from readmodel.rows import ModelTable

    return ModelTable()


def build_parser() -> terminal.Parser:
    parser = terminal.Parser(
        prog=COMMAND_NAME,
        usage="%(prog)s [options] [MODEL ...]",  # or argparse would compose one on every run
        description="Print what a compiled model's file says about it, as JSON.",
        epilog="Exit codes: 0 success, 2 usage, 3 a file could not be read or written, or one\n"
        "of several files failed.",
    )
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="MODEL",
        help="a container, a vendor's file, a JSON report, a folder, a URL, or - for standard "
        f"input (default: ./{DEFAULT_PATH})",
    )
    parser.add_argument("-v", "--version", action="version", version=f"{COMMAND_NAME} {VERSION}")
    for key, help_ in _SECTION_FLAGS.items():
        flags = [f"--{key}", f"--{key.replace('_', '-')}"] if "_" in key else [f"--{key}"]
        parser.add_argument(*flags, dest="sections", action="append_const", const=key, help=help_)
    parser.add_argument("--model", metavar="NAME", help="describe this model, not the default")
    terminal.add_sizing_flags(parser)
    parser.add_argument(
        *_SAVE_FLAGS,
        nargs="?",
        const="",
        metavar="PATH",
        help="save all that --all shows; - is standard output (default: <model's file name>.json)",
    )
    add_view = parser.add_mutually_exclusive_group().add_argument
    add_view("--pretty", action="store_true", help="tables for people, not JSON")
    add_view("--markdown", action="store_true", help="a summary for a pull request, not JSON")
    parser.add_argument("--html", metavar="PATH", help="also write one self-contained page")
    return parser


def _options(args: Namespace, words: Sequence[str], summary: "Summary | None" = None) -> Options:
    paths, save_json = args.paths, args.save_json
    # In `--save_json m.bin`, argparse takes the MODEL for the flag's optional PATH. The form
    # `--save_json=PATH` has no such ambiguity.
    is_ambiguous = not paths and any(flag in words for flag in _SAVE_FLAGS)
    if save_json and is_ambiguous and not _looks_like_output(save_json):
        paths, save_json = [save_json], ""
    if not paths:
        if not os.path.lexists(DEFAULT_PATH):
            raise UsageError(
                f"no MODEL is given, and there is no ./{DEFAULT_PATH}; see '{COMMAND_NAME} --help'"
            )
        paths = [DEFAULT_PATH]
    errors, has_collection = {}, False
    if any(map(os.path.isdir, paths)):
        from modelfmt.loading.collection import expand

        entries = expand(paths)
        paths = [entry.location for entry in entries]
        errors = {str(entry.location): entry.error for entry in entries if entry.error}
        has_collection = any(entry.in_collection for entry in entries)
    if has_collection or len(paths) > 1:
        if args.html is not None:
            raise UsageError("--html describes one MODEL at a time")
        if args.markdown and args.sections:
            raise UsageError(f"--markdown --{args.sections[0]} describes one MODEL at a time")
    return Options(
        paths=paths,
        errors=errors,
        has_collection=has_collection,
        asked=args.sections or [],
        model=args.model,
        pretty=args.pretty,
        summary=summary,
        save_json=save_json,
        html=args.html,
        revise=_reviser(args, len(paths)),
    )


def _reviser(args: Namespace, file_count: int) -> "Reviser | None":
    """Return what `--infer`, `--shape` and `--context` ask for. Each is imported on demand."""
    revise: Reviser | None = None
    if args.infer or args.shape:
        from modelfmt.runtime.inference import Inference, parse_shapes

        revise = Inference(parse_shapes(args.shape), file_count, args.model)
    if args.context:
        from modelfmt.loading.context import ContextLength

        revise = ContextLength(args.context, file_count, revise)
    return revise


def _looks_like_output(word: str) -> bool:
    stream = locations.descriptor_of(word, dash=STDOUT)
    return word.lower().endswith(".json") or stream not in (None, STDIN)


def _checked_outputs(options: Options) -> list[str]:
    """Return the paths that will be written. Raise if any would overwrite another, or a model."""
    outputs = []
    if options.save_json:
        outputs.append(options.save_json)
    elif options.save_json == "":
        outputs += map(_default_report_path, dict.fromkeys(options.paths))
        if len(set(outputs)) < len(outputs):
            raise UsageError("two MODELs have one file name; give --save_json a PATH for them all")
    if options.html is not None:
        if _destination(options.html) in map(_destination, outputs):
            raise UsageError(f"--html and --save_json would both write {options.html}")
        outputs.append(options.html)

    if path := locations.first_same_file(outputs, options.paths):
        raise UsageError(f"{path} is being read, {_OVERWRITE_ADVICE}")
    for path in outputs:
        stream = descriptor_at(path)
        if stream == STDIN:
            raise UsageError(f"{path} is standard input, {_OVERWRITE_ADVICE}")
        if stream is None and os.path.isfile(path) and _may_be_a_model(path):
            raise UsageError(f"{path} looks like a model, {_OVERWRITE_ADVICE}")
    return outputs


def _default_report_path(model_path: str) -> str:
    if model_path == "-":
        return "stdin.json"
    is_folder = os.path.isdir(model_path)  # it may be given as `.`, or with a slash at its end
    name = os.path.abspath(model_path) if is_folder else display_name(model_path)
    return os.path.basename(name) + ".json"


def _destination(path: str) -> int | str:
    """Return what a path leads to, however it is spelled: a stream's descriptor, or a real path."""
    stream = descriptor_at(path)
    return os.path.realpath(path) if stream is None else stream


def _may_be_a_model(path: str) -> bool:
    """Whether a file is in a known format, or is binary and so may be in an unknown one."""
    with closing(FileSource(path)) as source:
        sample = text.peek(source.head(_SAMPLE_BYTES))[:-1]  # the last character may be cut in two
        is_binary = "\N{REPLACEMENT CHARACTER}" in sample or any(c < "\t" for c in sample)
        if is_binary or holds_model_array(source):
            return True
        return source.size > 0 and registry.detect(Bundle(source)) is not None


def _save_report(store: Store, model_path: str, options: Options) -> None:
    """Save all that `--all` shows, whichever sections were asked for."""
    report = build_report(store, [ALL], options.model)
    path = options.save_json or _default_report_path(model_path)
    _save(path, terminal.format_json(report) + "\n")


def _save(path: str, content: str) -> None:
    """Replace a file atomically. If the path is an open stream, write at its current position."""
    data, stream = content.encode(errors="backslashreplace"), descriptor_at(path)
    if stream == STDOUT and not hasattr(sys.stdout, "buffer"):  # a caller of `main` replaced it
        sys.stdout.write(data.decode())
    elif stream is not None:
        with locations.open_stream(stream, path, "wb") as file:
            file.write(data)
    else:
        with atomic_write(path, sync=False) as file:
            file.write(data)
