"""The size of a language model's KV cache, as a function of the length of its context.

A reader describes the cache in `info["kv_cache"]`, in terms that belong to no format. That is
enough to size it again for another context, from a container or from a saved report.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from modelfmt.errors import SpecError
from modelfmt.model.memory import (
    MemUsage,
    beyond_parts,
    declared_total,
    memory_with_basis,
    part_bytes,
    take_parts,
)
from modelfmt.model.model import Model, changed
from modelfmt.model.values import integer, round_up, text
from modelfmt.wording import pluralize

KV_CACHE = "kv_cache"
"""The key of `info` that describes the cache."""
CONTEXT_FLAG = "--context"


class LayerGroup(NamedTuple):
    """Layers that each keep the same keys and values for a token."""

    layers: int
    bytes_per_token: int
    """In one layer."""
    max_tokens: int | None = None
    """The most that a sliding window keeps. None if the layers keep the whole context."""


class WorkspacePeak(NamedTuple):
    """An engine's workspace at a moment when it may be fullest. It grows with the context."""

    bytes: int
    bytes_per_token: int


class KVCache(NamedTuple):
    """What an engine keeps for one sequence."""

    groups: Sequence[LayerGroup]
    dtype: str
    token_multiple: int = 1
    """The engine rounds a layer's tokens up to a multiple of this."""
    state_bytes: int | None = 0
    """The state of recurrent layers, which does not grow with the context. None if unknown."""
    is_upper_bound: bool = False
    """Whether some layers may keep less than is counted for them."""
    workspace_peaks: Sequence[WorkspacePeak] = ()
    """The largest of these is the workspace. There are none if it is unknown."""

    def size(self, context: int) -> int:
        """Return the bytes that a context of this many tokens needs, without the state."""
        total = 0
        for group in self.groups:
            tokens = round_up(min(context, group.max_tokens or context), self.token_multiple)
            total += group.layers * tokens * group.bytes_per_token
        return total

    def memory(self, context: int) -> MemUsage:
        """Return the `inout` and the `workspace` for a context of this many tokens.

        The state is the workspace's second area. If the workspace is unknown, it is in `inout`.
        """
        basis = "estimated" if self.is_upper_bound else "computed"
        if not self.workspace_peaks:
            return memory_with_basis(inout=(self.size(context) + (self.state_bytes or 0), basis))
        tokens = round_up(context, self.token_multiple)
        areas = [max(peak.bytes + tokens * peak.bytes_per_token for peak in self.workspace_peaks)]
        if self.state_bytes:
            areas.append(self.state_bytes)
        return memory_with_basis(inout=(self.size(context), basis), workspace=(areas, "estimated"))


class SizedCache(NamedTuple):
    """A cache, with the context for which a model's memory counts it."""

    cache: KVCache
    context: int | None
    """None if the file states no length, and none was asked for."""
    context_from: str | None
    """The file's own key, or `--context`."""
    trained_context: int | None
    """The length that the file states, which stays when another is asked for."""

    @property
    def tokens(self) -> int | None:
        """The tokens that it keeps, if that is known. A model without attention keeps none."""
        return self.context if self.cache.groups else 0

    @property
    def size(self) -> int | None:
        return None if self.tokens is None else self.cache.size(self.tokens)

    def memory(self) -> MemUsage:
        return MemUsage() if self.tokens is None else self.cache.memory(self.tokens)

    def to_json(self) -> dict[str, Any]:
        cache = self.cache
        return {
            "context": self.context,
            "context_from": self.context_from,
            "trained_context": self.trained_context,
            "bytes": self.size,
            **cache._asdict(),
            "groups": [group._asdict() for group in cache.groups],
            "workspace_peaks": [peak._asdict() for peak in cache.workspace_peaks],
        }

    def context_phrase(self) -> str:
        """Return a phrase that says which context is counted, and where its length comes from."""
        if not self.cache.groups:
            return "it keeps only a recurrent state, which is the same for any context"
        if self.context is None:
            return f"the file states no context length; give {CONTEXT_FLAG} N"
        tokens = f"for {pluralize(self.context, 'token')}"
        if self.context_from == CONTEXT_FLAG:
            return f"{tokens}, as {CONTEXT_FLAG} asked"
        return f"{tokens}, the file's context length; {CONTEXT_FLAG} N counts another"

    def caveat(self) -> str:
        """Return a clause that says what a model's memory assumes of its cache."""
        if not self.tokens:
            return self.context_phrase()
        subject = "an upper bound on the" if self.cache.is_upper_bound else "the"
        kind = f"of one sequence in {self.cache.dtype}"
        clause = f"inout is {subject} KV cache {kind}, {self.context_phrase()}"
        if self.cache.is_upper_bound and self.cache.workspace_peaks:
            return f"its architecture is unknown, so it counts without flash attention; {clause}"
        return clause


def with_kv_cache(model: Model, cache: KVCache, context: int | None, origin: str) -> Model:
    """Return the model with this cache in its info, and counted in its memory.

    `context` is the length that the file states, and `origin` is the key that holds it. If
    `context` is None, the size is unknown until `with_context` gives one.
    """
    sized = SizedCache(cache, context, None if context is None else origin, context)
    return _counted(model, sized, MemUsage())


def with_context(model: Model, sized: SizedCache, context: int) -> Model:
    """Return a model whose cache is `sized`, with its memory for a context of another length."""
    resized = sized._replace(context=context, context_from=CONTEXT_FLAG)
    return _counted(model, resized, sized.memory())


def _counted(model: Model, sized: SizedCache, before: MemUsage) -> Model:
    """Count a cache in a model's memory, in place of what it needed `before`.

    A spec may have stated more than that, in a part or in the total. The excess is kept.
    """
    info = {**model.info, KV_CACHE: sized.to_json()}
    old, needed = model.mem_usage, sized.memory()
    parts = ["inout", "workspace"] if sized.cache.workspace_peaks else ["inout"]
    if needed.inout is None or (needed.workspace is None and "workspace" in parts):
        # There is no context, or a damaged file gives a figure too large to hold.
        unknown = replace(take_parts(old, MemUsage(), parts), total=None)
        return changed(model, info=info, mem_usage=unknown)

    def excess(part: str) -> int:
        return max((part_bytes(old, part) or 0) - (part_bytes(before, part) or 0), 0)

    areas = [*(needed.workspace or ()), *filter(None, [excess("workspace")])]
    needed = replace(needed, inout=needed.inout + excess("inout"), workspace=areas, total=None)
    new = take_parts(old, needed, parts)
    if declared_total(old) is not None:
        new = replace(new, total=new.at_least + beyond_parts(old))
    return changed(model, info=info, mem_usage=new)


def described_cache(model: Model) -> SizedCache | None:
    """Return the cache that a model's info describes, or None if it has no such description.

    A spec may have put anything under the key, as any spec for release 1.0 was free to.
    """
    described = model.info.get(KV_CACHE)
    if not isinstance(described, Mapping):
        return None
    try:
        state = described["state_bytes"]
        cache = KVCache(
            groups=[_group(row) for row in described["groups"]],
            dtype=text("dtype", described["dtype"]),
            token_multiple=integer("token_multiple", described["token_multiple"], 1),
            state_bytes=None if state is None else integer("state_bytes", state),
            is_upper_bound=bool(described["is_upper_bound"]),
            workspace_peaks=[_peak(row) for row in described["workspace_peaks"]],
        )
        context, trained = _tokens(described["context"]), _tokens(described["trained_context"])
        return SizedCache(cache, context, described["context_from"], trained)
    except (KeyError, TypeError, SpecError):
        return None


def _group(row: Any) -> LayerGroup:
    layers, bytes_per_token = (integer(key, row[key]) for key in ("layers", "bytes_per_token"))
    return LayerGroup(layers, bytes_per_token, _tokens(row["max_tokens"]))


def _peak(row: Any) -> WorkspacePeak:
    return WorkspacePeak(*(integer(key, row[key]) for key in WorkspacePeak._fields))


def _tokens(count: object) -> int | None:
    return None if count is None else integer("tokens", count, 1)
