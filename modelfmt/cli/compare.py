"""Run two models on the same inputs, and measure how closely their outputs agree."""

from argparse import ArgumentParser, Namespace

from modelfmt.runtime.accuracy import Gates


def add_gates(parser: ArgumentParser) -> None:
    """Add `--min-agreement` and `--min-snr`, which `quantize` takes too."""
    add = parser.add_argument
    add("--min-agreement", type=float, metavar="X", help="the least top-1 agreement, from 0 to 1")
    add("--min-snr", type=float, metavar="DB", help="the least SNR that an output may have")


def gates(args: Namespace) -> Gates:
    """Return the limits that the flags of `add_gates` set."""
    return Gates(min_agreement=args.min_agreement, min_snr=args.min_snr)
