"""A report beyond a limit is refused without being validated to its end."""

import pytest

from modelfmt.errors import SpecError
from modelfmt.limits import MAX_MODELS
from modelfmt.report.spec import Spec


@pytest.mark.parametrize("key", ["models", "Models"])
def test_models_are_counted_before_any_is_validated(key):
    with pytest.raises(SpecError, match=f"models: expected at most {MAX_MODELS}"):
        Spec.load({key: {f"m{n}": "not a model" for n in range(MAX_MODELS + 1)}})


def test_a_shape_is_measured_before_its_values_are_validated():
    with pytest.raises(SpecError, match=r"input\[0\].shape: expected at most 32 values"):
        Spec.load({"input": [{"name": "x", "shape": ["not a number"] * 33}]})
