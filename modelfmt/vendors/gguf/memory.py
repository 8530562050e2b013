"""What llama.cpp allocates for a language model beside its weights, worked out from its keys.

The figures are for the defaults of its programs: one sequence, a cache of 16-bit floats, batches of
512 tokens and flash attention. They follow `llama-kv-cache.cpp`, `llama-kv-cache-iswa.cpp` and
`llama-hparams.cpp` in github.com/ggml-org/llama.cpp, and were compared with the log of build 9222.

Much is decided by the engine's code for an architecture, and not by the file. So a figure is exact
only for an architecture that is listed here. Any other gets an upper bound for its cache, and a
workspace that assumes no flash attention. It gets no figure at all if its keys hint at something
other than plain attention.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from modelfmt.model.contents import Weight
from modelfmt.model.kv_cache import KVCache, LayerGroup, WorkspacePeak, with_kv_cache
from modelfmt.model.model import Model
from modelfmt.model.values import round_up
from modelfmt.vendors.gguf.header import TOKENS

_BATCH_TOKENS = 512
_TOKEN_MULTIPLE = 256
_HALF_BYTES, _FLOAT_BYTES = 2, 4
_MARGIN_BYTES = 1 << 20
_MAX_LAYERS, _MAX_WIDTH, _MAX_CONTEXT = 4096, 1 << 24, 1 << 32
_MAX_STATE_ELEMENTS = 1 << 32  # in one layer


class _Sliding(NamedTuple):
    """How an architecture chooses its sliding layers, where its keys do not say."""

    period: int | None
    """One layer in this many keeps the whole context, and the others slide.

    A file may state a period of its own, unless this is 0, which means that every layer slides.
    None means that the file gives a flag for each layer. Only then does the engine read the flags.
    """
    default_window: int = 0
    fixed_window: int | None = None
    """The window that the engine uses whatever the file states, unless the file states 0."""
    starts_with_full_layer: bool = False


_SLIDING = {
    "afmoe": _Sliding(4),
    "cohere2": _Sliding(4),
    "exaone-moe": _Sliding(4),
    "exaone4": _Sliding(4, 4096),
    "gemma2": _Sliding(2, 4096),
    "gemma3": _Sliding(6),
    "gemma3n": _Sliding(5),
    "gemma4": _Sliding(None),
    "gpt-oss": _Sliding(2),
    "lfm2": _Sliding(0),
    "llama4": _Sliding(4, 8192, fixed_window=8192),
    "mimo2": _Sliding(None),
    "olmo2": _Sliding(4),
    "plamo3": _Sliding(8),
    "smallthinker": _Sliding(4, fixed_window=4096, starts_with_full_layer=True),
    "step35": _Sliding(None),
}
# fmt: off
_FULL_ATTENTION = {
    "apertus", "arcee", "arctic", "baichuan", "bailingmoe", "bailingmoe2", "bitnet", "bloom",
    "chatglm", "codeshell", "cogvlm", "command-r", "dbrx", "deci", "deepseek", "deepseek2", "dots1",
    "ernie4_5", "ernie4_5-moe", "exaone", "falcon", "gemma", "glm4", "glm4moe", "gpt2", "gptneox",
    "granite", "granitemoe", "grok", "grovemoe", "hunyuan-dense", "hunyuan-moe", "hunyuan_vl",
    "internlm2", "jais", "jais2", "llama", "maincoder", "minicpm", "minicpm3", "minimax-m2",
    "mistral3", "mistral4", "mpt", "nemotron", "olmo", "olmoe", "openelm", "orion", "paddleocr",
    "pangu-embedded", "phi2", "phi3", "phimoe", "plamo", "qwen", "qwen2", "qwen2moe", "qwen2vl",
    "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe", "refact", "seed_oss", "smollm3", "stablelm",
    "starcoder", "starcoder2", "xverse",
}
# These mix attention with recurrent layers, which have no heads of keys and values.
_HYBRID = {"granitehybrid", "jamba", "lfm2", "lfm2moe", "nemotron_h", "nemotron_h_moe", "plamo2"}
# In these, one layer in `full_attention_interval` attends and the others are recurrent.
_DELTA_NET = {"qwen35", "qwen35moe", "qwen3next"}
_STATE_SPACE = {"mamba", "mamba2"}
_ALL_RECURRENT = {*_STATE_SPACE, "falcon-h1"}  # Each layer of Falcon-H1 attends too.
# Encoders and diffusion models keep no cache, whatever their keys say, and T5 keeps more than one.
_WITHOUT_FIGURES = {
    "bert", "dream", "eurobert", "gemma-embedding", "jina-bert-v2", "jina-bert-v3", "llada",
    "llada-moe", "llama-embed", "modern-bert", "neo-bert", "nomic-bert", "nomic-bert-moe", "rnd1",
    "t5", "t5encoder", "wavtokenizer-dec",
}
# These keep no cache for their last layers, which only draft further tokens.
_DRAFTING = {"bailingmoe2", "glm4", "glm4moe", "mimo2", "qwen35", "qwen35moe"}
# fmt: on
_KNOWN = {*_FULL_ATTENTION, *_SLIDING, *_HYBRID, *_DELTA_NET, *_ALL_RECURRENT}
_WITHOUT_FLASH_ATTENTION = {"grok"}
_UNFAMILIAR_KEY = re.compile(r"ssm|wkv|kda|conv|index|compress|decoder|cross|loop|recurren|_swa$")


class _UnusableKeyError(Exception):
    """A key that a figure needs is missing, or holds something other than a plausible size."""


class _Keys:
    """The keys of one architecture, by their names without its prefix."""

    def __init__(self, architecture: str, metadata: Mapping[str, Any]) -> None:
        prefix = f"{architecture}."
        self.architecture = architecture
        self.values = {
            key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)
        }
        self.layer_count = self.size("block_count")
        if not 0 < self.layer_count <= _MAX_LAYERS:
            raise _UnusableKeyError

    def size(self, key: str, default: int | None = None) -> int:
        return _plausible(self.values.get(key, default))

    def per_layer(self, key: str) -> list[int]:
        """Return a size for each layer. A key holds either those, or one size for all."""
        value = self.values.get(key)
        sizes = value if isinstance(value, list) else [value] * self.layer_count
        if len(sizes) != self.layer_count:
            raise _UnusableKeyError
        return [_plausible(size) for size in sizes]

    def largest(self, key: str) -> int:
        """Return the largest size that a key gives any layer, which is 0 without the key."""
        return max(self.per_layer(key)) if key in self.values else 0

    def head_length(self, key: str, *, is_sliding: bool = False) -> int:
        """Return the `key_length` or the `value_length` of one head."""
        if is_sliding and f"attention.{key}_swa" in self.values:
            return self.size(f"attention.{key}_swa")
        if f"attention.{key}" in self.values:
            return self.size(f"attention.{key}")
        if not (heads := self.per_layer("attention.head_count")[0]):
            raise _UnusableKeyError
        return self.size("embedding_length") // heads


def _plausible(size: object) -> int:
    if not isinstance(size, int) or not 0 <= size <= _MAX_WIDTH:
        raise _UnusableKeyError
    return int(size)


def with_engine_memory(
    model: Model, metadata: Mapping[str, Any], weights: Sequence[Weight]
) -> Model:
    """Return the model with its KV cache and workspace, as far as its keys support them."""
    if (architecture := model.info.get("architecture")) is None:
        return model
    try:
        keys = _Keys(architecture, metadata)
        if not _has_familiar_cache(keys):
            return model
        cache = KVCache(
            groups=_layer_groups(keys),
            dtype="FLOAT16",
            token_multiple=_TOKEN_MULTIPLE,
            state_bytes=None,
            is_upper_bound=architecture not in _KNOWN,
        )
    except _UnusableKeyError:
        return model
    with suppress(_UnusableKeyError):  # The cache stays known without these.
        cache = cache._replace(state_bytes=_state_bytes(keys))
        if architecture not in _WITHOUT_FLASH_ATTENTION:
            peaks = _workspace_peaks(keys, cache, _vocabulary_size(keys, metadata, weights))
            cache = cache._replace(workspace_peaks=peaks)
    if not (cache.groups or cache.state_bytes):  # Its layers must keep something that we miss.
        return model
    context = keys.values.get("context_length")
    is_stated = type(context) is int and 0 < context <= _MAX_CONTEXT
    origin = f"{architecture}.context_length"
    return with_kv_cache(model, cache, context if is_stated else None, origin)


def _has_familiar_cache(keys: _Keys) -> bool:
    if keys.architecture in _WITHOUT_FIGURES or keys.values.get("attention.causal") is False:
        return False
    return keys.architecture in _KNOWN or not any(map(_UNFAMILIAR_KEY.search, keys.values))


# The KV cache.


def _layer_groups(keys: _Keys) -> list[LayerGroup]:
    is_latent = all(keys.size(f"attention.{side}_length_mla", 0) for side in ("key", "value"))
    counts: Counter[tuple[int, int | None]] = Counter()
    for heads, window in zip(_kv_heads(keys), _windows(keys), strict=False):
        if heads:
            length = keys.head_length("key_length", is_sliding=window > 0)
            if not is_latent:  # With latent attention, the values are a part of the keys.
                length += keys.head_length("value_length", is_sliding=window > 0)
            counts[heads * length * _HALF_BYTES, window + _BATCH_TOKENS if window else None] += 1
    return [LayerGroup(layers, size, tokens) for (size, tokens), layers in counts.items()]


def _kv_heads(keys: _Keys) -> list[int]:
    """Return the heads of keys and values in each layer, with 0 for one that does not attend.

    The list leaves out the last layers if they keep nothing of their own.
    """
    if keys.architecture in _STATE_SPACE:
        return [0] * keys.layer_count
    is_grouped = "attention.head_count_kv" in keys.values
    heads = keys.per_layer("attention.head_count_kv" if is_grouped else "attention.head_count")
    heads = heads[: max(keys.layer_count - _layers_without_state(keys), 0)]
    if keys.architecture in _DELTA_NET:
        interval = max(keys.size("full_attention_interval", 4), 1)
        return [0 if (layer + 1) % interval else count for layer, count in enumerate(heads)]
    return heads


def _layers_without_state(keys: _Keys) -> int:
    """Return how many of the last layers borrow an earlier layer's cache, or are not run."""
    if keys.architecture == "gemma3n":
        return max(keys.layer_count - 20, 0)
    if keys.architecture == "gemma4":
        return keys.size("attention.shared_kv_layers", 0)
    return keys.size("nextn_predict_layers", 0) if keys.architecture in _DRAFTING else 0


def _windows(keys: _Keys) -> list[int]:
    """Return each layer's sliding window, with 0 for a layer that keeps the whole context.

    The engine may ignore the window of an unknown architecture, so none of its layers slides here.
    """
    rule = _SLIDING.get(keys.architecture)
    if rule is None or (keys.architecture == "exaone4" and keys.layer_count != 64):
        return [0] * keys.layer_count
    window = keys.size("attention.sliding_window", rule.default_window)
    if window and rule.fixed_window:
        window = rule.fixed_window
    key = "attention.sliding_window_pattern"
    if rule.period is None:
        return [window if slides else 0 for slides in keys.per_layer(key)]
    period = rule.period
    if period and not isinstance(keys.values.get(key), list):
        period = keys.size(key, period)
    if period == 0:
        return [window] * keys.layer_count
    full_layer = 0 if rule.starts_with_full_layer else period - 1
    return [0 if layer % period == full_layer else window for layer in range(keys.layer_count)]


def _state_bytes(keys: _Keys) -> int:
    """Return the state of the recurrent layers."""
    if keys.architecture in _ALL_RECURRENT:
        layers = keys.layer_count
    elif keys.architecture in _HYBRID | _DELTA_NET:
        layers = _kv_heads(keys).count(0)
    else:
        return 0
    if keys.architecture.startswith("nemotron_h"):  # It also has layers that are only feed-forward.
        layers -= sum(map(bool, keys.per_layer("feed_forward_length")))
    if keys.architecture.startswith("lfm2"):
        elements = (keys.size("shortconv.l_cache") - 1) * keys.size("embedding_length")
    else:
        inner, state = keys.size("ssm.inner_size"), keys.size("ssm.state_size")
        channels = inner + 2 * keys.size("ssm.group_count", 0) * state
        elements = (keys.size("ssm.conv_kernel") - 1) * channels + state * inner
    if layers < 0 or not 0 <= elements <= _MAX_STATE_ELEMENTS:
        raise _UnusableKeyError
    return layers * elements * _FLOAT_BYTES


# The workspace.


def _workspace_peaks(keys: _Keys, cache: KVCache, vocabulary: int) -> list[WorkspacePeak]:
    """Return the two moments at which the compute buffer may be fullest, with the output buffer.

    For each token of a batch, the attention mask has an entry for each token of the cache. It is
    made in 32 bits and converted to 16. The first peak is within a layer, where both copies take
    room. The second comes with the logits, which may not fit into the gap that the wider copy left.
    """
    window = max((group.max_tokens or 0 for group in cache.groups), default=0)
    window_tokens = round_up(window, _TOKEN_MULTIPLE)  # Sliding layers have a mask of their own.
    output_bytes = vocabulary * _FLOAT_BYTES

    def peak(floats: int, mask_entry_bytes: int) -> WorkspacePeak:
        per_token = _BATCH_TOKENS * mask_entry_bytes if cache.groups else 0
        batch_bytes = _BATCH_TOKENS * floats * _FLOAT_BYTES + window_tokens * per_token
        return WorkspacePeak(batch_bytes + output_bytes + _MARGIN_BYTES, per_token)

    in_layer, beside_logits = _live_floats(keys)
    # An unknown architecture may run without flash attention, and then holds each head's scores.
    heads = max(keys.largest("attention.head_count"), keys.largest("attention.head_count_kv"))
    score_bytes = heads * _FLOAT_BYTES if cache.is_upper_bound else 0
    return [
        peak(in_layer, _FLOAT_BYTES + _HALF_BYTES + score_bytes),
        peak(vocabulary + beside_logits, _FLOAT_BYTES),
    ]


def _live_floats(keys: _Keys) -> tuple[int, int]:
    """Return how many floats one token takes within a layer, and how many beside its logits.

    The multiples count the tensors that are alive together, and the gaps that the allocator leaves
    among them. They were fitted to the log, as `docs/memory.md` describes.
    """
    width, used_experts = keys.size("embedding_length"), keys.size("expert_used_count", 0)
    dense = keys.largest("feed_forward_length")
    shared_expert = keys.largest("expert_shared_feed_forward_length")
    in_experts = used_experts * (keys.largest("expert_feed_forward_length") or dense)
    from_experts = used_experts * width
    recurrent = keys.size("ssm.inner_size", 0)
    heads = keys.largest("attention.head_count")
    queries = heads * keys.head_length("key_length") if heads else 0

    # Some Gemmas carry an input for each layer through the whole graph, and one has four streams.
    carried = keys.layer_count * keys.size("embedding_length_per_layer_input", 0)
    if keys.architecture == "gemma3n":
        carried = keys.layer_count * 256 + 12 * width

    block = max(
        3 * max(dense, shared_expert),
        3 * in_experts + from_experts,
        in_experts + 2 * from_experts,
        6 * recurrent,
    )
    in_layer = block + 2 * queries + 6 * width
    beside_logits = max(from_experts, 3 * recurrent) + 8 * width
    return in_layer + carried, beside_logits + carried


def _vocabulary_size(keys: _Keys, metadata: Mapping[str, Any], weights: Sequence[Weight]) -> int:
    """Return how many logits a token has. If the file does not say, return the most it can have."""
    shapes = {weight.tensor.name: weight.tensor.shape or () for weight in weights}
    if embedding := shapes.get("token_embd.weight"):
        return _plausible(embedding[0])
    if isinstance(tokens := metadata.get(TOKENS), dict):
        return _plausible(tokens["length"])
    # The logits are a product with one of the file's matrices.
    longest_side = max((max(shape) for shape in shapes.values() if len(shape) > 1), default=0)
    return keys.size("vocab_size", longest_side)
