"""MediaPipe bundles, written by `zipfile` as MediaPipe's own bundler writes them."""

import io
import zipfile

from tests.vendors.builders import tflite


def archive(files, method=zipfile.ZIP_STORED, *, zeros=0, zip64=False):
    """`files` maps names to bytes, or is a list of such pairs."""
    data = io.BytesIO(bytes(zeros))
    data.seek(zeros)
    with zipfile.ZipFile(data, "w") as written:
        for name, content in files.items() if isinstance(files, dict) else files:
            entry = zipfile.ZipInfo(name)
            entry.compress_type = method
            with written.open(entry, "w", force_zip64=zip64) as file:
                file.write(content)
    return data.getvalue()


def nested(depth):
    data = archive({"m.tflite": tflite.two_signatures()})
    for _ in range(depth - 1):
        data = archive({"inner.task": data})
    return data


def samples():
    inner = archive({"labelled.tflite": tflite.with_labels()}, zeros=2)
    language = {"METADATA": b"\x08\x01", "TF_LITE_PREFILL_DECODE": tflite.two_signatures()}
    return {
        "nested": archive({"inner.task": inner, "m.tflite": tflite.with_outside_buffer()}, zeros=2),
        "language_model": archive(language),
        "zip64": archive(
            {"m.tflite": tflite.with_data_file(), "data/w.bin": bytes(80)}, zip64=True
        ),
    }
