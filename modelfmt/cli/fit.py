"""Count the memory that models need on each device, if deployed together.

Each device gets two figures. The unshared one is the sum over its models. The
shared one counts equal weights and shared tensors once, and only the largest
workspace. --same-weights and --shared-io change only the shared figure: with
--shared-io, inputs and outputs of one name count once if the name matches.
With --memory, the exit code is 1 unless the models are known to fit.

examples:
  modelfmt fit prefill.bin decode.bin --memory 2GiB --shared
  modelfmt fit model.tflite --memory 256KiB --parts workspace,inout
  modelfmt fit model.onnx --memory 64MiB --shape image=1,3,640,640
  modelfmt fit model.gguf --memory 8GiB --context 32k
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from modelfmt import markdown
from modelfmt.cli import options
from modelfmt.gates.fit import DeviceFit, Fit, FitOptions, Footprint, fit_files
from modelfmt.model.memory import PARTS
from modelfmt.terminal import (
    GATE_SAID_NO,
    OK,
    add_sizing_flags,
    print_line,
    print_table,
    print_wrapped,
    progress_bar,
)
from modelfmt.wording import format_size, join_names

_VERDICTS = {True: "fits in", False: "does not fit in", None: "is not known to fit in"}


def configure(parser: ArgumentParser) -> None:
    options.add_files(parser)
    add = parser.add_argument
    add("--memory", metavar="SIZE", help="what each device has: bytes, 512MB, 2GiB")
    add("--shared", action="store_true", help="judge by the shared figure, not the unshared one")
    add("--same-weights", action="store_true", help="take a device's models to share all weights")
    options.add_repeatable(parser, "--shared-io", "GLOB", "share the tensors whose names match")
    add("--parts", metavar="A,B", help="count only these of kernel, weights, inout and workspace")
    add_sizing_flags(parser)
    markdown.add_output_flags(parser)


def run(args: Namespace) -> int:
    with markdown.summarize("fit", wanted=args.markdown) as summary:
        result = _fit(args)
        if args.markdown:
            _summarize(result, summary)
        else:
            options.print_result(args, result, _print_fit)
    return OK if result.ok else GATE_SAID_NO


def _fit(args: Namespace) -> Fit:
    counting = FitOptions(args.memory, args.shared, args.same_weights, args.shared_io, args.parts)
    with progress_bar("fit") as progress:
        return fit_files(args.files, counting, progress, options.reviser(args, len(args.files)))


def _print_fit(result: Fit) -> None:
    headers = _headers(result)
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
        print_line(f"The {_verdict(result)}.")


def _summarize(result: Fit, summary: markdown.Summary) -> None:
    scope = "" if result.parts == PARTS else f", counting only {join_names(result.parts)}"
    passed = None if result.memory is None else result.ok
    summary.verdict(f"the {_verdict(result)}{scope}", passed=passed)
    files = dict.fromkeys(model.file for device in result.devices for model in device.models)
    summary.paragraph(f"This counts the models of {join_names([*files])}.")
    summary.bullets(result.problems, title="Problems")
    headers = _headers(result)
    summary.table(headers, _rows(result), right=range(2, len(headers)))
    summary.bullets(result.assumptions, title="Assumptions")  # The verdict rests on them.
    if len(result.devices) > 1:
        summary.fold("Placement").bullets(_placements(result))


def _verdict(result: Fit) -> str:
    """Return the words after "the" that judge the total. Without a limit, they only state it."""
    if result.memory is not None:
        verdict = f"{_VERDICTS[result.fits]} {format_size(result.memory)}"
        return f"{result.counted} total {verdict} per device"
    totals = [
        f"{_total(getattr(device, result.counted))} on {_device_name(device)}"
        for device in result.devices
    ]
    return f"{result.counted} total is {join_names(totals)}"


def _device_name(device: DeviceFit) -> str:
    return "an unknown device" if device.device is None else f"device {device.device}"


def _placements(result: Fit) -> Iterator[str]:
    """Yield a line for each device that names its models."""
    files = {model.file for device in result.devices for model in device.models}
    for device in result.devices:
        label = "unknown" if device.device is None else f"device {device.device}"
        names = [f"{file} {name!r}" if len(files) > 1 else name for file, name in device.models]
        yield f"{label}: {join_names(names)}"


def _headers(result: Fit) -> list[str]:
    return ["device", "", *result.parts, "total"]


def _rows(result: Fit) -> Iterator[list[object]]:
    """Yield the table's rows: two figures for each device, and its headroom if there is a limit."""
    for device in result.devices:
        name = "?" if device.device is None else device.device
        yield [name, "unshared", *_sizes(device.unshared, result)]
        yield ["", "shared", *_sizes(device.shared, result)]
        if result.memory is not None:
            yield ["", "headroom", *[""] * len(result.parts), format_size(device.headroom)]


def _sizes(footprint: Footprint, result: Fit) -> list[str]:
    """Return a cell for each part that counts, and one for the total."""
    return [*(format_size(getattr(footprint, part)) for part in result.parts), _total(footprint)]


def _total(footprint: Footprint) -> str:
    """Return the total as text, or its lower bound if that is all that is known."""
    if footprint.total is None and footprint.at_least > 0:
        return f">= {format_size(footprint.at_least)}"
    return format_size(footprint.total)
