"""Write docs/api.md from the docstrings of the public names. Run it with `make docs`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import modelfmt
from modelfmt import buffers

PAGE = Path(__file__).resolve().parent.parent / "docs/api.md"

_INTRODUCTION = """\
# API reference

<!-- `make docs` writes this page from the docstrings. Edit those instead. -->

This page describes every public name, with the text that `help()` shows. [The library](library.md)
and [Buffers](buffers.md) have examples, and the [glossary](glossary.md) explains the terms.

In the signatures, a `Location` is a path, a URL or bytes. A `SpecLike` is a mapping, a path or JSON
text. A `Progress` is called with the bytes done and the total. An `Array` is a numpy array. A
`Key` is the path of a PEM file or the PEM itself, and `Keys` is one or several of those."""

# Only our own calls make these, so their constructors are no part of the promise.
ONLY_RETURNED = {
    *("Change", "Check", "CheckedDigest", "DeployedModel", "DeviceFit", "Diff", "Extracted"),
    *("Failure", "FileCheck", "Fit", "Footprint", "GraphLayer", "ModelFile", "Operator", "Packed"),
    *("Pulled", "Signed", "Signer", "StoredFile", "Tensors", "Timing", "Verification", "Weights"),
}

_SECTION = re.compile(r"(?m)^(Args|Attributes|Returns|Yields|Raises):\n((?:(?: .*)?\n)*)")
_ENTRY = re.compile(r"(?m)^(\S[^:\n]*): *(.*(?:\n .*)*)")
_LINE_LENGTH = 100


class Item(NamedTuple):
    """A public function or class, or a method or property of such a class."""

    name: str
    value: Any
    is_member: bool = False

    @property
    def docstring(self) -> str:
        """Its own docstring. Neither an inherited one counts, nor one that `dataclass` made up."""
        text = inspect.cleandoc(self.value.__doc__ or "")
        return "" if text.startswith(f"{self.name.rpartition('.')[2]}(") else text

    @property
    def parameters(self) -> list[inspect.Parameter] | None:
        """The arguments that a user passes to it, or None if it is not for users to call."""
        if not callable(self.value):
            return None
        if inspect.isclass(self.value) and not _is_for_users_to_construct(self.value):
            return None
        parameters = inspect.signature(self.value).parameters.values()
        return [p for p in parameters if p.name not in ("self", "cls") and p.name[0] != "_"]

    def entries(self, section: str) -> dict[str, str]:
        """Return the names in a Google-style section of the docstring, with their descriptions."""
        return _entries(dict(_SECTION.findall(self.docstring + "\n")).get(section, ""))


def public_items() -> Iterator[Item]:
    """Yield everything public, in the page's order: functions, then classes, then errors."""
    for module in (modelfmt, buffers, modelfmt.numpy, modelfmt.torch):
        values = {name: getattr(module, name) for name in module.__all__}
        for name in sorted(values, key=lambda name: (name[0].isupper(), _is_error(values[name]))):
            yield Item(f"{module.__name__}.{name}", values[name])
            if inspect.isclass(values[name]):
                yield from _members(name, values[name])


def render() -> str:
    """Return the whole page."""
    items = list(public_items())
    links = [f"[`{i.name}`](#{i.name.replace('.', '').lower()})" for i in items if not i.is_member]
    blocks = [_INTRODUCTION, ",\n".join(links)]
    for item in items:
        blocks.append(f"{'###' if item.is_member else '##'} {item.name}")
        if signature := _signature(item):
            blocks.append(f"```py\n{signature}\n```")
        blocks.append(_SECTION.sub(_section_as_markdown, item.docstring + "\n").strip())
    return "\n\n".join(filter(None, blocks)) + "\n"


def _members(class_name: str, class_: type) -> Iterator[Item]:
    """Yield a class's methods and properties, with those from bases that are not public.

    A property that the class's docstring lists among its attributes is not repeated.
    """
    attributes = Item(class_name, class_).entries("Attributes")
    members = {}
    for base in reversed(class_.__mro__):
        is_private = base.__module__.startswith("modelfmt") and not _is_public(base)
        if base is class_ or is_private:
            members.update(vars(base))
    for name, member in members.items():
        value = getattr(member, "__func__", member)  # unwraps a class method or a static one
        is_member = inspect.isfunction(value) or isinstance(value, property | cached_property)
        if is_member and not name.startswith("_") and name not in attributes:
            yield Item(f"{class_name}.{name}", value, is_member=True)


def _is_public(class_: type) -> bool:
    return class_.__name__ in (*modelfmt.__all__, *buffers.__all__)


def _is_error(value: object) -> bool:
    return inspect.isclass(value) and issubclass(value, Exception)


def _is_for_users_to_construct(class_: type) -> bool:
    return not _is_error(class_) and class_.__name__ not in ONLY_RETURNED


def _signature(item: Item) -> str | None:
    """Return the call as it is declared, with a line for each argument if it is long."""
    if _is_error(item.value):
        bases = ", ".join(base.__name__ for base in item.value.__bases__)
        return f"class {item.value.__name__}({bases})"
    if (parameters := item.parameters) is None:
        return None
    arguments = [_argument(parameter) for parameter in parameters]
    kinds = [parameter.kind for parameter in parameters]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        arguments.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    name = item.value.__name__
    returned = None if inspect.isclass(item.value) else item.value.__annotations__.get("return")
    result = f" -> {returned}" if returned else ""
    line = f"{name}({', '.join(arguments)}){result}"
    if len(line) <= _LINE_LENGTH:
        return line
    return "\n".join([f"{name}(", *(f"    {argument}," for argument in arguments), f"){result}"])


def _argument(parameter: inspect.Parameter) -> str:
    text = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
    equals = "="
    if isinstance(parameter.annotation, str):
        text, equals = f"{text}: {parameter.annotation}", " = "
    if parameter.default is not parameter.empty:
        default = repr(parameter.default)
        is_placeholder = parameter.default is ... or default.startswith("<")  # as in <factory>
        text += equals + ("..." if is_placeholder else default)
    return text


def _entries(body: str) -> dict[str, str]:
    return {name: " ".join(text.split()) for name, text in _ENTRY.findall(textwrap.dedent(body))}


def _section_as_markdown(section: re.Match[str]) -> str:
    title, body = section.groups()
    if title in ("Returns", "Yields"):
        return f"**{title}:** {' '.join(body.split())}\n\n"
    lines = "".join(f"- `{name}`: {text}\n" for name, text in _entries(body).items())
    return f"**{title}:**\n\n{lines}\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
