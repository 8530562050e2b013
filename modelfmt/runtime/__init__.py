"""Running, timing and quantizing models on real engines, and explaining devices' timings.

`run`, `bench` and `quantize` each carry out one command. They get a model's program and its engine
from `program`, and the arrays to feed it from `inputs`. Only `engines` knows a format or an engine
by name. This file imports nothing, so that `modelfmt.measure` does not wait for numpy.
"""
