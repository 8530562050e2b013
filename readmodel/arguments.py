"""The command line, and what it asks for."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from modelfmt.errors import UsageError
from modelfmt.terminal import Parser
from modelfmt.version import VERSION
from modelfmt.wire.locations import STDIN, STDOUT, descriptor_of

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
    for section, text in _SECTIONS.items():
        flags = dict.fromkeys([f"--{section}", f"--{section.replace('_', '-')}"])
        parser.add_argument(
            *flags, dest="sections", action="append_const", const=section, help=text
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
