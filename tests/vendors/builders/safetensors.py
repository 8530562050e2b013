"""Small safetensors files, by the format's own library or by hand."""

import json
import struct

import numpy as np
from safetensors.numpy import save


def by_hand(header, payload=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + payload


def samples():
    arrays = {"b": np.arange(6, dtype=np.float32).reshape(2, 3), "a": np.array(1), "e": np.ones(0)}
    packed = {"w": {"dtype": "F4", "shape": [2, 2], "data_offsets": [0, 2]}}
    return {"plain": save(arrays, {"format": "pt"}), "four_bits": by_hand(packed, b"\x21\x43")}


def bundles():
    shards = {"a.safetensors": "a", "b.safetensors": "b"}
    index = {
        "metadata": {"total_size": 64},
        "weight_map": {w: shard for shard, w in shards.items()},
    }
    files = {shard: save({weight: np.arange(4)}) for shard, weight in shards.items()}
    return {"sharded": {"index.json": json.dumps(index).encode(), **files}}
