"""`--context N`: each model's KV cache, sized for a context of N tokens."""

from __future__ import annotations

from dataclasses import dataclass, field

from modelfmt.errors import UsageError, warn
from modelfmt.loading.revision import RevisedStore, Reviser, Revision
from modelfmt.loading.store import Store
from modelfmt.model.kv_cache import described_cache, with_context


@dataclass
class ContextLength:
    """One command's `--context`, which is called with each file that the command opens.

    Attributes:
        tokens: The length of the context.
        file_count: How many files are still to come. It is an error if none has a KV cache.
        then: What is done to each file afterwards, such as `--infer`.
    """

    tokens: int
    file_count: int
    then: Reviser | None = None
    _was_used: bool = field(default=False, init=False)

    def __call__(self, store: Store) -> Store:
        revisions = {}
        for name in store.names:
            if sized := described_cache(store.outline(name)):
                revisions[name] = Revision(with_context(store.model(name), sized, self.tokens))
                if sized.trained_context is not None and self.tokens > sized.trained_context:
                    warn(
                        f"{store.name}: --context {self.tokens} is beyond the "
                        f"{sized.trained_context:,} tokens that {name!r} was trained for"
                    )
        self._was_used |= bool(revisions)
        self.file_count -= 1
        if self.file_count == 0 and not self._was_used:
            raise UsageError("--context applies to no model, since none describes a KV cache")
        revised = RevisedStore(store, revisions)
        return self.then(revised) if self.then else revised
