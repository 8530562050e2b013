"""`--infer`: ask a format's own library for the shapes that its files do not store.

An engine finds each tensor's dtype and shape in a child process. They are set on the model's graph,
from which the memory, the MACs and the layers follow as they do for any other file. The result is
a `Store`, so a command needs to know nothing else about it.
"""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path

from modelfmt.buffers.elements import check_shape
from modelfmt.errors import SpecError, UsageError, in_file, missing_extra, unknown_name, warn
from modelfmt.loading.revision import (
    INFERRED_FOR,
    RevisedStore,
    Revision,
    entry_for,
    inferred_shapes,
    list_shapes,
    open_program,
)
from modelfmt.loading.store import CONTAINER, Store
from modelfmt.model.graph import Graph, Node, Value
from modelfmt.model.memory import PARTS, MemUsage, part_bytes, take_parts
from modelfmt.model.model import Model, changed
from modelfmt.model.tensor import Tensor, at_batch_of_one, with_packed_stride
from modelfmt.runtime.engines import InferredNode, TensorType, may_steer_shapes
from modelfmt.runtime.engines.catalog import ENGINES, Engine, list_formats
from modelfmt.runtime.engines.process import EngineError, start_engine
from modelfmt.runtime.inputs import Shape, parse_shape
from modelfmt.runtime.program import Runnable, path_in_place, write_files
from modelfmt.wording import shorten

MAX_INPUT_ELEMENTS = 1 << 32  # This limits all the inputs of a model together.
_ONLY_INPUT = "*"  # This stands for the name that a --shape leaves out.
_MAX_QUOTED_CHARS = 300
_FORMATS = list_formats((engine for engine in ENGINES if engine.shapes_module), "and")


@dataclass
class Inference:
    """One command's `--infer`, which is called with each file that the command opens.

    Attributes:
        shapes: The shapes that were asked for, by input name. Each applies to every model that has
            such an input, and it is an error if none has.
        file_count: How many files are still to come.
        model: The only model to infer, or None for all.
        keep_dynamic: Whether dynamic inputs and outputs stay dynamic, as they must in a container.
            Otherwise they get the shapes for which the figures were inferred.
    """

    shapes: Mapping[str, Shape]
    file_count: int = 1
    model: str | None = None
    keep_dynamic: bool = False
    _inputs_seen: dict[str, None] = field(default_factory=dict, init=False)

    def __call__(self, store: Store) -> Store:
        """Return the store with what inference adds to it. Closing the result closes both."""
        names = store.names if self.model is None else [store.choose(self.model)]
        given = {name: self._shapes_for(store.model(name), store.name) for name in names}
        self.file_count -= 1
        if self.file_count == 0:
            self._require_all_used()
        with ExitStack() as programs:
            revisions = {}
            for name in names:
                if job := _open_job(store, name, given[name], programs):
                    revisions[name] = job.revision(keep_dynamic=self.keep_dynamic)
            return _InferredStore(store, revisions, programs.pop_all())

    def _shapes_for(self, model: Model, file: str) -> dict[str, Shape]:
        """Return the shapes that were given for a model, by the names of its inputs."""
        shapes = {}
        for tensor in model.inputs:
            keys = [tensor.name, tensor.alias or tensor.name]
            if len(model.inputs) == 1:
                keys.append(_ONLY_INPUT)
            self._inputs_seen.update(dict.fromkeys(keys))
            stated = {self.shapes[key] for key in keys if key in self.shapes}
            if len(stated) > 1:
                raise UsageError(f"{file}: --shape is given twice for input {tensor.name!r}")
            if stated:
                shapes[tensor.name] = stated.pop()
                _require_fit(tensor, shapes[tensor.name], file)
        return shapes

    def _require_all_used(self) -> None:
        """Raise if a shape applied to no model. The command is at fault, so no file is named."""
        unused = [name for name in self.shapes if name not in self._inputs_seen]
        if not unused:
            return
        inputs = [name for name in self._inputs_seen if name != _ONLY_INPUT]
        if unused[0] == _ONLY_INPUT:
            example = f"--shape {next(iter(inputs), 'NAME')}=..."
            raise UsageError(f"--shape needs a name unless a model has one input, as in {example}")
        raise UsageError(f"--shape: {unknown_name('input', unused[0], inputs)}")


def parse_shapes(arguments: Iterable[str]) -> dict[str, Shape]:
    """Return the shapes in arguments like `NAME=1,3,224,224`, where `NAME=` may be left out."""
    shapes: dict[str, Shape] = {}
    for argument in arguments:
        name, shape = parse_shape(argument, default_name=_ONLY_INPUT)
        if shapes.setdefault(name, shape) != shape:
            raise UsageError(f"--shape {argument}: that input has another --shape already")
    return shapes


def _require_fit(tensor: Tensor, shape: Shape, file: str) -> None:
    try:
        check_shape(tensor, shape)
    except SpecError as error:
        raise UsageError(f"{file}: --shape does not fit {error.cause}") from error


class _InferredStore(RevisedStore):
    """A revised store that keeps the programs open, since the new graphs read from them."""

    def __init__(self, base: Store, revisions: Mapping[str, Revision], programs: ExitStack) -> None:
        super().__init__(base, revisions)
        self._programs = programs

    def close(self) -> None:
        self._programs.close()
        super().close()


# Which models are inferred, and for which shapes


def _open_job(
    store: Store, name: str, given: Mapping[str, Shape], programs: ExitStack
) -> _Job | None:
    """Return the work for a model, or None if there is nothing that inference could add to it."""
    stated, format_ = store.model(name), store.program_format(name)
    if format_.needs_inference:
        program, entry = store, name
        if store.format == CONTAINER:
            program = programs.enter_context(open_program(store, name))
            entry = entry_for(stated, program)
        model, graph = program.program_model(entry) or stated, program.graph(entry)
        is_compiled = "target" in model.info or "execution_provider" in model.info
        if graph and not is_compiled and not _is_complete(model, graph):
            shapes = _choose_shapes(store.name, model, stated, given)
            if shapes is None:
                return None
            [engine] = (engine for engine in ENGINES if engine.format == format_.name)
            return _Job(store, name, program, entry, model, graph, engine, shapes, bool(given))
    for input_name, shape in given.items():
        if stated.inputs[input_name].shape != shape:
            raise UsageError(
                f"{store.name}: --shape cannot be applied to input {input_name!r}, since shapes "
                f"are inferred only for {_FORMATS} programs that are not compiled for a chip"
            )
    if not format_.needs_inference and _lacks_shapes(store, name):
        warn(
            f"{store.name}: --infer adds nothing to model {name!r}, since shapes are inferred only "
            f"for {_FORMATS} programs"
        )
    return None


def _lacks_shapes(store: Store, name: str) -> bool:
    """Whether a model that is not compiled for a chip lacks shapes that its memory depends on."""
    model, format_ = store.model(name), store.program_format(name)
    is_for_cpu = format_.lists_all_weights and not format_.chip and "target" not in model.info
    memory = model.mem_usage
    return is_for_cpu and len(model.inputs) > 0 and None in (memory.inout, memory.workspace)


def _is_complete(model: Model, graph: Graph) -> bool:
    """Whether the file states every shape already, so that inference would add nothing."""
    has_figures = model.mem_usage.workspace is not None and not _is_dynamic(model)
    return has_figures and graph.io_bytes() is not None and not graph.nested


def _is_dynamic(model: Model) -> bool:
    return any(tensor.shape is None or -1 in tensor.shape for tensor in model.inputs)


def _choose_shapes(
    file: str, model: Model, stated: Model, given: Mapping[str, Shape]
) -> dict[str, Shape] | None:
    """Return the shape at which to infer each input of `model`, the program's own description.

    If `given` is empty, the shapes that a container recorded in `stated` are used. If an input is
    still dynamic, this warns and returns None, or raises if the user gave any shape.
    """
    known = dict(given) or inferred_shapes(stated)
    lengths: dict[str | None, int] = {}  # A named dimension has one length in all the inputs.
    for tensor in model.inputs:
        if tensor.name in known:
            _require_fit(tensor, known[tensor.name], file)
            lengths.update(zip(tensor.dim_names or (), known[tensor.name], strict=False))
    lengths.pop(None, None)
    if lacking := given.keys() - {tensor.name for tensor in model.inputs}:
        raise UsageError(f"{file}: its program has no input named {min(lacking)!r}")
    described = {tensor.name: tensor for tensor in stated.inputs}
    shapes, needed = {}, []
    for tensor in model.inputs:
        if tensor.shape is None:  # A spec may have given it one.
            tensor = described.get(tensor.name, tensor)
        shape = known.get(tensor.name, _default_shape(tensor, lengths))
        if shape is None or -1 in shape:
            needed.append(f"--shape {tensor.name}={_shape_template(tensor, shape)}")
        else:
            shapes[tensor.name] = shape
    if needed:
        flags = shorten(" ".join(needed), _MAX_QUOTED_CHARS)
        problem = f"{file}: the shapes of {model.name!r} cannot be inferred without {flags}"
        if given:
            raise UsageError(problem)
        warn(problem)
        return None
    if (count := sum(map(math.prod, shapes.values()))) > MAX_INPUT_ELEMENTS:
        limit = f"the limit of {MAX_INPUT_ELEMENTS}"
        raise UsageError(f"{file}: its inputs would have {count} elements, which is over {limit}")
    return shapes


def _default_shape(tensor: Tensor, lengths: Mapping[str | None, int]) -> Shape | None:
    """Fill in the dimensions whose names have a length, and make a batch 1. The rest stay -1."""
    if tensor.shape is None:
        return None
    dimensions = zip(tensor.shape, tensor.dim_names or [None] * len(tensor.shape), strict=True)
    shape = [lengths.get(name, -1) if length < 0 else length for length, name in dimensions]
    return at_batch_of_one(shape, tensor.dim_names)


def _shape_template(tensor: Tensor, shape: Shape | None) -> str:
    """Return a shape for the user to complete, such as `1,3,HEIGHT,WIDTH`."""
    if shape is None:
        return "..."
    dimensions = zip(shape, tensor.dim_names or [None] * len(shape), strict=True)
    return ",".join(str(n) if n >= 0 else (name or "?").upper() for n, name in dimensions)


# Inferring one model


@dataclass(eq=False)
class _Job:
    """The inference of one model. It is called `name` in `store`, and `entry` in `program`.

    If `store` is a container, `program` is the vendor's file inside it. Otherwise it is `store`.
    """

    store: Store
    name: str
    program: Store
    entry: str
    model: Model
    """What the program itself says, without what a container or a spec adds."""
    graph: Graph
    engine: Engine
    shapes: Mapping[str, Shape]
    was_asked: bool
    """Whether the user gave any of the shapes."""

    def revision(self, *, keep_dynamic: bool) -> Revision:
        """Ask the engine for the types, and return the model and the graph that have them."""
        stated, model = self.store.model(self.name), self.model
        with self._program_on_disk() as runnable:
            results = _run(runnable, self.shapes)
            self._set_types(results)
            self._report_gaps(results)
            found = {value.name: value for value in self.graph.io()}
            if keep_dynamic and _is_dynamic(model):
                found = self._generalized(runnable, found)
        read = model.mem_usage
        figures = self.graph.mem_usage(kernel=read.kernel, weights=read.weights)
        revised = changed(
            stated,
            info={**stated.info, INFERRED_FOR: self.shapes},
            inputs=[_with_type(tensor, found.get(tensor.name)) for tensor in stated.inputs],
            outputs=[_with_type(tensor, found.get(tensor.name)) for tensor in stated.outputs],
            mem_usage=_revised_memory(stated.mem_usage, figures, may_grow=_is_dynamic(model)),
        )
        return Revision(revised, self.graph)

    @contextmanager
    def _program_on_disk(self) -> Iterator[Runnable]:
        """Yield the program for the engine. Unlike `open_runnable`, copy no data file whole."""
        store, model = self.store, self.model
        file = next(iter(store.files(self.name).values()))
        with tempfile.TemporaryDirectory(prefix="modelfmt-") as folder, in_file(store.name):
            if find_spec(self.engine.package) is None:
                raise missing_extra(self.engine.extra, "inferring its shapes")
            path = path_in_place(store, [file])
            if path is None:
                write_files(store, [file], Path(folder))
                path = str(Path(folder, file.name))
                self._write_small_constants(Path(path).parent)
            yield Runnable(store.name, model, model, self.engine, path, file.size or 0)

    def _write_small_constants(self, folder: Path) -> None:
        """Write sparse data files, which hold only the constants on which a shape may depend.

        So the weights of a large model are neither fetched nor copied.
        """
        program_name = next(iter(self.program.files(self.entry)))
        weights, stored = self.program.weights(self.entry), self.store.weights(self.name)
        for name, (tensor, _, offset, file) in weights.items():
            if not file or file == program_name or offset is None:
                continue
            if may_steer_shapes(tensor.dtype, tensor.shape):
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                (folder / file).touch()
                with open(folder / file, "r+b") as stream:
                    stream.seek(offset)
                    # A container can give one weight without unpacking the file that holds it.
                    stream.write((stored if name in stored else weights).read(name))

    def _set_types(self, results: Sequence[InferredNode]) -> None:
        """Set the chosen shapes on the graph's inputs, and the inferred types on all the rest."""
        graph, inputs, scratches = self.graph, set(self.graph.inputs), []
        for input_ in graph.inputs:
            input_.shape, input_.dim_names = self.shapes[input_.name], None
        for node, result in zip(graph.nodes, results, strict=True):
            for value, type_ in zip(node.outputs, result.outputs, strict=True):
                if value and value not in inputs and not (value.is_constant and value.dtype):
                    _set_type(value, type_)
            if result.scratch != 0:
                scratches.append(result.scratch_value())
                node.captures = [*node.captures, scratches[-1]]
        graph.values = [*graph.values, *scratches]
        # The tensors of a nested graph are now the scratch of the node that runs it.
        for nested in graph.all_graphs()[1:]:
            for value in nested.values:
                if not value.is_constant:
                    value.shape = None
            nested.values = []

    def _report_gaps(self, results: Sequence[InferredNode]) -> None:
        """Warn of the first node that inference could not get past.

        If a node refuses its inputs and the user gave any of the shapes, that is an error instead.
        """
        steps = list(zip(self.graph.nodes, results, strict=True))
        for node, result in steps:
            if result.problem:
                problem = (
                    f"{self.store.name}: {_describe(node)} does not work with "
                    f"{list_shapes(self.shapes)}: {shorten(result.problem, _MAX_QUOTED_CHARS)}"
                )
                if self.was_asked:
                    raise UsageError(problem)
                warn(f"{problem}; the figures that depend on it stay unknown")
                return
        for node, result in steps:
            sizes = (value.size for value in node.outputs if value and not value.is_constant)
            if result.scratch is None or None in sizes:
                warn(
                    f"{self.store.name}: the sizes of the tensors of {_describe(node)} depend on "
                    f"the data, or {self.engine.title} cannot infer them for "
                    f"{list_shapes(self.shapes)}; the figures that depend on them stay unknown"
                )
                return

    def _generalized(self, runnable: Runnable, found: Mapping[str, Value]) -> dict[str, Value]:
        """Return the outputs for which the program states no shape, with -1 for what varies.

        To see which dimensions vary, it infers again with the inputs' dynamic dimensions doubled.
        """
        unstated = {tensor.name for tensor in self.model.outputs if tensor.shape is None}
        lacking = {name: value for name, value in found.items() if name in unstated}
        if not lacking:
            return {}
        doubled = {t.name: _doubled(t, self.shapes[t.name]) for t in self.model.inputs}
        others: dict[Value | None, TensorType] = {}
        with suppress(EngineError, UsageError):  # The model need not take those lengths.
            for node, result in zip(self.graph.nodes, _run(runnable, doubled), strict=True):
                others.update(zip(node.outputs, result.outputs, strict=True))
        return {
            name: Value(name, v.dtype, _common_shape(v.shape, others.get(v, TensorType()).shape))
            for name, v in lacking.items()
        }


def _run(runnable: Runnable, shapes: Mapping[str, Shape]) -> list[InferredNode]:
    with start_engine(runnable) as process:
        return process.infer(shapes)


def _describe(node: Node) -> str:
    name = node.name or next((value.name for value in node.outputs if value), "")
    return shorten(f"{node.op} {name!r}", _MAX_QUOTED_CHARS)


def _set_type(value: Value, type_: TensorType) -> None:
    value.dtype, value.shape, value.dim_names = type_.dtype or value.dtype, type_.shape, None
    if type_.format:  # It decides the padding, in a format whose values have one.
        setattr(value, "format", type_.format)  # noqa: B010


def _doubled(tensor: Tensor, shape: Shape) -> Shape:
    lengths = zip(shape, tensor.shape or [-1] * len(shape), strict=True)
    return tuple(2 * length if stated < 0 else length for length, stated in lengths)


def _common_shape(one: Sequence[int] | None, other: Sequence[int] | None) -> Shape | None:
    if one is None or other is None or len(one) != len(other):
        return None
    return tuple(a if a == b else -1 for a, b in zip(one, other, strict=True))


def _with_type(tensor: Tensor, value: Value | None) -> Tensor:
    """Return an input or an output with the dtype that it lacked, and the shape that was found."""
    if value is None:
        return tensor
    typed = replace(tensor, dtype=tensor.dtype or value.dtype)
    if value.shape is None or tuple(value.shape) == tensor.shape:
        return typed
    if len(value.shape) != len(tensor.shape or ()):
        bare = replace(typed, stride=None, block_layout=None, dim_names=None, upper_bound=None)
        return replace(bare, shape=value.shape)
    sized = replace(typed, shape=value.shape, stride=None)
    return with_packed_stride(sized) if tensor.stride else sized


def _revised_memory(stated: MemUsage, found: MemUsage, *, may_grow: bool) -> MemUsage:
    """Return the memory with the figures that were found, except where a spec gave one.

    With `may_grow`, a larger `inout` or `workspace` replaces even a spec's.
    """

    def is_replaced(part: str) -> bool:
        if stated.basis[part] not in ("declared", "measured"):
            return True
        is_larger = (part_bytes(found, part) or 0) > (part_bytes(stated, part) or 0)
        return is_larger and may_grow and part in ("inout", "workspace")

    return take_parts(stated, found, filter(is_replaced, PARTS))
