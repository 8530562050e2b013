"""`load_file` and `save_file` for PyTorch tensors, with the arguments of `safetensors.torch`.

Tensors pass through numpy without a copy. torch cannot exchange bfloat16 or the float8 types with
numpy, so those cross as integers of the same width. Its float4 type has two values in each element,
where numpy's has one, so that type is repacked.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

import modelfmt.numpy
from modelfmt.buffers.elements import Array, dtype_name, numpy_dtype, widened
from modelfmt.errors import SpecError, UnsupportedFileError, at_json_path, in_file, json_step
from modelfmt.model import dtypes
from modelfmt.wire.locations import Location, PathLike, display_name

try:
    import torch
except ModuleNotFoundError as error:
    error.add_note("Install it with: pip install 'modelfmt[torch]'")
    raise

__all__ = ["load_file", "save_file"]

# Our names for the types are torch's, in upper case.
_TORCH_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name.lower())
    for name, bits in dtypes.BITS.items()
    if bits >= 8 and hasattr(torch, name.lower())
}
_NAMES = {dtype: name for name, dtype in _TORCH_DTYPES.items()}
_FLOAT4 = "FLOAT4_E2M1FN"
if hasattr(torch, "float4_e2m1fn_x2"):
    _NAMES[torch.float4_e2m1fn_x2] = _FLOAT4
_CARRIERS = {
    name: f"INT{dtypes.BITS[name]}"
    for name in _TORCH_DTYPES
    if name.startswith(("BFLOAT", "FLOAT8"))
}


def load_file(
    filename: Location,
    device: str | int | torch.device | None = "cpu",
    *,
    backend: Literal["mmap", "pread"] = "mmap",
) -> dict[str, torch.Tensor]:
    """Load the weights of a file's default model, as `Weights.load` does.

    As in safetensors, float4 comes as `float4_e2m1fn_x2`, with the last dimension halved. Where
    torch has no such tensor for a type under a byte, the values come as int8 or as float32.

    Args:
        filename: The path, URL or bytes of a container, or of any other format with plain weights.
        device: Where to put the tensors. A number stands for the accelerator of that index.
        backend: As in `modelfmt.numpy.load_file`.

    Returns:
        Writable tensors by name. Writing to one changes neither the file nor another tensor.

    Raises:
        DamagedFileError: The file is truncated or altered.
        UnsupportedFileError: Its format is unknown, or torch has no type for one of its weights.
        OSError: The path or URL is missing or unreadable.
    """
    target = torch.device("cpu" if device is None else device)
    arrays = modelfmt.numpy.load_file(filename, backend=backend)
    with in_file(display_name(filename)):
        tensors = {name: _as_tensor(name, array) for name, array in arrays.items()}
    if target.type == "cpu":
        return tensors
    return {name: tensor.to(target) for name, tensor in tensors.items()}


def save_file(
    tensors: Mapping[str, torch.Tensor],
    filename: PathLike,
    metadata: Mapping[str, Any] | None = None,
    *,
    compress: bool = False,
    sync: bool = False,
) -> None:
    """Write tensors as a container of one model. The file appears whole or not at all.

    Args:
        tensors: Dense tensors by name, on any device. They need not be contiguous, and may share
            their memory, as tied weights do. Equal ones are stored once.
        filename: Where to write. A file that is there is replaced.
        metadata: JSON values, which `open(filename).model.info["metadata"]` gives back.
        compress: Compress each tensor by itself.
        sync: Wait for the disk, which safetensors does not do.

    Raises:
        SpecError: A value is not a dense tensor of a known type, or the metadata is not JSON.
        OSError: The file cannot be written.
    """
    modelfmt.numpy.save_file(_Arrays(tensors), filename, metadata, compress=compress, sync=sync)


class _Arrays(Mapping[str, Array]):
    """Tensors as arrays. Each leaves its device only when it is about to be written."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Array:
        try:
            return _as_array(self._tensors[name])
        except SpecError:
            with at_json_path("weights"), at_json_path(json_step(str(name))):
                raise

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def _as_tensor(name: str, array: Array) -> torch.Tensor:
    dtype = dtype_name(array.dtype) or ""
    if dtype in _CARRIERS:
        carrier = array.view(numpy_dtype(_CARRIERS[dtype]))
        return torch.from_numpy(carrier).view(_TORCH_DTYPES[dtype])
    if dtype in _TORCH_DTYPES:
        return torch.from_numpy(array)
    if dtype == _FLOAT4 and dtype in _NAMES.values() and array.ndim and array.shape[-1] % 2 == 0:
        codes = array.view(np.uint8)
        pairs = codes[..., 0::2] | codes[..., 1::2] << 4
        return torch.from_numpy(pairs).view(torch.float4_e2m1fn_x2)
    if dtypes.BITS[dtype] < 8:
        return torch.from_numpy(widened(array))
    raise UnsupportedFileError(f"torch has no type for weight {name!r}, which is {dtype}")


def _as_array(tensor: object) -> Array:
    if not isinstance(tensor, torch.Tensor):
        raise SpecError("", f"expected a torch.Tensor, found {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        raise SpecError("", "expected a dense tensor, found a sparse, nested or meta one")
    if (dtype := _NAMES.get(tensor.dtype)) is None:
        raise SpecError("", f"expected a type that a container stores, found {tensor.dtype}")
    if dtype == _FLOAT4:
        pairs = np.atleast_1d(tensor.detach().view(torch.uint8).numpy(force=True))
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1)
        return codes.reshape(*pairs.shape[:-1], 2 * pairs.shape[-1]).view(numpy_dtype(dtype))
    if dtype not in _CARRIERS:
        return tensor.numpy(force=True)
    carrier = tensor.detach().resolve_neg().view(_TORCH_DTYPES[_CARRIERS[dtype]])
    return carrier.numpy(force=True).view(numpy_dtype(dtype))
