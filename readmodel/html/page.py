"""The page: its summary, its sections in order, and what it needs to stand alone."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files

from modelfmt.errors import in_file
from modelfmt.loading.store import Store
from modelfmt.report.sections import SECTIONS
from modelfmt.version import VERSION
from readmodel.facts import memory, timings
from readmodel.facts.outline import OUTLINED, Node, outline
from readmodel.facts.subjects import Subject, folded, overview_of
from readmodel.facts.wording import file_summary, io_counts, known, left_out
from readmodel.html import listings, tensors
from readmodel.html.charts import profile_charts
from readmodel.html.file_map import file_cards
from readmodel.html.markup import Content, Html, join, note, tag, value
from readmodel.html.memory import memory_cards

_MAX_SUBJECTS, _OPEN_SUBJECTS = 64, 4
_LONG_VALUE = 60  # characters, beyond which it goes under its key


def render_page(store: Store, model: str | None = None) -> str:
    """All of the file's models, or the one that `model` names."""
    with in_file(store.name):
        models = folded(store, store.names if model is None else [store.choose(model)])
        overview = overview_of(store) if model is None else []
        sections = _sections(store, overview, models, model)
        header = _header(store, models[0], sections)
    hidden = sum(len(subject.members) for subject in models[_MAX_SUBJECTS:])
    rest = note(left_out(hidden, "model", "--all")) if hidden else None
    main = tag("main", rest, (_section(title, content) for title, content in sections.items()))
    footer = tag("footer", f"Written by readmodel {VERSION}")
    return _document(store.source.base_name, join(header, main, footer))


def _sections(
    store: Store, overview: list[Subject], models: list[Subject], chosen: str | None
) -> dict[str, Html]:
    drawn, listed = overview + models[:_MAX_SUBJECTS], overview + models
    members = [member for subject in models for member in subject.members]

    def cards(describe: Callable[[Subject], Html | None]) -> Iterator[Html]:
        found = ((subject, content) for subject in drawn if (content := describe(subject)))
        for index, (subject, content) in enumerate(found):
            yield _card(subject, content, index) if len(drawn) > 1 else tag("div.card", content)

    sections = {
        "Inputs and outputs": join(cards(tensors.inputs_and_outputs)),
        "Memory": join(memory_cards(drawn, members)),
        "File": join(file_cards(store, chosen)),
        "Timings": join(cards(profile_charts), listings.layer_listing(listed)),
        "Details": join(cards(_details)),
        "Quantization": listings.quant_listing(listed),
        "Weights": listings.weight_listing(store, listed),
    }
    return {title: content for title, content in sections.items() if content}


def _header(store: Store, first: Subject, sections: dict[str, Html]) -> Html:
    model, total = first.model, memory.breakdown([first.model.mem_usage]).total
    which = "Model" if len(store.names) == 1 or model.name != store.names[0] else "Default model"
    tiles = [
        _tile(which, model.name),
        _tile("Target", known(model.info.get("target"))),
        _tile("Memory", total.figure, "estimated" * total.is_estimate),
        _tile("Tensors", io_counts(model)),
    ]
    if model.profiles:
        latest = model.profiles[-1]
        tiles.append(_tile("Time", timings.total_time(latest), latest.name or ""))
    return tag(
        "header",
        tag("h1", store.source.base_name),
        tag("p.lead", " \N{MIDDLE DOT} ".join(file_summary(store))),
        tag("dl.tiles", tiles),
        tag("nav", (tag("a", title, href=f"#{_anchor(title)}") for title in sections)),
    )


def _tile(label: str, figure: str, remark: str = "") -> Html:
    return tag("div", tag("dt", label), tag("dd", value(figure), " ", tag("small", remark)))


def _section(title: str, content: Content) -> Html:
    legend = tag("span.keys", tensors.LEGEND) if _anchor(title) == "inputs" else None
    return tag("section", tag("div.spread", tag("h2", title), legend), content, id=_anchor(title))


def _anchor(title: str) -> str:
    return title.split()[0].lower()


def _card(subject: Subject, content: Html, index: int) -> Html:
    title = tag("h3.name", subject.title), " ", tag("small", ", ".join(subject.remarks))
    is_open = "" if index < _OPEN_SUBJECTS else None
    return tag("details.card", tag("summary", title), content, open=is_open)


def _details(subject: Subject) -> Html | None:
    model, trees = subject.model, {}
    if "info" in subject.sections:
        trees["Info"] = outline(subject.info)
        trees["Build options"] = outline(model.build_options, none="None")
    for key, title in OUTLINED.items():
        if key in subject.sections:
            trees[title] = outline(SECTIONS[key].render(model))
    if not {"quant_info", "vendor_quant_info"}.isdisjoint(subject.sections):
        trees["Quantization, in the vendor's form"] = outline(model.vendor_quant_info)
    shown = [tag("div", tag("h4", title), _tree(nodes)) for title, nodes in trees.items() if nodes]
    return tag("div.columns", shown) if shown else None


def _tree(nodes: Sequence[Node]) -> Html:
    entries = (
        tag("div.branch", tag("dt", key), tag("dd", _tree(children)))
        if children
        else tag(
            "div.long" if len(text) > _LONG_VALUE else "div", tag("dt", key), value(text, "dd")
        )
        for key, text, children in nodes
    )
    return tag("dl.tree", entries)


def _document(title: str, body: Html) -> str:
    style, script, patterns = (_asset(name) for name in ("page.css", "page.js", "patterns.svg"))
    policy = (
        f"default-src 'none'; style-src '{_hash(style)}'; script-src '{_hash(script)}'; "
        "base-uri 'none'; form-action 'none'"
    )
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", style),
    )
    page = tag("html", head, tag("body", patterns, body, tag("script", script)), lang="en")
    return f"<!DOCTYPE html>\n{page}\n"


def _asset(name: str) -> Html:
    """Read as text, so that a checkout with CRLF gives the same page and the same hashes."""
    return Html(files("readmodel.html").joinpath(name).read_text(encoding="utf-8"))


def _hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
