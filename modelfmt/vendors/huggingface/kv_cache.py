"""The KV cache that transformers builds for a model, worked out from its `config.json`.

A config does not describe a cache. It holds the arguments of code that we do not have, so a figure
is exact only for a `model_type` that is listed here. Any other that may be a language model gets an
upper bound, unless it has keys that hint at something other than plain attention. It then gets no
figure, and neither does a model whose config lacks a size or contradicts its weights.
"""

from __future__ import annotations

import re
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from modelfmt.errors import SpecError
from modelfmt.limits import MAX_INT64
from modelfmt.model import dtypes
from modelfmt.model.contents import Weight
from modelfmt.model.kv_cache import KVCache, LayerGroup, with_kv_cache
from modelfmt.model.model import Model
from modelfmt.model.values import integer
from modelfmt.wording import shorten

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
LINEAR, CONVOLUTION = "linear_attention", "conv"

# fmt: off
_PLAIN_ATTENTION = {
    "apertus", "arcee", "biogpt", "bitnet", "bloom", "codegen", "cohere", "cohere2", "ernie4_5",
    "ernie4_5_moe", "exaone4", "falcon", "gemma", "gemma2", "gemma3_text", "gemma3n_text",
    "gemma4_text", "glm", "glm4", "glm4_moe", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox",
    "gpt_oss", "gptj", "granite", "granitemoe", "helium", "llama", "llama4_text", "minimax_m2",
    "ministral3", "mistral", "mixtral", "olmo", "olmo2", "olmo3", "olmoe", "opt", "persimmon",
    "phi", "phi3", "phimoe", "qwen2", "qwen2_5_vl", "qwen2_5_vl_text", "qwen2_moe", "qwen2_vl",
    "qwen2_vl_text", "qwen3", "qwen3_moe", "qwen3_vl_moe_text", "qwen3_vl_text", "seed_oss",
    "smollm3", "stablelm", "starcoder2", "xglm",
}
_LATENT_ATTENTION = {"deepseek_v2", "deepseek_v3", "glm4_moe_lite", "minicpm3", "mistral4"}
_STATE_SPACE = {"falcon_mamba", "mamba", "mamba2"}
_DELTA_NET = {"qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"}
_SHORT_CONVOLUTION = {"lfm2", "lfm2_moe"}
_ENCODER_DECODER = {
    "bart", "blenderbot", "m2m_100", "marian", "mbart", "mt5", "pegasus", "t5", "umt5", "whisper",
}
# fmt: on
_KNOWN = (
    _PLAIN_ATTENTION
    | _LATENT_ATTENTION
    | _STATE_SPACE
    | _DELTA_NET
    | _SHORT_CONVOLUTION
    | _ENCODER_DECODER
)

# Configs from before `layer_types` leave it to the code which layers slide.
_ALL_LAYERS_SLIDE = {"mistral", "mixtral", "phi3", "phimoe", "starcoder2"}
_FULL_LAYER_EVERY = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}

# A `text_config` used to be saved without the values that are the defaults of its class.
_LLAMA_7B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_GEMMA_2B = {"num_hidden_layers": 26, "num_key_value_heads": 4, "sliding_window": 4096}
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": _LLAMA_7B,
    "mistral": {**_LLAMA_7B, "num_key_value_heads": 8, "sliding_window": 4096},
    "gemma": {"head_dim": 256},
    "gemma2": {**_GEMMA_2B, "head_dim": 256},
    "gemma3_text": {**_GEMMA_2B, "head_dim": 256},
    "qwen3": {"head_dim": 128},
}

# Each size goes by several names. The first is the usual one.
_LAYERS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers")
_HEADS = ("num_attention_heads", "n_head", "num_heads", "n_heads", "attention_heads")
_WIDTH = ("hidden_size", "n_embd", "n_embed", "d_model")
_CONTEXT = ("max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len")
_TEXT_CONFIG = ("text_config", "llm_config", "language_config")

_UNFAMILIAR_KEY = re.compile(
    r"ssm|mamba|linear_|conv|lru|(?<!hidden_)state|hybrid|block_type|mixer|recurren|loop|cycle|ut_steps"
    r"|cross|encoder|index|compress|lora_rank|prompt|meta_tok|head_size|kv_channels|kv_size"
    r"|_head_dim|(swa|global|sliding)_.*head|num_kv_heads|attn_config"
)
# Found in the `model_type` or the keys of an encoder of text, images or sound.
_ENCODER_HINT = re.compile(
    r"bert|clip|siglip|type_vocab|attention_probs|mask_token|patch|image_size|channels|mel_bins"
)
_SAVED_BY_LIBRARY = ("transformers_version", "_diffusers_version")
_CAUSAL = re.compile(r"ForCausalLM$|LMHeadModel$")
_GENERATES = re.compile(r"ForCausalLM$|ForConditionalGeneration$")
_NAMES_TASK = re.compile(r"For[A-Z]")
_DOES_NOT_GENERATE = re.compile(r"Classification$|QuestionAnswering$|Encoder(Model)?$")
_MAX_LAYERS = 4096
_STATE_ELEMENT_BYTES = 4  # A recurrent state is float32, whatever the model's type is.


def with_cache_of_config(
    model: Model, config: Mapping[str, Any], weights: Sequence[Weight]
) -> Model:
    """Return the model with the cache of its full context, if it has one of a kind that we know.

    Raises:
        SpecError: It should have such a cache, but the config does not give its size.
    """
    nested = next((config[key] for key in _TEXT_CONFIG if isinstance(config.get(key), dict)), None)
    decoder = _Config(nested or config)
    if not _has_cache(model.info.get("architecture") or "", decoder, config, bool(nested)):
        return model
    known_dtype = _cache_dtype([config, decoder.values], weights)
    dtype = known_dtype or "FLOAT32"  # No engine keeps a cache in a wider type.
    if decoder.model_type in _ENCODER_DECODER:
        cache = _encoder_decoder_cache(decoder, dtype)
    else:
        cache = _decoder_cache(decoder, dtype, weights)
    if known_dtype is None:
        cache = cache._replace(is_upper_bound=True)
    origin = decoder.stated(*_CONTEXT)
    context = decoder.size(origin) if origin else None
    if cache.size(context or 1) + (cache.state_bytes or 0) > MAX_INT64:
        raise SpecError("", "its sizes are impossibly large")
    return with_kv_cache(model, cache, context, origin or "")


class _Config:
    """The values of a config. Its methods raise `SpecError` for one that is missing or odd."""

    def __init__(self, *values: Any) -> None:
        """Take some mappings, of which the first that has a key decides."""
        self.model_type = str(ChainMap(*values).get("model_type"))
        self.values: Mapping[str, Any] = ChainMap(*values, _DEFAULTS.get(self.model_type, {}))

    def stated(self, *keys: str) -> str | None:
        """Return the first of these keys that has a value."""
        return next((key for key in keys if self.values.get(key) is not None), None)

    def size(self, *keys: str, default: int | None = None) -> int:
        """Return the positive integer under the first of these keys that has a value."""
        if key := self.stated(*keys):
            return integer(key, self.values[key], 1)
        if default is None:
            raise SpecError(keys[0], "the config does not state it")
        return default

    def layer_count(self, *keys: str) -> int:
        if (count := self.size(*keys)) > _MAX_LAYERS:
            raise SpecError(keys[0], f"expected at most {_MAX_LAYERS}")
        return count

    def of_layers(self, count: int) -> list[_Config]:
        """Return the config of each layer, since `per_layer_config` may change any of its keys."""
        changes = self.values.get("per_layer_config") or {}
        if not isinstance(changes, dict) or not all(isinstance(c, dict) for c in changes.values()):
            raise SpecError("per_layer_config", "expected an object for each layer")
        by_index = {index.lstrip("0") or "0": change for index, change in changes.items()}
        changed = (by_index.get(str(index)) for index in range(count))
        return [_Config(change, self.values) if change else self for change in changed]


def _has_cache(
    architecture: str, decoder: _Config, config: Mapping[str, Any], is_nested: bool
) -> bool:
    """Return whether a model generates token by token, in a way that we can size."""
    values = decoder.values
    if values.get("add_cross_attention") or values.get("use_bidirectional_attention") is True:
        return False
    if is_nested and architecture and not _GENERATES.search(architecture):  # as with CLIP
        return False
    if decoder.model_type in _KNOWN:
        return not _DOES_NOT_GENERATE.search(architecture)
    if any(_UNFAMILIAR_KEY.search(key) for key, value in values.items() if value):
        return False
    if _CAUSAL.search(architecture) or (is_nested and architecture):
        return True
    if _NAMES_TASK.search(architecture) or _DOES_NOT_GENERATE.search(architecture):
        return False
    return _has_sizes_of_decoder(decoder, is_minimal=not any(map(config.get, _SAVED_BY_LIBRARY)))


def _has_sizes_of_decoder(config: _Config, *, is_minimal: bool) -> bool:
    """Return whether a config that names no task looks like that of a language model.

    Layers and heads are weak evidence, since an encoder has them too. They are enough only in a
    minimal config, which no library saved. A library would have named a language model's task, so
    its config must also state `num_key_value_heads`, which exists to make a cache smaller.
    """
    if any(map(_ENCODER_HINT.search, [config.model_type, *config.values])):
        return False
    has_heads = config.stated("num_key_value_heads") or (is_minimal and config.stated(*_HEADS))
    return bool(has_heads and config.stated(*_LAYERS))


def _cache_dtype(configs: Sequence[Mapping[str, Any]], weights: Sequence[Weight]) -> str | None:
    """Return the type that transformers loads a model in: its config's, or else its weights'."""
    stated = [
        str(config.get(key)).upper() for config in configs for key in ("dtype", "torch_dtype")
    ]
    stored = (weight.tensor.dtype for weight in sorted(weights, key=lambda weight: -weight.size))
    return next(filter(dtypes.is_wide_float, chain(stated, stored)), None)


def _element_bytes(dtype: str) -> int:
    return dtypes.BITS[dtype] // 8


def _encoder_decoder_cache(config: _Config, dtype: str) -> KVCache:
    """Return the decoder's cache, with the keys and values that it keeps of the encoder's output.

    Whisper's encoder always gives the same length. Any other is taken to fill the context too.
    """
    layers = config.layer_count("decoder_layers", "num_decoder_layers", "num_layers")
    is_t5 = config.stated("d_kv")
    width = config.size("num_heads") * config.size("d_kv") if is_t5 else config.size("d_model")
    token_bytes = 2 * width * _element_bytes(dtype)
    if config.model_type == "whisper":
        encoded_bytes = layers * config.size("max_source_positions") * token_bytes
        return KVCache([LayerGroup(layers, token_bytes)], dtype, state_bytes=encoded_bytes)
    return KVCache([LayerGroup(layers, 2 * token_bytes)], dtype, is_upper_bound=True)


def _decoder_cache(config: _Config, dtype: str, weights: Sequence[Weight]) -> KVCache:
    count = config.layer_count(*_LAYERS)
    layer_types = _layer_types(config, count)
    is_upper_bound = layer_types is None or config.model_type not in _KNOWN
    is_upper_bound |= bool(config.values.get("new_decoder_architecture"))  # see `_kv_heads`
    # The last layers of Gemma 3n and 4 read the cache of earlier ones.
    owners = count - integer("num_kv_shared_layers", config.values.get("num_kv_shared_layers") or 0)
    groups: Counter[tuple[int, int | None]] = Counter()
    state_bytes = 0
    layers = config.of_layers(owners)
    for layer_type, layer in zip(layer_types or [FULL] * count, layers, strict=False):
        if layer_type in (LINEAR, CONVOLUTION):
            state_bytes += _state_bytes(layer, _element_bytes(dtype))
        else:
            groups[_token_elements(layer, layer_type), _window(layer, layer_type)] += 1
    if not groups and not state_bytes:
        raise SpecError("num_kv_shared_layers", "expected some layers with a cache")
    if config.model_type not in _LATENT_ATTENTION:
        _require_agreement({elements // 2 for elements, _ in groups}, weights)
    rows = [
        LayerGroup(members, elements * _element_bytes(dtype), window)
        for (elements, window), members in groups.items()
    ]
    return KVCache(rows, dtype, state_bytes=state_bytes, is_upper_bound=is_upper_bound)


def _layer_types(config: _Config, count: int) -> Sequence[object] | None:
    """Return each layer's type. Return None if there is a window, but it is not known where."""
    values, model_type = config.values, config.model_type
    if model_type in _STATE_SPACE:
        return [LINEAR] * count
    if (stated := values.get("layer_types")) is not None:
        if not isinstance(stated, list) or len(stated) != count:
            raise SpecError("layer_types", "expected one for each layer")
        return stated
    if model_type in _DELTA_NET:
        period = config.size("full_attention_interval", default=4)
        return _with_full_layers(LINEAR, period, count)
    if model_type in _SHORT_CONVOLUTION:
        if not isinstance(attending := values.get("full_attn_idxs"), list):
            raise SpecError("full_attn_idxs", "expected a list")
        return [FULL if index in attending else CONVOLUTION for index in range(count)]
    has_window = values.get("sliding_window") or values.get("attention_chunk_size")
    if not has_window or values.get("use_sliding_window") is False:
        return [FULL] * count
    if model_type in _FULL_LAYER_EVERY:
        period = config.size("sliding_window_pattern", default=_FULL_LAYER_EVERY[model_type])
        return _with_full_layers(SLIDING, period, count)
    return [SLIDING] * count if model_type in _ALL_LAYERS_SLIDE else None


def _with_full_layers(other_type: str, period: int, count: int) -> list[str]:
    return [other_type if (index + 1) % period else FULL for index in range(count)]


def _window(layer: _Config, layer_type: object) -> int | None:
    if layer_type not in (FULL, SLIDING, CHUNKED):
        raise SpecError("layer_types", f"{shorten(repr(layer_type), 40)} is unknown")
    if layer_type == FULL or layer.model_type not in _KNOWN:
        return None
    return layer.size("sliding_window" if layer_type == SLIDING else "attention_chunk_size")


def _token_elements(layer: _Config, layer_type: object) -> int:
    """Return the elements that one layer keeps for a token, in its keys and values together."""
    if layer.model_type in _LATENT_ATTENTION:  # All the heads share one compressed vector.
        return layer.size("kv_lora_rank") + layer.size("qk_rope_head_dim")
    if layer_type == FULL and layer.stated("global_head_dim"):  # Gemma 4, before per_layer_config
        heads = _kv_heads(layer)
        if layer.values.get("attention_k_eq_v"):
            heads = layer.size("num_global_key_value_heads", default=heads)
        return 2 * heads * layer.size("global_head_dim")
    if layer.stated("head_dim"):
        return 2 * _kv_heads(layer) * layer.size("head_dim")
    width, heads = layer.size(*_WIDTH), layer.size(*_HEADS)
    if width < heads:
        raise SpecError(_WIDTH[0], "expected at least one element for each head")
    return 2 * _kv_heads(layer) * (width // heads)


def _kv_heads(layer: _Config) -> int:
    if layer.values.get("new_decoder_architecture"):  # Falcon may repeat its keys for every head.
        return layer.size(*_HEADS)
    return 1 if layer.values.get("multi_query") else layer.size("num_key_value_heads", *_HEADS)


def _state_bytes(layer: _Config, element_bytes: int) -> int:
    """Return the bytes of a recurrent layer: the window of its convolution, and its state."""
    size = layer.size
    if layer.model_type in _SHORT_CONVOLUTION:
        window, state = size("hidden_size") * size("conv_L_cache"), 0
    elif layer.model_type in _DELTA_NET:
        keys = size("linear_num_key_heads") * size("linear_key_head_dim")
        values = size("linear_num_value_heads") * size("linear_value_head_dim")
        window = (2 * keys + values) * size("linear_conv_kernel_dim")
        state = values * size("linear_key_head_dim")
    elif layer.model_type in _STATE_SPACE:
        channels = size("expand") * size("hidden_size")
        state = channels * size("state_size")
        if layer.model_type == "mamba2":
            channels += 2 * size("n_groups") * size("state_size")
        window = channels * size("conv_kernel")
    else:
        raise SpecError("layer_types", "the state of its recurrent layers is unknown")
    return window * element_bytes + state * _STATE_ELEMENT_BYTES


def _require_agreement(key_widths: set[int], weights: Sequence[Weight]) -> None:
    """Raise if the weights project keys, but none to a width that follows from the config.

    That catches a size which the config leaves to a default that we do not know.
    """
    tensors = [weight.tensor for weight in weights if ".k_proj." in weight.tensor.name]
    is_packed = not all(dtypes.is_wide_float(tensor.dtype) for tensor in tensors)
    stored = {tensor.shape[0] for tensor in tensors if tensor.shape}
    if stored and not is_packed and not key_widths <= stored:
        raise SpecError("", "the sizes in the config contradict the weights")
