"""A container for compiled neural-network models, and one way to read vendors' own files.

The names in `__all__`, here and in `modelfmt.buffers`, `modelfmt.numpy` and `modelfmt.torch`, are
the whole public interface. Each is imported when it is first used, so that inspecting a file does
not wait for numpy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from modelfmt.version import VERSION

if TYPE_CHECKING:
    from modelfmt import buffers as buffers
    from modelfmt.errors import (
        DamagedFileError as DamagedFileError,
        ModelError as ModelError,
        ModelWarning as ModelWarning,
        SignatureError as SignatureError,
        SpecError as SpecError,
        UnsupportedFileError as UnsupportedFileError,
    )
    from modelfmt.gates.changes import Change as Change
    from modelfmt.gates.check import Check as Check, FileCheck as FileCheck, check as check
    from modelfmt.gates.diff import Diff as Diff, diff as diff
    from modelfmt.gates.fit import (
        DeployedModel as DeployedModel,
        DeviceFit as DeviceFit,
        Fit as Fit,
        Footprint as Footprint,
        fit as fit,
    )
    from modelfmt.gates.policy import Failure as Failure
    from modelfmt.gates.verify import verify as verify
    from modelfmt.loading.model_file import ModelFile as ModelFile, Weights as Weights, open as open
    from modelfmt.loading.reporting import from_report as from_report, to_report as to_report
    from modelfmt.loading.store import (
        CheckedDigest as CheckedDigest,
        Signer as Signer,
        Verification as Verification,
    )
    from modelfmt.model.computation import GraphLayer as GraphLayer, Operator as Operator
    from modelfmt.model.contents import StoredFile as StoredFile
    from modelfmt.model.measurements import (
        Calibration as Calibration,
        Layer as Layer,
        OutputAccuracy as OutputAccuracy,
        Profile as Profile,
    )
    from modelfmt.model.memory import MemUsage as MemUsage
    from modelfmt.model.model import Model as Model
    from modelfmt.model.preprocess import Preprocess as Preprocess
    from modelfmt.model.quant import Quant as Quant
    from modelfmt.model.tensor import Tensor as Tensor, Tensors as Tensors
    from modelfmt.packing.editing import edit as edit
    from modelfmt.packing.extract import Extracted as Extracted, extract as extract
    from modelfmt.packing.pack import Packed as Packed, pack as pack
    from modelfmt.packing.parts import Part as Part
    from modelfmt.packing.pull import Pulled as Pulled, pull as pull
    from modelfmt.packing.signing import Signed as Signed, sign as sign
    from modelfmt.packing.writer import Writer as Writer
    from modelfmt.runtime.timing import Timing as Timing, measure as measure

__version__ = VERSION

_NAMES_BY_MODULE = {
    "errors": (
        "DamagedFileError ModelError ModelWarning SignatureError SpecError UnsupportedFileError"
    ),
    "gates.changes": "Change",
    "gates.check": "Check FileCheck check",
    "gates.diff": "Diff diff",
    "gates.fit": "DeployedModel DeviceFit Fit Footprint fit",
    "gates.policy": "Failure",
    "gates.verify": "verify",
    "loading.model_file": "ModelFile Weights open",
    "loading.reporting": "from_report to_report",
    "loading.store": "CheckedDigest Signer Verification",
    "model.computation": "GraphLayer Operator",
    "model.contents": "StoredFile",
    "model.measurements": "Calibration Layer OutputAccuracy Profile",
    "model.memory": "MemUsage",
    "model.model": "Model",
    "model.preprocess": "Preprocess",
    "model.quant": "Quant",
    "model.tensor": "Tensor Tensors",
    "packing.editing": "edit",
    "packing.extract": "Extracted extract",
    "packing.pack": "Packed pack",
    "packing.parts": "Part",
    "packing.pull": "Pulled pull",
    "packing.signing": "Signed sign",
    "packing.writer": "Writer",
    "runtime.timing": "Timing measure",
}
_MODULE_BY_NAME = {
    name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()
}

__all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> object:
    if name in ("buffers", "numpy", "torch"):
        return import_module(f"modelfmt.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'modelfmt' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"modelfmt.{_MODULE_BY_NAME[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__", "buffers"]
