"""Rules for the shape of the source, which `lint-imports` cannot state."""

import ast
import graphlib

import modelfmt
from modelfmt.runtime.profiles import PARSER_MODULES
from modelfmt.vendors.registry import FORMATS
from tests.support import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("modelfmt", "readmodel")
    for path in (ROOT / package).rglob("*.py")
}
TREES = {name: ast.parse(path.read_text("utf-8")) for name, path in MODULES.items()}
MAY_NAME_FORMATS = ("modelfmt.vendors", "modelfmt.runtime.engines", *PARSER_MODULES)


def test_only_readers_and_engines_name_a_format():
    """Any other code asks a `Format` for its traits, so a new format needs no edit there."""
    names = {form.format(format_.name) for format_ in FORMATS for form in ("{}", ".{}")}
    found = [
        f"{module}:{node.lineno}: {node.value}"
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in names
        if not module.startswith(MAY_NAME_FORMATS)
    ]
    assert found == []


def test_no_code_asks_which_kind_of_store_it_has():
    found = [
        f"{module}:{node.lineno}"
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance"
        if "Store" in ast.unparse(node.args[1])
    ]
    assert found == []


def imported_by(tree):
    """Also the modules that are imported inside functions, or only for type checking."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES else node.module


def test_there_is_no_import_cycle():
    graph = {module: MODULES.keys() & imported_by(tree) for module, tree in TREES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()


def test_type_checkers_see_every_public_name():
    """The package imports its names lazily, so it lists them a second time for type checkers."""
    imports = (node for node in ast.walk(TREES["modelfmt"]) if isinstance(node, ast.ImportFrom))
    exported = {
        alias.asname: node.module for node in imports for alias in node.names if alias.asname
    }
    assert exported.pop("buffers") == "modelfmt"
    assert exported == {name: getattr(modelfmt, name).__module__ for name in modelfmt.__all__}
