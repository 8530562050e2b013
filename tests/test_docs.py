"""The manual's examples run, its links lead somewhere, and its API reference is complete.

Every `sh`, `console` and `python` block runs, page by page, beside a copy of `fixtures/` and
`c/`. In a `console` block, what follows a `$` command must also be what it prints.
"""

import dataclasses
import inspect
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import api_reference
from tests.support import FIXTURES, ROOT, tool

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)

# These set up the environment in which the tests run. `.ci/run` runs them itself.
SET_UP = re.compile(r"(?m)^(make|pip install|git clone) ")

DOWNLOAD = re.compile(r'snapshot_download\(\s*"([^"]+)"')
SYSTEM_PROGRAM = re.compile(r"\b(busybox|cmake|openssl) ")

# Blocks share their variables. So that files appear in the page's order, one
# Python process runs both kinds.
RUNNER = r"""
import subprocess, sys
bash, blocks, variables = sys.argv[1], eval(sys.stdin.read()), {"__name__": "__main__"}
for kind, code, expected in blocks:
    print("---", code, file=sys.stderr)
    if kind == "python":
        exec(code, variables)
        continue
    printed = subprocess.check_output([bash, "-euo", "pipefail", "-c", code], encoding="utf-8")
    lines = [line.rstrip() for line in printed.strip().splitlines()]
    assert expected is None or lines == expected.strip().splitlines(), "it printed:\n" + printed
"""


def examples(page):
    for kind, code in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text("utf-8")):
        if kind == "console":
            for command, output in re.findall(r"(?ms)^\$ (.*?)\n(.*?)(?=^\$ |\Z)", code):
                yield "sh", command, output
        elif kind in ("sh", "python") and not SET_UP.search(code):
            yield kind, code, None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def skip_unless_on_the_hub(repository):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(repository, "config.json")
    except OSError as error:
        pytest.skip(f"needs {repository} from Hugging Face: {type(error).__name__}")


@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda page: page.stem)
def test_the_examples_run(tmp_path, page):
    for repository in DOWNLOAD.findall(page.read_text("utf-8")):
        skip_unless_on_the_hub(repository)
    for program in SYSTEM_PROGRAM.findall("".join(code for _, code, _ in examples(page))):
        tool(program)
    shutil.copytree(FIXTURES, tmp_path / "fixtures")
    shutil.copytree(ROOT / "c", tmp_path / "c")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, "-c", RUNNER, tool("bash")],
        input=ascii(list(examples(page))),
        cwd=tmp_path,
        env={**os.environ, "PATH": path, "PYTHONUTF8": "1", "COLUMNS": "80", "PORT": free_port()},
        capture_output=True,
        encoding="utf-8",
        timeout=240,
    )
    assert done.returncode == 0, done.stderr[-4000:]


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((path, anchor))
    assert broken == []


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text("utf-8") == api_reference.render(), "run `make docs`"


def undocumented_parts(item):
    """Yield whatever the docstring of a public call or value should describe, and does not."""
    if not item.docstring:
        yield "a docstring"
        return
    names = [parameter.name for parameter in item.parameters or ()]
    if dataclasses.is_dataclass(item.value):
        names += [field.name for field in dataclasses.fields(item.value)]
    names += getattr(item.value, "_fields", ())
    described = {name.lstrip("*") for name in item.entries("Args") | item.entries("Attributes")}
    yield from sorted(name for name in set(names) - described if not name.startswith("_"))
    if inspect.isfunction(item.value):
        returns_a_value = item.value.__annotations__.get("return") not in (None, "None")
        if returns_a_value and not re.search(r"(?m)\AReturn |^(Returns|Yields):", item.docstring):
            yield "its result"


def test_every_public_docstring_names_its_arguments_and_fields():
    missing = {item.name: list(undocumented_parts(item)) for item in api_reference.public_items()}
    assert {name: parts for name, parts in missing.items() if parts} == {}
