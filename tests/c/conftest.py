import os

import pytest

pytest.register_assert_rewrite("tests.c.loader")

from tests.c.loader import CORE_ONLY, SANITIZERS, Driver, build, run  # noqa: E402
from tests.support import tool  # noqa: E402


def build_once(tmp_path_factory, name, flags, **variables):
    """All of xdist's workers share one build, which the first of them makes."""
    fcntl = pytest.importorskip("fcntl")
    base = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base = base.parent
    with open(base / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (base / name / "driver").exists():
            variables |= {"CMAKE_C_COMPILER": tool("gcc"), "MODELFMT_BUILD_DRIVER": "ON"}
            build(base / name, flags, **variables)
    return base / name


@pytest.fixture(scope="session")
def full_build(tmp_path_factory):
    for header in "zstd.h", "xxhash.h", "sodium.h":
        line = [tool("gcc"), "-E", "-x", "c", "-include", header, os.devnull]
        if not os.environ.get("CI") and run(*line).code != 0:
            pytest.skip(f"needs {header}; run scripts/install-system-tools")
    return build_once(tmp_path_factory, "c-full", f"-O1 -g {SANITIZERS}")


@pytest.fixture(scope="session")
def core_build(tmp_path_factory):
    return build_once(tmp_path_factory, "c-core", "-O0", **CORE_ONLY)


@pytest.fixture(scope="session")
def driver(full_build):
    return Driver(full_build / "driver")


@pytest.fixture(scope="session")
def core_driver(core_build):
    return Driver(core_build / "driver")
