"""Core ML models that Apple's coremltools writes, against what it reads from them."""

from collections import Counter

import numpy as np
import pytest

import modelfmt
from modelfmt.vendors.coreml import schema

RNG = np.random.default_rng(0)
FILTERS, MATRIX = RNG.normal(size=(16, 3, 3, 3)), RNG.normal(size=(12, 16))
MACS, PARAMETERS = 16 * 6 * 8 * 27 + 12 * 16, FILTERS.size + MATRIX.size + 12


@pytest.fixture(scope="module")
def ct():
    return pytest.importorskip("coremltools")  # It takes seconds, so not while collecting.


def convert(ct, **options):
    mb = ct.converters.mil.Builder
    target = options.get("minimum_deployment_target")

    @mb.program([mb.TensorSpec((1, 3, 8, 10))], opset_version=target)
    def program(photo):
        x = mb.conv(x=photo, weight=FILTERS.astype("f"))
        x = mb.reduce_mean(x=x, axes=[2, 3])
        return mb.linear(x=x, weight=MATRIX.astype("f"), bias=np.arange(12, dtype="f"), name="y")

    return ct.convert(program, skip_model_load=True, **options)


def opened(model, path):
    model.save(str(path))
    return modelfmt.open(path)


def compute(file):
    return modelfmt.to_report(file)["compute"]


def test_our_tables_are_the_schemas(ct):
    for table, message, first in [
        (schema.MODEL_TYPES, ct.proto.Model_pb2.Model, 200),
        (schema.LAYER_TYPES, ct.proto.NeuralNetwork_pb2.NeuralNetworkLayer, 100),
    ]:
        assert table == {f.number: f.name for f in message.DESCRIPTOR.fields if f.number >= first}
    theirs = {number: name for name, number in ct.proto.MIL_pb2.DataType.items() if number}
    assert {number: name.replace("_", "") for number, name in schema.MIL_DTYPES.items()} == theirs


COMPRESSIONS = {
    "palette": ("palettize_weights", "OpPalettizerConfig", {"mode": "uniform", "nbits": 4}),
    "pruned": ("prune_weights", "OpMagnitudePrunerConfig", {"target_sparsity": 0.5}),
    "channels": ("linear_quantize_weights", "OpLinearQuantizerConfig", {"mode": "linear"}),
    "blocks": (
        "linear_quantize_weights",
        "OpLinearQuantizerConfig",
        {"mode": "linear", "dtype": "int4", "granularity": "per_block", "block_size": 4},
    ),
}


@pytest.mark.parametrize(
    ("target", "compression"),
    [*(("iOS16", name) for name in [*COMPRESSIONS][:3]), *(("iOS18", n) for n in COMPRESSIONS)],
)
def test_a_compressed_program(ct, tmp_path, target, compression):
    optimize, (function, config, options) = ct.optimize.coreml, COMPRESSIONS[compression]
    config = optimize.OptimizationConfig(getattr(optimize, config)(weight_threshold=50, **options))
    model = convert(ct, minimum_deployment_target=ct.target[target])
    model = getattr(optimize, function)(model, config)
    [block] = model.get_spec().mlProgram.functions["main"].block_specializations.values()
    with opened(model, tmp_path / "m.mlpackage") as file:
        counts = {row.op: row.count for row in file.operators()}
        assert counts == Counter(operation.type for operation in block.operations)
        assert compute(file) == {"parameters": PARAMETERS, "macs": MACS}
        if compression != "pruned":
            dense = optimize.get_weights_metadata(optimize.decompress_weights(model), 50).values()
            [matrix] = [weight.val for weight in dense if weight.val.shape == MATRIX.shape]
            name, quant = list(file.models["main"].quant_info.items())[-1]
            assert decoded(file.weights(), name, quant) == pytest.approx(matrix, abs=0.01)


def decoded(weights, name, quant):
    """The matrix that a quantized weight stands for, by what the report says of it."""
    stored = weights[name]
    if quant.scheme == "lookup_table":
        if stored.ndim == 1:  # Up to iOS 17, the file calls packed indices bytes.
            stored = np.stack([stored & 15, stored >> 4], axis=1).reshape(MATRIX.shape)
        return weights[quant.parameters["table_from"]].ravel()[stored.astype(int)]
    assert quant.axis == (1 if quant.block_size else 0)
    scale, zero_point = (
        weights[each].astype("f").reshape(len(stored), -1).repeat(quant.block_size or 1, axis=1)
        for each in (quant.scale_from, quant.zero_point_from)
    )
    return (stored.astype("f") - zero_point) * scale


@pytest.mark.parametrize("kind", ["mlprogram", "neuralnetwork"])
@pytest.mark.parametrize("labels", [list("abcdefghijkl"), list(range(5, 17))])
def test_an_image_classifier(ct, tmp_path, kind, labels):
    photo = ct.ImageType("photo", (1, 3, 8, 10), scale=0.25, bias=[-1, -2, -3], color_layout="BGR")
    classes = ct.ClassifierConfig(labels)
    model = convert(ct, convert_to=kind, inputs=[photo], classifier_config=classes)
    with opened(model, tmp_path / "m.mlpackage") as file:
        found = file.models["main"]
        assert (found.info["labels"], found.info["version"]) == (labels, ct.__version__)
        assert found.preprocess["photo"] == modelfmt.Preprocess(
            color="BGR", mean=[4, 8, 12], scale=[0.25], compiled_in=True
        )
        assert compute(file)["parameters"] == PARAMETERS
        assert next(iter(file.weights().values())) == pytest.approx(FILTERS, abs=0.01)


@pytest.mark.parametrize(("bits", "mode"), [(8, "linear"), (3, "linear"), (5, "linear_lut")])
def test_a_quantized_network(ct, tmp_path, bits, mode):
    tools = ct.models.neural_network.quantization_utils
    spec = tools.quantize_weights(convert(ct, convert_to="neuralnetwork"), bits, mode).get_spec()
    with modelfmt.open(spec.SerializeToString()) as file:
        name, quant = next(iter(file.models["main"].quant_info.items()))
        stream = np.unpackbits(np.frombuffer(file.weights().raw(name), "B"))[: FILTERS.size * bits]
    stored = (stream.reshape(-1, bits) @ (1 << np.arange(bits))[::-1]).reshape(16, -1)
    if mode == "linear":
        ours = stored * np.c_[list(quant.scale)] + np.c_[quant.parameters["bias"]]
    else:
        ours = np.take(quant.parameters["table"], stored)
    tools._dequantize_nn_spec(spec.neuralNetwork)
    theirs = spec.neuralNetwork.layers[0].convolution.weights.floatValue
    assert quant.dtype == f"UINT{bits}"
    assert ours.ravel() == pytest.approx(np.array(theirs), abs=1e-5)


def test_every_weight_of_every_layer_is_found(ct):
    """Put a weight wherever the schema allows one, except in a recurrent layer's activations."""
    spec, expected = ct.proto.Model_pb2.Model(specificationVersion=4), []
    spec.description.input.add(name="x")

    def fill(message):
        for field in message.DESCRIPTOR.fields:
            type_name = field.message_type and field.message_type.name
            if type_name in ("WeightParams", "LSTMWeightParams"):
                child = getattr(message, field.name)
                child = child.add() if hasattr(child, "add") else child
                if type_name == "WeightParams":
                    expected.append(len(expected))
                    child.floatValue.append(expected[-1])
                else:
                    fill(child)

    for name in schema.LAYER_TYPES.values():
        parameters = getattr(spec.neuralNetwork.layers.add(name=name), name)
        parameters.SetInParent()
        fill(parameters)
    for name in ("PReLU", "parametricSoftplus"):
        fill(getattr(spec.neuralNetwork.layers.add(name=name).activation, name))
    with pytest.warns(modelfmt.ModelWarning, match="does not fit"):
        file = modelfmt.open(spec.SerializeToString())
    with file:
        assert sorted(weight.item() for weight in file.weights().values()) == expected


def test_functions_with_state_and_a_pipeline(ct, tmp_path):
    mb, types = ct.converters.mil.Builder, ct.converters.mil.mil.types
    specs = [mb.TensorSpec((1, 12), types.fp16), mb.StateTensorSpec((1, 12), types.fp16)]

    @mb.program(specs, opset_version=ct.target.iOS18)
    def accumulate(y, total):
        return mb.coreml_update_state(state=total, value=mb.add(x=y, y=mb.read_state(input=total)))

    @mb.program([mb.TensorSpec((1, 12))])
    def project(y):
        return mb.matmul(x=y, y=MATRIX.astype("f"), name="z")

    options = {"minimum_deployment_target": ct.target.iOS18}
    functions = ct.utils.MultiFunctionDescriptor()
    models = {"see": convert(ct, **options)}
    models["add"] = ct.convert(accumulate, skip_model_load=True, **options)
    for name, model in models.items():
        model.save(path := str(tmp_path / f"{name}.mlpackage"))
        functions.add_function(path, "main", name)
    functions.default_function_name = "add"
    ct.utils.save_multifunction(functions, str(tmp_path / "both.mlpackage"))
    with modelfmt.open(tmp_path / "both.mlpackage") as file:
        add, see = file.models.values()
        assert add.info["state"] == [{"name": "total", "dtype": "FLOAT16", "shape": [1, 12]}]
        assert (add.mem_usage.weights, see.mem_usage.weights) == (0, 2 * PARAMETERS)

    pipeline = ct.utils.make_pipeline(convert(ct), ct.convert(project, skip_model_load=True))
    with opened(pipeline, tmp_path / "pipeline.mlpackage") as file:
        assert compute(file) == {"parameters": PARAMETERS + MATRIX.size, "macs": MACS + MATRIX.size}
        assert list(file.weights().values())[-1] == pytest.approx(MATRIX, abs=0.01)


def test_a_networks_shapes_are_those_that_the_converter_knew(ct):
    mb = ct.converters.mil.Builder

    def ones(*shape):
        return np.ones(shape, "f")

    def custom(*amounts):
        return {"pad_type": "custom", "pad": list(amounts)}

    @mb.program([mb.TensorSpec((2, 3, 41, 52))])
    def program(x):
        x = mb.conv(x=x, weight=ones(4, 3, 3, 2), strides=[2, 1], **custom(1, 0, 2, 1))
        x = mb.conv(x=x, weight=ones(6, 2, 3, 3), dilations=[2, 1], groups=2)
        x = mb.conv(x=x, weight=ones(4, 6, 3, 3), strides=[2, 3], pad_type="same")
        x = mb.conv_transpose(x=x, weight=ones(4, 5, 3, 3), strides=[2, 2], **custom(1, 1, 0, 0))
        x = mb.max_pool(
            x=x, kernel_sizes=[3, 3], strides=[2, 2], ceil_mode=True, **custom(1, 1, 1, 1)
        )
        x = mb.upsample_nearest_neighbor(x=x, scale_factor_height=2, scale_factor_width=3)
        x = mb.max_pool(x=x, kernel_sizes=[3, 3], strides=[2, 2], pad_type="same")
        x = mb.pad(x=mb.relu(x=x), pad=[1, 2, 3, 4], mode="reflect")
        x = mb.pad(x=mb.tanh(x=x), pad=[0, 0, 1, 0, 0, 0, 0, 2])
        x = mb.max_pool(x=x, kernel_sizes=[2, 3], strides=[2, 2], pad_type="valid")
        x = mb.concat(
            values=[x, mb.sub(x=x, y=mb.reduce_max(x=x, axes=[1], keep_dims=True))], axis=1
        )
        x = mb.reduce_sum(x=mb.transpose(x=x, perm=[0, 2, 3, 1]), axes=[-2])
        x = mb.matmul(x=x, y=mb.relu(x=x), transpose_x=True)
        x = mb.reshape(x=mb.matmul(x=x, y=ones(12, 6)), shape=[-1, 4, 3])
        x = mb.squeeze(x=mb.expand_dims(x=x, axes=[1, -1]), axes=[-1])
        return mb.linear(x=mb.flatten2d(x=x), weight=ones(7, 12))

    shapes = {var.name: var.shape for op in program["main"].operations for var in op.outputs}
    options = {"pass_pipeline": ct.PassPipeline.EMPTY, "skip_model_load": True}
    network = ct.convert(program, convert_to="neuralnetwork", **options)
    with modelfmt.open(network.get_spec().SerializeToString()) as file:
        ours = {layer.outputs[0]: layer.shapes[0] for layer in file.layers()}
        assert [layer.op for layer in file.layers() if None in layer.shapes] == []
        assert file.models["main"].outputs[0].shape == (12, 7)
    common = ours.keys() & shapes.keys()
    assert len(common) > 20
    assert {name: ours[name] for name in common} == {name: shapes[name] for name in common}
