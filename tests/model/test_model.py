"""The values themselves."""

import ast
import json
import pickle
from dataclasses import FrozenInstanceError, asdict, replace

import ml_dtypes
import numpy as np
import pytest

from modelfmt import MemUsage, Model, Quant, SpecError, Tensor
from modelfmt.errors import UsageError
from modelfmt.model.names import unique_names
from modelfmt.wording import parse_size


def test_a_model_cannot_be_changed_even_through_what_it_was_made_of():
    tags = ["a"]
    model = Model(info={"tags": tags}, build_options={"passes": {"fuse": True}})
    tags.append("b")
    assert model.info["tags"] == ["a"]
    with pytest.raises(FrozenInstanceError):
        model.name = "other"
    for change in (model.info.clear, model.info["tags"].pop, model.build_options["passes"].clear):
        with pytest.raises(TypeError, match="read-only"):
            change()


def test_facts_with_two_places_are_found_in_both():
    tensor = Tensor(name="x", dtype="int8", shape=np.array([1, 2]), quant=Quant(scale=0.5))
    model = Model(name="n", build_options={"a": (1, None)}, inputs=[tensor], info={"unknown": None})
    assert model.info == {"name": "n", "build_option": "{'a': (1, None)}"}
    assert ast.literal_eval(model.info["build_option"]) == model.build_options
    assert model.quant_info == {"x": Quant(dtype="INT8", scale=[0.5])}
    assert (
        Model(inputs=[replace(tensor, quant=None)], quant_info=model.quant_info).inputs[0] == tensor
    )


def test_a_copy_takes_whichever_of_the_two_was_changed():
    model = Model(build_options={"a": 1})
    assert replace(model, build_options={"a": True}).info["build_option"] == "{'a': True}"
    assert replace(model, info={"build_option": "{'a': 3}"}).build_options == {"a": 3}
    assert replace(model, name="n").info["name"] == "n"


def described(word, scale):
    """A model that has every fact with two places."""
    message = json.dumps({"x": {"input_cfg": {"data_format": "RGB", "mean": [scale]}}})
    tensor = Tensor(name="x", dtype="INT8", quant=Quant(scale=[scale]))
    return Model(
        info={"name": word, "entry": word, "build_option": f"{{ {word!r}:1e999 }}"}
        | {"custom_msg": message},
        inputs=[tensor],
        outputs=[tensor, replace(tensor, name="y")],
    )


@pytest.mark.parametrize(
    "field", ["name", "entry", "build_options", "info", "quant_info", "inputs", "outputs"]
)
def test_what_is_passed_to_replace_wins_and_its_mirror_follows(field):
    a, b = described("a", 1), described("b", 2)
    copy = replace(a, **{field: getattr(b, field)})
    assert getattr(copy, field) == getattr(b, field) != getattr(a, field)
    assert (copy.name, copy.entry) == (copy.info["name"], copy.info["entry"])
    assert copy.build_options == ast.literal_eval(copy.info["build_option"])
    assert all(t.quant == copy.quant_info[t.name] for t in copy.inputs + copy.outputs)
    assert copy.preprocess == (b if field == "info" else a).preprocess
    assert replace(copy, **{field: getattr(a, field)}) == a
    assert pickle.loads(pickle.dumps(copy)) == copy == replace(copy)


def test_replace_removes_a_fact_from_both_of_its_places():
    model = described("a", 1)
    bare = replace(model, entry=None, build_options=None, quant_info={}, preprocess={})
    assert (bare.info, bare.preprocess, bare.inputs[0].quant) == ({"name": "a"}, {}, None)
    assert list(replace(model, inputs=[Tensor(name="x", dtype="INT8")]).quant_info) == ["y"]


def test_replace_keeps_what_was_not_passed_and_prefers_the_first_of_two_places():
    a, b = described("a", 1), described("b", 2)
    copy = replace(a, info={"target": "xh2"})
    assert (copy.name, copy.entry, copy.build_options) == ("a", "a", a.build_options)
    both = replace(a, name=a.name, info=b.info, inputs=a.inputs, quant_info=b.quant_info)
    assert (both.name, both.entry, both.inputs) == ("a", "b", a.inputs)
    stated = replace(a, preprocess=b.preprocess)
    assert (stated.info, stated.preprocess) == (a.info, b.preprocess)
    assert list(asdict(a))[:3] == ["name", "info", "build_options"]


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        (np.float32, "FLOAT32"),
        (np.dtype("<i2"), "INT16"),
        (np.bool_, "BOOL"),
        (np.longlong, "INT64"),
        (np.dtype("U5"), "STRING"),
        (ml_dtypes.int4, "INT4"),
        (np.dtype(ml_dtypes.float8_e4m3fn), "FLOAT8_E4M3FN"),
    ],
)
def test_a_numpy_dtype_becomes_its_name(dtype, name):
    assert Tensor(name="x", dtype=dtype).dtype == Quant(dtype=dtype).dtype == name


def test_tensors_are_found_by_position_name_or_alias():
    first, second = Tensor(name="a", alias="b"), Tensor(name="b", alias="c")
    inputs = Model(inputs=[first, second]).inputs
    assert (inputs[0], inputs["b"], inputs["c"]) == (first, second, second)
    assert ("a" in inputs, "d" in inputs, first in inputs) == (True, False, True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Model(build_options={"a": float("nan")}),
        lambda: Model(info={"a": object()}),
        lambda: Quant(scale=[1, 2]),
        lambda: Model(
            inputs=[Tensor(name="x", quant=Quant(scale=[1]))],
            outputs=[Tensor(name="x", quant=Quant(scale=[2]))],
        ),
        lambda: Quant(scale=[1, 2, 3], zero_point=[0, 0], axis=0),
        lambda: Tensor(name="x", shape=[4, 5], quant=Quant(scale=[1] * 8, axis=1, block_size=2)),
        lambda: Tensor(name="x", shape=[1] * 33),
        lambda: Tensor(name="x", shape=[-2]),
        lambda: MemUsage(kernel=1.5),
        lambda: Tensor(name="x", dtype=np.dtype(object)),
        lambda: Tensor(name="x", dtype=np.float32(1)),
    ],
)
def test_what_cannot_be_is_refused(make):
    with pytest.raises(SpecError, match="expected"):
        make()


def test_names_are_made_unique_and_io_keeps_its_own_first():
    names = ["a", None, "a", "a#0", ""]
    assert unique_names(names, first=[2]) == ["a#0#0", "#1", "a", "a#0", "#4"]


def test_sizes():
    sizes = [parse_size(size) for size in (7, "7", "1.5MB", "2 mib", "1GiB")]
    assert sizes == [7, 7, 1_500_000, 2 << 20, 1 << 30]
    for size in ("", "-1", "1.5", "2M", "lots"):
        with pytest.raises(UsageError, match="not a size"):
            parse_size(size)


@pytest.mark.parametrize(
    "wrong",
    [
        {"inputs": [{"name": "x"}]},
        {"outputs": [{"name": "y"}]},
        {"quant_info": {"x": {"scale": [1]}}},
        {"mem_usage": {"kernel": 1}},
        {"preprocess": {"x": {"color": "RGB"}}},
        {"calibration": {"method": "max"}},
        {"profiles": [{"name": "run"}]},
    ],
)
def test_a_dict_in_a_values_place_is_refused_at_once(wrong):
    with pytest.raises(SpecError, match=rf"^{next(iter(wrong))}: expected a \w+, found dict"):
        Model(**wrong)


def test_equal_models_have_one_hash_whatever_json_they_hold():
    assert len({Model(vendor_quant_info=[{"a": [1]}, [2]]) for _ in range(2)}) == 1
