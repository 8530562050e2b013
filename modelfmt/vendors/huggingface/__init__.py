"""A model's folder as Hugging Face lays it out: `config.json`, safetensors and a tokenizer.

The config names the architecture, and the headers of the safetensors list the weights. Nothing is
unpickled, and the Python files of a custom architecture are only ever copied. `folder` decides
which files belong to the model, and `kv_cache` sizes the cache of a language model.

The names of files, keys and tensors are those of github.com/huggingface/transformers, release 5.27.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from modelfmt.errors import DamagedFileError, SpecError, in_file
from modelfmt.limits import MAX_INT64
from modelfmt.model.computation import Computation, Compute
from modelfmt.model.contents import ReadResult, Submodel, Weight
from modelfmt.model.dtypes import is_wide_float
from modelfmt.model.memory import memory_with_basis
from modelfmt.model.model import Model
from modelfmt.model.tensor import element_count
from modelfmt.vendors import safetensors
from modelfmt.vendors.huggingface import folder
from modelfmt.vendors.huggingface.kv_cache import with_cache_of_config
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import Source

# A checkpoint does not mark the tensors that are not learned. These are their usual names.
_BUFFERS = frozenset({
    "running_mean", "running_var", "num_batches_tracked",
    "position_ids", "token_type_ids", "relative_position_index", "inv_freq", "_float_tensor",
    "masked_bias", "causal_mask", "final_logits_bias", "e_score_correction_bias", "expert_bias",
    "layer_scalar", "inited", "initialized", "cluster_size", "cluster_usage", "embed_avg",
    "embed_sum",
})  # fmt: skip
_MASK_RANK = 4  # GPT-2 and its kin store their attention mask under the name `bias`.
_UNUSED_IN_T5 = ".EncDecAttention.relative_attention_bias.weight"  # Early checkpoints have it.
# The embeddings and output layers, which a model may tie to each other.
_TIEABLE = re.compile(
    r"(^|\.)(\w*lm_head|proj_out|output_projection|embed_out|vocab_projector|decoder|predictions"
    r"|shared|embed_tokens|embed_in|(word_|tok_)?embeddings|wte)\.(weight|bias)$"
)
_COMPARED_BYTES = 4096


def matches_folder(bundle: Bundle) -> bool:
    return folder.is_one_model(bundle)


def read(bundle: Bundle) -> ReadResult:
    config = _read_config(bundle.entry)
    files = folder.sort_files(bundle)
    found = safetensors.read_neighbour(bundle, files.weights)
    weights = list(found.submodels[0].weights)
    data_files, warnings = dict(found.data_files), list(found.warnings)
    for name in files.added_weights:
        added = safetensors.read_neighbour(bundle, name)
        weights += (_named_after_file(weight, name) for weight in added.submodels[0].weights)
        data_files |= added.data_files
        warnings += added.warnings

    quantization = _quantization(config)
    is_countable = quantization is None and not files.has_unread_weights
    parameters = _count_parameters(bundle, config, weights) if is_countable else None
    info = {
        "format": "huggingface",
        "architecture": _architecture(config),
        "model_type": _text(config.get("model_type")),
        "quantization": quantization,
        "producer": _producer(config),
    }
    size = None if files.has_unread_weights else sum(weight.size for weight in weights)
    model = Model(info=info, mem_usage=memory_with_basis(weights=(size, "computed")))
    try:
        model = with_cache_of_config(model, config, weights)
    except SpecError as error:
        warnings.append(f"the size of its KV cache is unknown; {error.cause}")
    computation = Computation(compute=Compute(parameters=parameters))
    return ReadResult(
        [Submodel(model, weights, computation=computation)],
        data_files,
        warnings,
        data_format=found.data_format,
        other_files=[*found.other_files, *files.others],
        left_out=[name for name in files.left_out if name not in data_files],
    )


def _read_config(source: Source) -> Mapping[str, Any]:
    with in_file(source.name):
        config = safetensors.read_json(source)
        if not isinstance(config, dict):
            raise DamagedFileError("its config is not a JSON object")
    return config


def _named_after_file(weight: Weight, file: str) -> Weight:
    """Return a weight of a module or an adapter, under a name that no other file's weight has."""
    name = f"{file.removesuffix(safetensors.SUFFIX)}/{weight.tensor.name}"
    return weight._replace(tensor=replace(weight.tensor, name=name))


def _architecture(config: Mapping[str, Any]) -> str | None:
    """Return the name of the model's class, as transformers, timm or diffusers states it."""
    match config:
        case {"architectures": [str(name), *_]} | {"architecture": str(name)}:
            return _text(name)
    return _text(config.get("_class_name"))


def _producer(config: Mapping[str, Any]) -> str | None:
    version = _text(config.get("transformers_version"))
    return version and f"transformers {version}"


def _quantization(config: Mapping[str, Any]) -> str | None:
    """Return the method by which the weights were quantized, or None if the config states none."""
    for key in ("quantization_config", "quantization", "compression_config"):  # MLX has the second
        if stated := config.get(key):
            method = stated.get("quant_method") if isinstance(stated, dict) else stated
            return _text(method) or "unnamed"
    return None


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value and value.isprintable() else None


def _count_parameters(
    bundle: Bundle, config: Mapping[str, Any], weights: Sequence[Weight]
) -> int | None:
    """Return the elements of the learned weights, with tied ones counted once.

    The count is unknown if any is an integer or a narrow float. An element may then hold several
    parameters, and the scales beside it are none.
    """
    learned = [weight for weight in weights if not _is_buffer(weight)]
    if not all(is_wide_float(weight.tensor.dtype) for weight in learned):
        return None
    may_be_tied = config.get("tie_word_embeddings") is not False
    counts = {}
    for weight in learned:
        name = weight.tensor.name
        # An encoder and a decoder share their embeddings even if the output layer has its own.
        is_tieable = _TIEABLE.search(name) and (may_be_tied or "lm_head" not in name)
        identity = _fingerprint(bundle, weight) if is_tieable else name
        counts[identity] = element_count(weight.tensor.shape) or 0
    total = sum(counts.values())
    return total if total <= MAX_INT64 else None


def _is_buffer(weight: Weight) -> bool:
    if weight.tensor.name.endswith(_UNUSED_IN_T5):
        return True
    name = weight.tensor.name.rpartition(".")[2]
    return name in _BUFFERS or (name == "bias" and len(weight.tensor.shape or ()) == _MASK_RANK)


def _fingerprint(bundle: Bundle, weight: Weight) -> object:
    """Return what the stored copies of a tied weight have in common: a shape, and sampled bytes."""
    source, size = bundle.open(weight.file or ""), min(weight.size, _COMPARED_BYTES)
    first = weight.offset or 0
    last = first + weight.size - size
    samples = (source.read(offset, size) for offset in (first, (first + last) // 2, last))
    return weight.tensor.shape, *samples
