"""`modelfmt compare --layers`: rank a quantized model's layers by the error that each adds.

The engine runs the float model once for each layer, with that layer alone quantized. That is many
runs, so only a few of the inputs are used.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import TypeVar

from modelfmt.buffers.elements import Array
from modelfmt.errors import UnsupportedFileError
from modelfmt.loading.store import Meter
from modelfmt.runtime.engines import LayerError
from modelfmt.runtime.engines.catalog import ENGINES, list_formats
from modelfmt.runtime.engines.process import start_engine
from modelfmt.runtime.program import Runnable
from modelfmt.vendors import registry

__all__ = ["LayerError", "check_rankable", "choose_inputs", "rank_layers"]

MAX_INPUTS = 8

_Input = TypeVar("_Input")


def check_rankable(a: Runnable, b: Runnable) -> None:
    """Raise unless `b` is a quantized form of `a` whose layers can be ranked. Nothing is run."""
    for runnable in (a, b):
        if runnable.engine.ranking_module is None:
            formats = list_formats((engine for engine in ENGINES if engine.ranking_module), "or")
            found = registry.by_name(runnable.engine.format).title
            problem = f"--layers takes two {formats} models, and this one is {found}"
            raise UnsupportedFileError(problem, file=runnable.file)
    with start_engine(b) as process:
        if obstacle := process.find_ranking_obstacle(a):
            raise UnsupportedFileError(f"--layers cannot rank its layers: {obstacle}", file=b.file)


def choose_inputs(inputs: Sequence[_Input]) -> list[_Input]:
    """Return as many of the inputs as `rank_layers` uses, spread evenly over all of them."""
    count = min(len(inputs), MAX_INPUTS)
    return [inputs[index * len(inputs) // count] for index in range(count)]


def rank_layers(
    a: Runnable, b: Runnable, samples: Iterable[Sequence[Array]], meter: Meter
) -> list[LayerError]:
    """Return the quantized layers of `b`: the worst first, and any that were not measured last.

    Args:
        a: The float model.
        b: The quantized model. The pair must have passed `check_rankable`.
        samples: The input arrays of `a` for each run. Only the first `MAX_INPUTS` are used.
        meter: It advances by one for each sample that is used.
    """
    names = [tensor.name for tensor in a.model.inputs]
    feeds = [dict(zip(names, arrays, strict=True)) for arrays in islice(samples, MAX_INPUTS)]
    layers = []
    with start_engine(b) as process:
        count = process.start_ranking(a, feeds)
        for index in range(count):
            layers.append(process.measure_layer(index))
            meter.advance((index + 1) * len(feeds) // count - index * len(feeds) // count)
    return sorted(layers, key=lambda layer: (layer.snr_db is None, layer.snr_db))
