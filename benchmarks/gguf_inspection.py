"""Learning about a GGUF with a real model's vocabulary: against gguf-dump, and as weights grow."""

import os
import random
import string

import gguf
import numpy as np

from benchmarks.harness import Row, interleaved, process, speed_row, time_row
from tests.http_server import Server

TOKENS, LAYERS = 150_000, 32
BLOCK_ELEMENTS, BLOCK_BYTES = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q4_K]
MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


def run(folder):
    small, large = write(folder / "small.gguf", 256), write(folder / "large.gguf", 16_384)
    times = interleaved(
        {
            "readmodel": process("readmodel", "--all", small),
            "gguf-dump": process("gguf-dump", "--json", small),
        },
        rounds=3,
    )
    work = f"`readmodel --all` of a GGUF with {TOKENS:,} tokens, as a process"
    yield speed_row(work, times, ours="readmodel", peer="gguf-dump", at_least=10)

    sizes = {f"{path.stat().st_size / 1e6:,.0f} MB": path for path in (small, large)}
    times = interleaved({size: process("readmodel", "--all", path) for size, path in sizes.items()})
    smaller, larger = sizes
    yield time_row(
        f"The same, for a file of {larger}", times, ours=larger, peer=smaller, at_most=1.2
    )

    with Server() as server:
        process("readmodel", "--all", server.add(small.name, small.read_bytes()))()
    count, detail = len(server.requests), f"{server.body_bytes / 1e6:.1f} MB fetched"
    yield Row("The same, from a URL", "≤ 10 requests", str(count), count <= 10, detail)


def write(path, width):
    """A language model of this width. Its weights are a hole in the file, which takes no room."""
    generator = random.Random(0)

    def word():
        return "".join(generator.choices(string.ascii_lowercase, k=generator.randint(2, 12)))

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(LAYERS)
    writer.add_context_length(32_768)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_head_count(8)
    writer.add_token_list([word() for _ in range(TOKENS)])
    writer.add_token_types([1] * TOKENS)
    writer.add_token_merges([f"{word()} {word()}" for _ in range(TOKENS)])
    rows = {f"blk.{layer}.{name}.weight": width for layer in range(LAYERS) for name in MATRICES}
    total = 0
    for name, count in {"token_embd.weight": TOKENS, **rows}.items():
        size = count * width // BLOCK_ELEMENTS * BLOCK_BYTES
        writer.add_tensor_info(
            name, (count, width), np.dtype("f4"), size, gguf.GGMLQuantizationType.Q4_K
        )
        total += size
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + total)
    return path
