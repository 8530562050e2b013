"""Warnings of descriptions that are allowed, but most likely wrong."""

import pytest

import modelfmt
from modelfmt import Model, ModelWarning, Preprocess, Quant, Tensor

X = Tensor(name="x", dtype="INT8", shape=[1], alias="image")
SLIPS = [
    ({"inputs": [Tensor(name="x", dtype="FLAOT32")]}, "'FLAOT32' is unknown.*'FLOAT32'"),
    ({"outputs": [Tensor(name="x", dtype="bf16")]}, "mean 'BFLOAT16'"),
    ({"inputs": [X], "quant_info": {"x": Quant(scale=1, zero_point=128)}}, "-128 to 127"),
    ({"quant_info": {"w": Quant(dtype="UINT4", zero_point=-1)}}, "0 to 15"),
    ({"quant_info": {"w": Quant(scale=[1, 0], axis=0)}}, "'w' has a scale of 0"),
    ({"inputs": [X], "preprocess": {"y": Preprocess(color="RGB")}}, "preprocessing of 'y'"),
]


def write(path, model, **options):
    with modelfmt.Writer(path) as writer:
        writer.add(model, **options)
    return path


@pytest.mark.parametrize(("fields", "words"), SLIPS)
def test_a_slip_warns_once_where_it_enters(tmp_path, fields, words):
    model = Model(**fields)
    spec = modelfmt.to_report(model)
    for enter in (
        lambda: write(tmp_path / "written", model),
        lambda: modelfmt.pack([], tmp_path / "packed", spec=spec),
        lambda: modelfmt.edit(write(tmp_path / "edited", Model()), spec=spec),
    ):
        with pytest.warns(ModelWarning, match=words) as caught:
            enter()
        assert len(caught) == 1
    modelfmt.edit(tmp_path / "written", spec={"info": {"stage": "beta"}})  # a warning would fail


def test_weights_are_checked_too_and_warnings_are_few(tmp_path):
    tensor = Tensor(name="w", dtype="UNIT8", shape=[1], quant=Quant(scale=0))
    with pytest.warns(ModelWarning) as caught:
        write(tmp_path / "m", Model(), weights={f"w{i}": (tensor, b"1") for i in range(100)})
    assert len(caught) == 8
    assert "'UINT8'" in str(caught[0].message)
    assert "94 more" in str(caught[-1].message)


def test_what_is_unusual_but_right_does_not_warn(tmp_path):
    names = {"pic.y": "STRING", "pic.uv": "Q4_K", "z": "BMODEL_13"}
    model = Model(
        inputs=[X, *(Tensor(name=name, dtype=dtype) for name, dtype in names.items())],
        quant_info={"x": Quant(scale=1, zero_point=-128), "w": Quant(scale=0, scheme="table")},
        preprocess=dict.fromkeys(("image", "pic"), Preprocess(color="RGB")),
    )
    with modelfmt.open(write(tmp_path / "m", model)) as file:
        assert file.model == model
