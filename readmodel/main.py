"""The `readmodel` command."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence

from modelfmt.errors import UnknownNameError, UsageError, describe_error
from modelfmt.loading.detection import open_store
from modelfmt.loading.reporting import ALL, build_report
from modelfmt.loading.store import Store
from modelfmt.report.render import Json
from modelfmt.terminal import (
    BAD_FILE,
    FILE_ERRORS,
    OK,
    complain,
    format_json,
    print_json,
    run_command,
)
from modelfmt.wire.locations import STDOUT, display_name
from readmodel import saving
from readmodel.arguments import PROGRAM, Request, parse


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(
        PROGRAM, lambda: _run(parse(sys.argv[1:] if arguments is None else arguments))
    )


def _run(request: Request) -> int:
    targets = _json_targets(request)
    outputs = list(dict.fromkeys(targets.values()))
    if request.html is not None:
        if saving.destination(request.html) in map(saving.destination, outputs):
            raise UsageError(f"--html and --save_json would both write {request.html}")
        outputs.append(request.html)
    saving.require_replaceable(outputs, request.models)
    # A report or page that is saved to standard output takes the place of what would be printed.
    prints = STDOUT not in map(saving.destination, outputs)
    if request.pretty and not prints:
        raise UsageError("--pretty needs standard output; save to a file instead")
    if len(request.models) > 1:
        return _inspect_several(request, targets, prints)
    with open_store(request.models[0]) as store:
        for path in targets.values():
            saving.save(path, format_json(_full_report(store, request)) + "\n")
        if request.html is not None:
            from readmodel.html.page import render_page

            saving.save(request.html, render_page(store, request.model))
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
                    saving.save(targets[model], format_json(_full_report(store, request)) + "\n")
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
        saving.save(request.save_json, "".join(json.dumps(report) + "\n" for report in saved))
    return code


def _json_targets(request: Request) -> dict[str, str]:
    """Where each MODEL's report is to be saved."""
    if request.save_json is None:
        return {}
    targets = {m: request.save_json or saving.default_json_path(m) for m in request.models}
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
