"""A model's folder as Hugging Face lays it out: what is read from it, and what is packed."""

import hashlib
import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

import modelfmt
from tests.support import assert_refused, modelfmt_cli, readmodel, report
from tests.vendors.builders.huggingface import EMBEDDING, LLAMA, WEIGHTS, sharded, single

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def contents(folder):
    paths = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def cache_of(tmp_path, config, weights=WEIGHTS):
    return report(write(tmp_path, single(config, weights)))["info"].get("kv_cache")


@pytest.mark.parametrize("files", [single(), sharded()], ids=["single", "sharded"])
@pytest.mark.parametrize("compress", [False, True])
def test_a_folder_is_described_and_comes_back_from_a_container(tmp_path, files, compress):
    folder = write(tmp_path / "hf", files)
    packed = modelfmt.pack(folder, tmp_path / "m.bin", compress=compress).file
    for path in (folder, packed):
        found = report(path, "--all", "--context", "1k")
        assert found["info"]["architecture"] == "LlamaForCausalLM"
        assert found["compute"]["parameters"] == 40
        # Two layers keep a key and a value for each of two heads, in two elements of two bytes.
        assert (found["mem_usage"]["weights"], found["mem_usage"]["inout"]) == (80, 1024 * 32)
        assert report(path)["info"]["kv_cache"]["context_from"] == "max_position_embeddings"
        with modelfmt.open(path) as file:
            assert np.array_equal(file.weights()["model.embed_tokens.weight"], EMBEDDING)
    assert modelfmt.diff(folder, packed).changes == ()
    modelfmt.extract(packed, tmp_path / "back")
    assert contents(tmp_path / "back") == files


def test_its_files_by_themselves_read_as_before(tmp_path):
    write(tmp_path, single())
    assert report(tmp_path / "model.safetensors")["info"]["format"] == "safetensors"
    assert_refused(readmodel(tmp_path / "config.json"), "this JSON is not a report")


def test_pack_takes_what_is_loaded_and_names_the_rest(tmp_path):
    module = {"2_Dense/config.json": b"{}", "2_Dense/model.safetensors": save({"w": np.ones(3)})}
    taken = single() | module
    for name in ("1_Pooling/config.json", "spiece.model", "modeling_x.py", "LICENSE", "README.md"):
        taken[name] = b"{}"
    silent = [".git/config", ".cache/huggingface/x.json", "__pycache__/x.pyc", ".env"]
    named = ["checkpoint-5/model.safetensors", "onnx/model.onnx", "optimizer.pt"]
    named += ["pytorch_model.bin", "2_Dense/pytorch_model.bin"]
    folder = write(tmp_path / "hf", taken | dict.fromkeys(silent + named, b"other"))
    for _ in range(2):  # The second time, the output lies in the folder.
        outcome = modelfmt_cli("pack", folder, "-o", folder / "model.bin")
        left_out = "optimizer.pt, pytorch_model.bin, 2_Dense/pytorch_model.bin, checkpoint-5/"
        assert outcome.code == 0
        assert f"left out {left_out} and onnx/; --attach" in outcome.stderr
    modelfmt.extract(folder / "model.bin", tmp_path / "back")
    assert contents(tmp_path / "back") == taken
    assert report(folder, "--operators")["compute"]["parameters"] == 43
    assert "part of this model: model.bin, optimizer.pt" in modelfmt.verify(folder).warnings[0]


def test_two_folders_are_packed_under_their_whole_names(tmp_path):
    folders = [write(tmp_path / "x-1.5", single()), write(tmp_path / "x-1.7", sharded({}))]
    packed = modelfmt.pack(folders, tmp_path / "m.bin")
    assert packed.models == ("x-1.5", "x-1.7")
    assert "x-1.7/config.json" in packed.files


def hub_snapshot(root, files):
    """Lay files out as the hub's cache does. Weights lie in the store that repositories share."""
    snapshot, blobs = root / "models--a--b/snapshots/rev", root / "models--a--b/blobs"
    write(root, {"blobs/.huggingface-shared-blobs": b"1"})
    for name, data in files.items():
        digest = hashlib.sha256(data).hexdigest()
        for folder in (blobs, (snapshot / name).parent):
            folder.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            write(root, {f"blobs/{digest[:2]}/{digest}": data})
            (blobs / digest).symlink_to(f"../../blobs/{digest[:2]}/{digest}")
        else:
            (blobs / digest).write_bytes(data)
        (snapshot / name).symlink_to("../" * (2 + name.count("/")) + f"blobs/{digest}")
    return snapshot


def test_links_into_the_hubs_cache_are_followed(tmp_path):
    files = sharded() | {"1_Pooling/config.json": b"{}", "vocab.txt": b"a\n"}
    snapshot = hub_snapshot(tmp_path / "hub", files)
    modelfmt.extract(modelfmt.pack(snapshot, tmp_path / "m.bin").file, tmp_path / "back")
    assert contents(tmp_path / "back") == files
    assert [file.file for file in modelfmt.check(tmp_path / "hub").files] == [str(snapshot)]
    (snapshot / "vocab.txt").resolve().unlink()
    with pytest.warns(modelfmt.ModelWarning):
        assert modelfmt.verify(snapshot).problems == ("its data file 'vocab.txt' is missing",)


def test_any_other_link_out_of_the_folder_is_not_followed(tmp_path):
    folder = write(tmp_path / "hf", single())
    write(tmp_path, {"private": b"words", "weights": save(WEIGHTS)})
    (folder / "vocab.txt").symlink_to(tmp_path / "private")
    with pytest.warns(modelfmt.ModelWarning, match=r"left out vocab\.txt"):
        assert set(modelfmt.pack(folder, tmp_path / "m.bin").files) == set(single())
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").symlink_to(tmp_path / "weights")
    assert_refused(readmodel(folder), "leaves the model's folder")


@pytest.mark.parametrize(
    ("files", "name", "data", "words"),
    [
        (single(), "config.json", b"", "config.json: Hugging Face file is damaged: truncated"),
        (single(), "config.json", b"[]", "not a JSON object"),
        (single(), "model.safetensors", LFS_POINTER, "git lfs pull"),
        (single(), "model.safetensors", b"", "does not start with a header"),
        (single(), "tokenizer.model", LFS_POINTER, "git lfs pull"),
        (sharded(), "model-00002-of-00002.safetensors", None, "model-00002-of-00002.safetensors"),
        (sharded(), "model.safetensors.index.json", None, "index.json, is missing"),
        (sharded(), "model.safetensors.index.json", b"{}", "no weight_map"),
        (sharded(), "model.safetensors.index.json", b'{"weight_map": {}}', "lists no weights"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, files, name, data, words):
    write(tmp_path, files | {name: data or b""})
    if data is None:
        (tmp_path / name).unlink()
    assert_refused(readmodel(tmp_path), words)
    assert not modelfmt.check(tmp_path)


def test_pickled_weights_are_refused(tmp_path):
    folder = write(tmp_path / "hf", {"config.json": b"{}", "pytorch_model.bin": pickle.dumps({})})
    for outcome in (readmodel(folder), modelfmt_cli("pack", folder, "-o", tmp_path / "m.bin")):
        assert_refused(outcome, "pytorch_model.bin", "save the weights as safetensors")


def test_a_report_is_not_saved_over_a_file_of_the_model(tmp_path, monkeypatch):
    folder = write(tmp_path / "hf", single())
    assert_refused(readmodel(folder, "--save_json", folder / "config.json"), "being read", code=2)
    monkeypatch.chdir(tmp_path)
    assert readmodel("hf/", "--save_json").code == 0
    assert report("hf.json", "--context", "2")["info"]["kv_cache"]["bytes"] == 64


@pytest.mark.parametrize(
    ("config", "weights", "parameters"),
    [
        ({}, {"lm_head.weight": EMBEDDING}, 40),
        ({}, {"lm_head.weight": -EMBEDDING}, 72),
        ({"tie_word_embeddings": False}, {"lm_head.weight": EMBEDDING}, 72),
        ({}, {"h.0.attn.bias": np.ones((1, 1, 4, 4)), "h.0.attn.c_attn.bias": np.ones(3)}, 43),
        ({}, {"bn.running_var": np.ones(3), "embeddings.position_ids": np.arange(5)}, 40),
        ({}, {"q_proj.qweight": np.ones((1, 8), np.int32)}, None),
        ({"quantization": {"bits": 4}}, {"q_proj.weight": np.ones((8, 1), np.uint32)}, None),
        ({"quantization_config": {"quant_method": "awq"}}, {}, None),
    ],
)
def test_only_what_is_learned_counts_and_packed_weights_are_unknown(
    tmp_path, config, weights, parameters
):
    folder = write(tmp_path / "hf", single(LLAMA | config, WEIGHTS | weights))
    for path in (folder, modelfmt.pack(folder, tmp_path / "m.bin").file):
        assert report(path, "--operators")["compute"]["parameters"] == parameters
        assert modelfmt.check(path, policy={"max_parameters": 99}).ok == (parameters is not None)


@pytest.mark.parametrize(
    ("changes", "windows", "is_upper_bound"),
    [
        ({"model_type": "mistral", "sliding_window": 8}, {8: 6}, False),
        ({"model_type": "mistral", "sliding_window": None}, {None: 6}, False),
        ({"model_type": "gemma2", "sliding_window": 8}, {8: 3, None: 3}, False),
        ({"model_type": "gemma3_text", "sliding_window": 8}, {8: 5, None: 1}, False),
        (
            {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False},
            {None: 6},
            False,
        ),
        ({"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": True}, {None: 6}, True),
        ({"model_type": "new", "sliding_window": 8}, {None: 6}, True),
    ],
)
def test_windows_in_configs_without_layer_types(tmp_path, changes, windows, is_upper_bound):
    cache = cache_of(tmp_path, LLAMA | {"num_hidden_layers": 6} | changes)
    assert {group["max_tokens"]: group["layers"] for group in cache["groups"]} == windows
    assert cache["is_upper_bound"] == is_upper_bound


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "bert", "architectures": ["BertForMaskedLM"]},
        {"architectures": ["LlamaForSequenceClassification"]},
        {"architectures": ["CLIPModel"], "text_config": LLAMA},
        {"model_type": "new", "mamba_d_state": 16},
        {"layer_types": ["full_attention", "new_attention"]},
        {"model_type": "qwen2", "num_hidden_layers": None},
        {"num_hidden_layers": 10**9},
        {"head_dim": 2**62},
        {"hidden_size": 2},
    ],
)
def test_a_cache_that_is_not_understood_has_no_figure(tmp_path, changes):
    assert cache_of(tmp_path, LLAMA | changes) is None


MINIMAL = {key: value for key, value in LLAMA.items() if isinstance(value, int)}


@pytest.mark.parametrize(
    ("changes", "is_upper_bound"),
    [
        ({}, True),
        ({"model_type": "llama"}, False),
        ({"text_config": MINIMAL | {"model_type": "llama"}}, False),
        ({"model_type": "new", "torch_dtype": "bfloat16", "output_hidden_states": True}, True),
        ({"architectures": ["NewModel"], "transformers_version": "5.0"}, True),
        ({"num_key_value_heads": None, "num_attention_heads": 2, "hidden_size": 4}, True),
    ],
)
def test_a_minimal_config_gives_the_usual_formula(tmp_path, changes, is_upper_bound):
    cache = cache_of(tmp_path, MINIMAL | changes)
    # Keys and values, 2 layers, 2 heads of 2 elements, 64 tokens and 2 bytes.
    assert (cache["bytes"], cache["is_upper_bound"]) == (2 * 2 * 2 * 2 * 64 * 2, is_upper_bound)


def test_a_cache_of_unknown_type_is_bounded_by_float32(tmp_path):
    cache = cache_of(tmp_path, MINIMAL | {"model_type": "llama"}, {"w": np.ones(4, np.int8)})
    assert (cache["bytes"], cache["dtype"], cache["is_upper_bound"]) == (4096, "FLOAT32", True)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "bert"},
        {"patch_size": 16},
        {"architectures": ["NewForMaskedLM"]},
        {"num_key_value_heads": None, "transformers_version": "5.0"},
        {"num_hidden_layers": None},
    ],
)
def test_what_may_be_an_encoder_has_no_cache_and_no_warning(tmp_path, changes):
    outcome = readmodel(write(tmp_path, single(MINIMAL | changes)))
    assert (outcome.stderr, outcome.json["info"].get("kv_cache")) == ("", None)


def test_fit_says_how_to_judge_a_folder_whose_engine_is_unknown(tmp_path):
    folder = write(tmp_path, single(LLAMA, WEIGHTS))
    assert "use --parts weights,inout" in modelfmt.fit(folder, memory="1GiB").problems[0]
    assert modelfmt.fit(folder, memory="1GiB", parts="weights,inout").fits


def test_a_state_space_model_needs_no_context(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "expand": 2, "state_size": 3}
    write(tmp_path, single({"model_type": "mamba", "conv_kernel": 4, **sizes}))
    # Each layer has 16 channels, with a window of 4 float16 and a state of 3 float32.
    assert report(tmp_path, "--mem_usage")["mem_usage"]["inout"] == 2 * 16 * (4 * 2 + 3 * 4)


def test_a_size_that_cannot_be_used_is_named(tmp_path):
    outcome = readmodel(write(tmp_path, single(LLAMA | {"hidden_size": "8"})))
    assert "KV cache is unknown; hidden_size: expected a whole number" in outcome.stderr
    assert (outcome.code, "kv_cache" in outcome.json["info"]) == (0, False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_a_config_reads_however_it_was_saved(tmp_path, encoding):
    config = json.dumps(LLAMA | {"note": "模型的说明", "limit": float("inf")}, ensure_ascii=False)
    write(tmp_path, single() | {"config.json": config.encode(encoding)})
    assert report(tmp_path)["info"]["kv_cache"]["bytes"] == 64 * 32


def test_a_config_that_contradicts_the_weights_gives_no_figure(tmp_path):
    name = "model.layers.0.self_attn.k_proj.weight"
    assert cache_of(tmp_path, LLAMA, {name: np.ones((4, 8))})["bytes"] == 64 * 32
    assert cache_of(tmp_path, LLAMA, {name: np.ones((6, 8))}) is None


SIZES = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 4, "pad_token_id": 0}
GQA = SIZES | {"intermediate_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
SLIDING = GQA | {"head_dim": 8, "sliding_window": 4, "sliding_window_pattern": 2}
BART = {"vocab_size": 16, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 1}
BART |= {
    f"{half}_{size}": 2
    for half in ("encoder", "decoder")
    for size in ("layers", "attention_heads", "ffn_dim")
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
ARCHITECTURES = {
    "LlamaForCausalLM": GQA | {"head_dim": 6, "tie_word_embeddings": True},
    "GPT2LMHeadModel": {"vocab_size": 16, "n_embd": 16, "n_layer": 2, "n_head": 2},
    "Gemma3ForConditionalGeneration": {"text_config": SLIDING, "vision_config": VISION},
    "DeepseekV3ForCausalLM": GQA
    | {"num_key_value_heads": 4, "first_k_dense_replace": 4, "q_lora_rank": 4, "kv_lora_rank": 6},
    "Mamba2ForCausalLM": SIZES | {"num_heads": 4, "head_dim": 8, "n_groups": 2, "chunk_size": 4},
    "Lfm2ForCausalLM": GQA | {"full_attn_idxs": [1]},
    "T5ForConditionalGeneration": BART | {"d_kv": 6, "d_ff": 8, "num_layers": 2},
    "BartForConditionalGeneration": BART,
    "WhisperForConditionalGeneration": BART | {"num_mel_bins": 4, "max_source_positions": 5},
}


def held_bytes(cache):
    """Return the bytes in a cache of transformers, with the newest token of a sliding window."""
    if hasattr(cache, "cross_attention_cache"):
        return held_bytes(cache.self_attention_cache) + held_bytes(cache.cross_attention_cache)
    total = 0
    for layer in cache.layers:
        if hasattr(layer, "conv_states"):
            states = [*layer.conv_states.values(), *layer.recurrent_states.values()]
            total += sum(state.nbytes for state in states if state is not None)
        else:
            tokens = layer.keys.shape[-2]
            token_bytes = (layer.keys.nbytes + layer.values.nbytes) // tokens
            total += token_bytes * (tokens + layer.is_sliding)
    return total


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_transformers_agrees_and_loads_what_was_extracted(tmp_path, architecture):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    torch.manual_seed(0)
    model_class = getattr(transformers, architecture)
    made = model_class(model_class.config_class(**ARCHITECTURES[architecture]))
    made.to(torch.bfloat16).save_pretrained(tmp_path / "hf", max_shard_size="8KB")
    modelfmt.extract(modelfmt.pack(tmp_path / "hf", tmp_path / "m.bin").file, tmp_path / "back")
    assert contents(tmp_path / "back") == contents(tmp_path / "hf")

    model = model_class.from_pretrained(tmp_path / "back")
    tokens = torch.ones(1, 9, dtype=torch.long)
    inputs = {"input_ids": tokens}
    if architecture.startswith("Whisper"):
        inputs = {"input_features": torch.zeros(1, 4, 10, dtype=model.dtype)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    outputs = model(**inputs, use_cache=True).values()
    [cache] = (output for output in outputs if isinstance(output, transformers.Cache))
    found = report(tmp_path / "hf", "--all", "--context", 9)
    assert found["info"]["architecture"] == architecture
    assert found["compute"]["parameters"] == model.num_parameters()
    assert found["mem_usage"]["inout"] == held_bytes(cache)


@pytest.mark.filterwarnings("ignore::modelfmt.ModelWarning")
def test_any_value_of_any_key_gives_a_report(tmp_path):
    rng, outcomes = random.Random(0), set()
    values = [
        None,
        True,
        -1,
        0,
        3,
        2.5,
        2**70,
        "x",
        "\ud800",
        [],
        [[], {}],
        {"1": {"head_dim": []}},
    ]
    model_types = ["llama", "gemma3_text", "deepseek_v3", "mamba2", "lfm2", "qwen3_next", "t5"]
    keys = [*LLAMA, "layer_types", "per_layer_config", "text_config", "num_kv_shared_layers"]
    keys += ["sliding_window", "full_attn_idxs", "quantization_config", "global_head_dim"]
    for _ in range(300):
        changes = {key: rng.choice(values) for key in rng.sample(keys, 2)}
        config = LLAMA | {"model_type": rng.choice(model_types)} | changes
        write(tmp_path, single(config))
        with modelfmt.open(tmp_path) as file:
            json.dumps(modelfmt.to_report(file))
            outcomes.add("kv_cache" in file.model.info)
    assert outcomes == {True, False}


def test_the_views_give_the_folders_size_and_take_no_packed_word_for_a_parameter(tmp_path):
    files = single(LLAMA, {"q_proj.qweight": np.ones((1, 8), np.int32)})
    shown = readmodel(write(tmp_path, files), "--pretty").stdout
    assert f"{sum(map(len, files.values()))} B" in shown
    assert "Elements by dtype" in shown
    assert "Parameters by" not in shown
