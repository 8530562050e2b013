"""What the name of a file in a folder suggests about it.

A format is found by content alone. But a model that is empty, unreadable or in an unknown format
has no content to go by, and only its name tells it from the photos and notes that lie beside it.
"""

from __future__ import annotations

import os
import re

from modelfmt.vendors.registry import FORMATS

PICKLE_REFUSAL = (
    "PyTorch's pickles can run code, so modelfmt does not read them; save the weights as "
    "safetensors"
)

_PACKAGE_SUFFIXES = tuple(format_.folder_suffix for format_ in FORMATS if format_.folder_suffix)
_MODEL_SUFFIXES = (
    *(
        suffix
        for format_ in FORMATS
        if not format_.is_generic
        for suffix in format_.file_suffixes()
    ),
    *_PACKAGE_SUFFIXES,
    # The registry has no line for these formats, nor for a model's files of raw weights.
    *(".axmodel", ".caffemodel", ".ckpt", ".hmm", ".hmms", ".keras", ".pdmodel"),
    *(".onnx.data", ".onnx_data", ".safetensors.index.json", ".weight", ".weights"),
)
# Test vectors and firmware have these suffixes too, but their names usually say so.
_SHARED_SUFFIXES = (".bin", ".h5", ".msgpack", ".nb", ".ot", ".pb", ".plan", ".pt", ".pth")
_DATA_NAME = r"input|output|calib|golden|label|sample|firmware|tokenizer|vocab|_args|^\d+\."
_PICKLE_NAME = r"pytorch_model.*\.bin$|\.(ckpt|pt|pth)$"
_TRAINING_NAME = r"\.(bin|ckpt|h5|msgpack|ot|pb|pt|pth)$"
_TRAINING_INDEX_NAME = r"\.(bin|h5|msgpack)\.index(\.\w+)?\.json$"
_PLAIN_SUFFIXES = (
    ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".svg", ".tif", ".tiff", ".webp",
    ".avi", ".flac", ".mkv", ".mov", ".mp3", ".mp4", ".ogg", ".wav",
    ".arrow", ".csv", ".jsonl", ".npy", ".npz", ".parquet", ".tar", ".tsv", ".zip",
    ".htm", ".html", ".ipynb", ".log", ".md", ".pdf", ".py", ".pyc", ".rst", ".sh", ".toml", ".txt",
    ".yaml", ".yml",
)  # fmt: skip


def is_model(name: str) -> bool:
    """Return whether a file or a folder is named as a model, or as its weights."""
    name = name.lower().removesuffix(".gz")
    if name.endswith(_SHARED_SUFFIXES):
        return "model" in name or not re.search(_DATA_NAME, name)
    return name.endswith(_MODEL_SUFFIXES) and not name.endswith(".xml")  # Most XML is no model.


def may_be_model(name: str) -> bool:
    """Return whether a name could be a model's. This looser test is for a failed download."""
    has_doubtful_suffix = name.lower().endswith((*_SHARED_SUFFIXES, ".data", ".xml"))
    return is_model(name) or has_doubtful_suffix or "model" in name.lower()


def may_be_part_of_model(name: str) -> bool:
    """Return whether a name marks a file as part of a model, even if it holds only text or zeros.

    Suffixes that other kinds of file share do not count, since a container is usually a `.bin` too.
    """
    name = name.lower()
    suffixes = (*_MODEL_SUFFIXES, ".data", ".json")
    return name.endswith(suffixes) and not name.endswith(_SHARED_SUFFIXES)


def is_package(name: str) -> bool:
    """Return whether a folder is named as one that holds a single model."""
    return name.lower().endswith(_PACKAGE_SUFFIXES)


def is_pickle(name: str) -> bool:
    """Return whether a file is named as PyTorch's own weights are."""
    return is_model(name) and re.search(_PICKLE_NAME, name.lower()) is not None


def is_training_state(name: str) -> bool:
    """Return whether a file is named as the weights or the state that a training library saves."""
    return re.search(_TRAINING_NAME, name.lower()) is not None


def is_training_index(name: str) -> bool:
    """Return whether a file is named as the index of shards that are not safetensors."""
    return re.search(_TRAINING_INDEX_NAME, name.lower()) is not None


def is_safetensors(name: str) -> bool:
    """Return whether a file is named as safetensors, or as an index of them."""
    return ".safetensors" in name.lower()


def is_plain(name: str) -> bool:
    """Return whether a file is named as media, a data set or a document."""
    return name.lower().endswith(_PLAIN_SUFFIXES) or name.startswith("._")  # macOS's attributes


def is_cache(name: str) -> bool:
    """Return whether a file or a folder is hidden, or is one that a tool can make again."""
    return name.startswith(".") or name in ("__pycache__", "node_modules", "site-packages")


def is_blob_store(path: str) -> bool:
    """Return whether a folder holds the blobs of Hugging Face's cache, which snapshots link to."""
    parent, name = os.path.split(os.path.abspath(path))
    is_shared = os.path.exists(os.path.join(path, ".huggingface-shared-blobs"))
    return name == "blobs" and (is_shared or os.path.basename(parent).startswith("models--"))
