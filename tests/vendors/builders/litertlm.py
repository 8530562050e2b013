"""LiteRT-LM files, by the slots of the header's schema. Sections lie closer than in real files."""

import struct

from tests.vendors.builders import proto, tflite
from tests.vendors.builders.flat import build, scalar

DATA, MODEL, SENTENCEPIECE, SETTINGS, HF_TOKENIZER, WEIGHTS = 1, 3, 4, 5, 6, 7
_HEADER_START, _ALIGNMENT = 32, 64


def pairs(values):
    """A value is a string, or else its union's tag and a `scalar`."""
    tagged = {key: (9, value) if isinstance(value, str) else value for key, value in values.items()}
    return [{0: key, 1: scalar("B", tag), 2: {0: value}} for key, (tag, value) in tagged.items()]


def section(type_, data, **items):
    return type_, data, items


def litertlm(*sections, system=None, version=(1, 7, 0), extents=None):
    """`extents` replaces the begin and the end that each section states."""

    def header(places):
        tables = [
            {0: pairs(items), 1: scalar("Q", begin), 2: scalar("Q", end), 3: scalar("B", type_)}
            for (type_, _, items), (begin, end) in zip(sections, places, strict=True)
        ]
        return build({0: {0: pairs(system or {})}, 1: {0: tables}})

    header_end = _HEADER_START + len(header([(0, 0)] * len(sections)))
    body, places = b"", []
    for _, data, _ in sections:
        body += bytes(-(header_end + len(body)) % _ALIGNMENT)
        places.append((header_end + len(body), header_end + len(body) + len(data)))
        body += data
    return (
        struct.pack("<8s3I4xQ", b"LITERTLM", *version, header_end)
        + header(extents or places)
        + body
    )


def with_weights(weights=bytes(80)):
    """y = x + w, where w is the 16 bytes at 64 of `weights`."""
    return litertlm(
        section(WEIGHTS, weights, model_type="tf_lite_embedder"),
        section(MODEL, tflite.with_data_file("tflite_weights"), model_type="tf_lite_embedder"),
    )


def language_model():
    return litertlm(
        section(SETTINGS, proto.encode({5: 4096, 6: {4: {}}, 7: "{{ x }}", 14: "0.9"})),
        section(SENTENCEPIECE, b"pieces"),
        section(MODEL, tflite.two_signatures(), backend_constraint="cpu,gpu", note="fast"),
        section(MODEL, tflite.with_outside_buffer(), model_type="TF_LITE_EMBEDDER"),
        system={"author": "us", "revision": (6, scalar("i", -7))},
    )


def samples():
    return {
        "language_model": language_model(),
        "with_weights": with_weights(),
        "no_model": litertlm(section(HF_TOKENIZER, bytes(40)), version=(1, 1, 0)),
    }
