"""ExecuTorch programs. Slots are those of its program.fbs."""

import struct

from tests.vendors.builders import ptd
from tests.vendors.builders.flat import build, scalar, vector

DTYPES = {"UINT8": 0, "INT8": 1, "INT64": 4, "FLOAT16": 5, "FLOAT32": 6, "BFLOAT16": 15}
WEIGHT = struct.pack("<6f", 1, 2, 3, 4, 5, 6)
BOUNDED, UNBOUNDED = 1, 2


def value(tag, body):
    return {0: scalar("B", tag), 1: body}


def tensor(shape, dtype="FLOAT32", *, order=None, dynamism=None, planned=True, slots=()):
    body = {
        0: scalar("b", DTYPES[dtype]),
        2: vector("i", shape),
        3: bytes(range(len(shape)) if order is None else order),
        6: {0: scalar("I", 1)} if planned else None,
        8: scalar("b", dynamism),
    }
    return value(5, body | dict(slots))


def constant(shape, index=None, *, name=None, **options):
    """Without an index, its data is in another file."""
    extra = {1: name, 2: scalar("b", index is None)} if name else None
    return tensor(shape, planned=False, slots={5: scalar("I", index), 9: extra}, **options)


def integer(number):
    return value(2, {0: scalar("q", number or None)})


def real(number):
    return value(4, {0: scalar("d", number)})


def delegate(backend, index, *, inline=False, options=()):
    specs = [{0: key, 1: data} for key, data in dict(options).items()]
    return {0: backend, 1: {0: scalar("b", not inline), 1: scalar("I", index)}, 2: specs}


def method(name, inputs, outputs, *, others=(), delegates=(), arenas=(64,), instructions=1):
    count = len(inputs) + len(outputs)
    return {
        0: name,
        2: [*inputs, *outputs, *others],
        3: vector("i", range(len(inputs))),
        4: vector("i", range(len(inputs), count)),
        5: [{2: [{} for _ in range(instructions)]}],
        7: list(delegates),
        8: vector("q", [0, *arenas]),
    }


def simple(name="forward", **options):
    return method(name, [tensor([1, 3])], [tensor([1, 2])], **options)


def getter(name, *results):
    return method(name, [], results, arenas=(), instructions=0)


def file(methods, segments=(), *, constants=None, named=(), header_length=32, slots=()):
    """`constants` are offsets into the first segment; `named` maps keys to segments."""
    data, table = b"", []
    for segment in segments:
        data += bytes(-len(data) % 16)
        table.append({0: scalar("Q", len(data)), 1: scalar("Q", len(segment))})
        data += segment
    root = {
        1: methods,
        4: table,
        5: constants and {1: vector("Q", [0, *constants])},
        7: [{0: key, 1: scalar("I", index)} for key, index in dict(named).items()],
    }
    flatbuffer = build(root | dict(slots), b"ET12")
    if not data:
        return flatbuffer
    size = len(flatbuffer) + 32
    start = size + -size % 16
    total = len(data) if header_length >= 32 else 0
    header = struct.pack("<4sIQQQ", b"eh00", header_length, size, start, total)
    root_offset = struct.pack("<I", struct.unpack_from("<I", flatbuffer)[0] + len(header))
    return (root_offset + b"ET12" + header + flatbuffer[8:]).ljust(start, b"\0") + data


def with_constants(**options):
    others = [constant([2, 3], 1, name="fc.weight"), constant([6], 1), constant([2], 2)]
    segment = WEIGHT + bytes(8) + WEIGHT[:8]
    return file([simple(others=others)], [segment], constants=[0, 32], **options)


def with_mutable_tensors():
    """A constant and two tensors with initial values, each the first of a list of its own."""
    others = [
        constant([2], 1, name="frozen"),
        tensor([2], slots={5: scalar("I", 1), 9: {1: "trained"}}),
        tensor([2], slots={5: scalar("I", 1), 9: {0: scalar("Q", 1), 1: "state"}}),
    ]
    lists = [{0: scalar("I", 1), 1: vector("Q", [0, offset])} for offset in (0, 8)]
    return file([simple(others=others)], [WEIGHT[:8], WEIGHT[8:]], constants=[0], slots={6: lists})


def with_xnnpack(*keys, holds_w=True):
    """The delegate needs `keys`, of which the program may hold `w`."""
    graph = build({8: [{}, *({2: key} for key in keys)]}, b"XN01")
    compiled = struct.pack("<4x4sHII", b"XH00", 30, 32, len(graph)).ljust(32, b"\0") + graph
    forward = simple(delegates=[delegate("XnnpackBackend", 0)])
    return file([forward], [compiled, WEIGHT], named={"w": 1} if holds_w else {})


def with_inline_data():
    """As programs were before they had segments."""
    forward = simple(others=[constant([2, 3], 1)], delegates=[delegate("Old", 0, inline=True)])
    return file([forward], slots={2: [{}, {0: WEIGHT}], 3: [{0: b"p" * 40}]})


def delegated(names=("forward",)):
    delegates = [
        delegate("Npu", 0, options={"target": b"npu-2", "level": b"\x02\0\0\0"}),
        delegate("Npu", 0, options={"target": b"npu-2", "level": b"\x02\0\0\0"}),
        delegate("Npu", 1, options={"target": b"dsp", "table": bytes(1025)}),
        delegate("Cpu", 1),
    ]
    methods = [simple(name, delegates=delegates) for name in names]
    return file(methods, [b"a" * 50, b"b" * 30, WEIGHT], named={"w": 2, "w_again": 2})


def with_getters():
    getters = [
        getter("get_bos_id", integer(0)),
        getter("get_eos_ids", integer(2), integer(3)),
        getter("get_floor", real(float("-inf"))),
        getter("use_cache", value(3, {})),
        getter("get_family", value(6, {0: "tiny"})),
        getter("get_table", constant([4], name="table")),
    ]
    return file([simple("encode"), *getters, simple()])


def with_varied_arguments():
    inputs = [
        tensor([1, 3, 4, 5], order=[0, 2, 3, 1], planned=False),
        tensor([2, 8], "INT64", dynamism=BOUNDED, planned=False),
        integer(7),
    ]
    outputs = [tensor([1, 1], "BFLOAT16", dynamism=UNBOUNDED), value(1, {})]
    return file([method("forward", inputs, outputs, arenas=[128, 32])])


def call(tag, index, arguments):
    return {0: scalar("B", tag), 1: {0: scalar("i", index), 1: vector("i", arguments)}}


def with_calls(backend="EthosUBackend", *, options=(), transposed=False, jumps=False):
    """A delegate, a convolution, a split, a matrix product, and a custom kernel."""
    others = [
        tensor([1, 3, 4, 4]),  # 2: the delegate's result
        constant([2, 3, 1, 1], 1, name="filter"),
        value(3, {0: scalar("B", transposed)}),
        tensor([1, 2, 5, 5]),  # 5: the convolution's result
        tensor([5, 5]),
        tensor([5, 5]),
        value(10, {0: vector("i", [6, 7])}),
        tensor([5, 5]),  # 9: the product
    ]
    instructions = [
        call(2, 0, [0, 2]),
        call(1, 0, [2, 3, 4, 4, 4, 4, 4, 4, 4, 5, 5]),
        call(1, 1, [5, 8, 8]),
        call(1, 2, [6, 7, 9, 9]),
        call(1, 3, [9, 1, 1]),
        {0: scalar("B", 4 if jumps else 5), 1: {}},
    ]
    names = ("aten::convolution", "aten::split_copy", "aten::mm", "mine::score")
    delegates = [delegate(backend, 1, options=options)]
    forward = simple(others=others, delegates=delegates)
    forward |= {5: [{2: instructions}], 6: [{0: name, 1: "out"} for name in names]}
    return file([forward], [WEIGHT, b"p" * 16], constants=[0])


def samples():
    return {
        "constants.pte": with_constants(),
        "short_header.pte": with_constants(header_length=24),
        "mutable.pte": with_mutable_tensors(),
        "xnnpack.pte": with_xnnpack("w"),
        "inline.pte": with_inline_data(),
        "delegated.pte": delegated(["prefill", "decode"]),
        "calls.pte": with_calls(),
        "getters.pte": with_getters(),
        "arguments.pte": with_varied_arguments(),
        "external.pte": file([simple(others=[constant([2, 3], name="fc.weight")])]),
    }


def bundles():
    constant_outside = file([simple(others=[constant([2, 3], name="fc.weight")])])
    return {
        "constant_in_ptd": {"m.pte": constant_outside, "m.ptd": ptd.holding("fc.weight")},
        "delegate_in_ptd": {"m.pte": with_xnnpack("w", "outside"), "m.ptd": ptd.holding("outside")},
    }
