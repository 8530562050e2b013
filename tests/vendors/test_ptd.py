"""ExecuTorch's `.ptd` files: alone, and beside the programs that need them."""

import numpy as np
import pytest

import modelfmt
from tests.support import modelfmt_cli, report, shared
from tests.vendors.builders import executorch as pte, ptd
from tests.vendors.builders.flat import scalar
from tests.vendors.reading import model, program, weights
from tests.vendors.test_corpus import listed

EXPECTED = {name: each for name, each in listed("corpus-runtimes").items() if "/ptd/" in name}
MATRIX = [[1, 2, 3], [4, 5, 6]]
each_packing = pytest.mark.parametrize("compress", [False, True])


def arrays(path):
    with modelfmt.open(path) as file:
        return {name: array.tolist() for name, array in file.weights().load().items()}


@each_packing
@pytest.mark.parametrize("name", EXPECTED)
def test_real_files_directly_and_packed(tmp_path, name, compress):
    path, expected = shared(name), EXPECTED[name]
    modelfmt.pack(path, tmp_path / "m", compress=compress, sync=False)
    for found in (report("--all", "--weights", each) for each in (path, tmp_path / "m")):
        assert len(found["weights"]) == expected["weight_count"]
        assert found["mem_usage"]["weights"] == expected["weight_bytes"]
        for weight, wanted in zip(found["weights"], expected["weights"], strict=True):
            order = wanted.get("dim_order", [])
            assert all(weight[key] == wanted[key] for key in wanted.keys() - {"dim_order"})
            if order != sorted(order):
                assert np.argsort(weight["stride"])[::-1].tolist() == order
    assert arrays(tmp_path / "m") == arrays(path)
    modelfmt.extract(tmp_path / "m", tmp_path / "back")
    assert (tmp_path / "back" / path.name).read_bytes() == path.read_bytes()


def test_shared_segments_blobs_and_axes_out_of_order():
    assert arrays(ptd.mixed()) == {
        "embed": MATRIX,
        "head": MATRIX,
        "transposed": [[1, 3, 5], [2, 4, 6]],
        "blob": list(b"opaque"),
    }
    assert model(ptd.mixed()).mem_usage.weights == 24 + 24 + 6


def test_the_old_layout():
    expected = {"weight": [[1, 2], [3, 4]], "bias": [5, 6], "blob": list(b"opaque")}
    assert arrays(ptd.old_layout()) == expected


def test_parameters_are_counted_once_and_are_unknown_beside_a_blob():
    def parameters(data):
        return program(data).submodels[0].computation.compute.parameters

    entries = [ptd.entry("a", 0, [6]), ptd.entry("b", 0, [6]), ptd.entry("i", 1, [3], ptd.INT64)]
    assert parameters(ptd.file(entries, [ptd.VALUES] * 2)) == 6
    assert parameters(ptd.mixed()) is None


def test_a_type_of_unknown_width_has_its_segment_only_if_that_is_its_own():
    new = ptd.file([ptd.entry("w", 0, [4], ptd.QUINT4X2)], [b"ab"])
    old = ptd.file([], [b"ab"], old_tensors=[ptd.old_tensor("w", [4], 0, ptd.QUINT4X2)])
    assert (weights(new), weights(old)) == ({"w": b"ab"}, {"w": None})


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (ptd.holding("w", shape=[7]), "larger than its data"),
        (ptd.holding("w", shape=[-1]), "no plausible shape"),
        (ptd.file([ptd.entry("w", 1)], [b"a"]), "entry 1 of a list of 1"),
        (ptd.file([ptd.entry("w", 0), ptd.entry("w", 1)], [b"a", b"b"]), "have the key 'w'"),
        (ptd.file([ptd.entry("w", 0, [2, 3], order=[1, 1])], [ptd.VALUES]), "dimension order"),
        (ptd.file([], [ptd.VALUES], old_tensors=[ptd.old_tensor("w", [6], 4)]), "larger than"),
        (ptd.file([], [], version=1), "has version 1"),
        (ptd.mixed().replace(b"FH01", b"FH02"), "its header"),
        (ptd.mixed()[:-1], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_are_named(data, cause):
    with pytest.raises(modelfmt.ModelError, match=cause):
        modelfmt.open(data)


# Beside a program


def needing(*keys):
    return pte.file([pte.simple(others=[pte.constant([2, 3], name=key) for key in keys])])


def write_pair(folder, program, data):
    (folder / "m.pte").write_bytes(program)
    (folder / "m.ptd").write_bytes(data)
    return folder / "m.pte", folder / "m.ptd"


MUTABLE = pte.tensor([2, 3], slots={9: {1: "w", 2: scalar("b", 1)}})
NEEDING_W = {
    "constant": needing("w"),
    "mutable": pte.file([pte.simple(others=[MUTABLE])]),
    "delegate": pte.with_xnnpack("w", holds_w=False),
}


@each_packing
@pytest.mark.parametrize("kind", NEEDING_W)
def test_a_program_takes_its_weights_from_the_ptd_of_its_name(tmp_path, kind, compress):
    path, data = write_pair(tmp_path, NEEDING_W[kind], ptd.holding("unused", "w"))
    for attach in ([], [data]):
        with pytest.warns(modelfmt.ModelWarning, match="'m.ptd' is assumed to be it$"):
            packed = modelfmt.pack(path, tmp_path / "m", attach=attach, compress=compress)
        assert packed.files == ("m.pte", "m.ptd")
        assert arrays(tmp_path / "m") == {"w": MATRIX}
        assert report("--mem_usage", tmp_path / "m")["mem_usage"]["weights"] == 24
    modelfmt.extract(tmp_path / "m", tmp_path / "back")
    assert (tmp_path / "back/m.ptd").read_bytes() == data.read_bytes()


@pytest.mark.filterwarnings("ignore:.*is assumed to be it")
def test_both_files_may_be_given_to_pack(tmp_path):
    path, data = write_pair(tmp_path, needing("w"), ptd.holding("w"))
    for inputs in ([path, data], [data, path]):
        packed = modelfmt.pack(inputs, tmp_path / "m")
        assert (packed.models, packed.files) == (("forward",), ("m.pte", "m.ptd"))
    wrapped = modelfmt.Part(file=data, spec={"info": {"name": "weights"}})  # as release 1.0 needed
    assert modelfmt.pack([path, wrapped], tmp_path / "m").models == ("forward", "weights")
    assert modelfmt.verify(tmp_path / "m").ok


@pytest.mark.parametrize(
    ("data", "finding"),
    [
        (ptd.holding("other"), "'m.ptd' is not it, since it has none of their keys"),
        (ptd.holding("w", shape=[3, 2]), "'m.ptd' is not it, since its 'w' has another type"),
        (b"some notes of the same name", "that file is neither checked nor packed"),
        (ptd.file([], [], version=1), "that file is neither checked nor packed"),
    ],
    ids=["keys", "shape", "text", "version"],
)
def test_a_ptd_that_does_not_fit_is_packed_only_if_it_is_attached(tmp_path, data, finding):
    path, data = write_pair(tmp_path, needing("w"), data)
    with pytest.warns(modelfmt.ModelWarning, match=finding):
        assert modelfmt.pack(path, tmp_path / "m").files == ("m.pte",)
    with pytest.warns(modelfmt.ModelWarning, match=finding):
        modelfmt.pack(path, tmp_path / "m", attach=data)
    found = report("--all", "--weights", tmp_path / "m")
    assert [file["role"] for file in found["files"]] == ["program", "other"]
    assert found["weights"][0]["offset"] is None


@pytest.mark.filterwarnings("ignore:.*is assumed to be it")
@pytest.mark.parametrize("size", [None, -1], ids=["fitting", "truncated"])
def test_an_attachment_wins_over_the_ptd_beside_the_program(tmp_path, size):
    path, _ = write_pair(tmp_path, needing("w"), ptd.holding("w")[:size])
    (tmp_path / "other").mkdir()
    _, attached = write_pair(tmp_path / "other", b"", ptd.holding("first", "w"))
    with pytest.warns(modelfmt.ModelWarning, match="is packed in place of"):
        modelfmt.pack(path, tmp_path / "m", attach=attached)
    with modelfmt.open(tmp_path / "m") as file:
        assert file.files()["m.ptd"].read() == attached.read_bytes()
    assert arrays(tmp_path / "m") == {"w": MATRIX}


@pytest.mark.filterwarnings("ignore:.*is assumed to be it")
def test_programs_of_one_name_keep_their_own_ptd(tmp_path):
    pairs = {}
    for name in "abc":
        (tmp_path / name).mkdir()
        pairs[name] = write_pair(tmp_path / name, needing("w"), ptd.holding(name, "w"))
    parts = [modelfmt.Part(file=pairs[name][0], name=name) for name in "ab"]
    modelfmt.pack(parts, tmp_path / "m", attach=pairs["c"][1])
    with modelfmt.open(tmp_path / "m") as file:
        for name, stored in {"a": "a/m.ptd", "b": "b/m.ptd", "c": "m.ptd"}.items():
            assert file.files()[stored].read() == pairs[name][1].read_bytes()


def test_a_container_of_release_1_0_is_not_told_to_attach_its_ptd(tmp_path):
    path, data = write_pair(tmp_path, needing("w"), ptd.holding("w"))
    with modelfmt.Writer(old := tmp_path / "old", sync=False) as writer:
        writer.add(model(path.read_bytes()), files={path.name: path})
        writer.attach(data.name, data)
    for command in (["diff", old, old], ["pack", old, "-o", tmp_path / "new"], ["fit", old]):
        assert modelfmt_cli(*command).stderr == ""


def test_keys_that_the_ptd_lacks_are_named(tmp_path):
    path, _ = write_pair(tmp_path, needing("w", "lora"), ptd.holding("w"))
    with pytest.warns(modelfmt.ModelWarning, match="assumed to be it, but lacks 'lora'"):
        modelfmt.pack(path, tmp_path / "m")
    found = report("--weights", tmp_path / "m")["weights"]
    assert [weight["offset"] is None for weight in found] == [False, True]


def test_a_getters_constant_needs_a_ptd_too():
    assert "neither checked nor packed" in program(pte.with_getters()).warnings[0]


@pytest.mark.parametrize("size", [20, -1])
def test_a_truncated_ptd_fails_its_program(tmp_path, size):
    path, _ = write_pair(tmp_path, needing("w"), ptd.holding("w")[:size])
    (problem,) = modelfmt.verify(path).problems
    assert "truncated" in problem
    assert "m.ptd" in problem


@pytest.mark.parametrize("name", ["linear", "data_map"])
def test_real_pairs(tmp_path, name):
    with pytest.warns(modelfmt.ModelWarning, match="is assumed to be it$"):
        modelfmt.pack(shared(f"corpus-runtimes/ptd/{name}.pte"), tmp_path / "m")
    assert arrays(tmp_path / "m") == arrays(shared(f"corpus-runtimes/ptd/{name}.ptd"))
