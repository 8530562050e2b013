"""Whether a model is quantized, where its file can tell."""

from __future__ import annotations

from modelfmt.loading.store import WeightTable
from modelfmt.model import dtypes
from modelfmt.model.model import Model
from modelfmt.vendors import registry

_INDICES_AND_MASKS = ("INT32", "INT64", "BOOL", "STRING")


def is_quantized(model: Model, weights: WeightTable) -> bool | None:
    """True where any tensor is; False only where every weight is seen not to be; else None."""
    quantized_dtypes = (quant.dtype for quant in model.quant_info.values())
    if model.calibration or not all(map(dtypes.is_wide_float, quantized_dtypes)):
        return True
    types = {weight.tensor.dtype for weight in weights.values()}
    format_ = registry.traits(model.info.get("format"))
    if format_.weights_only:  # with no graph to say so, even INT32 may be packed 4-bit values
        return False if types and all(map(dtypes.is_wide_float, types)) else None
    # A compiled program may compute in integers behind float inputs and outputs.
    size = model.mem_usage.weights
    shows_all = format_.lists_all_weights and size is not None and (bool(types) or size == 0)
    if not shows_all or "delegates" in model.info or model.vendor_quant_info:
        return None
    return False if all(dtypes.is_wide_float(t) or t in _INDICES_AND_MASKS for t in types) else None
