"""What each engine's module provides: `VERSION`, and `open_session`, which gives a `Session`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from modelfmt.buffers.elements import Array
from modelfmt.errors import UsageError
from modelfmt.model.measurements import Layer
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor
from modelfmt.runtime.timing import measure

DEFAULT_BACKEND = "cpu"


class Settings(NamedTuple):
    threads: int = 1
    backend: str = DEFAULT_BACKEND
    fusion: bool = True


class Session(ABC):
    """One model, loaded. Arrays are in the order of its tensors, and in their logical shapes."""

    def __init__(self, path: str, model: Model, settings: Settings) -> None:
        self.path = path
        self.model = model
        self.settings = settings
        self.overrides: dict[str, Array] = {}

    @abstractmethod
    def feed(self, arrays: Sequence[Array]) -> None:
        """Set the inputs of every later call."""

    @abstractmethod
    def call(self) -> None:
        """The engine's own call, and as little else as can be: this is what gets timed."""

    @abstractmethod
    def outputs(self) -> list[Array | None]:
        """Those of the last call; None for one that the engine does not give as an array."""

    def optional_inputs(self) -> list[Tensor]:
        """The inputs that have a default value, which the model's description does not list."""
        return []

    def override(self, name: str, array: Array) -> None:
        """Give an optional input its value for every later `feed`."""
        self.overrides[name] = array

    def layers(self, loops: int, warmup: int) -> list[Layer]:
        """Each layer's median time, where the engine tells it."""
        return []

    def run(self, arrays: Sequence[Array]) -> list[Array | None]:
        self.feed(arrays)
        self.call()
        return self.outputs()

    def time(self, loops: int, warmup: int) -> Sequence[float]:
        return measure(self.call, loops=loops, warmup=warmup).samples_us


def no_such_backend(engine: str, backend: str, available: Iterable[str]) -> UsageError:
    return UsageError(f"{engine} has no backend {backend!r} here; it has {', '.join(available)}")
