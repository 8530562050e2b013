"""What packing and editing add to a quantized model, whose scales are a large part of it."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import modelfmt
from benchmarks import material
from benchmarks.harness import Row, interleaved, process, time_row

# The rows and columns of the matrices in each of SmolLM2-135M's layers.
MATRICES = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536)]
LAYERS, BLOCK = 30, 32
DOMAIN = "com.microsoft"


def write_int4_onnx(path, scale_type, *, zero_points):
    """A model of MatMulNBits nodes, with random weights and scales."""
    rng, nodes, constants = np.random.default_rng(0), [], []
    for number, (rows, columns) in enumerate(MATRICES * LAYERS):
        blocks = columns // BLOCK
        arrays = {
            f"w{number}": rng.integers(0, 256, (rows, blocks, BLOCK // 2), np.uint8),
            f"w{number}.scales": rng.normal(0, 0.03, rows * blocks).astype(scale_type),
        }
        if zero_points:
            arrays[f"w{number}.zeros"] = rng.integers(0, 256, rows * blocks // 2, np.uint8)
        constants += (numpy_helper.from_array(array, name) for name, array in arrays.items())
        sizes = {"K": columns, "N": rows, "bits": 4, "block_size": BLOCK}
        inputs, outputs = [f"x{columns}", *arrays], [f"y{number}"]
        nodes.append(helper.make_node("MatMulNBits", inputs, outputs, domain=DOMAIN, **sizes))
    element = helper.np_dtype_to_tensor_dtype(np.dtype(scale_type))
    inputs = [helper.make_tensor_value_info(f"x{n}", element, [1, n]) for n in (576, 1536)]
    output = helper.make_tensor_value_info(nodes[-1].output[0], element, [1, 576])
    graph = helper.make_graph(nodes, "int4", inputs, [output], constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(DOMAIN, 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets), path)
    return path


def size_row(work, program, packed):
    before, after = program.stat().st_size, modelfmt.pack(program, packed, sync=False).size
    detail = f"{after:,} bytes against {before:,}"
    return Row(work, "≤ 1.15x its size", f"{after / before:.3f}x", after <= 1.15 * before, detail)


def run(folder):
    program, packed = folder / "int4.onnx", folder / "int4.bin"
    write_int4_onnx(program, np.float32, zero_points=True)
    yield size_row("`pack` of an int4 ONNX with float32 scales and zero points", program, packed)
    write_int4_onnx(program, np.float16, zero_points=False)
    yield size_row("`pack` of an int4 ONNX with float16 scales", program, packed)

    before = packed.stat().st_size
    modelfmt.edit(packed, set={"stage": "beta"})
    added = packed.stat().st_size - before
    yield Row("what an `edit` adds to it", "< 1 MB", f"{added / 1e6:.3f} MB", added < 1e6)

    files = {"int4": packed, "a small file": material.write_sized(folder / "small.bin", 30_000)}
    times = interleaved({name: process("readmodel", "--input", f) for name, f in files.items()})
    work = "`readmodel --input` on it"
    yield time_row(work, times, ours="int4", peer="a small file", at_most=1.1)
