"""Which tables `--pretty` shows, and in what order."""

from __future__ import annotations

from collections.abc import Collection

from modelfmt.errors import in_file
from modelfmt.loading.reporting import ALL
from modelfmt.loading.store import Store
from modelfmt.report.sections import SECTIONS, STANDING_SECTIONS
from readmodel.facts.listings import weight_rows
from readmodel.facts.outline import OUTLINED, outline
from readmodel.facts.subjects import Subject, folded, overview_of
from readmodel.facts.wording import file_summary, left_out
from readmodel.pretty import sections as tables
from readmodel.pretty.memory import show_memory, show_models
from readmodel.pretty.screen import Screen

_BY_DEFAULT = ("input", "output", "mem_usage")
_MAX_SUBJECTS = 16


def print_pretty(store: Store, sections: Collection[str], model: str | None = None) -> None:
    """`sections` holds keys of the report, or `ALL`; none gives the usual ones."""
    with in_file(store.name):
        chosen = store.choose(model)
        asked = {"info", *(sections or _BY_DEFAULT), *(STANDING_SECTIONS * (ALL in sections))}
        several = model is None and len(store.names) > 1
        describes_each = "models" in asked or (several and ALL in asked)
        lists_models = describes_each or (several and not sections)
        every = folded(store, store.names) if lists_models else []
        described = every if describes_each else folded(store, [chosen])
        overview = overview_of(store) if model is None else []

        screen = Screen()
        screen.title(store.name, file_summary(store))
        for subject in overview + described[:_MAX_SUBJECTS]:
            _show_subject(screen, store, subject, asked)
        if hidden := sum(len(subject.members) for subject in described[_MAX_SUBJECTS:]):
            screen.blank()
            screen.note(left_out(hidden, "model", "--models") + " --model NAME shows one here.")
        if lists_models:
            show_models(screen, every)
        if "files" in asked or (ALL in asked and store.files(model)):
            tables.show_files(screen, store, model)
        screen.blank()


def _show_subject(screen: Screen, store: Store, subject: Subject, asked: Collection[str]) -> None:
    model = subject.model
    present = [key for key in (*OUTLINED, "profiles") if ALL in asked and getattr(model, key)]
    shown = {*asked, *present} & {*subject.sections}
    if not shown:
        return
    is_default = len(store.names) > 1 and [m.name for m in subject.members] == [store.names[0]]
    screen.banner(subject.title, [*subject.remarks, *["the default model"] * is_default])
    if "info" in shown:
        tables.show_info(screen, subject)
    for side, tensors in (("input", model.inputs), ("output", model.outputs)):
        if side in shown:
            tables.show_tensors(screen, side, tensors)
    if "mem_usage" in shown:
        show_memory(screen, model.mem_usage)
    if "quant_info" in shown:
        tables.show_quantization(screen, model)
    for key, title in OUTLINED.items():
        if key in shown:
            screen.heading(title)
            screen.tree(outline(SECTIONS[key].render(model)))
    if "profiles" in shown:
        tables.show_profiles(screen, model.profiles)
    if "weights" in shown:
        tables.show_weights(screen, weight_rows(store, model.name))
