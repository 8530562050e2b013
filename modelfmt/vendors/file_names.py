"""What the name of a file in a folder suggests about it.

A format is found by content alone. But a model that is empty, unreadable or in an unknown format
has no content to go by, and only its name tells it from the photos and notes that lie beside it.
"""

from __future__ import annotations

import os
import re

GENERIC_FORMATS = ("zip", "hdf5", "gzip", "elf")
"""The formats that we name, but whose files are seldom models."""

PICKLE_REFUSAL = (
    "PyTorch's pickles can run code, so modelfmt does not read them; save the weights as "
    "safetensors"
)

_PACKAGE_SUFFIXES = (".mlmodelc", ".mlpackage")
_MODEL_SUFFIXES = (
    ".axmodel", ".bmodel", ".caffemodel", ".ckpt", ".cvimodel", ".dlc", ".engine", ".espdl",
    ".gguf", ".hef", ".hmm", ".hmms", ".keras", ".kmodel", ".litertlm", ".mlmodel",
    ".mnn", ".nbg", ".om", ".onnx", ".onnx.data", ".onnx_data", ".ort", ".param",
    ".pdmodel", ".ptd", ".pte", ".rkllm", ".rknn", ".safetensors", ".safetensors.index.json",
    ".task", ".tflite", ".trt", ".weight", ".weights", ".xmodel", *_PACKAGE_SUFFIXES,
)  # fmt: skip
# Test vectors and firmware have these suffixes too, but their names usually say so.
_SHARED_SUFFIXES = (".bin", ".h5", ".msgpack", ".nb", ".ot", ".pb", ".plan", ".pt", ".pth")
_DATA_NAME = r"input|output|calib|golden|label|sample|firmware|tokenizer|vocab|_args|^\d+\."
_PICKLE_NAME = r"pytorch_model.*\.bin$|\.(ckpt|pt|pth)$"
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
    return name.endswith(_MODEL_SUFFIXES)


def may_be_model(name: str) -> bool:
    """Return whether a name leaves doubt, which is enough for a file that has lost its content."""
    has_doubtful_suffix = name.lower().endswith((*_SHARED_SUFFIXES, ".data", ".xml"))
    return is_model(name) or has_doubtful_suffix or "model" in name.lower()


def is_package(name: str) -> bool:
    """Return whether a folder is named as one that holds a single model."""
    return name.lower().endswith(_PACKAGE_SUFFIXES)


def is_pickle(name: str) -> bool:
    """Return whether a file is named as PyTorch's own weights are."""
    return is_model(name) and re.search(_PICKLE_NAME, name.lower()) is not None


def is_plain(name: str) -> bool:
    """Return whether a file is named as media, a data set or a document, and so is no model."""
    return name.lower().endswith(_PLAIN_SUFFIXES) or name.startswith("._")  # macOS's attributes


def is_cache(name: str) -> bool:
    """Return whether a file or a folder is hidden, or is one that a tool can make again."""
    return name.startswith(".") or name in ("__pycache__", "node_modules", "site-packages")


def is_blob_store(path: str) -> bool:
    """Return whether a folder holds the blobs of Hugging Face's cache, which snapshots link to."""
    parent, name = os.path.split(os.path.abspath(path))
    is_shared = os.path.exists(os.path.join(path, ".huggingface-shared-blobs"))
    return name == "blobs" and (is_shared or os.path.basename(parent).startswith("models--"))
