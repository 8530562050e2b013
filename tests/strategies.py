"""Hypothesis strategies for models that use every field."""

from dataclasses import replace

from hypothesis import strategies as st

from modelfmt import Calibration, Layer, MemUsage, Model, Preprocess, Profile, Quant, Tensor
from modelfmt.model.measurements import OutputAccuracy
from modelfmt.model.tensor import with_packed_stride

names = st.text(min_size=1, max_size=6)
sizes = st.integers(0, 2**50)
reals = st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | reals | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=6,
)
maps = st.dictionaries(names, values, max_size=3)


def maybe(strategy):
    return st.none() | strategy


@st.composite
def tensors(draw, name):
    shape = draw(maybe(st.lists(st.integers(-1, 5), max_size=4)))

    def per_dimension(strategy):
        exact = st.lists(strategy, min_size=len(shape or ()), max_size=len(shape or ()))
        return None if shape is None else draw(maybe(exact))

    tensor = Tensor(
        name=name,
        dtype=draw(maybe(st.sampled_from(["INT8", "INT4", "BFLOAT16", "POSIT7"]))),
        shape=shape,
        block_layout=per_dimension(st.integers(1, 8)),
        format=draw(st.sampled_from(["FMT_ND", "FMT_NHWC", "FMT_TILED"])),
        mem_type=draw(maybe(names)),
        dim_names=per_dimension(maybe(names)),
        upper_bound=per_dimension(st.integers(5, 9)),
        allocated_size=draw(maybe(sizes)),
        runtime_format=draw(maybe(st.just("FMT_NHWC"))),
        alias=draw(maybe(names)),
        sharing_tag=draw(maybe(names)),
    )
    if draw(st.booleans()):
        tensor = with_packed_stride(tensor)
    return replace(tensor, quant=draw(maybe(st.builds(Quant, scale=st.tuples(reals)))))


quants = st.builds(
    Quant,
    dtype=maybe(st.just("INT8")),
    scale=maybe(st.tuples(reals, reals)),
    zero_point=maybe(st.tuples(st.integers(-(2**63), 2**63 - 1))),
    axis=st.integers(-2, 2),
    block_size=maybe(st.integers(1, 64)),
    scale_from=maybe(names),
    zero_point_from=maybe(names),
    scheme=maybe(names),
    parameters=maps,
)
memories = st.builds(
    MemUsage,
    kernel=maybe(sizes),
    weights=maybe(sizes),
    inout=maybe(sizes),
    workspace=maybe(st.lists(sizes, max_size=2)),
    total=maybe(sizes),
    basis=st.dictionaries(
        st.sampled_from(["kernel", "weights", "inout", "workspace", "total"]),
        st.sampled_from(["declared", "computed", "estimated", "measured"]),
    ),
)
preprocessing = st.builds(
    Preprocess,
    color=maybe(st.just("BGR")),
    mean=maybe(st.tuples(reals, reals, reals)),
    scale=maybe(st.tuples(reals)),
    compiled_in=maybe(st.booleans()),
    resize=maybe(st.just("letterbox")),
    size=maybe(st.just((4, 6))),
    crop=maybe(st.just((0.875, 1.0))),
    pad_value=maybe(st.tuples(reals)),
    layout=maybe(st.just("NHWC")),
    yuv_format=maybe(st.just("YUV420SP")),
    yuv_matrix=maybe(st.just("BT709")),
    yuv_range=maybe(st.just("limited")),
)
accuracies = st.builds(
    OutputAccuracy,
    top1_agreement=maybe(st.floats(0, 1)),
    top5_agreement=maybe(st.floats(0, 1)),
    centered_cosine=maybe(reals),
    snr_db=maybe(reals),
    worst_input=maybe(names),
    worst_snr_db=maybe(reals),
    identical=st.booleans(),
    problem=maybe(names),
)
calibrations = st.builds(
    Calibration,
    method=names,
    sample_count=maybe(sizes),
    held_out_count=maybe(sizes),
    cosine=st.dictionaries(names, reals, max_size=2),
    outputs=st.dictionaries(names, accuracies, max_size=2),
    options=maps,
)
layers = st.builds(
    Layer,
    name=maybe(names),
    op=maybe(names),
    time_us=maybe(reals),
    id=maybe(sizes),
    uid=maybe(sizes),
    target=maybe(names),
    details=maps,
)
profiles = st.builds(
    Profile,
    name=maybe(names),
    total_us=maybe(reals),
    context=maps,
    statistics=maps,
    layers=st.lists(layers, max_size=2),
)


@st.composite
def models(draw):
    tensor_names = draw(st.lists(names, unique=True, max_size=3))
    io = [draw(tensors(name)) for name in tensor_names]
    return Model(
        name=draw(names),
        info=draw(maps),
        build_options=draw(maybe(maps)),
        inputs=io[:1],
        outputs=io[1:],
        quant_info=draw(st.dictionaries(names.map("inner/{}".format), quants, max_size=2)),
        vendor_quant_info=draw(maybe(st.lists(values, max_size=2))),
        mem_usage=draw(memories),
        preprocess=draw(st.dictionaries(names, preprocessing, max_size=1)),
        calibration=draw(maybe(calibrations)),
        profiles=draw(st.lists(profiles, max_size=2)),
        device=draw(maybe(st.integers(0, 7))),
        entry=draw(maybe(names)),
    )
