"""Small TFLite files, by the slots of the format's schema."""

import io
import struct
import zipfile

from flatbuffers import flexbuffers

from tests.support import FIXTURES
from tests.vendors.builders.flat import build, scalar, vector

FLOAT32, INT32, UINT8, STRING, INT8 = 0, 2, 3, 5, 9
SCORE_LABELS, VALUE_LABELS, VOCABULARY = 2, 3, 5


def tensor(name, shape, dtype=INT8, *, buffer=0, quant=None, signature=None, external=None):
    fields = {0: vector("i", shape), 1: scalar("b", dtype), 2: scalar("I", buffer), 3: name}
    return fields | {4: quant, 7: vector("i", signature), 10: scalar("I", external)}


def quant(scales, zero_points, axis=0):
    return {2: vector("f", scales), 3: vector("q", zero_points), 6: scalar("i", axis)}


def operator(operands, results, more=None):
    return {1: vector("i", operands), 2: vector("i", results), **(more or {})}


def subgraph(tensors, inputs, outputs, operators=(), name=None):
    return {0: tensors, 1: vector("i", inputs), 2: vector("i", outputs), 3: [*operators], 4: name}


def signature(key, graph, inputs=()):
    aliases = [{0: alias, 1: scalar("I", index)} for alias, index in inputs]
    return {0: aliases, 2: key, 4: scalar("I", graph)}


def model(subgraphs, buffers=(), *, custom=None, signatures=(), metadata=None, slots=()):
    tables = [{}] + [data if isinstance(data, dict) else {0: data} for data in buffers]
    entries = []
    for name, data in (metadata or {}).items():
        entries.append({0: name, 1: scalar("I", len(tables))})
        tables.append({0: data})
    root = {0: scalar("I", 3), 1: [{1: custom}], 2: subgraphs, 4: tables, 6: entries}
    return build(root | {7: [*signatures]} | dict(slots), b"TFL3")


def two_signatures():
    """`loop` calls the third subgraph, which `plain` does not."""
    calls_third = {3: scalar("B", 93), 4: {0: scalar("i", 2), 1: scalar("i", 2)}}
    io = [tensor("x", [2]), tensor("y", [2])]
    graphs = [
        subgraph(io, [0], [1], [operator([0], [1])]),
        subgraph(io, [0], [1], [operator([0], [1], calls_third)]),
        subgraph([tensor("x", [4], buffer=1)], [], [0]),
    ]
    signatures = [signature("plain", 0, [("pixels", 0)]), signature("loop", 1)]
    return model(graphs, [b"abcd"], signatures=signatures)


def with_outside_buffer():
    graph = subgraph([tensor("w", [8], buffer=1)], [], [0])
    return model([graph], [{1: scalar("Q", 512), 2: scalar("Q", 8)}]).ljust(512) + bytes(range(8))


def with_data_file(name="data/w.bin", packing="unpacked", *, offset=64, id_=7):
    """y = x + w, where w is 16 bytes of the file `name`."""
    x, y = (tensor(name, [1, 4], FLOAT32) for name in "xy")
    add = operator([0, 1], [2], {3: scalar("B", 11), 4: {}})
    graph = subgraph([x, tensor("w", [1, 4], FLOAT32, external=7), y], [0], [2], [add])
    place = {1: scalar("I", 1), 2: scalar("Q", offset), 3: scalar("Q", 16), 4: packing}
    return model([graph], slots={8: [{}, {0: name}], 9: [{0: scalar("I", id_), **place}]})


def archive(files):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as file:
        for name, text in files.items():
            file.writestr(zipfile.ZipInfo(name), text)
    return stream.getvalue()


def with_labels():
    return two_signatures() + archive({"labels.txt": "cat\ndog\n"})


def image_entry(mean=None, std=None, *, color=1, size=None):
    """An input's entry in TFLite Metadata. `size` is a width and a height."""
    default_size = size and {0: scalar("I", size[0]), 1: scalar("I", size[1])}
    content = {0: scalar("B", 2), 1: {0: scalar("b", color), 1: default_size}}
    normalization = {0: scalar("B", 1), 1: {0: vector("f", mean), 1: vector("f", std)}}
    return {0: "photo", 3: content, 4: [normalization] if mean or std else None}


def output_entry(*files):
    """Each file is a name, a type and perhaps a locale."""
    tables = [{0: name, 2: scalar("b", kind), 3: [*rest, None][0]} for name, kind, *rest in files]
    return {0: "probability", 6: tables}


def authors_metadata(inputs=(), outputs=(), slots=()):
    root = {0: "Pets", 2: "v2", 3: [{2: [*inputs], 3: [*outputs]}], 4: "", 5: "MIT"}
    return build(root | dict(slots), b"M001")


def pixel_classifier(metadata, dtype=FLOAT32, scaling=None, *, outputs=1, signature=None):
    """It runs. Each output has the three values of its input, which is an image of one pixel."""
    image = tensor("image", [1, 1, 1, 3], dtype, quant=scaling, signature=signature)
    scores = [tensor(f"y{i}", [1, 3], dtype, quant=scaling) for i in range(outputs)]
    results = range(2, 2 + outputs)
    tensors = [image, tensor("shape", [2], INT32, buffer=1), *scores]
    graph = subgraph(tensors, [0], results, [operator([0, 1], [i]) for i in results])
    reshape = {1: [{0: scalar("b", 22), 3: scalar("i", 22)}]}
    entries = metadata and {"TFLITE_METADATA": metadata}
    return model([graph], [struct.pack("<2i", 1, 3)], metadata=entries, slots=reshape)


def with_authors_metadata():
    image = image_entry([1, 2, 3], [2], size=(8, 6))
    metadata = authors_metadata([image], [output_entry(("names", SCORE_LABELS, "en"))])
    return pixel_classifier(metadata, signature=[1, -1, -1, 3]) + archive({"names": "r\ng\nb"})


def compiled(custom, options=b"", metadata=None):
    io = [tensor("x", [2]), tensor("y", [2])]
    graph = subgraph(io, [0], [1], [operator([0], [1], {5: options})])
    return model([graph], custom=custom, metadata=metadata)


def for_qualcomm():
    options = flexbuffers.Dumps({"bytecode_offset": 1024, "bytecode_size": 64, "name": "qnn"})
    stamp = b"Qualcomm".ljust(125, b"\0") + b"SM8750".ljust(125, b"\0")
    return compiled("DISPATCH_OP", bytes(options), {"LiteRtStamp": stamp}).ljust(1088, b"q")


def edge_tpu_options(*executables, version="cl/123"):
    """Each executable is its bytes of parameters, its bytes of scratch, and its type."""
    tables = [
        {4: scalar("i", scratch), 6: bytes(parameters), 10: "beagle", 13: scalar("h", kind)}
        for parameters, scratch, kind in executables
    ]
    multi_executable = build({0: [build(table) for table in tables]})
    package = build({0: scalar("i", 14), 1: multi_executable, 4: version}, b"DWN1")
    text = "?" * len(package)  # FlexBuffers' builder only takes strings of text
    options = bytes(flexbuffers.Dumps({"1": 0, "4": text, "5": -1}))
    return options.replace(text.encode(), package)


def for_edge_tpu():
    return compiled("edgetpu-custom-op", edge_tpu_options((7, 320, 2), (64, 0, 1)))


def with_conversion_metadata():
    environment = {0: "2.19.0", 1: scalar("I", 2), 2: scalar("i", 2), 3: scalar("Q", 0xABC)}
    options = {0: vector("i", [1001, 3002, 9]), 1: scalar("B", 1), 4: [{0: vector("I", [1, 4])}]}
    metadata = {
        "CONVERSION_METADATA": build({0: environment, 1: options}),
        "reduced_precision_support": b"fp16accfp32",
    }
    return compiled(None, metadata=metadata)


def for_ethos_u():
    stream = b"COP1" + struct.pack("<II", 0x100001, 0x10000009)
    sizes = {"stream": 12, "flash": 40, "scratch": 100, "fast": 100, "x": 2, "y": 2}
    buffers = {"stream": 1, "flash": 2}
    tensors = [tensor(name, [size], buffer=buffers.get(name, 0)) for name, size in sizes.items()]
    graph = subgraph(tensors, [4], [5], [operator([0, 1, 2, 3, 4], [5])])
    plan = {"OfflineMemoryAllocation": struct.pack("<9i", 0, 1, 6, -1, -1, 0, 0, 0, 16)}
    return model([graph], [stream, bytes(40)], custom="ethos-u", metadata=plan)


def with_separate_io():
    """Two runs of the NPU, and a tensor between them."""
    stream = struct.pack("<4s24x4s8xI4xI", b"COP2", b"VEUM", 0x10000009, 2)
    sizes = {"stream": len(stream), "flash": 40, "scratch": 100, "x": 2, "between": 30, "y": 2}
    buffers = {"stream": 1, "flash": 2}
    tensors = [tensor(name, [size], buffer=buffers.get(name, 0)) for name, size in sizes.items()]
    steps = [operator([0, 1, 2, 2, 3], [4]), operator([0, 1, 2, 2, 4], [5])]
    return model([subgraph(tensors, [3], [5], steps)], [stream, bytes(40)], custom="ethos-u")


def samples():
    builders = (two_signatures, with_outside_buffer, with_labels)
    builders += (for_qualcomm, for_ethos_u, with_separate_io, for_edge_tpu)
    builders += (with_conversion_metadata, with_authors_metadata)
    fixture = {"colors": (FIXTURES / "colors.tflite").read_bytes()}
    return fixture | {builder.__name__: builder() for builder in builders}


def bundles():
    return {"data_file": {"m.tflite": with_data_file(), "data/w.bin": bytes(80)}}
