import gguf
import ml_dtypes
import numpy as np
import pytest

import modelfmt
from modelfmt.model import dtypes


@pytest.mark.parametrize("name", dtypes.BITS)
def test_an_element_type_is_as_numpy_has_it(name):
    dtype = np.dtype(name.lower())
    if dtypes.is_integer(name):
        facts, held = ml_dtypes.iinfo(dtype), dtypes.integer_range(name)
        assert (facts.bits, facts.min, facts.max) == (dtypes.bits(name), held[0], held[-1])
    elif dtypes.is_float(name):
        assert ml_dtypes.finfo(dtype).bits == dtypes.bits(name)
    assert dtypes.byte_size(name, 8) == dtypes.bits(name) <= 8 * dtype.itemsize


def test_block_types_are_as_ggufs_package_has_them():
    theirs = {code.name: sizes for code, sizes in gguf.GGML_QUANT_SIZES.items() if sizes[0] > 1}
    del theirs["Q8_1"]  # the package says 40 bytes, but ggml's own struct has 36
    assert {name: tuple(dtypes.DTYPES[name][2:]) for name in theirs} == theirs
    assert dtypes.byte_size("Q4_K", 512) == 288


def test_an_abstract_numpy_type_is_refused():
    with pytest.raises(modelfmt.SpecError, match="numpy dtype"):
        modelfmt.Tensor(name="x", dtype=np.floating)
