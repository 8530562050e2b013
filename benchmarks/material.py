"""Real weights, and the same weights in each format."""

import gguf
import ml_dtypes  # noqa: F401 (lets safetensors give bfloat16 to numpy)
import numpy as np
import safetensors.numpy

import modelfmt
from benchmarks.harness import download


def resnet50_file():
    return download("timm/resnet50.a1_in1k", "model.safetensors")


def smollm2_file():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")


def real_models():
    return {"ResNet-50": resnet50_file(), "SmolLM2": smollm2_file()}


def resnet50():
    return safetensors.numpy.load_file(resnet50_file())


def small_weights(count):
    """Distinct slices of real weights, 64 floats each, under names as long as real ones."""
    values = np.concatenate([array.ravel() for array in resnet50().values() if array.ndim == 4])
    rows = values[: count * 64].reshape(count, 8, 8)
    return {f"layers.{i // 100}.experts.{i % 100}.weight": row.copy() for i, row in enumerate(rows)}


def write_container(path, weights, **options):
    with modelfmt.Writer(path, sync=False, **options) as writer:
        writer.add(modelfmt.Model(name="net"), weights=weights)
    return path


def write_safetensors(path, weights):
    safetensors.numpy.save_file(weights, path)
    return path


def write_gguf(path, weights):
    writer = gguf.GGUFWriter(path, "net")
    for name, array in weights.items():
        writer.add_tensor(name, np.atleast_1d(array))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_sized(path, size, count=300):
    """A container of about `size` bytes, in `count` distinct weights."""
    block = np.random.default_rng(0).integers(0, 256, size // count, np.uint8)

    def weights():
        for index in range(count):
            block[:4].view("<u4")[0] = index
            yield f"layers.{index}.weight", block

    return write_container(path, weights())


def write_each_format(folder, weights):
    return (
        write_container(folder / "net.bin", weights),
        write_safetensors(folder / "net.safetensors", weights),
        write_gguf(folder / "net.gguf", weights),
    )
