"""What programs in C rely on, against the list in `stable.txt`.

No line of that list may go or change. To pin an addition: `python -m tests.c.test_stability`.
"""

import re
from pathlib import Path

from modelfmt.version import VERSION
from tests.c.loader import SOURCE

PINNED = Path(__file__).with_name("stable.txt")
CMAKE = (SOURCE / "CMakeLists.txt").read_text()


def public_lines():
    header = re.sub(r"(?s)/\*.*?\*/", "", (SOURCE / "include/modelfmt.h").read_text())
    for name, number in re.findall(r"(MODELFMT_\w+) (?:= )?(\d+)", header):
        yield f"{name} = {number}"
    for kind, body, name in re.findall(r"typedef (enum|struct) \{([^}]*)\} (\w+);", header):
        yield f"{kind} {name}"
        if kind == "struct":
            members = re.findall(r"(\w+)(?:\[\w+\])?[,;]", body)
            yield from (f"{name}.{member}" for member in members if not member.endswith("_"))
    for prototype in re.findall(r"(?m)^\w[^\n(]*\([^)]*\);", header):
        yield " ".join(prototype.split())
    for option in re.findall(r"option\((MODELFMT_(?:WITH_\w+|INSTALL))", CMAKE):
        yield f"option {option}"


def test_the_public_names_and_numbers_are_those_that_are_pinned():
    assert set(public_lines()) == set(PINNED.read_text().splitlines())


def test_the_cmake_package_has_the_version_of_the_release():
    assert re.findall(r"project\(modelfmt VERSION (\S+)", CMAKE) == [VERSION]


if __name__ == "__main__":
    lines = dict.fromkeys([*PINNED.read_text().splitlines(), *public_lines()])
    PINNED.write_text("".join(f"{line}\n" for line in lines))
