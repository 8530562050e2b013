"""The KV cache and the workspace of a GGUF, against what llama.cpp logs, and `--context`."""

import json

import pytest

import modelfmt
from modelfmt.loading import revision
from tests.support import assert_refused, modelfmt_cli, readmodel, report
from tests.vendors import reading
from tests.vendors.builders import gguf as made
from tests.vendors.builders.gguf import build, language_model
from tests.vendors.test_gguf import saved

MIB = 1 << 20
SIZES = (
    "block_count",
    "embedding_length",
    "feed_forward_length",
    "attention__head_count",
    "attention__head_count_kv",
    "attention__key_length",
    "vocab_size",
)


def shaped(architecture, *sizes, **others):
    stated = dict(zip(SIZES, sizes, strict=True))
    stated["attention__value_length"] = stated["attention__key_length"]
    return made.model_keys(architecture, **stated | others)


def window(tokens):
    return {"attention__sliding_window": tokens}


def experts(count, used, width=None):
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width}


def ssm(inner, heads, groups):
    sizes = {"inner_size": inner, "time_step_rank": heads, "group_count": groups}
    return {f"ssm__{key}": n for key, n in (sizes | {"conv_kernel": 4, "state_size": 128}).items()}


LATENT = {
    "attention__value_length": 512,
    "attention__key_length_mla": 192,
    "attention__value_length_mla": 128,
}
PER_LAYER_WINDOWS = {
    "attention__sliding_window_pattern": [layer % 5 < 4 for layer in range(35)],
    "attention__key_length_swa": 256,
    "attention__value_length_swa": 256,
    "attention__shared_kv_layers": 20,
    "embedding_length_per_layer_input": 256,
}
MODELS = {
    "llama 8B": shaped("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "mixtral": shaped("llama", 32, 4096, 14336, 32, 8, 128, 32000, **experts(8, 2)),
    "qwen3 0.6B": shaped("qwen3", 28, 1024, 3072, 16, 8, 128, 151936),
    "qwen3 30B": shaped("qwen3moe", 48, 2048, 6144, 32, 4, 128, 151936, **experts(128, 8, 768)),
    "qwen3.5": shaped(
        "qwen35", 33, 4096, 12288, 16, 4, 256, 248320, **ssm(4096, 32, 16), nextn_predict_layers=1
    ),
    "phi3": shaped("phi3", 32, 3072, 8192, 32, 32, 96, 32064, **window(2047)),
    "gemma2": shaped("gemma2", 42, 3584, 14336, 16, 8, 256, 256000),
    "gemma3": shaped("gemma3", 34, 2560, 10240, 8, 4, 256, 262144, **window(1024)),
    "gemma3n": shaped("gemma3n", 30, 2048, 8192, 8, 2, 256, 262144, **window(512)),
    "gemma4": shaped(
        "gemma4", 35, 1536, 12288, 8, 1, 512, 262144, **window(512), **PER_LAYER_WINDOWS
    ),
    "gpt-oss": shaped(
        "gpt-oss", 24, 2880, 2880, 64, 8, 64, 201088, **window(128), **experts(32, 4, 2880)
    ),
    "llama4": shaped("llama4", 48, 5120, 16384, 40, 8, 128, 202048, **experts(16, 1, 8192)),
    "smallthinker": shaped(
        "smallthinker", 30, 2560, 768, 28, 4, 128, 151936, **window(1), **experts(64, 6, 768)
    ),
    "deepseek3": shaped(
        "deepseek2", 61, 7168, 18432, 128, 1, 576, 129280, **LATENT, **experts(256, 8, 2048)
    ),
    "lfm2": shaped("lfm2", 16, 2048, 8192, 32, [0, 0, 8, 0] * 4, 64, 65536, shortconv__l_cache=3),
    "granite4": shaped(
        "granitehybrid", 20, 2048, 8192, 32, [0, 0, 0, 0, 8] * 4, 64, 100352, **ssm(4096, 64, 1)
    ),
    "nemotron": shaped(
        "nemotron_h",
        8,
        4096,
        [0, 16384] * 4,
        32,
        [0, 0, 8, 0] * 2,
        128,
        131072,
        **ssm(8192, 128, 8),
    ),
    "falcon-h1": shaped("falcon-h1", 24, 2048, 4608, 8, 2, 128, 65536, **ssm(3072, 48, 1)),
}

# The MiB that build 9222 logs for those keys with `-c 32768 -fa on`: the KV cache, the recurrent
# state, and the compute and output buffers together.
LOGGED = {
    "llama 8B": (4096, 0, 266.99),
    "mixtral": (4096, 0, 248.13),
    "qwen3 0.6B": (3584, 0, 301.33),
    "qwen3 30B": (3072, 0, 309.33),
    "qwen3.5": (1024, 50.25, 509.95),
    "phi3": (12288, 0, 126.13),
    "gemma2": (6132, 0, 514.98),
    "gemma3": (814, 0, 523.00),
    "gemma3n": (288, 0, 573.01),
    "gemma4": (204, 0, 599.02),
    "gpt-oss": (786, 0, 404.77),
    "llama4": (2760, 0, 425.40),
    "smallthinker": (710, 0, 312.33),
    "deepseek3": (2196, 0, 445.50),
    "lfm2": (256, 0.19, 136.25),
    "granite4": (256, 32.8, 208.38),
    "nemotron": (256, 8.23, 280.50),
    "falcon-h1": (768, 36.91, 136.25),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_cache_is_what_llama_cpp_logs_and_the_workspace_is_a_little_more(tmp_path, name):
    found = report(saved(tmp_path, build(MODELS[name])), "--all", "--context", "32k")
    (cache, state, buffers), memory = LOGGED[name], found["mem_usage"]
    assert memory["inout"] == found["info"]["kv_cache"]["bytes"] == cache * MIB
    assert sum(memory["workspace"][1:]) / MIB == pytest.approx(state, abs=0.01)
    assert buffers <= memory["workspace"][0] / MIB <= 1.8 * buffers
    assert (memory["basis"]["inout"], memory["basis"]["workspace"]) == ("computed", "estimated")


def test_the_heads_and_their_lengths_have_defaults_and_tokens_are_rounded_up():
    model = reading.model(language_model(attention__head_count_kv=None, context_length=257))
    assert model.mem_usage.inout == 2 * 512 * 4 * (16 + 16) * 2


@pytest.mark.parametrize(
    ("architecture", "pattern", "logged_mib"),
    [
        ("gemma3", 12, 194),
        ("gemma3", [layer > 0 for layer in range(24)], 316),
        ("gemma3", [layer % 3 == 0 for layer in range(24)], 316),
        ("gpt-oss", [layer > 0 for layer in range(24)], 804),
        ("step35", [layer > 0 for layer in range(24)], 133),
    ],
)
def test_a_stated_pattern_counts_only_where_llama_cpp_reads_it(architecture, pattern, logged_mib):
    stated = {"context_length": 32768, "attention__sliding_window_pattern": pattern, **window(1024)}
    data = build(shaped(architecture, 24, 1024, 2048, 8, 4, 128, 32000, **stated))
    assert reading.model(data).mem_usage.inout == logged_mib * MIB


@pytest.mark.parametrize(
    "data",
    [
        build({}, made.WEIGHTS),
        language_model("bert"),
        language_model(attention__causal=False),
        language_model("novel", ssm__state_size=16),
        language_model("t5"),
        language_model(attention__head_count_kv=0),
        language_model(block_count=None),
        language_model(block_count=1 << 30),
        language_model(embedding_length="wide"),
        language_model(attention__head_count=0),
        language_model(attention__head_count_kv=[2, 2, 2]),
    ],
    ids=range(11),
)
def test_without_a_cache_that_we_understand_there_is_no_figure(data):
    model = reading.model(data)
    assert "kv_cache" not in model.info
    assert (model.mem_usage.inout, model.mem_usage.workspace) == (None, None)
    assert modelfmt.fit(data, memory="1TiB").fits is None


def test_an_unknown_architecture_has_an_upper_bound_that_never_decides_against_it():
    data = language_model("novel", **window(16))
    model = reading.model(data)
    assert (model.mem_usage.inout, model.mem_usage.basis["inout"]) == (256 * 1024, "estimated")
    assert model.info["kv_cache"]["is_upper_bound"]
    verdicts = [modelfmt.fit(data, memory=n, parts="weights,inout") for n in (1000, 9000, MIB)]
    assert [verdict.fits for verdict in verdicts] == [False, None, True]
    assert "upper bound" in verdicts[1].problems[0]
    verdict = modelfmt.fit(data, memory="1GiB")
    assert verdict.fits
    assert any("its architecture is unknown" in line for line in verdict.assumptions)


def test_an_unknown_architecture_does_not_pass_on_the_workspace_of_a_known_one():
    sizes = {"attention__head_count": 4, "context_length": 32768}
    known, novel = (language_model(name, **sizes) for name in ("llama", "novel"))
    needed = reading.model(known).mem_usage.total
    scores = 32768 * 512 * 4 * 4
    assert reading.model(novel).mem_usage.total == needed + scores
    assert [modelfmt.fit(novel, memory=needed + more).fits for more in (0, scores)] == [None, True]


@pytest.mark.parametrize("pattern", [[True, True, False], 3, 0])
def test_the_upper_bound_holds_if_the_engine_ignores_a_pattern(pattern):
    sizes = {"block_count": 3, "attention__sliding_window_pattern": pattern, **window(100)}
    assert reading.model(language_model("novel", **sizes)).mem_usage.inout == 3 * 1024 * 128


def test_check_says_that_it_judged_an_unknown_architecture(tmp_path):
    (policy := tmp_path / "policy.json").write_text(json.dumps({"max_memory": "1GiB"}))
    path = saved(tmp_path, language_model("novel"))
    outcome = modelfmt_cli("check", path, "--policy", policy, "--context", "512")
    assert (outcome.code, "its architecture is unknown" in outcome.stderr) == (0, True)


def test_a_vocabulary_that_is_not_stated_is_bounded_by_the_matrices():
    weights = [made.Stored("head", (4, 5000)), made.Stored("vector", (9000,))]
    unstated, stated = (build(made.model_keys(vocab_size=size), weights) for size in (None, 5000))
    assert reading.model(unstated).mem_usage == reading.model(stated).mem_usage
    assert [modelfmt.fit(unstated, memory=size).fits for size in ("1MiB", "1GiB")] == [False, True]


def test_the_cache_needs_no_count_of_the_heads_of_queries():
    lengths = {"attention__key_length": 8, "attention__value_length": 4}
    model = reading.model(language_model(attention__head_count=None, **lengths))
    assert model.mem_usage.inout == 2 * 1024 * 2 * (8 + 4) * 2


def test_without_the_size_of_its_state_a_hybrid_has_a_cache_but_no_workspace(tmp_path):
    path = saved(tmp_path, language_model("lfm2", attention__head_count_kv=[0, 2]))
    found = report(path, "--all", "--context", "512")
    assert found["info"]["kv_cache"]["state_bytes"] is None
    assert (found["mem_usage"]["inout"], found["mem_usage"]["workspace"]) == (512 * 128, None)
    assert [modelfmt.fit(path, memory=size).fits for size in ("64KiB", "1TiB")] == [False, None]


def test_without_a_context_length_the_flag_is_asked_for(tmp_path):
    path = saved(tmp_path, language_model(context_length=None))
    outcome = modelfmt_cli("fit", path, "--memory", "1GiB")
    assert (outcome.code, "use --context N" in outcome.stdout) == (1, True)
    assert modelfmt_cli("fit", path, "--memory", "1GiB", "--context", "4k").code == 0


def test_fit_and_check_answer_for_a_context_and_say_which(tmp_path):
    path = saved(tmp_path, build(MODELS["llama 8B"] | {"llama.context_length": 131072}))
    (tmp_path / "policy.json").write_text(json.dumps({"max_memory": "8GiB"}))
    for command in (["fit", "--memory", "8GiB"], ["check", "--policy", tmp_path / "policy.json"]):
        assert modelfmt_cli(*command, path, "--context", "32768").code == 0
        outcome = modelfmt_cli(*command, path, "--json")
        assert outcome.code == 1
        assert "over the limit" in outcome.stdout
        assert "131,072 tokens, the file's context length" in outcome.stdout


def test_a_container_and_a_saved_report_are_sized_again_as_the_file_is(tmp_path):
    path = saved(tmp_path, made.samples()["hybrid"])
    assert modelfmt_cli("pack", path, "-o", tmp_path / "m", "--context", 300).code == 0
    (tmp_path / "r.json").write_text(readmodel(path, "--all", "--context", 700).stdout)
    assert report(tmp_path / "m")["info"]["kv_cache"]["context"] == 300
    for context in (1, 1024, 5000):
        outcomes = [
            readmodel(each, "--info", "--mem_usage", "--context", context)
            for each in (path, tmp_path / "m", tmp_path / "r.json")
        ]
        assert outcomes[0].json == outcomes[1].json == outcomes[2].json
        memory = outcomes[0].json["mem_usage"]
        assert memory["total"] == memory["weights"] + memory["inout"] + sum(memory["workspace"])
        for outcome in outcomes:
            assert ("beyond the 1,024 tokens" in outcome.stderr) == (context > 1024)


def test_what_a_spec_adds_to_the_memory_stays_for_another_context(tmp_path):
    path = saved(tmp_path, language_model())
    before, after = (report(path, "--mem_usage", "--context", n)["mem_usage"] for n in (1024, 256))
    more = {"inout": before["inout"] + 5, "workspace": [before["workspace"][0] + 70]}
    spec = {"mem_usage": more | {"total": before["total"] + 975}}
    with pytest.warns(match="the spec wins"):
        modelfmt.pack(path, tmp_path / "m", spec=spec)
    found = report(tmp_path / "m", "--mem_usage", "--context", 256)["mem_usage"]
    assert (found["inout"], found["workspace"]) == (after["inout"] + 5, [*after["workspace"], 70])
    assert found["total"] == after["total"] + 975


def test_among_several_files_one_must_have_a_cache(tmp_path):
    model = saved(tmp_path, language_model())
    other = saved(tmp_path, made.houmo(), "houmo.gguf")
    for files in ([model, other], [other, model]):
        outcome = modelfmt_cli("fit", *files, "--context", 256, "--json")
        assert outcome.json["devices"][0]["unshared"]["at_least"] > 256 * 256
        assert readmodel(*files, "--context", 256).code == 0
    assert_refused(modelfmt_cli("fit", other, other, "--context", 256), "no model", code=2)


@pytest.mark.parametrize("value", ["int8", {"groups": 1}, {"size": 3}, []])
def test_a_specs_own_kv_cache_key_is_only_a_fact(tmp_path, value):
    modelfmt.pack([], tmp_path / "m", spec={"info": {"kv_cache": value}, "mem_usage": {"total": 9}})
    assert modelfmt.fit(tmp_path / "m", memory=9).fits
    assert "kv_cache" in readmodel(tmp_path / "m", "--pretty").stdout


def test_models_that_run_in_turn_do_not_share_their_recurrent_state():
    data = made.samples()["hybrid"]
    buffers, state = reading.model(data).mem_usage.workspace
    assert modelfmt.fit([data, data]).devices[0].shared.workspace == buffers + 2 * state


@pytest.mark.filterwarnings("ignore:.*the spec wins")
@pytest.mark.parametrize(
    ("sample", "spec"), [("llama", None), ("houmo", None), ("llama", {"info": {"target": "cpu"}})]
)
def test_a_packed_program_is_not_unpacked_for_its_operators(tmp_path, monkeypatch, sample, spec):
    path = saved(tmp_path, made.samples()[sample])
    modelfmt.pack(path, tmp_path / "m", spec=spec, compress=True)
    monkeypatch.setattr(revision, "open_program", lambda *_: pytest.fail("it was read again"))
    assert (
        modelfmt.fit(tmp_path / "m").devices[0].unshared == modelfmt.fit(path).devices[0].unshared
    )
    modelfmt.pack(tmp_path / "m", tmp_path / "again")


def test_a_program_that_was_only_wrapped_gains_its_parameters_when_packed_again(tmp_path):
    with modelfmt.Writer(tmp_path / "old") as writer:
        writer.add(modelfmt.Model(), files={"program": saved(tmp_path, language_model())})
    modelfmt.pack(tmp_path / "old", tmp_path / "new")
    assert "compute" not in report(tmp_path / "old", "--all")
    assert report(tmp_path / "new", "--all")["compute"]["parameters"] == 32 * 64 + 64
