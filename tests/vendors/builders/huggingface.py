"""Small folders in Hugging Face's layout, as `{file name: bytes}`."""

import json

import numpy as np
from safetensors.numpy import save

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "torch_dtype": "float16",
}
EMBEDDING = np.arange(32, dtype=np.float16).reshape(4, 8)
WEIGHTS = {
    "model.embed_tokens.weight": EMBEDDING,
    "model.norm.weight": np.ones(8, np.float16),
}


def single(config=LLAMA, weights=WEIGHTS):
    return {
        "config.json": json.dumps(config).encode(),
        "model.safetensors": save(weights),
        "tokenizer.json": b'{"version": "1.0", "model": "none at all"}',
    }


def sharded(config=LLAMA):
    shards = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate(WEIGHTS, 1)}
    return {
        "config.json": json.dumps(config).encode(),
        "model.safetensors.index.json": json.dumps({"weight_map": shards}).encode(),
        **{shard: save({name: WEIGHTS[name]}) for name, shard in shards.items()},
    }


def samples():
    return {}


def bundles():
    text_config = {
        **LLAMA,
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 16,
        "per_layer_config": {"1": {"head_dim": 4}},
    }
    nested = {"architectures": ["Gemma4ForConditionalGeneration"], "text_config": text_config}
    tied = {**WEIGHTS, "lm_head.weight": EMBEDDING}
    return {"single": single(weights=tied), "sharded": sharded(nested)}
