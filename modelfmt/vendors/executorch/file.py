"""An ExecuTorch program's methods: their arguments, delegates, constants and memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

from modelfmt.model.contents import Program, Submodel, Weight
from modelfmt.model.memory import memory_with_basis, total_bytes
from modelfmt.model.model import DEFAULT_NAME, Model
from modelfmt.model.names import unique_names
from modelfmt.model.tensor import Tensor
from modelfmt.vendors.executorch import schema, values
from modelfmt.vendors.executorch.storage import IDENTIFIER, Storage, ptd_size
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.flatbuffer import TENSOR_COST, RawTable, Tables

_DEFAULT_METHOD = "forward"
_LONGEST_OPTION = 1024  # a backend may put a whole file in one


class _Constants(NamedTuple):
    weights: list[Weight]
    size: int | None
    external_count: int


def read(bundle: Bundle) -> Program:
    source = bundle.entry
    file = _File(Storage(source))
    submodels = file.submodels()
    if not file.needs_ptd:
        return Program(submodels)
    # The caller hands the runtime this file, which by custom has the program's name.
    name = f"{PurePath(source.base_name).stem}.ptd"
    problem = "some of its weights lie in a .ptd file that it does not name"
    if (size := ptd_size(bundle, name)) is None:
        advice = "that file is neither checked nor packed, unless it is added with --attach"
        return Program(submodels, warnings=[f"{problem}; {advice}"])
    return Program(submodels, {name: size}, [f"{problem}; {name!r} is assumed to be it"])


class _File:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._named_data = storage.named_data()
        self._keys = {weight.tensor.name for weight in self._named_data}
        methods = list(storage.root.tables(schema.Program.METHODS))
        computing = [method for method in methods if not _is_getter(method)]
        self._getters = [method for method in methods if computing and _is_getter(method)]
        self._methods = sorted(computing or methods, key=lambda m: _name(m) != _DEFAULT_METHOD)
        self._delegating_count = sum(
            1 for method in methods if len(method.tables(schema.Method.DELEGATES))
        )
        self.needs_ptd = any(
            self._constants(getter.tables(schema.Method.VALUES)).external_count
            for getter in self._getters
        )
        """Whether some weights lie outside the program. It is final after `submodels`."""

    def submodels(self) -> list[Submodel]:
        names = unique_names([_name(method) or DEFAULT_NAME for method in self._methods])
        metadata = {_name(getter) or "": _returned(getter) for getter in self._getters}
        self._storage.flatbuffer.charge(len(repr(metadata)) * len(names))  # each model repeats it
        pairs = zip(names, self._methods, strict=True)
        return [self._submodel(name, method, metadata) for name, method in pairs]

    def _submodel(self, name: str, method: RawTable, metadata: Mapping[str, Any]) -> Submodel:
        inputs = method.numbers(schema.Method.INPUTS, "i")
        outputs = method.numbers(schema.Method.OUTPUTS, "i")
        self._storage.flatbuffer.charge(TENSOR_COST * (1 + len(inputs) + len(outputs)))
        pool = method.tables(schema.Method.VALUES)
        delegates = method.tables(schema.Method.DELEGATES)
        arguments = [pool[index] for index in inputs + outputs]
        stored = [tensor.name if tensor else None for tensor in map(values.as_tensor, arguments)]
        tensors = list(map(values.io_tensor, arguments, unique_names(stored)))
        constants = self._constants(pool)
        named = self._named_data if len(delegates) else []
        self._storage.flatbuffer.charge(sum(4 + len(w.tensor.name) // 8 for w in named))
        outside = {key for d in delegates for key in self._storage.keys_needed(d)} - self._keys
        external_count = constants.external_count + len(outside)
        self.needs_ptd |= external_count > 0
        # A delegate that stores nothing by key has its weights, if any, inside its own program.
        named_bytes = None if outside or (len(delegates) and not named) else _distinct_bytes(named)
        is_shared = bool(named) and self._delegating_count > 1
        backends = dict.fromkeys(d.text(schema.Delegate.BACKEND) or "" for d in delegates)
        arenas = method.numbers(schema.Method.ARENA_SIZES, "q")[1:]  # the first is reserved
        model = Model(
            name=name,
            info={
                "format": "executorch",
                "format_version": IDENTIFIER,
                "delegates": list(backends) or None,
                "external_weights": external_count or None,
                "metadata": metadata or None,
            },
            build_options=_compile_options(delegates) or None,
            inputs=tensors[: len(inputs)],
            outputs=tensors[len(inputs) :],
            mem_usage=memory_with_basis(
                kernel=(self._kernel_bytes(delegates), "computed"),
                weights=(
                    total_bytes([constants.size, named_bytes]),
                    "estimated" if is_shared else "computed",
                ),
                inout=(_unplanned_bytes([pool[i] for i in {*inputs, *outputs}]), "computed"),
                workspace=(arenas, "declared"),
            ),
            entry=_name(method),
        )
        weights = constants.weights + named
        names = unique_names([weight.tensor.name for weight in weights])
        return Submodel(model, list(map(_renamed, weights, names)))

    def _constants(self, pool: Tables[RawTable]) -> _Constants:
        weights, external_count = [], 0
        sizes: dict[object, int | None] = {}  # by where they are stored, which tensors may share
        for index, value in enumerate(map(values.as_tensor, pool)):
            if value is None or not value.has_data:
                continue
            self._storage.flatbuffer.charge(TENSOR_COST)
            name, size, offset = value.name or f"constant#{index}", value.largest_size(), None
            if value.is_external:
                external_count += 1
            elif size is not None:
                offset = self._storage.constant(value.data_index, size, value.initial_values).offset
            sizes[name if value.is_external else (value.initial_values, value.data_index)] = size
            tensor = Tensor(name=name, dtype=value.dtype, shape=value.sizes())
            weights.append(Weight(tensor, size or 0, None if value.order() else offset))
        return _Constants(weights, total_bytes(sizes.values()), external_count)

    def _kernel_bytes(self, delegates: Tables[RawTable]) -> int:
        references = filter(
            None, (delegate.table(schema.Delegate.COMPILED) for delegate in delegates)
        )
        programs = set(map(self._storage.delegate, references))
        return self._storage.graph_bytes + sum(extent.size for extent in programs)


def _name(method: RawTable) -> str | None:
    return method.text(schema.Method.NAME)


def _is_getter(method: RawTable) -> bool:
    """Exporters store facts such as a tokenizer's ids as methods that only return a constant."""
    chains = method.tables(schema.Method.CHAINS)
    instructions = (len(chain.tables(schema.Chain.INSTRUCTIONS)) for chain in chains)
    return not method.numbers(schema.Method.INPUTS, "i") and not any(instructions)


def _returned(getter: RawTable) -> Any:
    pool = getter.tables(schema.Method.VALUES)
    results = [values.as_json(pool[index]) for index in getter.numbers(schema.Method.OUTPUTS, "i")]
    return results[0] if len(results) == 1 else results


def _renamed(weight: Weight, name: str) -> Weight:
    if name == weight.tensor.name:
        return weight
    return weight._replace(tensor=replace(weight.tensor, name=name))


def _distinct_bytes(weights: Sequence[Weight]) -> int:
    return sum({weight.offset: weight.size for weight in weights if weight.size}.values())


def _unplanned_bytes(arguments: Sequence[RawTable]) -> int | None:
    """The buffers that the caller brings; the other arguments lie in the arenas."""
    tensors = filter(None, map(values.as_tensor, arguments))
    return total_bytes(t.largest_size() for t in tensors if not t.is_planned and not t.has_data)


def _compile_options(delegates: Tables[RawTable]) -> dict[str, dict[str, Any]]:
    """Each backend's options. One that has several sets of them is listed once for each."""
    distinct = {}
    for delegate in delegates:
        specs = delegate.tables(schema.Delegate.OPTIONS)
        options = tuple((spec.text(schema.Option.KEY) or "", _option_value(spec)) for spec in specs)
        if options:
            distinct[delegate.text(schema.Delegate.BACKEND), options] = dict(options)
    names = unique_names([backend for backend, _ in distinct])
    return dict(zip(names, distinct.values(), strict=True))


def _option_value(spec: RawTable) -> str | bytes:
    """Only the backend knows a value's type: it is text where it reads as text."""
    extent = spec.extent(schema.Option.VALUE)
    if extent and extent.size > _LONGEST_OPTION:
        return f"<{extent.size} bytes>"
    value = spec.blob(schema.Option.VALUE)
    text = value.decode(errors="surrogateescape")
    return text if text.isprintable() else value
