"""List what changed between two files, and say what would break a caller.

The files may be of different formats. A change to an input, an output, their
preprocessing, the labels or the target chip can break a caller, and so can a
new need for an accelerator or a custom operator. A change to other operators,
weights or memory cannot. A fact that only one file states is listed as not
compared. The exit code is 1 if a change is breaking, and 3 if a file is
damaged or unreadable.

examples:
  modelfmt diff released.bin candidate.bin
  modelfmt diff report.json model.rknn --json
"""

import json
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, zip_longest
from typing import Any, NamedTuple

from modelfmt import markdown
from modelfmt.cli import options
from modelfmt.gates.changes import Change, identical
from modelfmt.gates.diff import Diff, diff
from modelfmt.terminal import GATE_SAID_NO, OK, print_line, print_wrapped, progress_bar
from modelfmt.wording import format_size, join_names, pluralize, shorten

_BREAKING = "Breaking"
_UNCOMPARED = {
    "only_old": "known in OLD only",
    "only_new": "known in NEW only",
    "unreadable": "not stored plainly",
}
# Of these sections, only the first few changes are listed, and the rest are counted.
_LONG_SECTIONS = ("weights", "quant_info", "vendor_quant_info", "files")
_ROWS_OF_A_LONG_SECTION = 5
_VALUE_CHARS = 32
_LIST_ITEMS = 8
_WHAT_CHARS = 36


class _Row(NamedTuple):
    model: str | None
    what: str
    how: str


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="a model file of any format, or a saved report")
    parser.add_argument("new", metavar="NEW", help="the file to compare with it")
    markdown.add_output_flags(parser)


def run(args: Namespace) -> int:
    with markdown.summarize("diff", wanted=args.markdown) as summary:
        with progress_bar("diff") as progress:
            result = diff(args.old, args.new, progress=progress)
        if args.markdown:
            _summarize(result, summary)
        else:
            options.print_result(args, result, _print_diff)
    return OK if result.ok else GATE_SAID_NO


def _print_diff(result: Diff) -> None:
    tables = {title: list(_lines(changes)) for title, changes in _by_title(result).items()}
    lengths = (len(what) for lines in tables.values() for what, how in lines if how)
    width = max((length for length in lengths if length <= _WHAT_CHARS), default=0)
    for title, lines in tables.items():
        if lines:
            print_line(f"{title}:")
        for what, how in lines:
            if how and len(what) > width:  # It does not fit its column, so it gets its own line.
                print_line(f"  {what}")
                what = ""
            print_wrapped(f"  {what:{width}}  ", how)
    print_line(f"{_verdict(result).capitalize()}.")


def _lines(changes: Sequence[Change]) -> Iterator[tuple[str, str]]:
    """Yield the two columns of each row, under a heading for each model."""
    for model, rows in groupby(_rows(changes), lambda row: row.model):
        if model is not None:
            yield f"model {model}", ""
        indent = "" if model is None else "  "
        yield from ((indent + row.what, row.how) for row in rows)


def _summarize(result: Diff, summary: markdown.Summary) -> None:
    summary.verdict(_verdict(result), passed=result.ok)
    summary.paragraph(f"OLD is {result.old}, and NEW is {result.new}.")
    for title, changes in _by_title(result).items():
        rows = [
            (markdown.Code(row.model or ""), markdown.Code(row.what), row.how)
            for row in _rows(changes)
        ]
        headers = ("model", "what", "how")
        if title == _BREAKING:
            summary.table(headers, rows, title=title)
        else:
            summary.fold(f"{title} ({len(changes):,})").table(headers, rows)


def _verdict(result: Diff) -> str:
    if result.changes:
        return f"{pluralize(len(result.changes), 'change')}, {len(result.breaking):,} breaking"
    return "no change in what could be compared" if result.not_compared else "no change"


def _by_title(result: Diff) -> dict[str, Sequence[Change]]:
    return {
        _BREAKING: result.breaking,
        "Not breaking": [change for change in result.changes if not change.breaking],
        "Not compared": result.not_compared,
    }


def _rows(changes: Sequence[Change]) -> Iterator[_Row]:
    """Yield a row for each change, or for the first few of a long section and then a count."""
    for (model, section), group in groupby(changes, lambda change: (change.model, change.section)):
        found = list(group)
        is_long = section in _LONG_SECTIONS and not found[0].breaking
        shown = _ROWS_OF_A_LONG_SECTION if is_long else len(found)
        for change in found[:shown]:
            what = " ".join(filter(None, (section, change.name, change.key)))
            yield _Row(model, what, _describe(change))
        if rest := Counter(_UNCOMPARED.get(c.kind, c.kind) for c in found[shown:]):
            counts = join_names([f"{count:,} {kind}" for kind, count in rest.items()])
            yield _Row(model, section, f"also {counts}; see --json")


def _describe(change: Change) -> str:
    """Return how something changed, such as `[1,3] -> [1,4]`."""
    old, new = change.old, change.new
    if change.kind == "unreadable" and change.section == "files":
        return "a report does not state it"
    if change.kind in _UNCOMPARED:
        value = new if old is None else old
        is_short = value is not None and not isinstance(value, Mapping)
        return _UNCOMPARED[change.kind] + (f": {_format_value(change, value)}" if is_short else "")
    if change.section == "accelerator":
        return f"NEW needs {new or 'none'}; OLD needs {old or 'none'}"
    if change.section == "labels":
        return _describe_labels(change)
    if change.section == "operators":
        return _describe_operator(change)
    if change.section == "compute":
        return f"{old:,} -> {new:,} ({new - old:+,})"
    if change.kind in ("added", "removed"):
        value = new if change.kind == "added" else old
        return f"{change.kind}: {_brief(value)}" if change.key else change.kind
    if change.key == "digest" or change.section == "quant_info":
        return "changed"
    if _is_size(change) and (growth := _total_bytes(new) - _total_bytes(old)):
        sign = "+" if growth > 0 else ""
        before, after = _format_value(change, old), _format_value(change, new)
        return f"{before} -> {after} ({sign}{format_size(growth)})"
    contrast = _contrast(old, new)
    return contrast if change.kind == "changed" else f"{change.kind}: {contrast}"


def _describe_labels(change: Change) -> str:
    if change.key == "digest":
        return "changed, and a digest alone cannot show that they are still in order"
    if change.old is None:
        return change.kind
    index = next(iter(change.old))
    example = f"at {index}, {_contrast(change.old[index], change.new[index])}"
    return f"{pluralize(len(change.old), 'label')} {change.kind}; {example}"


def _describe_operator(change: Change) -> str:
    if change.key == "target":
        return f"{_describe_placement(change.old)} -> {_describe_placement(change.new)}"
    if change.key:
        return _contrast(change.old, change.new)
    summary = change.new or change.old
    nodes = _describe_placement(summary["target"]) if summary["target"] else f"{summary['count']:,}"
    return f"{change.kind}: {nodes}" + (", a custom operator" if summary["custom"] else "")


def _describe_placement(counts: Mapping[str, int]) -> str:
    return " and ".join(f"{count:,} on the {target}" for target, count in counts.items())


def _format_value(change: Change, value: Any) -> str:
    if change.section == "compute":
        return f"{value:,}"
    return format_size(_total_bytes(value)) if _is_size(change) else _brief(value)


def _is_size(change: Change) -> bool:
    return change.section == "mem_usage" or (change.section, change.key) == ("files", "size")


def _total_bytes(figure: int | list[int]) -> int:
    return sum(figure) if isinstance(figure, list) else figure


def _contrast(old: Any, new: Any) -> str:
    """Return both values in little room, without hiding where they differ."""
    if isinstance(old, list) and isinstance(new, list) and _LIST_ITEMS < len(old) == len(new):
        differing = [i for i in range(len(old)) if not identical(old[i], new[i])]
        first = differing[0]
        summary = f"{len(differing)} of {len(old)} differ"
        return f"{summary}; at {first}, {_contrast(old[first], new[first])}"
    if (before := _brief(old)) != (after := _brief(new)):
        return f"{before} -> {after}"
    # Their short forms are the same, so show the text around the first difference.
    before, after = _compact_json(old), _compact_json(new)
    first = next((i for i, (a, b) in enumerate(zip_longest(before, after)) if a != b), 0)
    if (start := first - _VALUE_CHARS // 2) > 0:
        before, after = f"...{before[start:]}", f"...{after[start:]}"
    return " -> ".join(shorten(text, _VALUE_CHARS) for text in (before, after))


def _brief(value: Any) -> str:
    """Return a value in a short form: rounded, truncated, or only counted."""
    if isinstance(value, float):
        return repr(float(f"{value:.6g}"))
    if not isinstance(value, list):
        return shorten(_compact_json(value), _VALUE_CHARS)
    if len(value) > _LIST_ITEMS:
        return f"{len(value)} values"
    return f"[{','.join(map(_brief, value))}]"


def _compact_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
