"""The mean and standard deviation that both toolkits compile into a model."""

from __future__ import annotations

from collections.abc import Sequence

from modelfmt.model.preprocess import CHANNELS, Preprocess
from modelfmt.model.quant import finite_or_none
from modelfmt.model.tensor import CHANNEL_AXIS, Tensor


def compiled_in(
    tensor: Tensor, mean: Sequence[float], std: Sequence[float], *, order: str, warnings: list[str]
) -> Preprocess | None:
    """`order` is the one in which the host supplies three channels, and that of `mean` and `std`.

    The toolkits write 0 and 1 for inputs that are no images too, which says nothing.
    """
    scale = finite_or_none([1 / value for value in std]) if all(std) else None
    if std and scale is None:
        warnings.append(f"input {tensor.name!r} has a std that nothing can be divided by; ignored")
    axis = CHANNEL_AXIS.get(tensor.format)
    channels = tensor.shape[axis] if tensor.shape and axis else None
    color = {1: "GRAY", 3: order}.get(channels or 0)
    if color and not {len(mean), len(std)} <= {0, 1, CHANNELS[color]}:
        warnings.append(f"the mean or std of input {tensor.name!r} does not suit its channels")
        color = None
    changes_nothing = not any(mean) and all(value == 1 for value in std)
    if not (mean or scale) or (color is None and changes_nothing):
        return None
    return Preprocess(color=color, mean=mean or None, scale=scale, compiled_in=True)
