"""Core ML: a protobuf message in an `.mlmodel`, by itself or inside an `.mlpackage` folder.

The message describes the model's features, and then holds one type of model: an ML Program, an
older neural network, a pipeline of further models, or one of many classical models, which we only
name. A program may have several functions, and we report each as a model.

No file says where its operators run, since the device chooses that when it loads the model.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from modelfmt.errors import DamagedFileError, TruncatedFileError, UnsupportedFileError, in_file
from modelfmt.limits import MAX_NESTING, WorkBudget
from modelfmt.model.contents import ReadResult, Repairs, Submodel, Weight
from modelfmt.model.graph import Graph, Node
from modelfmt.model.memory import MemUsage, sum_or_none
from modelfmt.model.model import Model, changed
from modelfmt.model.preprocess import Preprocess
from modelfmt.model.tensor import Tensor
from modelfmt.vendors import signatures
from modelfmt.vendors.coreml import schema
from modelfmt.vendors.coreml.assembly import Assembly, Blob, Stage
from modelfmt.vendors.coreml.features import Feature, Signature, read_signatures, with_stride
from modelfmt.vendors.coreml.network import read_network
from modelfmt.vendors.coreml.package import BlobIndex, Package, open_package
from modelfmt.vendors.coreml.program import read_function
from modelfmt.wire import protobuf as pb, text
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import HEAD_BYTES
from modelfmt.wording import shorten

_PROGRAM = "mlProgram"
_NETWORKS = ("neuralNetwork", "neuralNetworkClassifier", "neuralNetworkRegressor")
_PIPELINES = ("pipeline", "pipelineClassifier", "pipelineRegressor")
_LABELLED = (
    "glmClassifier", "kNearestNeighborsClassifier", "neuralNetworkClassifier",
    "nonMaximumSuppression", "supportVectorClassifier", "treeEnsembleClassifier",
)  # fmt: skip
# These have no learned weights, and multiply no matrices.
_PLAIN = (
    "arrayFeatureExtractor", "categoricalMapping", "classConfidenceThresholding", "dictVectorizer",
    "featureVectorizer", "identity", "nonMaximumSuppression", "normalizer", "oneHotEncoder",
)  # fmt: skip
_MAX_STAGE_NAME_CHARS = 80
_PRODUCER_VERSION = "com.github.apple.coremltools.version"


def matches_folder(bundle: Bundle) -> bool:
    """Recognize a package. Its suffix is enough, so that a damaged manifest gets a clear error."""
    has_suffix = bundle.name.rstrip("/\\").lower().endswith(".mlpackage")
    return has_suffix or signatures.is_coreml(bundle)


def read(bundle: Bundle) -> ReadResult:
    package, repairs = open_package(bundle), Repairs()
    with in_file(package.model.name):
        functions = _read_functions(package, repairs)
        index = BlobIndex(package, _blobs(functions))
        submodels = [_submodel(function, package, index) for function in functions]
    return package.result(submodels, index, repairs)


def read_outline(bundle: Bundle) -> ReadResult:
    """Skip the records of the weights, each of which would cost a request on a server.

    The last one in each file is still read, since it shows whether that file is whole.
    """
    package, repairs = open_package(bundle), Repairs()
    with in_file(package.model.name):
        functions = _read_functions(package, repairs)
        last = {blob.path: blob for blob in sorted(_blobs(functions))}
        index = BlobIndex(package, last.values())
    return package.result([Submodel(function.outline) for function in functions], index, repairs)


class _Function(NamedTuple):
    outline: Model
    """Its info, inputs and outputs."""
    signature: Signature
    assembly: Assembly
    graph: Graph


def _blobs(functions: Iterable[_Function]) -> list[Blob]:
    return [blob for function in functions for blob in function.assembly.blobs.values()]


class _Typed(NamedTuple):
    """A model's message, with its type."""

    stored: schema.Model
    number: int
    model_type: str
    functions: Mapping[str, schema.FunctionEntry]
    """Those of a program, by name."""

    def body(self, type_: type[pb.MessageT]) -> pb.MessageT:
        return self.stored.child(self.number, type_)

    def pipeline(self) -> schema.Pipeline:
        if self.model_type == "pipeline":
            return self.body(schema.Pipeline)
        return self.body(schema.WrappedPipeline).pipeline


def _root(package: Package) -> _Typed:
    source = package.model
    text.refuse_failed_download(source.head(HEAD_BYTES))
    stored = schema.Model(source.data() if package.model_name else package.bundle.data)
    # Protobuf has no end mark, so truncation between two fields shows only in what is missing.
    if stored.one_of(schema.FIRST_MODEL_TYPE) is None:
        raise TruncatedFileError(source.size, source.size + 1, at_least=True)
    return _typed(stored)


def _typed(stored: schema.Model) -> _Typed:
    number = stored.one_of(schema.FIRST_MODEL_TYPE)
    if number is None:
        raise DamagedFileError("a stage of its pipeline has no model")
    type_ = schema.MODEL_TYPES.get(number, f"model_{number}")
    entries = stored.child(number, schema.Program).functions if type_ == _PROGRAM else ()
    return _Typed(stored, number, type_, {entry.key: entry for entry in entries})


# Reading the stages


def _read_functions(package: Package, repairs: Repairs) -> list[_Function]:
    root, budget = _root(package), WorkBudget(package.model.size)
    described, info = read_signatures(root.stored.description), _info(root)
    if len(described) > 1 and root.model_type != _PROGRAM:
        raise DamagedFileError("it describes several functions, but is no program")
    budget.charge(len(described) * len(str(info)))
    functions = []
    for signature in described:
        assembly = Assembly(repairs, budget)
        # The application provides the buffers of the state, as it does those of the inputs.
        inputs = assembly.values_of(signature.inputs)
        inputs += assembly.values_of(signature.state, is_state=True)
        _read_stage(root, Stage(signature), assembly)
        graph = assembly.body.graph(inputs, assembly.values_of(signature.outputs))
        if not assembly.is_opaque:
            graph.parameters = sum_or_none(assembly.parameters.values())
        functions.append(_Function(_outline(info, signature, assembly), signature, assembly, graph))
    return functions


def _read_stage(model: _Typed, stage: Stage, assembly: Assembly) -> None:
    signature = stage.signature
    if model.model_type == _PROGRAM:
        if signature.name not in model.functions:
            raise DamagedFileError(f"its program has no function {signature.name!r}")
        read_function(model.functions[signature.name].value, stage, assembly)
    elif model.model_type in _NETWORKS:
        read_network(model.body(schema.NeuralNetwork), stage, assembly)
    elif model.model_type in _PIPELINES:
        _read_pipeline(model.pipeline(), stage, assembly)
    else:
        inputs = assembly.values_of(signature.inputs)
        node = Node(model.model_type, inputs, [*map(assembly.define, signature.outputs)])
        node.name = stage.prefix.removesuffix("/")
        node.is_custom = model.model_type == "customModel"
        assembly.body.nodes.append(node)
        if model.model_type not in _PLAIN:
            node.products, assembly.is_opaque = None, True
    assembly.labels = _labels(model) or assembly.labels


def _read_pipeline(pipeline: schema.Pipeline, outer: Stage, assembly: Assembly) -> None:
    if outer.depth >= MAX_NESTING:
        raise UnsupportedFileError(f"its pipelines nest deeper than the limit of {MAX_NESTING}")
    names = dict(enumerate(pipeline.names))
    for index, stored in enumerate(pipeline.models):
        name = shorten(names.get(index) or f"model{index}", _MAX_STAGE_NAME_CHARS)
        signature = read_signatures(stored.description)[0]
        stage = Stage(signature, f"{outer.prefix}{name}/", outer.depth + 1)
        _read_stage(_typed(stored), stage, assembly)


def _labels(model: _Typed) -> Sequence[str | int]:
    if model.model_type == "textClassifier":
        return model.body(schema.TextClassifier).string_labels.values
    if model.model_type in _LABELLED:
        classifier = model.body(schema.Classifier)
        return classifier.string_labels.values or list(classifier.int64_labels.values)
    return ()


# Describing a model


def _info(root: _Typed) -> dict[str, Any]:
    """Return what holds for all of a file's functions."""
    stored = root.stored
    metadata, version = stored.description.metadata, stored.specification_version
    entries = dict(sorted((entry.key, entry.value) for entry in metadata.user_defined))
    producer_version = entries.pop(_PRODUCER_VERSION, None)
    stages = root.pipeline().models if root.model_type in _PIPELINES else ()
    return {
        "format": "coreml",
        "format_version": version,
        "min_ios_version": schema.IOS_VERSIONS.get(version),
        "model_type": root.model_type,
        "stages": [_typed(stage).model_type for stage in stages],
        "producer": producer_version and "coremltools",
        "version": producer_version,
        "description": metadata.short_description,
        "model_version": metadata.version_string,
        "author": metadata.author,
        "license": metadata.license,
        "updatable": bool(stored.is_updatable),
        "metadata": entries,
    }


def _outline(file_info: Mapping[str, Any], signature: Signature, assembly: Assembly) -> Model:
    info = {
        **file_info,
        "state": [_state(feature.tensor) for feature in signature.state],
        "features": {f.tensor.name: f.details for f in signature.features() if f.details},
        "lower_bounds": {f.tensor.name: f.lower_bound for f in signature.inputs if f.lower_bound},
        "labels": assembly.labels,
    }
    return Model(
        name=signature.name,
        entry=signature.name if info["model_type"] == _PROGRAM else None,
        info={key: value for key, value in info.items() if value},
        inputs=map(with_stride, signature.inputs),
        outputs=[_output(feature, assembly) for feature in signature.outputs],
    )


def _state(tensor: Tensor) -> dict[str, Any]:
    return {"name": tensor.name, "dtype": tensor.dtype, "shape": tensor.shape}


def _output(feature: Feature, assembly: Assembly) -> Tensor:
    """Return an output's tensor. If its description has no shape, take that from the graph."""
    tensor = feature.tensor
    if feature.is_array and tensor.shape is None and assembly.has_exact_ranks:
        shape = assembly.features[tensor.name].shape
        feature = feature._replace(tensor=replace(tensor, shape=shape))
    return with_stride(feature)


def _submodel(function: _Function, package: Package, index: BlobIndex) -> Submodel:
    assembly = function.assembly
    # In a package the entry is the manifest, so the model's own file has to be named too.
    inside = [weight._replace(file=package.model_name) for weight in assembly.weights]
    outside = [index.weight(value, blob) for value, blob in assembly.blobs.items()]
    # Core ML takes an image's pixels as they are, so whatever is done to them is compiled in.
    preprocess = {
        name: assembly.preprocess.get(name) or Preprocess(color=image.color, compiled_in=True)
        for name, image in function.signature.images().items()
    }
    memory = _memory(function, package.model.size, outside)
    model = changed(
        function.outline, quant_info=assembly.quants, preprocess=preprocess, mem_usage=memory
    )
    return Submodel(model, inside + outside, lambda: function.graph)


def _memory(function: _Function, file_size: int, outside: Iterable[Weight]) -> MemUsage:
    assembly, graph = function.assembly, function.graph
    has_image = any(feature.color for feature in function.signature.features())
    io_basis = "estimated" if has_image else "computed"
    if assembly.is_opaque:
        return graph.mem_usage(kernel=None, weights=None, is_opaque=True, io_basis=io_basis)
    inside = sum(weight.size for weight in assembly.weights)
    distinct = {(weight.file, weight.offset): weight.size for weight in outside}
    memory = graph.mem_usage(
        kernel=file_size - inside, weights=inside + sum(distinct.values()), io_basis=io_basis
    )
    if assembly.is_compressed:
        return replace(memory, basis={**memory.basis, "weights": "estimated"})
    return memory
