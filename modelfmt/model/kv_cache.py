"""The size of a language model's KV cache, as a function of the length of its context.

A reader describes the cache in `info["kv_cache"]`, in terms that belong to no format. That is
enough to size it again for another context, from a container or from a saved report.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from modelfmt.errors import SpecError, at_json_path
from modelfmt.model.memory import memory_with_basis, take_parts
from modelfmt.model.model import Model, changed
from modelfmt.model.values import integer, round_up, text

KV_CACHE = "kv_cache"
"""The key of `info` that describes the cache."""


class LayerGroup(NamedTuple):
    """Layers that each keep the same keys and values for a token."""

    layers: int
    bytes_per_token: int
    """In one layer."""
    max_tokens: int | None = None
    """The most that a sliding window keeps. None if the layers keep the whole context."""


class KVCache(NamedTuple):
    """What an engine keeps for one sequence."""

    groups: Sequence[LayerGroup]
    dtype: str
    token_multiple: int = 1
    """The engine rounds a layer's tokens up to a multiple of this."""
    state_bytes: int = 0
    """The state of recurrent layers, which does not grow with the context."""
    is_upper_bound: bool = False
    """Whether some layers may keep less than is counted for them."""

    def size(self, context: int) -> int:
        """Return the bytes that a context of this many tokens needs, without the state."""
        total = 0
        for group in self.groups:
            tokens = round_up(min(context, group.max_tokens or context), self.token_multiple)
            total += group.layers * tokens * group.bytes_per_token
        return total


def with_kv_cache(model: Model, cache: KVCache, context: int | None, origin: str) -> Model:
    """Return the model with this cache in its info, and counted in `mem_usage.inout`.

    `origin` says where `context` comes from: the file's own key, or `--context`. If `context` is
    None, the size is unknown until one is given.
    """
    size = None if context is None else cache.size(context)
    described = {
        "context": context,
        "context_from": None if context is None else origin,
        "bytes": size,
        **cache._asdict(),
        "groups": [group._asdict() for group in cache.groups],
    }
    inout = None if size is None else size + cache.state_bytes
    sized = memory_with_basis(inout=(inout, "estimated" if cache.is_upper_bound else "computed"))
    memory = replace(take_parts(model.mem_usage, sized, ["inout"]), total=None)
    return changed(model, info={**model.info, KV_CACHE: described}, mem_usage=memory)


def described_cache(model: Model) -> KVCache | None:
    """Return the cache that a model's info describes. A spec may have put anything there."""
    described: Any = model.info.get(KV_CACHE)
    if described is None:
        return None
    with at_json_path(f"info.{KV_CACHE}"):
        try:
            return KVCache(
                groups=[_group(row) for row in described["groups"]],
                dtype=text("dtype", described["dtype"]),
                token_multiple=integer("token_multiple", described["token_multiple"], 1),
                state_bytes=integer("state_bytes", described["state_bytes"]),
                is_upper_bound=bool(described["is_upper_bound"]),
            )
        except (KeyError, TypeError) as error:
            raise SpecError("", "expected the description that readmodel gives") from error


def _group(row: Any) -> LayerGroup:
    window = row["max_tokens"]
    return LayerGroup(
        integer("layers", row["layers"]),
        integer("bytes_per_token", row["bytes_per_token"]),
        None if window is None else integer("max_tokens", window, 1),
    )
