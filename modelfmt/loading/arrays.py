"""`Weights.load`: all of a model's weights, as numpy arrays that the caller may write to."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from modelfmt.buffers.elements import Array, numpy_dtype
from modelfmt.buffers.layout import as_array
from modelfmt.collector import collector_paused
from modelfmt.errors import ModelError, in_file, in_part, warn
from modelfmt.loading.store import Store
from modelfmt.model import dtypes
from modelfmt.model.tensor import STRIDED_FORMATS, Tensor, dense_bytes, has_known_layout
from modelfmt.wording import join_names


class _DenseType(NamedTuple):
    """The type of a weight whose bytes are an array as they lie."""

    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    size: int


def load_arrays(store: Store, model: str) -> dict[str, Array]:
    """Return a model's weights by name, and warn of those that are not stored as arrays."""
    table = store.weights(model)
    with in_file(store.name), collector_paused():
        loaded = table.load()
        dense_types = list(map(_dense_type, loaded.tensor_types))
        arrays: dict[str, Array] = {}
        try:
            for name, type_index, data in zip(
                loaded.names, loaded.type_indices, loaded.data, strict=True
            ):
                dense = dense_types[type_index]
                if dense and len(data) == dense.size:
                    array: Array = np.ndarray(dense.shape, dense.dtype, data)
                    # A vendor may put a weight anywhere, but torch and BLAS need it aligned.
                    arrays[name] = array if array.flags.aligned else array.copy()
                elif has_known_layout(tensor := loaded.tensor_types[type_index]):
                    arrays[name] = as_array(tensor, data).copy()
        except ModelError:  # The context is entered only now, since weights may number millions.
            with in_part(f"weight {name!r}"):
                raise
    if len(arrays) < len(table):
        left_out = join_names([repr(name) for name in table if name not in arrays])
        warn(f"{store.name}: left out {left_out}, which it does not store as plain arrays")
    return arrays


def _dense_type(tensor: Tensor) -> _DenseType | None:
    is_padded = tensor.stride or tensor.block_layout or tensor.format not in STRIDED_FORMATS
    size = dense_bytes(tensor.dtype, tensor.shape)
    if is_padded or not size or (dtypes.bits(tensor.dtype) or 0) < 8:
        return None
    return _DenseType(tuple(tensor.shape or ()), numpy_dtype(tensor.dtype), size)
