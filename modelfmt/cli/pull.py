"""Copy a container from a URL, fetching only what local files lack.

Every segment that the present OUT or a --from file has is taken from there,
and checked. OUT is replaced only when the whole copy is verified. After a kill
or a lost connection, the same command goes on from where it stopped. A program
shares its weights with another version only if both were packed with --share
or --compress.

examples:
  modelfmt pull https://example.com/llm.bin -o llm.bin
  modelfmt pull https://example.com/llm-2.bin -o llm-2.bin --from llm-1.bin
"""

from argparse import ArgumentParser, Namespace

from modelfmt.cli import options
from modelfmt.packing.pull import Pulled, pull_in_stages
from modelfmt.terminal import OK, print_line, progress_bar
from modelfmt.wording import format_size


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="a container's URL or path")
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the copy to write")
    options.add_repeatable(parser, "--from", "OLD", "a local container to take segments from")
    options.add_key(parser)
    options.add_json(parser)


def run(args: Namespace) -> int:
    pulled = pull_in_stages(args.url, args.output, getattr(args, "from"), args.key, progress_bar)
    options.print_result(args, pulled, _print_text)
    return OK


def _print_text(pulled: Pulled) -> None:
    state = format_size(pulled.size) if pulled.changed else "up to date"
    fetched, reused = format_size(pulled.fetched_bytes), format_size(pulled.reused_bytes)
    print_line(f"{pulled.file}: {state}; fetched {fetched}, reused {reused}")
