"""Small GGUF files, written by hand so that they can be wrong in any way."""

import json
import math
import struct
from typing import NamedTuple

F32, F16, Q4_0, Q8_0, I8 = 0, 1, 2, 8, 24
_BLOCKS = {F32: (1, 4), F16: (1, 2), Q4_0: (32, 18), Q8_0: (32, 34), I8: (1, 1)}
_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TYPES = {bool: 7, int: 4, float: 6, str: _STRING, bytes: _STRING, list: _ARRAY}


class Typed(NamedTuple):
    """A value, of another type than the one that follows from its Python type."""

    type: int
    value: object


class Stored(NamedTuple):
    """A tensor. By default its bytes follow from its name, and it follows the one before it."""

    name: str
    shape: tuple
    type: int = F32
    data: bytes | None = None
    offset: int | None = None

    def payload(self):
        if self.data is not None:
            return self.data
        elements, size = _BLOCKS[self.type]
        length = math.prod(self.shape) // elements * size
        return (self.name.encode() * length)[:length]


def build(keys=(), tensors=(), *, order="<", version=3, alignment=32):
    """Return a file. `keys` is a dict, or a list of pairs that may repeat a key."""

    def pack(layout, *values):
        return struct.pack(order + layout, *values)

    def type_of(value):
        return value.type if isinstance(value, Typed) else _TYPES[type(value)]

    def encode(value):
        type_, value = type_of(value), value.value if isinstance(value, Typed) else value
        if type_ == _STRING:
            data = value.encode() if isinstance(value, str) else value
            return pack("Q", len(data)) + data
        if type_ == _ARRAY:
            head = pack("IQ", type_of(value[0] if value else 0), len(value))
            return head + b"".join(map(encode, value))
        return pack(_CODES[type_], value)

    pairs = list(keys.items() if isinstance(keys, dict) else keys)
    header = b"GGUF" + pack("IQQ", version, len(tensors), len(pairs))
    for key, value in pairs:
        header += encode(key) + pack("I", type_of(value)) + encode(value)
    data = b""
    for tensor in tensors:
        data += bytes(-len(data) % alignment)
        offset, rank = len(data) if tensor.offset is None else tensor.offset, len(tensor.shape)
        header += encode(tensor.name)
        header += pack(f"I{rank}QIQ", rank, *reversed(tensor.shape), tensor.type, offset)
        data += tensor.payload()
    return header + bytes(-len(header) % alignment) + data if tensors else header


def model_keys(architecture="llama", **sizes):
    """Return a language model's keys. In a size's name `__` is a dot, and None removes the key."""
    defaults = {
        "block_count": 2,
        "context_length": 1024,
        "embedding_length": 64,
        "feed_forward_length": 128,
        "attention__head_count": 4,
        "attention__head_count_kv": 2,
        "vocab_size": 32,
    }
    stated = {key: size for key, size in (defaults | sizes).items() if size is not None}
    prefixed = {f"{architecture}.{key.replace('__', '.')}": size for key, size in stated.items()}
    return {"general.architecture": architecture, **prefixed}


WEIGHTS = [Stored("token_embd.weight", (32, 64), Q4_0), Stored("output_norm.weight", (64,))]


def language_model(architecture="llama", **sizes):
    """Return a model whose cache, by default, takes 256 bytes for each token."""
    return build(model_keys(architecture, **sizes), WEIGHTS)


def split(keys, *parts, stem="m"):
    """Return the files of a split model by name, given each part's tensors."""
    files = {}
    for number, tensors in enumerate(parts):
        own = {
            "split.no": Typed(2, number),
            "split.count": Typed(2, len(parts)),
            "split.tensors.count": Typed(5, sum(map(len, parts))),
        }
        name = f"{stem}-{number + 1:05}-of-{len(parts):05}.gguf"
        files[name] = build(own if number else keys | own, tensors)
    return files


HMM_INFO = {
    "target": "xh2",
    "batch": 1,
    "core_num": 2,
    "device_num": 1,
    "context_length": 8192,
    "version": "v1.4.0",
}
HOUMO_FILES = {"prefill.hmm": b"first program", "decoder.hmm": b"second", "config.json": b"{}"}


def houmo(files=HOUMO_FILES, info=HMM_INFO):
    keys = model_keys("qwen3") | {"is_hmm": True}
    if info is not None:
        keys["hmm.info"] = info if isinstance(info, str) else json.dumps(info)
    return build(keys, [Stored(name, (len(data),), I8, data) for name, data in files.items()])


def samples():
    vocabulary = {"tokenizer.ggml.tokens": ["a", "bc"], "tokenizer.ggml.scores": [0.5, 1.0]}
    hybrid = {"attention__head_count_kv": [0, 2], "shortconv__l_cache": 3}
    experts = {"attention__sliding_window": 16, "expert_used_count": 2}
    tensors = [Stored("a", (2, 3), F16), Stored("b", (4,), 99, b"new type")]
    return {
        "llama": build(model_keys() | vocabulary, WEIGHTS),
        "hybrid": language_model("lfm2", **hybrid),
        "sliding": language_model("gpt-oss", **experts),
        "big_endian": build({"nested": [[1], [2, 3]]}, tensors, order=">"),
        "houmo": houmo(),
    }


def bundles():
    return {"split": split(model_keys(), WEIGHTS[:1], WEIGHTS[1:])}
