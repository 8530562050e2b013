"""A container for compiled neural-network models, and one way to read vendors' own files.

The names in `__all__`, here and in `modelfmt.buffers`, are the whole public interface. Each is
imported when it is first used, so that inspecting a file does not wait for numpy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from modelfmt.version import VERSION

if TYPE_CHECKING:
    from modelfmt import buffers as buffers
    from modelfmt.errors import (
        DamagedFileError,
        ModelError,
        ModelWarning,
        SpecError,
        UnsupportedFileError,
    )
    from modelfmt.gates.check import check
    from modelfmt.gates.diff import diff
    from modelfmt.gates.fit import fit
    from modelfmt.gates.opening import verify
    from modelfmt.loading.model_file import ModelFile, open
    from modelfmt.loading.reporting import from_report, to_report
    from modelfmt.model.measurements import Calibration, Layer, Profile
    from modelfmt.model.memory import MemUsage
    from modelfmt.model.model import Model
    from modelfmt.model.preprocess import Preprocess
    from modelfmt.model.quant import Quant
    from modelfmt.model.tensor import Tensor
    from modelfmt.packing.editing import edit
    from modelfmt.packing.extract import extract
    from modelfmt.packing.pack import pack
    from modelfmt.packing.parts import Part
    from modelfmt.packing.writer import Writer
    from modelfmt.runtime.timing import measure

__version__ = VERSION

_NAMES_BY_MODULE = {
    "errors": [
        "DamagedFileError",
        "ModelError",
        "ModelWarning",
        "SpecError",
        "UnsupportedFileError",
    ],
    "gates.check": ["check"],
    "gates.diff": ["diff"],
    "gates.fit": ["fit"],
    "gates.opening": ["verify"],
    "loading.model_file": ["ModelFile", "open"],
    "loading.reporting": ["from_report", "to_report"],
    "model.measurements": ["Calibration", "Layer", "Profile"],
    "model.memory": ["MemUsage"],
    "model.model": ["Model"],
    "model.preprocess": ["Preprocess"],
    "model.quant": ["Quant"],
    "model.tensor": ["Tensor"],
    "packing.editing": ["edit"],
    "packing.extract": ["extract"],
    "packing.pack": ["pack"],
    "packing.parts": ["Part"],
    "packing.writer": ["Writer"],
    "runtime.timing": ["measure"],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = [
    "Calibration",
    "DamagedFileError",
    "Layer",
    "MemUsage",
    "Model",
    "ModelError",
    "ModelFile",
    "ModelWarning",
    "Part",
    "Preprocess",
    "Profile",
    "Quant",
    "SpecError",
    "Tensor",
    "UnsupportedFileError",
    "Writer",
    "check",
    "diff",
    "edit",
    "extract",
    "fit",
    "from_report",
    "measure",
    "open",
    "pack",
    "to_report",
    "verify",
]


def __getattr__(name: str) -> object:
    if name == "buffers":
        return import_module("modelfmt.buffers")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'modelfmt' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"modelfmt.{_MODULE_BY_NAME[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__", "buffers"]
