"""`modelfmt fit`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from modelfmt.cli import options
from modelfmt.gates.fit import Fit, Footprint, fit
from modelfmt.terminal import (
    GATE_SAID_NO,
    OK,
    print_json,
    print_line,
    print_table,
    print_wrapped,
    progress_bar,
)
from modelfmt.wording import format_size, join_names

_VERDICTS = {True: "fits in", False: "does not fit in", None: "is not known to fit in"}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="models that are deployed together"
    )
    parser.add_argument("--memory", metavar="SIZE", help="what each device has, such as 2GiB")
    parser.add_argument("--shared", action="store_true", help="judge the shared figure")
    parser.add_argument(
        "--same-weights", action="store_true", help="a device's models have the same weights"
    )
    parser.add_argument(
        "--shared-io",
        action="append",
        default=[],
        metavar="GLOB",
        help="tensors of one name that matches are one buffer on a device",
    )
    parser.add_argument("--parts", help="count only some of kernel,weights,inout,workspace")
    options.add_json(parser)


def run(args: Namespace) -> int:
    with progress_bar("fit") as progress:
        result = fit(
            args.files,
            memory=args.memory,
            shared=args.shared,
            same_weights=args.same_weights,
            shared_io=args.shared_io,
            parts=args.parts,
            progress=progress,
        )
    if args.json:
        print_json(result.to_json())
    else:
        _print(result)
    return OK if result.ok else GATE_SAID_NO


def _print(result: Fit) -> None:
    headers = ["device", "", *result.parts, "total"]
    print_table(headers, _rows(result), right=range(2, len(headers)))
    sections = {
        "Placement:": list(_placements(result)) if len(result.devices) > 1 else [],
        "Assumptions:": result.assumptions,
        "Problems:": result.problems,
    }
    for title, lines in sections.items():
        if lines:
            print_line()
            print_line(title)
        for line in lines:
            print_wrapped("- ", line)
    if result.memory is not None:
        print_line()
        verdict = f"{_VERDICTS[result.fits]} {format_size(result.memory)}"
        print_line(f"The {result.counted} total {verdict} per device.")


def _placements(result: Fit) -> Iterator[str]:
    files = {model.file for device in result.devices for model in device.models}
    for device in result.devices:
        place = "unknown" if device.device is None else f"device {device.device}"
        names = [f"{file} {name!r}" if len(files) > 1 else name for file, name in device.models]
        yield f"{place}: {join_names(names)}"


def _rows(result: Fit) -> Iterator[list[object]]:
    for device in result.devices:
        name = "?" if device.device is None else device.device
        yield [name, "unshared", *_sizes(device.unshared, result)]
        yield ["", "shared", *_sizes(device.shared, result)]
        if result.memory is not None:
            yield ["", "headroom", *[""] * len(result.parts), format_size(device.headroom)]


def _sizes(footprint: Footprint, result: Fit) -> list[str]:
    is_bound = footprint.total is None and footprint.at_least > 0
    total = f">= {format_size(footprint.at_least)}" if is_bound else format_size(footprint.total)
    return [*(format_size(getattr(footprint, part)) for part in result.parts), total]
