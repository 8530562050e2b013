"""Files in which every text that a model can hold is hostile."""

import json
import re

import numpy as np

import modelfmt
from modelfmt.model.measurements import Calibration, Layer, OutputAccuracy, Profile
from modelfmt.model.preprocess import Preprocess

ACTIVE = "\x1b[2J\x1b]0;t\x07\x9b\r\n\u202e\u2066"
SPELT_OUT = r"\x1b[2J\x1b]0;t\x07\x9b\r\n\u202e\u2066"
RICH = "[red]r[/red][/b]:smile:"
HTML = "</script><script>ran=1</script><img src=x onerror=ran=1>\"'><!--<script>&lt;"
TEXT = f"{ACTIVE} {RICH} {HTML}"
FILE_NAME = f"f{ACTIVE}[red]<img src=x onerror=ran=1>"


def assert_inert(output):
    assert not re.findall("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", output)


def write_hostile(path, *, length=3):
    """A different `length` makes a file that differs in all that can be compared."""
    with modelfmt.Writer(path, sync=False) as writer:
        for device in (0, 1):
            weights = {f"w{TEXT}": np.arange(length, dtype="int8"), f"{length}{TEXT}": np.ones(2)}
            files = {f"{device}{FILE_NAME}": bytes([device + 1]) * length}
            writer.add(_model(device, length), files=files, weights=weights)
        writer.attach(FILE_NAME, b"attached")
    return path


def write_hostile_graph(path):
    """A saved report, since no format has a place for all of these names."""
    operators = [
        {"op": TEXT, "domain": TEXT, "target": TEXT, "count": 3, "custom": True},
        {"op": f"cpu{TEXT}", "target": "CPU", "count": 1, "macs": 5},
    ]
    layer = {"op": TEXT, "target": TEXT, "inputs": [TEXT], "outputs": [TEXT]}
    layers = [
        layer | {"name": f"{index}{TEXT}", "macs": figure, "live_bytes": figure}
        for index, figure in enumerate([1, 9, None])
    ]
    path.write_text(json.dumps({"info": {"name": TEXT}, "operators": operators, "layers": layers}))
    return path


def write_hostile_weights(path):
    weights = {f"{TEXT}.{index}.weight": np.ones(2) for index in range(2)}
    with modelfmt.Writer(path, sync=False) as writer:
        writer.add(modelfmt.Model(name=TEXT), weights=weights)
    return path


def _model(device, length):
    words = dict.fromkeys(("dtype", "format", "mem_type", "alias", "sharing_tag"), TEXT)
    layers = [Layer(name=f"{i}{TEXT}", op=TEXT, target=TEXT, time_us=i * length) for i in range(12)]
    profile = Profile(name=TEXT, total_us=66 * length, context={TEXT: TEXT}, layers=layers)
    quant = modelfmt.Quant(dtype=TEXT, scheme=TEXT, parameters={TEXT: length}, scale_from=TEXT)
    return modelfmt.Model(
        name=f"{device}{TEXT}",
        device=device,
        info={"target": TEXT, TEXT: {TEXT: [TEXT, length]}},
        build_options={TEXT: {TEXT: TEXT}, "on": device},
        inputs=[modelfmt.Tensor(name=TEXT, shape=[-1, length], dim_names=[TEXT, None], **words)],
        outputs=[modelfmt.Tensor(name=f"out{TEXT}", dtype="INT8", shape=[length], quant=quant)],
        mem_usage=modelfmt.MemUsage(kernel=length, weights=2, inout=3, workspace=[4]),
        preprocess={TEXT: Preprocess(color=TEXT)},
        calibration=Calibration(
            method=TEXT, cosine={TEXT: 0.5}, outputs={TEXT: OutputAccuracy(problem=TEXT)}
        ),
        profiles=[profile],
    )
