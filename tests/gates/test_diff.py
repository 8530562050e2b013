import json
from dataclasses import FrozenInstanceError, replace

import pytest

from modelfmt import MemUsage, Model, Preprocess, Quant, Tensor, pack
from modelfmt.gates.diff import diff
from tests.gates.made import container, damaged_copy, filled
from tests.support import FIXTURES, modelfmt_cli, report, shared

X = Tensor(
    name="x",
    dtype="INT8",
    shape=(1, 16),
    stride=(16, 1),
    block_layout=(1, 1),
    format="FMT_NCHW",
    alias="image",
    quant=Quant(scale=[0.1], zero_point=[0]),
)
Y, Z, W = (Tensor(name=name, dtype="FLOAT32", shape=(1, 4)) for name in "yzw")
BASE = Model(
    name="net",
    info={"target": "xh2", "version": "1.0"},
    inputs=[X],
    outputs=[Y, Z],
    preprocess={"x": Preprocess(color="RGB", mean=[127.5])},
)


def with_input(**changes):
    return replace(BASE, inputs=[replace(X, **changes)], quant_info={})


def named(*names):
    return [replace(BASE, name=name) for name in names]


def summary(entries):
    return [" ".join(filter(None, (c.section, c.name, c.key, c.kind))) for c in entries]


@pytest.fixture
def between(tmp_path):
    def compare(old, new):
        sides = ([side] if isinstance(side, Model) else side for side in (old, new))
        return diff(*(container(tmp_path / n, *s) for n, s in zip("ab", sides, strict=True)))

    return compare


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (with_input(dtype="UINT8"), "input x dtype changed"),
        (with_input(shape=(1, 8)), "input x shape changed"),
        (with_input(stride=(32, 1)), "input x stride changed"),
        (with_input(block_layout=(1, 16)), "input x block_layout changed"),
        (with_input(format="FMT_NHWC"), "input x format changed"),
        (with_input(format="FMT_ND"), "input x format changed"),
        (with_input(alias="photo"), "input x alias changed"),
        (with_input(name="x2"), "input x renamed"),
        (with_input(quant=Quant(scale=[0.2], zero_point=[0])), "input x scale changed"),
        (with_input(quant=Quant(scale=[0.1], zero_point=[1])), "input x zero_point changed"),
        (with_input(quant=Quant(scale_from="s", zero_point=[0])), "input x scale_from changed"),
        (replace(BASE, inputs=[X, W]), "input w added"),
        (replace(BASE, outputs=[Y]), "output z removed"),
        (replace(BASE, outputs=[Z]), "output y removed"),
        (replace(BASE, outputs=[Z, Y]), "output reordered"),
        (replace(BASE, outputs=[W, Y, Z]), "output reordered"),
        (replace(BASE, info={"target": "xh1", "version": "1.0"}), "info target changed"),
        (replace(BASE, preprocess={"x": Preprocess(color="BGR")}), "preprocess x color changed"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*preprocessing:modelfmt.ModelWarning")
def test_what_breaks_a_caller(between, new, expected):
    result = between(BASE, new)
    assert summary(result.breaking) == [expected]
    assert not result


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (replace(BASE, outputs=[Y, Z, W]), ["output w added"]),
        (replace(BASE, name="other"), ["info name changed"]),
        (replace(BASE, info={"target": "XH2", "version": "1.0"}), ["info target changed"]),
        (replace(BASE, info={"target": "xh2", "version": "1.1"}), ["info version changed"]),
        (with_input(quant=Quant(scale=[0.10000000149011612], zero_point=[0])), []),
        (replace(BASE, preprocess={"x": Preprocess(color="RGB", mean=[127.5] * 3)}), []),
    ],
)
def test_what_passes(between, new, expected):
    result = between(BASE, new)
    assert (summary(result.changes), result.not_compared) == (expected, ())
    assert result


@pytest.mark.parametrize(
    ("lacking", "fact"),
    [
        (with_input(stride=None), "input x stride"),
        (with_input(quant=None), "input x quant"),
        (with_input(quant=Quant(zero_point=[0])), "input x scale"),
        (replace(BASE, outputs=[]), "output"),
        (replace(BASE, preprocess={}), "preprocess x"),
        (replace(BASE, info={"version": "1.0"}), "info target"),
    ],
)
def test_a_fact_known_on_one_side_is_no_change(between, lacking, fact):
    forth, back = between(BASE, lacking), between(lacking, BASE)
    assert forth.changes == back.changes == ()
    assert summary(forth.not_compared) == [f"{fact} only_old"]
    assert summary(back.not_compared) == [f"{fact} only_new"]


def test_a_vendors_file_that_names_no_layout_is_not_compared(between):
    unnamed = replace(with_input(format="FMT_ND"), info={**BASE.info, "format": "onnx"})
    forth, back = between(BASE, unnamed), between(unnamed, BASE)
    assert forth.changes == back.changes == ()
    assert "input x format only_old" in summary(forth.not_compared)
    assert "input x format only_new" in summary(back.not_compared)


def test_a_tensor_without_a_name_is_matched_by_position(between):
    nameless = replace(BASE, outputs=[replace(Y, name="#7"), replace(Z, name="#8")])
    renumbered = replace(BASE, outputs=[replace(Y, name="#8"), replace(Z, name="#9")])
    assert between(nameless, renumbered).changes == between(nameless, BASE).changes == ()


def test_an_upper_bound_breaks_in_one_direction(between):
    def bounded(side, length):
        return Model(**{side: [Tensor(name="t", shape=[-1], upper_bound=[length])]})

    assert between(bounded("inputs", 4), bounded("inputs", 8))
    assert not between(bounded("inputs", 8), bounded("inputs", 4))
    assert not between(bounded("outputs", 4), bounded("outputs", 8))


def with_info(**info):
    return replace(BASE, info={"format": "coreml", **info})


CACHE = {"name": "cache", "dtype": "FLOAT16", "shape": [1, 4]}
TOTAL = {**CACHE, "name": "total"}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (None, [CACHE], ["info state.cache added"]),
        ([CACHE], None, ["info state.cache removed"]),
        ([CACHE], [{**CACHE, "shape": [1, 8]}], ["info state.cache.shape changed"]),
        ([CACHE], [{**CACHE, "dtype": "FLOAT32"}], ["info state.cache.dtype changed"]),
        ([CACHE, TOTAL], [TOTAL, CACHE], []),
    ],
)
def test_a_change_to_the_state_breaks(between, old, new, expected):
    result = between(with_info(state=old), with_info(state=new))
    assert summary(result.changes) == summary(result.breaking) == expected


def test_state_is_not_compared_with_a_format_that_may_not_state_it(between):
    result = between(with_info(format="tflite"), with_info(state=[CACHE]))
    assert result.ok
    assert "info state only_new" in summary(result.not_compared)


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        ({"optional": True}, {}),
        ({"shapes": [[1], [2], [4]]}, {"shapes": [[4], [1]]}),
        ({"default_shape": [1]}, {"default_shape": [2], "shapes": [[1], [4]]}),
    ],
)
def test_an_input_may_only_widen_and_an_output_only_narrow(between, wide, narrow):
    for name, is_input in (("x", True), ("y", False)):
        models = [with_info(features={name: each} if each else None) for each in (wide, narrow)]
        assert between(*models).ok != is_input
        assert between(*models[::-1]).ok == is_input


def test_an_image_that_becomes_an_array_breaks(between):
    result = between(with_info(features={"x": {"type": "image"}}), with_info())
    assert summary(result.breaking) == ["info features.x.type removed"]


@pytest.mark.parametrize("key", ["state", "lower_bounds", "features"])
def test_a_specs_own_use_of_these_keys_is_only_listed(between, key):
    for old, new in (("draft", "final"), ([1], [2]), (1, {"x": 2})):
        result = between(with_info(**{key: old}), with_info(**{key: new}))
        assert (summary(result.changes), result.ok) == ([f"info {key} changed"], True)
    assert between(*(replace(BASE, info={key: {"x": [n]}}) for n in (1, 2))).ok


def test_labels_in_the_info_are_listed_once(between):
    result = between(with_info(labels=[1, 2]), with_info(labels=[2, 1]))
    assert summary(result.changes) == ["labels info.labels reordered"]


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("abcd", []),
        ("ab", ["models c removed"]),
        ("abx", ["models c renamed"]),
        ("acb", ["models reordered"]),
        ("xabc", ["models default changed"]),
        ("bc", ["models a removed", "models default changed"]),
    ],
)
def test_submodels(between, new, expected):
    assert summary(between(named(*"abc"), named(*new)).breaking) == expected


def test_a_later_submodel_is_compared_too(between):
    result = between(named("a", "b"), [*named("a"), replace(BASE, name="b", outputs=[Y])])
    assert [(c.model, c.name) for c in result.breaking] == [("b", "z")]


def test_build_options_key_by_key_and_by_type(between):
    old = {"a": 1, "b": 1, "c": [1], "llm": {"n": 1, "same": 2}, "gone": None}
    new = {"a": True, "b": 1.0, "c": [True], "llm": {"n": 2, "same": 2}, "come": 0}
    result = between(Model(build_options=old), Model(build_options=new))
    assert [(c.key, c.kind, repr(c.new)) for c in result.changes] == [
        ("a", "changed", "True"),
        ("b", "changed", "1.0"),
        ("c", "changed", "[True]"),
        ("llm.n", "changed", "2"),
        ("gone", "removed", "None"),
        ("come", "added", "0"),
    ]
    assert result.ok


def test_foreign_quant_info(between):
    def foreign(value):
        return replace(with_input(quant=None), vendor_quant_info={"x": {"mul": value}})

    assert between(BASE, foreign(1)).changes == ()
    assert "vendor_quant_info only_new" in summary(between(BASE, foreign(1)).not_compared)
    assert summary(between(foreign(1), foreign(2)).breaking) == ["vendor_quant_info x changed"]


def test_which_weights_and_programs_changed(tmp_path):
    old = {"same": filled(1), "tuned": filled(2), "grown": filled(3), "gone": filled(4)}
    new = {"same": filled(1), "tuned": filled(9), "grown": filled(3, 200), "come": filled(4)}
    result = diff(
        container(tmp_path / "a", BASE, weights={"net": old}),
        container(tmp_path / "b", BASE, weights={"net": new}, program=b"PROGRAM"),
    )
    assert result.ok
    assert summary(result.changes) == [
        "weights tuned digest changed",
        "weights grown shape changed",
        "weights gone removed",
        "weights come added",
        "files kernel.bin digest changed",
    ]


def assert_equal_to_its_report_and_container(path, tmp_path):
    saved = tmp_path / "saved.json"
    saved.write_text(json.dumps(report(path, "--all")))
    pack(path, tmp_path / "packed.bin", compress=True, sync=False)
    for other in (saved, tmp_path / "packed.bin"):
        assert diff(path, other).changes == diff(other, path).changes == ()
    assert {fact.section for fact in diff(path, saved).not_compared} <= {"weights", "files"}


@pytest.mark.parametrize("name", ["colors.tflite", "colors.onnx", "birds.bin", "llm.bin"])
def test_a_model_equals_its_report_and_its_container(name, tmp_path):
    assert_equal_to_its_report_and_container(FIXTURES / name, tmp_path)


@pytest.mark.parametrize("kind", ["bmodel", "mnn", "onnx", "pte", "rknn", "safetensors", "tflite"])
@pytest.mark.filterwarnings("ignore:.*person_detect.tflite.*LiteRT refuses this file")
def test_so_does_the_corpus(kind, tmp_path):
    for path in shared(f"corpus/{kind}").iterdir():
        assert_equal_to_its_report_and_container(path, tmp_path)


def test_a_weight_that_is_not_plain_is_not_compared():
    path = shared("corpus/onnx/mnist.onnx")
    assert [fact.kind for fact in diff(path, path).not_compared] == ["unreadable"] * 2


def test_an_overview_is_compared_but_is_no_model():
    def saved(target):
        return json.dumps({"info": {"target": target}, "models": {"a": {}, "b": {}}}).encode()

    result = diff(saved("xh1"), saved("xh2"))
    assert [(c.model, c.key, c.breaking) for c in result.changes] == [(None, "target", True)]


@pytest.mark.parametrize("old_file_info", [{}, {"info": {"version": "1.0"}}])
def test_a_target_is_compared_whether_the_model_or_its_file_states_it(old_file_info):
    models = {name: {"info": {"target": "xh1"}} for name in "ab"}
    old = json.dumps({**old_file_info, "models": models}).encode()
    for target in ("xh1", "xh2"):
        new = json.dumps({"info": {"target": target}, "models": {"a": {}, "b": {}}}).encode()
        expected = [] if target == "xh1" else [("a", "target"), ("b", "target")]
        for result in (diff(old, new), diff(new, old)):
            assert [(change.model, change.key) for change in result.breaking] == expected


def test_the_command(tmp_path):
    def per_channel(last):
        quant = Quant(scale=[0.5] * 15 + [last], axis=1)
        memory = MemUsage(weights=int(4096 * last))
        return replace(with_input(quant=quant), mem_usage=memory, name="net\x1b[2J")

    old, new = (container(tmp_path / str(n), per_channel(n)) for n in (0.5, 0.25))
    outcome = modelfmt_cli("diff", old, new)
    assert outcome.code == 1
    assert "1 of 16 differ; at 15, 0.5 -> 0.25" in outcome.stdout
    assert "2.0 KiB -> 1.0 KiB (-1.0 KiB)" in outcome.stdout
    assert "\x1b" not in outcome.stdout
    assert max(map(len, outcome.stdout.splitlines())) <= 80
    assert modelfmt_cli("diff", old, old) == (0, "No change.\n", "")
    document = modelfmt_cli("diff", old, new, "--json").json
    assert document == diff(old, new).to_json()
    assert list(document) == ["ok", "old", "new", "changes", "not_compared"]
    assert document["changes"][1] == {
        "model": "net\x1b[2J",
        "section": "mem_usage",
        "name": None,
        "key": "weights",
        "kind": "changed",
        "breaking": False,
        "old": 2048,
        "new": 1024,
    }
    with pytest.raises(FrozenInstanceError):
        diff(old, new).changes = ()


def test_long_text_is_shown_where_it_differs(tmp_path):
    old, new = (container(tmp_path / c, Model(info={"note": "x" * 99 + c})) for c in "AB")
    assert 'xA" -> ...' in modelfmt_cli("diff", old, new).stdout


def test_a_damaged_or_missing_file_is_exit_3(tmp_path):
    good = container(tmp_path / "good", BASE)
    for bad in (damaged_copy(good, tmp_path / "bad"), tmp_path / "absent"):
        outcome = modelfmt_cli("diff", good, bad)
        assert (outcome.code, outcome.stdout) == (3, "")
        assert str(bad) in outcome.stderr


def test_a_file_url_is_verified_as_its_path_is(tmp_path):
    good = container(tmp_path / "good", BASE)
    assert modelfmt_cli("diff", good, damaged_copy(good, tmp_path / "bad").as_uri()).code == 3


def test_the_table_is_aligned_and_says_what_it_leaves_out(tmp_path):
    long = "encoder.layers.0.attention.query.weight"
    old = {name: filled(1) for name in (long, *"abcdef")}
    new = {name: filled(2) for name in "fxy"}
    outcome = modelfmt_cli(
        "diff",
        container(tmp_path / "a", Model(name="net"), weights={"net": old}, program=bytes(2048)),
        container(tmp_path / "b", Model(info={"target": "xh2"}), weights={"main": new}),
    )
    assert outcome.stdout.splitlines() == [
        "Not breaking:",
        "  model net",
        '    info name            "net" -> "main"',
        f"    weights {long}",
        "                         removed",
        *(f"    weights {name}            removed" for name in "abcd"),
        "    weights              also 1 removed, 1 changed and 2 added; see --json",
        "  files kernel.bin size  2.0 KiB -> 7 B (-2.0 KiB)",
        "Not compared:",
        "  model net",
        '    info target          known in NEW only: "xh2"',
        "11 changes, 0 breaking.",
    ]
