"""ExecuTorch's data files, in both layouts of flat_tensor.fbs."""

import struct

from tests.vendors.builders.flat import build, scalar, vector

INT8, INT64, FLOAT32, QUINT4X2 = 1, 4, 6, 16
VALUES = struct.pack("<6f", 1, 2, 3, 4, 5, 6)


def entry(key, segment, shape=None, dtype=FLOAT32, order=None):
    """Without a shape, it is a blob."""
    layout = None
    if shape is not None:
        layout = {
            0: scalar("b", dtype),
            1: vector("i", shape),
            2: bytes(order or range(len(shape))),
        }
    return {0: key, 1: scalar("I", segment), 2: layout}


def old_tensor(key, shape, offset, dtype=FLOAT32):
    layout = {1: scalar("b", dtype), 2: vector("i", shape), 3: bytes(range(len(shape)))}
    return {0: key, **layout, 5: scalar("Q", offset)}


def file(entries, segments, *, old_tensors=None, version=None):
    data, table = b"", []
    for segment in segments:
        data += bytes(-len(data) % 16)
        table.append({0: scalar("Q", len(data)), 1: scalar("Q", len(segment))})
        data += segment
    if old_tensors is None:
        root = {1: table, 2: entries}
    else:
        root = {1: scalar("I", 16), 2: old_tensors, 3: table, 4: entries}
    flatbuffer = build({0: scalar("I", version), **root}, b"FT01")
    start = 48 + len(flatbuffer) + -len(flatbuffer) % 16
    header = struct.pack("<4sI4Q8x", b"FH01", 40, 48, len(flatbuffer), start, len(data))
    root_offset = struct.pack("<I", struct.unpack_from("<I", flatbuffer)[0] + len(header))
    return (root_offset + b"FT01" + header + flatbuffer[8:]).ljust(start, b"\0") + data


def holding(*keys, shape=(2, 3)):
    return file([entry(key, 0, shape) for key in keys], [VALUES])


def mixed():
    entries = [
        entry("embed", 0, [2, 3]),
        entry("head", 0, [2, 3]),
        entry("transposed", 1, [2, 3], order=[1, 0]),
        entry("blob", 2),
    ]
    return file(entries, [VALUES, VALUES, b"opaque"])


def old_layout():
    tensors = [old_tensor("weight", [2, 2], 0), old_tensor("bias", [2], 16)]
    return file([entry("blob", 1)], [VALUES, b"opaque"], old_tensors=tensors)


def samples():
    return {"mixed.ptd": mixed(), "old.ptd": old_layout()}
